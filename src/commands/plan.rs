use std::path::PathBuf;

use ringwright_studies::planning;
use ringwright_text::BadInput;

use crate::output;
use crate::output::Progress;

/// Rank the parallel layouts of a scenario's `training` step
#[derive(clap::Args)]
#[command(after_help = "The exit status is 1 if none fits.\n\n\
    Example:\n  ringwright plan llama-training --set cluster.nodes=16")]
pub struct Arguments {
    /// A YAML file, or the name of a built-in example
    scenario: PathBuf,
    /// Override one value of the scenario
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Print every layout that fits as JSON
    #[arg(long)]
    json: bool,
}

pub fn main(Arguments { scenario, set, json }: &Arguments) -> Result<bool, BadInput> {
    let progress = Progress::new();
    let plan = planning::plan(scenario, set, &progress.setter())?;
    drop(progress);
    output::result(&plan, *json)?;
    Ok(!plan.layouts.is_empty())
}
