//! What the engine hands a device to run.

use std::any::Any;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::RwLock;

use crate::arena::{Layout, Mailboxes, Peer};
use crate::arithmetic::Reduction;
use crate::communicator::{Membership, Network};
use crate::operation::Operation;
use crate::plan::Plan;
use crate::{Address, Rank};

/// The ranks' pools as one rank sees them.
#[derive(Debug, Default)]
pub struct PoolTable {
    /// Each rank's, or 0 for a rank that has none.
    pub addresses: Arc<[Address]>,
    /// Slabs that this rank's pool has room for.
    pub slabs: u32,
    /// The bits by which they are claimed.
    pub claims: Address,
}

/// A rank's view of its communicator. Only its pools change, and only while no launch runs.
#[derive(Debug)]
pub struct Seat {
    pub rank: Rank,
    pub layout: Layout,
    /// Empty in a communicator of one rank, which has no memory.
    pub peers: Arc<[Peer]>,
    pub members: Arc<Membership>,
    /// Whether all ranks share one device, so that no fence need reach beyond it.
    pub one_device: bool,
    pub pools: RwLock<Arc<PoolTable>>,
    /// 0 unless plans run in steps.
    pub desk: Address,
    pub timeout: Option<Duration>,
    /// Only where the ranks have met through a courier.
    pub network: Option<Arc<dyn Network>>,
}

impl Seat {
    /// The network, if the peer's memory can only be written through it.
    #[inline]
    pub fn network_to(&self, peer: Rank) -> Option<&dyn Network> {
        self.network.as_deref().filter(|_| self.members.is_remote(&self.layout, self.rank, peer))
    }

    pub fn own(&self) -> Peer {
        self.peers.get(self.rank as usize).copied().unwrap_or_default()
    }
}

pub const MAX_FLAT_RANKS: usize = 8;

/// One operation's plans, made once and cached.
#[derive(Debug)]
pub struct Routine {
    pub operation: Operation,
    pub algorithm: &'static str,
    /// A simulated library's name for how bytes travel, where it is not the plan's path.
    pub protocol: Option<&'static str>,
    pub mailboxes: Mailboxes,
    pub reduction: Reduction,
    pub plan: Plan,
    /// What all ranks run instead of a direct plan when one of them has not exposed its buffers.
    pub fallback: Option<Plan>,
    /// The device's own form of the plans.
    pub compiled: OnceLock<Box<dyn Any + Send + Sync>>,
}

impl Routine {
    /// The fallback if that is wanted and there is one.
    pub fn plan_for(&self, falls_back: bool) -> &Plan {
        self.fallback.as_ref().filter(|_| falls_back).unwrap_or(&self.plan)
    }

    /// Whether a few ranks all greet each other and then take one round of steps for each tile.
    /// A GPU runs such plans from lists of operands, which is quicker than interpreting them.
    pub fn is_flat(&self, ranks: u32) -> bool {
        let is_straight = |plan: &Plan| {
            let [program] = &plan.programs[..] else { return false };
            program.phases.len() <= 1
                && program.phases.iter().flatten().all(|body| body.rounds == 1)
                && program.greeted(plan.rank, 0).count() + 1 == ranks as usize
        };
        (2..=MAX_FLAT_RANKS).contains(&(ranks as usize))
            && self.mailboxes == Mailboxes::Collective
            && [&self.plan].into_iter().chain(&self.fallback).all(is_straight)
    }
}

/// For each rank, the addresses at which it sees this one's input and output.
pub type Views = Arc<[[Address; 2]]>;

/// A routine with the arguments of one call.
#[derive(Clone, Debug)]
pub struct Job {
    pub routine: Arc<Routine>,
    pub input: Address,
    pub output: Address,
    /// Whether peers may address the two buffers.
    pub exposed: bool,
    /// Set if the buffers are lent.
    pub views: Option<Views>,
    pub partner: Rank,
    pub reduction: Reduction,
}

impl Job {
    /// The input and the output, as `peer` addresses them.
    pub fn buffers_for(&self, peer: Rank) -> [Address; 2] {
        self.views.as_ref().map_or([self.input, self.output], |views| views[peer as usize])
    }

    /// Between processes most buffers are not lent, so such a rank greets with its slab at once. All
    /// ranks greet again only if they differ.
    pub fn starts_with_fallback(&self, seat: &Seat) -> bool {
        let Routine { fallback, mailboxes, .. } = &*self.routine;
        let is_collective = *mailboxes == Mailboxes::Collective;
        !self.exposed && is_collective && fallback.is_some() && !seat.members.topology.one_process
    }
}

/// Jobs that run side by side: one collective, or a group's sends and receives.
#[derive(Clone, Copy, Debug)]
pub struct Launch<'a> {
    pub seat: &'a Arc<Seat>,
    pub jobs: &'a [Job],
    /// The caller's mark, reported back if the launch fails.
    pub tag: u64,
    /// The most thread blocks that the program allows it. Each job still gets one.
    pub max_blocks: u32,
}

/// A launch that a queue or a graph keeps.
#[derive(Clone, Debug)]
pub struct HeldLaunch {
    seat: Arc<Seat>,
    jobs: Arc<[Job]>,
    tag: u64,
    max_blocks: u32,
}

impl HeldLaunch {
    pub fn borrow(&self) -> Launch<'_> {
        Launch { seat: &self.seat, jobs: &self.jobs, tag: self.tag, max_blocks: self.max_blocks }
    }
}

impl Launch<'_> {
    pub fn hold(&self) -> HeldLaunch {
        HeldLaunch {
            seat: self.seat.clone(),
            jobs: self.jobs.into(),
            tag: self.tag,
            max_blocks: self.max_blocks,
        }
    }

    /// How many lanes `job` gets when the launch may have about `lanes`. With fewer lanes than
    /// channels, each runs several channels one after another.
    pub fn lanes_for(&self, job: &Job, lanes: u32) -> u32 {
        (lanes.min(self.max_blocks) / self.jobs.len() as u32).clamp(1, job.routine.plan.channels)
    }
}
