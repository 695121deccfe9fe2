//! The description of a cluster.

use ringwright_types::Limit;

use crate::Time;
use crate::catalogue::{Gpu, Interconnect, NetworkKind};
use crate::fabric::{Fabric, Layout};

#[derive(Clone, Debug, PartialEq)]
pub struct NodeType {
    pub gpu: Gpu,
    pub gpus: u32,
    pub interconnect: Interconnect,
    /// Whether GPUs reach each other's memory. If not, their traffic goes through the host's.
    pub p2p: bool,
    /// GPUs that are further apart go through the host's memory too.
    pub p2p_distance: Distance,
    /// Whether its NICs reach GPU memory, on a network that can.
    pub gpudirect: bool,
    pub sockets: u32,
    pub nics: u32,
    /// The node's links, where they are not the usual ones for its interconnect.
    pub wires: Option<Vec<Wire>>,
}

/// A link in both directions. Its ends are `gpu0`, `nic0`, `cpu0` and so on, or a switch's name.
#[derive(Clone, Debug, PartialEq)]
pub struct Wire {
    pub ends: [String; 2],
    pub rate: f64,
    pub latency: Time,
}

/// How far apart two GPUs of a node are, nearest first, as `NCCL_P2P_LEVEL` tells them apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Distance {
    SameGpu,
    OwnLinks,
    OneSwitch,
    SeveralSwitches,
    OneSocket,
    SeveralSockets,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Network {
    pub kind: NetworkKind,
    pub fabric: Fabric,
    /// What a NIC achieves, over what its kind does. A library tunes itself without knowing it.
    pub achieved: f64,
}

impl Network {
    pub fn new(kind: &NetworkKind) -> Self {
        Self { kind: kind.clone(), fabric: Fabric::new(Layout::Rail), achieved: 1.0 }
    }

    /// What one NIC carries.
    pub fn nic_rate(&self) -> f64 {
        (self.kind.speed * self.kind.efficiency).min(self.kind.max_rate) * self.achieved
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Cluster {
    /// Each type of node, and how many of it follow each other.
    pub nodes: Vec<(NodeType, u32)>,
    /// The nodes of each NVLink domain, within which GPUs need no NIC. The last may have fewer.
    pub nvlink_nodes: u32,
    pub network: Network,
    pub ranks_per_gpu: u32,
    /// What is not listed has no limit.
    pub limits: Vec<(Limit, u64)>,
}

impl NodeType {
    /// A node with the GPU's usual interconnect, and a NIC for each GPU.
    pub fn new(gpu: &Gpu, gpus: u32) -> Self {
        let sockets = if gpus > 4 { 2 } else { 1 };
        Self {
            gpu: gpu.clone(),
            gpus,
            interconnect: gpu.interconnect,
            p2p: true,
            p2p_distance: Distance::SeveralSockets,
            gpudirect: true,
            sockets,
            nics: gpus,
            wires: None,
        }
    }
}

impl Cluster {
    pub fn uniform(node: NodeType, nodes: u32, kind: &NetworkKind) -> Self {
        Self {
            nodes: vec![(node, nodes)],
            nvlink_nodes: if kind.is_nvlink { nodes } else { 1 },
            network: Network::new(kind),
            ranks_per_gpu: 1,
            limits: Vec::new(),
        }
    }

    pub fn node_count(&self) -> u32 {
        self.nodes.iter().map(|(_, count)| count).sum()
    }

    /// Whether some of its GPUs reach each other only through NICs.
    pub fn uses_nics(&self) -> bool {
        self.node_count() > self.nvlink_nodes
    }

    pub fn node(&self, number: u32) -> &NodeType {
        let mut ends = self.nodes.iter().scan(0, |end, (node, count)| {
            *end += count;
            Some((*end, node))
        });
        ends.find(|(end, _)| number < *end).map_or(&self.nodes[0].0, |(_, node)| node)
    }

    pub fn gpus(&self) -> u32 {
        self.nodes.iter().map(|(node, count)| node.gpus * count).sum()
    }

    pub fn describe(&self) -> String {
        let part = |(node, count): &(NodeType, u32)| {
            let nodes = if self.node_count() > 1 { format!("{count} × ") } else { String::new() };
            format!(
                "{nodes}{} {} ({})",
                node.gpus,
                node.gpu.name,
                if node.wires.is_some() { "custom links" } else { node.interconnect.name() }
            )
        };
        let nodes = self.nodes.iter().map(part).collect::<Vec<_>>().join(" and ");
        let network = &self.network.kind.name;
        match self.nvlink_nodes {
            _ if self.node_count() == 1 => nodes,
            1 => format!("{nodes} over {network}"),
            size if self.uses_nics() => {
                format!("{nodes} in NVLink domains of {size} nodes, over {network}")
            }
            _ => format!("{nodes} over nvlink"),
        }
    }

    pub fn ranks(&self) -> u32 {
        self.gpus() * self.ranks_per_gpu
    }
}
