//! The description of a cluster.

use crate::catalogue::{Gpu, Interconnect, NetworkKind};

#[derive(Clone, Debug, PartialEq)]
pub struct NodeType {
    pub gpu: Gpu,
    pub gpus: u32,
    pub interconnect: Interconnect,
    /// Whether GPUs reach each other's memory. If not, their traffic goes through the host's.
    pub p2p: bool,
    pub sockets: u32,
    pub nics: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Network {
    pub kind: NetworkKind,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Cluster {
    /// Each type of node, and how many of it follow each other.
    pub nodes: Vec<(NodeType, u32)>,
    pub network: Network,
    pub ranks_per_gpu: u32,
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
            sockets,
            nics: gpus,
        }
    }
}

impl Cluster {
    pub fn uniform(node: NodeType, nodes: u32, kind: &NetworkKind) -> Self {
        Self {
            nodes: vec![(node, nodes)],
            network: Network { kind: kind.clone() },
            ranks_per_gpu: 1,
        }
    }

    pub fn node_count(&self) -> u32 {
        self.nodes.iter().map(|(_, count)| count).sum()
    }

    pub fn gpus(&self) -> u32 {
        self.nodes.iter().map(|(node, count)| node.gpus * count).sum()
    }

    pub fn describe(&self) -> String {
        let part = |(node, count): &(NodeType, u32)| {
            let nodes = if self.node_count() > 1 { format!("{count} × ") } else { String::new() };
            format!("{nodes}{} {} ({})", node.gpus, node.gpu.name, node.interconnect)
        };
        let nodes = self.nodes.iter().map(part).collect::<Vec<_>>().join(" and ");
        if self.node_count() > 1 {
            format!("{nodes} over {}", self.network.kind.name)
        } else {
            nodes
        }
    }

    pub fn ranks(&self) -> u32 {
        self.gpus() * self.ranks_per_gpu
    }
}
