//! What the profiler plugin costs the host for each call, and how long `top` takes on a large job.
//!
//!     cargo bench --bench watching

#[path = "../tests/watching/large_job.rs"]
mod large_job;
#[path = "../tests/watching/stand_ins/mod.rs"]
mod stand_ins;

use std::process::Command;
use std::time::Instant;

use stand_ins::StandIns;

const RANKS: u32 = 16_384;

fn main() {
    for channels in [2, 16, 32] {
        let stand_ins = StandIns::build(5, channels);
        let output =
            stand_ins.watch().arg(stand_ins.job()).args(["speed", "1000000"]).output().unwrap();
        let nanoseconds = String::from_utf8_lossy(&output.stdout);
        println!("all events of a call on {channels} channels: {} ns", nanoseconds.trim());
    }
    let folder = tempfile::tempdir().unwrap();
    for rank in 0..RANKS {
        large_job::write(folder.path(), rank, &large_job::snapshot(rank, RANKS, RANKS / 3));
    }
    let start = Instant::now();
    let top = Command::new(env!("CARGO_BIN_EXE_ringwright"))
        .arg("top")
        .arg(folder.path())
        .output()
        .unwrap();
    assert!(
        String::from_utf8_lossy(&top.stdout)
            .contains(&format!("Rank {} is at the root", RANKS / 3))
    );
    println!("top on a folder of {RANKS} ranks: {:.2?}", start.elapsed());
}
