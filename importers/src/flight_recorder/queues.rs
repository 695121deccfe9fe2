//! Dumps as one snapshot, in which each member of a group has a queue of calls.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use indexmap::IndexSet;
use ringwright_telemetry::list_ranks;
use ringwright_telemetry::snapshot::{
    CallInfo, CallKind, CallQueue, CallState, Group, Member, QueuedCall, RankState, Snapshot,
};
use ringwright_types::Rank;
use ringwright_types::operation::Collective;

use super::dump::{Counts, Dump, Entry};

/// Of each rank's calls on a group, these are kept.
const LAST_FINISHED: usize = 8;
const FIRST_UNFINISHED: usize = 64;

#[derive(Default)]
struct ProcessGroup {
    description: String,
    /// Empty if the group has every rank.
    members: Arc<[Rank]>,
    /// Each queue, with the counts that stand in where it has no collective.
    queues: BTreeMap<Rank, (CallQueue, Option<Counts>)>,
    has_transfers: bool,
}

/// Takes in dumps one at a time, and keeps little of each.
#[derive(Default)]
pub struct JobQueues {
    /// Groups that were split off together may share a name, so their first members tell them apart.
    groups: BTreeMap<(String, Rank), ProcessGroup>,
    calls: IndexSet<CallInfo>,
    ranks: BTreeMap<Rank, RankState>,
    library: Option<String>,
    is_from_log: bool,
    /// Whether any call is known to have started. Only with its timing on does PyTorch record that.
    shows_starts: bool,
    /// The ranks whose dumps have no entry, so that only their counts can show unfinished calls.
    without_entries: Vec<Rank>,
}

fn call_info(entries: &[&Entry], has_types: bool) -> CallInfo {
    let Entry { operation, transfer, call_site, .. } = entries[0];
    let count = entries.iter().fold(0, |sum: u64, entry| sum.saturating_add(entry.operation.count));
    let name = match transfer {
        Some(transfer) if transfer.is_send => "send",
        Some(_) => "recv",
        None => operation.collective.name(),
    };
    let arguments = match operation.collective {
        // Their sizes may differ between ranks.
        Collective::AllToAll | Collective::Gather | Collective::Scatter | Collective::Barrier => {
            String::new()
        }
        _ if has_types => format!("{count} × {}", operation.data_type),
        _ => format!("{count} elements"),
    };
    let bytes = if has_types { count.saturating_mul(operation.data_type.bytes()) } else { 0 };
    CallInfo {
        name: name.into(),
        bytes,
        algorithm: String::new(),
        place: call_site.clone(),
        arguments,
    }
}

fn kind(entry: &Entry) -> CallKind {
    match entry.transfer {
        Some(transfer) if transfer.is_send => CallKind::Send(transfer.to),
        Some(transfer) => CallKind::Receive(transfer.from),
        None => CallKind::Collective(entry.sequence),
    }
}

impl JobQueues {
    pub fn has(&self, rank: Rank) -> bool {
        self.ranks.contains_key(&rank)
    }

    pub fn add(&mut self, rank: Rank, dump: &Dump) {
        let process = dump.process.clone().map(Arc::new);
        self.ranks.insert(rank, RankState { rank, process, ..RankState::default() });
        self.library = self.library.take().or(dump.library.clone());
        self.is_from_log |= dump.is_from_log;
        self.shows_starts |= dump.entries.iter().any(|entry| entry.state == CallState::Running);
        if dump.entries.is_empty() || dump.is_from_log {
            self.without_entries.push(rank);
        }
        let mut by_group = HashMap::<&str, Vec<&Entry>>::new();
        for entry in &dump.entries {
            by_group.entry(&entry.group).or_default().push(entry);
        }
        for (name, config) in &dump.groups {
            let entries = by_group.remove(&**name).unwrap_or_default();
            let queue = self.queue(&entries, !dump.is_from_log);
            let key = (name.clone(), config.members.first().copied().unwrap_or(0));
            let group = self.groups.entry(key).or_insert_with(|| ProcessGroup {
                description: config.description.clone(),
                members: config.members.clone(),
                ..ProcessGroup::default()
            });
            group.has_transfers |=
                entries.iter().any(|entry| entry.follows_transfers || entry.transfer.is_some());
            group.queues.insert(rank, (queue, dump.counts.get(name).copied()));
        }
    }

