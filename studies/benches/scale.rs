//! The simulator's time and memory on large clusters, on one core.
//!
//!     cargo bench --bench scale

use std::path::Path;
use std::time::Instant;

use ringwright_runner::SimOptions;
use ringwright_scenarios::load;
use ringwright_studies::simulate;
use ringwright_text::BadInput;

/// Changes to the `slow-nic` example. The process's peak only grows, so the largest comes last.
const CASES: [(&str, &[&str]); 4] = [
    ("ring, healthy", &["faults=[]"]),
    ("ring, one slow NIC", &[]),
    ("all-to-all", &["cluster.nodes=256", "workload=[{ all_to_all: { size: 1GiB } }]"]),
    ("ring, one slow NIC", &["cluster.nodes=16384"]),
];

fn peak_memory() -> Option<String> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(format!("{} MiB", line.split_whitespace().next()?.parse::<u64>().ok()? / 1024))
}

fn main() -> Result<(), BadInput> {
    for (name, changes) in CASES {
        let changes: Vec<_> = changes.iter().map(|&change| change.to_owned()).collect();
        let start = Instant::now();
        let report = simulate(&load(Path::new("slow-nic"), &changes)?, &SimOptions::default())?;
        let limit = report.collectives.iter().flat_map(|call| &call.bottleneck);
        println!(
            "{name}, {} ranks: {:.2?} and {}; predicts {:.1} ms; {}",
            report.ranks,
            start.elapsed(),
            peak_memory().unwrap_or("unknown memory".into()),
            report.time_us / 1e3,
            limit.map(ToString::to_string).collect::<String>(),
        );
    }
    Ok(())
}
