use std::fs::File;
use std::io::{self, BufReader, ErrorKind, IsTerminal};
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use ringwright_engine::snapshot::{Snapshot, State};
use ringwright_runtime::watch::recording::Reader;
use ringwright_runtime::watch::socket;
use ringwright_scenarios::report::SCHEMA;
use ringwright_scenarios::{BadInput, printable};
use ringwright_tui::App;
use serde::Serialize;

use crate::{output, viewing};

/// Snapshots of a job that waits, after which it has either moved on or been found stuck.
const LOOKS: usize = 7;

/// See who holds the memory, and which channel is stuck
#[derive(clap::Args)]
#[command(
    after_help = "Without a terminal it prints one snapshot, and its exit status is 1 if that has a diagnosis."
)]
pub struct Arguments {
    /// A process id or a recording [default: this user's running job]
    #[arg(value_name = "PID | RECORDING")]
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

fn only_process() -> Result<u32, BadInput> {
    match &socket::processes()
        .map_err(|error| BadInput(format!("cannot look for processes: {error}")))?[..]
    {
        [] => Err(BadInput(
            "no process of this user is using Ringwright; try `sim EXAMPLE --tui`".into(),
        )),
        [process] => Ok(*process),
        several => {
            Err(BadInput(format!("several processes use Ringwright; name one of {several:?}")))
        }
    }
}

/// What comes before a cut or a damaged line is kept.
fn recording(path: &Path) -> Result<App, BadInput> {
    let fail = |cause: String| BadInput(printable(&format!("{}: {cause}", path.display())));
    let reader = File::open(path).and_then(|file| Reader::new(BufReader::new(file)));
    let mut trouble = None;
    let frames = reader
        .map_err(|error| fail(error.to_string()))?
        .map_while(|frame| frame.map_err(|error| trouble = Some(error)).ok());
    let mut app = App::playing(frames);
    match (app.last_mut(), trouble) {
        (None, trouble) => {
            return Err(fail(
                trouble.map_or("it holds no snapshot".into(), |error| error.to_string()),
            ));
        }
        (Some(last), Some(error)) => {
            last.warnings.push(format!("the recording ends early: {error}"))
        }
        _ => {}
    }
    Ok(app)
}

fn attach(process: u32) -> Result<(Snapshot, impl Iterator<Item = Snapshot> + Send), BadInput> {
    let fail = |error: io::Error| match error.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
            BadInput(format!("process {process} is not this user's, or does not use Ringwright"))
        }
        ErrorKind::WouldBlock => {
            BadInput(format!("process {process} does not answer; it may be stopped"))
        }
        _ => BadInput(printable(&format!("process {process}: {error}"))),
    };
    let mut reader = socket::connect(process).map_err(fail)?;
    let first = reader.next().unwrap_or(Err(ErrorKind::UnexpectedEof.into())).map_err(fail)?;
    Ok((first, reader.map_while(Result::ok)))
}

fn may_be_stuck(snapshot: &Snapshot) -> bool {
    snapshot.diagnosis.is_none()
        && (snapshot.groups.iter().any(|group| group.first_waiter().is_some())
            || snapshot.ranks.iter().any(|worker| matches!(worker.state, State::Joining { .. })))
}

pub fn main(Arguments { source, json }: &Arguments) -> Result<bool, BadInput> {
    let is_interactive = !json && io::stdout().is_terminal();
    let process = match source {
        None => Some(only_process()?),
        Some(path) => path.to_str().and_then(|text| text.parse().ok()).filter(|_| !path.is_file()),
    };
    let mut app = match (process.map(attach).transpose()?, source) {
        (Some((first, rest)), _) if is_interactive => {
            let (screen, feed) = mpsc::sync_channel(1);
            std::thread::spawn(move || {
                [first]
                    .into_iter()
                    .chain(rest)
                    .try_for_each(|frame| screen.send(frame).map_err(drop))
            });
            return viewing::show(App::live(), Some(feed)).map(|()| true);
        }
        (Some((first, mut rest)), _) => {
            // A second look gives the rates.
            let mut frames: Vec<_> = [first].into_iter().chain(rest.next()).collect();
            while frames.len() < LOOKS
                && frames.last().is_some_and(may_be_stuck)
                && let Some(next) = rest.next()
            {
                frames.push(next);
            }
            App::playing(frames)
        }
        (None, path) => recording(path.as_deref().unwrap_or(Path::new("")))?,
    };
    if is_interactive {
        return viewing::show(app, None).map(|()| true);
    }
    let text = app.summary();
    let Some(snapshot) = app.last_mut() else { return Ok(true) };
    output::result(&Printed { schema: SCHEMA, snapshot, text }, *json)
        .map(|()| snapshot.diagnosis.is_none())
}
