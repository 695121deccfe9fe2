//! Merges the ranks' events into one list of steps.
//!
//! Any list that keeps each rank's order is true to the job. This one lets ranks share a step
//! wherever it can. A rank that left no record takes part in the steps that its peers share.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;

use ringwright_scenarios::write::Step;
use ringwright_telemetry::trace::Called;
use ringwright_types::Rank;

use crate::fold::Folded;
use crate::steps;
use crate::trace::{Call, CommIndex, Divergence, Event, Group, Trace, WORLD};

/// How ready a rank's next event is to be written. The readiest is written first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Readiness {
    /// Every communicator of the group is at the call, or the event needs no other rank.
    WholeGroup,
    /// It has sends or receives, which differ from rank to rank.
    PointToPoint,
    /// Every member of its communicator is at the call.
    WholeCommunicator,
    /// Every member is about to create the communicator.
    WholeCreation,
    PartialCreation,
    PartialCall,
}

struct Aligner<'a> {
    trace: &'a Trace,
    /// The events that are not yet written, for each rank that left a record.
    remaining: BTreeMap<Rank, &'a [u32]>,
    groups: HashMap<CommIndex, Rc<Group>>,
    /// For each name in use, how many recorded ranks have not destroyed the group.
    live_members: HashMap<String, usize>,
    steps: Folded,
}

pub fn align(trace: &Trace) -> Folded {
    let mut aligner = Aligner {
        trace,
        remaining: trace.ranks.iter().map(|(&rank, events)| (rank, &events[..])).collect(),
        groups: HashMap::new(),
        live_members: HashMap::new(),
        steps: Folded::default(),
    };
    for group in &trace.initial_groups {
        aligner.add_group(group.clone());
    }
    while let Some((readiness, rank, event)) = aligner.readiest_event() {
        aligner.write_event(readiness, rank, event);
    }
    aligner.steps
}

