//! A running job's processes on this machine, as one.

use std::io;
use std::io::ErrorKind;
use std::sync::mpsc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use ringwright_telemetry::snapshot::Snapshot;
use ringwright_telemetry::socket;
use ringwright_text::{BadInput, printable};

/// A process that is silent for this long does not hold the others' snapshots up.
const MAX_WAIT: Duration = Duration::from_secs(3);

struct Feed {
    process: u32,
    frames: Receiver<io::Result<Snapshot>>,
    latest: Snapshot,
}

/// Yields a snapshot whenever its processes have sent theirs, until all have ended.
pub struct Job {
    feeds: Vec<Feed>,
    warnings: Vec<String>,
    has_yielded: bool,
}

fn listen(process: u32) -> Feed {
    let (sender, frames) = mpsc::sync_channel(1);
    std::thread::spawn(move || match socket::connect(process) {
        Ok(mut reader) => reader.try_for_each(|frame| sender.send(frame).ok()),
        Err(error) => sender.send(Err(error)).ok(),
    });
    Feed { process, frames, latest: Snapshot::default() }
}

impl Feed {
    fn refresh(&mut self, deadline: Instant) -> io::Result<()> {
        let first = self.frames.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        let first = first.map_err(|error| match error {
            RecvTimeoutError::Timeout => ErrorKind::WouldBlock,
            RecvTimeoutError::Disconnected => ErrorKind::UnexpectedEof,
        });
        self.frames.try_iter().last().unwrap_or(first?).map(|frame| self.latest = frame)
    }

    fn describe(&self, error: &io::Error) -> String {
        let process = self.process;
        match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
                format!("process {process} is not this user's, or does not use Ringwright")
            }
            ErrorKind::WouldBlock => {
                format!("process {process} does not answer; it may be stopped")
            }
            ErrorKind::UnexpectedEof => format!("process {process} has ended"),
            _ => printable(&format!("process {process}: {error}")),
        }
    }
}

impl Job {
    /// The job of a process, or this user's only one.
    pub fn attach(wanted: Option<u32>) -> Result<Self, BadInput> {
        let all = socket::processes()
            .map_err(|error| BadInput(format!("cannot look for processes: {error}")))?;
        let processes =
            wanted.into_iter().chain(all.into_iter().filter(|&each| Some(each) != wanted));
        let mut feeds = Vec::new();
        let mut warnings = Vec::new();
        let deadline = Instant::now() + MAX_WAIT;
        for mut feed in processes.map(listen).collect::<Vec<_>>() {
            match feed.refresh(deadline) {
                Ok(()) => feeds.push(feed),
                Err(error) if wanted == Some(feed.process) => {
                    return Err(BadInput(feed.describe(&error)));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    warnings.push(feed.describe(&error))
                }
                Err(_) => {}
            }
        }
        let (mut feeds, others) = Snapshot::job_of_the_first(feeds, |feed| &feed.latest);
        if feeds.is_empty() {
            let none = "no process of this user is using Ringwright; try `sim EXAMPLE --tui`";
            return Err(BadInput(warnings.pop().unwrap_or(none.into())));
        }
        if wanted.is_none() && !others.is_empty() {
            let mut all: Vec<_> = feeds.iter().chain(&others).map(|feed| feed.process).collect();
            all.sort_unstable();
            return Err(BadInput(format!(
                "several jobs use Ringwright; name one of the processes {all:?}"
            )));
        }
        feeds.sort_by_key(|feed| feed.latest.ranks.first().map(|rank_state| rank_state.rank));
        Ok(Self { feeds, warnings, has_yielded: false })
    }
}

impl Iterator for Job {
    type Item = Snapshot;

    fn next(&mut self) -> Option<Snapshot> {
        let deadline = Instant::now() + MAX_WAIT;
        let mut silent = Vec::new();
        if std::mem::replace(&mut self.has_yielded, true) {
            self.feeds.retain_mut(|feed| {
                let Err(error) = feed.refresh(deadline) else { return true };
                let is_silent = error.kind() == ErrorKind::WouldBlock;
                if is_silent { &mut silent } else { &mut self.warnings }
                    .push(feed.describe(&error));
                is_silent
            });
        }
        let mut whole = Snapshot::merged(self.feeds.iter().map(|feed| feed.latest.clone()))?;
        whole.warnings.extend(self.warnings.iter().cloned().chain(silent));
        if self.feeds.len() > 1 {
            whole.title += &format!(", {} processes", self.feeds.len());
        }
        Some(whole)
    }
}
