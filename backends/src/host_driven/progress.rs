//! Drives one communicator's launches, from the post of a launch id to the end of the last burst.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use ringwright_engine::protocol::OwnedWorkBatch;
use ringwright_engine::protocol::work_queue::FINISHED;

use super::dispatcher::WorkDispatcher;
use crate::work_queue::WorkQueue;

/// How long a burst without work items lasts. Giving the device to another process takes longer.
const IDLE_BURST: Duration = Duration::from_micros(15);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Progress {
    NoLaunches,
    Waiting,
    Advanced,
}

pub struct Submitted {
    pub batch: OwnedWorkBatch,
    pub bursts: u32,
    /// A captured launch is kept, since each replay posts its id again.
    pub is_captured: bool,
}

struct Running {
    dispatcher: WorkDispatcher,
    /// It is even during a burst, and odd between bursts.
    phase: u64,
    last_phase: u64,
    idle_since: Option<Instant>,
}

pub struct ProgressEngine {
    /// The queue is freed only after `clear`, and is not touched while there are no launches.
    queue: WorkQueue,
    submitted: HashMap<u64, Submitted>,
    last_launch_id: u64,
    running: Option<Running>,
}

impl ProgressEngine {
    pub fn new(queue: WorkQueue) -> Self {
        Self { queue, submitted: HashMap::new(), last_launch_id: 0, running: None }
    }

    /// Returns the launch's id.
    pub fn submit(&mut self, launch: Submitted) -> u64 {
        self.last_launch_id += 1;
        self.submitted.insert(self.last_launch_id, launch);
        self.last_launch_id
    }

    pub fn clear(&mut self) {
        self.submitted.clear();
        self.running = None;
    }

    pub fn poll(&mut self) -> Progress {
        if self.submitted.is_empty() && self.running.is_none() {
            return Progress::NoLaunches;
        }
        if self.queue.has_timed_out() {
            // Work items may not have run, so no peer must hear that they are done.
            self.clear();
            self.queue.set_phase(FINISHED);
            return Progress::NoLaunches;
        }
        if self.running.is_none() {
            self.start(self.queue.launch_id());
        }
        let Some(running) = &mut self.running else { return Progress::Waiting };
        self.queue.advance_heartbeat();
        let has_advanced = running.poll(&self.queue);
        if running.dispatcher.is_finished() {
            self.running = None;
            self.queue.set_phase(FINISHED);
            return Progress::Advanced;
        }
        if has_advanced { Progress::Advanced } else { Progress::Waiting }
    }

    fn start(&mut self, launch_id: u64) {
        let Some(launch) = self.submitted.get(&launch_id) else { return };
        self.queue.clear_launch_id();
        self.running = Some(Running {
            dispatcher: WorkDispatcher::new(&launch.batch.as_batch(), self.queue),
            phase: 0,
            last_phase: 2 * u64::from(launch.bursts - 1),
            idle_since: None,
        });
        if !launch.is_captured {
            self.submitted.remove(&launch_id);
        }
    }
}

impl Running {
    /// Returns whether any work item was started or finished.
    fn poll(&mut self, queue: &WorkQueue) -> bool {
        let has_advanced = self.dispatcher.poll();
        let has_work = self.dispatcher.has_items_in_flight();
        if has_work || has_advanced {
            self.idle_since = None;
        }
        let is_in_burst = self.phase.is_multiple_of(2);
        let starts_burst = has_work && !is_in_burst;
        let ends_burst = !has_work
            && is_in_burst
            && self.phase < self.last_phase
            && self.idle_since.get_or_insert_with(Instant::now).elapsed() >= IDLE_BURST;
        if starts_burst || ends_burst {
            self.phase += 1;
            queue.set_phase(self.phase);
        }
        has_advanced
    }
}
