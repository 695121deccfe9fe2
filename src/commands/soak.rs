use clap::value_parser;
use ringwright_studies::soak::Soak;
use ringwright_text::BadInput;

use crate::output;
use crate::output::Progress;

/// Test the engine in the simulator on random clusters, workloads and faults
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ringwright soak --seeds 200")]
pub struct Arguments {
    /// The first seed
    #[arg(long, default_value_t = 0, value_parser = value_parser!(u64).range(..1 << 62))]
    seed: u64,
    /// How many seeds to run
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = value_parser!(u64).range(1..1 << 40))]
    seeds: u64,
    /// Print the counts as JSON
    #[arg(long)]
    json: bool,
}

pub fn main(&Arguments { seed, seeds, json }: &Arguments) -> Result<bool, BadInput> {
    let progress = Progress::new();
    let soak = Soak::run(seed..seed + seeds, &progress.setter());
    drop(progress);
    output::result(&soak, json)?;
    Ok(soak.violation.is_none())
}
