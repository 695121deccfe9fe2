//! A rank's end of a communicator, which turns calls into batches of work on a stream.
#![allow(unsafe_code, reason = "calls take their buffers by address")]

use std::sync::Arc;

use ringwright_types::operation::{Collective, Operation, ReduceOp};
use ringwright_types::{Address, Rank, Result};
use rustc_hash::FxHashMap;

use super::args::{CollArgs, Overlap, P2pArgs, validate_p2p_group};
use super::init_args::InitArgs;
use super::p2p::{self, P2pTask};
use super::plan_cache::PlanCache;
use super::reservations::Reservations;
use super::status::CommStatus;
use crate::algorithms::Algorithm;
use crate::algorithms::point_to_point::Role;
use crate::hal::{Device, StreamId};
use crate::memory::{AllocPoint, RegistrationCache};
use crate::protocol::{DevComm, ExecutionPlan, MemoryKind, Work, WorkBatch};
use crate::tuner::PlanQuery;

/// How often a rank has made each management call. Ranks that make a call together agree on it.
#[derive(Default)]
pub(super) struct CallCounts {
    pub splits: u64,
    pub pool_changes: u64,
    /// The key is the excluded ranks, which make no call and so keep no count.
    pub shrinks: FxHashMap<Vec<Rank>, u64>,
    pub grows: u64,
}

/// The owner lets [`Self::last_stream`] drain before it drops the communicator.
pub struct Communicator {
    pub(super) init_args: InitArgs,
    dev_comm: Arc<DevComm>,
    plans: PlanCache,
    last_stream: Option<StreamId>,
    pub(super) calls: CallCounts,
    reservations: Option<Reservations>,
    registrations: Option<RegistrationCache>,
    pub(super) status: Arc<CommStatus>,
    /// A mark for later batches, which [`CommStatus::failed_tag`] reports back.
    pub tag: u64,
}

impl Communicator {
    pub(super) fn new(init_args: InitArgs, status: CommStatus) -> Result<Box<Self>> {
        let status = Arc::new(status);
        init_args.context.add_communicator(&status);
        let dev_comm = status.dev_comm.clone();
        let mut registrations = None;
        if dev_comm.comm_topology.may_register(&dev_comm.layout) {
            registrations = status.mapped_peers.clone().map(RegistrationCache::new);
        }
        let mut communicator = Box::new(Self {
            reservations: Reservations::new(&init_args.context.memory, init_args.owner()),
            init_args,
            dev_comm,
            plans: PlanCache::default(),
            last_stream: None,
            calls: CallCounts::default(),
            registrations,
            status,
            tag: 0,
        });
        if let Some(reservations) = &mut communicator.reservations {
            reservations.reserve(&communicator.dev_comm, AllocPoint::Init)?;
        }
        Ok(communicator)
    }

    pub fn rank(&self) -> Rank {
        self.init_args.rank
    }

    pub fn ranks(&self) -> u32 {
        self.init_args.ranks
    }

    pub fn id(&self) -> u128 {
        self.init_args.id
    }

    pub fn init_args(&self) -> &InitArgs {
        &self.init_args
    }

    pub fn status(&self) -> &Arc<CommStatus> {
        &self.status
    }

    fn device(&self) -> &dyn Device {
        &*self.init_args.context.device
    }

    /// The device memory that is this rank's alone.
    pub fn bytes(&self) -> u64 {
        let layout = &self.dev_comm.layout;
        match &self.reservations {
            Some(reservations) => reservations.device_bytes(),
            None if layout.ranks > 1 && layout.comm_buffer_kind() == MemoryKind::Device => {
                layout.bytes()
            }
            None => 0,
        }
    }

    /// The device memory of this rank's pool, which the device's other communicators may hold too.
    pub fn pool_bytes(&self) -> u64 {
        match &self.status.mapped_peers {
            Some(mapped) if self.dev_comm.layout.memory_kind == MemoryKind::Device => {
                mapped.pool_bytes()
            }
            _ => 0,
        }
    }

    /// The stream on which this rank's latest operation runs.
    pub fn last_stream(&self) -> Option<StreamId> {
        self.last_stream
    }

    /// The plans for a call, from the cache if it has them.
    pub fn execution_plan(
        &mut self,
        operation: Operation,
        role: Option<Role>,
    ) -> Arc<ExecutionPlan> {
        self.plan_with(operation, role, None)
    }

