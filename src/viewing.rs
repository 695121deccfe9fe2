//! The `--tui` and `--record` flags.

use std::fs::File;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::sync::mpsc::Receiver;

use ringwright_telemetry::recording::Writer;
use ringwright_telemetry::snapshot::Snapshot;
use ringwright_text::BadInput;
use ringwright_tui::App;

use crate::output::cannot_write;

#[derive(clap::Args)]
pub struct Viewing {
    /// Watch it in the terminal
    #[arg(long)]
    pub tui: bool,
    /// Write snapshots, which `ringwright top FILE` plays back
    #[arg(long, value_name = "FILE")]
    pub record: Option<PathBuf>,
}

/// It leaves an earlier recording alone until it has a snapshot to write.
pub struct Recorder<'a> {
    path: Option<&'a Path>,
    writer: Option<Writer<File>>,
}

impl Viewing {
    pub fn is_wanted(&self) -> bool {
        self.tui || self.record.is_some()
    }

    /// Refuses what cannot work, before the work starts.
    pub fn recorder(&self) -> Result<Recorder<'_>, BadInput> {
        if self.tui && !std::io::stdout().is_terminal() {
            return Err(BadInput("--tui needs a terminal; --record FILE needs none".into()));
        }
        Ok(Recorder { path: self.record.as_deref(), writer: None })
    }
}

impl Recorder<'_> {
    pub fn add(&mut self, snapshot: &Snapshot) -> Result<(), BadInput> {
        let Some(path) = self.path else { return Ok(()) };
        let fail = |error| cannot_write(path, error);
        let writer = match &mut self.writer {
            Some(writer) => writer,
            none => none.insert(File::create(path).and_then(Writer::new).map_err(fail)?),
        };
        writer.add(snapshot).map_err(fail)
    }
}

/// Shows the app's frames, and then those that come from `feed`.
pub fn show(app: App, feed: Option<Receiver<Snapshot>>) -> Result<(), BadInput> {
    ringwright_tui::show(app, feed)
        .map_err(|error| BadInput(format!("cannot use the terminal: {error}")))
}
