//! What an algorithm is asked to plan, and the steps from its programs to a plan: channels, chunks
//! and send slots.

use ringwright_types::Rank;
use ringwright_types::operation::{Collective, Operation};
use ringwright_types::units::{KIB, MIB};

use super::traffic::Traffic;
use crate::plan::{
    Builder, CHANNEL_GRAIN, Chunking, LocalSlots, MAX_PIPELINE_DEPTH, Opening, Peers, Plan,
    Program, Protocol, SendSlots, Sharding, SlotCounts, Slots,
};
use crate::protocol::proxy::{INLINE_BYTES, NetworkMemory};
use crate::topology::Topology;
use crate::tuner::LL_BUFFER_BYTES;

/// What a GPU's block reduces in one pass. A staged chunk that is a little more takes a whole pass more.
const PASS: u64 = 16 * KIB;
/// The bytes a second that one channel takes through all steps within a node. Set in the simulator.
const CHANNEL_GROUP_RATE: f64 = 10e9;
/// From this size on, a part of a pass costs less than the network gains by a larger chunk.
const LARGE_CHUNK: u64 = 4 * PASS;
/// From this much of a shard for each channel, a pulled result saves more than its exit barrier costs.
const LEAST_PULLED_BYTES: u64 = 16 * KIB;
/// What a warp copies at a time when steps overlap.
const PIECE: u64 = 8 * KIB;
/// More blocks than this on one GPU are bound by its memory, and their scratch outgrows its cache.
const MANY_BLOCKS: u32 = 64;
/// What a long message uses of each scratch buffer beyond [`MANY_BLOCKS`]. Measured on an H200.
const CACHED_SCRATCH: u64 = 160 * KIB;
/// The direct path needs no chunks, but a bound on them lets a channel's neighbours alternate.
const DIRECT_CHUNK: u64 = MIB;

/// What a communicator has to work with.
#[derive(Clone, Copy, Debug)]
pub struct Resources {
    /// At least 2, for the double tree.
    pub channels: u32,
    /// Whether one thread runs the channels one after another, as on the host.
    pub is_sequential: bool,
    pub scratch_bytes: u64,
    /// Whether kernels run flat plans over fast links, where they overlap steps and may read a peer's
    /// scratch.
    pub overlaps_steps: bool,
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
    /// Whether the plan may be fitted to the network, with fewer channels or another shape of tree. A
    /// fallback may not: it has the channels of its direct plan.
    pub fits_network: bool,
}

