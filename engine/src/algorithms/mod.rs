//! Algorithms: pure functions from an operation, a topology and a rank to that rank's plan.

mod flat;
mod halving;
mod hierarchical;
mod one_shot;
mod pairwise;
pub mod point_to_point;
pub mod relay;
pub mod ring;
pub mod tree;
mod two_shot;

use crate::operation::{Collective, Operation};
use crate::plan::{Builder, Cut, Index, Path, Peers, Plan, Program, Tiling, WINDOW};
use crate::topology::Topology;
use crate::units::{KIB, MIB};
use crate::{Rank, named_enum};

/// The least share of a part that is worth a channel of its own.
pub(crate) const CHANNEL_GRAIN: u64 = 4 * KIB;
/// What a GPU's block folds in one pass. A staged chunk that is a little more takes a whole pass more.
const PASS: u64 = 16 * KIB;
/// The bytes a second that one channel takes through all steps within a node. Set in the simulator.
const STRIPE_RATE: f64 = 10e9;
/// The direct path needs no chunks, but a bound on them lets a channel's neighbours take turns.
const DIRECT_CHUNK: u64 = MIB;

named_enum! {
    /// The ways to carry a collective out.
    Algorithm, "algorithm" {
        /// Every contribution goes straight to the ranks that need it.
        OneShot = "one-shot",
        /// Each rank computes one part of the result and hands it to the others.
        TwoShot = "two-shot",
        /// Parts travel around a ring.
        Ring = "ring",
        /// Up and down two complementary binary trees.
        Tree = "tree",
        /// Recursive halving, then recursive doubling.
        HalvingDoubling = "halving-doubling",
        /// Rounds in which ranks exchange blocks in pairs.
        Pairwise = "pairwise",
        /// Two-shot inside each node, and a ring across nodes for each local rank.
        Hierarchical = "hierarchical",
    }
}

/// What a communicator has to work with.
#[derive(Clone, Copy, Debug)]
pub struct Resources {
    /// At least 2, for the double tree.
    pub channels: u32,
    pub slab_bytes: u64,
    pub inbox_channels: u32,
    pub inbox_bytes: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    pub operation: Operation,
    pub topology: &'a Topology,
    pub rank: Rank,
    pub path: Path,
    pub resources: Resources,
    /// Whether the plan may be fitted to the network, with fewer channels or a wider tree. A fallback
    /// may not: it has the channels of its direct plan.
    pub fits_network: bool,
}

/// What each algorithm's file provides.
pub(crate) struct Definition {
    /// Estimated seconds, or `None` where the algorithm does not apply.
    cost: fn(&Operation, &Topology) -> Option<f64>,
    plan: fn(&Request) -> Plan,
}

impl Algorithm {
    fn definition(self) -> Definition {
        match self {
            Self::OneShot => one_shot::DEFINITION,
            Self::TwoShot => two_shot::DEFINITION,
            Self::Ring => ring::DEFINITION,
            Self::Tree => tree::DEFINITION,
            Self::HalvingDoubling => halving::DEFINITION,
            Self::Pairwise => pairwise::DEFINITION,
            Self::Hierarchical => hierarchical::DEFINITION,
        }
    }

    /// Estimated seconds, or `None` where the algorithm does not apply.
    pub fn cost(self, operation: &Operation, topology: &Topology) -> Option<f64> {
        (self.definition().cost)(&as_planned(operation), topology)
    }

    /// Whether the algorithm can take `path`, given that it applies.
    pub fn can_take(self, path: Path, operation: &Operation, ranks: u32, has: &Resources) -> bool {
        let one_round = self == Self::OneShot
            || self == Self::Pairwise && pairwise::is_one_round(operation, ranks);
        let capacity = u64::from(has.inbox_channels) * has.inbox_bytes;
        match path {
            Path::Staged => true,
            Path::Packet => one_round && capacity > 0 && operation.block_bytes() <= capacity,
            // In place, a one-shot reduction would overwrite an input that peers still read.
            Path::Direct if self == Self::OneShot => operation.collective.blocks(2) > 1,
            Path::Direct => one_round || self == Self::TwoShot,
        }
    }

    /// Whether sums of several ranks are stored, and so rounded, on the way.
    pub fn rounds_partial_sums(self) -> bool {
        !matches!(self, Self::OneShot | Self::TwoShot)
    }

    pub fn plan(self, request: &Request) -> Plan {
        (self.definition().plan)(&Request { operation: as_planned(&request.operation), ..*request })
    }
}

/// A barrier is an all-reduce of nothing.
fn as_planned(operation: &Operation) -> Operation {
    match operation.collective {
        Collective::Barrier => Operation { collective: Collective::AllReduce, ..*operation },
        _ => *operation,
    }
}

