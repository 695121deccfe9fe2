//! The process's listeners and links, and where each frame that arrives goes.

use std::collections::HashMap;
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ringwright_engine::{Error, Result};

use super::courier::Desk;
use super::endpoint::Endpoint;
use super::fabric::Fabric;
use super::frame::Frame;
use super::handshake;
use super::hub::{Hub, Mail};
use super::inlet::Inlet;
use super::link::Link;
use super::network::Terminals;
use super::process::{self, Unforked};

/// How long an exit waits for what is still queued.
const EXIT_DEADLINE: Duration = Duration::from_secs(5);

static SWITCHBOARD: OnceLock<Switchboard> = OnceLock::new();

/// What is known of another process.
#[derive(Default)]
struct Party {
    endpoint: Option<Endpoint>,
    link: Option<Arc<Link>>,
    /// Its connection to this one, whose end will come after all that it has sent.
    inlet: Option<Arc<Inlet>>,
    /// Why it is taken for dead.
    end: Option<String>,
}

pub struct Switchboard {
    pub endpoint: Endpoint,
    owner: u32,
    parties: Mutex<HashMap<u64, Party>>,
    pub hub: Mutex<Hub>,
    pub desk: Desk,
    pub terminals: Terminals,
    pub fabric: Fabric,
}

extern "C" fn flush_at_exit() {
    let Some(board) = SWITCHBOARD.get().filter(|board| board.owner == std::process::id()) else {
        return;
    };
    let links: Vec<_> =
        board.parties.lock().values().filter_map(|party| party.link.clone()).collect();
    let deadline = Instant::now() + EXIT_DEADLINE;
    board.fabric.stop(board, deadline);
    links.iter().for_each(|link| link.flush(deadline));
}

/// Frees the memory of communicators that all ranks have left. Only a program's own thread calls
/// this, since freeing on any other could break a graph capture.
pub fn collect() {
    SWITCHBOARD.get().into_iter().for_each(|board| board.terminals.collect());
}

/// Like [`collect`], but waits a little for the other ranks to leave.
pub fn drain() {
    let mut backoff = crate::Backoff::default();
    while SWITCHBOARD.get().is_some_and(|board| board.terminals.has_retired())
        && backoff.waited().as_secs() < 1
    {
        collect();
        backoff.pause();
    }
}

