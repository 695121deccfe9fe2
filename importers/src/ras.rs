//! The JSON report of NCCL's RAS service, which counts each rank's launches of collectives.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use indexmap::IndexSet;
use ringwright_telemetry::list_ranks;
use ringwright_telemetry::snapshot::{
    CallInfo, CallKind, CallQueue, CallState, Group, HostState, Member, Process, QueuedCall,
    RankState, Snapshot,
};
use ringwright_types::Rank;
use ringwright_types::operation::Collective;
use serde::Deserialize;

pub const MAX_BYTES: u64 = 256 * ringwright_types::units::MIB;
/// NCCL's `ncclInProgress`, which is no error.
const IN_PROGRESS: i64 = 7;

#[derive(Deserialize)]
struct Report {
    nccl_version: String,
    communicators: Vec<Communicator>,
}

#[derive(Deserialize)]
struct Communicator {
    hash: String,
    /// Communicators of one split share the first hash.
    #[serde(default)]
    secondary_hash: String,
    size: u32,
    ranks: Vec<RankReport>,
    #[serde(default)]
    missing_ranks: Vec<RankReport>,
}

#[derive(Deserialize)]
struct RankReport {
    rank: Rank,
    host: String,
    pid: i64,
    cuda_dev: i64,
    #[serde(default)]
    status: Status,
    #[serde(default)]
    collective_counts: Counts,
}

/// By the function's name.
type Counts = BTreeMap<String, u64>;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    async_error: i64,
    unresponsive: bool,
    considered_dead: bool,
}

impl Communicator {
    fn all_ranks(&self) -> impl Iterator<Item = &RankReport> {
        self.ranks.iter().chain(&self.missing_ranks)
    }
}

impl RankReport {
    fn identity(&self) -> (&str, i64, i64) {
        (&self.host, self.pid, self.cuda_dev)
    }

    fn total(&self) -> u64 {
        self.collective_counts.values().fold(0, |sum, count| sum.saturating_add(*count))
    }

    /// The functions that it has launched more often than `least` says.
    fn ahead_of<'a>(&'a self, least: &'a Counts) -> impl Iterator<Item = &'a String> {
        let counts = self.collective_counts.iter();
        counts.filter(|(name, count)| Some(*count) > least.get(*name)).map(|(name, _)| name)
    }
}

pub fn is_report(start: &str) -> bool {
    start.contains("\"cuda_runtime_version\"") || start.contains("\"communicators")
}

struct Reader<'a> {
    /// By host, process and GPU.
    world_ranks: HashMap<(&'a str, i64, i64), Rank>,
    ranks: BTreeMap<Rank, RankState>,
    calls: IndexSet<CallInfo>,
    errors: BTreeMap<i64, Vec<Rank>>,
}

impl<'a> Reader<'a> {
    /// A rank that the largest communicator lacks gets a number after all others.
    fn add_rank(&mut self, report: &'a RankReport, is_world: bool) -> Rank {
        let next = self.ranks.keys().next_back().map_or(0, |last| last.saturating_add(1));
        let rank = *self.world_ranks.entry(report.identity()).or_insert(if is_world {
            report.rank
        } else {
            next
        });
        let process = report
            .pid
            .try_into()
            .ok()
            .map(|pid| Arc::new(Process { host: report.host.clone(), pid }));
        let known =
            self.ranks.entry(rank).or_insert(RankState { rank, process, ..RankState::default() });
        if report.status.considered_dead {
            known.state = HostState::Dead;
        } else if report.status.unresponsive {
            known.state = HostState::Silent;
        }
        if ![0, IN_PROGRESS].contains(&report.status.async_error) {
            self.errors.entry(report.status.async_error).or_default().push(rank);
        }
        rank
    }

    /// A rank that has launched more than all have in common is in the first call after those.
    fn group(&mut self, communicator: &'a Communicator, is_world: bool) -> Group {
        let mut least = communicator
            .ranks
            .first()
            .map(|first| first.collective_counts.clone())
            .unwrap_or_default();
        for (name, count) in communicator.ranks.iter().flat_map(|report| &report.collective_counts)
        {
            least.entry(name.clone()).and_modify(|least| *least = *count.min(least));
        }
        let number = least.values().fold(1, |sum: u64, count| sum.saturating_add(*count));
        let mut members = Vec::new();
        for report in communicator.all_ranks() {
            let name = match Vec::from_iter(report.ahead_of(&least))[..] {
                [] => None,
                [only] => Some(only.parse().map_or(CallInfo::UNKNOWN, Collective::name)),
                _ => Some(CallInfo::UNKNOWN),
            };
            let call = name.map(|name| QueuedCall {
                kind: CallKind::Collective(number),
                call: self
                    .calls
                    .insert_full(CallInfo { name: name.into(), ..CallInfo::default() })
                    .0,
                order: 0,
                state: CallState::Unfinished,
                transfer_number: None,
            });
            let calls = call.into_iter().collect();
            let queue = CallQueue {
                place: report.rank,
                issued: report.total(),
                calls,
                ..CallQueue::default()
            };
            let rank = self.add_rank(report, is_world);
            members.push(Member { rank, queue: Some(Box::new(queue)), ..Member::default() });
        }
        members.sort_by_key(|member| member.rank);
        Group {
            id: Some(format!("{} {}", communicator.hash, communicator.secondary_hash)),
            name: communicator.hash.as_str().into(),
            ranks: communicator.size,
            members,
            ..Group::default()
        }
    }
}

/// It has no diagnosis, since counts differ in a healthy job too.
pub fn snapshot(text: &str) -> Result<Snapshot, String> {
    let mut report: Report = serde_json::from_str(text)
        .map_err(|error| format!("it is no report of NCCL's RAS: {error}"))?;
    report.communicators.sort_by_key(|communicator| std::cmp::Reverse(communicator.size));
    let mut reader = Reader {
        world_ranks: HashMap::new(),
        ranks: BTreeMap::new(),
        calls: IndexSet::new(),
        errors: BTreeMap::new(),
    };
    let numbered = report.communicators.iter().enumerate();
    let groups =
        numbered.map(|(number, communicator)| reader.group(communicator, number == 0)).collect();
    let lost = Vec::from_iter(
        reader.ranks.values().filter(|each| each.state.is_broken()).map(|each| each.rank),
    );
    let mut warnings = vec![
        "RAS counts launches of collectives, so it shows no send, no receive, and no hang in which all \
         counts agree"
            .to_owned(),
    ];
    // At a job's end, one rank may save a checkpoint long after the others have left.
    if 2 * lost.len() > reader.ranks.len() {
        warnings.push(format!(
            "most ranks do not answer, and may have finished: {}",
            list_ranks(&lost)
        ));
        for rank_state in reader.ranks.values_mut().filter(|each| each.state.is_broken()) {
            rank_state.state = HostState::Finished;
        }
    }
    for (code, mut ranks) in reader.errors {
        ranks.sort_unstable();
        ranks.dedup();
        warnings.push(format!("NCCL has reported its error {code} on {}", list_ranks(&ranks)));
    }
    if report
        .communicators
        .first()
        .is_some_and(|largest| (largest.size as usize) < reader.ranks.len())
    {
        warnings.push(
            "no communicator has all ranks, so the ranks' numbers may not be the launcher's".into(),
        );
    }
    Ok(Snapshot {
        library: format!("nccl-{}", report.nccl_version),
        ranks: reader.ranks.into_values().collect(),
        groups,
        calls: reader.calls.into_iter().collect(),
        warnings,
        ..Snapshot::default()
    })
}
