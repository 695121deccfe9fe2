//! The socket on which a process serves its snapshots, in a folder that only its user can enter.
//!
//! With no viewer its thread sleeps. Each viewer has a thread of its own, which holds nothing of the
//! job's while it writes, so a viewer that stalls or dies stops only that thread.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, BufReader, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::StallDetector;
use crate::recording::{Reader, Writer};
use crate::snapshot::Snapshot;

const INTERVAL: Duration = Duration::from_millis(250);
/// A viewer's thread sleeps at least this many times as long as a snapshot has taken.
const SLEEP_FACTOR: u32 = 100;
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_VIEWERS: usize = 8;
const FOLDER_VARIABLE: &str = "RINGWRIGHT_SOCKET_DIR";

/// Takes a snapshot of this process.
pub type SnapshotSource = fn() -> Snapshot;

/// Serves for as long as it lives.
pub struct Server {
    path: PathBuf,
    process: u32,
}

/// This user's folder of sockets, which it makes.
pub fn folder() -> io::Result<PathBuf> {
    let parent = std::env::var_os(FOLDER_VARIABLE).filter(|value| !value.is_empty());
    let parent = parent.unwrap_or("/tmp".into());
    if parent == "none" {
        let cause = format!("{FOLDER_VARIABLE} is `none`");
        return Err(io::Error::new(ErrorKind::Unsupported, cause));
    }
    let user = rustix::process::geteuid().as_raw();
    let folder = PathBuf::from(parent).join(format!("ringwright-{user}"));
    DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
    let found = fs::symlink_metadata(&folder)?;
    if !found.is_dir() || found.uid() != user || found.mode() & 0o077 != 0 {
        return Err(io::Error::other(format!("{} is not this user's alone", folder.display())));
    }
    Ok(folder)
}

fn path_of(process: u32) -> io::Result<PathBuf> {
    Ok(folder()?.join(format!("{process}.sock")))
}

impl Server {
    /// The error is of kind `Unsupported` if the user has turned the socket off.
    pub fn start(source: SnapshotSource) -> io::Result<Arc<Self>> {
        let process = std::process::id();
        let path = path_of(process)?;
        // One that is there was left by a dead process of the same number.
        let _ = fs::remove_file(&path);
        let listener = UnixListener::bind(&path)?;
        let server = Arc::new(Self { path, process });
        fs::set_permissions(&server.path, Permissions::from_mode(0o600))?;
        let alive = Arc::downgrade(&server);
        std::thread::Builder::new()
            .name("ringwright-top".into())
            .spawn(move || accept(&listener, &alive, source))?;
        Ok(server)
    }

    /// A forked child has the value, but neither the thread nor the socket.
    pub fn is_own(&self) -> bool {
        self.process == std::process::id()
    }

    /// Takes the socket away, for a process that exits without dropping the server.
    pub fn unlink(&self) {
        if self.is_own() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if self.is_own() {
            let _wakes_the_thread = UnixStream::connect(&self.path);
            self.unlink();
        }
    }
}

fn accept(listener: &UnixListener, alive: &Weak<Server>, source: SnapshotSource) {
    // Each viewer's thread holds a count.
    let viewers = Arc::new(());
    for viewer in listener.incoming().map_while(Result::ok) {
        if alive.strong_count() == 0 {
            return;
        }
        if Arc::strong_count(&viewers) > MAX_VIEWERS {
            continue;
        }
        let alive = alive.clone();
        let count = viewers.clone();
        // Without a thread the viewer sees its connection close, and the job goes on.
        let _ = std::thread::Builder::new().spawn(move || {
            let _count = count;
            serve(viewer, &alive, source)
        });
    }
}

fn serve(viewer: UnixStream, alive: &Weak<Server>, source: SnapshotSource) -> io::Result<()> {
    viewer.set_write_timeout(Some(TIMEOUT))?;
    let mut writer = Writer::new(viewer)?;
    let mut detector = StallDetector::default();
    while alive.strong_count() > 0 {
        let start = Instant::now();
        let mut snapshot = source();
        detector.diagnose(&mut snapshot);
        let took = start.elapsed();
        writer.add(&snapshot)?;
        std::thread::sleep((SLEEP_FACTOR * took).clamp(INTERVAL, TIMEOUT / 4));
    }
    Ok(())
}

/// A process's snapshots, as they come.
pub fn connect(process: u32) -> io::Result<Reader<BufReader<UnixStream>>> {
    let stream = UnixStream::connect(path_of(process)?)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    Reader::new(BufReader::new(stream))
}

/// This user's processes that serve snapshots. Sockets of dead ones are removed.
pub fn processes() -> io::Result<Vec<u32>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder()?)?.flatten() {
        let name = entry.file_name();
        let process = name.to_str().and_then(|name| name.strip_suffix(".sock")?.parse().ok());
        let Some(process) = process else { continue };
        match UnixStream::connect(entry.path()) {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                let _ = fs::remove_file(entry.path());
            }
            _ => found.push(process),
        }
    }
    found.sort_unstable();
    Ok(found)
}
