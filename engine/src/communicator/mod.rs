//! A rank's end of a communicator: it turns calls into launches and reports failures.

mod courier;
mod fabric;
mod health;
mod holdings;
mod identity;
mod loans;
mod management;
mod membership;
mod parent;
mod rendezvous;
mod setup;
mod suspension;
mod transfers;

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

pub use courier::{Courier, Delivery, Network, Parcel, Terminal};
pub use fabric::FABRIC_TRIAL;
pub use health::Health;
pub use identity::{Identity, Options};
pub use membership::{Membership, Settings};
pub use parent::Participation;
pub use rendezvous::{FailedRounds, Meeting, Rendezvous, Ticket, check_claim};
pub use setup::{MAX_RANKS, Progress, Setup, check_rank};
pub use suspension::PoolChange;
pub use transfers::Transfer;

use crate::algorithms::Algorithm;
use crate::algorithms::point_to_point::Role;
use crate::arithmetic::Factor;
use crate::context::Allocation;
use crate::device::{Residence, StreamId};
use crate::launch::{Job, Launch, Routine, Seat};
use crate::operation::{Collective, Operation, ReduceOp};
use crate::policy::{Call, Moment, Reservation};
use crate::{Address, Rank, Result, require};
use loans::Loans;

/// Plans kept for reuse. A job with ever-changing sizes starts the cache afresh at this many.
const CACHED_ROUTINES: usize = 512;

type RoutineKey = (Operation, Option<Role>, Option<Algorithm>);

/// One rank's arguments to a collective.
#[derive(Clone, Copy, Debug)]
pub struct Arguments {
    pub operation: Operation,
    pub input: Address,
    pub output: Address,
    /// It counts only in a pre-multiplied sum.
    pub factor: Factor,
    /// The most thread blocks for this call.
    pub max_blocks: u32,
    /// One to use in this call, on every rank, if it applies.
    pub algorithm: Option<Algorithm>,
}

impl Arguments {
    pub fn new(operation: Operation, input: Address, output: Address, factor: Factor) -> Self {
        Self { operation, input, output, factor, max_blocks: u32::MAX, algorithm: None }
    }

