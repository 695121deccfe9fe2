use std::collections::BTreeMap;

use serde_json::Value;

use crate::common::{File, json, ringwright, scenario};

pub const CONFIG: &str = r#"{ "model_type": "llama", "hidden_size": 1024, "num_hidden_layers": 4,
  "num_attention_heads": 8, "num_key_value_heads": 2, "intermediate_size": 2816, "vocab_size": 8192,
  "rope_scaling": null }"#;
const HIDDEN: u64 = 1024;
const LAYERS: u64 = 4;
const KEYS: u64 = 256;
const TOKENS: u64 = 2048;
const LAYER: u64 = 2 * HIDDEN * (HIDDEN + KEYS) + 3 * HIDDEN * 2816 + 2 * HIDDEN;
const OUTER: u64 = 2 * 8192 * HIDDEN + HIDDEN;
const ALL: u64 = LAYERS * LAYER + OUTER;
/// Of one micro-batch, in bf16.
const ACTIVATIONS: u64 = 2 * TOKENS * HIDDEN;

fn job(model: &str, keys: &str) -> File {
    let model = model.replace('\n', "");
    scenario(&format!(
        "cluster: {{ gpu: h100-sxm, gpus_per_node: 4, nodes: 2 }}\n\
         workload: [ training: {{ model: {model}, seq_len: {TOKENS}, {keys} }} ]"
    ))
}

/// Compares the bytes of a step's calls, by group and operation.
#[track_caller]
fn assert_bytes(model: &str, keys: &str, expected: &[(&str, u64)]) {
    let report = json(&["sim", &job(model, keys)], 0);
    let mut bytes = BTreeMap::new();
    for row in report["collectives"].as_array().unwrap() {
        let name = format!("{} {}", row["group"], row["operation"]).replace('"', "");
        *bytes.entry(name).or_insert(0) +=
            row["calls"].as_u64().unwrap() * row["size_bytes"].as_u64().unwrap();
    }
    for (name, expected) in expected {
        assert_eq!(bytes.get(*name), Some(expected), "{name} in {bytes:?}");
    }
}

#[test]
fn data_parallel_bytes_match_their_formulas() {
    assert_bytes(CONFIG, "zero: ddp, global_batch: 24", &[("world all_reduce", 4 * ALL)]);
    let once = [("world reduce_scatter", 4 * ALL), ("world all_gather", 2 * ALL)];
    assert_bytes(CONFIG, "zero: 1, global_batch: 24", &once);
    assert_bytes(
        CONFIG,
        "zero: 2, global_batch: 24",
        &[("world reduce_scatter", 3 * 4 * ALL), once[1]],
    );
    let piped = |zero| {
        let report = json(&["sim", &job(CONFIG, &format!("pp: 2, zero: {zero}"))], 0);
        let rows = report["collectives"].as_array().unwrap().iter();
        Vec::from_iter(
            rows.map(|row| ["operation", "calls", "size_bytes"].map(|key| row[key].clone())),
        )
    };
    assert_eq!(piped(2), piped(1));
    let gathered = 2 * (2 * LAYERS * LAYER + OUTER);
    let each = [("world reduce_scatter", 3 * 2 * ALL), ("world all_gather", 3 * gathered)];
    assert_bytes(CONFIG, "zero: fsdp, global_batch: 24, grad_dtype: bf16", &each);
    let hybrid = [("dp all_gather", 3 * gathered), ("replicas all_reduce", 4 * ALL / 4)];
    assert_bytes(CONFIG, "zero: hsdp, global_batch: 24", &hybrid);
}

