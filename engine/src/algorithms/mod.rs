//! Algorithms: pure functions from an operation, a topology and a rank to that rank's plan.

mod flat;
mod halving;
mod hierarchical;
mod one_shot;
mod ordering;
mod pairwise;
pub mod point_to_point;
pub mod relay;
pub mod ring;
pub mod tree;
mod two_shot;

use ringwright_types::operation::{Collective, Operation};
use ringwright_types::units::{KIB, MIB};
use ringwright_types::{Rank, impl_names};

use crate::plan::{
    Builder, CHANNEL_GRAIN, Chunking, Index, Opening, Peers, Plan, Program, Protocol, SendSlots,
    Sharding, SlotCounts,
};
use crate::protocol::proxy::{INLINE_BYTES, NetworkMemory};
use crate::topology::Topology;

/// What a GPU's block reduces in one pass. A staged chunk that is a little more takes a whole pass more.
const PASS: u64 = 16 * KIB;
/// The bytes a second that one channel takes through all steps within a node. Set in the simulator.
const CHANNEL_GROUP_RATE: f64 = 10e9;
/// The direct path needs no chunks, but a bound on them lets a channel's neighbours alternate.
const DIRECT_CHUNK: u64 = MIB;

/// The ways to carry a collective out.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    serde::Serialize,
    serde::Deserialize
)]
#[derive(strum::Display, strum::EnumMessage, strum::VariantArray, strum::VariantNames)]
pub enum Algorithm {
    /// Every contribution goes straight to the ranks that need it.
    #[strum(to_string = "one-shot")]
    OneShot,
    /// Each rank computes one shard of the result and hands it to the others.
    #[strum(to_string = "two-shot")]
    TwoShot,
    /// Shards travel around a ring.
    #[strum(to_string = "ring")]
    Ring,
    /// Up and down two complementary binary trees.
    #[strum(to_string = "tree")]
    Tree,
    /// Recursive halving, then recursive doubling.
    #[strum(to_string = "halving-doubling")]
    HalvingDoubling,
    /// Rounds in which ranks exchange blocks in pairs.
    #[strum(to_string = "pairwise")]
    Pairwise,
    /// Two-shot inside each node, and a ring across nodes for each local rank.
    #[strum(to_string = "hierarchical")]
    Hierarchical,
}

impl_names!(Algorithm, "algorithm");

/// What a communicator has to work with.
#[derive(Clone, Copy, Debug)]
pub struct Resources {
    /// At least 2, for the double tree.
    pub channels: u32,
    pub scratch_bytes: u64,
    pub ll_channels: u32,
    pub ll_bytes: u64,
    /// The largest send that need not wait for its receive.
    pub eager_bytes: u64,
    /// It is set if some peers are remote.
    pub network: Option<NetworkMemory>,
}

#[derive(Clone, Copy, Debug)]
pub struct PlanRequest<'a> {
    pub operation: Operation,
    pub topology: &'a Topology,
    pub rank: Rank,
    pub protocol: Protocol,
    pub resources: Resources,
    /// Whether the plan may be fitted to the network, with fewer channels or a wider tree. A fallback
    /// may not: it has the channels of its direct plan.
    pub fits_network: bool,
}

