//! A host stream: a queue of commands that whichever thread polls it carries out.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ringwright_engine::device::Instrument;
use ringwright_engine::lane::{Lane, Turn, Wait};
use ringwright_engine::launch::{HeldLaunch, Seat};

use super::memory::{self, Addresses, Vectors, Words};

/// Polls of one wait after which the lane looks for failures and the deadline.
const POLLS_PER_WATCH: u32 = 16;

#[derive(Clone)]
pub enum Command {
    Launch(HeldLaunch),
    Instrument(Instrument),
    /// Waits until another stream has finished this many commands.
    After(Arc<Stream>, u64),
}

struct Running {
    lane: Lane,
    /// The current wait, how often it was polled, and since when it has been watched.
    blocked: Option<(Wait, u32, Option<Instant>)>,
}

enum Current {
    Lanes(Vec<Running>),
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
            self.finished.fetch_add(1, Ordering::Release);
        }
    }
}

/// Returns what is left to do of the command.
fn start(command: Command, core: Core) -> Option<Current> {
    let now = || core.epoch.elapsed().as_nanos() as u64;
    let (total, amount) = match command {
        Command::Launch(launch) => {
            let lanes = Lane::all(&launch.borrow(), 1).into_iter();
            return Some(Current::Lanes(
                lanes.map(|lane| Running { lane, blocked: None }).collect(),
            ));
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
                lanes.retain_mut(|running| !running.advance(core.vectors, &mut self.operands));
                lanes.is_empty()
            }
        }
    }
}

impl Running {
    /// Returns whether the lane has finished.
    fn advance(&mut self, vectors: Vectors, operands: &mut Scratch) -> bool {
        let seat = self.lane.seat().clone();
        loop {
            match self.lane.advance(&mut Words(&seat)) {
                Turn::Finished => return true,
                Turn::Move => {
                    self.blocked = None;
                    self.move_bytes(vectors, operands);
                }
                Turn::Blocked(wait) if self.fails_in(wait, &seat) => {}
                Turn::Blocked(_) => return false,
            }
        }
    }

    fn move_bytes(&self, vectors: Vectors, Scratch { operands, result }: &mut Scratch) {
        let (lane, seat) = (&self.lane, self.lane.seat());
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

    fn fails_in(&mut self, wait: Wait, seat: &Seat) -> bool {
        self.blocked.take_if(|blocked| blocked.0 != wait);
        let (_, polls, since) = self.blocked.get_or_insert((wait, 0, None));
        *polls = polls.wrapping_add(1);
        if *polls % POLLS_PER_WATCH != 0 {
            return false;
        }
        let waited: Duration = since.get_or_insert_with(Instant::now).elapsed();
        self.lane.watch(&mut Words(seat), wait, waited)
    }
}
