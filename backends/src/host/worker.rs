//! One host stream's work, which the polling thread does itself.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use ringwright_engine::hal;
use ringwright_engine::protocol::executor::{ChannelExecutor, ExecutorEvent};
use ringwright_engine::protocol::{DevComm, OwnedWorkBatch, WorkBatch};
use ringwright_os::note_work;
use ringwright_types::Result;

use super::ll_fast_path;
use super::reduce::Vectors;
use crate::host_driven::Submission;
use crate::queues::{self, Task};
use crate::raw::{self, Addresses};
use crate::timed_executor::TimedExecutor;
use crate::work_queue::WorkQueue;

#[derive(Clone)]
pub enum HostLaunch {
    /// The polling thread runs the protocol and moves the bytes.
    Inline(OwnedWorkBatch),
    /// The polling thread stands in for a GPU's workers.
    HostDriven(Arc<DevComm>, WorkQueue, Submission),
}

pub struct Worker {
    executors: Vec<TimedExecutor>,
    /// A host-driven launch's queue, the bursts that it has left, and the queue's owner.
    bursts: Option<(WorkQueue, Range<u32>, Arc<DevComm>)>,
    reducer: Reducer,
}

struct Reducer {
    vectors: Vectors,
    operands: Addresses,
}

impl Worker {
    pub fn new(vectors: Vectors) -> Self {
        let reducer = Reducer { vectors, operands: Addresses::default() };
        Self { executors: Vec::new(), bursts: None, reducer }
    }

    /// Returns whether the batch is done.
    ///
    /// # Safety
    /// As for `Queue::launch`.
    pub unsafe fn try_fast_path(&mut self, batch: &WorkBatch) -> bool {
        batch.dev_comm.layout.work_queue.is_none()
            // SAFETY: as the caller promises.
            && unsafe { ll_fast_path::run(batch, self.reducer.vectors, &mut self.reducer.operands) }
    }
}

impl queues::Worker for Worker {
    type Launch = HostLaunch;

    unsafe fn start(&mut self, task: Task<HostLaunch>) {
        match task {
            Task::Launch(HostLaunch::Inline(batch)) => {
                // SAFETY: as the caller promises.
                if !unsafe { self.try_fast_path(&batch.as_batch()) } {
                    self.executors.extend(TimedExecutor::for_batch(&batch.as_batch(), 1));
                }
            }
            Task::Launch(HostLaunch::HostDriven(comm, queue, submission)) => {
                queue.post_launch_id(submission.launch_id);
                self.bursts = Some((queue, 0..submission.bursts, comm));
            }
            // SAFETY: as the caller promises.
            Task::Copy { from, to, bytes } => unsafe { raw::copy(from, to, bytes) },
            // SAFETY: as the caller promises.
            Task::Verify { args, wrong } => unsafe {
                let bytes = args.elements * args.element_bytes;
                let actual = raw::bytes_mut(args.actual, bytes);
                let found =
                    hal::verify(actual, raw::bytes(args.expected, bytes), args.element_bytes);
                raw::word(wrong).fetch_add(found, Ordering::Relaxed);
            },
        }
    }

    fn poll(&mut self) -> Option<Result<()>> {
        self.executors.retain_mut(|executor| !self.reducer.run_executor(executor));
        if let Some((queue, bursts, _)) = &mut self.bursts {
            while bursts.start < bursts.end && self.reducer.run_burst(queue, bursts.start) {
                bursts.start += 1;
            }
            if bursts.start == bursts.end {
                self.bursts = None;
            }
        }
        (self.executors.is_empty() && self.bursts.is_none()).then_some(Ok(()))
    }
}

impl Reducer {
    /// Returns whether the executor has finished.
    fn run_executor(&mut self, executor: &mut TimedExecutor) -> bool {
        let comm = executor.dev_comm().clone();
        loop {
            match executor.poll(&comm) {
                ExecutorEvent::ReduceCopy => self.execute_op(executor),
                event => return event == ExecutorEvent::Finished,
            }
        }
    }

    fn execute_op(&mut self, executor: &ChannelExecutor) {
        note_work();
        for (args, sources, destinations) in executor.reduce_copies() {
            self.operands.set(sources.iter().copied(), destinations.iter().copied());
            // SAFETY: the launch keeps its buffers alive, and the executor holds their semaphores.
            unsafe { self.vectors.perform(&args, &self.operands) };
        }
    }

    /// Does what a GPU's workers do. Returns whether the burst is over.
    fn run_burst(&mut self, queue: &WorkQueue, burst: u32) -> bool {
        let phase = queue.phase();
        let own_phase = 2 * u64::from(burst);
        if phase < own_phase {
            return false;
        }
        for worker in 0..queue.layout.workers {
            let item = queue.item(worker);
            if let Some(args) = item.read(&mut self.operands) {
                // SAFETY: the dispatcher names only buffers that its executors hold.
                unsafe { self.vectors.perform(&args, &self.operands) };
                note_work();
                item.finish();
            }
        }
        phase > own_phase
    }
}
