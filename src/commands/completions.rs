use clap_complete::Shell;
use ringwright_text::BadInput;

use crate::output;

/// Print the script with which a shell completes commands and flags
#[derive(clap::Args)]
#[command(after_help = "Example:\n  source <(ringwright completions bash)")]
pub struct Arguments {
    shell: Shell,
}

pub fn main(arguments: &Arguments, mut command: clap::Command) -> Result<bool, BadInput> {
    // Written to a pipe that has closed, the generator would panic.
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut command, "ringwright", &mut script);
    output::result(&String::from_utf8_lossy(&script), false)?;
    Ok(true)
}
