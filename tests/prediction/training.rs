//! Training steps: against real ones, and against what their schedules and keys must give.

use serde_json::{Value, json};

use crate::common::{File, json, ringwright, scenario};

const SMALL: &str = "{ model_type: llama, hidden_size: 1024, num_hidden_layers: 24, \
    num_attention_heads: 8, intermediate_size: 2816, vocab_size: 8 }";
const MIXTURE: &str = "{ model_type: mixtral, hidden_size: 2048, num_hidden_layers: 8, \
    num_attention_heads: 16, intermediate_size: 1024, vocab_size: 8, num_local_experts: 64, \
    num_experts_per_tok: 8 }";

fn job(gpus: u32, model: &str, keys: &str) -> File {
    let (nodes, each) = if gpus > 8 { (gpus / 8, 8) } else { (1, gpus) };
    scenario(&format!(
        "cluster: {{ gpu: h100-sxm, gpus_per_node: {each}, nodes: {nodes} }}\nlibrary: nccl\n\
         workload: [ training: {{ model: {model}, {keys} }} ]"
    ))
}

fn figures(gpus: u32, model: &str, keys: &str) -> Value {
    json(&["sim", &job(gpus, model, keys)], 0)["training"].take()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

fn step_time(gpus: u32, model: &str, keys: &str) -> f64 {
    number(&figures(gpus, model, keys)["step_time_us"])
}

/// `tests/pytorch/steps.py` has measured them on an H200, after all constants were set.
#[test]
fn steps_on_one_gpu_are_as_measured() {
    let mut errors = [Vec::new(), Vec::new(), Vec::new()];
    for line in include_str!("h200-steps.jsonl").lines() {
        let real: Value = serde_json::from_str(line).unwrap();
        let workload = json!([{ "training": real["training"] }]);
        let text =
            json!({ "cluster": { "gpu": "h200", "gpus_per_node": 1 }, "workload": workload });
        let predicted = json(&["sim", &scenario(&text.to_string())], 0)["training"].take();
        let keys = ["step_time_us", "allocated_bytes", "reserved_bytes"];
        for (errors, key) in errors.iter_mut().zip(keys) {
            errors.push((number(&predicted[key]) / number(&real[key]) - 1.0).abs());
        }
    }
    let [time, allocated, _] = errors.map(|mut errors| {
        errors.sort_by(f64::total_cmp);
        assert!(errors.len() >= 20);
        println!("median {:.3}, worst {:.3}", errors[errors.len() / 2], errors[errors.len() - 1]);
        errors[errors.len() / 2]
    });
    assert!(time <= 0.07 && allocated <= 0.03, "{time}, {allocated}");
}

/// With equal stages, a bubble is this many micro-batches long.
#[test]
fn each_schedule_has_its_published_bubble() {
    let cases = [
        ("vp: 1", 3.0),
        ("vp: 2", 1.5),
        ("vp: 6", 0.5),
        ("schedule: zero-bubble", 1.0),
        // (pp / 2 - 1) × (F&B + B - 3W), where F, W and half of B are each a third of a micro-batch.
        ("schedule: dualpipe", 2.0 / 3.0),
    ];
    for (keys, bubble) in cases {
        let keys = format!("pp: 4, global_batch: 16, seq_len: 64, efficiency: 1%, {keys}");
        let figures = figures(4, SMALL, &keys);
        let compute = number(&figures["breakdown"]["compute_us"]);
        let without_calls =
            number(&figures["step_time_us"]) - number(&figures["exposed_communication_us"]);
        let found = (without_calls / compute - 1.0) * 16.0;
        assert!((found - bubble).abs() < 0.1, "{keys}: {found}");
    }
}

#[test]
fn every_schedule_completes_call_by_call_and_its_parts_add_up() {
    let schedules = ["vp: 2", "vp: 3, zero: 2", "schedule: zero-bubble, vp: 2, zero: fsdp"];
    let shapes = [(2, 2), (3, 2), (3, 7), (4, 9), (4, 24)];
    let cases = schedules.iter().flat_map(|keys| shapes.map(|shape| (*keys, shape)));
    let dual = [(2, 4), (4, 8), (4, 14)].map(|shape| ("schedule: dualpipe", shape));
    for (keys, (pp, micro_batches)) in cases.chain(dual) {
        let keys = format!("pp: {pp}, global_batch: {}, {keys}", 2 * micro_batches);
        let report = json(&["sim", &job(2 * pp, SMALL, &keys), "--fidelity", "flow"], 0);
        let parts = &report["training"]["breakdown"];
        let calls = parts["communication_us"].as_object().unwrap().values();
        let others = ["compute_us", "bubble_us", "other_us"].map(|key| &parts[key]);
        let sum: f64 = calls.chain(others).map(number).sum();
        let step = number(&report["training"]["step_time_us"]);
        assert!((sum / step - 1.0).abs() < 1e-6, "{keys}: {parts}");
        // This is by how much a replay with the same calls' times is shorter.
        assert!(number(&parts["other_us"]) < 0.03 * step, "{keys}: {parts}");
    }
}

#[test]
fn what_is_meant_to_speed_a_step_up_does() {
    let dense = "llama-3-8b";
    let cases = [
        (8, dense, "tp: 8, seq_len: 8192", "tp_overlap: false", "tp_overlap: true"),
        (8, dense, "tp: 2", "precision: bf16", "precision: fp8"),
        (8, dense, "tp: 2, recompute: full", "attention: unfused", "attention: flash-2"),
        (8, dense, "tp: 2", "attention: flash-2", "attention: flash"),
        (8, dense, "zero: fsdp", "recompute: full", "recompute: 16"),
        (
            8,
            dense,
            "zero: fsdp, seq_len: 8192, launch_time: 10us",
            "recompute: full",
            "recompute: by-operation",
        ),
        (
            8,
            dense,
            "pp: 4, global_batch: 64",
            "stage_layers: [7, 7, 9, 9]",
            "stage_layers: [8, 9, 9, 6]",
        ),
        (1, SMALL, "seq_len: 512", "launch_time: 100us", "launch_time: 10us"),
        (16, MIXTURE, "ep: 16", "expert_dispatch: all-to-all", "expert_dispatch: deepep"),
        (16, MIXTURE, "ep: 16", "expert_imbalance: 1.5", "expert_imbalance: 1"),
        (16, MIXTURE, "tp: 4", "etp: 4, ep: 2", "etp: 1, ep: 8"),
        (32, MIXTURE, "ep: 16, pp: 2, global_batch: 256", "schedule: 1f1b", "schedule: dualpipe"),
    ];
    for (gpus, model, keys, slower, faster) in cases {
        let times =
            [slower, faster].map(|choice| step_time(gpus, model, &format!("{keys}, {choice}")));
        assert!(times[1] < 0.97 * times[0], "{faster}: {times:?}");
    }
}

#[test]
fn a_stated_efficiency_is_the_share_of_the_peak_for_all_compute() {
    for keys in ["precision: bf16", "precision: fp8, framework: pytorch"] {
        let figures = figures(1, SMALL, &format!("global_batch: 256, efficiency: 0.4, {keys}"));
        assert!((number(&figures["mfu"]) / 0.4 - 1.0).abs() < 0.005, "{figures}");
    }
}

#[test]
fn a_run_has_its_days_and_its_cost() {
    let job = job(8, "llama-3-8b", "tp: 2, tokens: 1.5T, gpu_hour_price: 2.5");
    let figures = json(&["sim", &job], 0)["training"].take();
    let days = 1.5e12 / number(&figures["tokens_per_second"]) / 86_400.0;
    assert!((number(&figures["days"]) / days - 1.0).abs() < 1e-9);
    assert!((number(&figures["cost"]) / (days * 24.0 * 8.0 * 2.5) - 1.0).abs() < 1e-9);
    let page = tempfile::NamedTempFile::with_suffix(".html").unwrap();
    let text = ringwright(&["sim", &job, "--html", page.path().to_str().unwrap()]).stdout;
    for output in [text, std::fs::read_to_string(page).unwrap()] {
        assert!(
            ["compute", "tokens a second", "MFU", "days"]
                .iter()
                .all(|label| output.contains(label))
        );
    }
}

#[test]
fn auto_recomputes_what_the_librarys_memory_makes_necessary() {
    let job = job(8, "llama-3-8b", "tp: 2, seq_len: 8192");
    let roomy = json(&["sim", &job], 0);
    // There is room for the model and 700 MiB, of which the driver takes 520.
    let memory = number(&roomy["training"]["allocated_bytes"]) * 1.01 + f64::from(700 << 20);
    let memory = format!("cluster.memory={memory:.0}");
    let recompute = |library: &str| {
        json(&["sim", &job, "--set", &memory, "--set", library], 0)["training"]["recompute"].take()
    };
    assert_eq!(["library=ringwright", "library=nccl"].map(recompute), ["none", "selective"]);
}

#[test]
fn each_cure_for_running_out_of_memory_works() {
    let job =
        job(8, "llama-3-8b", "seq_len: 8192, micro_batch: 2, global_batch: 64, recompute: none");
    let failure = json(&["sim", &job], 1)["failure"].take();
    let remedies = failure["remedies"].as_array().unwrap().iter();
    let cures =
        remedies.filter_map(|remedy| remedy.as_str()?.strip_prefix("With `")?.split('`').next());
    let cures = Vec::from_iter(cures);
    assert!(cures.len() >= 2, "{failure}");
    for cure in cures {
        json(&["sim", &job, "--set", &format!("training.{}", cure.replace(": ", "="))], 0);
    }
}

#[test]
fn two_stages_stand_for_a_long_pipeline() {
    let job = job(64, "llama-3-8b", "tp: 4, pp: 4, vp: 2, seq_len: 8192, global_batch: 512");
    let reports =
        [&[][..], &["--fidelity", "flow"]].map(|more| json(&[&["sim", &job], more].concat(), 0));
    assert_eq!(reports.each_ref().map(|each| &each["training"]["composed"]), [true, false]);
    for pointer in ["/time_us", "/memory/peak_bytes"] {
        let [composed, full] =
            reports.each_ref().map(|each| number(each.pointer(pointer).unwrap()));
        assert!((composed / full - 1.0).abs() < 0.03, "{pointer}: {composed}, {full}");
    }
    let sizes = |report: &Value| {
        let all = report["communicators"].as_array().unwrap().iter();
        Vec::from_iter(all.map(|each| (each["name"].clone(), each["ranks"].clone())))
    };
    assert_eq!(sizes(&reports[0]), sizes(&reports[1]));
    assert_eq!(reports[0]["hardware"], reports[1]["hardware"]);
}

#[test]
fn a_plan_keeps_what_is_pinned() {
    let job = job(8, "llama-3-8b", "pp: 2, global_batch: 16");
    let plan = json(&["plan", &job, "--pin", "pp,schedule,tp=2"], 0);
    let layouts = plan["layouts"].as_array().unwrap();
    assert!(layouts.len() > 1);
    for layout in layouts {
        assert_eq!(json!([layout["tp"], layout["pp"], layout["schedule"]]), json!([2, 2, "1f1b"]));
    }
    assert!(ringwright(&["plan", &job, "--pin", "tpp"]).error_text().contains("did you mean `"));
    assert!(ringwright(&["plan", &job, "--pin", "tp=3"]).error_text().contains("tp 3"));
}

#[test]
fn a_recipe_that_cannot_run_is_refused_with_its_cause() {
    for (keys, cause) in [
        ("vp: 2", "pp is 1"),
        ("pp: 4, vp: 8", "32 stages, and the model has 24 layers"),
        ("pp: 4, schedule: dualpipe", "from 2 × pp on"),
        ("pp: 2, stage_layers: [20, 20]", "adds up to 40"),
        ("precision: nvfp4", "has no nvfp4 arithmetic"),
        ("zero: hsdp, shard: 3", "does not divide dp × cp"),
        ("tp: 4, cp: 4, cp_method: all-to-all", "the attention heads"),
        ("recompute: some", "kind of recomputation"),
        ("tokens: many", "is not a number of tokens"),
    ] {
        let error_text = ringwright(&["sim", &job(16, SMALL, keys)]).error_text();
        assert!(error_text.contains(cause), "{error_text}");
    }
}
