//! Host-driven execution: a thread of the host runs the protocol, and the device only moves bytes.
//!
//! A stream waits between bursts of work without occupying the device, which processes that share
//! one need. The thread never calls a driver, because a program's thread
//! may hold the driver's lock until the stream has drained.

pub mod dispatcher;
mod progress;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::thread::Thread;

use parking_lot::Mutex;
use progress::{Progress, ProgressEngine, Submitted};
use ringwright_engine::plan::{Actions, Cursor};
use ringwright_engine::protocol::{DevComm, Work, WorkBatch, WorkQueueLayout};
use ringwright_os::Backoff;
use ringwright_types::{Address, Error, Result};

use crate::work_queue::WorkQueue;

/// Beyond this, the last burst waits on the device.
const MAX_BURSTS: u32 = 256;

/// By the addresses of their work queues.
static ENGINES: Mutex<BTreeMap<Address, Arc<Mutex<ProgressEngine>>>> = Mutex::new(BTreeMap::new());

/// What a device has to put on the stream.
#[derive(Clone, Copy)]
pub struct Submission {
    pub launch_id: u64,
    pub bursts: u32,
}

/// How often a work may have to wait for a peer. An estimate that is too low only costs time.
fn count_waits(work: &Work) -> u32 {
    *work.execution_plan.compiled_with(|| {
        let plan = work.execution_plan.plan_for(true);
        let mut cursor = Cursor::new(plan, 0, work.partner);
        let mut actions = Actions::default();
        let mut waits = 0;
        while waits < MAX_BURSTS && cursor.next(plan, &mut actions) {
            waits += u32::from(!actions.waits.is_empty());
        }
        let handshakes = 1 + u32::from(work.execution_plan.fallback.is_some());
        waits + handshakes
    })
}

fn progress_thread() -> Result<&'static Thread> {
    static THREAD: OnceLock<std::io::Result<Thread>> = OnceLock::new();
    let thread = THREAD.get_or_init(|| {
        let builder = std::thread::Builder::new().name("ringwright-progress".into());
        Ok(builder.spawn(poll_forever)?.thread().clone())
    });
    thread.as_ref().map_err(|error| Error::Unavailable(format!("cannot start a thread: {error}")))
}

/// Has the batch run whenever a stream posts its launch id: once, or at each replay of a graph.
///
/// # Safety
/// As for `Queue::launch`. `layout` is that of the batch's work queue.
pub unsafe fn submit(
    batch: &WorkBatch,
    layout: WorkQueueLayout,
    is_captured: bool,
    has_stream_waits: bool,
) -> Result<Submission> {
    let thread = progress_thread()?;
    let address = batch.dev_comm.work_queue;
    let new_engine = || {
        // SAFETY: a communicator calls `release` before it frees its work queue.
        let queue = unsafe { WorkQueue::new(address, layout) };
        Arc::new(Mutex::new(ProgressEngine::new(queue)))
    };
    let engine = ENGINES.lock().entry(address).or_insert_with(new_engine).clone();
    let mut bursts = 1;
    if has_stream_waits {
        bursts = MAX_BURSTS.min(1 + batch.works.iter().map(count_waits).sum::<u32>());
    }
    let launch = Submitted { batch: batch.to_owned_batch(), bursts, is_captured };
    let launch_id = engine.lock().submit(launch);
    thread.unpark();
    Ok(Submission { launch_id, bursts })
}

/// Once this returns, the thread holds and touches nothing of the communicator's.
pub fn release(comm: &DevComm) {
    let engine = ENGINES.lock().remove(&comm.work_queue);
    if let Some(engine) = engine {
        engine.lock().clear();
    }
}

fn poll_forever() {
    let mut backoff = Backoff::default();
    let mut engines = Vec::new();
    loop {
        engines.extend(ENGINES.lock().values().cloned());
        match engines.drain(..).map(|engine| engine.lock().poll()).max() {
            Some(Progress::Advanced) => backoff = Backoff::default(),
            Some(Progress::Waiting) => backoff.pause(),
            Some(Progress::NoLaunches) | None => {
                std::thread::park();
                backoff = Backoff::default();
            }
        }
    }
}
