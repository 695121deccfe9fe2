//! The orders in which a vendor library's channels pass through a communicator's ranks.

use std::ops::Range;
use std::sync::Arc;

use ringwright_engine::algorithms::relay::TreeNode;
use ringwright_engine::algorithms::tree;
use ringwright_engine::protocol::CommTopology;
use ringwright_types::Rank;
use rustc_hash::FxHashMap;

use super::search::{Found, Members, NEAR_ENOUGH};
use crate::network::SimNetwork;

/// Every order takes the nodes in the same sequence. Here a node is a whole NVLink domain.
pub struct Rings {
    pub count: u32,
    /// The rank at each position, order after order.
    pub ranks: Arc<[Rank]>,
    /// The position of each rank, order after order.
    positions: Vec<u32>,
    /// The first position of each node, and then the number of ranks.
    node_starts: Vec<u32>,
    /// The NICs by which they leave a node.
    pub nics: u32,
    /// If nodes have been searched: the slowest's bytes a second, and whether all keep off PCIe.
    pub searched: Option<(f64, bool)>,
}

/// A communicator's ranks on one node.
struct Local {
    ranks: Vec<Rank>,
    gpus: Vec<u32>,
}

impl Local {
    /// The places of the ranks at each NIC.
    fn places_by_nic(&self, network: &SimNetwork) -> Vec<Vec<usize>> {
        let mut numbers = FxHashMap::default();
        let mut places = Vec::<Vec<usize>>::new();
        for (place, &gpu) in self.gpus.iter().enumerate() {
            let nic = (network.position(gpu).node, network.nic(gpu).map(|nic| nic.0));
            let number = *numbers.entry(nic).or_insert(places.len());
            places.resize(places.len().max(number + 1), Vec::new());
            places[number].push(place);
        }
        places
    }

    /// Where each of `count` orders enters. They take `nics` NICs in turn, and so do a NIC's GPUs.
    fn starts(&self, network: &SimNetwork, nics: usize, count: usize) -> Vec<usize> {
        let by_nic = self.places_by_nic(network);
        let start = |order: usize| {
            let places = &by_nic[order % nics];
            places[order / nics % places.len()]
        };
        (0..count).map(start).collect()
    }

    /// The GPUs' numbers within their node, if their order matters.
    fn irregular_gpus(&self, network: &SimNetwork) -> Option<Vec<u32>> {
        let is_irregular = !network.has_domains() && network.wiring(self.gpus[0]).is_irregular;
        let are_distinct =
            || (1..self.gpus.len()).all(|at| !self.gpus[..at].contains(&self.gpus[at]));
        (is_irregular && self.gpus.len() > 1 && are_distinct())
            .then(|| self.gpus.iter().map(|&gpu| network.position(gpu).index).collect())
    }
}

fn by_node(members: &CommTopology) -> Vec<Local> {
    let mut numbers = FxHashMap::default();
    let mut nodes = Vec::new();
    for (rank, location) in (0..).zip(&members.locations) {
        let number = *numbers.entry(location.node).or_insert(nodes.len());
        if number == nodes.len() {
            nodes.push(Local { ranks: Vec::new(), gpus: Vec::new() });
        }
        nodes[number].ranks.push(rank);
        nodes[number].gpus.push(location.device as u32);
    }
    nodes
}

/// What has been found for a type of node, some of its GPUs and the places at which orders start.
pub type Searches = FxHashMap<(usize, Vec<u32>, Vec<usize>), Found>;

/// Searches a node's paths from `starts`, or without them at most `most` rings within the node.
fn search<'a>(
    network: &SimNetwork,
    node: &Local,
    (gpus, starts): (Vec<u32>, Vec<usize>),
    most: usize,
    known: &'a mut Searches,
) -> &'a Found {
    let key = (network.position(node.gpus[0]).run, gpus, starts);
    known.entry(key).or_insert_with_key(|(_, gpus, starts)| {
        let members = Members { node: network.wiring(node.gpus[0]), gpus };
        if starts.is_empty() { members.rings(most) } else { members.paths(starts) }
    })
}

