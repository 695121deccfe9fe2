//! Operations that run at the same time share links max-min fairly.
//!
//! An operation's speed is the share of its unhindered speed that it gets. Only links that cannot
//! serve everyone at full speed matter, so a change reaches only as far as those connect.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::Estimate;
use crate::Time;
use crate::network::LinkId;

const FULL: f64 = 1.0 + 1e-6;

struct Flow {
    estimate: Arc<Estimate>,
    speed: f64,
    /// Unhindered seconds that were left at `since`.
    left: Time,
    since: Time,
    started: Time,
    /// The link that has last slowed it.
    tightest: Option<LinkId>,
}

#[derive(Default)]
struct Link {
    /// Each flow with its share of the link at full speed.
    users: SmallVec<[(u64, f64); 1]>,
    demand: f64,
}

#[derive(Default)]
pub struct Sharing {
    flows: FxHashMap<u64, Flow>,
    links: Vec<Link>,
    /// A flow that has been alone since it began. Nothing can slow it, so `links` leaves it out.
    alone: Option<u64>,
    /// Flows whose speed may have to change.
    disturbed: Vec<u64>,
}

impl Sharing {
    fn add_to_links(&mut self, id: u64, estimate: &Estimate) {
        for &(link, seconds) in &estimate.loads {
            self.links.resize_with(self.links.len().max(link as usize + 1), Link::default);
            let link = &mut self.links[link as usize];
            link.users.push((id, seconds / estimate.time));
            link.demand += seconds / estimate.time;
        }
    }

    pub fn start(&mut self, id: u64, estimate: Arc<Estimate>, now: Time) {
        if let Some(first) = self.alone.take() {
            self.add_to_links(first, &self.flows[&first].estimate.clone());
        }
        if self.flows.is_empty() {
            self.alone = Some(id);
        } else {
            self.add_to_links(id, &estimate);
        }
        self.flows.insert(
            id,
            Flow {
                left: estimate.time,
                estimate,
                speed: 0.0,
                since: now,
                started: now,
                tightest: None,
            },
        );
        self.disturbed.push(id);
    }

    pub fn stop(&mut self, id: u64) {
        let Some(flow) = self.flows.remove(&id) else { return };
        if self.alone.take().is_some() {
            return;
        }
        for &(link, _) in &flow.estimate.loads {
            let link = &mut self.links[link as usize];
            link.users.retain(|user| user.0 != id);
            if link.demand > FULL {
                self.disturbed.extend(link.users.iter().map(|user| user.0));
            }
            link.demand = link.users.iter().map(|user| user.1).sum();
        }
    }

    pub fn is_disturbed(&self) -> bool {
        !self.disturbed.is_empty()
    }

    /// When the flow ends at its present speed.
    pub fn end(&self, id: u64) -> Option<Time> {
        self.flows.get(&id).map(|flow| flow.since + flow.left / flow.speed)
    }

    /// Unhindered seconds that the flow has left at `now`, over all that it had.
    pub fn share_left(&self, id: u64, now: Time) -> f64 {
        let left = |flow: &Flow| flow.left - (now - flow.since).max(0.0) * flow.speed;
        self.flows.get(&id).map_or(0.0, |flow| (left(flow) / flow.estimate.time).clamp(0.0, 1.0))
    }

    /// Adds to each link the time for which the flow has used it by `now`.
    pub fn add_use(&self, id: u64, now: Time, busy: &mut [Time]) {
        if busy.is_empty() {
            return;
        }
        let Some(flow) = self.flows.get(&id) else { return };
        let done = 1.0 - self.share_left(id, now);
        for (&(link, _), carrying) in flow.estimate.loads.iter().zip(&flow.estimate.carrying) {
            busy[link as usize] += done * carrying;
        }
    }

    /// The link at which other flows have slowed this one, and the time that it has lost by `now`.
    pub fn rivalry(&self, id: u64, now: Time) -> Option<(LinkId, Time)> {
        let flow = self.flows.get(&id)?;
        Some((flow.tightest?, (now - flow.started - flow.estimate.time).max(0.0)))
    }

