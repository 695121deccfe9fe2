//! Ringwright's choice of how many channels and how much memory a communicator gets.

use ringwright_types::units::{KIB, MIB};

use super::LayoutRequest;
use crate::algorithms::Resources;
use crate::config::MAX_CHANNELS;
use crate::protocol::layout::POOL_UNIT;
use crate::protocol::{CommLayout, CommTopology, MAX_FLAT_RANKS, MemoryKind};
use crate::topology::Links;

/// LL is for communicators small enough that a block has a thread for each word and peer.
pub const MAX_LL_RANKS: u32 = 8;
/// The payload of an LL buffer for which a thread carries one word.
pub const LL_BUFFER_BYTES: u64 = KIB;
/// The most words that a thread carries for a wider one.
pub const WIDE_LL_WORDS: u32 = 4;
/// Few LL buffers are widened until they have this much together.
const WIDENED_LL_BYTES: u64 = 64 * KIB;
/// The most sends and receives in one batch.
pub const MAX_P2P_BATCH: u32 = 16;
/// LL buffers over all channels and senders.
const LL_BUFFERS: u32 = 96;
/// In host memory, every thread that polls an LL buffer takes a trip over PCIe, one after another.
const HOST_LL_BUFFERS: u32 = 2;
const MIN_SCRATCH: u64 = POOL_UNIT / 16;
/// Scratch gives way to the rest of a comm buffer, so that all of it fits in this.
const MAX_COMM_BUFFER: u64 = 2 * MIB;
/// Inboxes give way so that the comm buffer of a node's few ranks fits in this.
const SMALL_COMM_BUFFER: u64 = MIB;
/// With this few channels, each must be busy all the time, and its peers' signals take microseconds.
const BUSY_CHANNELS: u32 = 8;
/// The scratch of up to [`BUSY_CHANNELS`], for which the inboxes give way. It divides into whole
/// pieces for the slots of 4 and of 8 ranks.
const DEEP_SCRATCH: u64 = 672 * KIB;
/// The eager sends of all local peers, one from each, take about this much.
const EAGER_BYTES_OF_ALL: u64 = 32 * KIB;
/// The bytes a second that a channel moves through a network, with its waits.
const NETWORK_CHANNEL_RATE: f64 = 6.25e9;
/// The signal pads that a comm buffer may have before it gets fewer channels.
const SIGNAL_PADS: u32 = 16_384;
/// That bound leaves a communicator at least this many channels.
const FEW_CHANNELS: u32 = 16;
/// Host-driven execution splits copies over all workers, and more channels keep those busy. With
/// the largest scratch buffers, these fill the default pool.
const HOST_DRIVEN_CHANNELS: u32 = 33;
/// The units of the default pool that channels can claim.
const DEFAULT_POOL_UNITS: u64 = 64 * MIB / POOL_UNIT - 1;

/// Each retry halves the channels and the scratch.
pub fn layout(comm_topology: &CommTopology, request: LayoutRequest) -> Option<CommLayout> {
    let LayoutRequest { retries, memory_kind, network } = request;
    let ranks = comm_topology.topology.ranks;
    let channels = channels(comm_topology, network.is_some());
    let scratch_bytes = scratch_bytes(comm_topology, channels, request);
    // Send slots take as much again.
    let min_scratch = if network.is_some() { 2 * MIN_SCRATCH } else { MIN_SCRATCH };
    if retries > 0 && scratch_bytes >> retries < min_scratch {
        return None;
    }
    let channels = (channels >> retries).max(2);
    let p2p_channels = match ranks {
        0..=8 => 256 / ranks,
        9..=16 if network.is_none() => 32,
        9..=16 => 8,
        _ => 4,
    };
    let p2p_batch_size = resident_share(comm_topology).unwrap_or(MAX_P2P_BATCH);
    let ll_channels = (ll_channels(comm_topology, request) >> retries).min(channels);
    let mut layout = CommLayout {
        ranks,
        resources: Resources {
            channels,
            is_sequential: comm_topology.memory_is_host && comm_topology.work_queue().is_none(),
            scratch_bytes: scratch_bytes >> retries,
            overlaps_steps: overlaps_steps(comm_topology, request),
            ll_channels,
            ll_bytes: ll_bytes(ranks, ll_channels, request),
            eager_bytes: eager_bytes(ranks, retries),
            network,
        },
        p2p_channels: p2p_channels.min(channels),
        p2p_batch_size: p2p_batch_size
            .min(comm_topology.options.max_blocks)
            .clamp(2, MAX_P2P_BATCH),
        inboxes: if network.is_some() { comm_topology.widest_node } else { ranks },
        inbox_entries: if ranks <= 64 && retries < 2 { 8 } else { 4 },
        memory_kind,
        over_network: false,
        work_queue: None,
        has_multicast: false,
    };
    // A time-sliced GPU has its comm buffer in host memory, and pays a time slice for each chunk.
    if !comm_topology.time_sliced {
        let room = MAX_COMM_BUFFER.saturating_sub(layout.scratch()).max(2 * POOL_UNIT);
        layout.resources.scratch_bytes = layout.resources.scratch_bytes.min(room - room % KIB);
    }
    let is_small = ranks <= MAX_LL_RANKS && network.is_none() && !comm_topology.time_sliced;
    while is_small && layout.bytes() > SMALL_COMM_BUFFER && layout.resources.eager_bytes > KIB {
        layout.resources.eager_bytes /= 2;
    }
    Some(layout)
}