impl PlanRequest<'_> {
    pub(super) fn ranks(&self) -> u32 {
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

    /// The slots of a flat plan in which a result of `shards` goes to `readers` other ranks.
    ///
    /// A GPU's block is bound by its stores, and a pulled result takes one instead of one for each
    /// reader. It also takes an exit barrier, which a small message does not repay.
    pub(super) fn flat_slots(&self, shards: u32, readers: u32) -> LocalSlots {
        let share = self.sharding(shards).shard_bytes() / u64::from(self.resources.channels);
        let pays = self.resources.overlaps_steps && share >= LEAST_PULLED_BYTES;
        if self.protocol == Protocol::Staged && readers > 1 && pays {
            LocalSlots::PulledResults
        } else {
            LocalSlots::Pipelined
        }
    }

    /// What a flat plan of `shards` needs of a scratch buffer.
    ///
    /// A GPU's block has a whole chunk in flight at once. With only two slots it would then wait for
    /// each signal, so a message that goes round the slots has more and smaller ones.
    pub(super) fn flat_counts(&self, slots: Slots, shards: u32) -> SlotCounts {
        let share = self.sharding(shards).shard_bytes() / u64::from(self.resources.channels);
        let is_long = share > self.largest_chunk(slots.counts());
        if self.protocol == Protocol::Staged && self.resources.overlaps_steps && is_long {
            slots.counts_at_depth(MAX_PIPELINE_DEPTH)
        } else {
            slots.counts()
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

    /// The same request, with no more channels than this traffic repays.
    pub(super) fn limited_to(&self, traffic: &Traffic, channels_per_group: u32) -> Self {
        if !self.fits_network {
            return *self;
        }
        let groups = traffic.channel_groups(&self.topology.links);
        let channels = groups.saturating_mul(channels_per_group).min(self.resources.channels);
        Self { resources: Resources { channels, ..self.resources }, fits_network: false, ..*self }
    }

    /// Whether these slots make the chunks so small that the NIC would be bound by their number.
    pub(super) fn needs_larger_chunks(
        &self,
        sharding: Sharding,
        slots: SlotCounts,
        channels_per_group: u32,
    ) -> bool {
        let links = &self.topology.links;
        let message_time = self.largest_chunk(slots) as f64 / links.network_rate;
        self.resources.network.is_some()
            && message_time < 2.0 * links.message_time
            && !self.has_one_chunk_a_group(sharding, slots, channels_per_group)
    }

    pub(super) fn has_one_chunk_a_group(
        &self,
        sharding: Sharding,
        slots: SlotCounts,
        channels_per_group: u32,
    ) -> bool {
        let groups = self.channel_groups(sharding, slots, channels_per_group);
        sharding.shard_bytes().div_ceil(groups.into()).next_multiple_of(128)
            <= self.largest_chunk(slots)
    }

    fn largest_chunk(&self, slots: SlotCounts) -> u64 {
        match self.protocol {
            Protocol::Ll => self.resources.ll_bytes,
            Protocol::Direct => DIRECT_CHUNK,
            Protocol::Staged => {
                let room = self.usable_scratch(slots) / self.scratch_chunks(slots);
                let is_sent = self.resources.network.is_some();
                if self.resources.overlaps_steps && room > PIECE {
                    // A warp takes as long for a small rest as for a whole piece.
                    room - room % if room % PIECE < PIECE / 2 { PIECE } else { KIB }
                } else if room < PASS || is_sent && room > LARGE_CHUNK {
                    room
                } else {
                    room - room % PASS
                }
            }
        }
    }

    fn usable_scratch(&self, slots: SlotCounts) -> u64 {
        let Resources { channels, scratch_bytes, overlaps_steps, .. } = self.resources;
        let sharing = self.topology.ranks_per_device;
        let is_bound_by_memory = overlaps_steps && sharing > 1 && sharing * channels > MANY_BLOCKS;
        let share = self.sharding(self.ranks()).shard_bytes() / u64::from(channels);
        let is_long = slots.pipeline_depth == MAX_PIPELINE_DEPTH && share > CACHED_SCRATCH / 2;
        if is_bound_by_memory && is_long {
            scratch_bytes.min(CACHED_SCRATCH)
        } else {
            scratch_bytes
        }
    }

    fn channel_groups(
        &self,
        sharding: Sharding,
        slots: SlotCounts,
        channels_per_group: u32,
    ) -> u32 {
        let has = self.resources;
        let (channels, grain) = match self.protocol {
            Protocol::Ll => (has.ll_channels, has.ll_bytes.min(LL_BUFFER_BYTES)),
            Protocol::Direct | Protocol::Staged => {
                (has.channels, CHANNEL_GRAIN / u64::from(slots.joined))
            }
        };
        // A further channel would only add a handshake's trip through the network.
        if has.is_sequential && has.network.is_some() && self.protocol != Protocol::Ll {
            return 1;
        }
        let most =
            u64::from(channels / channels_per_group).min(self.worthwhile_channel_groups(sharding));
        sharding.shard_bytes().div_ceil(grain).clamp(1, most) as u32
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
        let channels_per_group = programs.len() as u32;
        let programs = programs.into_iter().map(|program| self.finish(program)).collect();
        self.assemble_programs(sharding, slots, programs, channels_per_group)
    }

    pub(super) fn assemble_programs(
        &self,
        sharding: Sharding,
        slots: SlotCounts,
        programs: Vec<Program>,
        channels_per_group: u32,
    ) -> Plan {
        let groups = self.channel_groups(sharding, slots, channels_per_group);
        // Where the number of messages is the limit, that counts for more than even channels.
        let is_bound_by_messages = self.largest_chunk(slots) as f64 * f64::from(slots.joined)
            < self.topology.links.network_rate * self.topology.links.message_time
            && self.needs_larger_chunks(sharding, slots, channels_per_group);
        let even_among = if is_bound_by_messages { 1 } else { groups };
        let chunking = Chunking::new(sharding, even_among, self.largest_chunk(slots));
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
        u64::from(slots.received) + u64::from(sent) * slots.send_depth
    }

    fn send_slots(&self, slots: SlotCounts, chunk_bytes: u64) -> Option<SendSlots> {
        let memory = self.resources.network.filter(|_| self.protocol == Protocol::Staged)?;
        let scratch_bytes = self.resources.scratch_bytes;
        let host_bytes = memory.host_bytes(scratch_bytes);
        let fits_host = self.scratch_chunks(slots) * chunk_bytes <= host_bytes;
        let on_host = match memory {
            NetworkMemory::Scratch => false,
            NetworkMemory::ScratchOrHost => {
                fits_host && chunk_bytes * u64::from(slots.joined) <= INLINE_BYTES
            }
            NetworkMemory::Host => true,
        };
        let end = if on_host { host_bytes } else { scratch_bytes };
        let slot_bytes = chunk_bytes * u64::from(slots.sent_at_once);
        let depth = slots.send_depth;
        Some(SendSlots { offset: end - slot_bytes * depth, slot_bytes, depth, on_host })
    }
}
