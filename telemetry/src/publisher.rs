//! The file that a running process keeps in a folder, from which `top` puts the whole job together.
//!
//! It is a recording of one snapshot. A thread of its own replaces it at intervals, so a reader never
//! meets half of one, and a slow file system holds up nothing else.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Mutex, Once};
use std::time::{Duration, Instant};

use ringwright_os::{machine, process};

use crate::StallDetector;
use crate::recording::Writer;
use crate::snapshot::{End, Heartbeat, Process, Snapshot};

pub const FOLDER_VARIABLE: &str = "RINGWRIGHT_WATCH_DIR";
/// Names the profiler plugin that the job had before, to which Ringwright's passes all events on.
pub const NEXT_PLUGIN_VARIABLE: &str = "RINGWRIGHT_NEXT_PROFILER";
/// Set to 1, it has the profiler plugin follow the calls of CUDA graphs too.
pub const GRAPHS_VARIABLE: &str = "RINGWRIGHT_WATCH_GRAPHS";
pub const EXTENSION: &str = "rec";
const SHORTEST_INTERVAL: Duration = Duration::from_millis(500);
/// All ranks of a job together write no more files than this in a second.
const MOST_WRITES_A_SECOND: u32 = 2000;
/// A process that outlives SIGTERM by this long has handled it.
const TERMINATION: Duration = Duration::from_secs(5);
/// An exit waits no longer for a write that is under way.
const MOST_WAIT: Duration = Duration::from_secs(1);

/// Takes a snapshot of this process. When the process exits, the GPU's driver may be shut down already.
pub type Source = fn(is_exiting: bool) -> Snapshot;

struct Publisher {
    path: PathBuf,
    process: Arc<Process>,
    source: Source,
    detector: StallDetector,
    /// The last snapshot that had ranks. A process that has destroyed everything is still of the job.
    last: Snapshot,
    end: Option<(End, Instant)>,
}

static PUBLISHER: Mutex<Option<Publisher>> = Mutex::new(None);

static HAS_FAILED: AtomicBool = AtomicBool::new(false);

/// A process that has given a call up keeps its diagnosis after its communicators have gone.
pub fn note_failure() {
    HAS_FAILED.store(true, Ordering::Relaxed);
}

/// The same for all processes that see each other's process ids.
pub fn pid_namespace() -> &'static str {
    static NAME: LazyLock<String> = LazyLock::new(|| {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let namespace = std::fs::read_link("/proc/self/ns/pid").unwrap_or_default();
        format!("{} {}", boot.trim(), namespace.display())
    });
    &NAME
}

/// What the names of this machine's files start with.
pub fn own_prefix() -> String {
    machine::host_name().replace('/', "_") + "-pid"
}

fn replace(path: &Path, snapshot: &Snapshot) -> io::Result<()> {
    let unfinished = path.with_extension("tmp");
    Writer::new(File::create(&unfinished)?)?.add(snapshot)?;
    std::fs::rename(unfinished, path)
}

impl Publisher {
    /// Returns the time until the next write.
    fn write(&mut self) -> io::Result<Duration> {
        let mut snapshot = (self.source)(matches!(self.end, Some((End::Exited, _))));
        if snapshot.ranks.is_empty() {
            snapshot = Snapshot { ledgers: Vec::new(), ..std::mem::take(&mut self.last) };
            // Any other calls have finished since.
            snapshot.diagnosis.take_if(|_| !HAS_FAILED.load(Ordering::Relaxed));
            let members = snapshot.groups.iter_mut().flat_map(|group| &mut group.members);
            for member in members.filter(|_| snapshot.diagnosis.is_none()) {
                member.channels.clear();
            }
        }
        self.detector.diagnose(&mut snapshot);
        for rank_state in &mut snapshot.ranks {
            rank_state.process = Some(self.process.clone());
        }
        let ranks = snapshot.groups.iter().map(|group| group.ranks).max().unwrap_or(0);
        let interval =
            SHORTEST_INTERVAL.max(Duration::from_secs(ranks.into()) / MOST_WRITES_A_SECOND);
        self.end = self.end.filter(|(end, at)| *end == End::Exited || at.elapsed() < TERMINATION);
        snapshot.heartbeat = Some(Heartbeat {
            interval_us: interval.as_secs_f64() * 1e6,
            pid_namespace: pid_namespace().into(),
            end: self.end.map(|(end, _)| end),
        });
        self.last = snapshot;
        if !self.last.ranks.is_empty() {
            replace(&self.path, &self.last)?;
        }
        Ok(interval)
    }
}

fn write_last(end: End) {
    let start = Instant::now();
    while start.elapsed() < MOST_WAIT {
        if let Ok(mut publisher) = PUBLISHER.try_lock() {
            if let Some(publisher) = &mut *publisher {
                publisher.end = Some((end, start));
                let _ =
                    std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| publisher.write()));
            }
            return;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// The process that writes. Its forked children inherit the handlers, but not the thread.
static OWNER: LazyLock<u32> = LazyLock::new(std::process::id);

extern "C" fn at_exit() {
    if *OWNER == std::process::id() {
        write_last(End::Exited);
    }
}

fn keep_writing() {
    let mut has_warned = false;
    loop {
        let written = match PUBLISHER.lock().as_deref_mut() {
            Ok(Some(publisher)) if !matches!(publisher.end, Some((End::Exited, _))) => {
                publisher.write()
            }
            _ => return,
        };
        if let Err(error) = &written
            && !std::mem::replace(&mut has_warned, true)
        {
            let _ =
                writeln!(io::stderr(), "ringwright: cannot write to {FOLDER_VARIABLE}: {error}");
        }
        std::thread::sleep(written.unwrap_or(SHORTEST_INTERVAL));
    }
}

/// Starts to write if the folder's variable is set. A second call does nothing.
pub fn start(source: Source) {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let Some(folder) = std::env::var_os(FOLDER_VARIABLE).filter(|folder| !folder.is_empty())
        else {
            return;
        };
        // Containers repeat process ids, so the name has a random part too.
        let name =
            format!("{}{}-{:x}.{EXTENSION}", own_prefix(), *OWNER, machine::unique_process_id());
        let folder = std::path::absolute(&folder).unwrap_or(folder.into());
        let _ = std::fs::create_dir_all(&folder);
        let Ok(mut publisher) = PUBLISHER.lock() else { return };
        *publisher = Some(Publisher {
            path: folder.join(name),
            process: Arc::new(Process { host: machine::host_name(), pid: *OWNER }),
            source,
            detector: StallDetector::default(),
            last: Snapshot::default(),
            end: None,
        });
        // A job goes on without any of these.
        let _ = process::spawn_without_signals("ringwright-dir", keep_writing);
        let _ = process::precede_with(|| write_last(End::Terminated));
        process::at_exit(at_exit);
    });
}
