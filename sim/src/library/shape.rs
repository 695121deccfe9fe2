//! What a vendor library makes of a communicator when it is created: its channels and their rates.

use ringwright_engine::algorithms::relay::TreeNode;
use ringwright_engine::algorithms::tree;
use ringwright_engine::protocol::CommTopology;
use ringwright_types::Rank;

use super::Profile;
use super::data::{Data, Generation};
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

pub struct Shape<'a> {
    pub gpu: &'a Gpu,
    pub generation: &'static Generation,
    pub ranks: u32,
    pub per_node: u32,
    pub nodes: u32,
    pub local: Local,
    /// The share of a GPU's mesh links that lead to members.
    pub mesh_share: f64,
    /// The different orders in which channels pass through a node: one for each NIC.
    pub orders: u32,
    /// The channels that the search finds, and their rate together in GB/s.
    pub searched: u32,
    pub bandwidth: f64,
    pub channels: u32,
    pub p2p_channels: u32,
    /// Channels to one peer in the node, and to one across the network.
    pub peer_channels: [u32; 2],
    pub nvls_channels: u32,
}

impl<'a> Shape<'a> {
    pub fn new(profile: &'a Profile, members: &CommTopology) -> Self {
        let network = &profile.network;
        let release = profile.release;
        let variables = &profile.variables;
        let topology = &members.topology;
        let gpu_of = |rank: u32| members.locations[rank as usize].device as u32;
        let node = network.node_type(gpu_of(0));
        let ranks = topology.ranks;
        let gpu = &node.gpu;
        let per_node = if topology.nodes == 1 { ranks } else { topology.ranks_per_node };
        let local = if topology.ranks_per_device == ranks {
            Local::SameGpu
        } else if !node.p2p {
            Local::Shm
        } else if node.interconnect.is_fast() {
            Local::Nvlink
        } else {
            Local::Pcie
        };
        let is_mesh = network.is_mesh(gpu_of(0)) && per_node > 1;
        let mesh_share = if is_mesh {
            (f64::from(per_node - 1) / f64::from(node.gpus.max(2) - 1)).min(1.0)
        } else {
            1.0
        };
        let (mut channels, mut bandwidth) = match local {
            Local::SameGpu => (release.max_channels, gpu.memory_rate / 1e9),
            Local::Nvlink => (
                ((f64::from(gpu.vendor_channels) * mesh_share / 2.0).ceil() as u32) * 2,
                gpu.link_rate * mesh_share / 1e9,
            ),
            Local::Pcie => (4, gpu.pcie_rate / 1e9),
            Local::Shm => (2, gpu.pcie_rate / 1e9),
        };

        let nodes = ranks / per_node;
        let generation = Data::get().generation(&gpu.architecture);
        let mut orders = 1;
        let mut searched = channels.div_ceil(2);
        if nodes > 1 {
            let mut nics: Vec<_> =
                (0..per_node).filter_map(|rank| network.nic(gpu_of(rank))).collect();
            nics.dedup_by_key(|nic| nic.0);
            let achieved = network.cluster.network.achieved;
            let rate = nics.first().map_or(bandwidth, |nic| nic.1 / achieved / 1e9);
            orders = if local == Local::Nvlink { nics.len().max(1) as u32 } else { 1 };
            bandwidth = if per_node == 1 { rate } else { bandwidth.min(rate * f64::from(orders)) };
            // A NIC that is much faster than one channel gets several.
            searched = orders * (rate / generation.rates[2] / 2.6).ceil() as u32;
            channels = 2
                * searched
                * if searched < 8 && bandwidth / f64::from(searched) > 45.0 { 2 } else { 1 };
        }

        let has_switch = node.interconnect == Interconnect::NvSwitch
            && node.wires.is_none()
            && local == Local::Nvlink
            && (nodes == 1
                || network.cluster.nodes.iter().all(|(each, _)| each.gpu.nvls_channels > 0));
        let has_nvls = has_switch
            && per_node > 2
            && topology.ranks_per_device == 1
            && release.nvls_slot > 0
            && variables.nvls != Some(false);
        let most_nvls = if nodes == 1 { release.nvls_domain_channels } else { u32::MAX };
        let limit =
            release.max_channels.max(if gpu.architecture.starts_with("gfx94") { 64 } else { 0 });
        let most = variables.max_channels.unwrap_or(limit).min(limit);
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
            gpu,
            generation,
            ranks,
            per_node,
            nodes,
            local,
            mesh_share,
            orders,
            searched,
            bandwidth,
            channels,
            p2p_channels,
            peer_channels: [near, far],
            nvls_channels,
        }
    }

    /// How many places order number `order` rotates each node's ranks by.
    pub fn rotation(&self, order: u32) -> u32 {
        order % self.orders * self.per_node / self.orders
    }

    /// The rank at a position of that order.
    pub fn rank_at(&self, order: u32, position: u32) -> Rank {
        let position = position % self.ranks;
        position / self.per_node * self.per_node + (position + self.rotation(order)) % self.per_node
    }

    pub fn position_of(&self, order: u32, rank: Rank) -> u32 {
        rank / self.per_node * self.per_node
            + (rank + self.per_node - self.rotation(order)) % self.per_node
    }

    /// The different trees among the channels: for each order, two across nodes.
    pub fn trees(&self) -> u32 {
        if self.nodes > 1 { 2 * self.orders } else { 1 }
    }

    /// A chain down each node, whose heads form one of two binary trees.
    pub fn tree_node(&self, tree: u32, rank: Rank) -> TreeNode {
        let position = self.position_of(tree, rank);
        let node = position / self.per_node;
        let place = position % self.per_node;
        let head = |node: u32| self.rank_at(tree, node * self.per_node);
        let next = (place + 1 < self.per_node).then(|| self.rank_at(tree, position + 1));
        if place > 0 {
            return TreeNode {
                parent: Some((self.rank_at(tree, position - 1), 2)),
                children: vec![None, None, next],
            };
        }
        let across = tree::binary_tree_node(node, self.nodes, tree / self.orders);
        let children = across.children.iter().map(|child| child.map(head)).chain([next]).collect();
        TreeNode { parent: across.parent.map(|(parent, slot)| (head(parent), slot)), children }
    }
}
