//! The files that a job's processes write to one folder: dumps, or the snapshots of `--dir`.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use ringwright_telemetry::snapshot::{Diagnosis, End, Heartbeat, HostState, Snapshot};
use ringwright_telemetry::{list_ranks, publisher};
use ringwright_text::{BadInput, file_error};

use super::recording;

pub const INTERVAL: Duration = Duration::from_millis(500);
/// A file may be this much later than two of its intervals before its process counts as silent.
const SLACK: Duration = Duration::from_millis(1500);
const MOST_FILES_NAMED: usize = 8;

struct Part {
    written: SystemTime,
    snapshot: Snapshot,
}

pub struct Folder {
    path: PathBuf,
    /// Only files whose names start with this are read.
    prefix: String,
    /// The files of the last look, so that those that have not changed are not read again.
    parts: HashMap<PathBuf, Result<Part, BadInput>>,
    is_running: bool,
}

fn has_extension(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == publisher::EXTENSION)
}

pub fn has_snapshots(folder: &Path) -> bool {
    folder
        .read_dir()
        .is_ok_and(|entries| entries.flatten().any(|entry| has_extension(&entry.path())))
}

impl Part {
    fn read(path: &Path, written: SystemTime) -> Result<Self, BadInput> {
        let snapshot = recording::play(path)?.last_mut().map(std::mem::take).unwrap_or_default();
        Ok(Self { written, snapshot })
    }

    fn interval(&self) -> Duration {
        let seconds =
            self.snapshot.heartbeat.as_ref().map_or(0.0, |heartbeat| heartbeat.interval_us / 1e6);
        Duration::try_from_secs_f64(seconds.min(3600.0)).unwrap_or_default()
    }

    fn is_older(&self, than: SystemTime, slack: Duration) -> bool {
        than.duration_since(self.written).is_ok_and(|age| age > 2 * self.interval() + slack)
    }

    fn end(&self) -> Option<End> {
        self.snapshot.heartbeat.as_ref()?.end
    }

    /// Whether its process is known to be no more, which shows only on the same machine.
    fn is_gone(&self) -> bool {
        let is_local =
            |heartbeat: &Heartbeat| heartbeat.pid_namespace == publisher::pid_namespace();
        let process = self.snapshot.ranks.first().and_then(|first| first.process.as_ref());
        let process = process.filter(|_| self.snapshot.heartbeat.as_ref().is_some_and(is_local));
        process.is_some_and(|process| !ringwright_os::process::is_alive(process.pid))
    }
}

/// What has become of each part's process, where that is not in its own snapshot.
fn fates(parts: &[&Part]) -> Vec<Option<HostState>> {
    let Some(newest) = parts.iter().map(|part| part.written).max() else { return Vec::new() };
    let is_most = |count: usize| 2 * count > parts.len();
    let ended = parts.iter().filter(|part| part.end().is_some()).count();
    let gone = Vec::from_iter(parts.iter().map(|part| part.end().is_none() && part.is_gone()));
    let are_most_gone = is_most(gone.iter().filter(|&&is_gone| is_gone).count());
    let fate = |(part, is_gone): (&&Part, bool)| {
        // A launcher ends the others within moments, so the dead rank's file is hardly older than theirs.
        let has_missed_the_end = is_most(ended + 1) && part.is_older(SystemTime::now(), SLACK);
        match part.end() {
            Some(End::Exited) => Some(HostState::Finished),
            Some(End::Terminated) => None,
            // A rank that was waiting already is a victim, whatever has ended it since.
            None if part.snapshot.diagnosis.is_some() => None,
            None if is_gone && (!are_most_gone || part.is_older(newest, Duration::ZERO)) => {
                Some(HostState::Dead)
            }
            None if ended > 0 && has_missed_the_end && !are_most_gone => Some(HostState::Dead),
            None => part.is_older(newest, SLACK).then_some(HostState::Silent),
        }
    };
    parts.iter().zip(gone).map(fate).collect()
}

fn diagnose_dumps(job: &Snapshot) -> Option<Diagnosis> {
    let failed = job.groups.iter().find_map(|group| Some((group, group.failure.clone()?)));
    let waits = job.explain_waits(failed.as_ref().and_then(|(group, _)| group.first_waiter()));
    // These failures name their own cause, and the ranks have dumped at different moments since.
    let is_explained =
        |text: &str| text.starts_with("ranks disagree") || text.ends_with("has died");
    let waits = waits.filter(|_| !failed.as_ref().is_some_and(|(_, text)| is_explained(text)));
    match (waits, failed) {
        (Some(waits), Some((_, headline))) => Some(Diagnosis { headline, ..waits }),
        (Some(waits), None) => {
            Some(Diagnosis { headline: "ended while ranks waited".into(), ..waits })
        }
        (None, failed) => failed.map(|(group, cause)| {
            let rank = group.culprit.unwrap_or(0);
            let process = job.process_of(rank);
            Diagnosis {
                headline: format!("`{}` has failed", group.name),
                host: process.map(|process| process.host.clone()),
                pid: process.map(|process| process.pid),
                ..Diagnosis::of(rank, cause, Vec::new())
            }
        }),
    }
}

