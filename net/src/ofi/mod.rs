//! Frames between processes over libfabric, for InfiniBand, RoCE, EFA and Slingshot.
//!
//! A message is an envelope and one frame. Completions come in any order, so messages are numbered.

mod endpoint;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::path::Path;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use endpoint::{NicChoice, OfiEndpoint, SLOT_BYTES, SLOTS};
use parking_lot::Mutex;
use ringwright_engine::bootstrap::NET_PROBE_DEADLINE;
use ringwright_os::{Backoff, libraries};
use ringwright_types::{Error, Result};

use crate::endpoint::{Endpoint, ProcessId};
use crate::frame::{Frame, FrameSink};

/// The most that follows one frame.
pub const MAX_PAYLOAD: usize = SLOT_BYTES - 256;
/// The rest are for sending.
const RECEIVING_SLOTS: usize = 32;
/// So that a peer that has stopped does not take them all.
const SLOTS_FOR_A_PEER: usize = 8;
/// A peer's death causes errors too. An error is reported only if no death explains it by then.
const ERROR_DELAY: Duration = Duration::from_secs(1);

/// A provider that cannot connect may never say so, and only keep asking for another try.
const STALL_DEADLINE: Duration = Duration::from_secs(60);

/// What the transport's owner is told, from the transport's thread and without its lock.
pub trait OfiEvents: FrameSink {
    /// Asks that the process's death, if it has died, be noticed soon.
    fn check_alive(&'static self, process: ProcessId);
    /// Frames for a process have been lost; or, without a process, frames from an unknown one.
    fn on_error(&'static self, process: Option<ProcessId>, cause: &str);
}

/// An error that has yet to be reported.
struct PendingError {
    error: Error,
    since: Instant,
    is_checked: bool,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Envelope {
    /// The receiver's, as on a connection.
    secret: [u8; 16],
    sender: u64,
    number: u64,
}

struct Outgoing {
    address: u64,
    next: Envelope,
    queue: VecDeque<Vec<u8>>,
    in_flight: usize,
    first_sent: Instant,
    has_been_reached: bool,
    /// Since when nothing has been in flight to it, and nothing could be sent.
    stalled_since: Option<Instant>,
    failure: Option<Error>,
}

#[derive(Default)]
struct Incoming {
    next: u64,
    early: BTreeMap<u64, Vec<u8>>,
}

struct State {
    port: OfiEndpoint,
    own: Endpoint,
    events: &'static dyn OfiEvents,
    /// By the process that could not be sent to; `None` for receiving.
    errors: HashMap<Option<ProcessId>, PendingError>,
    last_death: Option<Instant>,
    outgoing: HashMap<u64, Outgoing>,
    incoming: HashMap<u64, Incoming>,
    vacant: Vec<usize>,
    unposted: Vec<usize>,
    /// For each sending slot, the process that it is on its way to.
    bound_for: [u64; SLOTS],
}

/// Empty until it is first needed, and again from when the process exits.
#[derive(Default)]
pub struct Ofi(Mutex<Option<State>>);

/// Whether the machine has a NIC for it, or the user has named a provider.
pub fn is_likely() -> bool {
    let has_devices = |class: &str| {
        Path::new("/sys/class").join(class).read_dir().is_ok_and(|mut all| all.next().is_some())
    };
    (names_provider() || ["infiniband", "cxi"].into_iter().any(has_devices))
        && libraries::find(&[endpoint::LIBRARY]).is_some()
}

fn names_provider() -> bool {
    std::env::var_os("FI_PROVIDER").is_some_and(|name| !name.is_empty())
}

impl Ofi {
    /// Returns the name at which this process is reached.
    pub fn open(
        &'static self,
        own: &Endpoint,
        events: &'static dyn OfiEvents,
        position: usize,
        is_asked_for: bool,
    ) -> Result<Vec<u8>> {
        let mut state = self.0.lock();
        if let Some(state) = &*state {
            return Ok(state.port.name.clone());
        }
        let interface = if is_asked_for || names_provider() { own.interface() } else { None };
        let port = OfiEndpoint::open(&NicChoice { position, interface: interface.as_deref() })?;
        let progress = move || {
            let mut backoff = Backoff::default();
            while let Some(has_moved) = self.advance() {
                self.report_errors(events);
                if has_moved { backoff = Backoff::default() } else { backoff.pause() }
            }
        };
        let thread = std::thread::Builder::new().name("ringwright-ofi".into()).spawn(progress);
        thread.map_err(|error| Error::Unavailable(format!("cannot start a thread: {error}")))?;
        let name = port.name.clone();
        *state = Some(State {
            port,
            own: own.clone(),
            events,
            errors: HashMap::new(),
            last_death: None,
            outgoing: HashMap::new(),
            incoming: HashMap::new(),
            vacant: (RECEIVING_SLOTS..SLOTS).collect(),
            unposted: (0..RECEIVING_SLOTS).collect(),
            bound_for: [0; _],
        });
        Ok(name)
    }

    /// Makes `to`, whose port has this name, one that can be sent to.
    pub fn introduce(&self, to: &Endpoint, name: &[u8]) -> Result<()> {
        let mut state = self.0.lock();
        let Some(state) = state.as_mut().filter(|state| !state.outgoing.contains_key(&to.process))
        else {
            return Ok(());
        };
        let next = Envelope {
            secret: std::array::from_fn(|at| to.secret[at]),
            sender: state.own.process,
            number: 0,
        };
        let address = state.port.resolve(name)?;
        state.outgoing.insert(
            to.process,
            Outgoing {
                address,
                next,
                queue: VecDeque::new(),
                in_flight: 0,
                first_sent: Instant::now(),
                has_been_reached: false,
                stalled_since: None,
                failure: None,
            },
        );
        Ok(())
    }

    pub fn send(&self, process: ProcessId, frame: &Frame, payload: &[u8]) {
        let head = frame.head(payload.len());
        let mut state = self.0.lock();
        let Some(state) = &mut *state else { return };
        let Some(peer) = state.outgoing.get_mut(&process) else { return };
        if let Some(error) = peer.failure.clone() {
            // A later communicator must hear of it too.
            return state.note_error(Some(process), error);
        }
        let envelope = peer.next;
        let is_first = peer.queue.is_empty();
        peer.next.number += 1;
        let parts = [bytemuck::bytes_of(&envelope), &head, payload];
        if !(is_first && state.try_to_send(process, &parts)) {
            state.outgoing.entry(process).and_modify(|peer| peer.queue.push_back(parts.concat()));
        }
    }

    /// Sends a message of the largest size, since some providers take only small ones. A process
    /// whose test message is still on its way at the next test fails that one at once.
    pub fn test(&self, process: u64) {
        let mut state = self.0.lock();
        let peer = state.as_mut().and_then(|state| state.outgoing.get_mut(&process));
        if let Some(peer) = peer.filter(|peer| {
            !peer.has_been_reached && peer.first_sent.elapsed() >= NET_PROBE_DEADLINE
        }) {
            peer.failure
                .get_or_insert(Error::Unavailable("libfabric has never reached a peer".into()));
        }
        drop(state);
        self.send(process, &Frame::Ping, &vec![0; MAX_PAYLOAD]);
    }

    /// Whether all that was sent to the process has arrived.
    pub fn has_delivered(&self, process: u64) -> Result<bool> {
        let state = self.0.lock();
        state
            .as_ref()
            .and_then(|state| state.outgoing.get(&process))
            .map_or(Ok(true), Outgoing::has_delivered)
    }

    /// Takes in what the process sent before its death, and sends it no more.
    pub fn remove_peer(&self, process: ProcessId) {
        if let Some(state) = &mut *self.0.lock() {
            state.advance();
            state.incoming.remove(&process);
            state.outgoing.remove(&process);
            state.errors.remove(&Some(process));
            state.errors.remove(&None);
            state.last_death = Some(Instant::now());
        }
    }

    /// Delivers what it can, and then keeps out of a library that is about to be torn down.
    pub fn stop(&self, deadline: Instant) {
        let is_busy = |state: &State| {
            state
                .outgoing
                .values()
                .any(|peer| peer.has_been_reached && peer.has_delivered() == Ok(false))
        };
        while self.0.lock().as_ref().is_some_and(is_busy) && Instant::now() < deadline {
            self.advance();
        }
        std::mem::forget(self.0.lock().take());
    }

    /// Returns whether anything has happened, or `None` if libfabric is not open.
    fn advance(&self) -> Option<bool> {
        self.0.lock().as_mut().map(State::advance)
    }

    fn report_errors(&self, events: &'static dyn OfiEvents) {
        let mut guard = self.0.lock();
        let Some(state) = guard.as_mut().filter(|state| !state.errors.is_empty()) else { return };
        let mut unchecked = Vec::new();
        for (&process, pending) in &mut state.errors {
            if !std::mem::replace(&mut pending.is_checked, true) {
                unchecked.extend(process);
            }
        }
        let due = state.errors.extract_if(|_, pending| pending.since.elapsed() >= ERROR_DELAY);
        let due: Vec<_> = due.collect();
        drop(guard);
        for process in unchecked {
            events.check_alive(process);
        }
        for (process, pending) in due {
            events.on_error(process, &pending.error.to_string());
        }
    }
}

impl Outgoing {
    fn has_delivered(&self) -> Result<bool> {
        self.failure.clone().map_or(Ok(self.in_flight == 0 && self.queue.is_empty()), Err)
    }
}

impl State {
    fn note_error(&mut self, process: Option<ProcessId>, error: Error) {
        let follows_death = self.last_death.is_some_and(|death| death.elapsed() < ERROR_DELAY);
        match process.map(|process| self.outgoing.get_mut(&process)) {
            Some(Some(peer)) => {
                peer.failure.get_or_insert(error.clone());
                peer.queue.clear();
            }
            // The process has died, or a dead one has left a message half sent.
            Some(None) => return,
            None if follows_death => return,
            None => {}
        }
        let pending = PendingError { error, since: Instant::now(), is_checked: false };
        self.errors.entry(process).or_insert(pending);
    }

    /// Dead peers may keep sending slots for ever, since their sends need never complete.
    fn note_stall(&mut self, process: ProcessId) {
        let awaits_slot =
            self.vacant.is_empty() && self.outgoing.values().any(|peer| peer.in_flight > 0);
        let Some(peer) = self.outgoing.get_mut(&process) else { return };
        if awaits_slot || peer.in_flight > 0 {
            peer.stalled_since = None;
        } else if peer.stalled_since.get_or_insert_with(Instant::now).elapsed() >= STALL_DEADLINE {
            let cause =
                format!("libfabric has taken no message for {} s", STALL_DEADLINE.as_secs());
            self.note_error(Some(process), Error::Unavailable(cause));
        }
    }

    /// Returns whether the message needs no further try.
    fn try_to_send(&mut self, process: ProcessId, parts: &[&[u8]]) -> bool {
        let peer = self.outgoing.get_mut(&process).filter(|peer| peer.in_flight < SLOTS_FOR_A_PEER);
        let Some((peer, &slot)) = peer.zip(self.vacant.last()) else { return false };
        let bytes = self.port.bytes(slot);
        let mut length = 0;
        for part in parts {
            bytes[length..][..part.len()].copy_from_slice(part);
            length += part.len();
        }
        match self.port.send(slot, length, peer.address) {
            Ok(false) => return false,
            Ok(true) => {
                self.bound_for[slot] = process;
                peer.in_flight += 1;
                peer.stalled_since = None;
                self.vacant.pop();
            }
            Err(error) => self.note_error(Some(process), error),
        }
        true
    }

    fn complete(&mut self, slot: usize, result: Result<usize>) {
        if slot < RECEIVING_SLOTS {
            match result {
                Ok(length) => self.take_in(slot, length),
                Err(error) => self.note_error(None, error),
            }
            return self.unposted.push(slot);
        }
        self.vacant.push(slot);
        let process = self.bound_for[slot];
        if let Some(peer) = self.outgoing.get_mut(&process) {
            peer.has_been_reached |= result.is_ok();
            peer.in_flight -= 1;
        }
        if let Err(error) = result {
            self.note_error(Some(process), error);
        }
    }

    fn advance(&mut self) -> bool {
        let mut has_moved = false;
        loop {
            match self.port.completion() {
                Ok(Some((slot, result))) => self.complete(slot, result),
                Ok(None) => break,
                Err(error) => {
                    self.note_error(None, error);
                    break;
                }
            }
            has_moved = true;
        }
        while let Some(&slot) = self.unposted.last() {
            match self.port.receive(slot) {
                Ok(true) => _ = self.unposted.pop(),
                Ok(false) => break,
                Err(error) => {
                    self.note_error(None, error);
                    break;
                }
            }
        }
        let waiting = self.outgoing.iter().filter(|(_, peer)| !peer.queue.is_empty());
        for process in waiting.map(|(&process, _)| process).collect::<Vec<_>>() {
            while let Some(message) =
                self.outgoing.get_mut(&process).and_then(|peer| peer.queue.pop_front())
            {
                if !self.try_to_send(process, &[&message]) {
                    self.outgoing.entry(process).and_modify(|peer| peer.queue.push_front(message));
                    self.note_stall(process);
                    break;
                }
            }
        }
        has_moved
    }

    fn take_in(&mut self, slot: usize, length: usize) {
        let bytes = &self.port.bytes(slot)[..length.min(SLOT_BYTES)];
        let Some((envelope, frame)) = bytes.split_at_checked(size_of::<Envelope>()) else { return };
        let Envelope { secret, sender, number } = bytemuck::pod_read_unaligned(envelope);
        if !super::handshake::is_same(&secret, &self.own.secret[..16]) {
            return;
        }
        let peer = self.incoming.entry(sender).or_default();
        if number != peer.next {
            peer.early.insert(number, frame.into());
            return;
        }
        let events = self.events;
        let deliver = |bytes: &[u8]| {
            // Other frames could need this transport's lock, and never travel this way.
            if let Some((frame @ (Frame::Put { .. } | Frame::Status { .. }), payload)) =
                Frame::parse(bytes)
            {
                events.deliver(sender, frame, payload);
            }
        };
        deliver(frame);
        peer.next += 1;
        while let Some(frame) = peer.early.remove(&peer.next) {
            deliver(&frame);
            peer.next += 1;
        }
    }
}
