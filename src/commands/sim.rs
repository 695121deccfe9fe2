use std::path::PathBuf;

use ringwright_scenarios::{BadInput, SimOptions, load, simulate};

use crate::output;

/// Predict a scenario's time and memory
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ringwright sim two-nodes --set cluster.nodes=4")]
pub struct Arguments {
    /// A YAML file, or the name of a built-in example
    scenario: PathBuf,
    /// Override one value of the scenario
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Move real bytes, and verify every result
    #[arg(long)]
    check: bool,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

pub fn main(arguments: &Arguments) -> Result<bool, BadInput> {
    let report = simulate(
        &load(&arguments.scenario, &arguments.set)?,
        &SimOptions { check: arguments.check },
    )?;
    output::result(&report, arguments.json)?;
    Ok(report.is_success())
}
