//! A cluster's links, and where each GPU is among them.

mod graph;
mod node;
mod routes;
mod switches;
mod wiring;

pub use graph::is as is_named;
pub(crate) use node::Node;
pub use routes::{Hop, NicChoice, Routing};
use switches::Switches;
pub use wiring::{PCIE_LATENCY, socket_links};

use crate::Time;
use crate::cluster::{Cluster, NodeType};
use crate::fabric::Level;

pub type LinkId = u32;

/// What an op of Ringwright's interpreter costs besides its bytes: operands, barriers and the fence.
pub const STEP_TIME: Time = 2.0e-6;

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
    /// The number of its node's type.
    pub run: usize,
    pub node: u32,
    /// Its number within the node.
    pub index: u32,
    first_link: LinkId,
}

pub struct SimNetwork {
    pub cluster: Cluster,
    runs: Vec<Run>,
    rates: Vec<f64>,
    /// The links that faults have slowed.
    pub slowed: Vec<LinkId>,
    switches: Switches,
}

impl SimNetwork {
    /// The seed decides a scattered placement and ECMP's hashes.
    pub fn new(cluster: &Cluster, seed: u64) -> Result<Self, String> {
        let mut runs = Vec::new();
        let mut rates = Vec::new();
        let mut first_node = 0;
        let mut first_gpu = 0;
        let network = &cluster.network;

        for (node, count) in &cluster.nodes {
            let wiring = Node::new(node, network, cluster.uses_nics())?;
            let first_link = rates.len() as LinkId;
            rates.extend((0..*count).flat_map(|_| wiring.links.iter().map(|link| link.rate)));
            runs.push(Run { wiring, first_node, first_gpu, first_link });
            first_node += count;
            first_gpu += count * node.gpus;
        }
        let switches = Switches::new(cluster, seed, &mut rates)?;
        Ok(Self { cluster: cluster.clone(), runs, rates, slowed: Vec::new(), switches })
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
        self.domain_at(self.position(gpu))
    }

    fn domain_at(&self, position: Position) -> u32 {
        position.node / self.cluster.nvlink_nodes
    }

    /// Whether NVLink switches join GPUs of several nodes.
    pub fn has_domains(&self) -> bool {
        self.cluster.nvlink_nodes > 1
    }

    /// The share of its links' rate that a transfer between two nodes gets.
    pub fn network_efficiency(&self, from: u32, to: u32) -> f64 {
        let [from, to] = [from, to].map(|gpu| self.position(gpu).node);
        if self.switches.are_neighbours(from, to) {
            1.0
        } else {
            self.cluster.network.kind.spine_efficiency
        }
    }

    pub fn node_type(&self, gpu: u32) -> &NodeType {
        &self.cluster.nodes[self.position(gpu).run].0
    }

    pub fn has_gpudirect(&self, gpu: u32) -> bool {
        self.cluster.network.kind.gpudirect && self.node_type(gpu).gpudirect
    }

    pub(crate) fn wiring(&self, gpu: u32) -> &Node {
        &self.runs[self.position(gpu).run].wiring
    }

    /// Whether two GPUs of a node are joined by their own links, directly or through their switch.
    pub fn is_linked(&self, from: u32, to: u32) -> bool {
        self.wiring(from).is_linked(self.position(from).index, self.position(to).index)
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

    /// How many leaves or pods there are.
    pub fn switch_count(&self, level: Level) -> u32 {
        self.switches.count(level)
    }

    /// Multiplies the rates of `count` of a switch's uplinks. A factor of 0 takes them away.
    pub fn slow_uplinks(
        &mut self,
        switch: (Level, u32),
        count: u32,
        factor: f64,
    ) -> Result<(), String> {
        self.slowed.extend(self.switches.slow_down(switch, count, factor, &mut self.rates)?);
        Ok(())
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
        if let Some(name) = self.switches.link_name(link) {
            return (None, name);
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
}
