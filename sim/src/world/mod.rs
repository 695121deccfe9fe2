//! The state of a simulation, and its streams.

mod events;
mod exact;

use std::collections::VecDeque;
use std::sync::Arc;

use ringwright_engine::device::{self, Instrument};
use ringwright_engine::lane::Lane;
use ringwright_engine::launch::HeldLaunch;
use ringwright_engine::{Address, Error, Result};
use rustc_hash::FxHashMap;

use crate::Time;
use crate::fabric::Fabric;
use crate::memory::Memory;
pub use events::Event;
use events::Events;
use exact::Running;

/// From the end of one kernel on a stream to the first instruction of the next.
const LAUNCH_TIME: Time = 1.5e-6;
/// What a step costs besides its bytes: locating operands, barriers and the fence.
pub const STEP_TIME: Time = 1.5e-6;
/// How long a waiting kernel goes without looking for failures.
const WATCH_INTERVAL: Time = 1e-3;

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// Whether buffers hold real bytes, which collectives move and reduce.
    pub moves_bytes: bool,
}

#[derive(Clone)]
pub enum Command {
    Launch(HeldLaunch),
    Instrument(Instrument),
    /// Waits until a stream has finished this many commands.
    After(usize, u64),
}

#[derive(Default)]
pub struct Stream {
    gpu: u32,
    queue: VecDeque<Command>,
    pub submitted: u64,
    pub finished: u64,
    running_lanes: usize,
    pub capture: Option<Vec<Command>>,
    /// Events for when so many commands have finished.
    waiters: Vec<(u64, Event)>,
}

#[derive(Clone, Copy, Default)]
pub struct LinkLoad {
    free_at: Time,
    /// Seconds for which it has carried data.
    pub busy: Time,
}

pub struct World {
    pub now: Time,
    pub options: Options,
    pub fabric: Arc<Fabric>,
    pub memory: Memory,
    pub events: Events,
    pub streams: Vec<Stream>,
    pub links: Vec<LinkLoad>,
    /// The first illegal access. As on a GPU, it fails every later poll.
    pub fault: Option<Error>,
    pub live_streams: Vec<u32>,
    lanes: Vec<Option<Running>>,
    vacant_lanes: Vec<usize>,
    /// The lanes that wait for each word.
    watchers: FxHashMap<Address, Vec<usize>>,
    next_deadline: Time,
}

impl World {
    pub fn new(fabric: Arc<Fabric>, options: Options, free: Vec<u64>) -> Self {
        Self {
            now: 0.0,
            options,
            live_streams: vec![0; free.len()],
            memory: Memory::new(free),
            events: Events::default(),
            streams: Vec::new(),
            links: vec![LinkLoad::default(); fabric.link_count()],
            fault: None,
            lanes: Vec::new(),
            vacant_lanes: Vec::new(),
            watchers: FxHashMap::default(),
            next_deadline: Time::INFINITY,
            fabric,
        }
    }

    pub fn create_stream(&mut self, gpu: u32) -> usize {
        self.live_streams[gpu as usize] += 1;
        self.streams.push(Stream { gpu, ..Stream::default() });
        self.streams.len() - 1
    }

    pub fn submit(&mut self, id: usize, command: Command) {
        let stream = &mut self.streams[id];
        if let Some(graph) = &mut stream.capture {
            return graph.push(command);
        }
        stream.queue.push_back(command);
        stream.submitted += 1;
        if stream.submitted == stream.finished + 1 {
            self.events.schedule(self.now, Event::Start(id));
        }
    }

    /// Schedules `event` for when the stream has finished `count` commands.
    pub fn after(&mut self, id: usize, count: u64, event: Event) {
        if self.streams[id].finished >= count {
            self.events.schedule(self.now, event);
        } else {
            self.streams[id].waiters.push((count, event));
        }
    }

    fn note(&mut self, result: Result<()>) {
        self.fault = self.fault.take().or(result.err());
    }

