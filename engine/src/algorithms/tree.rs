//! Double binary tree: half of the message goes up and down each of two trees, whose inner nodes
//! are each other's leaves, so every link carries the same load in logarithmic depth.
//!
//! Across nodes the trees join nodes, and each local rank relays its own share. A small
//! message takes one wide tree there instead, which has a third of the depth, or a butterfly.

use ringwright_types::operation::{Collective, Operation};

use super::relay::TreeNode;
use super::traffic::Traffic;
use super::{Definition, Grid, PlanRequest, butterfly, relay};
use crate::plan::{MAX_FAN, MAX_PEERS, Plan};
use crate::topology::Topology;

pub(crate) const DEFINITION: Definition = Definition { cost, plan };

/// Children in a wide tree.
const WIDTH: u32 = MAX_FAN - MAX_PEERS;

fn ranks_per_node(topology: &Topology) -> u32 {
    if topology.logical_nodes() > 1 { topology.ranks_per_node } else { 1 }
}

#[derive(Clone, Copy, PartialEq)]
enum Shape {
    Binary,
    Wide,
    Butterfly { radix: u32 },
}

/// How often a chunk passes the whole depth.
fn passes(operation: &Operation, topology: &Topology) -> Option<f64> {
    match operation.collective {
        _ if topology.ranks < 2 => None,
        Collective::AllReduce => Some(2.0),
        Collective::Broadcast | Collective::Reduce => Some(1.0),
        _ => None,
    }
}

fn cost(operation: &Operation, topology: &Topology) -> Option<f64> {
    let passes = passes(operation, topology)?;
    let links = &topology.links;
    let local_ranks = f64::from(ranks_per_node(topology));
    let local_latency = if local_ranks > 1.0 { 2.0 * links.local_latency } else { 0.0 };
    if let Some((_, traffic)) = best_across_nodes(operation, topology) {
        return Some(local_latency + traffic.time(links));
    }
    let nodes = topology.ranks / ranks_per_node(topology);
    let share = operation.block_bytes() as f64 / local_ranks;
    // Some of a tree's edges join neighbours, and some do not.
    let edges = 2.0 * share / (links.neighbour_rate * links.all_pairs_rate).sqrt();
    let local = passes * share * (local_ranks - 1.0) / links.all_pairs_rate;
    // A pipeline takes a while to fill; this keeps a ring ahead on the largest messages.
    Some(
        local_latency
            + passes * f64::from(nodes.ilog2()) * links.local_latency
            + 1.1 * edges.max(local),
    )
}

/// Returns `None` within one node.
fn best_across_nodes(operation: &Operation, topology: &Topology) -> Option<(Shape, Traffic)> {
    let passes = passes(operation, topology).filter(|_| topology.nodes > 1)?;
    let nodes = topology.logical_nodes();
    let rail = Traffic::of_rail(operation, topology);
    let tree = |depth: u32, children: f64, trees: f64| Traffic {
        bytes: rail.bytes / trees,
        crossings: passes * f64::from(depth),
        messages_on_path: passes * f64::from(depth) * children,
        messages: passes * children,
        messages_between_chunks: passes * children,
        is_pipelined: true,
        channels_per_group: trees,
        peers: trees * (children + 1.0),
        local_bytes: rail.local_bytes + passes * (children + 2.0) * rail.bytes / trees,
        ..rail
    };
    let ancestors =
        std::iter::successors(Some(nodes - 1), |last| Some(last.checked_sub(1)? / WIDTH));
    let trees = [
        (Shape::Binary, tree(nodes.ilog2(), 2.0, passes)),
        (Shape::Wide, tree(ancestors.count() as u32 - 1, WIDTH.min(nodes - 1).into(), 1.0)),
    ];
    let radices =
        butterfly::RADICES.into_iter().filter(|_| operation.collective == Collective::AllReduce);
    let butterflies = radices.filter_map(|radix| {
        Some((Shape::Butterfly { radix }, butterfly::traffic(operation, topology, radix)?))
    });
    let time = |choice: &(Shape, Traffic)| choice.1.time(&topology.links);
    trees.into_iter().chain(butterflies).min_by(|a, b| time(a).total_cmp(&time(b)))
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
    let best = best_across_nodes(&request.operation, topology).filter(|_| request.fits_network);
    let shape = best.map_or(Shape::Binary, |(shape, _)| shape);
    let request = &best.map_or(*request, |(_, traffic)| {
        request.limited_to(&traffic, traffic.channels_per_group as u32)
    });
    if let Shape::Butterfly { radix } = shape {
        return butterfly::plan(request, radix);
    }
    let (tree_nodes, children) = match collective {
        _ if shape == Shape::Wide => {
            (vec![wide_tree_node(grid.node, grid.nodes, root)], WIDTH.min(grid.nodes - 1))
        }
        Collective::AllReduce => (vec![shifted(0), shifted(1)], 2),
        _ => (vec![shifted((1 << grid.nodes.ilog2()) - 1 + grid.nodes - root)], 2),
    };
    let slots = relay::slots(collective, grid, children);
    let trees = tree_nodes.len() as u32;
    let sharding = request.sharding(trees * grid.ranks_per_node);
    let begin = || grid.acyclic_builder(request, slots, sharding, trees);
    let program = |(tree, tree_node)| {
        let first_shard = tree * grid.ranks_per_node;
        relay::program(request, grid, begin().0, slots.edges - 1, tree_node, first_shard)
    };
    request.assemble(sharding, begin().1, (0..).zip(&tree_nodes).map(program).collect())
}
