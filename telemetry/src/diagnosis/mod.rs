//! Who is at fault when ranks wait, by one reasoning for every source of snapshots.
//!
//! A rank is at fault if its state or its calls show it, or if others wait for it while it waits for
//! nobody. Failing that, the waits lead to a rank without a record, into the network, or round a circle.

mod chain;
mod evidence;
mod queues;
mod words;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use evidence::{Evidence, Finding, Wait};
use ringwright_types::{Error, Rank};
pub use words::{SAME_CALLS, list_ranks};
use words::{have, subject};

use crate::snapshot::{
    Channel, Diagnosis, Fault, Group, HostState, Process, RankState, Snapshot, WaitKind,
};

/// The causes of further kinds of fault are left out.
const MOST_CAUSES: usize = 4;

impl Group {
    /// The rank that failed this group by leaving it, and the failure's words.
    fn departure(&self) -> Option<(Rank, &str)> {
        let rank = self.culprit?;
        let failure = self.failure.as_deref()?;
        // Format 1 holds a failure as text only.
        (failure == Error::Left { rank }.to_string()).then_some((rank, failure))
    }
}

fn ranks_of(findings: &[Finding]) -> BTreeSet<Rank> {
    findings.iter().flat_map(|finding| finding.ranks.iter().copied()).collect()
}

/// Why a rank that waits for nobody may hold others up.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Root {
    /// It is getting further in other groups.
    Busy,
    NotStarted,
    Finished,
    Idle,
    Unseen,
}

impl Snapshot {
    fn rank_state(&self, rank: Rank) -> Option<&RankState> {
        let position = self.ranks.binary_search_by_key(&rank, |rank_state| rank_state.rank).ok()?;
        Some(&self.ranks[position])
    }

    pub fn state_of(&self, rank: Rank) -> Option<&HostState> {
        self.rank_state(rank).map(|rank_state| &rank_state.state)
    }

    pub fn process_of(&self, rank: Rank) -> Option<&Process> {
        self.rank_state(rank)?.process.as_deref()
    }

    /// Finds who is at fault, and follows the waits to there from `start` or from the first rank
    /// that waits. Whether the waits will ever end is for the caller to know.
    pub fn explain_waits(&self, start: Option<Rank>) -> Option<Diagnosis> {
        let Evidence { waits, mut findings } = Evidence::of(self);
        findings.extend(self.broken_ranks());
        let mut roots = self.roots(&waits, &ranks_of(&findings));
        // A departure fails a group at once, so its other absent ranks may only be late.
        roots.retain(|&rank, (root, wait)| {
            *root != Root::Idle || wait.group.departure().is_none_or(|(leaver, _)| leaver == rank)
        });
        match extra_call(&waits, &roots).filter(|_| findings.is_empty()) {
            Some(finding) => findings.push(finding),
            None => findings.extend(explain_roots(&roots)),
        }
        if findings.is_empty() && !roots.is_empty() {
            return None;
        }
        if findings.is_empty() {
            findings.extend(self.unseen_ranks(&waits));
        }
        let culprits = ranks_of(&findings);
        let links = chain::links(&waits, &culprits);
        let mut chain = chain::follow(links.clone(), start);
        if !culprits.is_empty() && !chain.last().is_some_and(|link| culprits.contains(&link.peer)) {
            chain = links
                .into_values()
                .find(|link| culprits.contains(&link.peer))
                .into_iter()
                .collect();
        }
        // The waits may lead to a rank that is only late, but one that has left ended the job.
        let departure = chain.iter().find_map(|link| link.wait.group.departure());
        if let Some((leaver, failure)) = departure.filter(|(leaver, _)| !culprits.contains(leaver))
        {
            let finding = Finding::new(Fault::Absent, vec![leaver], failure.into(), &[SAME_CALLS]);
            return self.conclude(vec![finding], None);
        }
        if findings.is_empty() {
            let attended = || waits.iter().filter(|wait| wait.awaited.is_empty());
            let in_network = attended().find_map(queues::cut_off);
            let unexplained = || {
                attended()
                    .filter(|wait| !wait.is_connecting)
                    .max_by_key(|wait| wait.present)
                    .map(undecided)
            };
            findings
                .extend(in_network.or_else(unexplained).or_else(|| chain::cycle(&chain, &waits)));
        }
        let end = chain.last().map(|link| link.peer).filter(|_| start.is_some());
        Some(Diagnosis { chain: chain::describe(&chain), ..self.conclude(findings, end)? })
    }

