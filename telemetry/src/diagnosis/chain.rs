//! One path through the waits, from a rank that waits to where the path ends or closes.

use std::collections::{BTreeMap, BTreeSet};

use ringwright_types::Rank;

use super::evidence::{Finding, Wait};
use super::words::{SAME_CALLS, have, list_ranks};
use crate::snapshot::{Fault, WaitKind};

/// Links shown from each end of a long chain.
const ENDS: usize = 4;

#[derive(Clone, Copy)]
pub struct Link<'a, 'w> {
    pub waiter: Rank,
    pub peer: Rank,
    pub wait: &'w Wait<'a>,
}

/// Each rank's most telling wait. One for a culprit says most, and then one for an absent peer.
pub fn links<'a, 'w>(
    waits: &'w [Wait<'a>],
    culprits: &BTreeSet<Rank>,
) -> BTreeMap<Rank, Link<'a, 'w>> {
    let telling = |link: &Link| (!culprits.contains(&link.peer), link.wait.kind);
    let mut links = BTreeMap::new();
    for wait in waits {
        let culprit = wait.awaited.iter().chain(&wait.unseen).find(|peer| culprits.contains(peer));
        let Some(&peer) = culprit.or(wait.awaited.first()) else { continue };
        for &waiter in wait.waiters.iter().filter(|waiter| !culprits.contains(waiter)) {
            let link = Link { waiter, peer, wait };
            let best = links.entry(waiter).or_insert(link);
            *best = std::cmp::min_by_key(*best, link, telling);
        }
    }
    links
}

/// From `start`, or from the first rank that waits.
pub fn follow<'a, 'w>(
    mut links: BTreeMap<Rank, Link<'a, 'w>>,
    start: Option<Rank>,
) -> Vec<Link<'a, 'w>> {
    let mut next = start.filter(|rank| links.contains_key(rank)).or(links.keys().next().copied());
    let mut chain = Vec::new();
    while let Some(link) = next.and_then(|rank| links.remove(&rank)) {
        next = Some(link.peer);
        chain.push(link);
    }
    chain
}

pub fn describe(chain: &[Link]) -> Vec<String> {
    let sentence = |Link { waiter, peer, wait }: &Link| {
        let what = if wait.kind == WaitKind::Handshake { "to arrive" } else { "to move data" };
        format!("rank {waiter} in {} waits for rank {peer} {what}", wait.activity())
    };
    let mut lines = Vec::from_iter(chain.iter().map(sentence));
    if lines.len() > 2 * ENDS + 1 {
        let skipped = format!("… through {} more ranks …", lines.len() - 2 * ENDS);
        lines.splice(ENDS..lines.len() - ENDS, [skipped]);
    }
    lines
}

/// The finding, if the chain closes.
pub fn cycle<'a>(chain: &[Link<'a, '_>], waits: &[Wait<'a>]) -> Option<Finding<'a>> {
    let end = chain.last()?.peer;
    let cycle = &chain[chain.iter().position(|link| link.waiter == end)?..];
    let mut ranks = Vec::from_iter(cycle.iter().map(|link| link.waiter));
    ranks.sort_unstable();
    let who = match ranks.len() {
        2 => list_ranks(&ranks),
        count => format!("{count} ranks in a circle"),
    };
    let all_in =
        |name: &str| cycle.iter().all(|link| link.wait.call.is_some_and(|call| call.name == name));
    let mut groups = Vec::new();
    for link in cycle {
        groups.extend((!groups.contains(&link.wait.group_name)).then_some(link.wait.group_name));
    }
    let batch = "Put sends and receives that cross into one batch (ncclGroupStart).";
    let (cause, remedy) = if all_in("send") {
        (format!("{who} each send first, and a send waits for its receive"), batch)
    } else if all_in("recv") {
        (format!("{who} each receive first, so nobody sends"), batch)
    } else if let [first, second] = groups[..] {
        (
            format!("{who} use the groups `{first}` and `{second}` in opposite orders"),
            "Issue calls on different groups in one order on all ranks.",
        )
    } else {
        (format!("{who} wait for each other in different calls"), SAME_CALLS)
    };
    let Some((odd, link)) = odd_ones(cycle, waits) else {
        return Some(Finding::new(Fault::Deadlock, ranks, cause, &[remedy]).at(cycle[0].wait.call));
    };
    let cause =
        format!("{} gone into {} without the others, so {cause}", have(&odd), link.wait.activity());
    Some(Finding::new(Fault::Deadlock, odd, cause, &[remedy]).at(link.wait.call))
}

/// The ranks in the cycle's rarest call, if fewer ranks are in it than in any other of the cycle.
fn odd_ones<'c, 'a, 'w>(
    cycle: &'c [Link<'a, 'w>],
    waits: &[Wait],
) -> Option<(Vec<Rank>, &'c Link<'a, 'w>)> {
    let mut callers = BTreeMap::<_, BTreeSet<Rank>>::new();
    let key = |wait: &Wait| wait.activity();
    let wanted = BTreeSet::from_iter(cycle.iter().map(|link| link.wait.group_name));
    for wait in waits.iter().filter(|wait| wanted.contains(wait.group_name)) {
        callers.entry(key(wait)).or_default().extend(&wait.waiters);
    }
    let mut calls = Vec::from_iter(
        cycle.iter().map(|link| (callers[&key(link.wait)].len(), key(link.wait), link)),
    );
    calls.sort_by(|a, b| (a.0, &a.1).cmp(&(b.0, &b.1)));
    calls.dedup_by(|a, b| a.1 == b.1);
    let [(fewest, rarest, link), (next, ..), ..] = &calls[..] else { return None };
    (fewest < next).then(|| (callers[rarest].iter().copied().collect(), *link))
}
