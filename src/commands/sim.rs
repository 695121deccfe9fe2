use std::path::PathBuf;

use ringwright_reports::{Comparison, Report, html, trace};
use ringwright_runner::SimOptions;
use ringwright_scenarios::{Scenario, ScenarioDoc};
use ringwright_sim::Fidelity;
use ringwright_studies::bench::Sweep;
use ringwright_studies::{seeds, simulate, sweep};
use ringwright_text::BadInput;
use ringwright_tui::App;

use crate::output::Progress;
use crate::viewing::Viewing;
use crate::{output, viewing};

/// Predict a scenario's time and memory
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  ringwright sim two-nodes --set cluster.nodes=4\n  \
                        ringwright sim tensor-parallel --library ringwright,nccl --html report.html")]
pub struct Arguments {
    /// A YAML file, the name of a built-in example, or - for standard input
    scenario: PathBuf,
    /// The library to simulate, such as nccl-2.27; several, with commas, are compared
    #[arg(long, value_delimiter = ',')]
    library: Vec<String>,
    /// Override one value of the scenario
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Tabulate the scenario under each value; several sweeps give every combination
    #[arg(long, value_name = "KEY=A,B,C", conflicts_with_all = ["seeds", "trace", "tui", "record"])]
    sweep: Vec<String>,
    /// exact or flow [default: by the size of the workload]
    #[arg(long)]
    fidelity: Option<Fidelity>,
    /// The seed of random faults, or the first of --seeds
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Run this many seeds, and report their outcomes and the spread of their times
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=1_000_000), conflicts_with_all = ["trace", "html", "tui", "record"])]
    seeds: Option<u64>,
    /// Move real bytes, and verify every result
    #[arg(long)]
    check: bool,
    /// Write a trace for ui.perfetto.dev
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Write the report as one page, with plots
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write a sweep as a table for a spreadsheet
    #[arg(long, value_name = "FILE", requires = "sweep")]
    csv: Option<PathBuf>,
    #[command(flatten)]
    viewing: Viewing,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

impl Arguments {
    /// The scenario under each library.
    fn scenarios(&self) -> Result<Vec<Scenario>, BadInput> {
        if self.library.len() > 1 && (self.trace.is_some() || self.viewing.is_wanted()) {
            return Err(BadInput(
                "--trace, --tui and --record show one library; give --library only one".into(),
            ));
        }
        output::check_paths(&[&self.scenario], [&self.trace, &self.html, &self.viewing.record])?;
        let doc = ScenarioDoc::read(&self.scenario, &self.set)?;
        let under = |library: &String| doc.with(&[format!("library={library}")])?.scenario();
        if self.library.is_empty() {
            Ok(vec![doc.scenario()?])
        } else {
            self.library.iter().map(under).collect()
        }
    }

    fn sweep(&self, options: &SimOptions, progress: Progress) -> Result<bool, BadInput> {
        output::check_paths(&[&self.scenario], [&self.html, &self.csv])?;
        let libraries = self.library.first().map(|_| format!("library={}", self.library.join(",")));
        let sweeps: Vec<_> = libraries.into_iter().chain(self.sweep.iter().cloned()).collect();
        let swept = sweep::sweep(&ScenarioDoc::read(&self.scenario, &self.set)?, &sweeps, options)?;
        drop(progress);
        output::result(&swept, self.json)?;
        if let Some(path) = &self.html {
            output::file(path, swept.page().as_bytes())?;
        }
        if let Some(path) = &self.csv {
            output::file(path, &swept.csv().map_err(|error| output::cannot_write(path, error))?)?;
        }
        Ok(swept.reports.iter().all(|run| run.report.is_success()))
    }
}

pub fn main(arguments: &Arguments) -> Result<bool, BadInput> {
    let &Arguments { fidelity, seed, check, json, .. } = arguments;
    let progress = Progress::new();
    let records = arguments.trace.is_some() || arguments.html.is_some();
    let options = SimOptions {
        fidelity,
        seed,
        check,
        records,
        shows_every_call: arguments.trace.is_some(),
        runs_to_end: false,
        takes_snapshots: arguments.viewing.is_wanted(),
        progress: Some(progress.callback()),
    };
    if !arguments.sweep.is_empty() {
        return arguments.sweep(&SimOptions { records: false, ..options }, progress);
    }
    let scenarios = arguments.scenarios()?;
    if let Some(runs) = arguments.seeds {
        let summaries = scenarios
            .iter()
            .map(|scenario| seeds::summarise(scenario, &options, runs))
            .collect::<Result<Vec<_>, _>>()?;
        drop(progress);
        match &summaries[..] {
            [summary] => output::result(summary, json)?,
            several => output::result(&seeds::Summaries::new(several), json)?,
        }
        return Ok(summaries.iter().all(|summary| summary.first_failing_seed.is_none()));
    }

    let mut recorder = arguments.viewing.recorder()?;
    let mut reports = scenarios
        .iter()
        .map(|scenario| simulate(scenario, &options))
        .collect::<Result<Vec<_>, _>>()?;
    let quick = SimOptions {
        fidelity: None,
        check: false,
        records: false,
        shows_every_call: false,
        takes_snapshots: false,
        ..options
    };
    let sweep = |scenario| Sweep::typical_of(scenario).simulate(scenario, &quick);
    let sweeps = scenarios
        .iter()
        .filter(|_| arguments.html.is_some())
        .map(sweep)
        .collect::<Result<Vec<_>, _>>()?;
    drop(progress);
    let frames = std::mem::take(&mut reports[0].frames);
    for frame in frames.iter() {
        recorder.add(frame)?;
    }
    if arguments.viewing.tui {
        viewing::show(App::playing(frames), None)?;
    }
    match &reports[..] {
        [report] => output::result(report, json)?,
        several => output::result(&Comparison::new(several), json)?,
    }
    if let Some(path) = &arguments.trace {
        output::file(path, &trace::perfetto(&scenarios[0], &reports[0]))?;
    }
    if let Some(path) = &arguments.html {
        output::file(
            path,
            html::page(&reports, &Vec::from_iter(sweeps.iter().map(|sweep| sweep.bandwidths())))
                .as_bytes(),
        )?;
    }
    Ok(reports.iter().all(Report::is_success))
}
