//! Waits that follow from comparing the calls which a group's members have made.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use ringwright_types::Rank;

use super::evidence::{Evidence, Finding, Wait, needs_all};
use super::words::{SAME_CALLS, activity, have, list_ranks};
use crate::snapshot::{
    CallInfo, CallKind, CallQueue, CallState, Fault, Group, HostState, QueuedCall, Snapshot,
};

/// Ranks that disagree may finish some calls, so this many before the first unfinished one are compared.
const COMPARED_BEFORE: u64 = 4;
/// A group's members are compared at no more than this many collectives.
const MOST_POSITIONS: usize = 16;
pub const CHECK_THE_GPU: &str =
    "Look on that rank for a kernel that does not end, and for Xid errors in `dmesg`.";

type Queues<'a> = Vec<(Rank, &'a CallQueue)>;

struct Comparison<'a> {
    job: &'a Snapshot,
    /// For each rank, the order of its first unfinished call that can hold later ones back.
    first_unfinished: HashMap<Rank, u64>,
    /// How often each call is listed in the whole job.
    occurrences: HashMap<(&'a str, &'a str, &'a str), usize>,
}

fn queues_of(group: &Group) -> Queues<'_> {
    group
        .members
        .iter()
        .filter_map(|member| Some((member.rank, member.queue.as_deref()?)))
        .collect()
}

fn collective(queue: &CallQueue, number: u64) -> Option<&QueuedCall> {
    queue.calls.iter().find(|call| call.kind == CallKind::Collective(number))
}

fn first_unfinished_collective(queue: &CallQueue) -> Option<u64> {
    queue.unfinished().find_map(|call| match call.kind {
        CallKind::Collective(number) => Some(number),
        _ => None,
    })
}

fn has_finished(queue: &CallQueue, number: u64) -> bool {
    queue.issued >= number && first_unfinished_collective(queue).is_none_or(|first| first > number)
}

fn identity(call: &CallInfo) -> (&str, &str, &str) {
    (&call.name, &call.arguments, &call.place)
}

impl<'a> Comparison<'a> {
    fn new(job: &'a Snapshot) -> Self {
        let mut first_unfinished = HashMap::<Rank, u64>::new();
        let mut occurrences = HashMap::new();
        for (rank, queue) in job.groups.iter().flat_map(queues_of) {
            // Programs leave sends unfinished while they go on.
            for call in queue.unfinished().filter(|call| !matches!(call.kind, CallKind::Send(_))) {
                let first = first_unfinished.entry(rank).or_insert(call.order);
                *first = call.order.min(*first);
            }
            for call in queue.calls.iter().filter_map(|call| job.calls.get(call.call)) {
                *occurrences.entry(identity(call)).or_default() += 1;
            }
        }
        Self { job, first_unfinished, occurrences }
    }

    /// Whether the rank's GPU is in the call.
    fn is_in(&self, rank: Rank, call: &QueuedCall) -> bool {
        match call.state {
            CallState::Connecting | CallState::Running => true,
            CallState::Queued | CallState::Finished => false,
            CallState::Unfinished => {
                self.first_unfinished.get(&rank).is_none_or(|&first| call.order <= first)
            }
        }
    }

    /// A broken rank's record is older than the others'.
    fn is_current(&self, rank: Rank) -> bool {
        !self.job.state_of(rank).is_some_and(HostState::is_broken)
    }

