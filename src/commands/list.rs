use std::path::PathBuf;

use ringwright_scenarios::{Listing, catalogue};
use ringwright_sim::catalogue::Catalogue;
use ringwright_text::BadInput;

use crate::output;

/// Show the GPUs, networks, presets, models, libraries, quirks and examples that a scenario can name
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ringwright list --json")]
pub struct Arguments {
    /// Add this file's hardware to the built-in catalogue
    #[arg(long, value_name = "FILE")]
    catalogue: Option<PathBuf>,
    /// Print the list as JSON
    #[arg(long)]
    json: bool,
}

pub fn main(arguments: &Arguments) -> Result<bool, BadInput> {
    let extended = arguments.catalogue.as_deref().map(catalogue).transpose()?;
    output::result(
        &Listing::new(extended.as_ref().unwrap_or(Catalogue::built_in())),
        arguments.json,
    )?;
    Ok(true)
}