impl<'a> Aligner<'a> {
    fn next_event(&self, rank: Rank) -> Option<&'a Event> {
        let index = *self.remaining.get(&rank)?.first()?;
        Some(&self.trace.events[index as usize])
    }

    fn advance(&mut self, rank: Rank) {
        if let Some(events) = self.remaining.get_mut(&rank) {
            events.split_off_first();
        }
    }

    fn is_recorded(&self, rank: Rank) -> bool {
        self.remaining.contains_key(&rank)
    }

    fn recorded_members(&self, communicator: CommIndex) -> impl Iterator<Item = Rank> {
        self.trace.members(communicator).iter().copied().filter(|&rank| self.is_recorded(rank))
    }

    fn is_at_call(&self, rank: Rank, communicator: CommIndex, call: &Call) -> bool {
        matches!(self.next_event(rank), Some(Event::Call(own))
            if own.communicator == communicator && own.calls == call.calls)
    }

    fn all_are_at_call(&self, communicator: CommIndex, call: &Call) -> bool {
        self.recorded_members(communicator).all(|rank| self.is_at_call(rank, communicator, call))
    }

    fn all_are_creating(&self, communicator: CommIndex) -> bool {
        let creation = Event::Create(communicator);
        self.recorded_members(communicator).all(|rank| self.next_event(rank) == Some(&creation))
    }

    fn call_readiness(&self, call: &Call, group: &Group) -> Readiness {
        let peers: HashSet<Rank> =
            call.calls.iter().filter_map(|call| call.transfer).map(|(_, peer)| peer).collect();
        // Sends and receives are the same on all ranks only if they name every member.
        let is_shareable =
            peers.is_empty() || peers.len() == self.trace.members(call.communicator).len();
        let is_whole_group = is_shareable
            && call.divergence.is_none()
            && group.communicators.iter().all(|&each| self.all_are_at_call(each, call));
        if is_whole_group {
            Readiness::WholeGroup
        } else if !peers.is_empty() {
            Readiness::PointToPoint
        } else if self.all_are_at_call(call.communicator, call) {
            Readiness::WholeCommunicator
        } else {
            Readiness::PartialCall
        }
    }

    fn readiness(&self, event: &Event) -> Readiness {
        match event {
            Event::Create(communicator) if !self.groups.contains_key(communicator) => {
                if self.all_are_creating(*communicator) {
                    Readiness::WholeCreation
                } else {
                    Readiness::PartialCreation
                }
            }
            Event::Call(call) => match self.groups.get(&call.communicator) {
                Some(group) => self.call_readiness(call, group),
                None => Readiness::WholeGroup,
            },
            _ => Readiness::WholeGroup,
        }
    }

    fn readiest_event(&self) -> Option<(Readiness, Rank, &'a Event)> {
        let mut best = None;
        for &rank in self.remaining.keys() {
            let Some(event) = self.next_event(rank) else { continue };
            let readiness = self.readiness(event);
            if best.is_none_or(|(best_so_far, _, _)| readiness < best_so_far) {
                best = Some((readiness, rank, event));
            }
            if readiness == Readiness::WholeGroup {
                break;
            }
        }
        best
    }

    fn write_event(&mut self, readiness: Readiness, rank: Rank, event: &Event) {
        match event {
            // Each member passes over its own `Create` once the group exists.
            Event::Create(communicator) if !self.groups.contains_key(communicator) => {
                return self.create(*communicator);
            }
            Event::Create(_) => {}
            Event::Call(call) => self.write_call(readiness, rank, call),
            Event::Destroy(communicator) => self.destroy(*communicator),
        }
        self.advance(rank);
    }

    /// Writes `rank`'s call, and advances the other ranks that share the step.
    fn write_call(&mut self, readiness: Readiness, rank: Rank, call: &Call) {
        let Some(group) = self.groups.get(&call.communicator).cloned() else { return };
        let members = self.trace.members(call.communicator);
        let callers: Vec<Rank> = match readiness {
            Readiness::WholeGroup => {
                let sets = group.communicators.iter();
                sets.flat_map(|&each| self.recorded_members(each)).collect()
            }
            Readiness::PointToPoint => vec![rank],
            Readiness::WholeCommunicator => members.to_vec(),
            _ => {
                let is_majority = call.divergence == Some(Divergence::Majority);
                let makes_call = |&member: &Rank| {
                    self.is_at_call(member, call.communicator, call)
                        || (is_majority && !self.is_recorded(member))
                };
                members.iter().copied().filter(makes_call).collect()
            }
        };
        for &caller in callers.iter().filter(|&&caller| caller != rank) {
            self.advance(caller);
        }
        let mut step = steps::calls(&call.calls, &group.name, members.len() as u32, call.stream);
        if readiness != Readiness::WholeGroup {
            step = steps::only(callers, step);
        }
        if call.divergence.is_some() {
            self.steps.push_even_if_full(step);
        } else {
            self.steps.push(step);
        }
        if readiness == Readiness::PointToPoint {
            self.write_unrecorded_peers(rank, call, &group);
        }
    }

    /// A peer that left no record has received what `rank` sent, and sent what it received.
    fn write_unrecorded_peers(&mut self, rank: Rank, call: &Call, group: &Group) {
        let members = self.trace.members(call.communicator);
        let own = members.iter().position(|&member| member == rank).unwrap_or(0) as Rank;
        let mut counterparts = BTreeMap::<Rank, Vec<Called>>::new();
        for called in &call.calls {
            if let Some((is_send, peer)) = called.transfer
                && let Some(&peer) = members.get(peer as usize)
                && !self.is_recorded(peer)
            {
                let counterpart = Called { transfer: Some((!is_send, own)), ..*called };
                counterparts.entry(peer).or_default().push(counterpart);
            }
        }
        for (peer, calls) in counterparts {
            let step = steps::calls(&calls, &group.name, members.len() as u32, 0);
            self.steps.push(steps::only(vec![peer], step));
        }
    }

    /// Makes one group of `first` and of the like communicators that other ranks are creating.
    fn create(&mut self, first: CommIndex) {
        let members = self.trace.members(first);
        let stem = steps::stem(&self.trace.communicators[first].name);
        let mut communicators = vec![first];
        let mut taken: HashSet<Rank> = members.iter().copied().collect();
        for &rank in self.remaining.keys() {
            let Some(&Event::Create(index)) = self.next_event(rank) else { continue };
            let other = &self.trace.communicators[index];
            if !self.groups.contains_key(&index)
                && other.members.len() == members.len()
                && !other.members.iter().any(|member| taken.contains(member))
                && steps::stem(&other.name) == stem
                && self.all_are_creating(index)
            {
                taken.extend(&other.members);
                communicators.push(index);
            }
        }
        let has_all_ranks = members.iter().copied().eq(0..self.trace.world_size);
        let name = if has_all_ranks && !self.live_members.contains_key(WORLD) {
            WORLD.into()
        } else {
            let mut names = (1..).map(|number| format!("{stem}{number}"));
            names.find(|name| !self.live_members.contains_key(name)).unwrap_or_default()
        };
        self.add_group(Group { name, communicators });
    }

    fn add_group(&mut self, group: Group) {
        let communicators = || group.communicators.iter().copied();
        if group.name != WORLD {
            let sets = communicators().map(|each| self.trace.members(each).to_vec()).collect();
            self.steps.push(steps::group(&group.name, sets, self.trace.world_size));
        }
        let recorded = communicators().flat_map(|each| self.recorded_members(each)).count();
        self.live_members.insert(group.name.clone(), recorded);
        let group = Rc::new(group);
        for &communicator in &group.communicators {
            self.groups.insert(communicator, group.clone());
        }
    }

    /// The group is destroyed when its last member destroys its communicator.
    fn destroy(&mut self, communicator: CommIndex) {
        let Some(group) = self.groups.get(&communicator) else { return };
        if group.name == WORLD {
            return;
        }
        match self.live_members.get_mut(&group.name) {
            Some(live @ 2..) => *live -= 1,
            _ => {
                self.live_members.remove(&group.name);
                self.steps.push(Step::Destroy(group.name.clone()));
            }
        }
    }
}
