use std::path::PathBuf;
use std::sync::mpsc;
use std::sync::mpsc::Sender;

use ringwright_reports::Report;
use ringwright_runner::LocalDevices;
use ringwright_runtime::Backend;
use ringwright_scenarios::{Scenario, load};
use ringwright_studies::run;
use ringwright_telemetry::snapshot::Snapshot;
use ringwright_text::BadInput;
use ringwright_tui::App;

use crate::processes::{Processes, Role};
use crate::viewing::{Recorder, Viewing};
use crate::{output, processes, viewing};

/// Run a scenario on this machine's devices, and check every result
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ringwright run tensor-parallel --backend host")]
pub struct Arguments {
    /// A YAML file, or the name of a built-in example
    scenario: PathBuf,
    /// host, cuda, hip, level-zero or auto
    #[arg(long, value_parser = super::backend, default_value = "auto")]
    backend: Backend,
    /// Override one value of the scenario
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    #[command(flatten)]
    processes: Processes,
    #[command(flatten)]
    viewing: Viewing,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

/// The run is aborted when the screen is closed, or the recording cannot be written.
fn run_watched(
    scenario: &Scenario,
    devices: &LocalDevices,
    mut recorder: Recorder,
    screen: Option<Sender<Snapshot>>,
) -> Result<Option<Report>, BadInput> {
    let mut written = Ok(());
    let mut show = |snapshot: Snapshot| {
        if written.is_ok() {
            written = recorder.add(&snapshot);
        }
        written.is_ok() && screen.as_ref().is_none_or(|screen| screen.send(snapshot).is_ok())
    };
    let mut report = run(scenario, devices, Some(&mut show))?;
    for last in report.iter_mut().flat_map(|report| report.frames.drain(..)) {
        let _ = show(last);
    }
    written?;
    Ok(report)
}

pub fn main(arguments: &Arguments) -> Result<bool, BadInput> {
    let scenario = load(&arguments.scenario, &arguments.set)?;
    let role = arguments.processes.role()?;
    let ranks = scenario.workload.ranks;
    if role.processes() > 1 && arguments.viewing.is_wanted() {
        return Err(BadInput(
            "--tui and --record see one process; `ringwright top` sees all".into(),
        ));
    }
    let launcher = match role {
        Role::Parent(count) => return processes::launch(count, ranks, arguments.backend),
        Role::Worker(launcher) => launcher,
    };
    output::check_paths(&[&arguments.scenario], [&arguments.viewing.record])?;
    let recorder = arguments.viewing.recorder()?;
    let devices = LocalDevices::open(arguments.backend, ranks, Some(&scenario), launcher)?;
    for each in devices.mapping() {
        output::note(each);
    }
    if devices.is_reporter() {
        let ignored: String =
            scenario.simulation_keys.iter().map(|key| format!(", {key}")).collect();
        output::note(format_args!("ignored outside simulation: the cluster's hardware{ignored}"));
    }
    let report = match &arguments.viewing {
        Viewing { tui: true, .. } => std::thread::scope(|scope| {
            let (screen, feed) = mpsc::channel();
            let job = scope.spawn(|| run_watched(&scenario, &devices, recorder, Some(screen)));
            let shown = viewing::show(App::live(), Some(feed));
            let report = job.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            shown.and(report)
        })?,
        Viewing { record: Some(_), .. } => run_watched(&scenario, &devices, recorder, None)?,
        _ => run(&scenario, &devices, None)?,
    };
    let Some(report) = report else { return Ok(devices.is_whole()) };
    output::result(&report, arguments.json)?;
    Ok(report.is_success())
}
