//! Runs a batch's channels on the host, and cuts their reduce-copies into work items for a device.

use std::sync::Arc;

use ringwright_engine::arithmetic::ReduceCopyArgs;
use ringwright_engine::protocol::executor::ExecutorEvent;
use ringwright_engine::protocol::{DevComm, WorkBatch};
use ringwright_types::Address;

use crate::raw::Addresses;
use crate::timed_executor::TimedExecutor;
use crate::work_queue::{WorkItem, WorkQueue};

const ITEM_ALIGNMENT: u64 = 128;
/// Smaller work items would spend their time on the trip to the host.
const MIN_ITEM_BYTES: u64 = 64 << 10;

/// How much of an op has been handed out.
#[derive(Clone, Copy, Default)]
struct Dispatched {
    reduce_copies: usize,
    /// The bytes of the next reduce-copy.
    bytes: u64,
}

struct ChannelState {
    executor: TimedExecutor,
    /// It is set while part of the executor's op has yet to be handed out.
    dispatched: Option<Dispatched>,
    items_in_flight: u32,
    is_finished: bool,
}

pub struct WorkDispatcher {
    comm: Arc<DevComm>,
    queue: WorkQueue,
    max_item_bytes: u64,
    channels: Vec<ChannelState>,
    /// For each worker, the channel whose work item it has.
    workers: Vec<Option<usize>>,
    idle_workers: Vec<u32>,
    operands: Addresses,
}

impl WorkDispatcher {
    pub fn new(batch: &WorkBatch, queue: WorkQueue) -> Self {
        let state = |executor| ChannelState {
            executor,
            dispatched: None,
            items_in_flight: 0,
            is_finished: false,
        };
        // Each work item takes a trip to the host, so they are as few as keep all workers busy.
        let plans = batch.works.iter().map(|work| work.execution_plan.plan_for(true));
        let bytes_in_flight: u64 =
            plans.map(|plan| plan.chunking.chunk_bytes * u64::from(plan.channels)).sum();
        let workers = queue.layout.workers.min(batch.max_blocks);
        let share = bytes_in_flight / u64::from(workers);
        Self {
            comm: batch.dev_comm.clone(),
            queue,
            max_item_bytes: share.next_multiple_of(ITEM_ALIGNMENT).max(MIN_ITEM_BYTES),
            channels: TimedExecutor::for_batch(batch, u32::MAX).map(state).collect(),
            workers: vec![None; workers as usize],
            idle_workers: (0..workers).rev().collect(),
            operands: Addresses::default(),
        }
    }

    pub fn has_items_in_flight(&self) -> bool {
        self.idle_workers.len() < self.workers.len()
    }

    pub fn is_finished(&self) -> bool {
        self.channels.iter().all(|channel| channel.is_finished)
    }

    pub fn items_in_flight(&self) -> impl Iterator<Item = WorkItem> {
        let busy = (0..).zip(&self.workers).filter(|(_, worker)| worker.is_some());
        busy.map(|(number, _)| self.queue.item(number))
    }

    /// Returns whether any work item was started or finished.
    pub fn poll(&mut self) -> bool {
        let mut has_advanced = self.collect_finished_items();
        for number in 0..self.channels.len() {
            let channel = &mut self.channels[number];
            if channel.dispatched.is_none() && channel.items_in_flight == 0 && !channel.is_finished
            {
                let event = channel.executor.poll(&self.comm);
                channel.is_finished = event == ExecutorEvent::Finished;
                if event == ExecutorEvent::ReduceCopy {
                    channel.dispatched = Some(Dispatched::default());
                    has_advanced = true;
                }
            }
            self.dispatch(number);
        }
        has_advanced
    }

    /// Takes back work items that the device will never execute, and fails their channels.
    pub fn abort_items(&mut self) {
        for item in self.items_in_flight() {
            item.finish();
        }
        self.workers.fill(None);
        self.idle_workers = (0..self.workers.len() as u32).rev().collect();
        for channel in self.channels.iter_mut().filter(|channel| channel.items_in_flight > 0) {
            channel.dispatched = None;
            channel.items_in_flight = 0;
            channel.executor.abort(&self.comm);
        }
    }

    fn collect_finished_items(&mut self) -> bool {
        let mut has_any = false;
        for (number, worker) in (0..).zip(&mut self.workers) {
            let is_done = |_: &mut usize| self.queue.item(number).is_done();
            let Some(channel) = worker.take_if(is_done) else { continue };

            self.channels[channel].items_in_flight -= 1;
            self.idle_workers.push(number);
            has_any = true;
        }
        has_any
    }

    /// Hands out the channel's op for as long as workers are idle.
    fn dispatch(&mut self, number: usize) {
        let channel = &mut self.channels[number];
        while let Some(dispatched) = &mut channel.dispatched {
            let next = channel.executor.reduce_copies().nth(dispatched.reduce_copies);
            let Some((args, sources, destinations)) = next else {
                channel.dispatched = None;
                return;
            };
            let Some(worker_number) = self.idle_workers.pop() else { return };
            let offset = dispatched.bytes;
            let bytes = (args.bytes - offset).min(self.max_item_bytes);
            let locate = |start: &Address| start + offset;
            self.operands.set(sources.iter().map(locate), destinations.iter().map(locate));
            self.queue.item(worker_number).write(&ReduceCopyArgs { bytes, ..args }, &self.operands);
            self.workers[worker_number as usize] = Some(number);
            channel.items_in_flight += 1;
            dispatched.bytes += bytes;
            if dispatched.bytes >= args.bytes {
                dispatched.reduce_copies += 1;
                dispatched.bytes = 0;
            }
        }
    }
}
