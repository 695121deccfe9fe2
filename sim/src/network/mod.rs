//! A cluster's links, and the route between any two GPUs.

mod node;
mod wiring;

pub use node::is as is_named;
use node::{Node, Route};
pub use wiring::{PCIE_LATENCY, socket_links};

use crate::Time;
use crate::cluster::{Cluster, Layout, NodeType};

pub type LinkId = u32;

/// What an op of Ringwright's interpreter costs besides its bytes: operands, barriers and the fence.
pub const STEP_TIME: Time = 2.0e-6;
/// Two more switches, when a route leaves its leaf.
const SPINE_LATENCY: Time = 0.6e-6;

/// Nodes of one type that follow each other.
struct Run {
    wiring: Node,
    first_node: u32,
    first_gpu: u32,
    first_link: LinkId,
}

/// Where a GPU is.
#[derive(Clone, Copy, Debug)]
pub struct Position {
    run: usize,
    pub node: u32,
    /// Its number within the node.
    pub index: u32,
    first_link: LinkId,
}

/// How a library picks among routes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Routing {
    /// Its rings take different ways through a mesh, and so use all of a GPU's links.
    pub spreads: bool,
    /// It sends through the NIC on the receiver's rail.
    pub keeps_to_rail: bool,
    /// It does not use the links between a node's GPUs.
    pub through_host: bool,
}

pub struct SimNetwork {
    pub cluster: Cluster,
    runs: Vec<Run>,
    rates: Vec<f64>,
    /// The links that faults have slowed.
    pub slowed: Vec<LinkId>,
    /// Each leaf has a link up and a link down, after the nodes' links.
    first_leaf_link: LinkId,
    leaves_per_group: u32,
}

impl SimNetwork {
    pub fn new(cluster: &Cluster) -> Result<Self, String> {
        let mut runs = Vec::new();
        let mut rates = Vec::new();
        let mut first_node = 0;
        let mut first_gpu = 0;
        let network = &cluster.network;
        let nodes = cluster.node_count();
        for (node, count) in &cluster.nodes {
            let wiring = Node::new(node, network, nodes > 1 && !network.kind.is_nvlink)?;
            let first_link = rates.len() as LinkId;
            rates.extend((0..*count).flat_map(|_| wiring.links.iter().map(|link| link.rate)));
            runs.push(Run { wiring, first_node, first_gpu, first_link });
            first_node += count;
            first_gpu += count * node.gpus;
        }
        let most = |of: fn(&NodeType) -> u32| {
            cluster.nodes.iter().map(|(node, _)| of(node)).max().unwrap_or(0).max(1)
        };
        let leaves_per_group = if network.layout == Layout::Rail { most(wiring::bonds) } else { 1 };
        let nics_per_leaf = f64::from(network.nodes_per_leaf * most(|node| node.nics))
            / f64::from(leaves_per_group);
        let first_leaf_link = rates.len() as LinkId;
        let leaves = nodes.div_ceil(network.nodes_per_leaf) * leaves_per_group;
        rates.extend(
            (0..2 * leaves).map(|_| nics_per_leaf * network.nic_rate() / network.oversubscription),
        );
        Ok(Self {
            cluster: cluster.clone(),
            runs,
            rates,
            slowed: Vec::new(),
            first_leaf_link,
            leaves_per_group,
        })
    }

    pub fn position(&self, gpu: u32) -> Position {
        let run = self.runs.partition_point(|run| run.first_gpu <= gpu) - 1;
        let Run { wiring, first_node, first_gpu, first_link } = &self.runs[run];
        let gpus = self.cluster.nodes[run].0.gpus;
        let node = (gpu - first_gpu) / gpus;
        let index = (gpu - first_gpu) % gpus;
        Position {
            run,
            node: first_node + node,
            index,
            first_link: first_link + node * wiring.links.len() as u32,
        }
    }

    pub fn first_gpu(&self, node: u32) -> u32 {
        let index = self.runs.partition_point(|run| run.first_node <= node) - 1;
        let run = &self.runs[index];
        run.first_gpu + (node - run.first_node) * self.cluster.nodes[index].0.gpus
    }

    /// What libraries take for a GPU's node: all that NVLink reaches.
    pub fn domain(&self, gpu: u32) -> u32 {
        if self.cluster.network.kind.is_nvlink { 0 } else { self.position(gpu).node }
    }

    /// The share of its links' rate that a transfer between two nodes gets.
    pub fn network_efficiency(&self, from: u32, to: u32) -> f64 {
        let network = &self.cluster.network;
        let group = |gpu| self.position(gpu).node / self.cluster.network.nodes_per_leaf;
        if group(from) == group(to) { 1.0 } else { network.kind.spine_efficiency }
    }

    pub fn node_type(&self, gpu: u32) -> &NodeType {
        &self.cluster.nodes[self.position(gpu).run].0
    }

    pub fn has_gpudirect(&self, gpu: u32) -> bool {
        self.cluster.network.kind.gpudirect && self.node_type(gpu).gpudirect
    }

    pub fn is_mesh(&self, gpu: u32) -> bool {
        self.runs[self.position(gpu).run].wiring.is_mesh
    }