    /// How the buffers of `rank`, one of `ranks`, lie in memory.
    pub fn overlap(&self, rank: Rank, ranks: u32) -> Overlap {
        let Self { operation, input, output, .. } = *self;
        let reads = operation.input_bytes(rank, ranks);
        let writes = operation.output_bytes(rank, ranks);
        if reads == 0 || writes == 0 || input >= output + writes || output >= input + reads {
            return Overlap::None;
        }
        let (input_offset, output_offset) = operation.in_place_offsets(rank);
        if input + output_offset == output + input_offset {
            Overlap::InPlace
        } else {
            Overlap::Other
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overlap {
    None,
    InPlace,
    /// NCCL accepts this and promises nothing. The call ends, and touches only its two buffers.
    Other,
}

/// The owner lets [`Self::last_stream`] drain before it drops the communicator.
pub struct Communicator {
    members: Arc<Membership>,
    seat: Arc<Seat>,
    routines: FxHashMap<RoutineKey, Arc<Routine>>,
    /// Small calls often repeat, and hashing shows in their time.
    latest_routine: Option<(RoutineKey, Arc<Routine>)>,
    last_stream: Option<StreamId>,
    calls: management::Counts,
    reserved: Vec<(Residence, Allocation)>,
    reserved_keys: FxHashSet<u64>,
    loans: Option<Loans>,
    health: Arc<Health>,
    /// A mark for later launches, which [`Health::failed_tag`] reports back.
    pub tag: u64,
}

impl Communicator {
    fn new(health: Arc<Health>) -> Self {
        let (seat, device) = (&health.seat, &health.identity.context.device);
        Self {
            loans: (seat.members.may_lend(&seat.layout))
                .then(|| Loans::new(device.clone(), seat.clone())),
            members: health.seat.members.clone(),
            seat: health.seat.clone(),
            routines: FxHashMap::default(),
            latest_routine: None,
            last_stream: None,
            calls: management::Counts::default(),
            reserved: Vec::new(),
            reserved_keys: FxHashSet::default(),
            health,
            tag: 0,
        }
    }

    pub fn rank(&self) -> Rank {
        self.health.identity.rank
    }

    pub fn ranks(&self) -> u32 {
        self.health.identity.ranks
    }

    pub fn id(&self) -> u128 {
        self.health.identity.id
    }

    pub fn health(&self) -> &Arc<Health> {
        &self.health
    }

    /// Device memory that is this rank's alone.
    pub fn bytes(&self) -> u64 {
        let (layout, policy) = (&self.seat.layout, &self.health.identity.context.policy);
        let has_arena = layout.ranks > 1
            && layout.arena_residence() == Residence::Device
            && policy.pays_for_arenas();
        let reserved = self.reserved.iter().filter(|each| each.0 == Residence::Device);
        reserved.map(|each| each.1.bytes()).chain(has_arena.then(|| layout.bytes())).sum()
    }

    /// Takes what the policy wants held, and the communicator does not hold yet.
    fn reserve(&mut self, moment: Moment) -> Result<()> {
        let (context, mut merged) = (&self.health.identity.context, Vec::<Reservation>::new());
        for new in context.policy.reservations(&self.seat, moment) {
            let kind =
                |each: &Reservation| (each.purpose, each.residence, each.block_bytes, each.claim);
            if new.key.is_none_or(|key| self.reserved_keys.insert(key)) && new.blocks > 0 {
                match merged.iter_mut().find(|known| kind(known) == kind(&new)) {
                    Some(known) => known.blocks += new.blocks,
                    None => merged.push(new),
                }
            }
        }
        for wanted in &merged {
            self.reserved
                .push((wanted.residence, context.reserve(&self.health.identity.owner(), wanted)?));
        }
        Ok(())
    }

    /// The stream on which this rank's latest operation runs.
    pub fn last_stream(&self) -> Option<StreamId> {
        self.last_stream
    }

    /// The plans for a call, from the cache if it has them.
    pub fn routine(&mut self, operation: Operation, role: Option<Role>) -> Arc<Routine> {
        self.cached_routine((operation, role, None))
    }

    fn cached_routine(&mut self, key: RoutineKey) -> Arc<Routine> {
        let (operation, role, algorithm) = key;
        if let Some((_, routine)) = self.latest_routine.as_ref().filter(|latest| latest.0 == key) {
            return routine.clone();
        }
        if self.routines.len() >= CACHED_ROUTINES {
            self.routines.clear();
        }
        let call = Call {
            operation,
            role,
            algorithm,
            rank: self.seat.rank,
            members: &self.members,
            layout: &self.seat.layout,
        };
        let make = || self.health.identity.context.policy.routine(&call);
        let routine = self.routines.entry(key).or_insert_with(make);
        self.latest_routine.insert((key, routine.clone())).1.clone()
    }

    /// Refuses arguments that [`Self::enqueue`] would refuse.
    pub fn check(&self, arguments: &Arguments) -> Result<()> {
        let Arguments { operation, input, output, .. } = *arguments;
        let Identity { rank, ranks, .. } = self.health.identity;
        operation.validate(ranks)?;
        require!(
            operation.collective != Collective::SendRecv,
            "a send or receive is no collective"
        );
        check_buffer(input, operation.input_bytes(rank, ranks), &operation)?;
        check_buffer(output, operation.output_bytes(rank, ranks), &operation)
    }

    pub fn enqueue(&mut self, arguments: &Arguments, stream: StreamId) -> Result<()> {
        let Arguments { operation, input, output, factor, max_blocks, algorithm } = *arguments;
        self.check(arguments)?;
        let overlap = arguments.overlap(self.rank(), self.ranks());
        let in_place = overlap == Overlap::InPlace;
        let premultiplies = operation.op == ReduceOp::PreMulSum;
        if self.ranks() == 1 && !premultiplies && (in_place || operation.count == 0) {
            return self.health.status();
        }
        let routine = self.cached_routine((operation, None, algorithm));
        // A staged call reads a tile of every block before it writes that tile of the output.
        let may_expose = routine.fallback.is_some()
            && overlap != Overlap::Other
            && !Self::must_stage(&operation, in_place);
        let (rank, ranks) = (self.rank(), self.ranks());
        let (exposed, views) = match &mut self.loans {
            Some(loans) => {
                loans.answer_peers();
                let buffers = [
                    (input, operation.input_bytes(rank, ranks)),
                    (output, operation.output_bytes(rank, ranks)),
                ];
                let views = may_expose.then(|| loans.views(buffers)).flatten();
                (views.is_some(), views)
            }
            None => (may_expose && self.is_shareable(input) && self.is_shareable(output), None),
        };
        let reduction =
            if premultiplies { routine.reduction.premultiplied(factor) } else { routine.reduction };
        let job = Job { routine, input, output, exposed, views, partner: 0, reduction };
        self.launch(&[job], max_blocks, stream)
    }

    /// Lets peers in other processes address the allocation that holds `address`, where they can.
    /// Returns the registration's number, which is not 0.
    pub fn register(&mut self, address: Address) -> Option<u64> {
        self.loans.as_mut()?.give(address)
    }

    pub fn is_registered(&self, number: u64) -> bool {
        self.loans.as_ref().is_some_and(|loans| loans.has_given(number))
    }

    /// This rank's calls must have finished.
    pub fn deregister(&mut self, number: u64) {
        self.loans.iter_mut().for_each(|loans| loans.take_back(number));
    }

    /// Whether a call on this buffer would go direct because it is registered.
    pub fn is_lent(&mut self, address: Address, bytes: u64) -> bool {
        self.loans.as_mut().is_some_and(|loans| loans.views([(address, bytes); 2]).is_some())
    }

    /// Each rank applies its own factor, and all-to-all would overwrite blocks not yet read.
    pub fn must_stage(operation: &Operation, in_place: bool) -> bool {
        operation.op == ReduceOp::PreMulSum
            || in_place && operation.collective == Collective::AllToAll
    }

    /// Whether all ranks can address each other's buffers.
    pub fn may_go_direct(&self) -> bool {
        self.members.may_go_direct(&self.seat.layout)
    }

    fn is_shareable(&self, address: Address) -> bool {
        address == 0 || self.seat.one_device || self.health.device().is_shareable(address)
    }

    /// Orders `stream` after this rank's earlier operations, which share one arena with the next.
    /// A graph that holds operations of this communicator needs this before each replay.
    pub fn move_to(&mut self, stream: StreamId) -> Result<()> {
        let device = self.health.device();
        if self.last_stream == Some(stream) || device.is_capturing(stream) {
            return Ok(());
        }
        if let Some(earlier) = self.last_stream {
            device.order(earlier, stream)?;
        }
        self.last_stream = Some(stream);
        Ok(())
    }

    /// Like [`Self::move_to`], for a caller that has ordered the streams itself.
    pub fn follow(&mut self, stream: StreamId) {
        self.last_stream = Some(stream);
    }

    /// Refuses what [`Self::enqueue_group`] would refuse.
    pub fn check_group(&self, collectives: &[Arguments], transfers: &[Transfer]) -> Result<()> {
        collectives.iter().try_for_each(|arguments| self.check(arguments))?;
        self.check_transfers(transfers)
    }

    /// Enqueues the collectives in order, then the transfers together; or, if any is invalid, none.
    pub fn enqueue_group(
        &mut self,
        collectives: &[Arguments],
        transfers: &[Transfer],
        stream: StreamId,
    ) -> Result<()> {
        if let ([only], []) = (collectives, transfers) {
            return self.enqueue(only, stream);
        }
        self.check_group(collectives, transfers)?;
        collectives.iter().try_for_each(|arguments| self.enqueue(arguments, stream))?;
        self.transfer(transfers, stream)
    }

    fn launch(&mut self, jobs: &[Job], max_blocks: u32, stream: StreamId) -> Result<()> {
        self.health.status()?;
        self.move_to(stream)?;
        let reserves = !self.health.identity.context.policy.pays_for_arenas();
        let is_captured = reserves && self.health.device().is_capturing(stream);
        let reserved = (jobs.iter().filter(|_| reserves))
            .try_for_each(|job| self.reserve(Moment::Launch { job, is_captured }));
        let max_blocks = max_blocks.min(self.members.options.max_blocks);
        let launch = Launch { seat: &self.seat, jobs, tag: self.tag, max_blocks };
        let launched = reserved.and_then(|()| self.health.device().launch(stream, &launch));
        // The peers have launched, or will, and must not wait for a rank that never comes.
        launched.inspect_err(|_| self.health.abort())
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.health.leave();
        self.health.device().retire(&self.seat);
    }
}

fn check_buffer(address: Address, bytes: u64, operation: &Operation) -> Result<()> {
    require!(address >> crate::arena::TAG_SHIFT == 0, "{address:#x} is not a device address");
    if bytes == 0 {
        return Ok(());
    }
    require!(address != 0, "a buffer of {bytes} bytes is null");
    // Copies move bytes, whatever their alignment.
    let data_type = operation.data_type;
    require!(
        !operation.collective.reduces() || address.is_multiple_of(data_type.bytes()),
        "{address:#x} is not aligned for {data_type}"
    );
    Ok(())
}
