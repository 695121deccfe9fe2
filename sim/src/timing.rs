//! What a step costs. Both fidelities use this, which is why they agree.
//!
//! A link serves chunks first come, first served. A move ends when all its links have served it,
//! and no sooner than the channel itself could move the bytes.

use ringwright_engine::algorithms::nvls;
use ringwright_engine::plan::{Actions, BufferKind, Plan, Protocol};
use ringwright_engine::protocol::proxy::INLINE_BYTES;
use ringwright_engine::protocol::{DevComm, ExecutionPlan, MemoryKind, PadSet};
use ringwright_engine::topology::PROXY_LATENCY;
use ringwright_types::Rank;

use crate::network::{Hop, LinkId, NicChoice, Routing, STEP_TIME, SimNetwork};
use crate::{Time, library};

/// A step of host-driven execution is a submission and its completion. Level Zero's has not been
/// measured, so this is the backend's own estimate.
const HOST_DRIVEN_STEP: Time = 20e-6;
/// How much more than its GPU's `channel_rate` a block moves if no barrier stops it. Measured on an
/// H200.
const OVERLAPPED_GAIN: f64 = 1.25;
/// What a proxy takes for each command, at each end.
const COMMAND_TIME: Time = 0.05e-6;
/// The bytes a second at which each proxy copies an inline put.
const INLINE_COPY_RATE: f64 = 10e9;
/// A kernel's first load from host memory takes this much longer than one from its own.
const HOST_READ_TIME: Time = 1.0e-6;

/// From the end of a kernel to the start of Ringwright's next. A GPU starts its ranks' kernels in
/// turn, and fetches the arguments of one that is not in a graph from the host.
pub fn launch_gap(ranks_per_gpu: u32, is_captured: bool) -> Time {
    let ranks = f64::from(ranks_per_gpu);
    0.25e-6 * ranks + if is_captured { 0.0 } else { 1.1e-6 + 0.9e-6 * ranks }
}

/// How a library's kernels treat the hardware. A profile keeps one with each plan.
#[derive(Clone, Copy, Debug)]
pub struct Wire {
    /// From the end of the previous kernel on the stream to the first step.
    pub launch: Time,
    pub step: Time,
    /// Added to each message that goes through a NIC.
    pub network_step: Time,
    /// The share of the network's latency that each message pays; less where several go at once.
    pub network_share: f64,
    /// Bytes on a node's own links, and on the network, for each byte of payload.
    pub inflation: [f64; 2],
    /// Multiplies that between a GPU and its NIC, where a protocol's small messages waste time.
    pub nic_inflation: f64,
    /// The payload that a channel moves. Without it, the GPU's memory rates are the limit.
    pub channel_rate: Option<f64>,
    /// The bytes of a chunk after which the receiver can start on it.
    pub slice: f64,
    /// Whether a staged channel's waits overlap its moves, so that only one chunk's take time.
    pub overlaps_steps: bool,
    /// Whether handshakes take time. Other libraries have none.
    pub has_handshake: bool,
    pub routing: Routing,
}

impl Wire {
    pub fn of(execution_plan: &ExecutionPlan, comm: &DevComm) -> Self {
        if let Some(wire) = execution_plan.compiled.get().and_then(|kept| kept.downcast_ref()) {
            return *wire;
        }
        let is_ll = execution_plan.plan.protocol == Protocol::Ll
            && execution_plan.pad_set == PadSet::Collective;
        let is_flat = execution_plan.is_flat(&comm.layout);
        let plan = &execution_plan.plan;
        let has_one_chunk_a_channel = plan.iterations(0) <= 1;
        let (launch, step) = match (is_ll, is_flat) {
            _ if comm.layout.work_queue.is_some() => (HOST_DRIVEN_STEP, HOST_DRIVEN_STEP),
            (true, _) => (0.9e-6, 0.1e-6),
            (_, true) if has_one_chunk_a_channel => (2.0e-6, 0.8e-6),
            (_, true) => (4.0e-6, 1.6e-6),
            _ => (5.5e-6, STEP_TIME),
        };
        Self {
            launch,
            step,
            network_step: if comm.layout.resources.network.is_some() { PROXY_LATENCY } else { 0.0 },
            network_share: 1.0,
            inflation: [if is_ll { 2.0 } else { 1.0 }; 2],
            nic_inflation: 1.0,
            channel_rate: None,
            slice: f64::INFINITY,
            overlaps_steps: is_flat
                && comm.layout.work_queue.is_none()
                && !execution_plan.uses_multicast(),
            has_handshake: true,
            routing: Routing {
                through_host: comm.layout.memory_kind == MemoryKind::Host,
                nic: NicChoice::Own,
                queue_pairs: 1,
            },
        }
    }
}

