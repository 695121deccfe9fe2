//! One stream's work. Its channels run on the host, and all the work items that are ready go to the
//! device as one kernel, whose event lets the channels go on.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use ringwright_engine::protocol::work_queue::ITEM_BYTES;
use ringwright_engine::protocol::{OwnedWorkBatch, WorkBatch, WorkQueueLayout};
use ringwright_os::note_work;
use ringwright_types::{Address, Result};

use super::command_lists::{BUFFER_BYTES, Command, CommandListPool, GROUP_SIZE, PooledList};
use crate::host_driven::dispatcher::WorkDispatcher;
use crate::kernel_abi::VerifyArgs;
use crate::queues::{self, Task};
use crate::raw;
use crate::work_queue::WorkQueue;

/// The stream's own queue, which has more workers than a communicator's.
const OWN_QUEUE: WorkQueueLayout = WorkQueueLayout { workers: 480 };
const MAX_VERIFY_GROUPS: u32 = 256;
const _: () = assert!(WorkQueueLayout::item(OWN_QUEUE.workers) <= BUFFER_BYTES);

pub struct Worker {
    lists: Arc<CommandListPool>,
    own_queue: Vec<u64>,
    task: Option<Task<WorkDispatcher>>,
    running: Option<PooledList>,
    result: Result<()>,
}

fn verify_groups(args: &VerifyArgs) -> u32 {
    args.elements.div_ceil(GROUP_SIZE.into()).clamp(1, MAX_VERIFY_GROUPS.into()) as u32
}

/// Writes the arguments of the task's next command.
fn prepare(task: &Task<WorkDispatcher>, buffer: &mut [u8]) -> Command {
    match *task {
        Task::Launch(ref dispatcher) => {
            let mut count = 0;
            for (item, place) in
                dispatcher.items_in_flight().zip(buffer.chunks_mut(ITEM_BYTES as usize))
            {
                let bytes = item.bytes();
                place[..bytes.len()].copy_from_slice(bytes);
                count += 1;
            }
            Command::WorkItems(count)
        }
        Task::Copy { from, to, bytes } => Command::Copy { from, to, bytes },
        Task::Verify { args, .. } => {
            buffer[..size_of_val(&args)].copy_from_slice(bytemuck::bytes_of(&args));
            Command::Verify(verify_groups(&args))
        }
    }
}

/// Takes the results of the task's last command.
fn complete(task: &Task<WorkDispatcher>, buffer: &[u8]) {
    match task {
        Task::Launch(dispatcher) => {
            for item in dispatcher.items_in_flight() {
                item.finish();
            }
        }
        Task::Copy { .. } => {}
        Task::Verify { args, wrong } => {
            let counts: &[u64] = bytemuck::cast_slice(&buffer[size_of_val(args)..]);
            let sum = counts[..(verify_groups(args) * GROUP_SIZE) as usize].iter().sum();
            // SAFETY: whoever started the task keeps its memory alive.
            unsafe { raw::word(*wrong) }.fetch_add(sum, Ordering::Relaxed);
        }
    }
}

/// Has the device execute the task's next command, and returns whether it has.
fn execute(
    task: &Task<WorkDispatcher>,
    running: &mut Option<PooledList>,
    lists: &Arc<CommandListPool>,
) -> Result<bool> {
    let mut list = match running.take() {
        Some(list) => list,
        None => {
            let Some(mut list) = lists.acquire()? else { return Ok(false) };
            let command = prepare(task, list.buffer());
            // SAFETY: whoever started the task keeps its memory alive.
            unsafe { list.submit(command) }?;
            list
        }
    };
    if !list.is_over()? {
        *running = Some(list);
        return Ok(false);
    }
    complete(task, list.buffer());
    Ok(true)
}

impl Worker {
    pub fn new(lists: &Arc<CommandListPool>) -> Self {
        Self {
            lists: lists.clone(),
            own_queue: Vec::new(),
            task: None,
            running: None,
            result: Ok(()),
        }
    }

    fn dispatcher_for(&mut self, batch: &WorkBatch) -> WorkDispatcher {
        if self.own_queue.is_empty() {
            self.own_queue = vec![0; OWN_QUEUE.bytes() as usize / 8];
        }
        let own_address = self.own_queue.as_mut_ptr().expose_provenance() as Address;
        // SAFETY: this worker owns both the queue and the dispatcher.
        let queue = unsafe { WorkQueue::new(own_address, OWN_QUEUE) };
        WorkDispatcher::new(batch, queue)
    }
}

impl queues::Worker for Worker {
    type Launch = OwnedWorkBatch;

    unsafe fn start(&mut self, task: Task<OwnedWorkBatch>) {
        self.task = match task {
            Task::Launch(batch) => Some(Task::Launch(self.dispatcher_for(&batch.as_batch()))),
            Task::Copy { bytes: 0, .. } => None,
            Task::Copy { from, to, bytes } => Some(Task::Copy { from, to, bytes }),
            Task::Verify { args, wrong } => Some(Task::Verify { args, wrong }),
        };
    }

    fn poll(&mut self) -> Option<Result<()>> {
        while let Some(task) = &mut self.task {
            if let Task::Launch(dispatcher) = task
                && self.running.is_none()
            {
                while dispatcher.poll() && !dispatcher.has_items_in_flight() {}
                if dispatcher.is_finished() {
                    break;
                }
                if !dispatcher.has_items_in_flight() {
                    return None;
                }
            }
            match (execute(task, &mut self.running, &self.lists), task) {
                (Ok(false), _) => return None,
                (Ok(true), Task::Launch(_)) => note_work(),
                (Err(error), Task::Launch(dispatcher)) => {
                    dispatcher.abort_items();
                    self.result = Err(error);
                }
                (result, _) => {
                    self.result = result.map(drop);
                    break;
                }
            }
        }
        self.task = None;
        Some(std::mem::replace(&mut self.result, Ok(())))
    }
}
