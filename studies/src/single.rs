//! One run of a scenario, real or simulated, and its report.

use ringwright_reports::Report;
use ringwright_runner::{LocalDevices, Outcome, RunObserver, SimOptions};
use ringwright_scenarios::Scenario;
use ringwright_text::BadInput;

/// Only a run shows how much memory the library takes. If that does not fit beside a training job,
/// the job gives up what its keys leave open, and is run again.
pub fn simulate(scenario: &Scenario, options: &SimOptions) -> Result<Report, BadInput> {
    let report = Report::new(scenario, ringwright_runner::simulate(scenario, options)?);
    if report.outcome == Outcome::OutOfMemory
        && let Some(leaner) = scenario.with_leaner_training()?
    {
        return simulate(&leaner, options);
    }
    Ok(report)
}

/// `None` in a process that does not report for the job.
pub fn run(
    scenario: &Scenario,
    devices: &LocalDevices,
    observer: RunObserver,
) -> Result<Option<Report>, BadInput> {
    let options = scenario.library.options();
    let run = devices.run(&scenario.name, &scenario.workload, options, false, observer)?;
    Ok(run.map(|run| Report::new(scenario, run)))
}
