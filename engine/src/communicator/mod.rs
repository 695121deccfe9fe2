//! A rank's end of a communicator: it turns calls into launches and reports failures.

mod courier;
mod fabric;
mod health;
mod holdings;
mod identity;
mod loans;
mod membership;
mod rendezvous;
mod setup;
mod transfers;

use std::sync::Arc;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

pub use courier::{Courier, Delivery, Network, Parcel, Terminal};
pub use fabric::FABRIC_TRIAL;
pub use health::Health;
pub use identity::Identity;
pub use membership::{Membership, Settings};
pub use rendezvous::{Meeting, Rendezvous, Ticket};
pub use setup::{MAX_RANKS, Progress, Setup};
pub use transfers::Transfer;

use crate::algorithms::point_to_point::Role;
use crate::context::Allocation;
use crate::device::{Residence, StreamId};
use crate::launch::{Job, Launch, Routine, Seat};
use crate::operation::{Collective, DataType, Operation, ReduceOp};
use crate::policy::{Call, Moment, Reservation};
use crate::{Address, Rank, Result, require};
use loans::Loans;

/// Plans kept for reuse. A job with ever-changing sizes starts the cache afresh at this many.
const CACHED_ROUTINES: usize = 512;

type RoutineKey = (Operation, Option<Role>);

/// One rank's arguments to a collective.
#[derive(Clone, Copy, Debug)]
pub struct Arguments {
    pub operation: Operation,
    pub input: Address,
    pub output: Address,
    /// For a pre-multiplied sum, the bits of the element that multiplies this rank's input.
    pub factor: u64,
}

/// The owner lets [`Self::last_stream`] drain before it drops the communicator.
pub struct Communicator {
    members: Arc<Membership>,
    seat: Arc<Seat>,
    routines: FxHashMap<RoutineKey, Arc<Routine>>,
    /// Small calls often repeat, and hashing shows in their time.
    latest_routine: Option<(RoutineKey, Arc<Routine>)>,
    last_stream: Option<StreamId>,
    splits: u64,
    shrinks: u64,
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
            splits: 0,
            shrinks: 0,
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

    /// Starts a communicator for each colour, ranked by key and then by rank here.
    pub fn split(
        &mut self,
        name: &str,
        colour: Option<u32>,
        key: i64,
        now: Duration,
    ) -> Result<Setup> {
        self.health.status()?;
        self.splits += 1;
        Setup::split(
            Identity { name: name.into(), ..self.health.identity.clone() },
            self.members.clone(),
            self.splits,
            (colour, key),
            now,
        )
    }

    /// Starts a communicator of all ranks but `excluded`, which take no part. It also works after a
    /// failure. All the others call it with the same ranks.
    pub fn shrink(&mut self, excluded: &[Rank], now: Duration) -> Result<Setup> {
        let (rank, ranks, mut excluded) = (self.rank(), self.ranks(), excluded.to_vec());
        excluded.sort_unstable();
        excluded.dedup();
        require!(!excluded.contains(&rank), "rank {rank} cannot shrink itself away");
        if let Some(last) = excluded.last() {
            require!(*last < ranks, "rank {last} is not one of the {ranks} ranks");
        }
        self.shrinks += 1;
        let parent = &self.health.identity;
        let leader = (0..ranks).find(|rank| excluded.binary_search(rank).is_err()).unwrap_or(rank);
        let survivor = Identity {
            rendezvous: parent.rendezvous.towards(self.members.address_of(leader))?,
            id: parent.child_id(("shrink", self.shrinks, &excluded)),
            rank: rank - excluded.partition_point(|&gone| gone < rank) as Rank,
            ranks: ranks - excluded.len() as u32,
            ..parent.clone()
        };
        Setup::create(survivor, now)
    }

    /// The plans for a call, from the cache if it has them.
    pub fn routine(&mut self, operation: Operation, role: Option<Role>) -> Arc<Routine> {
        let key = (operation, role);
        if let Some((_, routine)) = self.latest_routine.as_ref().filter(|latest| latest.0 == key) {
            return routine.clone();
        }
        if self.routines.len() >= CACHED_ROUTINES {
            self.routines.clear();
        }
        let call = Call {
            operation,
            role,
            rank: self.seat.rank,
            members: &self.members,
            layout: &self.seat.layout,
        };
        let make = || self.health.identity.context.policy.routine(&call);
        let routine = self.routines.entry(key).or_insert_with(make);
        self.latest_routine.insert((key, routine.clone())).1.clone()
    }

    /// Refuses arguments that [`Self::enqueue`] would refuse. Returns whether they are in place.
    fn check(&self, arguments: &Arguments) -> Result<bool> {
        let Arguments { operation, input, output, .. } = *arguments;
        let (rank, ranks) = (self.rank(), self.ranks());
        operation.validate(ranks)?;
        require!(
            operation.collective != Collective::SendRecv,
            "a send or receive is no collective"
        );
        let (reads, writes) =
            (operation.input_bytes(rank, ranks), operation.output_bytes(rank, ranks));
        check_buffer(input, reads, operation.data_type)?;
        check_buffer(output, writes, operation.data_type)?;
        let overlap = reads.min(writes) > 0 && input < output + writes && output < input + reads;
        let (input_offset, output_offset) = operation.in_place_offsets(rank);
        require!(
            !overlap || input + output_offset == output + input_offset,
            "the buffers of {operation} overlap, but not as an in-place call lays them out"
        );
        Ok(overlap)
    }

    pub fn enqueue(&mut self, arguments: &Arguments, stream: StreamId) -> Result<()> {
        let Arguments { operation, input, output, factor } = *arguments;
        let in_place = self.check(arguments)?;
        let premultiplies = operation.op == ReduceOp::PreMulSum;
        if self.ranks() == 1 && !premultiplies && (in_place || operation.count == 0) {
            return self.health.status();
        }
        let routine = self.routine(operation, None);
        let may_expose = routine.fallback.is_some() && !Self::must_stage(&operation, in_place);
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
        self.launch(
            &[Job { routine, input, output, exposed, views, partner: 0, reduction }],
            stream,
        )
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
        collectives.iter().try_for_each(|arguments| self.check(arguments).map(drop))?;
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

    fn launch(&mut self, jobs: &[Job], stream: StreamId) -> Result<()> {
        self.health.status()?;
        self.move_to(stream)?;
        let reserves = !self.health.identity.context.policy.pays_for_arenas();
        let is_captured = reserves && self.health.device().is_capturing(stream);
        let reserved = (jobs.iter().filter(|_| reserves))
            .try_for_each(|job| self.reserve(Moment::Launch { job, is_captured }));
        let launched = reserved.and_then(|()| {
            self.health.device().launch(stream, &Launch { seat: &self.seat, jobs, tag: self.tag })
        });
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

fn check_buffer(address: Address, bytes: u64, data_type: DataType) -> Result<()> {
    require!(bytes == 0 || address != 0, "a buffer of {bytes} bytes is null");
    require!(address >> crate::arena::TAG_SHIFT == 0, "{address:#x} is not a device address");
    require!(
        address.is_multiple_of(data_type.bytes()),
        "{address:#x} is not aligned for {data_type}"
    );
    Ok(())
}