#[test]
fn model_parallel_bytes_match_their_formulas() {
    // Two blocks a layer and pass, the embedding's output, and the head's gradient.
    let blocks = (4 * LAYERS + 2) * ACTIVATIONS;
    assert_bytes(CONFIG, "tp: 4, sequence_parallel: false", &[("tp all_reduce", blocks)]);
    let sharded =
        [("tp all_gather", blocks), ("tp reduce_scatter", blocks), ("dp reduce_scatter", ALL)];
    assert_bytes(CONFIG, "tp: 4", &sharded);
    let again = blocks + 2 * LAYERS * ACTIVATIONS;
    assert_bytes(CONFIG, "tp: 4, recompute: full", &[("tp all_gather", again)]);
    let keys = LAYERS * 2 * 2 * TOKENS * KEYS;
    assert_bytes(CONFIG, "cp: 2", &[("cp all_gather", 2 * keys), ("cp reduce_scatter", keys)]);
    assert_bytes(
        CONFIG,
        "pp: 2, global_batch: 4",
        &[("pp send", ACTIVATIONS), ("pp recv", ACTIVATIONS)],
    );
    let mixture =
        CONFIG.replace("\"rope", "\"num_local_experts\": 8, \"num_experts_per_tok\": 2, \"rope");
    let routed = LAYERS * 8 * 3 * HIDDEN * 2816 / 4;
    let expected =
        [("ep all_to_all", 4 * LAYERS * 2 * ACTIVATIONS), ("expert dp reduce_scatter", 4 * routed)];
    assert_bytes(&mixture, "ep: 4", &expected);
    // Experts that are folded over the tensor-parallel ranks are whole, and get each rank's own tokens.
    let folded = [("ep all_to_all", 4 * LAYERS * ACTIVATIONS), expected[1]];
    assert_bytes(&mixture, "tp: 2, etp: 1, ep: 4", &folded);
    // A token's two experts are on 1.5 of two nodes, on average.
    let across = [("ep across nodes all_to_all", 4 * LAYERS * ACTIVATIONS * 3 / 2)];
    assert_bytes(&mixture, "ep: 8, expert_dispatch: deepep", &across);
    let heads = 2 * LAYERS * TOKENS * (2 * HIDDEN + 2 * KEYS);
    assert_bytes(CONFIG, "cp: 2, cp_method: all-to-all", &[("cp all_to_all", heads)]);
}

#[test]
fn presets_and_configs_have_their_published_sizes() {
    let config = scenario(CONFIG);
    for (model, parameters) in [
        ("llama-3-8b", 8_030_261_248u64),
        ("Llama-3.1-70B", 70_553_706_496),
        ("llama-3-405b", 405_853_388_800),
        ("mixtral-8x7b", 46_702_792_704),
        (&config, ALL),
    ] {
        let changes = [format!("inference.model={model}"), "cluster.memory=1TiB".into()];
        let report = json(&["sim", "llama-serving", "--set", &changes[0], "--set", &changes[1]], 0);
        assert_eq!(report["inference"]["parameters"], parameters);
    }
    let report = json(&["sim", "llama-serving", "--set", "inference.model=deepseek-v3"], 1);
    assert_eq!(report["outcome"], "out_of_memory");
    assert_eq!(report["failure"]["request_bytes"].as_u64().unwrap() * 4 / 2 / 1_000_000_000, 671);
}

#[test]
fn the_kv_cache_gets_what_is_left() {
    let report = json(&["sim", "llama-serving"], 0);
    let figure = |part: &str, key: &str| report[part][key].as_u64().unwrap();
    let room =
        (0.9 * figure("memory", "capacity_bytes") as f64) as u64 - figure("memory", "peak_bytes");
    assert_eq!(figure("inference", "kv_cache_bytes"), room);
    assert_eq!(figure("inference", "kv_cache_tokens"), room / (80 * 2 * 2 * 128 * 2));
}

#[test]
fn a_pipeline_has_its_bubble() {
    let config = CONFIG.replace("8192", "8");
    let step = |keys: &str| {
        let figures =
            json(&["sim", &job(&config, &format!("efficiency: 1%, {keys}"))], 0)["training"]
                .clone();
        figures["step_time_us"].as_f64().unwrap()
            - figures["exposed_communication_us"].as_f64().unwrap()
    };
    let ratio = step("pp: 4, global_batch: 16") / step("global_batch: 16");
    assert!((ratio / ((8.0 + 3.0) / 8.0) - 1.0).abs() < 0.01, "{ratio}");
}

