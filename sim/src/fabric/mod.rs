//! A cluster's links, and the route between any two GPUs.

mod node;

use ringwright_engine::topology::Links;

use crate::Time;
use crate::cluster::{Cluster, NodeType};
use node::Node;

pub type LinkId = u32;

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

pub struct Fabric {
    pub cluster: Cluster,
    runs: Vec<Run>,
    rates: Vec<f64>,
}

impl Fabric {
    pub fn new(cluster: &Cluster) -> Self {
        let (mut runs, mut rates, mut first_node, mut first_gpu) = (Vec::new(), Vec::new(), 0, 0);
        for (node, count) in &cluster.nodes {
            let (wiring, first_link) = (Node::new(node, &cluster.network), rates.len() as LinkId);
            rates.extend((0..*count).flat_map(|_| wiring.links.iter().map(|link| link.rate)));
            runs.push(Run { wiring, first_node, first_gpu, first_link });
            (first_node, first_gpu) = (first_node + count, first_gpu + count * node.gpus);
        }
        Self { cluster: cluster.clone(), runs, rates }
    }

    pub fn position(&self, gpu: u32) -> Position {
        let run = self.runs.partition_point(|run| run.first_gpu <= gpu) - 1;
        let (Run { wiring, first_node, first_gpu, first_link }, gpus) =
            (&self.runs[run], self.cluster.nodes[run].0.gpus);
        let (node, index) = ((gpu - first_gpu) / gpus, (gpu - first_gpu) % gpus);
        Position {
            run,
            node: first_node + node,
            index,
            first_link: first_link + node * wiring.links.len() as u32,
        }
    }

    pub fn node_type(&self, gpu: u32) -> &NodeType {
        &self.cluster.nodes[self.position(gpu).run].0
    }

    pub fn link_count(&self) -> usize {
        self.rates.len()
    }

    /// Bytes a second.
    pub fn rate(&self, link: LinkId) -> f64 {
        self.rates[link as usize]
    }

    pub fn link_name(&self, link: LinkId) -> String {
        let run = &self.runs[self.runs.partition_point(|run| run.first_link <= link) - 1];
        let (offset, per_node) = ((link - run.first_link) as usize, run.wiring.links.len());
        format!(
            "node {} {}",
            run.first_node as usize + offset / per_node,
            run.wiring.links[offset % per_node].name
        )
    }

    pub fn memory_link(&self, gpu: u32) -> LinkId {
        let at = self.position(gpu);
        at.first_link + at.index
    }

    /// Visits the links from one GPU to another, and returns the latency.
    pub fn route(&self, from: u32, to: u32, mut visit: impl FnMut(LinkId)) -> Time {
        let (from, to) = (self.position(from), self.position(to));
        let mut follow = |at: Position, route: &node::Route| {
            route.links.iter().for_each(|link| visit(at.first_link + link));
            route.latency
        };
        let (source, target) = (&self.runs[from.run].wiring, &self.runs[to.run].wiring);
        if from.node == to.node {
            return follow(from, &source.between[from.index as usize][to.index as usize]);
        }
        follow(from, &source.network[from.index as usize][0])
            + self.cluster.network.kind.latency
            + follow(to, &target.network[to.index as usize][1])
    }

    /// What the engine's cost model is told about a type of node.
    pub fn estimates(&self, gpu: u32) -> Links {
        let wiring = &self.runs[self.position(gpu).run].wiring;
        let gpus = wiring.between.len();
        // The rate at which each GPU can send when all send `share` of their bytes on each route.
        let rate = |routes: &mut dyn Iterator<Item = &node::Route>, share: f64| {
            let mut load = vec![0.0; wiring.links.len()];
            routes.flat_map(|route| &route.links).for_each(|&link| load[link as usize] += share);
            let limits = load.iter().zip(&wiring.links).map(|(load, link)| link.rate / load);
            limits.fold(wiring.links[0].rate / 2.0, f64::min)
        };
        let step = crate::world::STEP_TIME;
        Links {
            local_latency: step + wiring.between[0][gpus - 1].latency,
            all_pairs_rate: rate(
                &mut wiring.between.iter().flatten(),
                1.0 / (gpus as f64 - 1.0).max(1.0),
            ),
            neighbour_rate: rate(
                &mut (0..gpus).map(|from| &wiring.between[from][(from + 1) % gpus]),
                1.0,
            ),
            network_latency: step
                + self.cluster.network.kind.latency
                + 2.0 * wiring.network[0][0].latency,
            network_rate: rate(&mut wiring.network.iter().flatten(), 1.0),
        }
    }
}
