//! `top` on the folder that a job's processes share, and its metrics.

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::common::{json, ringwright};
use crate::{large_job, path, verdict};

fn ended_job(ranks: u32, absent: u32, change: impl Fn(u32, &mut Value)) -> TempDir {
    let folder = tempdir().unwrap();
    for rank in 0..ranks {
        let mut snapshot = large_job::snapshot(rank, ranks, absent);
        snapshot["heartbeat"]["end"] = json!("terminated");
        change(rank, &mut snapshot);
        large_job::write(folder.path(), rank, &snapshot);
    }
    folder
}

#[test]
fn the_metrics_of_a_large_job_are_bounded_and_have_the_culprit() {
    let folder = ended_job(512, 411, |_, _| {});
    let file = folder.path().join("job.prom");
    let top = json(&["top", path(&folder), "--metrics", file.to_str().unwrap()], 1);
    assert_eq!(
        json!([verdict(&top), top["diagnosis"]["host"]]),
        json!([["absent", [411]], "node51"])
    );
    let metrics = std::fs::read_to_string(file).unwrap();
    assert!(
        metrics.contains("\nringwright_at_fault{rank=\"411\",host=\"node51\"} 1\n"),
        "{metrics}"
    );
    assert_eq!(metrics.lines().filter(|line| line.starts_with("ringwright_at_fault")).count(), 256);
}

#[test]
fn odd_names_and_numbers_and_torn_files_stay_text() {
    const NAME: &str = "a\"} 1\nevil{b=\"\\\x1b[2J\u{9b}";
    let folder = ended_job(16, 5, |rank, snapshot| {
        snapshot["library"] = json!(NAME);
        snapshot["ranks"][0]["process"]["host"] = json!(NAME);
        snapshot["groups"][0]["name"] = json!(NAME);
        snapshot["calls"][0]["place"] = json!(NAME);
        if rank == 9 {
            snapshot["devices"][0]["ledger"] = json!(99);
            snapshot["ledgers"][0][0]["bytes"] = json!(u64::MAX);
            snapshot["heartbeat"]["interval_us"] = json!(-1e300);
            let queue = &mut snapshot["groups"][1]["members"][0]["queue"];
            queue["calls"] = json!([
                { "kind": { "collective": u64::MAX }, "call": 77, "order": u64::MAX, "state": "running" },
                { "kind": { "send": u32::MAX }, "call": 0, "order": 0, "state": "running" },
            ]);
        }
    });
    std::fs::write(folder.path().join("rank3.rec"), "{\"ringwright_recording\":1}\n{\"ranks\": [")
        .unwrap();
    let file = folder.path().join("job.prom");
    let top = ringwright(&["top", path(&folder), "--metrics", file.to_str().unwrap()]);
    assert!(
        top.stdout.contains("Rank 5 is at the root") && top.stdout.contains("rank3.rec"),
        "{top:?}"
    );
    let metrics = std::fs::read_to_string(file).unwrap();
    assert!(![&top.stdout, &metrics].iter().any(|text| text.contains(['\x1b', '\u{9b}'])));
    let series = ringwright_text::Regex::new(
        r#"^(# .*|ringwright_\w+\{(\w+="([^"\\]|\\["\\])*",?)+\} [0-9.]+)$"#,
    )
    .unwrap();
    assert_eq!(metrics.lines().find(|line| !series.is_match(line)), None);
}

/// What `top` shows after two processes have run these steps under `exec`.
fn after_own_processes(steps: &str) -> Value {
    let folder = tempdir().unwrap();
    let program =
        [env!("CARGO_BIN_EXE_ringwright"), "run", "--backend", "host", "--processes", "2"];
    let file = crate::common::scenario(&format!(
        "{{ cluster: {{ gpu: h100, gpus_per_node: 2 }}, workload: [ {steps} ] }}"
    ));
    let finished =
        ringwright(&[&["exec", "--dir", path(&folder), "--"], &program[..], &[&file]].concat());
    assert_eq!(finished.status, Some(0), "{finished:?}");
    json(&["top", path(&folder)], 0)
}

#[test]
fn a_job_that_ends_right_after_a_long_wait_is_not_stuck() {
    let top = after_own_processes("only: { ranks: [1], steps: [compute: 3s] }, barrier");
    assert_eq!(top["diagnosis"], Value::Null);
}

#[test]
fn ringwrights_own_processes_write_to_a_folder_too() {
    let top = after_own_processes("barrier, compute: 1200ms, barrier");
    assert_eq!(
        json!([top["library"], top["ranks"][1]["state"], top["groups"][0]["ranks"]]),
        json!(["ringwright", "finished", 2])
    );
}
