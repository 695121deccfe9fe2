//! Plays a scenario on the simulator.

#[cfg(test)]
mod agreement;
mod driver;
mod film;
mod performance;
pub(crate) mod pipeline;
mod steady;

use std::rc::Rc;

use ringwright_sim::Fidelity;
use ringwright_types::units::KIB;

use crate::BadInput;
use crate::report::{InferenceFigures, Report, TrainingFigures};
use crate::scenario::{ModelUse, Scenario, Step, Workload};

/// About how many steps exact fidelity takes in a second.
pub(crate) const EXACT_STEPS: f64 = 1e6;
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
    /// Take snapshots as it goes.
    pub films: bool,
    /// Go on after a failure until every rank has stopped, and look for leaks.
    pub plays_out: bool,
    /// Told now and then what share of a run is done.
    pub progress: Option<Rc<dyn Fn(f64)>>,
}

pub fn simulate(scenario: &Scenario, options: &SimOptions) -> Result<Report, BadInput> {
    let (workload, job) = (&scenario.workload, pipeline::training_of(&scenario.workload));
    let play =
        |workload: &Workload, fidelity| perform(scenario, workload, options, fidelity, false);
    let fidelity = |workload: &Workload| options.pick_fidelity(workload, EXACT_STEPS);
    let composed = job.filter(|_| pipeline::is_worthwhile(scenario, options));
    let shortened = match composed {
        Some(job) => Some(pipeline::play(scenario, job, options)?),
        None if options.check || has_hidden_state(scenario) => None,
        None => steady::extrapolate(workload, fidelity, play)?,
    };
    let mut report =
        Report::new(scenario, shortened.map_or_else(|| play(workload, fidelity(workload)), Ok)?);
    let job = job.filter(|job| report.failure.is_none() && job.steps > 0);
    report.training = job
        .map(|job| TrainingFigures::new(workload, job, report.time_us, composed.is_some()))
        .transpose()?;
    report.inference =
        workload.models.iter().filter(|_| report.failure.is_none()).find_map(|(model, _)| {
            match model {
                ModelUse::Inference(server) => Some(InferenceFigures::new(
                    server,
                    &report.memory,
                    scenario.cluster.ranks_per_gpu,
                )),
                ModelUse::Training(_) => None,
            }
        });
    Ok(report)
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

pub(crate) use performance::perform;

impl SimOptions {
    /// Exact if that takes at most about `most_steps`, or if bytes must move.
    pub(crate) fn pick_fidelity(&self, workload: &Workload, most_steps: f64) -> Fidelity {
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
