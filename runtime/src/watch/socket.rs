//! The socket on which a process serves its snapshots, in a folder that only its user can enter.
//!
//! With no viewer its thread sleeps. Each viewer has a thread of its own, which holds nothing of the
//! job's while it writes, so a viewer that stalls or dies stops only that thread.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, BufReader, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::{Arc, Once, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ringwright_backends::termination;

use super::Sampler;
use super::recording::{Reader, Writer};

const INTERVAL: Duration = Duration::from_millis(250);
/// A viewer's thread rests at least this many times as long as it has looked.
const REST_FACTOR: u32 = 100;
const PATIENCE: Duration = Duration::from_secs(10);
const MAX_VIEWERS: usize = 8;
const FOLDER_VARIABLE: &str = "RINGWRIGHT_SOCKET_DIR";

/// Serves for as long as it lives.
pub(crate) struct Server {
    path: PathBuf,
    process: u32,
}

static RUNNING: Mutex<Weak<Server>> = Mutex::new(Weak::new());

/// The C library's devices are never dropped, nor are those of a program that calls `exit`.
extern "C" fn remove_at_exit() {
    let server = RUNNING.try_lock().and_then(|running| running.upgrade());
    if let Some(server) = server.filter(|server| server.is_own()) {
        let _ = fs::remove_file(&server.path);
    }
}

fn folder() -> io::Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let parent = match std::env::var_os(FOLDER_VARIABLE).filter(|value| !value.is_empty()) {
        Some(value) if value == "none" => {
            return Err(io::Error::new(
                ErrorKind::Unsupported,
                format!("{FOLDER_VARIABLE} is `none`"),
            ));
        }
        value => PathBuf::from(value.unwrap_or("/tmp".into())),
    };
    let folder = parent.join(format!("ringwright-{user}"));
    DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
    match fs::symlink_metadata(&folder)? {
        found if found.is_dir() && found.uid() == user && found.mode() & 0o077 == 0 => Ok(folder),
        _ => Err(io::Error::other(format!("{} is not this user's alone", folder.display()))),
    }
}

fn path_of(process: u32) -> io::Result<PathBuf> {
    Ok(folder()?.join(format!("{process}.sock")))
}

impl Server {
    /// The process's one server. A job goes on without it.
    pub fn shared() -> Option<Arc<Self>> {
        static AT_EXIT: Once = Once::new();
        let mut running = RUNNING.lock();
        if let Some(server) = running.upgrade().filter(|server| server.is_own()) {
            return Some(server);
        }
        match Self::start() {
            Ok(server) => {
                AT_EXIT.call_once(|| termination::at_exit(remove_at_exit));
                *running = Arc::downgrade(&server);
                Some(server)
            }
            Err(error) if error.kind() == ErrorKind::Unsupported => None,
            Err(error) => {
                tracing::warn!("`ringwright top` will not see this process: {error}");
                None
            }
        }
    }

    /// A forked child has the value, but neither the thread nor the socket.
    fn is_own(&self) -> bool {
        self.process == std::process::id()
    }

    fn start() -> io::Result<Arc<Self>> {
        let (process, path) = (std::process::id(), path_of(std::process::id())?);
        // One that is there was left by a dead process of the same number.
        let _ = fs::remove_file(&path);
        let (listener, server) = (UnixListener::bind(&path)?, Arc::new(Self { path, process }));
        fs::set_permissions(&server.path, Permissions::from_mode(0o600))?;
        let (alive, viewers) = (Arc::downgrade(&server), Arc::new(()));
        let accept = move || {
            for viewer in
                listener.incoming().map_while(Result::ok).take_while(|_| alive.strong_count() > 0)
            {
                let (alive, seat) = (alive.clone(), viewers.clone());
                if Arc::strong_count(&seat) <= MAX_VIEWERS + 1 {
                    let _ = std::thread::Builder::new()
                        .spawn(move || (serve(viewer, &alive), drop(seat)));
                }
            }
        };
        std::thread::Builder::new().name("ringwright-top".into()).spawn(accept).map(|_| server)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if self.is_own() {
            let _wakes_the_thread = UnixStream::connect(&self.path);
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn serve(viewer: UnixStream, alive: &Weak<Server>) -> io::Result<()> {
    viewer.set_write_timeout(Some(PATIENCE))?;
    let (mut writer, mut sampler) = (Writer::new(viewer)?, Sampler::default());
    while alive.strong_count() > 0 {
        let start = Instant::now();
        let (snapshot, took) = (sampler.sample(), start.elapsed());
        writer.add(&snapshot)?;
        std::thread::sleep((REST_FACTOR * took).clamp(INTERVAL, PATIENCE / 4));
    }
    Ok(())
}

/// A process's snapshots, as they come.
pub fn connect(process: u32) -> io::Result<Reader<BufReader<UnixStream>>> {
    let stream = UnixStream::connect(path_of(process)?)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    Reader::new(BufReader::new(stream))
}

/// This user's processes that serve snapshots. Sockets of dead ones are removed.
pub fn processes() -> io::Result<Vec<u32>> {
    let process = |entry: fs::DirEntry| {
        let number = entry.file_name().to_str()?.strip_suffix(".sock")?.parse().ok()?;
        let is_dead = UnixStream::connect(entry.path())
            .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused);
        if is_dead { fs::remove_file(entry.path()).ok().and(None) } else { Some(number) }
    };
    let mut found: Vec<_> = fs::read_dir(folder()?)?.flatten().filter_map(process).collect();
    found.sort_unstable();
    Ok(found)
}
