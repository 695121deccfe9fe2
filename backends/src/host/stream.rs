//! A host stream: a queue of commands that whichever thread polls it carries out.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use parking_lot::Mutex;
use ringwright_engine::desk::{self, Desk};
use ringwright_engine::device::Instrument;
use ringwright_engine::lane::{Lane, Turn};
use ringwright_engine::launch::{HeldLaunch, Seat};

use super::Watched;
use super::memory::{self, Addresses, Vectors};
use crate::backoff::note_work;
use crate::stepped::{Booking, order};

#[derive(Clone)]
pub enum Command {
    Launch(HeldLaunch),
    Steps(Arc<Seat>, Booking),
    Instrument(Instrument),
    /// Waits until another stream has finished this many commands.
    After(Arc<Stream>, u64),
}

enum Current {
    Lanes(Vec<Watched>),
    Steps(Arc<Seat>, Range<u32>),
    Until(Instant),
    After(Arc<Stream>, u64),
}

#[derive(Default)]
struct Executor {
    current: Option<Current>,
    operands: Scratch,
}

#[derive(Default)]
struct Scratch {
    operands: Addresses,
    /// Holds a reduction that goes over the network.
    result: Vec<u8>,
}

/// What all streams of a host share.
#[derive(Clone, Copy)]
pub struct Core {
    pub vectors: Vectors,
    pub epoch: Instant,
}

#[derive(Default)]
pub struct Stream {
    queue: Mutex<VecDeque<Command>>,
    executor: Mutex<Executor>,
    submitted: AtomicU64,
    finished: AtomicU64,
    pub capture: Mutex<Option<Vec<Command>>>,
}

impl Stream {
    pub fn submit(&self, command: Command) {
        if let Some(graph) = self.capture.lock().as_mut() {
            return graph.push(command);
        }
        let mut queue = self.queue.lock();
        queue.push_back(command);
        self.submitted.fetch_add(1, Ordering::Release);
    }

    pub fn submitted(&self) -> u64 {
        self.submitted.load(Ordering::Acquire)
    }

    pub fn backlog(&self) -> u64 {
        self.submitted().saturating_sub(self.finished.load(Ordering::Acquire))
    }

    /// Runs commands until one has to wait. Does nothing if another thread is running them.
    pub fn advance(&self, core: Core) {
        let Some(mut executor) = self.executor.try_lock() else { return };
        loop {
            if executor.current.is_none() {
                let Some(command) = self.queue.lock().pop_front() else { return };
                executor.current = start(command, core);
            }
            if !executor.continue_current(core) {
                return;
            }
            executor.current = None;
            note_work();
            self.finished.fetch_add(1, Ordering::Release);
        }
    }
}

/// Returns what is left to do of the command.
fn start(command: Command, core: Core) -> Option<Current> {
    let now = || core.epoch.elapsed().as_nanos() as u64;
    let (total, amount) = match command {
        Command::Launch(launch) => {
            return Some(Current::Lanes(Watched::all(&launch.borrow(), 1).collect()));
        }
        Command::Steps(seat, Booking { ticket, steps }) => {
            memory::write_words(seat.desk + desk::TICKET, &[ticket, 0]);
            return Some(Current::Steps(seat, 0..steps));
        }
        Command::After(stream, count) => return Some(Current::After(stream, count)),
        Command::Instrument(Instrument::Delay(time)) => {
            return Some(Current::Until(Instant::now() + time));
        }
        Command::Instrument(Instrument::Copy { from, to, bytes }) => {
            memory::copy(from, to, bytes);
            return None;
        }
        Command::Instrument(Instrument::StartClock(total)) => (total, now().wrapping_neg()),
        Command::Instrument(Instrument::StopClock(total)) => (total, now()),
        Command::Instrument(Instrument::Verify {
            actual,
            expected,
            elements,
            element_bytes,
            wrong,
        }) => (wrong, memory::verify(actual, expected, elements, element_bytes)),
    };
    memory::word(total).fetch_add(amount, Ordering::Relaxed);
    None
}

impl Executor {
    /// Returns whether the current command is over.
    fn continue_current(&mut self, core: Core) -> bool {
        match &mut self.current {
            None => true,
            Some(Current::Until(end)) => Instant::now() >= *end,
            Some(Current::After(stream, count)) => {
                stream.finished.load(Ordering::Acquire) >= *count
            }
            Some(Current::Lanes(lanes)) => {
                lanes.retain_mut(|lane| !self.operands.run(lane, core.vectors));
                lanes.is_empty()
            }
            Some(Current::Steps(seat, Range { start, end })) => {
                while start < end && self.operands.work(seat, *start, core.vectors) {
                    *start += 1;
                }
                start == end
            }
        }
    }
}

impl Scratch {
    /// Returns whether the lane has finished.
    fn run(&mut self, lane: &mut Watched, vectors: Vectors) -> bool {
        let seat = lane.seat().clone();
        loop {
            match lane.advance(&seat) {
                Turn::Move => self.move_bytes(lane, vectors),
                turn => return turn == Turn::Finished,
            }
        }
    }

    fn move_bytes(&mut self, lane: &Lane, vectors: Vectors) {
        let (Self { operands, result }, seat) = (self, lane.seat());
        note_work();
        for (recipe, sources, destinations) in lane.moves() {
            let local = destinations.iter().filter(|place| seat.network_to(place.rank).is_none());
            operands.sources.clear();
            operands.sources.extend(sources.iter().map(|place| lane.address(place)));
            operands.destinations.clear();
            operands.destinations.extend(local.map(|place| lane.address(place)));
            let is_sent = operands.destinations.len() < destinations.len();
            let mut sent = operands.sources[0];
            if is_sent && !recipe.is_copy() {
                result.resize(result.len().max(recipe.bytes as usize), 0);
                sent = result.as_mut_ptr().expose_provenance() as u64;
                operands.destinations.push(sent);
            }
            vectors.perform(&recipe, operands);
            for place in destinations.iter().filter(|_| is_sent) {
                let Some(network) = seat.network_to(place.rank) else { continue };
                memory::with_bytes(sent, recipe.bytes, |bytes| {
                    network.put(place.rank, lane.address(place), bytes)
                });
            }
        }
    }

    /// Does what a GPU's workers do. Returns whether the step is over.
    fn work(&mut self, seat: &Seat, step: u32, vectors: Vectors) -> bool {
        let (phase, own) =
            (memory::word(seat.desk + desk::PHASE).load(Ordering::Acquire), 2 * u64::from(step));
        let workers = seat.layout.desk.filter(|_| phase >= own).map_or(0, |desk| desk.workers);
        for at in (0..workers).map(|worker| seat.desk + Desk::order(worker)) {
            if let Some(recipe) = order::read(at, &mut self.operands) {
                vectors.perform(&recipe, &mut self.operands);
                note_work();
                memory::word(at).store(0, Ordering::Release);
            }
        }
        phase > own
    }
}