/// What each algorithm's file provides.
pub(crate) struct Definition {
    /// Estimated seconds, or `None` where the algorithm does not apply.
    cost: fn(&Operation, &Topology) -> Option<f64>,
    plan: fn(&PlanRequest) -> Plan,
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
        let topology = if self.follows_order() { &topology.by_position() } else { topology };
        (self.definition().cost)(&as_planned(operation), topology)
    }

    /// The others have no neighbours that an order could bring closer.
    fn follows_order(self) -> bool {
        matches!(self, Self::Ring | Self::Tree | Self::Hierarchical)
    }

    /// Whether the algorithm can take `path`, given that it applies.
    pub fn supports(
        self,
        path: Protocol,
        operation: &Operation,
        ranks: u32,
        has: &Resources,
    ) -> bool {
        let one_round = self == Self::OneShot
            || self == Self::Pairwise && pairwise::is_one_round(operation, ranks);
        let capacity = u64::from(has.ll_channels) * has.ll_bytes;
        match path {
            Protocol::Staged => true,
            Protocol::Ll => one_round && capacity > 0 && operation.block_bytes() <= capacity,
            // In place, a one-shot reduction would overwrite an input that peers still read.
            Protocol::Direct if self == Self::OneShot => operation.collective.blocks(2) > 1,
            Protocol::Direct => one_round || self == Self::TwoShot,
        }
    }

    /// Whether sums of several ranks are stored, and so rounded, on the way.
    pub fn rounds_partial_sums(self) -> bool {
        !matches!(self, Self::OneShot | Self::TwoShot)
    }

    pub fn plan(self, request: &PlanRequest) -> Plan {
        let request = &PlanRequest { operation: as_planned(&request.operation), ..*request };
        let plan = self.definition().plan;
        if self.follows_order() { ordering::plan_in_order(request, plan) } else { plan(request) }
    }
}

/// A barrier is an all-reduce of nothing.
fn as_planned(operation: &Operation) -> Operation {
    match operation.collective {
        Collective::Barrier => Operation { collective: Collective::AllReduce, ..*operation },
        _ => *operation,
    }
}

impl PlanRequest<'_> {
    fn ranks(&self) -> u32 {
        self.topology.ranks
    }

    /// Blocks where the collective has them; otherwise its one buffer in `shards`.
    pub fn sharding(&self, shards: u32) -> Sharding {
        let bytes = self.operation.block_bytes();
        match self.operation.collective.blocks(self.ranks()) {
            1 => Sharding::Split { bytes, shards },
            shards => Sharding::Blocks { bytes, shards },
        }
    }

    /// Ranks that disagree may pick different algorithms, so all shake hands with their two neighbours.
    pub fn finish(&self, mut program: Builder) -> Program {
        if self.operation.collective != Collective::SendRecv {
            let position = self.topology.position_of(self.rank);
            for ahead in [1, self.ranks() - 1] {
                let neighbour = self.topology.rank_at((position + ahead) % self.ranks());
                program.handshake_with(Peers::one(neighbour));
            }
        }
        let opening = match (self.operation.collective, self.resources.network) {
            (Collective::SendRecv, _) | (_, None) => Opening::Plain,
            (_, Some(_)) => Opening::WithSendSlots,
        };
        program.finish(opening)
    }

    /// Each channel group sends messages of its own, so across nodes `n` of them take about
    /// `n × message_time + work / n`.
    fn worthwhile_channel_groups(&self, sharding: Sharding) -> u64 {
        let Topology { nodes, ranks_per_node, links, .. } = *self.topology;
        if nodes == 1 || !self.fits_network || self.protocol != Protocol::Staged {
            return u64::MAX;
        }
        let bytes_a_message = match sharding {
            // Halving moves all shards, in a logarithmic number of messages.
            Sharding::Interleaved { bytes, shards } => bytes / u64::from(shards.ilog2().max(1)),
            _ => sharding.shard_bytes() * u64::from(ranks_per_node),
        };
        ((bytes_a_message as f64 / CHANNEL_GROUP_RATE / links.message_time).sqrt() as u64).max(1)
    }

    /// Makes a plan of programs that share chunks.
    pub fn assemble(&self, sharding: Sharding, slots: SlotCounts, programs: Vec<Builder>) -> Plan {
        let programs = programs.into_iter().map(|program| self.finish(program)).collect();
        self.assemble_programs(sharding, slots, programs)
    }

    fn assemble_programs(
        &self,
        sharding: Sharding,
        slots: SlotCounts,
        programs: Vec<Program>,
    ) -> Plan {
        let has = self.resources;
        let channels_per_group = programs.len() as u32;
        let (channels, grain, max_chunk) = match self.protocol {
            Protocol::Ll => (has.ll_channels, has.ll_bytes, has.ll_bytes),
            Protocol::Direct => (has.channels, CHANNEL_GRAIN, DIRECT_CHUNK),
            Protocol::Staged => {
                let room = has.scratch_bytes / self.scratch_chunks(slots);
                (has.channels, CHANNEL_GRAIN, if room < PASS { room } else { room - room % PASS })
            }
        };
        let most =
            u64::from(channels / channels_per_group).min(self.worthwhile_channel_groups(sharding));
        let groups = sharding.shard_bytes().div_ceil(grain).clamp(1, most) as u32;
        let chunking = Chunking::new(sharding, groups, max_chunk);
        Plan {
            rank: self.rank,
            protocol: self.protocol,
            chunking,
            programs,
            channels: groups * channels_per_group,
            channels_per_group,
            pipeline_depth: slots.pipeline_depth,
            send_slots: self.send_slots(slots, chunking.chunk_bytes),
            order: None,
        }
    }

    /// The chunks that a scratch buffer must hold.
    fn scratch_chunks(&self, slots: SlotCounts) -> u64 {
        let sent = if self.resources.network.is_some() { slots.sent_at_once } else { 0 };
        u64::from(slots.received) + u64::from(sent) * slots.pipeline_depth
    }

    fn send_slots(&self, slots: SlotCounts, chunk_bytes: u64) -> Option<SendSlots> {
        let memory = self.resources.network.filter(|_| self.protocol == Protocol::Staged)?;
        let scratch_bytes = self.resources.scratch_bytes;
        let host_bytes = memory.host_bytes(scratch_bytes);
        let fits_host = self.scratch_chunks(slots) * chunk_bytes <= host_bytes;
        let on_host = match memory {
            NetworkMemory::Scratch => false,
            NetworkMemory::ScratchOrHost => fits_host && chunk_bytes <= INLINE_BYTES,
            NetworkMemory::Host => true,
        };
        let end = if on_host { host_bytes } else { scratch_bytes };
        let slot_bytes = chunk_bytes * u64::from(slots.sent_at_once);
        Some(SendSlots { offset: end - slot_bytes * slots.pipeline_depth, slot_bytes, on_host })
    }
}

