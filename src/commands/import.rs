use std::path::PathBuf;

use ringwright_importers::{Imported, import};
use ringwright_text::BadInput;

use crate::output;

/// Turn NCCL's logs or PyTorch's flight-recorder dumps into a scenario
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  ringwright import dumps/ -o hung.yaml && ringwright sim hung.yaml"
)]
pub struct Arguments {
    /// Logs of NCCL_DEBUG=INFO, or dumps with their ranks in their names; or folders of them
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// Where to write it [default: standard output]
    #[arg(short, long, value_name = "SCENARIO")]
    output: Option<PathBuf>,
}

pub fn main(Arguments { files, output: path }: &Arguments) -> Result<bool, BadInput> {
    let name = path.as_ref().and_then(|path| path.file_name()).unwrap_or_default();
    let in_folders = files.iter().map(|folder| folder.join(name));
    output::check_paths(&files.iter().cloned().chain(in_folders).collect::<Vec<_>>(), [path])?;
    let Imported { scenario, notes } = import(files)?;
    for note in notes.iter() {
        output::note(format_args!("note: {note}"));
    }
    match path {
        Some(path) => output::file(path, scenario.as_bytes()).map(|()| true),
        None => output::result(&scenario, false).map(|()| true),
    }
}
