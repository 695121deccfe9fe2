//! The folder of a job of any size, as its processes would write it.

use std::path::Path;

use serde_json::{Value, json};

/// Each rank is in a call of the world and has groups of 8 and of all nodes, but for `absent`.
pub fn snapshot(rank: u32, ranks: u32, absent: u32) -> Value {
    let group = |id: String, size: u32, place: u32, is_stuck: bool| {
        let call = |number: u64| {
            let state = if number == 9 { "running" } else { "finished" };
            json!({ "kind": { "collective": number }, "call": 0, "order": number, "state": state })
        };
        let issued = if is_stuck && rank != absent { 9 } else { 8 };
        let queue = json!({ "place": place, "issued": issued, "calls": Value::from_iter((1..=issued).map(call)) });
        let member = json!({ "rank": rank, "moved_bytes": 0, "channels": [], "queue": queue });
        json!({
            "id": id, "name": id, "origin": "", "ranks": size, "through_host": false, "is_leaked": false, "members": [member],
        })
    };
    let host = format!("node{}", rank / 8);
    let entry = json!({
        "holder": "communicator", "number": 0, "name": "world", "origin": "", "is_leaked": false,
        "purpose": "set-up", "on_host": false, "blocks": 1, "bytes": 1 << 28,
    });
    json!({
        "library": "nccl-2.28",
        "devices": [{
            "id": [host, (rank % 8).to_string()], "name": "H100", "node": 0, "capacity_bytes": 80u64 << 30,
            "context_bytes": 0, "ledger": 0,
        }],
        "ledgers": [[entry]],
        "ranks": [{ "rank": rank, "device": 0, "state": "running", "process": { "host": host, "pid": 1000 + rank } }],
        "groups": [
            group("world".into(), ranks, rank, true),
            group(host.clone(), 8, rank % 8, false),
            group(format!("rail{}", rank % 8), ranks / 8, rank / 8, false),
        ],
        "calls": [{ "name": "all_reduce", "bytes": 64, "algorithm": "", "place": "", "arguments": "16 × f32" }],
        "diagnosis": if rank == absent { Value::Null } else { json!({ "headline": "stuck for at least 9 s" }) },
        "heartbeat": { "interval_us": 6e7, "pid_namespace": "", "end": null },
    })
}

pub fn write(folder: &Path, rank: u32, snapshot: &Value) {
    let text = format!("{{\"ringwright_recording\":1}}\n{snapshot}\n");
    std::fs::write(folder.join(format!("rank{rank}.rec")), text).unwrap();
}