/// A rank's place among equal nodes of consecutive ranks. Ranks with the same local rank form a rail.
#[derive(Clone, Copy)]
pub struct Grid {
    nodes: u32,
    ranks_per_node: u32,
    node: u32,
    local_rank: u32,
    /// A local rank whose rail carries nothing.
    idle_local_rank: Option<u32>,
}

impl Grid {
    pub fn new(request: &PlanRequest, size: u32) -> Self {
        Self {
            nodes: request.ranks() / size,
            ranks_per_node: size,
            node: request.rank / size,
            local_rank: request.rank % size,
            idle_local_rank: None,
        }
    }

    fn local_ranks(self) -> Peers {
        Peers::range(self.node * self.ranks_per_node, self.ranks_per_node)
    }

    /// The members whose rails are used.
    fn relays(self) -> Peers {
        let Some(idle) = self.idle_local_rank else { return self.local_ranks() };
        let local_ranks =
            Index::cycle(i64::from(idle) + 1, 0, self.ranks_per_node).across_members();
        Peers {
            rank: Index { base: self.node * self.ranks_per_node, ..local_ranks },
            count: self.ranks_per_node - 1,
        }
    }

    /// This rank's place among them.
    fn relay_number(self) -> Option<u32> {
        self.idle_local_rank.map_or(Some(self.local_rank), |idle| {
            ((self.local_rank + self.ranks_per_node - idle) % self.ranks_per_node).checked_sub(1)
        })
    }

    /// The rank with this local rank in `node`, counted round the ring of nodes.
    fn rail(self, node: u32) -> Peers {
        Peers::one(node % self.nodes * self.ranks_per_node + self.local_rank)
    }

    /// Slots for messages from local peers, if they send any.
    fn local_peer_slots(self, used: bool) -> u32 {
        if used { self.ranks_per_node - 1 } else { 0 }
    }

    /// A builder that has the local ranks in its handshake.
    fn builder(self, request: &PlanRequest, slots: crate::plan::Slots) -> Builder {
        let mut builder = Builder::new(request.rank, request.protocol, slots);
        builder.handshake_with(self.local_ranks());
        builder
    }
}