impl Request<'_> {
    fn ranks(&self) -> u32 {
        self.topology.ranks
    }

    /// Blocks where the collective has them; otherwise its one buffer in `parts`.
    pub fn cut(&self, parts: u32) -> Cut {
        let bytes = self.operation.block_bytes();
        match self.operation.collective.blocks(self.ranks()) {
            1 => Cut::Split { bytes, parts },
            parts => Cut::Blocks { bytes, parts },
        }
    }

    /// Ranks that disagree may pick different algorithms, so all greet their two neighbours.
    pub fn finish(&self, mut program: Builder) -> Program {
        if self.operation.collective != Collective::SendRecv {
            program.greet(Peers::one((self.rank + 1) % self.ranks()));
            program.greet(Peers::one((self.rank + self.ranks() - 1) % self.ranks()));
        }
        program.finish()
    }

    /// Each stripe sends messages of its own, so across nodes `n` of them take about
    /// `n × message_time + work / n`.
    fn worthwhile_stripes(&self, cut: Cut) -> u64 {
        let Topology { nodes, team, links, .. } = *self.topology;
        if nodes == 1 || !self.fits_network || self.path != Path::Staged {
            return u64::MAX;
        }
        let bytes_a_message = match cut {
            // Halving moves all parts, in a logarithmic number of messages.
            Cut::Tiles { bytes, parts } => bytes / u64::from(parts.ilog2().max(1)),
            _ => cut.part_bytes() * u64::from(team),
        };
        ((bytes_a_message as f64 / STRIPE_RATE / links.message_time).sqrt() as u64).max(1)
    }

    /// Makes a plan of programs that share tiles and hold up to `chunks` chunks in a slab.
    pub fn assemble(&self, cut: Cut, chunks: u32, programs: Vec<Builder>) -> Plan {
        let has = self.resources;
        let channels_per_stripe = programs.len() as u32;
        let (channels, grain, max_chunk) = match self.path {
            Path::Packet => (has.inbox_channels, has.inbox_bytes, has.inbox_bytes),
            Path::Direct => (has.channels, CHANNEL_GRAIN, DIRECT_CHUNK),
            Path::Staged => {
                let room = has.slab_bytes / u64::from(chunks);
                (has.channels, CHANNEL_GRAIN, if room < PASS { room } else { room - room % PASS })
            }
        };
        let most = u64::from(channels / channels_per_stripe).min(self.worthwhile_stripes(cut));
        let stripes = cut.part_bytes().div_ceil(grain).clamp(1, most) as u32;
        Plan {
            rank: self.rank,
            path: self.path,
            tiling: Tiling::new(cut, stripes, max_chunk),
            programs: programs.into_iter().map(|program| self.finish(program)).collect(),
            channels: stripes * channels_per_stripe,
            channels_per_stripe,
            window: WINDOW,
        }
    }
}

/// A rank's place among equal teams of consecutive ranks. Ranks at the same seat form a rail.
#[derive(Clone, Copy)]
pub struct Grid {
    teams: u32,
    size: u32,
    team: u32,
    seat: u32,
    /// A seat whose rail carries nothing.
    idle_seat: Option<u32>,
}

impl Grid {
    pub fn new(request: &Request, size: u32) -> Self {
        Self {
            teams: request.ranks() / size,
            size,
            team: request.rank / size,
            seat: request.rank % size,
            idle_seat: None,
        }
    }

    fn members(self) -> Peers {
        Peers::range(self.team * self.size, self.size)
    }

    /// The members whose rails are used.
    fn relays(self) -> Peers {
        let Some(idle) = self.idle_seat else { return self.members() };
        let seats = Index::cycle(i64::from(idle) + 1, 0, self.size).across_members();
        Peers { rank: Index { base: self.team * self.size, ..seats }, count: self.size - 1 }
    }

    /// This rank's place among them.
    fn relay_number(self) -> Option<u32> {
        self.idle_seat.map_or(Some(self.seat), |idle| {
            ((self.seat + self.size - idle) % self.size).checked_sub(1)
        })
    }

    /// The rank at this seat in `team`, counted round the ring of teams.
    fn rail(self, team: u32) -> Peers {
        Peers::one(team % self.teams * self.size + self.seat)
    }

    /// Slots for messages from team mates, if they send any.
    fn mates(self, used: bool) -> u32 {
        if used { self.size - 1 } else { 0 }
    }

    /// A builder that has greeted the team.
    fn builder(self, request: &Request, slots: crate::plan::Slots) -> Builder {
        let mut builder = Builder::new(request.rank, request.path, slots);
        builder.greet(self.members());
        builder
    }
}
