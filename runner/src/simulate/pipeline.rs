//! Training on a large cluster, in two simulations.
//!
//! The first has every rank make each different call once, which gives the memory and each call's
//! time. The second has one rank for each pipeline stage run the whole schedule with those times.

use std::sync::Arc;
use std::time::Duration;

use ringwright_scenarios::Scenario;
use ringwright_sim::Fidelity;
use ringwright_sim::faults::Fault;
use ringwright_text::BadInput;
use ringwright_types::Rank;
use ringwright_types::operation::Collective;
use ringwright_workloads::model::training::Training;
use ringwright_workloads::{Action, Call, CallSite, Group, Step, Workload};

use super::{EXACT_STEPS, SimOptions, simulate_workload, steady};
use crate::RunResult;
use crate::rank::{Record, SiteRecord};

/// Calls of all ranks together, beyond which they are not simulated one by one.
const MOST_CALLS: f64 = 200_000.0;

/// The first rank of each stage.
fn leaders(workload: &Workload, job: &Training) -> Vec<Rank> {
    (0..workload.ranks).step_by((u64::from(workload.ranks) / job.layout.pp) as usize).collect()
}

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
    let shows_every_call =
        options.check || options.records || options.takes_snapshots || options.fidelity.is_some();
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

/// The first workload, and which of its sites stands for each of the whole one's.
fn samples(whole: &Workload) -> (Workload, Vec<usize>) {
    let mut once = Workload { steps: without_work(&whole.steps), ..Workload::empty(whole.ranks) };
    let sample = |site: &Arc<CallSite>| {
        let calls =
            vec![Call { action: Action::Collective(site.calls[0].collective()), ..site.calls[0] }];
        once.sites
            .iter()
            .position(|known| (&known.group, &known.calls) == (&site.group, &calls))
            .unwrap_or_else(|| {
                let number = once.sites.len();
                let group = site.group.clone();
                once.sites.push(Arc::new(CallSite {
                    number,
                    line: site.line,
                    group,
                    stream: 0,
                    calls,
                    buffer: None,
                }));
                once.steps.push(Step::Call(once.sites[number].clone()));
                number
            })
    };
    let stand_ins = whole.sites.iter().map(sample).collect();
    (once, stand_ins)
}

/// The slowest set's time. Within a set, the last to arrive has waited for nobody.
fn duration(site: &CallSite, records: &[Record]) -> Duration {
    let mut sets = std::collections::BTreeMap::<u32, u64>::new();
    for (rank, record) in (0..).zip(records) {
        let least =
            sets.entry(site.group.place(rank).map_or(0, |place| place.set)).or_insert(u64::MAX);
        *least = record.sites[site.number].nanoseconds.min(*least);
    }
    Duration::from_nanos(sets.into_values().max().unwrap_or(0))
}

fn timed(
    steps: &[Step],
    leaders: &[Rank],
    times: &[Duration],
    sites: &[Arc<CallSite>],
) -> Vec<Step> {
    let inner = |steps: &[Step]| timed(steps, leaders, times, sites);
    let converted = |step: &Step| match step {
        Step::Call(site) => {
            let exchange = (site.calls[0].collective() == Collective::SendRecv)
                .then(|| Step::Call(sites[site.number].clone()));
            exchange
                .into_iter()
                .chain([Step::Compute { time: times[site.number], stream: site.stream }])
                .collect()
        }
        Step::Repeat { times, steps } => vec![Step::Repeat { times: *times, steps: inner(steps) }],
        Step::Only { ranks, steps } => {
            let stages =
                (0..).zip(leaders).filter(|(_, leader)| ranks.binary_search(leader).is_ok());
            vec![Step::Only {
                ranks: stages.map(|(stage, _)| stage).collect(),
                steps: inner(steps),
            }]
        }
        Step::Compute { .. } | Step::Wait { .. } | Step::Sync => vec![step.clone()],
        _ => Vec::new(),
    };
    steps.iter().flat_map(converted).collect()
}

/// How long the workload takes if each site's calls take this long.
pub fn schedule_time(
    whole: &Workload,
    job: &Training,
    times: &[Duration],
) -> Result<Duration, BadInput> {
    let leaders = leaders(whole, job);
    let stages = job.layout.pp as u32;
    let scenario = ringwright_scenarios::parse(&format!(
        "cluster: {{ gpu: h100-sxm, gpus_per_node: 1, nodes: {stages} }}"
    ))?;
    // Stages meet by messages of one element; the real ones' time is added as compute.
    let token = |site: &Arc<CallSite>| {
        let one = |&call: &Call| Call { size: call.data_type.bytes(), ..call };
        let calls = site.calls.iter().map(one).collect();
        Arc::new(CallSite { group: Group::world(stages), calls, buffer: None, ..**site })
    };
    let sites: Vec<_> = whole.sites.iter().map(token).collect();
    let steps = timed(&whole.steps, &leaders, times, &sites);
    let workload = Workload {
        ranks: stages,
        steps,
        sites,
        streams: whole.streams.clone(),
        models: Vec::new(),
    };
    let simulate = |workload: &Workload, fidelity| {
        simulate_workload(&scenario, workload, &SimOptions::default(), fidelity, false)
    };
    let run = match steady::extrapolate(&workload, |_| Fidelity::Exact, simulate)? {
        Some(run) => run,
        None => simulate(&workload, Fidelity::Exact)?,
    };
    Ok(run.records.iter().map(|record| record.finished).max().unwrap_or_default())
}

pub fn simulate(
    scenario: &Scenario,
    job: &Training,
    options: &SimOptions,
) -> Result<RunResult, BadInput> {
    let whole = &scenario.workload;
    let (once, stand_ins) = samples(&scenario.workload);
    let mut run = simulate_workload(
        scenario,
        &once,
        options,
        options.pick_fidelity(&once, EXACT_STEPS / 4.0),
        false,
    )?;
    let sampled: Vec<_> = once.sites.iter().map(|site| duration(site, &run.records)).collect();
    let times: Vec<_> = stand_ins.iter().map(|&number| sampled[number]).collect();
    let has_failed = run.stall.is_some() || run.records.iter().any(|record| record.fault.is_some());
    let finished = if has_failed { None } else { Some(schedule_time(whole, job, &times)?) };
    let leaders = leaders(whole, job);
    for (&leader, stage) in
        leaders.iter().zip(run.records.chunks_mut(whole.ranks as usize / leaders.len()))
    {
        let calls = calls_of(whole, leader);
        for record in stage {
            let site = |((&number, &calls), time): ((&usize, &u64), &Duration)| SiteRecord {
                calls,
                nanoseconds: calls.saturating_mul(time.as_nanos() as u64),
                ..record.sites[number]
            };
            record.sites = stand_ins.iter().zip(&calls).zip(&times).map(site).collect();
            record.finished = finished.unwrap_or(record.finished);
        }
    }
    run.bottlenecks = stand_ins.iter().map(|&number| run.bottlenecks[number].clone()).collect();
    Ok(run)
}
