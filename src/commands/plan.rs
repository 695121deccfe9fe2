use std::path::PathBuf;

use ringwright_studies::planning;
use ringwright_text::BadInput;

use crate::output;
use crate::output::Progress;

/// Rank the parallel layouts of a scenario's `training` or `inference` step
#[derive(clap::Args)]
#[command(after_help = "The exit status is 1 if none fits.\n\n\
    Examples:\n  ringwright plan llama-training --set cluster.nodes=16 --pin schedule,tp=8\n  \
    ringwright plan llama-serving --set expect.max_tpot=25ms")]
pub struct Arguments {
    /// A YAML file, or the name of a built-in example
    scenario: PathBuf,
    /// Override one value of the scenario
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Keep these keys of the step as they are, or at the values given
    #[arg(long, value_name = "KEY[=VALUE]", value_delimiter = ',')]
    pin: Vec<String>,
    /// Print the layouts as JSON
    #[arg(long)]
    json: bool,
}

pub fn main(Arguments { scenario, set, pin, json }: &Arguments) -> Result<bool, BadInput> {
    let progress = Progress::new();
    let plan = planning::plan(scenario, set, pin, &progress.setter())?;
    drop(progress);
    output::result(&plan, *json)?;
    Ok(!plan.search.layouts.is_empty())
}
