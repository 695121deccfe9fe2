//! One communicator's launches, from the post of a ticket to the end of the last step.

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use ringwright_engine::protocol::{DevComm, OwnedWorkBatch, WorkQueueLayout, work_queue};
use ringwright_types::Address;

use super::crew::Crew;
use crate::host;

/// How long a step without orders lasts. Giving the device to another process takes longer.
const LINGER: Duration = Duration::from_micros(15);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    Unbooked,
    Waiting,
    Moving,
}

struct Booked {
    launch: OwnedWorkBatch,
    steps: u32,
    is_captured: bool,
}

struct Running {
    crew: Crew,
    phase: u64,
    last_phase: u64,
    idle_since: Option<Instant>,
}

pub struct Conductor {
    desk: Address,
    workers: u32,
    booked: HashMap<u64, Booked>,
    last_ticket: u64,
    running: Option<Running>,
}

impl Conductor {
    pub fn new(seat: &DevComm) -> Self {
        let workers = seat.layout.work_queue.map_or(0, |desk| desk.workers);
        Self {
            desk: seat.work_queue,
            workers,
            booked: HashMap::new(),
            last_ticket: 0,
            running: None,
        }
    }

    pub fn book(&mut self, launch: OwnedWorkBatch, steps: u32, is_captured: bool) -> u64 {
        self.last_ticket += 1;
        self.booked.insert(self.last_ticket, Booked { launch, steps, is_captured });
        self.last_ticket
    }

    pub fn retire(&mut self) {
        self.booked.clear();
        self.running = None;
    }

    pub fn advance(&mut self) -> Activity {
        if self.booked.is_empty() && self.running.is_none() {
            return Activity::Unbooked;
        }
        let desk = self.desk;
        let word = |offset| host::word(desk + offset);
        if word(work_queue::TIMED_OUT).load(Ordering::Acquire) != 0 {
            // Orders may be undone, so no peer must hear that they are done.
            self.retire();
            set_phase(desk, self.workers, work_queue::FINISHED);
            return Activity::Unbooked;
        }
        if self.running.is_none() {
            self.start(word(work_queue::LAUNCH_ID).load(Ordering::Acquire));
        }
        let Some(running) = &mut self.running else { return Activity::Waiting };
        word(work_queue::HEARTBEAT).fetch_add(1, Ordering::Relaxed);
        let has_moved = running.advance(desk, self.workers);
        if running.crew.is_finished() {
            self.running = None;
            set_phase(desk, self.workers, work_queue::FINISHED);
            return Activity::Moving;
        }
        if has_moved { Activity::Moving } else { Activity::Waiting }
    }

    fn start(&mut self, ticket: u64) {
        let Some(Booked { launch, steps, is_captured }) = self.booked.get(&ticket) else { return };
        host::word(self.desk + work_queue::LAUNCH_ID).store(0, Ordering::Release);
        let (launch, last_phase) = (launch.as_batch(), 2 * u64::from(steps - 1));
        self.running = launch.dev_comm.layout.work_queue.map(|desk| Running {
            crew: Crew::new(&launch, self.desk, desk),
            phase: 0,
            last_phase,
            idle_since: None,
        });
        if !is_captured {
            self.booked.remove(&ticket);
        }
    }
}

/// The workers' copies come last, since the next post may follow as soon as they have left.
fn set_phase(desk: Address, workers: u32, phase: u64) {
    let copies = (0..workers).map(|worker| WorkQueueLayout::item(worker) + work_queue::ITEM_PHASE);
    for offset in [work_queue::PHASE].into_iter().chain(copies) {
        host::word(desk + offset).store(phase, Ordering::Release);
    }
}

impl Running {
    /// Returns whether any order was given or finished.
    fn advance(&mut self, desk: Address, workers: u32) -> bool {
        let has_moved = self.crew.advance();
        let (is_at_work, is_present) = (self.crew.is_at_work(), self.phase.is_multiple_of(2));
        self.idle_since.take_if(|_| is_at_work || has_moved);
        let may_leave = !is_at_work && is_present && self.phase < self.last_phase;
        if is_at_work && !is_present
            || may_leave && self.idle_since.get_or_insert_with(Instant::now).elapsed() >= LINGER
        {
            self.phase += 1;
            set_phase(desk, workers, self.phase);
        }
        has_moved
    }
}
