//! `run` and `bench` as several processes.

use std::process::Command;

use serde_json::Value;

use crate::common::{command, json, ringwright, scenario};
use crate::machines::Machines;

const CLUSTER: &str = "cluster: { gpu: h100-sxm, gpus_per_node: 4 }\n";
const SMALL: &str = "cluster: { gpu: h100-sxm, gpus_per_node: 4 }
workload:
  - group: { name: pair, size: 2 }
  - all_reduce: { size: 4MiB, group: pair }
  - only: { ranks: [2, 3], steps: [ { broadcast: { size: 1KiB, group: pair } } ] }
  - capture: { name: step, steps: [ { all_to_all: { size: 1MiB } } ] }
  - repeat: { times: 3, steps: [ { replay: step } ] }
";

fn calls(report: &Value) -> Vec<u64> {
    let all = report["collectives"].as_array().unwrap();
    all.iter().map(|each| each["calls"].as_u64().unwrap()).collect()
}

pub fn the_flag_divides_ranks_among_processes(_: u32, _: &[(&str, &str)]) {
    let file = scenario(SMALL);
    for processes in ["2", "4"] {
        let report = json(&["run", &file, "--backend", "host", "--processes", processes], 0);
        assert!(
            report["hardware"].as_str().unwrap().ends_with(&format!("in {processes} processes"))
        );
        assert_eq!((calls(&report), &report["checked"]), (vec![1, 1, 3], &true.into()));
    }
    let error_text =
        ringwright(&["run", &file, "--backend", "host", "--processes", "3"]).error_text();
    assert!(error_text.contains("4 ranks do not divide among 3 processes"), "{error_text}");
    let flags = ["--backend", "host", "--processes", "2", "--sizes", "8,1M", "-n", "5"];
    let results = json(&[&["bench", "all_reduce"], &flags[..]].concat(), 0);
    assert_eq!([&results["ranks"], &results["rows"][1]["wrong"]], [2, 0]);
}

pub fn a_failure_in_any_process_is_the_jobs(_: u32, _: &[(&str, &str)]) {
    let skips = "workload: [ { only: { ranks: [0, 1, 2], steps: [barrier] } } ]";
    let differs = "workload:
  - group: { name: pair, size: 2 }
  - only: { ranks: [2], steps: [ { all_reduce: { size: 8, group: pair } } ] }
  - only: { ranks: [3], steps: [ { all_reduce: { size: 16, group: pair } } ] }
  - sync
  - group: { name: later, size: 4 }";
    for (workload, outcome) in [(skips, "hang"), (differs, "mismatch")] {
        let file = scenario(&[CLUSTER, workload].concat());
        let report = json(&["run", &file, "--backend", "host", "--processes", "4"], 1);
        assert_eq!((&report["outcome"], &report["failure"]["rank"]), (&outcome.into(), &3.into()));
    }
}

pub fn a_failed_run_leaves_dumps(_: u32, _: &[(&str, &str)]) {
    let skips = "workload: [ barrier, { only: { ranks: [0, 1, 2], steps: [barrier] } } ]";
    let adds =
        "workload: [ { only: { ranks: [0], steps: [ all_reduce: { size: 8 } ] } }, barrier ]";
    for (workload, processes, cause) in
        [(skips, "1", "ank 3 has left"), (adds, "2", "anks disagree")]
    {
        let file = scenario(&[CLUSTER, workload].concat());
        let folder = tempfile::tempdir().unwrap();
        let mut run = command(&["run", &file, "--backend", "host", "--processes", processes]);
        let status = run.env("RINGWRIGHT_DUMP_DIR", folder.path()).output().unwrap().status;
        assert_eq!(status.code(), Some(1));
        let shown = ringwright(&["top", folder.path().to_str().unwrap()]).stdout;
        assert!(shown.contains(cause) && shown.contains("barrier"), "{shown}");
        assert!(!shown.contains("waits for nobody"), "{shown}");
    }
}

pub fn bench_uses_and_names_the_transport_that_is_asked_for(_: u32, _: &[(&str, &str)]) {
    for (asked, used) in [("auto", "device memory"), ("host", "host memory"), ("tcp", "TCP")] {
        let mut bench = command(&["bench", "all_reduce", "--backend", "host", "--ranks", "2"]);
        bench.args(["--sizes", "64K", "-n", "2", "--json"]).env("RINGWRIGHT_SOCKET_IFNAME", "=lo");
        let printed = bench.env("RINGWRIGHT_TRANSPORT", asked).output().unwrap().stdout;
        assert_eq!(serde_json::from_slice::<Value>(&printed).unwrap()["transport"], used);
    }
}

pub fn a_launchers_processes_give_one_report(machines: u32, variables: &[(&str, &str)]) {
    let file = scenario(SMALL);
    let machines = Machines::new(machines);
    let mut program = command(&["run", &file, "--backend", "host", "--json"]);
    let printed = machines.launch(program.envs(variables.iter().copied()), 4).finish();
    let report: Value = serde_json::from_str(&printed).unwrap();
    assert!(report["hardware"].as_str().unwrap().starts_with("2 × "));
    assert_eq!(calls(&report), [1, 1, 3]);
}

pub fn the_report_names_a_killed_process(machines: u32, _: &[(&str, &str)]) {
    let endless = "workload: [ { repeat: { times: 1000000000, steps: [barrier, sync] } } ]";
    let file = scenario(&[CLUSTER, endless].concat());
    let machines = Machines::new(machines);
    let mut program = Command::new("sh");
    program.args(["-c", r#"exec "$@" 2>&1"#, "sh", env!("CARGO_BIN_EXE_ringwright")]);
    let mut job = machines.launch(program.args(["run", &file, "--backend", "host"]), 4);
    job.lines(5);
    job.children[2].kill().unwrap();
    let (codes, printed) = job.end();
    assert!(printed.contains("ank 2 has died") && printed.contains("Restart from"), "{printed}");
    assert_eq!(codes, [Some(1), Some(1), None, Some(1)]);
}

pub fn pairs_name_the_slow_machine(machines: u32, _: &[(&str, &str)]) {
    let machines = Machines::new(machines);
    // The links are slow enough for the processors' load not to count.
    for (at, rate) in ["40mbit", "40mbit", "8mbit", "40mbit"].iter().enumerate() {
        machines.limit(at, rate);
    }
    let flags = ["--backend", "host", "--pairs", "--sizes", "256K", "-n", "2", "-w", "0", "--json"];
    let (codes, printed) = machines.launch(command(&["bench", "all_reduce"]).args(flags), 4).end();
    let results: Value = serde_json::from_str(&printed).unwrap();
    assert_eq!((codes[0], results["pairs"].as_array().unwrap().len()), (Some(1), 6));
    let slow = results["slow_machines"].as_array().unwrap();
    assert!(slow.len() == 1 && slow[0].as_str().unwrap().ends_with("(rank 2)"), "{printed}");
}
