//! The ranks of a run that make the others wait.

use std::collections::HashMap;

use ringwright_runner::RunResult;
use ringwright_telemetry::snapshot::Straggler;
use ringwright_telemetry::stragglers;

/// Ranks of a tree or a chain leave a call at different times, so a smaller share of delay says nothing.
const LEAST_SHARE: f64 = 0.05;

/// Only ranks that make the same calls are compared.
pub fn find(run: &RunResult, time_us: f64) -> Vec<Straggler> {
    let mut classes = HashMap::<Vec<u64>, Vec<_>>::new();
    for (rank, record) in (0..).zip(&run.records) {
        let calls = record.sites.iter().map(|site| site.calls).collect();
        let in_calls = record.sites.iter().map(|site| site.nanoseconds as f64 / 1e3).sum::<f64>();
        // A rank that leaves its last call early has not been late for that time.
        let early = time_us - record.finished.saturating_sub(record.started).as_secs_f64() * 1e6;
        classes.entry(calls).or_default().push((rank, in_calls + early));
    }
    let classes = classes.values().flat_map(|times| stragglers::find(times, time_us, LEAST_SHARE));
    let mut all = Vec::from_iter(classes);
    all.sort_by(|a, b| b.delay_us.total_cmp(&a.delay_us).then(a.rank.cmp(&b.rank)));
    all
}
