//! Who waits for whom, and what that says of the cause.

use std::collections::BTreeMap;

use ringwright_types::units::Bytes;
use ringwright_types::{Error, Rank};

use crate::snapshot::{CallInfo, Diagnosis, Group, HostState, Member, Snapshot, WaitKind};

/// Links shown from each end of a long chain.
const ENDS: usize = 4;
pub const SAME_CALLS: &str = "Make every rank of a group issue the same calls in the same order.";

#[derive(Clone, Copy)]
struct Edge<'a> {
    waiter: Rank,
    awaited: WaitKind,
    peer: Rank,
    group: &'a str,
    /// `None` while the group is being made.
    call: Option<&'a CallInfo>,
}

impl Edge<'_> {
    fn activity(&self) -> String {
        let Some(CallInfo { name, bytes, place, .. }) = self.call else {
            return format!("the creation of group `{}`", self.group);
        };
        let size = if *bytes > 0 { format!(" of {}", Bytes(*bytes)) } else { String::new() };
        let place = if place.is_empty() { String::new() } else { format!(" ({place})") };
        format!("{name}{size} on `{}`{place}", self.group)
    }

    fn describe(&self) -> String {
        let what = if self.awaited == WaitKind::Handshake { "to arrive" } else { "to move data" };
        format!("rank {} in {} waits for rank {} {what}", self.waiter, self.activity(), self.peer)
    }
}

impl Group {
    pub fn first_waiter(&self) -> Option<Rank> {
        let waits = |member: &&Member| member.channels.iter().any(|channel| channel.wait.is_some());
        self.members.iter().find(waits).map(|member| member.rank)
    }

    /// The rank that failed this group by leaving it, and the failure's words.
    fn departure(&self) -> Option<(Rank, &str)> {
        let rank = self.culprit?;
        let failure = self.failure.as_deref()?;
        // Format 1 holds a failure as text only.
        (failure == Error::Left { rank }.to_string()).then_some((rank, failure))
    }

    /// Whether this is the same group, and no member has got any further.
    pub fn stands_as(&self, other: &Self) -> bool {
        let progress = |member: &Member| {
            let shares = member.channels.iter().map(|channel| channel.share_done).sum::<f32>();
            (member.rank, member.moved_bytes, member.channels.len(), shares)
        };
        (&self.name, &self.origin) == (&other.name, &other.origin)
            && self.members.iter().map(progress).eq(other.members.iter().map(progress))
    }
}

impl Snapshot {
    pub fn state_of(&self, rank: Rank) -> Option<&HostState> {
        let position = self.ranks.binary_search_by_key(&rank, |rank_state| rank_state.rank).ok()?;
        Some(&self.ranks[position].state)
    }

