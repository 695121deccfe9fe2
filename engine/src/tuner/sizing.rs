//! Ringwright's choice of how many channels and how much memory a communicator gets.

use ringwright_types::units::{KIB, MIB};

use crate::algorithms::Resources;
use crate::config::MAX_CHANNELS;
use crate::protocol::layout::{POOL_UNIT, SIGNAL_PAD_BYTES};
use crate::protocol::{CommLayout, CommTopology, MemoryKind};

/// LL is for communicators small enough that a block has a thread for each word and peer.
pub const MAX_LL_RANKS: u32 = 8;
/// The payload of one LL buffer.
pub const LL_BUFFER_BYTES: u64 = KIB;
/// The most sends and receives in one batch.
pub const MAX_P2P_BATCH: u32 = 16;
/// LL buffers over all channels and senders. With its scratch, they keep a comm buffer in 1 MiB.
const LL_BUFFERS: u32 = 96;
const MIN_SCRATCH: u64 = POOL_UNIT / 16;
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
pub fn layout(comm_topology: &CommTopology, retries: u32) -> Option<CommLayout> {
    let ranks = comm_topology.topology.ranks;
    let channels = channels(comm_topology);
    let scratch_bytes = scratch_bytes(comm_topology, channels);
    if retries > 0 && scratch_bytes >> (retries - 1) <= MIN_SCRATCH {
        return None;
    }
    let channels = (channels >> retries).max(2);
    let ll_channels = if ranks <= MAX_LL_RANKS { LL_BUFFERS / (ranks - 1).max(1) } else { 0 };
    let p2p_channels = if ranks <= 16 { (256 / ranks).max(32) } else { 4 };
    let p2p_batch_size = resident_share(comm_topology).unwrap_or(MAX_P2P_BATCH);
    Some(CommLayout {
        ranks,
        resources: Resources {
            channels,
            scratch_bytes: scratch_bytes >> retries,
            ll_channels: (ll_channels >> retries).min(channels),
            ll_bytes: LL_BUFFER_BYTES,
        },
        p2p_channels: p2p_channels.min(channels),
        p2p_batch_size: p2p_batch_size
            .min(comm_topology.options.max_blocks)
            .clamp(2, MAX_P2P_BATCH),
        signal_pad_bytes: SIGNAL_PAD_BYTES,
        memory_kind: MemoryKind::Device,
        over_network: false,
        work_queue: None,
    })
}

/// The channels that each rank of a device can have resident at once.
fn resident_share(comm_topology: &CommTopology) -> Option<u32> {
    Some(comm_topology.resident_channels? / comm_topology.topology.ranks_per_device)
}

fn channels(comm_topology: &CommTopology) -> u32 {
    let topology = &comm_topology.topology;
    let wanted = if comm_topology.time_sliced {
        HOST_DRIVEN_CHANNELS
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
fn scratch_bytes(comm_topology: &CommTopology, channels: u32) -> u64 {
    let topology = &comm_topology.topology;
    // Time-sliced ranks are processes, and each process has a pool.
    let ranks_per_pool = if comm_topology.time_sliced { 1 } else { topology.ranks_per_device };
    let units = DEFAULT_POOL_UNITS / u64::from(channels * ranks_per_pool);
    let has_ll_kernels = topology.ranks <= MAX_LL_RANKS && !comm_topology.time_sliced;
    let most_units = if has_ll_kernels { 2 } else { 8 };
    POOL_UNIT << units.clamp(1, most_units).ilog2()
}
