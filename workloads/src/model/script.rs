//! Writes a model's steps into a workload.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use ringwright_types::Rank;
use ringwright_types::operation::{Collective, DataType, ReduceOp};

use crate::{Action, Call, CallSite, Group, GroupPlace, Members, Step};

pub struct Script<'a> {
    pub ranks: u32,
    /// The workload's call sites and streams, to which the model adds its own.
    pub sites: &'a mut Vec<Arc<CallSite>>,
    pub streams: &'a mut Vec<Arc<str>>,
    /// How many models the workload has expanded before this one.
    pub earlier_models: usize,
    pub groups_made: &'a mut u32,
    /// Of the step that is being expanded.
    pub line: u32,
    /// What is done once, however often the step is.
    pub set_up: Vec<Step>,
}

pub fn repeat(times: u64, steps: Vec<Step>) -> Vec<Step> {
    match times {
        0 => Vec::new(),
        _ if steps.is_empty() => steps,
        1 => steps,
        _ => vec![Step::Repeat { times, steps }],
    }
}

pub fn compute(seconds: f64) -> Step {
    Step::Compute { time: Duration::from_secs_f64(seconds.clamp(0.0, 1e7)), stream: 0 }
}

pub fn call(action: Action, elements: u64, data_type: DataType) -> Call {
    let size = elements.saturating_mul(data_type.bytes());
    Call { action, size, data_type, op: ReduceOp::Sum, root: 0, in_place: false }
}

impl Script<'_> {
    /// `None` for a group of one, which communicates nothing.
    pub fn group(&mut self, name: &str, size: u64, stride: u64) -> Option<Arc<Group>> {
        let members = Members::Regular {
            size: Some(size as u32).filter(|&size| size > 1)?,
            stride: stride as u32,
        };
        // A pipeline's links need communicators of their own.
        if size == u64::from(self.ranks) && !name.starts_with("pp ") {
            return Some(Group::world(self.ranks));
        }
        Some(self.add_group(name, members))
    }

    /// The same among some of the ranks.
    pub fn group_within(
        &mut self,
        name: &str,
        ranks: Range<Rank>,
        size: u64,
        stride: u64,
    ) -> Option<Arc<Group>> {
        if ranks.len() == self.ranks as usize || size == 1 {
            return self.group(name, size, stride);
        }
        let [size, stride] = [size, stride].map(|number| number as usize);
        let firsts = ranks.step_by(size * stride).flat_map(|first| (first..).take(stride));
        let sets = firsts.map(|first| (first..).step_by(stride).take(size).collect());
        Some(self.listed_group(name, sets.collect()))
    }

    pub fn listed_group(&mut self, name: &str, sets: Vec<Vec<Rank>>) -> Arc<Group> {
        let mut places = vec![None; self.ranks as usize];
        for (set, members) in (0..).zip(&sets) {
            for (rank, &member) in (0..).zip(members) {
                places[member as usize] =
                    Some(GroupPlace { set, rank, ranks: members.len() as u32 });
            }
        }
        self.add_group(name, Members::Listed(sets, places))
    }

    fn add_group(&mut self, name: &str, members: Members) -> Arc<Group> {
        // A name that is used again would leak the earlier model's group.
        let earlier = self.earlier_models;
        let suffix = if earlier > 0 { format!(" {}", earlier + 1) } else { String::new() };
        *self.groups_made += 1;
        let group = Arc::new(Group {
            name: format!("{name}{suffix}").into(),
            number: *self.groups_made,
            line: self.line,
            members,
        });
        self.set_up.push(Step::Group(group.clone()));
        group
    }

    pub fn stream(&mut self, name: &str) -> usize {
        let streams = &mut *self.streams;
        streams.iter().position(|known| **known == *name).unwrap_or_else(|| {
            streams.push(name.into());
            streams.len() - 1
        })
    }

    pub fn allocations(&self, all: &[(&str, u64)]) -> Vec<Step> {
        let step = |&(name, bytes): &(&str, u64)| Step::Alloc {
            name: name.into(),
            bytes,
            line: self.line,
        };
        all.iter().filter(|each| each.1 > 0).map(step).collect()
    }

    /// Like calls share a site, and so a row of the report.
    pub fn site(&mut self, group: &Arc<Group>, stream: usize, calls: Vec<Call>) -> Step {
        let sites = &mut *self.sites;
        let line = self.line;
        let is_it = |site: &&Arc<CallSite>| {
            (site.line, site.buffer_key()) == (line, (group.number, stream, &calls))
        };
        Step::Call(sites.iter().find(is_it).cloned().unwrap_or_else(|| {
            sites.push(Arc::new(CallSite {
                number: sites.len(),
                line,
                group: group.clone(),
                stream,
                calls,
                buffer: None,
            }));
            sites[sites.len() - 1].clone()
        }))
    }

    /// The elements are padded to divide among the ranks.
    pub fn collective(
        &mut self,
        group: &Option<Arc<Group>>,
        stream: usize,
        collective: Collective,
        (elements, data_type): (u64, DataType),
    ) -> Option<Step> {
        let group = group.as_ref().filter(|_| elements > 0)?;
        let padded = elements.next_multiple_of(collective.blocks(group.sizes()[0]).into());
        Some(self.site(
            group,
            stream,
            vec![call(Action::Collective(collective), padded, data_type)],
        ))
    }
}