    fn plan_with(
        &mut self,
        operation: Operation,
        role: Option<Role>,
        algorithm: Option<Algorithm>,
    ) -> Arc<ExecutionPlan> {
        let DevComm { rank, comm_topology, layout, .. } = &*self.dev_comm;
        let query = PlanQuery { operation, role, algorithm, rank: *rank, comm_topology, layout };
        self.plans.get(&*self.init_args.context.tuner, &query)
    }

    /// Refuses what [`Self::enqueue_group`] would refuse.
    pub fn check_group(&self, collectives: &[CollArgs], p2ps: &[P2pArgs]) -> Result<()> {
        for args in collectives {
            args.validate(self.rank(), self.ranks())?;
        }
        validate_p2p_group(p2ps, self.rank(), self.ranks())
    }

    /// Enqueues the collectives in order, and then the sends and receives so that they progress
    /// together. If any call is invalid, none is enqueued.
    ///
    /// # Safety
    /// As for [`Self::enqueue`], for each of the calls.
    pub unsafe fn enqueue_group(
        &mut self,
        collectives: &[CollArgs],
        p2ps: &[P2pArgs],
        stream: StreamId,
    ) -> Result<()> {
        self.check_group(collectives, p2ps)?;
        for args in collectives {
            // SAFETY: the caller vouches for the buffers.
            unsafe { self.launch_collective(args, stream)? };
        }
        if p2ps.is_empty() {
            return Ok(());
        }
        let tasks = p2p::schedule(p2ps, self.rank(), self.ranks());
        for repetition in tasks.chunk_by(|a, b| a.order.repetition == b.order.repetition) {
            for batch in repetition.chunks(self.dev_comm.layout.p2p_batch_size as usize) {
                let works: Vec<_> = batch.iter().map(|task| self.p2p_work(task)).collect();
                // SAFETY: the caller vouches for the buffers.
                unsafe { self.launch(&works, u32::MAX, stream)? };
            }
        }
        Ok(())
    }

    /// Enqueues one collective.
    ///
    /// # Safety
    /// The buffers must be of the operation's sizes, and this device must be able to address them.
    /// They and this communicator must stay live until the call has finished or, if it is captured,
    /// until its graph is destroyed. Nothing else may access the buffers while it runs.
    pub unsafe fn enqueue(&mut self, args: &CollArgs, stream: StreamId) -> Result<()> {
        args.validate(self.rank(), self.ranks())?;
        // SAFETY: the caller vouches for the buffers.
        unsafe { self.launch_collective(args, stream) }
    }

    /// # Safety
    /// As for [`Self::enqueue`]. The arguments are valid.
    unsafe fn launch_collective(&mut self, args: &CollArgs, stream: StreamId) -> Result<()> {
        let CollArgs { operation, input, output, .. } = *args;
        let overlap = args.overlap(self.rank(), self.ranks());
        let in_place = overlap == Overlap::InPlace;
        let premultiplies = operation.op == ReduceOp::PreMulSum;
        if self.ranks() == 1 && !premultiplies && (in_place || operation.count == 0) {
            return self.status.check();
        }
        let execution_plan = self.plan_with(operation, None, args.algorithm);
        let mut work = Work {
            reduction: execution_plan.reduction,
            execution_plan,
            input,
            output,
            peer_accessible: false,
            remote_addrs: None,
            partner: 0,
        };
        if premultiplies {
            work.reduction = work.reduction.premultiplied(args.factor);
        }
        // A staged call reads a chunk of every block before it writes that chunk of the output, so
        // it is the one that copes with any overlap.
        let wants_direct = work.execution_plan.fallback.is_some()
            && overlap != Overlap::Other
            && !Self::must_stage(&operation, in_place);
        if let Some(registrations) = &mut self.registrations {
            registrations.update_imports();
            if wants_direct {
                let buffers = args.buffers(self.init_args.rank, self.init_args.ranks);
                work.remote_addrs = registrations.remote_addrs(buffers);
                work.peer_accessible = work.remote_addrs.is_some();
            }
        } else {
            work.peer_accessible =
                wants_direct && self.is_peer_accessible(input) && self.is_peer_accessible(output);
        }
        // SAFETY: the caller vouches for the buffers.
        unsafe { self.launch(&[work], args.max_blocks, stream) }
    }

