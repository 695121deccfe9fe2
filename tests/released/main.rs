//! What the first release, commit 6033ebc, has written must still open, and programs written for it
//! must still build. The files here are that release's output, and are never regenerated.

mod api;
#[path = "../common/mod.rs"]
mod common;

use std::collections::BTreeSet;
use std::path::Path;

use common::json;
use ringwright_telemetry::recording::Reader;
use serde_json::Value;

const RECORDINGS: [&str; 4] = ["died", "fallback", "joining", "stuck"];

fn path_of(name: &str) -> String {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released").join(name);
    path.to_str().unwrap().into()
}

fn stored_json(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(path_of(name)).unwrap()).unwrap()
}

/// Later releases may add keys, and nothing else.
#[track_caller]
fn assert_contains(now: &Value, stored: &Value, path: &str) {
    match (now, stored) {
        (Value::Object(now), Value::Object(stored)) => {
            for (key, value) in stored {
                let path = format!("{path}.{key}");
                assert_contains(now.get(key).unwrap_or_else(|| panic!("no {path}")), value, &path);
            }
        }
        (Value::Array(now), Value::Array(stored)) if now.len() == stored.len() => {
            for (index, (now, stored)) in now.iter().zip(stored).enumerate() {
                assert_contains(now, stored, &format!("{path}[{index}]"));
            }
        }
        _ => assert_eq!(now, stored, "{path}"),
    }
}

#[test]
fn every_snapshot_of_a_recording_opens_whole() {
    let recordings = RECORDINGS.map(|name| format!("recordings/{name}.rec"));
    let dumps = (0..3).map(|rank| format!("dumps/rank{rank}.rec"));
    for name in recordings.into_iter().chain(dumps) {
        let text = std::fs::read_to_string(path_of(&name)).unwrap();
        let snapshots: Vec<_> = Reader::new(text.as_bytes()).unwrap().collect();
        assert_eq!(snapshots.len(), text.lines().count() - 1, "{name}");
        for (snapshot, line) in snapshots.into_iter().zip(text.lines().skip(1)) {
            // Going through text keeps an `f32` as short as it was written.
            let written = serde_json::to_string(&snapshot.unwrap()).unwrap();
            let now = serde_json::from_str(&written).unwrap();
            assert_contains(&now, &serde_json::from_str(line).unwrap(), &name);
        }
    }
}

#[test]
fn top_shows_recordings_and_dumps_as_it_did() {
    let recordings = RECORDINGS.map(|name| format!("recordings/{name}.rec"));
    for name in recordings.iter().map(String::as_str).chain(["dumps"]) {
        let stored = stored_json(&format!("{}.json", name.trim_end_matches(".rec")));
        // A folder's title is its path as it was given.
        let mut top = common::command(&["top", name, "--json"]);
        let finished = common::Finished::from(top.current_dir(path_of("")).output().unwrap());
        assert_contains(&serde_json::from_str(&finished.stdout).unwrap(), &stored, name);
    }
}

/// Each path to a value that is not null, with the value's type.
fn shape(value: &Value, path: &str, paths: &mut BTreeSet<String>) {
    let kind = match value {
        Value::Null => return,
        Value::Bool(_) => "bool",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(items) => {
            for item in items {
                shape(item, &format!("{path}[]"), paths);
            }
            "array"
        }
        Value::Object(entries) => {
            for (key, entry) in entries {
                shape(entry, &format!("{path}.{key}"), paths);
            }
            "object"
        }
    };
    paths.insert(format!("{path}: {kind}"));
}

/// Predictions may be corrected, so the figures are not compared.
#[test]
fn reports_keep_the_keys_and_types_of_schema_1() {
    let died = path_of("died.yaml");
    let commands: [(&str, &[&str], i32); 6] = [
        ("sim", &["sim", "decode-graph"], 0),
        ("sim-failure", &["sim", &died], 1),
        ("sim-training", &["sim", "llama-training"], 0),
        ("bench", &["bench", "all_reduce", "--scenario", "two-nodes", "--sizes", "1K"], 0),
        ("seeds", &["sim", "noisy-cluster", "--seeds", "2"], 0),
        ("sweep", &["sim", "two-nodes", "--sweep", "cluster.nodes=1,2"], 0),
    ];
    for (name, arguments, status) in commands {
        let mut stored = BTreeSet::new();
        shape(&stored_json(&format!("json/{name}.json")), "", &mut stored);
        let mut now = BTreeSet::new();
        shape(&json(arguments, status), "", &mut now);
        let lost: Vec<_> = stored.difference(&now).collect();
        assert!(lost.is_empty(), "{name} has lost {lost:?}");
    }
}