    /// The finding, if the members' collectives of this number differ.
    fn mismatch(&self, group: &Group, queues: &Queues, number: u64) -> Option<Finding<'a>> {
        let mut variants = BTreeMap::<_, (&CallInfo, Vec<Rank>)>::new();
        for &(rank, queue) in queues {
            let call = collective(queue, number).and_then(|call| self.job.calls.get(call.call));
            if let Some(call) = call.filter(|call| call.name != CallInfo::UNKNOWN) {
                let key = (&call.name, &call.arguments);
                variants.entry(key).or_insert((call, Vec::new())).1.push(rank);
            }
        }
        // Where as many ranks make one call as the other, the job's other calls say which is usual.
        let support = |(call, ranks): &(&CallInfo, Vec<Rank>)| {
            (ranks.len(), self.occurrences.get(&identity(call)).copied())
        };
        let mut variants = Vec::from_iter(variants.into_values());
        variants.sort_by_key(|variant| std::cmp::Reverse(support(variant)));
        let [usual, odd, ..] = &variants[..] else { return None };
        let cause = format!(
            "as collective number {number}, {} called {}, where {} called {}",
            have(&odd.1),
            activity(&group.name, Some(odd.0)),
            have(&usual.1),
            activity(&group.name, Some(usual.0)),
        );
        if support(usual) == support(odd) {
            let cause = format!("{cause}; nothing shows which of them is right");
            return Some(Finding::new(Fault::OtherCall, Vec::new(), cause, &[SAME_CALLS]));
        }
        let ranks = variants[1..].iter().flat_map(|variant| variant.1.iter().copied()).collect();
        Some(Finding::new(Fault::OtherCall, ranks, cause, &[SAME_CALLS]).at(Some(odd.0)))
    }

    /// The finding, if a few members are still in a collective that the others have finished.
    fn lag(&self, group: &Group, queues: &Queues<'a>, number: u64) -> Option<Finding<'a>> {
        let is_behind = |(rank, queue): &&(Rank, &CallQueue)| {
            first_unfinished_collective(queue) == Some(number)
                && !queue.is_moving
                && self.is_current(*rank)
        };
        let behind = Vec::from_iter(queues.iter().filter(is_behind));
        let call = self.job.calls.get(collective(behind.first()?.1, number)?.call)?;
        let have_passed = |number| queues.iter().any(|(_, queue)| has_finished(queue, number));
        // A cut link can let some ranks finish a call, but not the next one too.
        let is_decided = have_passed(number.saturating_add(1))
            || have_passed(number) && 2 * behind.len() <= queues.len();
        let ranks = Vec::from_iter(behind.iter().map(|(rank, _)| *rank));
        let is_on_network = queues.iter().any(|(_, queue)| !queue.undelivered.is_empty());
        let is_reliable = queues.iter().all(|(_, queue)| !queue.may_run_ahead);
        (needs_all(call) && is_decided && is_reliable && !is_on_network).then(|| {
            let cause = format!(
                "{} not finished {}, though other ranks have, so {} stuck or has failed",
                have(&ranks),
                activity(&group.name, Some(call)),
                if ranks.len() == 1 { "its GPU is" } else { "each one's GPU is" },
            );
            Finding::new(Fault::Gpu, ranks, cause, &[CHECK_THE_GPU]).at(Some(call))
        })
    }

    fn wait(&self, group: &'a Group, queues: &Queues, number: u64) -> Option<Wait<'a>> {
        let mut wait = Wait::new(group, None, Vec::new());
        for &(rank, queue) in queues.iter().filter(|(_, queue)| !has_finished(queue, number)) {
            match collective(queue, number).filter(|call| self.is_in(rank, call)) {
                Some(call) if !queue.is_moving => {
                    wait.call = wait.call.or(self.job.calls.get(call.call));
                    wait.waiters.push(rank);
                    wait.is_connecting |= call.state == CallState::Connecting;
                }
                _ => wait.awaited.push(rank),
            }
        }
        let present = wait.waiters.len();
        wait.call.map(|_| Wait { present, unseen: group.unseen.clone(), ..wait })
    }

    fn add_collectives(&self, group: &'a Group, queues: &Queues<'a>, evidence: &mut Evidence<'a>) {
        let still = queues.iter().filter(|(_, queue)| !queue.is_moving);
        let numbers: BTreeSet<_> =
            still.filter_map(|(_, queue)| first_unfinished_collective(queue)).collect();
        let Some(&first) = numbers.first() else { return };
        let mut compared = first.saturating_sub(COMPARED_BEFORE)..=first;
        let mismatch = compared.find_map(|number| self.mismatch(group, queues, number));
        for number in numbers.into_iter().take(MOST_POSITIONS) {
            if mismatch.is_none() {
                evidence.findings.extend(self.lag(group, queues, number));
            }
            evidence.waits.extend(self.wait(group, queues, number));
        }
        evidence.findings.extend(mismatch);
    }

    fn add_transfers(&self, group: &'a Group, queues: &Queues<'a>, evidence: &mut Evidence<'a>) {
        let members: HashMap<_, _> =
            queues.iter().map(|&(rank, queue)| (queue.place, (rank, queue))).collect();
        let mut running = HashSet::new();
        for &(rank, queue) in queues {
            let calls = queue.unfinished().filter(|call| self.is_in(rank, call));
            running.extend(calls.map(|call| (queue.place, call.kind)));
        }
        for &(rank, queue) in queues.iter().filter(|(_, queue)| !queue.is_moving) {
            for call in queue.unfinished().filter(|call| self.is_in(rank, call)) {
                let (peer, counterpart) = match call.kind {
                    CallKind::Collective(_) => continue,
                    CallKind::Send(peer) => (peer, CallKind::Receive(queue.place)),
                    CallKind::Receive(peer) => (peer, CallKind::Send(queue.place)),
                };
                let Some(info) = self.job.calls.get(call.call) else { continue };
                let is_connecting = call.state == CallState::Connecting;
                let mut wait = Wait { is_connecting, ..Wait::new(group, Some(info), vec![rank]) };
                match members.get(&peer) {
                    None => wait.unseen = unseen_peer(group, &members, peer),
                    // A batch ends as a whole, so a transfer that is over may still show as running.
                    Some((_, theirs)) if has_served(theirs, counterpart, call) => continue,
                    Some(_) if running.contains(&(peer, counterpart)) => {}
                    Some(&(peer, _)) => wait.awaited.push(peer),
                }
                evidence.waits.push(wait);
            }
        }
    }
}

/// Whether a peer has finished its side of `transfer`.
fn has_served(peer: &CallQueue, counterpart: CallKind, transfer: &QueuedCall) -> bool {
    let (place, side) = match counterpart {
        CallKind::Send(place) => (place, 0),
        CallKind::Receive(place) => (place, 1),
        CallKind::Collective(_) => return false,
    };
    let made =
        peer.transfers.iter().find(|(other, _)| *other == place).map(|(_, counts)| counts[side]);
    let first_unfinished = peer.unfinished().find(|call| call.kind == counterpart);
    transfer.transfer_number.is_some_and(|number| {
        made >= Some(number)
            && first_unfinished.is_none_or(|first| first.transfer_number > Some(number))
    })
}

/// The world rank of the member at `place`, or all that it may be.
fn unseen_peer<T>(group: &Group, seen: &HashMap<Rank, T>, place: Rank) -> Vec<Rank> {
    let is_whole = seen.len() + group.unseen.len() == group.ranks as usize;
    let index =
        (0..place.min(group.ranks)).filter(|earlier| is_whole && !seen.contains_key(earlier));
    let known = is_whole.then(|| group.unseen.get(index.count())).flatten();
    known.map_or_else(|| group.unseen.clone(), |&rank| vec![rank])
}

/// The finding, if the sends of a call that all ranks are in do not get through.
pub fn cut_off<'a>(wait: &Wait<'a>) -> Option<Finding<'a>> {
    let queues = queues_of(wait.group);
    let ranks: HashMap<_, _> = queues.iter().map(|(rank, queue)| (queue.place, *rank)).collect();
    let mut pairs = Vec::new();
    for &(rank, queue) in &queues {
        pairs.extend(queue.undelivered.iter().filter_map(|peer| Some([rank, *ranks.get(peer)?])));
    }
    let &[from, to] = pairs.first()?;
    let is_in_all = |rank: &Rank| pairs.iter().all(|pair| pair.contains(rank));
    let remedies =
        &["Check the NICs, cables and switch ports of those ranks, with `ibstat` or `ethtool`."];
    let activity = wait.activity();
    let finding = match Vec::from_iter([from, to].into_iter().filter(is_in_all))[..] {
        [rank] => {
            let cause = format!(
                "rank {rank} is cut off: in {activity}, all sends that the network does not deliver \
                 are from it or to it"
            );
            Finding::new(Fault::Network, vec![rank], cause, remedies)
        }
        _ => {
            let ends = BTreeSet::from_iter(pairs.iter().flatten().copied());
            let cause = format!(
                "in {activity}, the network does not deliver the sends between {}; nothing shows \
                 which end is at fault",
                list_ranks(&Vec::from_iter(ends))
            );
            Finding::new(Fault::Network, Vec::new(), cause, remedies)
        }
    };
    Some(finding.at(wait.call))
}

/// The finding for ranks that have made a call, if nothing of theirs is running.
pub fn not_started<'a>(ranks: Vec<Rank>, wait: &Wait<'a>) -> Finding<'a> {
    let gpus = if ranks.len() == 1 { "its GPU has" } else { "their GPUs have" };
    let cause = format!(
        "{} made the call, but {gpus} not got to it, and the others wait in {}",
        have(&ranks),
        wait.activity()
    );
    Finding::new(Fault::Gpu, ranks, cause, &[CHECK_THE_GPU]).at(wait.call)
}

impl<'a> Evidence<'a> {
    pub(super) fn add_queues(&mut self, job: &'a Snapshot) {
        let comparison = Comparison::new(job);
        for group in &job.groups {
            let queues = queues_of(group);
            comparison.add_collectives(group, &queues, self);
            comparison.add_transfers(group, &queues, self);
        }
    }
}
