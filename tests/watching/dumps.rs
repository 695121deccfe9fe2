//! `top` on the dumps of PyTorch's flight recorder.

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::common::{json, ringwright, scenario};
use crate::{path, verdict};

const RANKS: usize = 8;
const STEPS: u64 = 3;

/// A rank of a job with two groups of four and four groups of two. Each step uses one of each.
#[derive(Clone)]
struct Rank {
    rank: usize,
    entries: Vec<Value>,
    counts: [u64; 2],
}

const TENSOR: usize = 0;
const DATA: usize = 1;

impl Rank {
    fn group(&self, kind: usize) -> (String, &'static str, Vec<usize>) {
        let first = self.rank / 4 * 4;
        match kind {
            TENSOR => ((1 + self.rank / 4).to_string(), "tensor", (first..first + 4).collect()),
            _ => ((3 + self.rank % 4).to_string(), "data", vec![self.rank % 4, self.rank % 4 + 4]),
        }
    }

    fn call(&mut self, kind: usize, state: &str) -> &mut Value {
        self.counts[kind] += 1;
        let (name, description, _) = self.group(kind);
        self.entries.push(json!({
            "record_id": self.entries.len(), "pg_id": 1 + kind, "process_group": [name, description],
            "collective_seq_id": self.counts[kind], "profiling_name": "nccl:all_reduce", "state": state,
            "input_sizes": [[1024 << kind]], "input_dtypes": ["Float"], "time_created_ns": self.entries.len(),
            "frames": [{ "filename": "/lib/torch/distributed/c10d.py", "line": 9 }, { "filename": "/job/step.py", "line": 40 + kind }],
        }));
        self.entries.last_mut().unwrap()
    }

    fn dump(&self, has_finished_entries: bool) -> Value {
        let mut dump = json!({ "version": "2.9", "pg_config": {}, "pg_status": {} });
        for kind in [TENSOR, DATA] {
            let (name, description, ranks) = self.group(kind);
            dump["pg_config"][name] = json!({ "desc": description, "ranks": format!("{ranks:?}") });
            let is_done =
                |entry: &&Value| entry["pg_id"] == 1 + kind && entry["state"] == "completed";
            dump["pg_status"][(1 + kind).to_string()] = json!({
                "last_enqueued_collective": self.counts[kind].to_string(),
                "last_completed_collective": self.entries.iter().filter(is_done).count(),
            });
        }
        let kept = self
            .entries
            .iter()
            .filter(|entry| has_finished_entries || entry["state"] != "completed");
        dump["entries"] = kept.cloned().collect();
        dump
    }
}

fn healthy() -> Vec<Rank> {
    let rank = |rank| {
        let mut rank = Rank { rank, entries: Vec::new(), counts: [0; 2] };
        for kind in (0..STEPS).flat_map(|_| [TENSOR, DATA]) {
            rank.call(kind, "completed");
        }
        rank
    };
    (0..RANKS).map(rank).collect()
}

/// The others have made one more step, as far as it goes without the ranks in `absent`.
fn without(absent: &[usize]) -> Vec<Rank> {
    let mut job = healthy();
    let is_held = |rank: usize| absent.iter().any(|absent| absent / 4 == rank / 4);
    for rank in job.iter_mut().filter(|rank| !absent.contains(&rank.rank)) {
        rank.call(TENSOR, if is_held(rank.rank) { "scheduled" } else { "completed" });
        rank.call(DATA, "scheduled");
    }
    job
}

fn written(job: &[Rank], has_finished_entries: bool) -> TempDir {
    let folder = tempdir().unwrap();
    for rank in job {
        let file = folder.path().join(format!("trace_{}", rank.rank));
        std::fs::write(file, rank.dump(has_finished_entries).to_string()).unwrap();
    }
    std::fs::write(folder.path().join("notes.txt"), "restarted once").unwrap();
    std::fs::write(folder.path().join("config.json"), "{}").unwrap();
    folder
}

/// The diagnosis must be the same where the dumps hold only the unfinished calls.
#[track_caller]
fn diagnosis(job: &[Rank], kind: &str, ranks: &[usize]) -> Value {
    let [_, whole] = [false, true].map(|has_finished_entries| {
        let folder = written(job, has_finished_entries);
        let top = json(&["top", path(&folder)], 1);
        assert_eq!(verdict(&top), json!([kind, ranks]), "{:#}", top["diagnosis"]);
        if !ranks.is_empty() {
            json(&["sim", &scenario(&ringwright(&["import", path(&folder)]).stdout)], 1);
        }
        top
    });
    whole["diagnosis"].clone()
}

#[test]
fn a_healthy_job_has_no_diagnosis() {
    json(&["top", path(&written(&healthy(), true))], 0);
}

#[test]
fn every_absent_rank_is_named_and_none_of_those_that_it_holds_up() {
    assert_eq!(diagnosis(&without(&[6]), "absent", &[6])["call_site"], "step.py:40");
    assert_eq!(diagnosis(&without(&[1, 6]), "absent", &[1, 6])["rank"], 1);
}

#[test]
fn a_rank_without_a_dump_is_named_only_if_nothing_else_explains_the_hang() {
    let mut job = without(&[6]);
    job.remove(6);
    diagnosis(&job, "unseen", &[6]);

    let mut job = without(&[6]);
    job.remove(1);
    diagnosis(&job, "absent", &[6]);

    assert_eq!(diagnosis(&without(&[6])[4..5], "undecided", &[])["rank"], Value::Null);
}

#[test]
fn a_rank_that_has_not_finished_what_its_peers_have_is_stuck_on_its_gpu() {
    let mut job = without(&[5]);
    for entry in job[5].entries.iter_mut().rev().take(3) {
        entry["state"] = json!("scheduled");
    }
    diagnosis(&job, "gpu", &[5]);
}

#[test]
fn of_two_ranks_that_disagree_the_one_whose_call_nobody_else_makes_is_named() {
    let mut job = without(&[6]);
    let odd = job[6].call(DATA, "scheduled");
    odd["input_sizes"] = json!([[1]]);
    odd["frames"][1]["line"] = json!(77);
    assert_eq!(diagnosis(&job, "other_call", &[6])["call_site"], "step.py:77");
}

#[test]
fn a_call_that_all_ranks_have_made_decides_nothing() {
    let mut job = healthy();
    for rank in &mut job {
        rank.call(TENSOR, "scheduled");
    }
    diagnosis(&job, "undecided", &[]);
}

#[test]
fn the_sends_of_a_finished_batch_are_no_hang() {
    let mut job = healthy();
    for (name, state) in [("nccl:send 0->1", "scheduled"), ("nccl:coalesced", "completed")] {
        let entry = job[0].call(DATA, state);
        entry["profiling_name"] = json!(name);
        entry["collective_seq_id"] = json!(STEPS);
        entry["p2p_seq_id"] = json!(1);
    }
    json(&["top", path(&written(&job, true))], 0);
}

#[test]
fn a_torn_dump_is_left_out_with_a_warning() {
    let folder = written(&without(&[6]), true);
    std::fs::write(folder.path().join("trace_0"), "{\"version\": \"2.9\", \"entr").unwrap();
    let top = json(&["top", path(&folder)], 1);
    assert_eq!(verdict(&top), json!(["absent", [6]]));
    assert!(top["warnings"].to_string().contains("trace_0"), "{:#}", top["warnings"]);
}
