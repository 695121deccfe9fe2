use ringwright_text::BadInput;

use crate::doctor::{Examination, probes};
use crate::output;

/// Try what collectives need of this machine, and describe it as a scenario's `cluster`
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ringwright doctor --json")]
pub struct Arguments {
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    /// Run one probe, as the child of a doctor
    #[arg(long, hide = true, num_args = 1..)]
    probe: Vec<String>,
}

pub fn main(arguments: &Arguments) -> Result<bool, BadInput> {
    if !arguments.probe.is_empty() {
        return Ok(probes::serve(&arguments.probe));
    }
    let examination = Examination::of_this_machine();
    output::result(&examination, arguments.json)?;
    Ok(examination.is_healthy())
}
