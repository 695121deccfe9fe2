//! Runs a scenario on the simulator.

mod composed;
mod driver;
mod footprint;
mod recorder;
mod setup;
mod steady;
mod two_stages;

use std::rc::Rc;
use std::sync::Arc;

use ringwright_scenarios::Scenario;
use ringwright_sim::Fidelity;
use ringwright_text::BadInput;
use ringwright_types::operation::Collective;
use ringwright_types::units::KIB;
use ringwright_workloads::{CallSite, Step, Workload};

pub use self::composed::seconds_without_waiting;
pub use self::setup::simulate_workload;
use crate::RunResult;

/// About how many steps exact fidelity takes in a second.
pub const EXACT_STEPS: f64 = 1e6;
const MAX_EXACT_RANKS: u32 = 256;

#[derive(Clone, Default)]
pub struct SimOptions {
    /// `None` picks by the size of the workload.
    pub fidelity: Option<Fidelity>,
    /// Move real bytes and verify every result.
    pub check: bool,
    pub seed: u64,
    /// Keep the history that a trace or a page shows.
    pub records: bool,
    /// Simulate every call of a training job, however many it has.
    pub shows_every_call: bool,
    /// Take snapshots as it goes.
    pub takes_snapshots: bool,
    /// Go on after a failure until every rank has stopped, and look for leaks.
    pub runs_to_end: bool,
    /// Told now and then what share of a run is done.
    pub progress: Option<Rc<dyn Fn(f64)>>,
}

pub fn simulate(scenario: &Scenario, options: &SimOptions) -> Result<RunResult, BadInput> {
    let workload = &scenario.workload;
    let job = scenario.workload.training();
    let run_once = |workload: &Workload, fidelity| {
        simulate_workload(scenario, workload, options, fidelity, false)
    };
    let fidelity = |workload: &Workload| options.pick_fidelity(workload, EXACT_STEPS);
    let is_composed = job.is_some() && composed::is_worthwhile(scenario, options);
    let shortened = match job {
        Some(job) if is_composed => Some(composed::simulate(scenario, job, options)?),
        _ if options.check || has_hidden_state(scenario) => None,
        _ => steady::extrapolate(workload, fidelity, run_once)?,
    };
    let mut result = match shortened {
        Some(result) => result,
        None => run_once(workload, fidelity(workload))?,
    };
    result.is_composed = is_composed;
    if let Some(job) = job
        && job.steps > 0
        && !result.has_failed()
    {
        let no_time = vec![0.0; workload.sites.len()];
        result.compute_only_seconds = Some(job.replay(workload, &no_time).total);
        if !is_composed {
            result.breakdown = Some(job.replay(workload, &call_seconds(workload, &result)));
        }
    }
    Ok(result)
}

/// What each site's calls have taken without waiting. Of like transfers, the quickest has waited least.
fn call_seconds(workload: &Workload, run: &RunResult) -> Vec<f64> {
    let sites = &workload.sites;
    let own = Vec::from_iter(sites.iter().map(|site| seconds_without_waiting(site, &run.records)));
    let key = |site: &CallSite| (site.calls[0].collective(), site.calls[0].size);
    let of_site = |site: &Arc<CallSite>| {
        let is_transfer = key(site).0 == Collective::SendRecv;
        let alike = sites.iter().filter(|other| is_transfer && key(other) == key(site));
        alike.map(|other| own[other.number]).fold(own[site.number], f64::min)
    };
    sites.iter().map(of_site).collect()
}

/// Whether a later pass of a loop may differ, though all before it look alike.
fn has_hidden_state(Scenario { faults, library, nonblocking, workload, .. }: &Scenario) -> bool {
    fn captures(steps: &[Step]) -> bool {
        steps.iter().any(|step| match step {
            Step::Repeat { steps, .. } | Step::Only { steps, .. } => captures(steps),
            step => matches!(step, Step::Capture { .. }),
        })
    }
    faults.iter().any(|fault| fault.varies_with_time())
        || *nonblocking && library.has_launch_race()
        || library.faulty_queue_depth().is_some() && captures(&workload.steps)
}

impl SimOptions {
    /// Exact if that takes at most about `most_steps`, or if bytes must move.
    pub fn pick_fidelity(&self, workload: &Workload, most_steps: f64) -> Fidelity {
        let is_small = workload.ranks <= MAX_EXACT_RANKS
            && f64::from(workload.ranks) * exact_steps(&workload.steps) <= most_steps;
        self.fidelity.unwrap_or(if self.check || is_small {
            Fidelity::Exact
        } else {
            Fidelity::Flow
        })
    }
}

/// A rough count of one rank's steps: its chunks, and a step for each peer on each channel.
fn exact_steps(steps: &[Step]) -> f64 {
    let captured = |name: &str| {
        let is_it =
            |step: &&Step| matches!(step, Step::Capture { name: known, .. } if **known == *name);
        steps
            .iter()
            .find(is_it)
            .map_or(1000.0, |capture| exact_steps(std::slice::from_ref(capture)))
    };
    let of_step = |step: &Step| match step {
        Step::Repeat { times, steps } => *times as f64 * exact_steps(steps),
        Step::Only { steps, .. } | Step::Capture { steps, .. } => exact_steps(steps),
        Step::Replay { name, .. } => captured(name),
        Step::Call(site) => {
            let ranks = f64::from(site.group.sizes().into_iter().max().unwrap_or(1));
            let of_call = |size: f64| {
                size / (32 * KIB) as f64
                    + 2.0 * ranks * (size / ranks / (4 * KIB) as f64).clamp(1.0, 32.0)
            };
            site.calls.iter().map(|call| of_call(call.size as f64)).sum()
        }
        _ => 1.0,
    };
    steps.iter().map(of_step).sum()
}
