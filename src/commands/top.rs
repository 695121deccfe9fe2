use std::io;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::sync::mpsc;

use ringwright_telemetry::snapshot::{HostState, Snapshot};
use ringwright_text::{BadInput, SCHEMA};
use ringwright_tui::App;
use serde::Serialize;

use crate::sources::files;
use crate::sources::live::Job;
use crate::{output, viewing};

/// Snapshots of a job that waits, after which it has either moved on or been found stuck.
const LOOKS: usize = 7;

/// See who holds the memory, and which channel is stuck
#[derive(clap::Args)]
#[command(
    after_help = "Without a terminal it prints one snapshot, and its exit status is 1 if that has a diagnosis.\n\n\
    Examples:\n  ringwright top\n  ringwright top dumps/ --json"
)]
pub struct Arguments {
    /// One process of a job, a recording, or a folder of dumps [default: this user's running job]
    #[arg(value_name = "PID | RECORDING | DUMP_DIR")]
    source: Option<PathBuf>,
    /// Print one snapshot as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Printed<'a> {
    schema: u32,
    #[serde(flatten)]
    snapshot: &'a Snapshot,
    #[serde(skip)]
    text: String,
}

impl std::fmt::Display for Printed<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.text)
    }
}

fn may_be_stuck(snapshot: &Snapshot) -> bool {
    snapshot.diagnosis.is_none()
        && (snapshot.groups.iter().any(|group| group.first_waiter().is_some())
            || snapshot
                .ranks
                .iter()
                .any(|rank_state| matches!(rank_state.state, HostState::Initializing { .. })))
}

pub fn main(Arguments { source, json }: &Arguments) -> Result<bool, BadInput> {
    let is_interactive = !json && io::stdout().is_terminal();
    let process =
        source.as_ref().filter(|path| !path.exists()).and_then(|path| path.to_str()?.parse().ok());
    let mut app = match source.as_ref().filter(|_| process.is_none()) {
        Some(path) if path.is_dir() => files::dumps(path)?,
        Some(path) => files::recording(path)?,
        None if is_interactive => {
            let mut job = Job::attach(process)?;
            let (screen, feed) = mpsc::sync_channel(1);
            std::thread::spawn(move || job.try_for_each(|frame| screen.send(frame).map_err(drop)));
            return viewing::show(App::live(), Some(feed)).map(|()| true);
        }
        None => {
            let mut job = Job::attach(process)?;
            // A second look gives the rates.
            let mut frames: Vec<_> = job.by_ref().take(2).collect();
            while frames.len() < LOOKS
                && frames.last().is_some_and(may_be_stuck)
                && let Some(next) = job.next()
            {
                frames.push(next);
            }
            App::playing(frames)
        }
    };
    if is_interactive {
        return viewing::show(app, None).map(|()| true);
    }
    let text = app.summary();
    let Some(snapshot) = app.last_mut() else { return Ok(true) };
    output::result(&Printed { schema: SCHEMA, snapshot, text }, *json)?;
    Ok(snapshot.diagnosis.is_none())
}