    /// Each rank's most telling wait: one for an absent peer says more than one for data.
    fn edges(&self) -> BTreeMap<Rank, Edge<'_>> {
        let in_calls = self.groups.iter().flat_map(|group| {
            let members = group.members.iter();
            let channels = members.flat_map(|each| each.channels.iter().map(|c| (each.rank, c)));
            channels.filter_map(move |(waiter, channel)| {
                let (awaited, peer) = channel.wait?;
                let call = Some(self.calls.get(channel.call)?);
                Some(Edge { waiter, awaited, peer, group: &group.name, call })
            })
        });
        let joining = self.ranks.iter().filter_map(|rank_state| {
            let HostState::Initializing { group, missing_rank } = &rank_state.state else {
                return None;
            };
            let waiter = rank_state.rank;
            let awaited = WaitKind::Handshake;
            Some(Edge { waiter, awaited, peer: *missing_rank, group, call: None })
        });
        let is_root =
            |rank| matches!(self.state_of(rank), Some(HostState::Dead | HostState::Stuck { .. }));
        let telling = |edge: &Edge| (!is_root(edge.peer), edge.awaited);
        let mut edges = BTreeMap::<Rank, Edge>::new();
        for edge in in_calls.chain(joining) {
            if edge.peer != edge.waiter && !is_root(edge.waiter) {
                let best = edges.entry(edge.waiter).or_insert(edge);
                *best = std::cmp::min_by_key(*best, edge, telling);
            }
        }
        edges
    }

    /// Follows the waits from `start`, or from the first rank that waits, to their root. Whether
    /// they will ever end is for the caller to know.
    pub fn explain_waits(&self, start: Option<Rank>) -> Option<Diagnosis> {
        let mut edges = self.edges();
        let stuck = self
            .ranks
            .iter()
            .find(|rank_state| matches!(rank_state.state, HostState::Stuck { .. }));
        let first = start.filter(|rank| edges.contains_key(rank)).or(edges.keys().next().copied());
        let mut rank = first.or(stuck.map(|rank_state| rank_state.rank))?;
        let mut chain = Vec::new();
        while let Some(edge) = edges.remove(&rank) {
            rank = edge.peer;
            chain.push(edge);
        }
        // The waits may lead to a rank that is only late, but one that has left ended the job.
        let waited_in = |group: &&Group| chain.iter().any(|edge| edge.group == &*group.name);
        let departure = self.groups.iter().filter(waited_in).find_map(Group::departure);
        if let Some((leaver, failure)) = departure
            && leaver != rank
        {
            return Some(Diagnosis {
                headline: "hang".into(),
                rank: leaver,
                cause: failure.into(),
                chain: Vec::new(),
                remedies: vec![SAME_CALLS.into()],
            });
        }
        let (cause, remedies) = match chain.iter().position(|edge| edge.waiter == rank) {
            Some(start) => {
                rank = chain[start..].iter().map(|edge| edge.waiter).fold(rank, Rank::min);
                explain_cycle(&chain[start..])
            }
            None => self.explain_root(rank, chain.last()),
        };
        let mut chain: Vec<_> = chain.iter().map(Edge::describe).collect();
        if chain.len() > 2 * ENDS + 1 {
            let skipped = format!("… through {} more ranks …", chain.len() - 2 * ENDS);
            chain.splice(ENDS..chain.len() - ENDS, [skipped]);
        }
        Some(Diagnosis { headline: "hang".into(), rank, cause, chain, remedies })
    }

    fn explain_root(&self, rank: Rank, last: Option<&Edge>) -> (String, Vec<String>) {
        let activity = last.map(Edge::activity).unwrap_or_default();
        let (cause, remedies): (_, &[&str]) = match self.state_of(rank) {
            Some(HostState::Stuck { cause, remedies }) => {
                return (format!("on rank {rank}, {cause}"), remedies.clone());
            }
            Some(HostState::Dead) => (
                format!("rank {rank} has died, and nothing tells the ranks that wait for it"),
                &["Set a timeout and abort on it, then restart or shrink the group."],
            ),
            Some(HostState::Finished) => (
                format!("rank {rank} has finished without taking part in {activity}"),
                &[SAME_CALLS, "Look for a call that depends on the rank or on its data."],
            ),
            None => (
                format!("rank {rank}, which cannot be seen from here, holds up {activity}"),
                &["Look at that rank's process."],
            ),
            _ => (
                format!("rank {rank} waits for nobody, but has not reached {activity}"),
                &[SAME_CALLS, "If the rank is only slow, raise RINGWRIGHT_TIMEOUT."],
            ),
        };
        (cause, remedies.iter().map(|&remedy| remedy.into()).collect())
    }
}

fn explain_cycle(cycle: &[Edge]) -> (String, Vec<String>) {
    let who = match cycle {
        [a, b] => format!("ranks {} and {}", a.waiter.min(b.waiter), a.waiter.max(b.waiter)),
        _ => format!("{} ranks in a circle", cycle.len()),
    };
    let all_in = |name: &str| cycle.iter().all(|edge| edge.call.is_some_and(|c| c.name == name));
    let other_group = cycle.iter().find(|edge| edge.group != cycle[0].group);
    let batch = "Put sends and receives that cross into one batch (ncclGroupStart).";
    let (cause, remedy) = if all_in("send") {
        (format!("{who} each send first, and a send waits for its receive"), batch)
    } else if all_in("recv") {
        (format!("{who} each receive first, so nobody sends"), batch)
    } else if let Some(other) = other_group {
        let first = cycle[0].group;
        let second = other.group;
        (
            format!("{who} use the groups `{first}` and `{second}` in opposite orders"),
            "Issue calls on different groups in one order on all ranks.",
        )
    } else {
        (format!("{who} wait for each other in different calls"), SAME_CALLS)
    };
    (cause, vec![remedy.into()])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::snapshot::Channel;

    #[test]
    fn a_rank_that_has_left_is_blamed_before_one_that_is_late() {
        let wait = Some((WaitKind::Handshake, 1));
        let channel = Channel { number: 0, call: 0, share_done: 0.0, moved_bytes: 0, wait };
        let members = vec![Member { rank: 0, moved_bytes: 0, channels: vec![channel] }];
        let mut snapshot = Snapshot {
            groups: vec![Group { members, ..Group::default() }],
            calls: vec![CallInfo::default()],
            ..Snapshot::default()
        };
        assert_eq!(snapshot.explain_waits(None).unwrap().rank, 1);
        snapshot.groups[0].failure = Some(Error::Left { rank: 3 }.to_string());
        snapshot.groups[0].culprit = Some(3);
        assert_eq!(snapshot.explain_waits(None).unwrap().rank, 3);
    }
}
