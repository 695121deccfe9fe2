//! Training on a large cluster, in two parts.
//!
//! A simulation has the ranks make each different call once, which gives the memory and each call's
//! time. Then the schedule is replayed with those times.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ringwright_scenarios::Scenario;
use ringwright_sim::faults::Fault;
use ringwright_text::BadInput;
use ringwright_types::Rank;
use ringwright_types::operation::Collective;
use ringwright_workloads::model::training::Training;
use ringwright_workloads::{Action, Call, CallSite, Step, Workload};

use super::{EXACT_STEPS, SimOptions, simulate_workload, two_stages};
use crate::RunResult;
use crate::rank::{Record, SiteRecord};

/// Calls of all ranks together, beyond which they are not simulated one by one.
const MOST_CALLS: f64 = 200_000.0;

fn count(steps: &[Step], rank: Rank, times: u64, calls: &mut [u64]) {
    for step in steps {
        match step {
            Step::Call(site) => calls[site.number] = calls[site.number].saturating_add(times),
            Step::Repeat { times: more, steps } => {
                count(steps, rank, times.saturating_mul(*more), calls)
            }
            Step::Only { ranks, steps } if ranks.binary_search(&rank).is_ok() => {
                count(steps, rank, times, calls)
            }
            _ => {}
        }
    }
}

fn calls_of(workload: &Workload, rank: Rank) -> Vec<u64> {
    let mut calls = vec![0; workload.sites.len()];
    count(&workload.steps, rank, 1, &mut calls);
    calls
}

pub fn is_worthwhile(scenario: &Scenario, options: &SimOptions) -> bool {
    let calls = calls_of(&scenario.workload, 0).iter().map(|&calls| calls as f64).sum::<f64>();
    let is_steady = scenario.faults.iter().all(|fault| matches!(fault, Fault::SlowLink { .. }));
    let shows_every_call = options.check
        || options.shows_every_call
        || options.takes_snapshots
        || options.fidelity.is_some();
    is_steady && !shows_every_call && calls * f64::from(scenario.workload.ranks) > MOST_CALLS
}

/// What makes and frees groups and memory, once.
fn without_work(steps: &[Step]) -> Vec<Step> {
    let kept = |step: &Step| match step {
        Step::Call(_) | Step::Compute { .. } | Step::Wait { .. } => None,
        Step::Only { ranks, steps } => Some(without_work(steps))
            .filter(|steps| !steps.is_empty())
            .map(|steps| Step::Only { ranks: ranks.clone(), steps }),
        Step::Repeat { times, steps } => Some(without_work(steps))
            .filter(|steps| !steps.is_empty())
            .map(|steps| Step::Repeat { times: *times, steps }),
        other => Some(other.clone()),
    };
    steps.iter().filter_map(kept).collect()
}

/// The workload that is simulated, and which of its sites stands for each of the whole one's.
fn samples(whole: &Workload) -> (Workload, Vec<usize>) {
    let mut once = Workload { steps: without_work(&whole.steps), ..Workload::empty(whole.ranks) };
    let sample = |site: &Arc<CallSite>| {
        let collective = site.calls[0].collective();
        let calls = vec![Call { action: Action::Collective(collective), ..site.calls[0] }];
        // A shift round the ring stands for all the links of a pipeline.
        let is_alike = |known: &Arc<CallSite>| match collective {
            _ if known.calls != calls => false,
            Collective::SendRecv => known.group.members == site.group.members,
            _ => known.group == site.group,
        };
        once.sites.iter().position(is_alike).unwrap_or_else(|| {
            let number = once.sites.len();
            let group = site.group.clone();
            let sample =
                CallSite { number, line: site.line, group, stream: 0, calls, buffer: None };
            once.sites.push(Arc::new(sample));
            once.steps.push(Step::Call(once.sites[number].clone()));
            number
        })
    };
    let stand_ins = whole.sites.iter().map(sample).collect();
    (once, stand_ins)
}

/// The seconds of a call in the slowest set. Within a set, the last to arrive has waited for nobody.
pub fn seconds_without_waiting(site: &CallSite, records: &[Record]) -> f64 {
    let mut sets = BTreeMap::<u32, f64>::new();
    for (rank, record) in (0..).zip(records) {
        let SiteRecord { calls, nanoseconds, .. } = record.sites[site.number];
        if let Some(place) = site.group.place(rank).filter(|_| calls > 0) {
            let least = sets.entry(place.set).or_insert(f64::MAX);
            *least = least.min(nanoseconds as f64 / calls as f64 / 1e9);
        }
    }
    sets.into_values().fold(0.0, f64::max)
}

/// `None` if the two stages have failed, since only the whole job names the right ranks.
fn simulate_two_stages(
    scenario: &Scenario,
    job: &Training,
    once: &Workload,
    options: &SimOptions,
) -> Result<Option<(RunResult, Vec<f64>)>, BadInput> {
    let place = job.needs(job.savings()).place;
    let Some(smaller) = two_stages::of(scenario, job, once, place) else { return Ok(None) };
    let (mut run, times) = simulate_samples(&smaller, &smaller.workload, options)?;
    if run.has_failed() {
        return Ok(None);
    }
    two_stages::widen(&mut run, scenario, job, place);
    Ok(Some((run, times)))
}

fn simulate_samples(
    scenario: &Scenario,
    once: &Workload,
    options: &SimOptions,
) -> Result<(RunResult, Vec<f64>), BadInput> {
    let fidelity = options.pick_fidelity(once, EXACT_STEPS / 4.0);
    let run = simulate_workload(scenario, once, options, fidelity, false)?;
    let times = once.sites.iter().map(|site| seconds_without_waiting(site, &run.records)).collect();
    Ok((run, times))
}

pub fn simulate(
    scenario: &Scenario,
    job: &Training,
    options: &SimOptions,
) -> Result<RunResult, BadInput> {
    let whole = &scenario.workload;
    let (once, stand_ins) = samples(whole);
    let (mut run, sampled) = match simulate_two_stages(scenario, job, &once, options)? {
        Some(both) => both,
        None => simulate_samples(scenario, &once, options)?,
    };
    let times: Vec<_> = stand_ins.iter().map(|&number| sampled[number]).collect();
    run.breakdown = (!run.has_failed()).then(|| job.replay(whole, &times));
    let total = run.breakdown.as_ref().map(|breakdown| breakdown.total);
    let finished = total.map(|total| Duration::try_from_secs_f64(total).unwrap_or(Duration::MAX));
    let width = job.layout.width() as usize;
    for (leader, stage) in (0..).step_by(width).zip(run.records.chunks_mut(width)) {
        let calls = calls_of(whole, leader);
        for record in stage {
            let site = |((&number, &calls), time): ((&usize, &u64), &f64)| SiteRecord {
                calls,
                nanoseconds: (calls as f64 * time * 1e9) as u64,
                ..record.sites[number]
            };
            record.sites = stand_ins.iter().zip(&calls).zip(&times).map(site).collect();
            record.finished = finished.unwrap_or(record.finished);
        }
    }
    run.bottlenecks = stand_ins.iter().map(|&number| run.bottlenecks[number].clone()).collect();
    Ok(run)
}