/// Rounds to about a picosecond, where sums are exact: what ties in one fidelity ties in the other.
pub fn on_grid(time: Time) -> Time {
    const TICKS: f64 = (1u64 << 40) as f64;
    (time * TICKS).round() / TICKS
}

pub fn gpu_of(comm: &DevComm, rank: Rank) -> u32 {
    comm.comm_topology.locations[rank as usize].device as u32
}

/// A step's needs, apart from its links.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    /// For which the channel itself is busy.
    pub channel: f32,
    pub overhead: f32,
    /// The share of the move after which the step's signals go out.
    pub lead: f32,
}

/// A link, the seconds for which a step needs it, and those for which it carries the step's bytes.
pub type Load = (LinkId, f32, f32);

/// Prices the steps of one rank.
pub struct Pricing<'a> {
    pub network: &'a SimNetwork,
    pub comm: &'a DevComm,
    pub wire: Wire,
}

impl Pricing<'_> {
    /// From a signal to its arrival.
    pub fn latency(&self, from: Rank, to: Rank) -> Time {
        let latency = match self.network.route(
            gpu_of(self.comm, from),
            gpu_of(self.comm, to),
            self.wire.routing,
            |_| {},
        ) {
            (latency, true) => latency * self.wire.network_share + self.wire.network_step,
            (latency, false) => latency,
        };
        on_grid(latency)
    }

    /// What a proxy adds to the handshakes of its rank's plan. It sends those of all channels to
    /// one peer together, and to one peer after another.
    pub fn handshake_delay(&self, plan: &Plan) -> Time {
        if self.comm.layout.resources.network.is_none() {
            return 0.0;
        }
        let sets = &plan.programs[0].handshake_sets;
        let peers: u32 = sets.iter().map(|set| set.count).sum();
        let local_peers = self.comm.comm_topology.topology.by_position().ranks_per_node;
        let remote_peers = peers.saturating_sub(local_peers).max(1);
        let commands = f64::from(remote_peers * plan.channels) * COMMAND_TIME;
        let of_other_channels = sets
            .iter()
            .filter(|set| set.rank.per_channel != 0)
            .map(|set| set.count * (plan.channels_per_group - 1));
        let messages = f64::from(remote_peers + of_other_channels.sum::<u32>() - 1)
            * self.network.cluster.network.kind.message_time;
        on_grid(commands.max(messages))
    }

    /// From the end of a put's transfer to its signal's arrival, and to its send slot being free.
    pub fn put_latencies(&self, plan: &Plan, to: Rank, bytes: u64) -> [Time; 2] {
        let kind = &self.network.cluster.network.kind;
        let signal = self.latency(plan.rank, to);
        let is_on_host = plan.send_slots.is_none_or(|slots| slots.on_host)
            || self.comm.layout.memory_kind == MemoryKind::Host;
        let latencies = if is_on_host && bytes <= INLINE_BYTES {
            let copy = bytes as f64 / INLINE_COPY_RATE;
            [signal + 2.0 * copy + HOST_READ_TIME, PROXY_LATENCY + copy]
        } else if kind.rdma {
            // The announcement, the receiver's request and the data each cross the network.
            let crossing = signal - PROXY_LATENCY;
            let arrival = signal + 2.0 * crossing + kind.bulk_latency;
            [arrival, arrival + crossing]
        } else {
            [signal + kind.bulk_latency, PROXY_LATENCY]
        };
        latencies.map(on_grid)
    }

    /// What a link carries when the switches reduce, against what it would if the GPUs read and wrote
    /// each other's buffers. All ranks do the same, so the saving is spread evenly over their routes.
    fn switch_weight(&self, gpu: u32) -> f64 {
        let ranks = self.comm.layout.ranks;
        let efficiency = library::nvls_efficiency(&self.network.node_type(gpu).gpu);
        nvls::link_share(ranks) / nvls::two_shot_link_share(ranks) / efficiency
    }

    /// Appends the step's loads.
    pub fn price(&self, plan: &Plan, actions: &Actions, loads: &mut Vec<Load>) -> Cost {
        let network = self.network;
        let wire = &self.wire;
        let own = gpu_of(self.comm, plan.rank);
        let first = loads.len();
        let mut payload = 0.0;
        let mut handled = 0.0;
        let mut longest = 0.0_f64;
        let mut read_latency = 0.0_f64;
        let mut leaves_node = false;
        let parts = f64::from(actions.joined_parts.max(1));
        for each in &actions.reduce_copies {
            let bytes = each.bytes as f64;
            let sources = actions.sources(each);
            let destinations = actions.destinations(each);
            for (place, incoming) in sources
                .iter()
                .map(|place| (place, true))
                .chain(destinations.iter().map(|place| (place, false)))
            {
                let other = gpu_of(self.comm, place.rank);
                let is_remote = other != own && network.domain(other) != network.domain(own);
                let is_in_switch = place.kind == BufferKind::Multicast && other != own;
                let carried = bytes
                    * if is_remote {
                        wire.inflation[1] / network.network_efficiency(own, other)
                    } else {
                        wire.inflation[0]
                    };
                let memory = network.memory_link(other);
                let least =
                    if is_remote { network.cluster.network.kind.message_time / parts } else { 0.0 };
                leaves_node |= is_remote && !incoming;
                let mut load = |Hop { link, share, is_beside_nic }| {
                    let waste = if is_beside_nic { wire.nic_inflation } else { 1.0 };
                    let carrying = (share * waste * carried / network.rate(link)) as f32;
                    let seconds = if is_beside_nic { carrying.max(least as f32) } else { carrying };
                    match loads[first..].iter_mut().find(|known| known.0 == link) {
                        Some(known) => *known = (link, known.1 + seconds, known.2 + carrying),
                        None => loads.push((link, seconds, carrying)),
                    }
                };
                if wire.channel_rate.is_none() {
                    load(Hop::whole(memory));
                }
                if other != own {
                    let (from, to) = if incoming { (other, own) } else { (own, other) };
                    let weight = if is_in_switch { self.switch_weight(own) } else { 1.0 };
                    let weighted = |hop: Hop| load(Hop { share: weight * hop.share, ..hop });
                    let (latency, _) = network.route(from, to, wire.routing, weighted);
                    read_latency = read_latency.max(if incoming { 2.0 * latency } else { 0.0 });
                }
                // A channel loads one sum and stores it once, whatever the number of buffers.
                handled += if is_in_switch { 0.0 } else { bytes };
            }
            payload += bytes;
            longest = longest.max(bytes);
        }
        let gain = if wire.overlaps_steps { OVERLAPPED_GAIN } else { 1.0 };
        let channel = wire.channel_rate.map_or_else(
            || handled / (gain * network.node_type(own).gpu.channel_rate),
            |rate| payload / rate,
        );
        // A NIC starts on a chunk only when all of it is there.
        let lead = if leaves_node { 1.0 } else { (wire.slice / longest).min(1.0) };
        let is_overlapped = wire.overlaps_steps && plan.protocol == Protocol::Staged;
        let exposed = if is_overlapped { 1.0 / plan.iterations(0).max(1) as f64 } else { 1.0 };
        Cost {
            channel: channel as f32,
            overhead: (exposed * (wire.step + read_latency)) as f32,
            lead: (exposed * lead) as f32,
        }
    }
}

/// Queues a step that is ready at `now`, and that stands for `copies` channels in a row. Returns
/// when its signals go out and the executor goes on, and when its last byte has been moved.
pub fn serve(
    now: Time,
    busy_until: Time,
    cost: Cost,
    loads: &[Load],
    copies: f64,
    free_at: &mut [Time],
) -> (Time, Time) {
    let begin = now.max(busy_until);
    let lead = f64::from(cost.lead);
    let channel = f64::from(cost.channel);
    let mut release = begin + lead * channel;
    let mut end = begin + channel;
    for &(link, seconds, _) in loads {
        let start = free_at[link as usize].max(begin);
        let seconds = f64::from(seconds);
        free_at[link as usize] = start + copies * seconds;
        release = release.max(start + lead * seconds);
        end = end.max(start + seconds);
    }
    (on_grid(release + f64::from(cost.overhead)), on_grid(end))
}