    /// A dead or silent rank is worth a diagnosis before anybody has waited for long.
    pub fn diagnose_lost_ranks(&mut self) {
        if self.diagnosis.is_none()
            && self.ranks.iter().any(|rank_state| rank_state.state.is_broken())
        {
            let lost = |diagnosis| Diagnosis { headline: "a rank is lost".into(), ..diagnosis };
            self.diagnosis = self.explain_waits(None).map(lost);
        }
    }

    /// `preferred` comes first if it is a culprit, and otherwise the lowest rank does.
    fn conclude(&self, mut findings: Vec<Finding>, preferred: Option<Rank>) -> Option<Diagnosis> {
        let ranks = ranks_of(&findings);
        let rank = preferred.filter(|rank| ranks.contains(rank)).or(ranks.first().copied());
        let is_other = |finding: &Finding| rank.is_some_and(|rank| !finding.ranks.contains(&rank));
        findings
            .sort_by_key(|finding| (is_other(finding), finding.kind, Reverse(finding.ranks.len())));
        // A rank that is stuck shows it in each of its groups.
        let mut named = BTreeSet::new();
        findings.retain(|finding| {
            let is_new =
                finding.ranks.is_empty() || finding.ranks.iter().any(|rank| !named.contains(rank));
            named.extend(finding.ranks.iter().copied());
            is_new
        });
        findings.truncate(MOST_CAUSES);
        let first = findings.first()?;
        let mut remedies = Vec::new();
        for remedy in findings.iter().flat_map(|finding| &finding.remedies) {
            remedies.extend((!remedies.contains(remedy)).then(|| remedy.clone()));
        }
        let process = rank.and_then(|rank| self.process_of(rank));
        Some(Diagnosis {
            headline: "hang".into(),
            rank,
            ranks: ranks.into_iter().collect(),
            kind: Some(first.kind),
            host: process.map(|process| process.host.clone()),
            pid: process.map(|process| process.pid),
            call_site: first.call.map(|call| call.place.clone()).filter(|place| !place.is_empty()),
            cause: Vec::from_iter(findings.iter().map(|finding| &*finding.cause)).join("; "),
            chain: Vec::new(),
            remedies,
        })
    }