impl Switchboard {
    pub fn get() -> Result<&'static Self> {
        static STARTING: Mutex<()> = Mutex::new(());
        if let Some(board) = SWITCHBOARD.get() {
            let forked = || {
                Error::Unavailable(
                    "a forked child cannot use its parent's connections; start a new process"
                        .into(),
                )
            };
            return Some(board)
                .filter(|board| board.owner == std::process::id())
                .ok_or_else(forked);
        }
        let _alone = STARTING.lock();
        if let Some(board) = SWITCHBOARD.get() {
            return Ok(board);
        }
        let ((endpoint, listeners), (parties, hub, desk, terminals, fabric)) =
            (Endpoint::listen()?, Default::default());
        let board = SWITCHBOARD.get_or_init(|| Self {
            endpoint,
            owner: std::process::id(),
            parties,
            hub,
            desk,
            terminals,
            fabric,
        });
        process::install_handlers(flush_at_exit);
        for listener in listeners.into_iter().map(Unforked::new) {
            let thread = std::thread::Builder::new()
                .name("ringwright-listen".into())
                .spawn(move || board.accept(&listener));
            thread
                .map_err(|error| Error::Unavailable(format!("cannot start a thread: {error}")))?;
        }
        Ok(board)
    }

    fn accept(&'static self, listener: &TcpListener) {
        for caller in listener.incoming() {
            let receive = |caller| {
                std::thread::Builder::new()
                    .name("ringwright-receive".into())
                    .spawn(move || self.receive(caller))
            };
            // Out of descriptors or threads, which may pass.
            if caller.and_then(receive).is_err() {
                std::thread::sleep(Duration::from_millis(50));
            }
        }
    }

    fn receive(&'static self, caller: TcpStream) {
        let greeting =
            handshake::admit(&caller, &self.endpoint.secret).and_then(|()| Frame::read(&caller));
        let Ok(Frame::Hello(endpoint)) = greeting else { return };
        let from = self.introduce(endpoint);
        let inlet = Arc::new(Inlet::new(caller, from));
        self.parties.lock().entry(from).or_default().inlet = Some(inlet.clone());
        inlet.serve(self);
        self.bury(from, "its connection has closed".into());
    }

    pub fn deliver(&'static self, from: u64, frame: Frame, payload: &[u8]) {
        match self.terminals.take(frame, payload) {
            None => {}
            Some(Frame::Released { key }) => self.terminals.release(key),
            Some(Frame::Dead { process }) => self.suspect(process, "its hub has lost it".into()),
            Some(Frame::Answer { meeting, rank, messages }) => {
                self.desk.answer(meeting, rank, messages)
            }
            Some(Frame::Absent { meeting, rank }) => self.desk.note_absent(meeting, rank),
            Some(for_hub) => self.with_hub(|hub| hub.handle(from, for_hub)),
        }
    }

    /// The lock is held while the mail is sent, so that it leaves in order and before an exit.
    pub fn with_hub(&'static self, act: impl FnOnce(&mut Hub) -> Mail) {
        let mut hub = self.hub.lock();
        let mut mail = act(&mut hub);
        mail.sort_by_key(|(process, _)| *process == self.endpoint.process);
        mail.iter().for_each(|(process, frame)| self.send(*process, frame));
    }

    /// Returns the number by which the process is known from now on.
    pub fn introduce(&self, endpoint: Endpoint) -> u64 {
        let process = endpoint.process;
        self.parties.lock().entry(process).or_default().endpoint.get_or_insert(endpoint);
        process
    }

    /// `None` for a process that is dead.
    pub fn link(&'static self, process: u64) -> Option<Arc<Link>> {
        let mut parties = self.parties.lock();
        let party = parties.get_mut(&process).filter(|party| party.end.is_none())?;
        if party.link.is_none() {
            let endpoint = party.endpoint.clone()?;
            let addresses = format!("{:?}", endpoint.addresses);
            let on_failure = move |error| {
                self.suspect(process, format!("it cannot be reached at {addresses}: {error}"))
            };
            party.link = Link::open(&self.endpoint, endpoint, on_failure).ok();
        }
        party.link.clone()
    }

    pub fn send(&'static self, process: u64, frame: &Frame) {
        // Waking a thread for each would be most of the time of a set-up within one process.
        if process == self.endpoint.process && frame.is_of_meeting() {
            return self.deliver(process, frame.clone(), &[]);
        }
        self.link(process).into_iter().for_each(|link| link.send(frame, &[]));
    }

    pub fn inlet(&self, process: u64) -> Option<Arc<Inlet>> {
        self.parties.lock().get(&process)?.inlet.clone()
    }

    pub fn has_link(&self, process: u64) -> bool {
        self.parties.lock().get(&process).is_some_and(|party| party.link.is_some())
    }

    /// Why the process is taken for dead, if it is.
    pub fn end_of(&self, process: u64) -> Option<String> {
        self.parties.lock().get(&process)?.end.clone()
    }

    /// What a process has sent before it died must be read first.
    fn suspect(&'static self, process: u64, reason: String) {
        if self.inlet(process).is_none() {
            self.bury(process, reason);
        }
    }

    fn bury(&'static self, process: u64, reason: String) {
        let earlier =
            self.parties.lock().insert(process, Party { end: Some(reason), ..Party::default() });
        earlier.and_then(|party| party.link).into_iter().for_each(|link| link.close());
        self.fabric.bury(self, process);
        self.terminals.mourn(process);
        self.with_hub(|hub| hub.note_death(process));
    }
}