#[test]
fn a_composed_step_agrees_with_one_simulated_in_full() {
    for layout in ["training.pp=8", "training.pp=1"] {
        let mut arguments = vec!["sim", "llama-training", "--set", layout];
        for change in ["training.model=llama-3-8b", "training.tp=4", "training.global_batch=256"] {
            arguments.extend(["--set", change]);
        }
        let reports =
            [&[][..], &["--fidelity", "flow"]].map(|more| json(&[&arguments, more].concat(), 0));
        assert_eq!(reports.each_ref().map(|each| &each["training"]["composed"]), [true, false]);
        let ratio = |of: fn(&Value) -> &Value| {
            of(&reports[0]).as_f64().unwrap() / of(&reports[1]).as_f64().unwrap()
        };
        for ratio in [ratio(|each| &each["time_us"]), ratio(|each| &each["memory"]["peak_bytes"])] {
            assert!((ratio - 1.0).abs() < 0.03, "{layout}: {ratio}");
        }
    }
}

#[test]
fn a_plan_ranks_what_fits_and_its_best_simulates_alike() {
    let job = job("llama-3-8b", "global_batch: 16");
    let plan = json(&["plan", &job], 0);
    let layouts = plan["layouts"].as_array().unwrap();
    assert!(layouts.len() > 3 && layouts.is_sorted_by_key(|each| each["step_time_us"].as_f64()));
    let changes = ["tp", "pp", "cp", "zero", "vp", "schedule"]
        .map(|key| format!("--set=training.{key}={}", layouts[0][key]));
    let report = json(&[&["sim", &job][..], &changes.each_ref().map(String::as_str)].concat(), 0);
    assert_eq!(report["training"]["step_time_us"], layouts[0]["step_time_us"]);
    assert_eq!(report["memory"]["headroom_bytes"], layouts[0]["headroom_bytes"]);
    assert!(
        ringwright(&["plan", &job, "--set", "training.model=llama-3-405b"])
            .stdout
            .contains("None of")
    );
}

#[test]
fn a_model_that_does_not_fit_is_sent_to_plan_and_not_to_the_librarys_settings() {
    let report =
        json(&["sim", &job("llama-3-70b", "tp: 8, zero: ddp"), "--set", "library=nccl"], 1);
    let remedies = report["failure"]["remedies"].to_string();
    assert!(remedies.contains("ringwright plan") && !remedies.contains("NCCL_"), "{remedies}");
    let text = ringwright(&["sim", &job("llama-3-70b", "tp: 8, zero: ddp")]).stdout;
    // An eighth of 70.55 billion parameters, at 12 bytes each.
    assert!(text.contains("98.6 GiB of optimiser state") && !text.contains("to spare"), "{text}");
}

#[test]
fn a_sweep_rescales_the_job_with_the_cluster() {
    let job = job(CONFIG, "tp: 2, global_batch: 64");
    let swept = json(
        &["sim", &job, "--sweep", "cluster.nodes=1,2,4", "--sweep", "library=nccl,ringwright"],
        0,
    );
    let reports = swept["reports"].as_array().unwrap().iter();
    assert!(reports.map(|each| each["training"]["dp"].as_u64().unwrap()).eq([2, 2, 4, 4, 8, 8]));
    let error_text = ringwright(&["sim", &job, "--sweep", "cluster.nodes=1,3"]).error_text();
    assert!(
        error_text.contains("with cluster.nodes=3")
            && error_text.contains("does not divide global_batch")
    );
}

#[test]
fn an_impossible_job_is_refused_with_its_cause() {
    for (model, keys, cause) in [
        ("llama-3-7b", "tp: 1", "did you mean `llama-3-"),
        (CONFIG, "tp: 3", "the cluster has 8"),
        (CONFIG, "pp: 8", "the model has 4 layers"),
        (CONFIG, "ep: 2", "the model's experts"),
        (CONFIG, "efficiency: 55", "is not a share"),
        ("{ hidden_size: 64 }", "tp: 1", "has no `num_attention_heads`"),
    ] {
        let error_text = ringwright(&["sim", &job(model, keys)]).error_text();
        assert!(error_text.contains(cause), "{error_text}");
    }
}