    fn p2p_work(&mut self, task: &P2pTask) -> Work {
        let execution_plan = self.execution_plan(task.operation, Some(task.role));
        let comm_topology = &self.dev_comm.comm_topology;
        let own = comm_topology.locations[self.rank() as usize];
        let theirs = comm_topology.locations[task.peer as usize];
        // Only the receiver's buffer is accessed by its peer.
        let peer_accessible = (own.node, own.process) == (theirs.node, theirs.process)
            && !self.dev_comm.is_remote(task.peer)
            && comm_topology.allows_peer_buffers(&self.dev_comm.layout)
            && (task.role != Role::Receive || self.is_peer_accessible(task.output));
        Work {
            reduction: execution_plan.reduction,
            execution_plan,
            input: task.input,
            output: task.output,
            peer_accessible,
            remote_addrs: None,
            partner: task.peer,
        }
    }

    /// # Safety
    /// As for [`Self::enqueue`], for the buffers of each work.
    unsafe fn launch(&mut self, works: &[Work], max_blocks: u32, stream: StreamId) -> Result<()> {
        self.status.check()?;
        self.move_to(stream)?;
        let launched = self.reserve_for(works, stream).and_then(|()| {
            let max_blocks = max_blocks.min(self.dev_comm.comm_topology.options.max_blocks);
            let batch = WorkBatch { dev_comm: &self.dev_comm, works, tag: self.tag, max_blocks };
            // SAFETY: the caller vouches for the buffers, and `move_to` has ordered the batches.
            unsafe { self.device().queue().launch(stream, &batch) }
        });
        // The peers have launched, or will, and must not wait for a rank that never comes.
        launched.inspect_err(|_| self.status.abort())
    }

    fn reserve_for(&mut self, works: &[Work], stream: StreamId) -> Result<()> {
        if let Some(reservations) = &mut self.reservations {
            let is_captured = self.init_args.context.device.graphs().is_capturing(stream);
            for work in works {
                reservations.reserve(&self.dev_comm, AllocPoint::Launch { work, is_captured })?;
            }
        }
        Ok(())
    }

    /// Orders `stream` after this rank's earlier operations, which share their comm buffer with the
    /// next. A graph that holds operations of this communicator needs this before each replay.
    pub fn move_to(&mut self, stream: StreamId) -> Result<()> {
        if self.last_stream == Some(stream) || self.device().graphs().is_capturing(stream) {
            return Ok(());
        }
        if let Some(earlier) = self.last_stream {
            self.device().queue().stream_wait_stream(earlier, stream)?;
        }
        self.last_stream = Some(stream);
        Ok(())
    }

    /// Like [`Self::move_to`], for a caller that has ordered the streams itself.
    pub fn follow(&mut self, stream: StreamId) {
        self.last_stream = Some(stream);
    }

    /// Lets peers in other processes address the allocation that holds `address`, where they can.
    /// Returns the registration's id, which is not 0.
    pub fn register(&mut self, address: Address) -> Option<u64> {
        self.registrations.as_mut()?.register(address)
    }

    pub fn is_registered(&self, id: u64) -> bool {
        self.registrations.as_ref().is_some_and(|registrations| registrations.contains(id))
    }

    /// This rank's calls must have finished.
    pub fn deregister(&mut self, id: u64) {
        if let Some(registrations) = &mut self.registrations {
            registrations.deregister(id);
        }
    }

    /// Whether a call on this buffer would go direct because it is registered.
    pub fn is_mapped_by_peers(&mut self, address: Address, bytes: u64) -> bool {
        let Some(registrations) = &mut self.registrations else { return false };
        registrations.remote_addrs([(address, bytes); 2]).is_some()
    }

    /// Whether an operation has no direct form. In a pre-multiplied sum each rank applies its own
    /// factor, and an in-place all-to-all would overwrite blocks that are yet to be read.
    pub fn must_stage(operation: &Operation, in_place: bool) -> bool {
        operation.op == ReduceOp::PreMulSum
            || in_place && operation.collective == Collective::AllToAll
    }

    /// Whether all ranks can address each other's buffers without registering them.
    pub fn may_go_direct(&self) -> bool {
        self.dev_comm.comm_topology.may_go_direct(&self.dev_comm.layout)
    }

    fn is_peer_accessible(&self, address: Address) -> bool {
        address == 0 || self.dev_comm.one_device || self.device().ipc().is_peer_accessible(address)
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.status.leave();
        self.device().queue().release_comm(&self.dev_comm);
    }
}