    fn start(&mut self, id: usize) {
        match self.streams[id].queue.pop_front() {
            None => {}
            Some(Command::After(other, count)) => self.after(other, count, Event::Finish(id)),
            Some(Command::Instrument(Instrument::Delay(time))) => {
                self.events.schedule(self.now + time.as_secs_f64(), Event::Finish(id));
            }
            Some(Command::Instrument(instrument)) => {
                let measured = self.measure(instrument);
                self.note(measured);
                self.finish(id);
            }
            Some(Command::Launch(launch)) => self.start_lanes(id, &launch),
        }
    }

    /// Measuring takes no simulated time.
    fn measure(&mut self, instrument: Instrument) -> Result<()> {
        let nanoseconds = (self.now * 1e9).round() as u64;
        match instrument {
            Instrument::StartClock(total) => self.memory.add(total, nanoseconds.wrapping_neg()),
            Instrument::StopClock(total) => self.memory.add(total, nanoseconds),
            Instrument::Verify { actual, expected, elements, element_bytes, wrong } => {
                let [result, right] =
                    [actual, expected].map(|at| self.memory.bytes(at, elements * element_bytes));
                let mut result = result?;
                self.memory.add(wrong, device::verify(&mut result, &right?, element_bytes))?;
                self.memory.write(actual, &result)
            }
            Instrument::Copy { from, to, bytes } => {
                self.memory.write(to, &self.memory.bytes(from, bytes)?)
            }
            Instrument::Delay(_) => Ok(()),
        }
    }

    fn start_lanes(&mut self, stream: usize, launch: &HeldLaunch) {
        let gpu = self.streams[stream].gpu;
        let resident = self.fabric.node_type(gpu).gpu.multiprocessors;
        let lanes = Lane::all(&launch.borrow(), resident / self.live_streams[gpu as usize].max(1));
        self.streams[stream].running_lanes = lanes.len();
        for lane in lanes {
            let id = self.vacant_lanes.pop().unwrap_or_else(|| {
                self.lanes.push(None);
                self.lanes.len() - 1
            });
            self.lanes[id] = Some(Running { lane, stream, blocked: None });
            self.events.schedule(self.now + LAUNCH_TIME, Event::Resume(id));
        }
    }

    fn lane_finished(&mut self, id: usize) {
        self.streams[id].running_lanes -= 1;
        if self.streams[id].running_lanes == 0 {
            self.finish(id);
        }
    }

    fn finish(&mut self, id: usize) {
        let stream = &mut self.streams[id];
        stream.finished += 1;
        for (_, event) in stream.waiters.extract_if(.., |waiter| waiter.0 <= stream.finished) {
            self.events.schedule(self.now, event);
        }
        if !stream.queue.is_empty() {
            self.events.schedule(self.now, Event::Start(id));
        }
    }

    /// Handles one event. Returns it, or `None` if there is none.
    pub fn step(&mut self) -> Option<Event> {
        while self.next_deadline < self.events.next_time()? {
            self.pass_time_to(self.next_deadline);
        }
        let (time, event) = self.events.pop()?;
        self.now = self.now.max(time);
        match event {
            Event::Host(_) => {}
            Event::Start(stream) => self.start(stream),
            Event::Finish(stream) => self.finish(stream),
            Event::Resume(lane) => self.resume(lane),
            Event::Arrive { address, words, count } => {
                (address..)
                    .step_by(8)
                    .zip(&words[..count.into()])
                    .for_each(|(at, &word)| self.store(at, word));
            }
        }
        Some(event)
    }

    pub fn pass_time_to(&mut self, time: Time) {
        self.now = self.now.max(time);
        self.sweep();
    }

    /// With no event left, lets waiting lanes notice failures, or else reach their deadline.
    /// Returns false if that changes nothing: whatever still waits, waits for ever.
    pub fn break_stall(&mut self) -> bool {
        let waiting = |world: &Self| world.lanes.len() - world.vacant_lanes.len();
        let before = waiting(self);
        let changed = |world: &Self| world.events.next_time().is_some() || waiting(world) != before;
        if before > 0 {
            self.pass_time_to(self.now + WATCH_INTERVAL);
        }
        while before > 0 && !changed(self) && self.next_deadline.is_finite() {
            self.pass_time_to(self.next_deadline);
        }
        changed(self)
    }
}