    fn broken_ranks(&self) -> Vec<Finding<'_>> {
        let in_state = |state: HostState| {
            let all = self.ranks.iter().filter(|rank_state| rank_state.state == state);
            Some(Vec::from_iter(all.map(|rank_state| rank_state.rank)))
                .filter(|all| !all.is_empty())
        };
        let dead = in_state(HostState::Dead).map(|ranks| {
            let them = if ranks.len() == 1 { "it" } else { "them" };
            let cause =
                format!("{} died, and nothing tells the ranks that wait for {them}", have(&ranks));
            let remedy = "Set a timeout and abort on it, then restart or shrink the group.";
            Finding::new(Fault::Died, ranks, cause, &[remedy])
        });
        let silent = in_state(HostState::Silent).map(|ranks| {
            let cause = format!(
                "{} no sign of life, as when a process is stopped or a machine is down",
                subject(&ranks, ["gives", "give"])
            );
            Finding::new(
                Fault::Silent,
                ranks,
                cause,
                &["Look at that process with `ps`, on its host."],
            )
        });
        let stuck = self.ranks.iter().filter_map(|RankState { rank, state, .. }| {
            let HostState::Stuck { cause, remedies } = state else { return None };
            let finding =
                Finding::new(Fault::Library, vec![*rank], format!("on rank {rank}, {cause}"), &[]);
            Some(Finding { remedies: remedies.clone(), ..finding })
        });
        dead.into_iter().chain(silent).chain(stuck).collect()
    }

    /// The ranks that others wait for and that wait for nobody, each with the fullest call that it holds up.
    fn roots<'a, 'w>(&self, waits: &'w [Wait<'a>], culprits: &BTreeSet<Rank>) -> Roots<'a, 'w> {
        let mut waiting = culprits.clone();
        waiting.extend(waits.iter().flat_map(|wait| &wait.waiters));
        let mut known = BTreeMap::new();
        for member in self.groups.iter().flat_map(|group| &group.members) {
            let root = match &member.queue {
                Some(queue) if queue.is_moving => Root::Busy,
                Some(queue) if queue.unfinished().next().is_some() => Root::NotStarted,
                _ => continue,
            };
            known.entry(member.rank).and_modify(|known| *known = root.min(*known)).or_insert(root);
        }
        let mut roots = Roots::new();
        let has_victims = |wait: &&Wait| wait.waiters.iter().any(|rank| !culprits.contains(rank));
        for wait in waits.iter().filter(has_victims) {
            for &rank in wait.awaited.iter().filter(|rank| !waiting.contains(rank)) {
                let root = match self.state_of(rank) {
                    None => Root::Unseen,
                    Some(HostState::Finished) => Root::Finished,
                    Some(_) => known.get(&rank).copied().unwrap_or(Root::Idle),
                };
                let fullest = &mut roots.entry(rank).or_insert((root, wait)).1;
                let size = |wait: &Wait| wait.present + wait.awaited.len();
                *fullest = if size(wait) > size(fullest) { wait } else { fullest };
            }
        }
        roots
    }

    /// The finding, if calls wait for ranks that have left no record.
    fn unseen_ranks<'a>(&self, waits: &[Wait<'a>]) -> Option<Finding<'a>> {
        let suspects = || waits.iter().filter(|wait| !wait.unseen.is_empty());
        // A call that still waits for a rank with a record says less about those without one.
        let is_telling = suspects().any(|wait| wait.awaited.is_empty());
        let suspects = || suspects().filter(|wait| !is_telling || wait.awaited.is_empty());
        let wait = suspects().max_by_key(|wait| wait.present)?;
        let ranks = BTreeSet::from_iter(suspects().flat_map(|wait| wait.unseen.iter().copied()));
        let ranks = Vec::from_iter(ranks);
        let waiters = BTreeSet::from_iter(waits.iter().flat_map(|wait| &wait.waiters));
        let cause =
            format!("{} left no record, and the others wait in {}", have(&ranks), wait.activity());
        let finding = if ranks.len() <= waiters.len() {
            let remedy = "Look at that rank's own log and machine: it may have died, or be stuck outside the library.";
            Finding::new(Fault::Unseen, ranks, cause, &[remedy])
        } else {
            let cause = format!("{cause}; too many records are missing to say who is at fault");
            Finding::new(Fault::Undecided, Vec::new(), cause, &["Gather the files of all ranks."])
        };
        Some(finding.at(wait.call))
    }

    /// Gives the channels of members with call queues the waits that follow from those queues.
    pub fn show_inferred_waits(&mut self) {
        let evidence = Evidence::of(self);
        let mut peers = BTreeMap::new();
        for wait in &evidence.waits {
            let Some(&peer) = wait.awaited.first().or(wait.unseen.first()) else { continue };
            let Some(group) = self.groups.element_offset(wait.group) else { continue };
            peers.extend(wait.waiters.iter().map(|&waiter| ((group, waiter), peer)));
        }
        for (number, group) in self.groups.iter_mut().enumerate() {
            let places = group
                .members
                .iter()
                .filter_map(|member| Some((member.queue.as_ref()?.place, member.rank)));
            let ranks = BTreeMap::from_iter(places);
            for member in &mut group.members {
                let Some(queue) = member.queue.as_ref().filter(|queue| !queue.is_moving) else {
                    continue;
                };
                let absent =
                    peers.get(&(number, member.rank)).map(|&peer| (WaitKind::Handshake, peer));
                let receiver = queue.undelivered.first().and_then(|place| ranks.get(place));
                let wait = absent.or(receiver.map(|&peer| (WaitKind::Network, peer)));
                if let Some(first) = queue.unfinished().next().filter(|_| wait.is_some())
                    && member.channels.is_empty()
                {
                    member.channels.push(Channel {
                        number: 0,
                        call: first.call,
                        share_done: 0.0,
                        moved_bytes: 0,
                        wait,
                    });
                }
                for channel in &mut member.channels {
                    channel.wait = wait;
                }
            }
        }
    }
}

type Roots<'a, 'w> = BTreeMap<Rank, (Root, &'w Wait<'a>)>;

/// The finding, if a few ranks wait for many that have nothing to do. Then the few are the odd ones.
fn extra_call<'a>(waits: &[Wait<'a>], roots: &Roots<'a, '_>) -> Option<Finding<'a>> {
    let is_idle = |root: &Root| matches!(root, Root::Finished | Root::Idle);
    let is_outnumbered = |wait: &Wait| {
        wait.present < wait.awaited.len()
            && wait.awaited.iter().all(|rank| roots.contains_key(rank))
    };
    let mut calls = Vec::from_iter(roots.values().map(|(_, wait)| *wait));
    calls.dedup_by(|a, b| std::ptr::eq(*a, *b));
    let waiting = BTreeSet::from_iter(waits.iter().flat_map(|wait| &wait.waiters));
    let is_so = waiting.len() < roots.len()
        && roots.values().all(|(root, _)| is_idle(root))
        && calls.iter().all(|wait| is_outnumbered(wait));
    let first = calls.first().filter(|_| is_so)?;
    let ranks = BTreeSet::from_iter(calls.iter().flat_map(|wait| wait.waiters.iter().copied()));
    let ranks = Vec::from_iter(ranks);
    let cause = format!(
        "{} made a call that the {} other ranks of the group have not: {}",
        have(&ranks),
        first.awaited.len(),
        first.activity()
    );
    let remedies =
        &[SAME_CALLS, "Look for a call that depends on the rank or on its data, here or earlier."];
    Some(Finding::new(Fault::OtherCall, ranks, cause, remedies).at(first.call))
}