    fn queue(&mut self, entries: &[&Entry], has_types: bool) -> CallQueue {
        // Coalesced collectives share a number.
        let calls = entries.chunk_by(|a, b| a.transfer.is_none() && kind(a) == kind(b));
        let (finished, unfinished): (Vec<_>, Vec<_>) = calls.partition(|call| call[0].is_done());
        let kept = finished[finished.len().saturating_sub(LAST_FINISHED)..].iter();
        let queued = |call: &&[&Entry]| QueuedCall {
            kind: kind(call[0]),
            call: self.calls.insert_full(call_info(call, has_types)).0,
            order: call[0].batch,
            state: call[0].state,
            transfer_number: None,
        };
        let collectives = entries.iter().filter(|entry| entry.transfer.is_none());
        CallQueue {
            issued: collectives.map(|entry| entry.sequence).max().unwrap_or(0),
            calls: kept.chain(unfinished.iter().take(FIRST_UNFINISHED)).map(queued).collect(),
            ..CallQueue::default()
        }
    }

    fn group(&mut self, name: &str, mut group: ProcessGroup, world_size: u32) -> Group {
        let ranks = if group.members.is_empty() {
            (0..world_size).collect()
        } else {
            group.members.clone()
        };
        let mut members = Vec::new();
        let mut unseen = Vec::new();
        for (place, &rank) in (0..).zip(ranks.iter()) {
            // A dump leaves out the groups on which its rank has made no call.
            let unused = (self.has(rank) && !self.is_from_log).then(Default::default);
            let Some((mut queue, counts)) = group.queues.remove(&rank).or(unused) else {
                unseen.push(rank);
                continue;
            };
            if let Some(counts) = counts.filter(|_| queue.issued == 0 && !group.has_transfers) {
                queue.issued = counts.enqueued;
                if counts.completed < counts.enqueued
                    && self.without_entries.binary_search(&rank).is_ok()
                {
                    queue.calls.push(self.unknown_call(counts.completed + 1));
                }
            }
            for call in queue.calls.iter_mut().filter(|call| call.state == CallState::Unfinished) {
                call.state = if self.shows_starts { CallState::Queued } else { call.state };
            }
            let queue = Some(Box::new(CallQueue { place, ..queue }));
            members.push(Member { rank, queue, ..Member::default() });
        }
        members.sort_by_key(|member| member.rank);
        let name = match &*group.description {
            "" | "undefined" => format!("group {name}"),
            description => description.into(),
        };
        Group { name: name.into(), ranks: ranks.len() as u32, members, unseen, ..Group::default() }
    }

    fn unknown_call(&mut self, number: u64) -> QueuedCall {
        let (call, _) = self
            .calls
            .insert_full(CallInfo { name: CallInfo::UNKNOWN.into(), ..CallInfo::default() });
        QueuedCall {
            kind: CallKind::Collective(number),
            call,
            order: u64::MAX,
            state: CallState::Unfinished,
            transfer_number: None,
        }
    }

    /// With its diagnosis.
    pub fn finish(mut self) -> Snapshot {
        self.without_entries.sort_unstable();
        let listed = self.groups.values().flat_map(|group| group.members.iter());
        let world_size = listed.chain(self.ranks.keys()).max().map_or(0, |last| last + 1);
        let groups = std::mem::take(&mut self.groups).into_iter();
        let groups =
            groups.map(|((name, _), group)| self.group(&name, group, world_size)).collect();
        let missing = Vec::from_iter((0..world_size).filter(|&rank| !self.has(rank)));
        let lacking = if self.is_from_log { "no watchdog's line" } else { "no dump" };
        let warning = (!missing.is_empty())
            .then(|| format!("there is {lacking} of {}", list_ranks(&missing)));
        let mut job = Snapshot {
            library: self.library.unwrap_or("nccl".into()),
            ranks: self.ranks.into_values().collect(),
            groups,
            calls: self.calls.into_iter().collect(),
            warnings: warning.into_iter().collect(),
            ..Snapshot::default()
        };
        job.diagnosis = job.explain_waits(None);
        job.show_inferred_waits();
        job
    }
}
