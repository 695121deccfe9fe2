//! One run of a scenario, real or simulated, and its report.

use ringwright_reports::Report;
use ringwright_runner::{LocalDevices, RunObserver, SimOptions};
use ringwright_scenarios::Scenario;
use ringwright_text::BadInput;

pub fn simulate(scenario: &Scenario, options: &SimOptions) -> Result<Report, BadInput> {
    let result = ringwright_runner::simulate(scenario, options)?;
    Ok(Report::new(scenario, result))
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
