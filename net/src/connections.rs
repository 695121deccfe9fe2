//! This process's connections to others, and what their ends say about those processes.
//!
//! Two processes that connect to each other at once get two connections. Each then sends on the
//! first that it has, and reads both.

use std::collections::HashMap;
use std::io;
use std::io::{ErrorKind, Write};
use std::net::Shutdown;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ringwright_engine::bootstrap::RoundId;

use crate::endpoint::{Endpoint, ProcessId};
use crate::frame::{Frame, FrameSink};
use crate::liveness::keep_alive;
use crate::rx::RxConnection;
use crate::tx::{Socket, TxConnection};
use crate::{handshake, process};

/// For a process that neither answers nor refuses.
const CONNECT_DEADLINE: Duration = Duration::from_secs(60);
const CONNECT_INTERVAL: Duration = Duration::from_millis(50);
/// After this many in a row, the port is taken to be another program's.
const MAX_HANG_UPS: u32 = 20;
/// How long a dead process's last frames may take, once another process has reported its death.
const LAST_FRAMES: Duration = Duration::from_secs(2);

/// What the owner of the connections is told. No lock of theirs is held.
pub trait ConnectionEvents: FrameSink {
    /// All that the process has sent has been delivered.
    fn on_death(&'static self, process: ProcessId, was_connected: bool);
    /// Frames for a process that may be alive have been lost.
    fn on_unreachable(&'static self, process: ProcessId, cause: &str);
    /// A caller that waits in these rounds has been turned away.
    fn on_rejected(&'static self, rounds: &[RoundId], cause: &str);
    /// The rounds in which this process waits for `root`.
    fn rounds_at(&self, root: ProcessId) -> Vec<RoundId>;
}

#[derive(Default)]
struct PeerProcess {
    endpoint: Option<Endpoint>,
    tx: Option<Arc<TxConnection>>,
    /// The open connections. A set-up looks at them often, so the list is never changed in place.
    rx: Arc<[Arc<RxConnection>]>,
    is_connecting: bool,
    /// Why it will be taken for dead, once nothing more can arrive from it.
    suspicion: Option<String>,
    is_dead: bool,
}

enum ConnectError {
    Dead(String),
    Unreachable(String),
}

pub struct ConnectionManager {
    pub endpoint: Endpoint,
    peers: Mutex<HashMap<ProcessId, PeerProcess>>,
    events: OnceLock<&'static dyn ConnectionEvents>,
}

impl ConnectionManager {
    pub fn new(endpoint: Endpoint) -> Self {
        Self { endpoint, peers: Mutex::default(), events: OnceLock::new() }
    }

    /// Nothing is received before this is called.
    pub fn report_to(&self, events: &'static dyn ConnectionEvents) {
        self.events.get_or_init(|| events);
    }

    pub fn events(&self) -> &'static dyn ConnectionEvents {
        *self.events.wait()
    }

    /// Makes the process one that can be sent to.
    pub fn introduce(&self, endpoint: Endpoint) -> ProcessId {
        let process = endpoint.process;
        self.peers.lock().entry(process).or_default().endpoint.get_or_insert(endpoint);
        process
    }

    /// Starts to connect if there is no connection. Returns `None` for a process that is dead.
    pub fn connect(&'static self, process: ProcessId) -> Option<Arc<TxConnection>> {
        let mut peers = self.peers.lock();
        let peer = peers.get_mut(&process).filter(|peer| !peer.is_dead)?;
        if let Some(tx) = &peer.tx {
            return Some(tx.clone());
        }
        let endpoint = peer.endpoint.clone()?;
        let tx = peer.tx.insert(Arc::default()).clone();
        let thread = std::thread::Builder::new().name("ringwright-receive".into());
        peer.is_connecting = thread.spawn(move || self.call(&endpoint)).is_ok();
        // The caller may hold the locks that an event needs, so `check_started` reports a failure.
        Some(tx)
    }

    /// Reports a connection for which no thread could be started. The caller holds no lock.
    pub fn check_started(&'static self, process: ProcessId) {
        let peers = self.peers.lock();
        let is_stalled = peers.get(&process).is_some_and(|peer| {
            peer.tx.is_some() && peer.rx.is_empty() && !peer.is_connecting && !peer.is_dead
        });
        drop(peers);
        if is_stalled {
            let cause = "this process cannot start another thread".into();
            self.end_call(process, ConnectError::Unreachable(cause));
        }
    }

    /// The connection to a process, if anything can have been sent to it.
    pub fn existing(&self, process: ProcessId) -> Option<Arc<TxConnection>> {
        self.peers.lock().get(&process)?.tx.clone()
    }

    pub fn all_existing(&self) -> Vec<Arc<TxConnection>> {
        self.peers.lock().values().filter_map(|peer| peer.tx.clone()).collect()
    }

    /// Delivers what has arrived from a process. It never waits.
    pub fn progress(&'static self, process: ProcessId) {
        let open = self.peers.lock().get(&process).map(|peer| peer.rx.clone()).unwrap_or_default();
        if open.is_empty() {
            self.check_started(process);
        }
        for rx in open.iter() {
            rx.progress();
        }
    }

    /// Why the process is taken for dead, if it is.
    pub fn cause_of_death(&self, process: ProcessId) -> Option<String> {
        self.peers.lock().get(&process).filter(|peer| peer.is_dead)?.suspicion.clone()
    }

    pub fn is_dead(&self, process: ProcessId) -> bool {
        self.peers.lock().get(&process).is_some_and(|peer| peer.is_dead)
    }

    /// Takes another process's word for a death. What the dead one has sent is read first.
    pub fn suspect(&'static self, process: ProcessId) {
        if process == self.endpoint.process {
            return;
        }
        let mut open = Arc::default();
        self.update(process, false, |peer| {
            if peer.suspicion.is_none() {
                peer.suspicion = Some("another process has lost its connection to it".into());
                open = peer.rx.clone();
            }
        });
        if !open.is_empty() {
            // If its machine is gone, these would otherwise last until TCP gives up.
            let _ = std::thread::Builder::new().spawn(move || {
                std::thread::sleep(LAST_FRAMES);
                for rx in open.iter() {
                    rx.shut_down(Shutdown::Both);
                }
            });
        }
    }

    /// Changes what is known of a process, and reports its death if that has become certain.
    fn update(
        &self,
        process: ProcessId,
        was_connected: bool,
        change: impl FnOnce(&mut PeerProcess),
    ) {
        let mut peers = self.peers.lock();
        let peer = peers.entry(process).or_default();
        change(peer);
        if peer.is_dead || peer.suspicion.is_none() || peer.is_connecting || !peer.rx.is_empty() {
            return;
        }
        peer.is_dead = true;
        let tx = peer.tx.take();
        drop(peers);
        if let Some(tx) = tx {
            tx.close();
        }
        self.events().on_death(process, was_connected);
    }

    /// Registers a connection, so that its process is not taken for dead before it has been read.
    fn add(
        &self,
        process: ProcessId,
        socket: &Socket,
    ) -> Option<(Arc<RxConnection>, Arc<TxConnection>)> {
        // Some sandboxes lack it, and a process's own death is seen without it.
        let _ = keep_alive(socket);
        let mut peers = self.peers.lock();
        let peer = peers.get_mut(&process).filter(|peer| !peer.is_dead)?;
        let rx = Arc::new(RxConnection::new(socket.clone(), process, self.events()));
        peer.rx = peer.rx.iter().cloned().chain([rx.clone()]).collect();
        Some((rx, peer.tx.get_or_insert_default().clone()))
    }

    fn receive_until_end(&self, process: ProcessId, rx: &Arc<RxConnection>) {
        rx.serve();
        self.update(process, true, |peer| {
            peer.rx = peer.rx.iter().filter(|other| !Arc::ptr_eq(other, rx)).cloned().collect();
            peer.suspicion.get_or_insert_with(|| "its connection has closed".into());
            // If the process is alive after all, it must not wait for frames that were lost.
            for other in peer.rx.iter() {
                other.shut_down(Shutdown::Write);
            }
        });
    }

    /// Serves a caller that has shown the secret, until its connection ends.
    pub fn serve(&self, socket: Socket, caller: Endpoint) {
        let process = self.introduce(caller);
        let added = self.add(process, &socket);
        let answer = match added {
            Some(_) => Ok(()),
            None => Err("has taken this one for dead".to_owned()),
        };
        // An error shows again when the connection is read.
        let _ = (&**socket).write_all(&Frame::Accept(answer).encode());
        if let Some((rx, tx)) = added {
            tx.attach(&socket);
            self.receive_until_end(process, &rx);
        }
    }

    /// Connects to a process and serves the connection until it ends.
    fn call(&self, to: &Endpoint) {
        let socket = match self.connect_with_retries(to) {
            Ok(socket) => socket,
            Err(error) => return self.end_call(to.process, error),
        };
        let added = self.add(to.process, &socket);
        self.update(to.process, false, |peer| peer.is_connecting = false);
        if let Some((rx, tx)) = added {
            tx.attach(&socket);
            self.receive_until_end(to.process, &rx);
        }
    }

    fn end_call(&self, process: ProcessId, error: ConnectError) {
        let mut lost = None;
        self.update(process, false, |peer| {
            peer.is_connecting = false;
            match error {
                // The process has connected meanwhile, and that connection carries the frames.
                _ if !peer.rx.is_empty() => {}
                ConnectError::Dead(cause) => _ = peer.suspicion.get_or_insert(cause),
                ConnectError::Unreachable(cause) => lost = peer.tx.take().zip(Some(cause)),
            }
        });
        if let Some((tx, cause)) = lost {
            tx.close();
            self.events().on_unreachable(process, &cause);
        }
    }

    fn connect_with_retries(&self, to: &Endpoint) -> Result<Socket, ConnectError> {
        let start = Instant::now();
        let mut hang_ups = 0;
        loop {
            let error = match self.connect_once(to) {
                Ok(Ok(socket)) => return Ok(socket),
                Ok(Err(cause)) => {
                    return Err(ConnectError::Unreachable(format!("that process {cause}")));
                }
                Err(error) => error,
            };
            if let Some(shortage) = process::shortage(&error) {
                return Err(ConnectError::Unreachable(format!("this process {shortage}")));
            }
            hang_ups = if handshake::is_hang_up(&error) { hang_ups + 1 } else { 0 };
            let is_suspected =
                self.peers.lock().get(&to.process).is_some_and(|peer| peer.suspicion.is_some());
            if error.kind() == ErrorKind::ConnectionRefused
                || hang_ups == MAX_HANG_UPS
                || is_suspected
                || start.elapsed() >= CONNECT_DEADLINE
            {
                let addresses = &to.addresses;
                return Err(ConnectError::Dead(format!(
                    "it cannot be reached at {addresses:?}: {error}"
                )));
            }
            std::thread::sleep(CONNECT_INTERVAL);
        }
    }

    /// The inner error is the listener's reason for refusing.
    fn connect_once(&self, to: &Endpoint) -> io::Result<Result<Socket, String>> {
        let socket = Arc::new(handshake::connect(&to.addresses, to.secret)?);
        let rounds = self.events().rounds_at(to.process);
        let hello = Frame::Hello { endpoint: self.endpoint.clone(), rounds };
        (&**socket).write_all(&hello.encode())?;
        // The listener would take a caller that gave up now for dead, so there is no deadline.
        let _ = keep_alive(&socket);
        match Frame::read(&**socket)? {
            Frame::Accept(answer) => Ok(answer.map(|()| socket)),
            _ => Err(ErrorKind::InvalidData.into()),
        }
    }
}
