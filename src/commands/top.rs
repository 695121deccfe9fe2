use std::io;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use ringwright_runtime::watch::dump;
use ringwright_studies::live_speeds::LiveSpeeds;
use ringwright_telemetry::snapshot::{HostState, Snapshot};
use ringwright_text::{BadInput, SCHEMA, file_error};
use ringwright_tui::App;
use serde::Serialize;

use crate::sources::folder::{self, Folder};
use crate::sources::sockets::Job;
use crate::sources::{ras, recording};
use crate::{library, metrics, output, viewing, watched};

/// Snapshots of a job that waits, after which it has either moved on or been found stuck.
const LOOKS: usize = 7;

/// See who holds the memory, which rank is stuck, and who makes the others wait
#[derive(clap::Args)]
#[command(
    after_help = "Without a terminal it prints one snapshot, and its exit status is 1 if that has a diagnosis.\n\n\
    Examples:\n  ringwright top\n  ringwright top dumps/ --json\n  ringwright top slurm-1234.out\n  \
    ringwright top --ras localhost:28028"
)]
pub struct Arguments {
    /// One process of a job, a recording, a job's folder, or dumps and logs [default: this user's running job]
    #[arg(value_name = "PID | RECORDING | DIR | FILE")]
    sources: Vec<PathBuf>,
    /// Ask the RAS service of a job that runs on NCCL, which is usually at localhost:28028
    #[arg(long, value_name = "HOST:PORT", conflicts_with = "sources")]
    ras: Option<String>,
    /// Flag the collectives that are slower than the simulator's on this scenario's cluster
    #[arg(long, value_name = "FILE")]
    scenario: Option<PathBuf>,
    /// Keep Prometheus's text in this file until the job ends, in place of the screen
    #[arg(long, value_name = "FILE")]
    metrics: Option<PathBuf>,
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

type Frames = Box<dyn Iterator<Item = Snapshot> + Send>;

enum Source {
    Recording(Box<App>),
    /// What a job has left behind.
    Ended(Box<Snapshot>),
    /// Each of its frames has a diagnosis if the job is stuck.
    Folder(Frames),
    /// It takes several frames to see that the job is stuck.
    Polled(Frames),
}

fn may_be_stuck(snapshot: &Snapshot) -> bool {
    snapshot.diagnosis.is_none()
        && (snapshot.groups.iter().any(|group| group.first_waiter().is_some())
            || snapshot
                .ranks
                .iter()
                .any(|rank_state| matches!(rank_state.state, HostState::Initializing { .. })))
}

fn open_folder(path: &Path) -> Result<Source, BadInput> {
    let mut folder = Folder::new(path);
    let first = folder.look()?;
    Ok(if folder.is_running() {
        Source::Folder(Box::new([first].into_iter().chain(folder.follow())))
    } else {
        Source::Ended(Box::new(first))
    })
}

fn open_process(process: Option<u32>) -> Result<Source, BadInput> {
    match watched::folder_of(process)? {
        Some(path) => open_folder(&path),
        None => Ok(Source::Polled(Box::new(Job::attach(process)?))),
    }
}

fn open(Arguments { sources, ras, .. }: &Arguments) -> Result<Source, BadInput> {
    if let Some(address) = ras {
        let mut service = ras::Service::new(address);
        return Ok(Source::Polled(Box::new([service.look()?].into_iter().chain(service.follow()))));
    }
    let process = |path: &PathBuf| path.to_str()?.parse().ok().filter(|_| !path.exists());
    match &sources[..] {
        [] => open_process(None),
        [only] if process(only).is_some() => open_process(process(only)),
        [only] if folder::has_snapshots(only) => open_folder(only),
        [only] if recording::is_recording(only) => {
            Ok(Source::Recording(Box::new(recording::play(only)?)))
        }
        [only] if only.read_dir().is_ok_and(|mut entries| entries.next().is_none()) => {
            Err(file_error(
                only,
                format!(
                    "it holds no dump; a job writes to it under `--dir`, or if {} is set",
                    dump::VARIABLE
                ),
            ))
        }
        [only] if library::is_only_libraries(only) => Err(file_error(
            only,
            "no rank has written to it yet; each does from its first communicator on",
        )),
        [first, ..] => {
            let job = ringwright_importers::last_snapshot(sources)?;
            Ok(Source::Ended(Box::new(Snapshot { title: first.display().to_string(), ..job })))
        }
    }
}

/// Enough frames for a diagnosis. A second one gives the rates.
fn look_for_a_while(mut frames: Frames) -> Vec<Snapshot> {
    let mut seen: Vec<_> = frames.by_ref().take(2).collect();
    while seen.len() < LOOKS
        && seen.last().is_some_and(may_be_stuck)
        && let Some(next) = frames.next()
    {
        seen.push(next);
    }
    seen
}

pub fn main(arguments: &Arguments) -> Result<bool, BadInput> {
    output::check_paths(&arguments.sources, [&arguments.metrics])?;
    let is_interactive =
        !arguments.json && arguments.metrics.is_none() && io::stdout().is_terminal();
    let mut speeds = arguments.scenario.clone().map(LiveSpeeds::new).transpose()?;
    let mut compared = move |mut frame| {
        speeds.iter_mut().for_each(|speeds| speeds.compare(&mut frame));
        frame
    };
    let mut app = match (open(arguments)?, &arguments.metrics) {
        (Source::Recording(app), _) => *app,
        (Source::Ended(job), _) => App::playing([compared(*job)]),
        (Source::Folder(frames) | Source::Polled(frames), Some(path)) => {
            let mut last = None;
            for frame in frames {
                metrics::write(path, &frame)?;
                last = Some(frame);
            }
            App::playing(last.map(compared))
        }
        (Source::Folder(frames) | Source::Polled(frames), None) if is_interactive => {
            let (screen, feed) = mpsc::sync_channel(1);
            std::thread::spawn(move || {
                frames.map(compared).try_for_each(|frame| screen.send(frame).map_err(drop))
            });
            return viewing::show(App::live(), Some(feed)).map(|()| true);
        }
        (Source::Folder(frames), None) => App::playing(frames.take(1).map(compared)),
        (Source::Polled(frames), None) => {
            App::playing(look_for_a_while(frames).into_iter().map(compared))
        }
    };
    if is_interactive {
        return viewing::show(app, None).map(|()| true);
    }
    let text = app.summary();
    let Some(snapshot) = app.last_mut() else { return Ok(true) };
    if let Some(path) = &arguments.metrics {
        metrics::write(path, snapshot)?;
    }
    output::result(&Printed { schema: SCHEMA, snapshot, text }, arguments.json)?;
    Ok(snapshot.diagnosis.is_none())
}