/// How many NICs the orders use, and how many orders there are.
fn counts(
    network: &SimNetwork,
    nodes: &[Local],
    most: usize,
    known: &mut Searches,
) -> (usize, usize) {
    let first = &nodes[0];
    let gpu = first.gpus[0];
    let is_linked = |pair: &[u32]| network.has_domains() || network.is_linked(pair[0], pair[1]);
    let Some((_, nic_rate)) = network.nic(gpu).filter(|_| nodes.len() > 1) else { return (1, 1) };
    let irregular = first.irregular_gpus(network);
    // Rings over PCIe would only take each other's share of it.
    if irregular.is_none() && !first.gpus.windows(2).all(is_linked) {
        return (1, 1);
    }
    let mut nics =
        nodes.iter().map(|node| node.places_by_nic(network).len()).fold(most, usize::min);
    if network.has_domains() {
        let filling = 1.1 * network.node_type(gpu).gpu.link_rate / nic_rate;
        nics = nics.min(filling.ceil() as usize);
    }
    let Some(gpus) = irregular else { return (nics, nics) };
    // A NIC that is faster than one link of a mesh takes several ways through it.
    let link_rate = Members { node: network.wiring(gpu), gpus: &gpus }.narrowest();
    let most_ways = (gpus.len() - 1).min(most / nics);
    let usual_ways = ((nic_rate / link_rate).ceil() as usize).min(most_ways);
    let mut best = (0.0, nics);
    for ways in [usual_ways].into_iter().chain(1..=most_ways) {
        let starts = first.starts(network, nics, nics * ways);
        let rate = search(network, first, (gpus.clone(), starts), most, known).rate;
        if NEAR_ENOUGH * rate > best.0 {
            best = (rate, nics * ways);
        }
        if best.0 >= NEAR_ENOUGH * nics as f64 * nic_rate {
            break;
        }
    }
    (nics, best.1)
}

impl Rings {
    /// Makes at most `most` orders.
    pub fn new(
        network: &SimNetwork,
        members: &CommTopology,
        most: u32,
        known: &mut Searches,
    ) -> Self {
        let nodes = by_node(members);
        let (nics, count) = counts(network, &nodes, most as usize, known);
        let mut orders = Vec::<Vec<Rank>>::new();
        let mut node_starts = vec![0];
        let mut searched = None;
        for node in &nodes {
            let starts: Vec<_> = match nodes.len() {
                1 => Vec::new(),
                _ => node.starts(network, nics, count),
            };
            let size = node.ranks.len();
            let rotation = |start: usize| (start..size).chain(0..start).collect::<Vec<_>>();
            let places = match node.irregular_gpus(network) {
                Some(gpus) => {
                    let found = search(network, node, (gpus, starts), most as usize, known);
                    let (rate, is_linked) = searched.unwrap_or((f64::MAX, true));
                    searched = Some((found.rate.min(rate), found.is_linked && is_linked));
                    found.orders.clone()
                }
                None if starts.is_empty() => vec![rotation(0)],
                None => starts.into_iter().map(rotation).collect(),
            };
            orders.resize_with(places.len(), Vec::new);
            for (order, places) in orders.iter_mut().zip(places) {
                order.extend(places.into_iter().map(|place| node.ranks[place]));
            }
            node_starts.push(orders[0].len() as u32);
        }
        let size = members.locations.len();
        let mut positions = vec![0; size * orders.len()];
        for (positions, order) in positions.chunks_mut(size).zip(&orders) {
            for (position, &rank) in (0..).zip(order) {
                positions[rank as usize] = position;
            }
        }
        let count = orders.len() as u32;
        Self {
            count,
            ranks: orders.concat().into(),
            positions,
            node_starts,
            nics: nics as u32,
            searched,
        }
    }

    fn size(&self) -> u32 {
        self.node_starts[self.nodes() as usize]
    }

    pub fn nodes(&self) -> u32 {
        self.node_starts.len() as u32 - 1
    }

    /// Where an order starts in `ranks`.
    pub fn offset(&self, order: u32) -> u32 {
        order % self.count * self.size()
    }

    pub fn rank_at(&self, order: u32, position: u32) -> Rank {
        self.ranks[(self.offset(order) + position % self.size()) as usize]
    }

    pub fn position_of(&self, order: u32, rank: Rank) -> u32 {
        self.positions[(self.offset(order) + rank) as usize]
    }

    fn node_of(&self, rank: Rank) -> usize {
        let position = self.position_of(0, rank);
        self.node_starts.partition_point(|&start| start <= position) - 1
    }

    /// The positions of the ranks on the same node.
    pub fn positions_beside(&self, rank: Rank) -> Range<u32> {
        let node = self.node_of(rank);
        self.node_starts[node]..self.node_starts[node + 1]
    }

    /// The different trees among the channels: for each order, two across nodes.
    pub fn trees(&self) -> u32 {
        if self.nodes() > 1 { 2 * self.count } else { self.count }
    }

    /// A chain down each node, whose heads form one of two binary trees.
    pub fn tree_node(&self, tree: u32, rank: Rank) -> TreeNode {
        let position = self.position_of(tree, rank);
        let local = self.positions_beside(rank);
        let head = |node: u32| self.rank_at(tree, self.node_starts[node as usize]);
        let next = (position + 1 < local.end).then(|| self.rank_at(tree, position + 1));
        if position > local.start {
            return TreeNode {
                parent: Some((self.rank_at(tree, position - 1), 2)),
                children: vec![None, None, next],
            };
        }
        let across =
            tree::binary_tree_node(self.node_of(rank) as u32, self.nodes(), tree / self.count);
        let children = across.children.iter().map(|child| child.map(head)).chain([next]).collect();
        TreeNode { parent: across.parent.map(|(parent, slot)| (head(parent), slot)), children }
    }
}
