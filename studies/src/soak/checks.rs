//! What must hold of every simulated run, whatever its faults.

use ringwright_runner::{Outcome, RunResult};

use super::generate::Case;

/// The first violation, in words.
pub fn violation(case: &Case, run: &RunResult, outcome: Outcome) -> Option<String> {
    results(run).or(progress(run)).or(ledger(run)).or_else(|| {
        let allowed = case.allowed;
        (!allowed.contains(&outcome))
            .then(|| format!("outcome: {outcome}, where the faults allow {allowed:?}"))
    })
}

/// A rank that was given no error has only right results.
fn results(run: &RunResult) -> Option<String> {
    let mut ranks = (0..).zip(&run.records).filter(|(_, record)| record.fault.is_none());
    let (rank, _): (u32, _) =
        ranks.find(|(_, record)| record.sites.iter().any(|site| site.wrong > 0))?;
    Some(format!("results: rank {rank} was given wrong elements and no error"))
}

/// Every rank comes to an end, if need be with an error.
fn progress(run: &RunResult) -> Option<String> {
    run.stall.as_ref().filter(|stall| stall.outcome == Outcome::Hang)?;
    run.waits.as_ref().map(|waits| format!("progress: some rank waits for ever; {}", waits.cause))
}

fn ledger(run: &RunResult) -> Option<String> {
    run.leftovers.first().map(|leftover| format!("ledger: {leftover}"))
}