    /// A GPU's NIC, and the rate at which the GPU could send through it if nothing were faulty.
    pub fn nic(&self, gpu: u32) -> Option<(u32, f64)> {
        let at = self.position(gpu);
        let wiring = &self.runs[at.run].wiring;
        let (nic, [out, _]) = wiring.network.get(at.index as usize)?;
        Some((
            *nic,
            out.links.iter().map(|&link| wiring.links[link as usize].rate).fold(f64::MAX, f64::min),
        ))
    }

    /// The links of one of a node's NICs, or of one of its GPUs.
    pub fn links_of(&self, node: u32, is_nic: bool, number: u32) -> Vec<LinkId> {
        let index = self.runs.partition_point(|run| run.first_node <= node) - 1;
        let run = &self.runs[index];
        let kind = &self.cluster.nodes[index].0;
        let owner = if is_nic {
            format!("nic{}", number * wiring::bonds(kind) / kind.nics)
        } else {
            format!("gpu{number}")
        };
        let first = run.first_link + (node - run.first_node) * run.wiring.links.len() as u32;
        let owned =
            (first..).zip(&run.wiring.links).filter(|(_, link)| link.owners.contains(&owner));
        owned.map(|(id, _)| id).collect()
    }

    /// Multiplies the rates of those links.
    pub fn slow_down(&mut self, node: u32, is_nic: bool, number: u32, factor: f64) {
        let kind = self.cluster.node(node);
        // A NIC in a bond takes only its share of the bond with it.
        let share =
            if is_nic { f64::from(wiring::bonds(kind)) / f64::from(kind.nics) } else { 1.0 };
        for link in self.links_of(node, is_nic, number) {
            self.rates[link as usize] *= 1.0 - share * (1.0 - factor);
            self.slowed.push(link);
        }
    }

    pub fn link_count(&self) -> usize {
        self.rates.len()
    }

    /// Bytes a second.
    pub fn rate(&self, link: LinkId) -> f64 {
        self.rates[link as usize]
    }

    pub fn link_name(&self, link: LinkId) -> String {
        match self.link_place(link) {
            (Some(node), name) => format!("node {node} {name}"),
            (None, name) => name,
        }
    }

    /// The link's node, and its name there.
    pub fn link_place(&self, link: LinkId) -> (Option<u32>, String) {
        if let Some(offset) = link.checked_sub(self.first_leaf_link) {
            return (
                None,
                format!("leaf {} {}", offset / 2, ["uplink", "downlink"][offset as usize % 2]),
            );
        }
        let run = &self.runs[self.runs.partition_point(|run| run.first_link <= link) - 1];
        let offset = (link - run.first_link) as usize;
        let per_node = run.wiring.links.len();
        let built = &run.wiring.links[offset % per_node];
        (Some(run.first_node + (offset / per_node) as u32), built.name.clone())
    }

    pub fn memory_link(&self, gpu: u32) -> LinkId {
        let at = self.position(gpu);
        at.first_link + at.index
    }

    /// Visits the links from one GPU to another. Returns the latency, and whether NICs are used.
    pub fn route(
        &self,
        from: u32,
        to: u32,
        routing: Routing,
        mut visit: impl FnMut(LinkId),
    ) -> (Time, bool) {
        let from = self.position(from);
        let to = self.position(to);
        let network = &self.cluster.network;
        let source = &self.runs[from.run].wiring;
        let target = &self.runs[to.run].wiring;
        let sender = from.index as usize;
        let receiver = to.index as usize;
        let is_local = from.node == to.node;
        let by_ports = network.kind.is_nvlink
            || is_local && routing.spreads && source.is_mesh && !routing.through_host;
        if by_ports && (!is_local || sender != receiver) {
            visit(from.first_link + source.ports[sender][0]);
            visit(to.first_link + target.ports[receiver][1]);
            return (
                self.cluster.nodes[from.run].0.gpu.link_latency
                    + if is_local { 0.0 } else { network.kind.latency },
                false,
            );
        }
        let mut follow = |at: Position, route: &Route| {
            for link in route.links.iter() {
                visit(at.first_link + link);
            }
            route.latency
        };
        if is_local {
            let routes = if routing.through_host { &source.through_host } else { &source.between };
            return (follow(from, &routes[sender][receiver]), false);
        }
        let relays = routing.keeps_to_rail && from.run == to.run;
        let (out_nic, out) = &source.network[if relays { receiver } else { sender }];
        let (in_nic, back) = &target.network[receiver];
        let latency = follow(from, &out[0]) + network.kind.latency + follow(to, &back[1]);
        let leaf = |at: Position, nic: u32| {
            at.node / network.nodes_per_leaf * self.leaves_per_group + nic % self.leaves_per_group
        };
        let up = leaf(from, *out_nic);
        let down = leaf(to, *in_nic);
        if up != down && network.oversubscription > 1.0 {
            visit(self.first_leaf_link + 2 * up);
            visit(self.first_leaf_link + 2 * down + 1);
        }
        (latency + if up == down { 0.0 } else { SPINE_LATENCY }, true)
    }

    /// Whether two GPUs of a node are joined by their own links, directly or through their switch.
    pub fn is_linked(&self, from: u32, to: u32) -> bool {
        let from = self.position(from);
        let wiring = &self.runs[from.run].wiring;
        let route = &wiring.between[from.index as usize][self.position(to).index as usize];
        let is_pcie = |name: &str| name.contains("pcie") || name.contains("cpu");
        !route.links.iter().any(|&link| is_pcie(&wiring.links[link as usize].name))
    }
}
