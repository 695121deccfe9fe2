//! The first failure of a performance, in world ranks and plain words.

use std::sync::Arc;

use ringwright_engine::{Error, Rank};
use serde::Serialize;

use super::Performance;
use crate::player::Fault;
use crate::scenario::Site;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Completed,
    OutOfMemory,
    Hang,
    Mismatch,
    Error,
}

#[derive(Clone, Debug, Serialize)]
pub struct Failure {
    /// The world rank at the root of it.
    pub rank: Rank,
    /// The pass of the outermost `repeat`, from 1.
    pub iteration: Option<u64>,
    pub line: Option<u32>,
    pub request_bytes: Option<u64>,
    pub request_number: Option<u64>,
    pub cause: String,
    pub remedies: Vec<String>,
}

pub(crate) fn diagnose(
    performance: &Performance,
    sites: &[Arc<Site>],
) -> (Outcome, Option<Failure>) {
    let faults = performance.records.iter().filter_map(|record| record.fault.as_ref());
    let is_consequence =
        |fault: &Fault| matches!(fault.error, Error::Aborted { .. } | Error::PeerFailed { .. });
    if let Some(fault) = faults.min_by_key(|fault| (is_consequence(fault), fault.at)) {
        let (outcome, failure) = explain(fault, performance.has_deadline);
        return (outcome, Some(failure));
    }
    let mut results = (0..)
        .zip(&performance.records)
        .flat_map(|(rank, record)| sites.iter().zip(&record.sites).map(move |pair| (rank, pair)));
    let Some((rank, (site, record))) = results.find(|(_, (_, record))| record.wrong > 0) else {
        return (Outcome::Completed, None);
    };
    let failure = Failure {
        rank,
        iteration: None,
        line: Some(site.line),
        request_bytes: None,
        request_number: None,
        cause: format!("rank {rank} got {} wrong elements", record.wrong),
        remedies: vec![
            "Check that all ranks make their calls in the same order; if so, report this as a bug."
                .into(),
        ],
    };
    (Outcome::Error, Some(failure))
}

fn explain(fault: &Fault, has_deadline: bool) -> (Outcome, Failure) {
    let world = |rank: Rank| {
        fault.within.as_ref().map_or(rank, |(group, set)| group.world_rank(*set, rank))
    };
    let (reporter, error) = match &fault.error {
        Error::PeerFailed { rank, cause } => (world(*rank), &**cause),
        error => (fault.rank, error),
    };
    const SAME_CALLS: &str = "Make every rank of the group issue the same calls in the same order.";
    let (outcome, rank, cause, remedies): (_, _, _, &[&str]) = match error.clone() {
        Error::OutOfMemory { .. } => {
            let remedies = &[
                "Destroy groups that are no longer used.",
                "Allocate less, or use GPUs with more memory.",
            ];
            (Outcome::OutOfMemory, reporter, format!("rank {reporter} is {error}"), remedies)
        }
        Error::OverBudget { .. } => {
            let remedies = &["Destroy groups that are no longer used.", "Raise RINGWRIGHT_BUDGET."];
            (Outcome::OutOfMemory, reporter, format!("on rank {reporter}, {error}"), remedies)
        }
        Error::Mismatch { rank, called, peer, peer_called } => {
            let (rank, peer) = (world(rank), world(peer));
            (
                Outcome::Mismatch,
                peer,
                Error::Mismatch { rank, called, peer, peer_called }.to_string(),
                &[SAME_CALLS],
            )
        }
        Error::Timeout { rank, waiter, after } => {
            let (rank, waiter) = (world(rank), world(waiter));
            let cause = match has_deadline {
                true => Error::Timeout { rank, waiter, after }.to_string(),
                false => format!("rank {waiter} waits for ever for rank {rank}"),
            };
            let remedies = &[
                SAME_CALLS,
                "Put sends and receives that cross into one `batch`.",
                "If the rank is only slow, raise RINGWRIGHT_TIMEOUT.",
            ];
            (Outcome::Hang, rank, cause, remedies)
        }
        Error::Left { rank } => {
            let cause = format!(
                "rank {} is done with the group, but rank {reporter} still waits for it",
                world(rank)
            );
            (Outcome::Hang, world(rank), cause, &[SAME_CALLS])
        }
        _ => (Outcome::Error, reporter, format!("rank {reporter}: {error}"), &[]),
    };
    let failure = Failure {
        rank,
        iteration: Some(fault.iteration).filter(|&iteration| iteration > 0),
        line: fault.line.filter(|&line| line > 0),
        request_bytes: error.requested(),
        request_number: fault.request_number,
        cause: fault
            .within
            .iter()
            .fold(cause, |cause, (group, _)| format!("{cause} (group `{}`)", group.name)),
        remedies: remedies.iter().map(|&remedy| remedy.into()).collect(),
    };
    (outcome, failure)
}
