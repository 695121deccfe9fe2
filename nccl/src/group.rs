//! A thread's group of calls. A call outside any is a group of one.

use std::cell::RefCell;
use std::sync::Arc;

use ringwright_engine::algorithms::Algorithm;
use ringwright_engine::comm::{CollArgs, P2pArgs};
use ringwright_engine::hal::StreamId;
use ringwright_runtime::watch::call_log;

use crate::comm::{Comm, Ready, wait_until};
use crate::status::{
    Code, Handle, In, NcclError, NcclResult, Out, bad_argument, bad_usage, entry_points,
};
use crate::suspension::Direction;
use crate::watchdog;

/// What one communicator is to do.
pub struct Batch {
    comm: Arc<Comm>,
    streams: Vec<StreamId>,
    pub collectives: Vec<CollArgs>,
    pub transfers: Vec<P2pArgs>,
    /// The program's events, to be recorded at the launch.
    pub launch_events: Vec<u64>,
}

pub struct SetUp {
    pub comm: Arc<Comm>,
    /// It is 0 for a rank that a split leaves out.
    pub handle: Handle,
    /// The caller's variable, which is null again after a failure.
    pub out: Out<Handle>,
    /// For a child, this is its parent's mode.
    pub is_blocking: bool,
}

#[derive(Default)]
pub struct Group {
    depth: u32,
    batches: Vec<Batch>,
    pub set_ups: Vec<SetUp>,
    pool_changes: Vec<(Arc<Comm>, Direction)>,
    /// A group with a bad call does nothing.
    refusal: Option<NcclError>,
}

thread_local!(static GROUP: RefCell<Group> = RefCell::default());

/// Adds to the thread's group, and carries it out if none has been started.
pub fn add(add: impl FnOnce(&mut Group) -> NcclResult<()>) -> NcclResult {
    let mut alone = Group::default();
    let mut add = Some(add);
    let mut add_once = |group: &mut Group| add.take().map_or(Ok(()), |add| add(group));
    let grouped = |group: &RefCell<Group>| {
        let group = &mut *group.borrow_mut();
        (group.depth > 0).then(|| {
            add_once(group).inspect_err(|refusal| _ = group.refusal.get_or_insert(refusal.clone()))
        })
    };
    match GROUP.try_with(grouped).ok().flatten() {
        Some(added) => added.map(|()| Code::Success),
        None => add_once(&mut alone).and_then(|()| alone.carry_out()),
    }
}

impl Group {
    /// Whether calls wait for `ncclGroupEnd`.
    pub fn is_started(&self) -> bool {
        self.depth > 0
    }

    pub fn batch(&mut self, comm: Arc<Comm>, stream: StreamId) -> &mut Batch {
        let known = self.batches.iter().position(|batch| Arc::ptr_eq(&batch.comm, &comm));
        let at = known.unwrap_or_else(|| {
            self.batches.push(Batch {
                comm,
                streams: Vec::new(),
                collectives: Vec::new(),
                transfers: Vec::new(),
                launch_events: Vec::new(),
            });
            self.batches.len() - 1
        });
        let batch = &mut self.batches[at];
        if !batch.streams.contains(&stream) {
            batch.streams.push(stream);
        }
        batch
    }

    pub fn add_pool_change(&mut self, comm: Arc<Comm>, direction: Direction) -> NcclResult<()> {
        comm.ready()?;
        comm.suspension.lock().check(direction)?;
        if self.pool_changes.iter().any(|(earlier, _)| Arc::ptr_eq(earlier, &comm)) {
            return Err(bad_usage("a group can suspend or resume a communicator only once"));
        }
        self.pool_changes.push((comm, direction));
        Ok(())
    }

    fn carry_out(self) -> NcclResult {
        let Self { batches, set_ups, pool_changes, refusal, .. } = self;
        let launched = refusal.map_or_else(|| launch_all(&batches), Err);
        launched.inspect_err(|_| set_ups.iter().for_each(give_up))?;
        let codes = [set_up(set_ups)?, change_pools(pool_changes)?];
        // Every batch is waited for, even after another has failed.
        batches.iter().map(Batch::wait_if_synchronous).fold(Ok(()), NcclResult::<()>::and)?;
        Ok(if codes.contains(&Code::InProgress) { Code::InProgress } else { Code::Success })
    }
}

/// One thread may drive several ranks, so all are checked before any is launched.
fn launch_all(batches: &[Batch]) -> NcclResult<()> {
    batches.iter().try_for_each(Batch::check)?;
    let launched = batches.iter().try_for_each(Batch::launch);
    launched.inspect_err(|_| batches.iter().for_each(|batch| batch.comm.abort()))
}

fn give_up(SetUp { comm, handle, out, .. }: &SetUp) {
    let _ = out.set(0);
    comm.abort();
    Comm::unregister(*handle);
}

