//! The first failure of a run, in world ranks and plain words.

use std::cmp::Reverse;
use std::sync::Arc;

use ringwright_runner::{Fault, Outcome, RunResult};
use ringwright_telemetry::SAME_CALLS;
use ringwright_telemetry::snapshot::{self, Diagnosis};
use ringwright_types::units::Span;
use ringwright_types::{Error, Limit, Rank};
use ringwright_workloads::{CallSite, Position};
use serde::Serialize;

#[derive(Clone, Debug, Serialize)]
pub struct Failure {
    /// The world rank at the root of it.
    pub rank: Rank,
    /// All that are at fault, in order.
    pub ranks: Vec<Rank>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<snapshot::Fault>,
    /// The pass of the outermost `repeat`, from 1.
    pub iteration: Option<u64>,
    pub line: Option<u32>,
    pub request_bytes: Option<u64>,
    pub request_number: Option<u64>,
    pub cause: String,
    /// Who waits for whom, up to that rank.
    pub chain: Vec<String>,
    pub remedies: Vec<String>,
}

impl Failure {
    fn new(diagnosis: Diagnosis, Position { iteration, line }: Position) -> Self {
        let Diagnosis { rank, ranks, kind, cause, chain, remedies, .. } = diagnosis;
        Self {
            rank: rank.unwrap_or_default(),
            ranks,
            kind,
            iteration,
            line,
            request_bytes: None,
            request_number: None,
            cause,
            chain,
            remedies,
        }
    }

    /// Such as "hang, line 9, iteration 3".
    pub fn headline(&self, outcome: Outcome) -> String {
        match (Position { iteration: self.iteration, line: self.line }).to_string() {
            position if position.is_empty() => outcome.to_string(),
            position => format!("{outcome}, {position}"),
        }
    }
}

fn plain(rank: Rank, cause: String, remedies: &[&str]) -> Diagnosis {
    Diagnosis::of(rank, cause, remedies.iter().map(|&remedy| remedy.into()).collect())
}

pub fn diagnose(run: &RunResult, sites: &[Arc<CallSite>]) -> (Outcome, Option<Failure>) {
    if let Some((stall, waits)) = run.stall.as_ref().zip(run.waits.clone()) {
        return (stall.outcome, Some(Failure::new(waits, stall.position)));
    }
    let faults = run.records.iter().filter_map(|record| record.fault.as_ref());
    // A survivor knows better than the dead where the workload was.
    let remoteness = |fault: &Fault| match fault.error {
        Error::Died { .. } => u8::from(fault.within.is_none()),
        Error::Aborted { .. } | Error::PeerFailed { .. } => 2,
        _ => 0,
    };
    if let Some(fault) = faults.min_by_key(|fault| (remoteness(fault), fault.at)) {
        let (outcome, diagnosis) = explain(fault, run, sites);
        let request_bytes = fault.error.root().requested();
        let request_number = fault.request_number;
        let failure =
            Failure { request_bytes, request_number, ..Failure::new(diagnosis, fault.position) };
        return (outcome, Some(failure));
    }
    let mut results = (0..)
        .zip(&run.records)
        .flat_map(|(rank, record)| sites.iter().zip(&record.sites).map(move |pair| (rank, pair)));
    let Some((rank, (site, record))) = results.find(|(_, (_, record))| record.wrong > 0) else {
        return (Outcome::Completed, None);
    };
    let remedy =
        "Check that all ranks make their calls in the same order; if so, report this as a bug.";
    let diagnosis =
        plain(rank, format!("rank {rank} got {} wrong elements", record.wrong), &[remedy]);
    (
        Outcome::Error,
        Some(Failure::new(diagnosis, Position { iteration: None, line: Some(site.line) })),
    )
}

/// How many ranks have made the call of `rank` that has this description.
fn callers_of(rank: Rank, called: &str, run: &RunResult, sites: &[Arc<CallSite>]) -> usize {
    let is_it = |site: &&Arc<CallSite>| {
        let ranks = site.group.place(rank).map_or(1, |place| place.ranks);
        run.records[rank as usize].sites.get(site.number).is_some_and(|own| own.calls > 0)
            && site.calls.iter().any(|call| call.operation(ranks).to_string() == called)
    };
    let callers = |site: &Arc<CallSite>| {
        run.records.iter().filter(|record| record.sites[site.number].calls > 0).count()
    };
    sites.iter().filter(is_it).map(callers).min().unwrap_or(usize::MAX)
}

