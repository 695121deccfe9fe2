//! The simulator's time and memory on large clusters, on one core.
//!
//!     cargo bench --bench scale

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use ringwright_runner::SimOptions;
use ringwright_scenarios::load;
use ringwright_studies::simulate;
use ringwright_text::BadInput;

const THREE_TIERS: &str = "cluster.network={ nodes_per_pod: 512, pod_oversubscription: 4 }";
/// Changes to the `slow-nic` example.
const CASES: [(&str, &[&str]); 5] = [
    ("ring, healthy", &["faults=[]"]),
    ("ring, one slow NIC", &[]),
    ("all-to-all", &["cluster.nodes=256", "workload=[{ all_to_all: { size: 1GiB } }]"]),
    ("ring, three tiers", &["cluster.nodes=1638", THREE_TIERS]),
    ("ring, three tiers", &["cluster.nodes=16384", THREE_TIERS]),
];

fn peak_memory() -> Option<String> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(format!("{} MiB", line.split_whitespace().next()?.parse::<u64>().ok()? / 1024))
}

fn main() -> Result<(), BadInput> {
    // A process's peak only grows, so each case has a process of its own.
    let Some(case) =
        std::env::args().nth(1).and_then(|number| CASES.get(number.parse::<usize>().ok()?))
    else {
        for number in 0..CASES.len() {
            let status = std::env::current_exe()
                .and_then(|own| Command::new(own).arg(number.to_string()).status());
            assert!(status.is_ok_and(|status| status.success()));
        }
        return Ok(());
    };
    let (name, changes) = case;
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
    Ok(())
}
