//! The commands, end to end.

mod common;

use common::{json, ringwright, scenario};
use serde_json::json;

const PAIR: &str = "cluster: { gpus_per_node: 2, gpu: h100-sxm }\n";

const EVERY_STEP: &str = "
cluster: { gpus_per_node: 4, gpu: h100-sxm }
workload:
  - alloc: { name: weights, size: 1MiB }
  - group: { name: pairs, size: 2 }
  - group: { name: across, stride: 2 }
  - group: { name: odd, ranks: [[3, 0, 1]] }
  - repeat:
      times: 3
      steps:
        - compute: 10us
        - all_reduce: { size: 200002, dtype: bf16, op: avg }
        - reduce_scatter: { size: 96KiB, dtype: f8e5m2, op: premulsum, group: odd }
        - all_gather: { size: 24, group: across, stream: side }
        - all_to_all: { size: 400004, dtype: u8 }
        - broadcast: { size: 64KiB, root: 1, group: pairs }
        - reduce: { size: 8000, dtype: i64, op: prod, root: 2 }
        - gather: { size: 120, root: 2, group: odd }
        - scatter: { size: 1MiB, dtype: f64 }
        - sendrecv: { size: 77, dtype: i8 }
        - wait: { for: side }
        - barrier
  - only: { ranks: [0], steps: [ { send: { to: 3, size: 1MiB } } ] }
  - only: { ranks: [3], steps: [ { recv: { from: 0, size: 1MiB } } ] }
  - batch: [ { sendrecv: { size: 1KiB } }, { all_reduce: { size: 4, op: min } } ]
  - capture: { name: decode, steps: [ { all_reduce: { size: 64KiB, dtype: f16, op: max } } ] }
  - replay: decode
  - replay: decode
  - sync
  - destroy: pairs
  - forget: across
  - free: weights
";

#[test]
fn one_file_runs_checked_on_the_simulator_and_on_the_host() {
    let file = scenario(EVERY_STEP);
    for command in [["sim", "--check"], ["run", "--backend=host"]] {
        let report = json(&[command[0], &file, command[1]], 0);
        assert_eq!(
            (&report["outcome"], &report["checked"], &report["failure"]),
            (&json!("completed"), &json!(true), &json!(null))
        );
        let collectives = report["collectives"].as_array().unwrap();
        let calls: Vec<_> =
            collectives.iter().map(|each| each["calls"].as_u64().unwrap()).collect();
        assert_eq!(calls, [3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 1, 1, 1, 2]);
        assert!(collectives.iter().all(|each| each["time_us"].as_f64() > Some(0.0)));
        for each in report["communicators"].as_array().unwrap() {
            assert_eq!(each["leaked"], each["name"] == "across");
            assert!(each["bytes"].as_u64() > Some(0));
        }
    }
}

#[test]
fn every_example_simulates_to_the_same_bytes_twice() {
    for (name, _) in ringwright_scenarios::examples::ALL {
        let first = ringwright(&["sim", name]);
        assert!(
            first.stdout.contains("time each") || first.stdout.contains("Remedy"),
            "{name}: {first:?}"
        );
        assert_eq!(first.stdout, ringwright(&["sim", name]).stdout);
    }
}

#[test]
fn running_out_of_memory_names_the_request() {
    let file = scenario(&format!(
        "{PAIR}workload: [ {{ repeat: {{ times: 9, steps: [ {{ alloc: {{ name: leak, size: 20GiB }} }} ] }} }} ]"
    ));
    let report = json(&["sim", &file], 1);
    let failure = &report["failure"];
    assert_eq!(report["outcome"], "out_of_memory");
    assert_eq!(
        [&failure["iteration"], &failure["request_bytes"], &failure["request_number"]],
        [4, 20u64 << 30, 4]
    );
    assert_eq!(json(&["sim", &file, "--set", "cluster.memory=200GiB"], 0)["outcome"], "completed");
}

#[test]
fn mistakes_end_with_their_outcome_on_the_simulator_and_on_the_host() {
    let on = |rank: u32, step: &str| {
        format!("  - only: {{ ranks: [{rank}], steps: [ {{ {step} }} ] }}\n")
    };
    let mistakes = [
        ("mismatch", on(0, "all_reduce: { size: 8 }") + &on(1, "all_reduce: { size: 1MiB }")),
        ("hang", on(0, "all_reduce: { size: 8 }")),
        ("hang", on(0, "send: { to: 1, size: 1MiB }") + &on(1, "send: { to: 0, size: 1MiB }")),
        ("hang", on(0, "group: { name: lonely, size: 2 }")),
    ];
    for (outcome, steps) in mistakes {
        let file =
            scenario(&format!("{PAIR}env: {{ RINGWRIGHT_TIMEOUT: 300ms }}\nworkload:\n{steps}"));
        assert_eq!(json(&["sim", &file], 1)["outcome"], outcome, "{steps}");
        assert_eq!(json(&["sim", &file, "--fidelity", "flow"], 1)["outcome"], outcome, "{steps}");
        assert_eq!(
            json(&["sim", &file, "--set", "env.RINGWRIGHT_TIMEOUT=none"], 1)["outcome"],
            outcome,
            "{steps}"
        );
        assert_eq!(json(&["run", &file, "--backend", "host"], 1)["outcome"], outcome, "{steps}");
    }
}

#[test]
fn a_breached_expectation_fails_the_command() {
    let report = json(&["sim", "tensor-parallel", "--set", "expect.max_library_memory=1MiB"], 1);
    assert_eq!(report["outcome"], "completed");
    assert!(report["breaches"][0].as_str().unwrap().contains("max_library_memory is 1 MiB"));
}

