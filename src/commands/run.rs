use std::path::PathBuf;

use ringwright_runtime::Backend;
use ringwright_scenarios::{BadInput, Machine, load, run};

use crate::output;

/// Play a scenario on this machine's devices, and check every result
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ringwright run tensor-parallel --backend host")]
pub struct Arguments {
    /// A YAML file, or the name of a built-in example
    scenario: PathBuf,
    /// host, cuda or auto
    #[arg(long, value_parser = super::backend, default_value = "auto")]
    backend: Backend,
    /// Override one value of the scenario
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

pub fn main(arguments: &Arguments) -> Result<bool, BadInput> {
    let scenario = load(&arguments.scenario, &arguments.set)?;
    let machine = Machine::open(arguments.backend, scenario.workload.ranks, Some(&scenario))?;
    machine.mapping().into_iter().for_each(output::note);
    let ignored = ["the cluster's hardware"]
        .into_iter()
        .chain(scenario.simulation_keys.iter().map(String::as_str));
    output::note(format_args!(
        "ignored outside simulation: {}",
        ignored.collect::<Vec<_>>().join(", ")
    ));
    let report = run(&scenario, &machine)?;
    output::result(&report, arguments.json)?;
    Ok(report.is_success())
}
