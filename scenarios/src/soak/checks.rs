//! What must hold of every simulated run, whatever its faults.

use super::draw::Case;
use crate::report::{Outcome, Performance};

/// The first violation, in words.
pub fn violation(case: &Case, performance: &Performance, outcome: Outcome) -> Option<String> {
    results(performance).or(progress(performance)).or(ledger(performance)).or_else(|| {
        let allowed = case.allowed;
        (!allowed.contains(&outcome))
            .then(|| format!("outcome: {outcome}, where the faults allow {allowed:?}"))
    })
}

/// A rank that was given no error has only right results.
fn results(performance: &Performance) -> Option<String> {
    let mut ranks = (0..).zip(&performance.records).filter(|(_, record)| record.fault.is_none());
    let (rank, _): (u32, _) =
        ranks.find(|(_, record)| record.sites.iter().any(|site| site.wrong > 0))?;
    Some(format!("results: rank {rank} was given wrong elements and no error"))
}

/// Every rank comes to an end, if need be with an error.
fn progress(performance: &Performance) -> Option<String> {
    performance.standstill.as_ref().filter(|standstill| standstill.outcome == Outcome::Hang)?;
    performance
        .waits
        .as_ref()
        .map(|waits| format!("progress: some rank waits for ever; {}", waits.cause))
}

fn ledger(performance: &Performance) -> Option<String> {
    performance.leftovers.first().map(|leftover| format!("ledger: {leftover}"))
}