/// Reads over PCIe are slow, and its rate needs no deep pipeline.
fn overlaps_steps(comm_topology: &CommTopology, request: LayoutRequest) -> bool {
    let topology = &comm_topology.topology;
    !has_ll_buffers_on_host(request)
        && topology.ranks as usize <= MAX_FLAT_RANKS
        && !comm_topology.memory_is_host
        && comm_topology.work_queue().is_none()
        && topology.links.all_pairs_rate > Links::PCIE.all_pairs_rate
}

fn has_ll_buffers_on_host(request: LayoutRequest) -> bool {
    request.memory_kind == MemoryKind::Host || request.network.is_some()
}

/// The most threads that an LL block has for each rank.
pub fn ll_row_threads(ranks: u32) -> u32 {
    MAX_LL_RANKS / ranks.next_power_of_two() * (LL_BUFFER_BYTES / 8) as u32
}

fn ll_bytes(ranks: u32, ll_channels: u32, request: LayoutRequest) -> u64 {
    let buffers = u64::from(ll_channels * (ranks - 1));
    if buffers == 0 || request.retries > 0 || has_ll_buffers_on_host(request) {
        return LL_BUFFER_BYTES;
    }
    let widest = u64::from(ll_row_threads(ranks) * WIDE_LL_WORDS * 8);
    (WIDENED_LL_BYTES / buffers / KIB * KIB).clamp(LL_BUFFER_BYTES, widest)
}

fn ll_channels(comm_topology: &CommTopology, request: LayoutRequest) -> u32 {
    let ranks = comm_topology.topology.ranks;
    if has_ll_buffers_on_host(request) || ranks > MAX_LL_RANKS {
        host_ll_channels(ranks)
    } else {
        LL_BUFFERS / (ranks - 1).max(1)
    }
}

/// The LL channels of a communicator whose LL buffers are in host memory.
pub fn host_ll_channels(ranks: u32) -> u32 {
    if ranks > MAX_LL_RANKS { 0 } else { (HOST_LL_BUFFERS / (ranks - 1).max(1)).max(1) }
}

fn eager_bytes(ranks: u32, retries: u32) -> u64 {
    let share = EAGER_BYTES_OF_ALL / u64::from(ranks.next_power_of_two());
    (share >> retries).clamp(KIB, 16 * KIB)
}

/// The channels that each rank of a device can have resident at once.
fn resident_share(comm_topology: &CommTopology) -> Option<u32> {
    Some(comm_topology.resident_channels? / comm_topology.topology.ranks_per_device)
}

fn channels(comm_topology: &CommTopology, has_network: bool) -> u32 {
    let topology = &comm_topology.topology;
    let wanted = if comm_topology.time_sliced {
        HOST_DRIVEN_CHANNELS
    } else if has_network && topology.by_position().ranks_per_node == 1 {
        // All traffic goes through the NIC, which few channels fill.
        let filling = (topology.links.network_rate / NETWORK_CHANNEL_RATE).ceil() as u32;
        filling.max(8).min(comm_topology.channels)
    } else if topology.ranks_per_device > 1 {
        // Ranks that share a device have no link to fill, and are bound by its multiprocessors.
        resident_share(comm_topology).unwrap_or(comm_topology.channels)
    } else {
        comm_topology.channels
    };
    wanted
        .min(comm_topology.settings.max_channels.unwrap_or(MAX_CHANNELS))
        .min(comm_topology.options.max_blocks)
        .min((SIGNAL_PADS / topology.ranks).max(FEW_CHANNELS))
        .clamp(2, MAX_CHANNELS)
}

/// The size at which the default pool has a scratch buffer for each channel that shares it.
fn scratch_bytes(comm_topology: &CommTopology, channels: u32, request: LayoutRequest) -> u64 {
    let topology = &comm_topology.topology;
    // Time-sliced ranks are processes, and each process has a pool.
    let ranks_per_pool = if comm_topology.time_sliced { 1 } else { topology.ranks_per_device };
    let units = DEFAULT_POOL_UNITS / u64::from(channels * ranks_per_pool);
    let has_ll_kernels =
        topology.ranks <= MAX_LL_RANKS && !comm_topology.time_sliced && request.network.is_none();
    let is_busy = topology.ranks > 2 && channels <= BUSY_CHANNELS;
    if is_busy && overlaps_steps(comm_topology, request) {
        return DEEP_SCRATCH;
    }
    let most_units = if has_ll_kernels { 2 } else { 8 };
    POOL_UNIT << units.clamp(1, most_units).ilog2()
}
