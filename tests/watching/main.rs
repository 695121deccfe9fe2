//! Watching and diagnosing jobs that run on NCCL: live, through stand-ins, and from what they leave.

#[path = "../common/mod.rs"]
mod common;
mod dumps;
mod folders;
mod large_job;
mod logs;
mod plugin;
mod ras;
mod simulated;
mod stand_ins;

use serde_json::{Value, json};

/// The kind of a diagnosis, and its ranks.
fn verdict(top: &Value) -> Value {
    json!([top["diagnosis"]["kind"], top["diagnosis"]["ranks"]])
}

fn path(folder: &tempfile::TempDir) -> &str {
    folder.path().to_str().unwrap()
}
