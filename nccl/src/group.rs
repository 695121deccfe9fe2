//! A thread's group of calls. A call outside any is a group of one.

use std::cell::RefCell;
use std::sync::Arc;

use ringwright_engine::algorithms::Algorithm;
use ringwright_engine::communicator::{Arguments, Transfer};
use ringwright_engine::device::StreamId;
use ringwright_engine::operation::{Collective, Operation};
use ringwright_runtime::watch::journal;

use crate::comm::{Comm, Handle, Ready, wait_until};
use crate::status::{Code, In, Out, Outcome, Refusal, bad_argument, bad_usage, entry_points};

/// What one communicator is to do.
pub struct Batch {
    comm: Arc<Comm>,
    streams: Vec<StreamId>,
    pub collectives: Vec<Arguments>,
    pub transfers: Vec<Transfer>,
}

#[derive(Default)]
pub struct Group {
    depth: u32,
    batches: Vec<Batch>,
    /// Each with its handle, unless a split leaves it out.
    pub set_ups: Vec<(Arc<Comm>, Handle)>,
    /// A group with a bad call does nothing.
    refusal: Option<Refusal>,
}

thread_local!(static GROUP: RefCell<Group> = RefCell::default());

/// Adds to the thread's group, and carries it out if none has been started.
pub fn add(add: impl FnOnce(&mut Group) -> Outcome<()>) -> Outcome {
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
    pub fn batch(&mut self, comm: Arc<Comm>, stream: StreamId) -> &mut Batch {
        let known = self.batches.iter().position(|batch| Arc::ptr_eq(&batch.comm, &comm));
        let at = known.unwrap_or_else(|| {
            self.batches.push(Batch {
                comm,
                streams: Vec::new(),
                collectives: Vec::new(),
                transfers: Vec::new(),
            });
            self.batches.len() - 1
        });
        let batch = &mut self.batches[at];
        if !batch.streams.contains(&stream) {
            batch.streams.push(stream);
        }
        batch
    }

    fn carry_out(self) -> Outcome {
        let Self { batches, set_ups, refusal, .. } = self;
        if let Some(refusal) = refusal {
            set_ups.iter().for_each(give_up);
            return Err(refusal);
        }
        // One thread may drive several ranks, so all are checked, then launched, then waited for.
        batches.iter().try_for_each(Batch::check)?;
        batches
            .iter()
            .try_for_each(Batch::launch)
            .inspect_err(|_| batches.iter().for_each(|batch| batch.comm.abort()))?;
        let code = set_up(set_ups)?;
        let ended = batches.iter().map(|batch| {
            let Ready { communicator, track } = batch.comm.ready()?;
            wait_until(|| !track.is_synchronous() || track.is_idle() != Ok(false));
            Ok(track.is_synchronous().then(|| communicator.status()).transpose().map(drop)?)
        });
        ended.fold(Ok(()), Outcome::<()>::and).map(|()| code)
    }
}

fn give_up((comm, handle): &(Arc<Comm>, Handle)) {
    comm.abort();
    Comm::unregister(*handle);
}

fn set_up(all: Vec<(Arc<Comm>, Handle)>) -> Outcome {
    let settle = |all: &[(Arc<Comm>, Handle)]| {
        wait_until(|| all.iter().filter(|each| !each.0.settle()).count() == 0)
    };
    if all.iter().all(|each| each.0.is_blocking) {
        settle(&all);
        let joined = all.iter().try_for_each(|each| each.0.joined().map(drop));
        return joined.map(|()| Code::Success).inspect_err(|_| all.iter().for_each(give_up));
    }
    let thread =
        std::thread::Builder::new().name("ringwright-join".into()).spawn(move || settle(&all));
    thread
        .map(|_| Code::InProgress)
        .map_err(|error| Refusal(Code::SystemError, format!("cannot start a thread: {error}")))
}

impl Batch {
    fn check(&self) -> Outcome<()> {
        let communicator = &self.comm.ready()?.communicator;
        communicator.status()?;
        Ok(communicator.engine().0.lock().check_group(&self.collectives, &self.transfers)?)
    }

    fn launch(&self) -> Outcome<()> {
        let Ready { communicator, track } = self.comm.ready()?;
        let mut engine = communicator.engine().0.lock();
        tracing::trace!("rank {}: {:?} {:?}", engine.rank(), self.collectives, self.transfers);
        Ok(track.run(&self.streams, |stream| {
            engine.follow(stream);
            journal::called(&engine, &self.collectives, &self.transfers, stream);
            engine.enqueue_group(&self.collectives, &self.transfers, stream)
        })?)
    }

    /// By the cost model with which algorithms are ranked.
    fn seconds(&self) -> Outcome<f64> {
        let topology = &self.comm.ready()?.communicator.engine().1.seat.members.topology;
        let cheapest = |each: &Arguments| {
            Algorithm::ALL
                .iter()
                .filter_map(|algorithm| algorithm.cost(&each.operation, topology))
                .reduce(f64::min)
        };
        let bytes = |each: &Transfer| {
            Operation::new(Collective::SendRecv, each.count, each.data_type).block_bytes() as f64
        };
        let transfers = self
            .transfers
            .iter()
            .map(|each| topology.far_latency() + bytes(each) / topology.far_rate());
        Ok(self.collectives.iter().filter_map(cheapest).sum::<f64>()
            + transfers.fold(0.0, f64::max))
    }
}

/// The thread's group, if this ends its outermost one.
fn end() -> Outcome<Option<Group>> {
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
        let seconds = group.batches.iter().map(Batch::seconds).sum::<Outcome<f64>>()?;
        Out::from(estimate).set(Estimate { microseconds: (seconds * 1e6) as f32, ..given })
    }
}