/// Calls `advance` on every communicator until all have ended: on this thread if the call is
/// blocking, and otherwise on a new one.
fn advance_all(comms: Vec<Arc<Comm>>, is_blocking: bool, advance: fn(&Comm) -> bool) -> NcclResult {
    let work = move || wait_until(|| comms.iter().filter(|comm| !advance(comm)).count() == 0);
    if is_blocking {
        work();
        return Ok(Code::Success);
    }
    let thread = std::thread::Builder::new().name("ringwright-join".into()).spawn(work);
    let no_thread = |error| NcclError(Code::SystemError, format!("cannot start a thread: {error}"));
    thread.map(|_| Code::InProgress).map_err(no_thread)
}

fn set_up(all: Vec<SetUp>) -> NcclResult {
    if all.is_empty() {
        return Ok(Code::Success);
    }
    watchdog::start();
    let comms = all.iter().map(|each| each.comm.clone()).collect();
    let is_blocking = all.iter().all(|each| each.is_blocking);
    let outcome = advance_all(comms, is_blocking, Comm::settle).and_then(|code| {
        if code == Code::Success {
            all.iter().try_for_each(|each| each.comm.joined().map(drop))?;
        }
        Ok(code)
    });
    outcome.inspect_err(|_| all.iter().for_each(give_up))
}

fn change_pools(all: Vec<(Arc<Comm>, Direction)>) -> NcclResult {
    if all.is_empty() {
        return Ok(Code::Success);
    }
    for (comm, direction) in &all {
        comm.suspension.lock().begin(*direction);
    }
    let advance = |comm: &Comm| {
        let Ok(Ready { communicator, streams: track }) = comm.ready() else { return true };
        comm.suspension.lock().advance(communicator, || track.is_idle() != Ok(false))
    };
    let is_blocking = all.iter().all(|(comm, _)| comm.settings.is_blocking);
    let code =
        advance_all(all.iter().map(|(comm, _)| comm.clone()).collect(), is_blocking, advance)?;
    for (comm, _) in &all {
        comm.suspension.lock().state()?;
    }
    Ok(code)
}

impl Batch {
    fn check(&self) -> NcclResult<()> {
        let communicator = &self.comm.usable()?.communicator;
        Ok(communicator.engine().0.lock().check_group(&self.collectives, &self.transfers)?)
    }

    fn wait_if_synchronous(&self) -> NcclResult<()> {
        let ready = self.comm.ready()?;
        if ready.streams.is_synchronous() {
            ready.drain();
            ready.communicator.status()?;
        }
        Ok(())
    }

    fn launch(&self) -> NcclResult<()> {
        let Ready { communicator, streams: track } = self.comm.ready()?;
        let mut engine = communicator.engine().0.lock();
        tracing::trace!("rank {}: {:?} {:?}", engine.rank(), self.collectives, self.transfers);
        Ok(track.run(&self.streams, |stream| {
            for &event in &self.launch_events {
                self.comm.device_context.record(event, stream)?;
            }
            engine.follow(stream);
            call_log::called(&engine, &self.collectives, &self.transfers, stream);
            unsafe { engine.enqueue_group(&self.collectives, &self.transfers, stream) }
        })?)
    }

    /// By the cost model with which algorithms are ranked.
    fn seconds(&self) -> NcclResult<f64> {
        let topology = &self.comm.ready()?.communicator.engine().1.dev_comm.comm_topology.topology;
        let cheapest = |each: &CollArgs| {
            Algorithm::ALL
                .iter()
                .filter_map(|algorithm| algorithm.cost(&each.operation, topology))
                .reduce(f64::min)
        };
        let bytes = |each: &P2pArgs| each.operation().block_bytes() as f64;
        let transfers = self
            .transfers
            .iter()
            .map(|each| topology.far_latency() + bytes(each) / topology.far_rate());
        Ok(self.collectives.iter().filter_map(cheapest).sum::<f64>()
            + transfers.fold(0.0, f64::max))
    }
}

/// The thread's group, if this ends its outermost one.
fn end() -> NcclResult<Option<Group>> {
    GROUP.with_borrow_mut(|group| {
        group.depth =
            group.depth.checked_sub(1).ok_or_else(|| bad_usage("no group has been started"))?;
        Ok((group.depth == 0).then(|| std::mem::take(group)))
    })
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Estimate {
    size: usize,
    magic: u32,
    version: u32,
    microseconds: f32,
}

entry_points! {
    fn ncclGroupStart() {
        GROUP.with_borrow_mut(|group| group.depth += 1);
        Ok(Code::Success)
    }

    fn ncclGroupEnd() {
        end()?.map_or(Ok(Code::Success), Group::carry_out)
    }

    fn ncclGroupSimulateEnd(estimate: In<Estimate>) {
        let Some(group) = end()? else { return Ok(Code::Success) };
        group.set_ups.iter().for_each(give_up);
        group.refusal.map_or(Ok(()), Err)?;
        group.batches.iter().try_for_each(Batch::check)?;
        let given = estimate.get(0).ok_or_else(|| bad_argument("the pointer for the estimate is null"))?;
        let seconds = group.batches.iter().map(Batch::seconds).sum::<NcclResult<f64>>()?;
        Out::from(estimate).set(Estimate { microseconds: (seconds * 1e6) as f32, ..given })
    }
}