fn explain(fault: &Fault, run: &RunResult, sites: &[Arc<CallSite>]) -> (Outcome, Diagnosis) {
    let world = |rank: Rank| {
        fault.within.as_ref().map_or(rank, |(group, set)| group.world_rank(*set, rank))
    };
    let (reporter, error) = match fault.error.clone().renumbered(world) {
        Error::PeerFailed { rank, cause } => (rank, *cause),
        error => (fault.rank, error),
    };
    let group = fault.within.iter().map(|(group, _)| format!(" (group `{}`)", group.name));
    let message = format!("{error}{}", group.collect::<String>());
    match error {
        Error::OutOfMemory { .. } => {
            (Outcome::OutOfMemory, plain(reporter, format!("rank {reporter} is {message}"), &[]))
        }
        Error::OverBudget { .. } => {
            let remedies = &["Raise RINGWRIGHT_BUDGET."];
            (
                Outcome::OutOfMemory,
                plain(reporter, format!("on rank {reporter}, {message}"), remedies),
            )
        }
        Error::Exhausted { limit, .. } => (
            Outcome::Error,
            plain(reporter, format!("rank {reporter} is {message}"), remedies_for(limit)),
        ),
        Error::Mismatch { rank, called, peer, peer_called } => {
            let weigh = |(rank, called): (Rank, String)| {
                (callers_of(rank, &called, run, sites), Reverse(rank))
            };
            let (_, Reverse(culprit)) = weigh((rank, called)).min(weigh((peer, peer_called)));
            let unnoticed = if run.is_vendor {
                "; this library does not check, and would hang or give wrong results"
            } else {
                ""
            };
            (Outcome::Mismatch, plain(culprit, message + unnoticed, &[SAME_CALLS]))
        }
        Error::Timeout { rank, after, .. } => {
            let waits = run.waits.clone().unwrap_or_else(|| plain(rank, message, &[SAME_CALLS]));
            let cause = format!("{}; the deadline passed after {}", waits.cause, Span(after));
            (Outcome::Hang, Diagnosis { cause, ..waits })
        }
        Error::Left { rank } => {
            // The last snapshot may be older than the failure.
            let is_current = |waits: &Diagnosis| {
                waits.ranks.contains(&rank) || waits.kind == Some(snapshot::Fault::OtherCall)
            };
            let waits = run.waits.clone().filter(is_current);
            (Outcome::Hang, waits.unwrap_or_else(|| plain(rank, message, &[SAME_CALLS])))
        }
        Error::Died { rank } => {
            let remedies = &["Restart from a checkpoint, or shrink the group around the rank."];
            (Outcome::Error, plain(rank, message, remedies))
        }
        _ => {
            let quirks =
                if matches!(error, Error::Driver(_)) { run.quirks.iter() } else { [].iter() };
            let known = quirks.clone().map(|quirk| format!("; here {}", quirk.description()));
            let remedies: Vec<_> = quirks.flat_map(|quirk| quirk.remedies()).copied().collect();
            let cause = format!("on rank {reporter}, {message}{}", known.collect::<String>());
            (Outcome::Error, plain(reporter, cause, &remedies))
        }
    }
}

fn remedies_for(limit: Limit) -> &'static [&'static str] {
    match limit {
        Limit::SharedMemory => &["Make /dev/shm larger; in Docker, with --shm-size."],
        Limit::LockedMemory => &["Raise `ulimit -l`, and check it inside the launched processes."],
        Limit::Descriptors => &["Share or destroy groups.", "Raise the hard limit of `ulimit -n`."],
        Limit::Bar1 => {
            &["Turn on resizable BAR, or use GPUs with a large BAR1.", "Turn GPUDirect off."]
        }
        _ => &["Set NCCL_NVLS_ENABLE=0, or make fewer groups of more than two GPUs in a node."],
    }
}
