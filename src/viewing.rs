//! The `--tui` and `--record` flags.

use std::fs::File;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::sync::mpsc::Receiver;

use ringwright_engine::snapshot::Snapshot;
use ringwright_runtime::watch::recording::Writer;
use ringwright_scenarios::BadInput;
use ringwright_tui::App;

#[derive(clap::Args)]
pub struct Viewing {
    /// Watch it in the terminal
    #[arg(long)]
    pub tui: bool,
    /// Write snapshots, which `ringwright top FILE` plays back
    #[arg(long, value_name = "FILE")]
    pub record: Option<PathBuf>,
}

pub struct Recorder<'a>(Option<(&'a Path, Writer<File>)>);

fn cannot_write(path: &Path, error: std::io::Error) -> BadInput {
    BadInput(format!("cannot write {path:?}: {error}"))
}

impl Viewing {
    pub fn is_wanted(&self) -> bool {
        self.tui || self.record.is_some()
    }

    /// Refuses what cannot work, before the work starts.
    pub fn recorder(&self, scenario: &Path) -> Result<Recorder<'_>, BadInput> {
        if self.tui && !std::io::stdout().is_terminal() {
            return Err(BadInput("--tui needs a terminal; --record FILE needs none".into()));
        }
        let Some(path) = &self.record else { return Ok(Recorder(None)) };
        crate::output::refuse_to_overwrite(scenario, path)?;
        let writer =
            File::create(path).and_then(Writer::new).map_err(|error| cannot_write(path, error))?;
        Ok(Recorder(Some((path, writer))))
    }
}

impl Recorder<'_> {
    pub fn add(&mut self, snapshot: &Snapshot) -> Result<(), BadInput> {
        let Some((path, writer)) = &mut self.0 else { return Ok(()) };
        writer.add(snapshot).map_err(|error| cannot_write(path, error))
    }
}

/// Shows the app's frames, and then those that come from `feed`.
pub fn show(app: App, feed: Option<Receiver<Snapshot>>) -> Result<(), BadInput> {
    ringwright_tui::show(app, feed)
        .map_err(|error| BadInput(format!("cannot use the terminal: {error}")))
}
