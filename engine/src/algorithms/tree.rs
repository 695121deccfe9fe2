//! Double binary tree: half of the message goes up and down each of two trees, whose inner nodes
//! are each other's leaves, so every link carries the same load in logarithmic depth.
//!
//! Across nodes the trees join nodes, and each local rank relays its own share. A small
//! message takes one wide tree there instead, which has a third of the depth.

use ringwright_types::operation::{Collective, Operation};

use super::relay::TreeNode;
use super::{Definition, Grid, PlanRequest, relay};
use crate::plan::{MAX_FAN, MAX_PEERS, Plan};
use crate::topology::Topology;

pub(crate) const DEFINITION: Definition = Definition { cost, plan };

/// Children in a wide tree.
const WIDTH: u32 = MAX_FAN - MAX_PEERS;

fn ranks_per_node(topology: &Topology) -> u32 {
    if topology.logical_nodes() > 1 { topology.ranks_per_node } else { 1 }
}

fn cost(operation: &Operation, topology: &Topology) -> Option<f64> {
    costs(operation, topology).map(|[binary, wide]| binary.min(wide))
}

fn costs(operation: &Operation, topology: &Topology) -> Option<[f64; 2]> {
    let passes = match operation.collective {
        _ if topology.ranks < 2 => return None,
        Collective::AllReduce => 2.0,
        Collective::Broadcast | Collective::Reduce => 1.0,
        _ => return None,
    };
    let local_ranks = f64::from(ranks_per_node(topology));
    let nodes = topology.ranks / ranks_per_node(topology);
    let local_latency = if local_ranks > 1.0 { 2.0 * topology.links.local_latency } else { 0.0 };
    let share = operation.block_bytes() as f64 / local_ranks;
    // Within a node, some of a tree's edges join neighbours, and some do not.
    let mixed = (topology.links.neighbour_rate * topology.links.all_pairs_rate).sqrt();
    let network = 2.0 * share / if topology.nodes == 1 { mixed } else { topology.far_rate() };
    let local = passes * share * (local_ranks - 1.0) / topology.links.all_pairs_rate;
    // A pipeline takes a while to fill; this keeps a ring ahead on the largest messages.
    let binary =
        passes * f64::from(nodes.ilog2()) * topology.far_latency() + 1.1 * network.max(local);

    let ancestors =
        std::iter::successors(Some(nodes - 1), |last| Some(last.checked_sub(1)? / WIDTH));
    let level =
        topology.far_latency() + f64::from(WIDTH.min(nodes - 1)) * topology.network_time(share);
    let wide = passes * (ancestors.count() - 1) as f64 * level + 1.1 * local;
    Some(
        [binary, if topology.nodes > 1 { wide } else { f64::INFINITY }]
            .map(|time| time + local_latency),
    )
}

/// The parent and children of `node` in a tree that is filled level by level, from `root` on.
fn wide_tree_node(node: u32, nodes: u32, root: u32) -> TreeNode {
    let number = (node + nodes - root) % nodes;
    let node_of = |number| (number + root) % nodes;
    let children = (number * WIDTH + 1..nodes).take(WIDTH as usize);
    TreeNode {
        parent: number.checked_sub(1).map(|before| (node_of(before / WIDTH), before % WIDTH)),
        children: children.map(|child| Some(node_of(child))).collect(),
    }
}

/// The parent and children of `node` in a tree numbered in order from 1, where node 0 has number `1 + shift`.
/// Odd numbers are leaves, and the root is the highest power of two.
pub fn binary_tree_node(node: u32, nodes: u32, shift: u32) -> TreeNode {
    let number = (node + shift) % nodes + 1;
    let node_of = |number: u32| (number - 1 + nodes - shift % nodes) % nodes;
    let reach = |number: u32| 1 << number.trailing_zeros();
    let above = |&n: &u32| Some(if n & (2 * reach(n)) == 0 { n + reach(n) } else { n - reach(n) });
    let parent = if number == 1 << nodes.ilog2() {
        None
    } else {
        std::iter::successors(above(&number), above).find(|&n| n <= nodes)
    };
    let left = (reach(number) > 1).then(|| number - reach(number) / 2);
    let right =
        (0..number.trailing_zeros()).rev().map(|bit| number + (1 << bit)).find(|&n| n <= nodes);
    TreeNode {
        parent: parent.map(|parent| (node_of(parent), u32::from(number > parent))),
        children: vec![left.map(node_of), right.map(node_of)],
    }
}

fn plan(request: &PlanRequest) -> Plan {
    let collective = request.operation.collective;
    let topology = request.topology;
    let grid = Grid::new(request, ranks_per_node(topology));
    let root = request.operation.root / grid.ranks_per_node;
    let shifted = |by| binary_tree_node(grid.node, grid.nodes, by);
    let is_wide = request.fits_network
        && costs(&request.operation, topology).is_some_and(|[binary, wide]| wide < binary);
    let (tree_nodes, children) = match collective {
        _ if is_wide => {
            (vec![wide_tree_node(grid.node, grid.nodes, root)], WIDTH.min(grid.nodes - 1))
        }
        Collective::AllReduce => (vec![shifted(0), shifted(1)], 2),
        _ => (vec![shifted((1 << grid.nodes.ilog2()) - 1 + grid.nodes - root)], 2),
    };
    let slots = relay::slots(collective, grid, children);
    let program = |(tree, tree_node)| {
        relay::program(request, grid, slots, tree_node, tree * grid.ranks_per_node)
    };
    let sharding = request.sharding(tree_nodes.len() as u32 * grid.ranks_per_node);
    request.assemble(sharding, slots.counts(), (0..).zip(&tree_nodes).map(program).collect())
}
