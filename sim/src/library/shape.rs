//! What a vendor library makes of a communicator when it is created: its channels and their rates.

use ringwright_engine::protocol::CommTopology;

use super::data::{Data, Generation};
use super::profile::Profile;
use super::rings::Rings;
use crate::catalogue::{Gpu, Interconnect};

#[derive(Clone, Copy, PartialEq)]
pub enum Local {
    /// The ranks share one GPU, or there is one rank.
    SameGpu,
    Nvlink,
    Pcie,
    /// Through host memory.
    Shm,
}

pub struct Shape {
    pub gpu: Gpu,
    pub generation: &'static Generation,
    pub ranks: u32,
    /// The average, where nodes differ.
    pub per_node: u32,
    pub nodes: u32,
    pub local: Local,
    pub rings: Rings,
    /// The channels that the search finds, and their rate together in GB/s.
    pub searched: u32,
    pub bandwidth: f64,
    pub channels: u32,
    pub p2p_channels: u32,
    /// Channels to one peer in the node, and to one across the network.
    pub peer_channels: [u32; 2],
    pub nvls_channels: u32,
}

impl Shape {
    pub fn new(profile: &Profile, members: &CommTopology) -> Self {
        let network = &profile.network;
        let release = profile.release;
        let variables = &profile.variables;
        let topology = &members.topology;
        let gpu_of = |rank: u32| members.locations[rank as usize].device as u32;
        let node = network.node_type(gpu_of(0));
        let ranks = topology.ranks;
        let gpu = &node.gpu;
        let limit =
            release.max_channels.max(if gpu.architecture.starts_with("gfx94") { 64 } else { 0 });
        let most = variables.max_channels.unwrap_or(limit).min(limit);
        let rings = Rings::new(network, members, most.min(limit / 2), &mut profile.searches.lock());
        let nodes = rings.nodes();
        let per_node = ranks / nodes;
        let is_linked = rings.searched.map_or(node.interconnect.is_fast(), |found| found.1);
        let local = if topology.ranks_per_device == ranks {
            Local::SameGpu
        } else if !node.p2p {
            Local::Shm
        } else if is_linked {
            Local::Nvlink
        } else {
            Local::Pcie
        };
        let searched_rate = rings.searched.map(|found| found.0);
        let (mut channels, rate) = match local {
            Local::SameGpu => (release.max_channels, gpu.memory_rate),
            Local::Nvlink => {
                let rate = searched_rate.unwrap_or(gpu.link_rate);
                let pairs = f64::from(gpu.vendor_channels) * rate / gpu.link_rate / 2.0;
                (2 * (pairs - 1e-6).ceil().clamp(1.0, limit.into()) as u32, rate)
            }
            Local::Pcie => (4, searched_rate.unwrap_or(gpu.pcie_rate)),
            Local::Shm => (2, gpu.pcie_rate),
        };
        let mut bandwidth = rate / 1e9;

        let generation = Data::get().generation(&gpu.architecture);
        let mut searched = channels.div_ceil(2);
        if nodes > 1 {
            let achieved = network.cluster.network.achieved;
            let rate = network.nic(gpu_of(0)).map_or(bandwidth, |nic| nic.1 / achieved / 1e9);
            bandwidth =
                if per_node == 1 { rate } else { bandwidth.min(rate * f64::from(rings.nics)) };
            // A NIC that is much faster than one channel gets several.
            searched = rings.nics * (rate / generation.rates[2] / 2.6).ceil() as u32;
            channels = 2
                * searched
                * if searched < 8 && bandwidth / f64::from(searched) > 45.0 { 2 } else { 1 };
        }
        // Each ring gets as many channels as any other.
        let channels =
            channels.next_multiple_of(rings.count).min(limit / rings.count * rings.count);

        let has_switch = node.interconnect == Interconnect::NvSwitch
            && node.wires.is_none()
            && local == Local::Nvlink
            && (nodes == 1
                || network.cluster.nodes.iter().all(|(each, _)| each.gpu.nvls_channels > 0));
        let has_nvls = has_switch
            && (nodes == 1 && per_node > 2 || topology.by_position().ranks_per_node > 2)
            && topology.ranks_per_device == 1
            && release.nvls_slot > 0
            && variables.nvls != Some(false);
        let most_nvls = if nodes == 1 { release.nvls_domain_channels } else { u32::MAX };
        let nvls_channels = if has_nvls { gpu.nvls_channels.min(most_nvls).min(most) } else { 0 };
        let channels =
            channels.max(nvls_channels).max(variables.min_channels.unwrap_or(0)).min(most);
        let p2p_channels = channels
            .min(variables.max_p2p_channels.unwrap_or(limit))
            .next_power_of_two()
            .min(1 << most.ilog2());
        let near = if matches!(local, Local::SameGpu | Local::Nvlink) && nodes == 1 {
            p2p_channels
        } else {
            2.min(p2p_channels)
        };
        let far = if ranks > 2 * p2p_channels { 1 } else { 2.min(p2p_channels) };
        Self {
            gpu: gpu.clone(),
            generation,
            ranks,
            per_node,
            nodes,
            local,
            rings,
            searched,
            bandwidth,
            channels,
            p2p_channels,
            peer_channels: [near, far],
            nvls_channels,
        }
    }
}
