//! Sweeps as pages and spreadsheets, standard input, and runs that are very long or very large.

use std::io::Write;
use std::process::{Command, Stdio};

use crate::common::{Finished, command, file, json, scenario};
use crate::simulate;

#[test]
fn a_sweep_over_two_keys_gives_a_page_and_a_spreadsheet() {
    let page = file(b"");
    let table = file(b"");
    let cluster = scenario(
        "cluster: { gpu: t4, gpus_per_node: 2 }\nworkload: [ all_reduce: { size: 1GiB } ]",
    );
    let sweeps = ["--sweep", "cluster.nodes=1,2,4", "--sweep", "env.X=-<b>,\"a\""];
    let swept =
        json(&[&["sim", &cluster, "--html", &page, "--csv", &table], &sweeps[..]].concat(), 0);
    assert_eq!(swept["reports"][2]["point"]["cluster.nodes"], 2);
    let table = std::fs::read_to_string(&*table).unwrap();
    let rows = Vec::from_iter(table.lines());
    assert!(
        rows.len() == 7 && rows[0].starts_with("cluster.nodes,env.X,ranks,outcome,time_us,"),
        "{table}"
    );
    assert!(
        rows[3].starts_with(&format!("2,'-<b>,4,completed,{},", swept["reports"][2]["time_us"])),
        "{table}"
    );
    assert!(rows[4].starts_with("2,\"\"\"a\"\"\",4,"), "{table}");
    let page = std::fs::read_to_string(&*page).unwrap();
    assert!(
        page.contains("Time against cluster.nodes")
            && page.contains("-&lt;b&gt;")
            && !page.contains("-<b>")
    );
    assert_eq!([page.matches("<polyline").count(), page.matches("; limited by ").count()], [4, 12]);
}

#[test]
fn standard_input_serves_every_library() {
    let mut command = command(&["sim", "-", "--library", "nccl,rccl"]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child
        .stdin
        .take()
        .unwrap()
        .write_all(b"cluster: { preset: dgx-1 }\nworkload: [ barrier ]")
        .unwrap();
    let finished = Finished::from(child.wait_with_output().unwrap());
    assert!(
        finished.status == Some(0) && finished.stdout.starts_with("standard input: 8 ranks"),
        "{finished:?}"
    );
}

#[test]
fn long_loops_within_loops_are_extrapolated() {
    let looped =
        |times: u64, steps: &str| format!("repeat: {{ times: {times}, steps: [ {steps} ] }}");
    let report = |steps: &str| {
        simulate(&format!("cluster: {{ gpu: t4, gpus_per_node: 2 }}\nworkload: [ {steps} ]"))
    };
    let call = "compute: 50us, all_reduce: { size: 1KiB }";
    let flat = report(&looped(1_000_000_000, call));
    let beside = |steps: &str| format!("compute: 1us, {steps}");
    for nested in [
        (0..9).fold(call.to_owned(), |steps, _| looped(10, &steps)),
        looped(5, &beside(&looped(200_000_000, call))),
        looped(10_000, &beside(&looped(100_000, call))),
    ] {
        let nested = report(&nested);
        assert_eq!(nested["collectives"][0]["calls"], 1_000_000_000);
        let ratio = nested["time_us"].as_f64().unwrap() / flat["time_us"].as_f64().unwrap();
        assert!((ratio - 1.0).abs() < 1e-3, "{ratio}");
    }
}

#[test]
fn a_run_that_cannot_fit_in_memory_is_refused() {
    for flags in ["--set cluster.nodes=16384", "--set cluster.nodes=2048 --fidelity exact"] {
        let script = format!("ulimit -v 500000; exec \"$0\" sim slow-nic {flags}");
        let output =
            Command::new("sh").args(["-c", &script, env!("CARGO_BIN_EXE_ringwright")]).output();
        let error = Finished::from(output.unwrap()).error_text();
        assert!(error.contains("memory, and the process can have"), "{error}");
    }
}
