//! Plans run in steps: lanes on a thread of the host, and only their moves on the device.
//!
//! A stream waits between steps without occupying the device, which processes that share one need,
//! and the lanes can use a network. The thread never calls a driver: a program's thread may be
//! inside it, holding its lock, until the stream has drained. [`ringwright_engine::protocol::work_queue`] has the
//! protocol.

mod conductor;
pub mod crew;
pub mod order;

use std::sync::{Arc, OnceLock};
use std::thread::Thread;

use conductor::{Activity, Conductor};
use parking_lot::Mutex;
use ringwright_engine::plan::{Actions, Cursor};
use ringwright_engine::protocol::{DevComm, Work, WorkBatch};
use ringwright_os::Backoff;
use ringwright_types::{Address, Error, Result};

/// Beyond this, the last step waits on the device.
const MAX_STEPS: u32 = 256;

/// By their desks.
static CONDUCTORS: Mutex<Vec<(Address, Arc<Mutex<Conductor>>)>> = Mutex::new(Vec::new());
static THREAD: OnceLock<std::io::Result<Thread>> = OnceLock::new();

/// What a device puts on the stream.
#[derive(Clone, Copy)]
pub struct Booking {
    pub ticket: u64,
    pub steps: u32,
}

/// How often a job may find that it has to wait. Too few steps only cost time.
fn waits(job: &Work) -> u32 {
    let count = || {
        let plan = job.execution_plan.plan_for(true);
        let (mut cursor, mut actions, mut waits) =
            (Cursor::new(plan, 0, job.partner), Actions::default(), 0);
        while waits < MAX_STEPS && cursor.next(plan, &mut actions) {
            waits += u32::from(!actions.waits.is_empty());
        }
        // Each plan also waits for greetings.
        Box::new(waits + 1 + u32::from(job.execution_plan.fallback.is_some())) as Box<_>
    };
    job.execution_plan.compiled.get_or_init(count).downcast_ref().copied().unwrap_or(1)
}

/// Has the launch's lanes run whenever a stream posts the ticket: once, or at each replay.
pub fn book(launch: &WorkBatch, is_captured: bool, has_stream_waits: bool) -> Result<Booking> {
    let start = || std::thread::Builder::new().name("ringwright-steps".into()).spawn(conduct);
    let thread = THREAD.get_or_init(|| start().map(|handle| handle.thread().clone())).as_ref();
    let thread =
        thread.map_err(|error| Error::Unavailable(format!("cannot start a thread: {error}")))?;
    let (seat, mut all) = (launch.dev_comm, CONDUCTORS.lock());
    let position =
        all.binary_search_by_key(&seat.work_queue, |each| each.0).unwrap_or_else(|position| {
            all.insert(position, (seat.work_queue, Arc::new(Mutex::new(Conductor::new(seat)))));
            position
        });
    let conductor = all[position].1.clone();
    drop(all);
    let yields = has_stream_waits && seat.layout.work_queue.is_some_and(|desk| desk.yields_device);
    let waits = launch.works.iter().filter(|_| yields).map(waits).sum::<u32>();
    let steps = (1 + waits).min(MAX_STEPS);
    let ticket = conductor.lock().book(launch.to_owned_batch(), steps, is_captured);
    thread.unpark();
    Ok(Booking { ticket, steps })
}

/// From when this returns, the thread holds and touches nothing of the seat's.
pub fn retire(seat: &DevComm) {
    let retired = CONDUCTORS.lock().extract_if(.., |each| each.0 == seat.work_queue).next();
    retired.into_iter().for_each(|(_, conductor)| conductor.lock().retire());
}

fn conduct() {
    let (mut backoff, mut all) = (Backoff::default(), Vec::new());
    loop {
        all.extend(CONDUCTORS.lock().iter().map(|each| each.1.clone()));
        match all.drain(..).map(|conductor| conductor.lock().advance()).max() {
            Some(Activity::Moving) => backoff = Backoff::default(),
            Some(Activity::Waiting) => backoff.pause(),
            Some(Activity::Unbooked) | None => {
                std::thread::park();
                backoff = Backoff::default();
            }
        }
    }
}