    pub fn users_of(&self, link: LinkId) -> impl Iterator<Item = u64> {
        let uses = |id: &u64| self.flows[id].estimate.loads.iter().any(|load| load.0 == link);
        let listed = self.links.get(link as usize).into_iter().flat_map(|link| &link.users);
        listed.map(|user| user.0).chain(self.alone.filter(uses))
    }

    /// Stops the flow from `now` until `then`.
    pub fn hold(&mut self, id: u64, now: Time, then: Time) {
        if let Some(flow) = self.flows.get_mut(&id) {
            flow.left -= (now - flow.since).max(0.0) * flow.speed;
            flow.since = flow.since.max(then);
        }
    }

    /// Sets the speeds anew, and returns the flows whose speed has changed.
    pub fn rebalance(&mut self, now: Time) -> Vec<u64> {
        let mut reached = Vec::new();
        let mut seen = FxHashSet::default();
        let mut contested = FxHashMap::<LinkId, f64>::default();
        while let Some(id) = self.disturbed.pop() {
            let Some(flow) = self.flows.get(&id) else { continue };
            if !seen.insert(id) {
                continue;
            }
            reached.push(id);
            if self.alone.is_some() {
                continue;
            }
            for &(number, _) in &flow.estimate.loads {
                let link = &self.links[number as usize];
                if link.demand > FULL && contested.insert(number, 1.0).is_none() {
                    self.disturbed.extend(link.users.iter().map(|user| user.0));
                }
            }
        }

        // Fill from the tightest link up: its flows get its fair speed, and leave the rest room.
        let mut speeds = FxHashMap::<u64, f64>::default();
        while !contested.is_empty() {
            let fair = |number: LinkId| {
                let mut room = 1.0;
                let mut open = 0.0;
                for (id, share) in &self.links[number as usize].users {
                    match speeds.get(id) {
                        Some(speed) => room -= speed * share,
                        None => open += share,
                    }
                }
                if open > 0.0 { (room / open).max(1e-9) } else { f64::INFINITY }
            };
            contested.retain(|&number, speed| {
                *speed = fair(number);
                *speed < 1.0
            });
            let tightest = contested.values().copied().fold(1.0, f64::min);
            for (&number, _) in contested.iter().filter(|(_, speed)| **speed <= tightest * FULL) {
                for &(user, _) in &self.links[number as usize].users {
                    if let Entry::Vacant(speed) = speeds.entry(user) {
                        speed.insert(tightest);
                        self.flows.entry(user).and_modify(|flow| flow.tightest = Some(number));
                    }
                }
            }
        }

        reached.retain(|id| {
            let speed = speeds.get(id).copied().unwrap_or(1.0);
            let Some(flow) = self.flows.get_mut(id).filter(|flow| flow.speed != speed) else {
                return false;
            };
            flow.left = (flow.left - (now - flow.since).max(0.0) * flow.speed).max(0.0);
            flow.since = now.max(flow.since);
            flow.speed = speed;
            true
        });
        reached
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flow_gets_what_a_tighter_link_keeps_its_rival_from_using() {
        let mut sharing = Sharing::default();
        for (id, links) in [(0, &[0][..]), (1, &[0, 1]), (2, &[1]), (3, &[1]), (4, &[2])] {
            let loads = links.iter().map(|&link| (link, 1.0)).collect();
            sharing.start(
                id,
                Arc::new(Estimate { time: 1.0, loads, carrying: Vec::new(), channel_time: 0.0 }),
                0.0,
            );
        }
        sharing.rebalance(0.0);
        let ends = |sharing: &Sharing| {
            [0, 1, 2, 4].map(|id| sharing.end(id).map(|end| (end * 1e3).round() / 1e3))
        };
        assert_eq!(ends(&sharing), [1.5, 3.0, 3.0, 1.0].map(Some));
        sharing.stop(3);
        sharing.rebalance(0.75);
        assert_eq!(ends(&sharing), [1.75, 2.25, 2.25, 1.0].map(Some));
    }
}
