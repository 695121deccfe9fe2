use std::path::PathBuf;

use ringwright_studies::compare::LogComparison;
use ringwright_text::BadInput;
use ringwright_types::operation::Collective;

use crate::output;

/// Set a log of nccl-tests or rccl-tests beside the prediction
#[derive(clap::Args)]
#[command(
    after_help = "The exit status is 1 if the cluster is not healthy, unless it is calibrated.\n\n\
    Example:\n  ringwright compare all_reduce.log --scenario cluster.yaml --calibrate measured.yaml"
)]
pub struct Arguments {
    /// What the benchmark has printed
    log: PathBuf,
    /// The cluster and library on which it ran
    #[arg(long, value_name = "FILE")]
    scenario: PathBuf,
    /// Override one value of the scenario
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// The log's collective, where it does not show
    #[arg(long)]
    collective: Option<Collective>,
    /// Fit the links' rate and latency to the log, and write the cluster with them
    #[arg(long, value_name = "OUT")]
    calibrate: Option<PathBuf>,
    /// Print the verdict as JSON
    #[arg(long)]
    json: bool,
}

pub fn main(arguments: &Arguments) -> Result<bool, BadInput> {
    let Arguments { log, scenario, set, collective, calibrate, json } = arguments;
    output::check_paths(&[log, scenario], [calibrate])?;
    let comparison = LogComparison::new(log, scenario, set, *collective)?;
    if let Some(path) = calibrate {
        let (cluster, notes) = comparison.calibrate()?;
        output::file(path, cluster.as_bytes())?;
        for each in notes.iter() {
            output::note(each);
        }
    }
    let verdict = comparison.verdict()?;
    output::result(&verdict, *json)?;
    Ok(verdict.healthy || calibrate.is_some())
}