/// The processes have said themselves whether they are stuck.
fn diagnose_running(job: &mut Snapshot) {
    job.diagnose_lost_ranks();
    if job.diagnosis.is_none() && job.groups.iter().any(|group| group.failure.is_some()) {
        job.diagnosis = diagnose_dumps(job);
    }
    job.show_inferred_waits();
    job.find_stragglers();
}

impl Folder {
    pub fn new(path: &Path) -> Self {
        Self { path: path.into(), prefix: String::new(), parts: HashMap::new(), is_running: false }
    }

    /// With only the processes of this machine.
    pub fn local(path: &Path) -> Self {
        Self { prefix: publisher::own_prefix(), ..Self::new(path) }
    }

    /// Whether, at the last look, some process may have been writing still.
    pub fn is_running(&self) -> bool {
        self.is_running
    }

    fn refresh(&mut self) -> Result<(), BadInput> {
        let mut earlier = std::mem::take(&mut self.parts);
        for entry in self.path.read_dir().map_err(|error| file_error(&self.path, error))?.flatten()
        {
            let path = entry.path();
            if !has_extension(&path)
                || !entry.file_name().to_string_lossy().starts_with(&self.prefix)
            {
                continue;
            }
            let metadata = path.metadata().ok().filter(|metadata| metadata.is_file());
            let Some(written) = metadata.and_then(|metadata| metadata.modified().ok()) else {
                continue;
            };
            let known = earlier
                .remove(&path)
                .filter(|part| part.as_ref().is_ok_and(|part| part.written == written));
            let part = known.unwrap_or_else(|| Part::read(&path, written));
            self.parts.insert(path, part);
        }
        Ok(())
    }

    /// The job that has written the newest file, as one snapshot.
    pub fn look(&mut self) -> Result<Snapshot, BadInput> {
        self.refresh()?;
        let mut parts = Vec::from_iter(self.parts.values().flatten());
        let errors = self.parts.values().filter_map(|part| part.as_ref().err());
        let mut warnings = Vec::from_iter(errors.map(|error| format!("left out {error}")));
        warnings.sort();
        warnings.truncate(MOST_FILES_NAMED);
        parts.sort_by_key(|part| std::cmp::Reverse(part.written));
        let are_dumps = parts.first().is_none_or(|newest| newest.snapshot.heartbeat.is_none());
        parts.retain(|part| part.snapshot.heartbeat.is_none() == are_dumps);
        let (mut own, others) = Snapshot::job_of_the_first(parts, |part| &part.snapshot);
        let time_us = own.iter().map(|part| part.snapshot.time_us).reduce(f64::max);
        own.sort_by_key(|part| part.snapshot.ranks.first().map(|rank_state| rank_state.rank));

        let fates = if are_dumps { vec![None; own.len()] } else { fates(&own) };
        let may_write = |part: &&Part| part.end().is_none() && !part.is_gone();
        self.is_running = !are_dumps && own.iter().any(may_write);
        let with_fate = |(part, fate): (&&Part, Option<HostState>)| {
            let mut snapshot = part.snapshot.clone();
            for rank_state in &mut snapshot.ranks {
                rank_state.state = fate.clone().unwrap_or(rank_state.state.clone());
            }
            snapshot
        };
        let mut job = Snapshot::merged(own.iter().zip(fates).map(with_fate)).ok_or_else(|| {
            file_error(&self.path, warnings.first().map_or("it holds no snapshot", |first| first))
        })?;
        if !others.is_empty() {
            warnings.push(format!("left out dumps of other jobs: {}", others.len()));
        }
        let missing = job.unseen_ranks_up_to(2 * MOST_FILES_NAMED);
        if !missing.is_empty() && are_dumps {
            warnings.push(format!("ranks without a dump include {missing:?}"));
        } else if !missing.is_empty() {
            warnings.push(format!("those without a file here include {}", list_ranks(&missing)));
        }
        if !are_dumps && !self.is_running {
            warnings.push("the job has ended".into());
        }
        job.warnings.extend(warnings);
        job.title = self.path.display().to_string();
        if are_dumps {
            job.diagnosis = diagnose_dumps(&job);
        } else {
            job.time_us = time_us.unwrap_or(job.time_us);
            diagnose_running(&mut job);
        }
        Ok(job)
    }

    /// Further looks, until the job has ended.
    pub fn follow(mut self) -> impl Iterator<Item = Snapshot> {
        std::iter::from_fn(move || {
            self.is_running.then(|| std::thread::sleep(INTERVAL))?;
            self.look().ok()
        })
    }
}