fn explain_roots<'a>(roots: &Roots<'a, '_>) -> Vec<Finding<'a>> {
    let mut kinds = BTreeMap::<Root, (Vec<Rank>, &Wait)>::new();
    for (&rank, &(root, wait)) in roots {
        kinds.entry(root).or_insert((Vec::new(), wait)).0.push(rank);
    }
    let finding = |(root, (ranks, wait)): (Root, (Vec<Rank>, &Wait<'a>))| {
        let activity = wait.activity();
        let is_one = ranks.len() == 1;
        let if_slow = match wait.group.members.first().and_then(|member| member.queue.as_ref()) {
            Some(_) => "See where its host is, with `py-spy dump` or `gdb`. It may only be slow.",
            None => "If the rank is only slow, raise RINGWRIGHT_TIMEOUT.",
        };
        let (kind, cause, remedies): (_, _, &[&str]) = match root {
            Root::Busy => return None,
            Root::NotStarted => return Some(queues::not_started(ranks, wait)),
            Root::Finished => (
                Fault::Absent,
                format!("{} finished without taking part in {activity}", have(&ranks)),
                &[SAME_CALLS, "Look for a call that depends on the rank or on its data."],
            ),
            Root::Unseen => (
                Fault::Unseen,
                format!(
                    "{}, which cannot be seen from here, {} up {activity}",
                    list_ranks(&ranks),
                    if is_one { "holds" } else { "hold" }
                ),
                &["Look at that rank's process."],
            ),
            Root::Idle => (
                Fault::Absent,
                format!(
                    "{} for nobody, but {} not reached {activity}",
                    subject(&ranks, ["waits", "wait"]),
                    if is_one { "has" } else { "have" }
                ),
                &[SAME_CALLS, if_slow],
            ),
        };
        Some(Finding::new(kind, ranks, cause, remedies).at(wait.call))
    };
    kinds.into_iter().filter_map(finding).collect()
}

fn undecided<'a>(wait: &Wait<'a>) -> Finding<'a> {
    let cause = format!(
        "every known rank of the call has made {}, and it has not finished on {}; nothing shows \
         whether a GPU, the network or a rank without a record is at fault",
        wait.activity(),
        list_ranks(&wait.waiters)
    );
    let remedy = "Look for Xid errors in `dmesg` and for NCCL's warnings, or run the job under `ringwright watch`.";
    Finding::new(Fault::Undecided, Vec::new(), cause, &[remedy]).at(wait.call)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::snapshot::{CallInfo, Member};

    #[test]
    fn a_rank_that_has_left_is_blamed_before_one_that_is_late() {
        let wait = Some((WaitKind::Handshake, 1));
        let channel = Channel { number: 0, call: 0, share_done: 0.0, moved_bytes: 0, wait };
        let members = vec![Member { channels: vec![channel], ..Member::default() }];
        let mut snapshot = Snapshot {
            groups: vec![Group { members, ..Group::default() }],
            calls: vec![CallInfo::default()],
            ..Snapshot::default()
        };
        assert_eq!(snapshot.explain_waits(None).unwrap().rank, Some(1));
        snapshot.groups[0].failure = Some(Error::Left { rank: 3 }.to_string());
        snapshot.groups[0].culprit = Some(3);
        assert_eq!(snapshot.explain_waits(None).unwrap().rank, Some(3));
        let wait = Some((WaitKind::Handshake, 3));
        let channel = Channel { number: 0, call: 0, share_done: 0.0, moved_bytes: 0, wait };
        let member = Member { rank: 2, channels: vec![channel], ..Member::default() };
        snapshot.groups[0].members.push(member);
        let running = |rank| RankState { rank, ..RankState::default() };
        snapshot.ranks = (0..4).map(running).collect();
        assert_eq!(snapshot.explain_waits(None).unwrap().ranks, [3]);
    }
}
