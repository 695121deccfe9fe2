//! Two places of a long pipeline stand for all of them, where all have the same hardware.

use std::sync::Arc;

use ringwright_scenarios::Scenario;
use ringwright_sim::fabric::Fabric;
use ringwright_types::Rank;
use ringwright_workloads::model::training::Training;
use ringwright_workloads::{CallSite, Group, Members, Step, Workload};

use crate::RunResult;

struct Reduction {
    width: u32,
    /// The first rank of the place whose memory both get.
    first_rank: Rank,
}

impl Reduction {
    /// `None` for a group that is neither within a place nor along the pipeline.
    fn group(&self, group: &Group) -> Option<Arc<Group>> {
        let Members::Regular { size, stride } = group.members else { return None };
        let size = match group.number {
            0 => 2 * self.width,
            _ if stride == self.width => 2,
            _ => self.width.is_multiple_of(size * stride).then_some(size)?,
        };
        let members = Members::Regular { size, stride };
        Some(Arc::new(Group { name: group.name.clone(), members, ..*group }))
    }

    fn site(&self, site: &CallSite) -> Option<Arc<CallSite>> {
        let group = self.group(&site.group)?;
        Some(Arc::new(CallSite { group, calls: site.calls.clone(), buffer: None, ..*site }))
    }

    fn steps(&self, steps: &[Step], sites: &[Arc<CallSite>]) -> Option<Vec<Step>> {
        let of_one = |step: &Step| match step {
            Step::Group(group) => Some(vec![Step::Group(self.group(group)?)]),
            Step::Call(site) => Some(vec![Step::Call(sites[site.number].clone())]),
            Step::Only { ranks, steps } => {
                let is_a_place = ranks.len() == self.width as usize
                    && ranks[0].is_multiple_of(self.width)
                    && ranks.last() == Some(&(ranks[0] + self.width - 1));
                let is_kept = is_a_place.then(|| ranks[0] == self.first_rank)?;
                self.steps(if is_kept { steps } else { &[] }, sites)
            }
            Step::Repeat { times, steps } => {
                Some(vec![Step::Repeat { times: *times, steps: self.steps(steps, sites)? }])
            }
            other => Some(vec![other.clone()]),
        };
        Some(steps.iter().map(of_one).collect::<Option<Vec<_>>>()?.concat())
    }
}

/// The workload `once` on two places that both hold what `place` does.
pub fn of(scenario: &Scenario, job: &Training, once: &Workload, place: u64) -> Option<Scenario> {
    let cluster = &scenario.cluster;
    let fabric = &cluster.network.fabric;
    let width = job.layout.width();
    let are_alike = cluster.nodes.len() == 1
        && scenario.faults.is_empty()
        && width.is_multiple_of(job.links.domain)
        && *fabric == Fabric::new(fabric.layout);
    if job.layout.pp <= 2 || !are_alike {
        return None;
    }
    let reduction = Reduction { width: width as u32, first_rank: (place * width) as Rank };
    let sites = once.sites.iter().map(|site| reduction.site(site)).collect::<Option<Vec<_>>>()?;
    let steps = reduction.steps(&once.steps, &sites)?;
    let workload = Workload { steps, sites, ..Workload::empty(2 * reduction.width) };
    let mut smaller = scenario.with_workload(workload);
    smaller.cluster.nodes[0].1 = cluster.node_count() / job.layout.pp as u32 * 2;
    Some(smaller)
}

/// Makes the result that of the whole job. Only the devices of `place` are listed.
pub fn widen(run: &mut RunResult, scenario: &Scenario, job: &Training, place: u64) {
    let width = job.layout.width() as usize;
    let ranks = scenario.workload.ranks;
    for record in &mut run.records {
        for communicator in &mut record.communicators {
            match communicator.group.members {
                _ if communicator.group.number == 0 => communicator.ranks = ranks,
                Members::Regular { stride, .. } if stride as usize == width => {
                    communicator.ranks = job.layout.pp as u32;
                }
                _ => {}
            }
        }
    }
    run.records = run.records[..width].iter().cycle().take(ranks as usize).cloned().collect();
    run.devices.truncate(run.devices.len() / 2);
    run.first_device = place as u32 * run.devices.len() as u32;
    for rank in run.devices.iter_mut().flat_map(|device| &mut device.ranks) {
        *rank += (place as usize * width) as Rank;
    }
    run.setting = scenario.cluster.describe();
}