#[test]
fn bad_input_names_the_file_the_line_and_the_nearest_spelling() {
    let cases = [
        ("  - all_reduse: { size: 8 }", "unknown step `all_reduse`; did you mean `all_reduce`?"),
        ("  - all_reduce: { sise: 8 }", "unknown key `sise`; did you mean `size`?"),
        ("  - all_reduce: { size: 8MiBs }", "did you mean `MiB`?"),
        (
            "  - all_reduce: { size: 8, group: wrold }",
            "unknown group `wrold`; did you mean `world`?",
        ),
        ("  - all_reduce: { size: 8, dtype: bf61 }", "did you mean `bf16`?"),
        ("  - all_gather: { size: 20 }", "the nearest sizes are 16 and 24"),
        ("  - compute: 5", "needs a unit"),
        ("  - broadcast: { size: 8, root: 2 }", "from 0 to 1"),
        ("  - group: { name: \"a\\eb\", size: 1 }", "printable"),
        (
            "  - repeat: { times: 2, steps: [ barrier, { destroy: world } ] }",
            "the pass before has destroyed",
        ),
        ("  - all_reduce: { size: 8, size: 8 }", "size"),
    ];
    for (step, cause) in cases {
        let file = scenario(&format!("{PAIR}workload:\n{step}\n"));
        let error_text = ringwright(&["sim", &file]).error_text();
        assert!(
            error_text.contains(&format!("{}:3: ", &*file)) && error_text.contains(cause),
            "{error_text}"
        );
        assert!(!error_text.contains('\x1b'));
    }
    let error_text = ringwright(&["sim", "two-nodes", "--set", "cluster.nodez=2"]).error_text();
    assert!(
        error_text.contains("--set cluster.nodez=2: unknown key `nodez`; did you mean `nodes`?"),
        "{error_text}"
    );
    assert!(ringwright(&["sim", "two-node"]).error_text().contains("did you mean `two-nodes`?"));
    assert!(
        ringwright(&["run", "two-nodes", "--backend", "cuba"])
            .error_text()
            .contains("did you mean `cuda`?")
    );
}

#[test]
fn files_are_read_however_they_were_saved() {
    let plain = format!("{PAIR}workload:\n  - all_reduce: {{ size: 1MiB }}\n");
    let time = |bytes: &[u8]| json(&["sim", &common::file(bytes)], 0)["time_us"].clone();
    let windows = format!("\u{feff}{}", plain.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for variant in [windows.as_bytes(), &utf16, &utf16[2..], plain.to_uppercase().as_bytes()] {
        assert_eq!(time(variant), time(plain.as_bytes()));
    }
}

#[test]
fn run_refuses_what_the_machine_cannot_do() {
    let file =
        scenario(&format!("{PAIR}workload: [ {{ alloc: {{ name: huge, size: 100TiB }} }} ]"));
    assert!(ringwright(&["run", &file, "--backend", "host"]).error_text().contains("200 TiB"));
    let without_gpu = common::command(&["run", "two-nodes", "--backend", "cuda"])
        .env("CUDA_VISIBLE_DEVICES", "")
        .output();
    assert!(
        common::Finished::from(without_gpu.unwrap()).error_text().contains("CUDA is not available")
    );
}

#[test]
fn a_command_that_is_refused_leaves_every_file_as_it_was() {
    let job = scenario(PAIR);
    let kept = common::file(b"kept");
    let huge = "workload=[ { alloc: { name: huge, size: 100TiB } } ]";
    for (arguments, cause) in [
        (&["run", &job, "--backend", "host", "--set", huge, "--record", &kept][..], "200 TiB"),
        (&["sim", &job, "--check", "--fidelity", "flow", "--record", &kept], "only exact"),
        (&["sim", &job, "--trace", &kept, "--html", "/no/such/folder/page"], "cannot write"),
        (&["sim", &job, "--trace", &kept, "--html", &kept], "the same file"),
        (&["sim", &job, "--record", &kept, "--html", &kept], "the same file"),
        (&["sim", &job, "--record", &job], "would overwrite"),
    ] {
        assert!(ringwright(arguments).error_text().contains(cause), "{arguments:?}");
        let contents = [&job, &kept].map(|file| std::fs::read_to_string(&**file).unwrap());
        assert_eq!(contents, [PAIR, "kept"], "{arguments:?}");
    }
}

#[test]
fn bench_follows_the_definitions_of_nccl_tests() {
    let file = scenario("cluster: { gpus_per_node: 4, gpu: h100-sxm }");
    for target in
        [&["--scenario", &file, "-c", "1"][..], &["--backend", "host", "--ranks", "4", "-G"]]
    {
        for (collective, factor, first_size) in
            [("all_reduce", 1.5, 1002), ("all_gather", 0.75, 1000), ("broadcast", 1.0, 1002)]
        {
            let sweep = [
                "bench", collective, "-b", "1002", "-e", "1M", "-f", "16", "-d", "bf16", "-n", "3",
            ];
            let results = json(&[&sweep, target].concat(), 0);
            let rows = results["rows"].as_array().unwrap();
            assert_eq!((rows.len(), &rows[0]["size_bytes"]), (3, &json!(first_size)));
            for row in rows {
                let [size, time, algbw, busbw] =
                    ["size_bytes", "time_us", "algbw_gbs", "busbw_gbs"]
                        .map(|key| row[key].as_f64().unwrap());
                assert!(
                    (algbw * time * 1e3 / size - 1.0).abs() < 1e-9
                        && (busbw / algbw - factor).abs() < 1e-9,
                    "{row}"
                );
                assert_eq!([&row["wrong"], &row["in_place"]["wrong"]], [0, 0]);
            }
        }
    }
}
