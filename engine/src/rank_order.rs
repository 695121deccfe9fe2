//! The order in which rings and trees visit the ranks.
//!
//! A launcher may deal ranks out to the nodes in turn, and some GPUs of a node may be joined only by
//! PCIe. The order puts each node's ranks together, and linked GPUs next to each other. A rank's
//! place in it is its position.

use std::sync::Arc;

use ringwright_types::Rank;
use rustc_hash::FxHashMap;

use crate::topology::{Location, equal_run_length};

#[derive(Debug, PartialEq)]
pub struct RankOrder {
    /// By position.
    pub ranks: Arc<[Rank]>,
    /// By rank.
    pub positions: Vec<u32>,
    /// The size of the equal runs of consecutive positions that share a node.
    pub ranks_per_node: u32,
}

impl RankOrder {
    /// Returns `None` if the ranks' own order is as good.
    pub fn new(locations: &[Location], is_linked: impl Fn(Rank, Rank) -> bool) -> Option<Self> {
        let mut node_numbers = FxHashMap::default();
        let mut nodes = Vec::<Vec<Rank>>::new();
        for (rank, location) in (0..).zip(locations) {
            let number = *node_numbers.entry(location.node).or_insert(nodes.len());
            nodes.resize_with(nodes.len().max(number + 1), Vec::new);
            nodes[number].push(rank);
        }
        let ranks_per_node = equal_run_length(nodes.iter().map(Vec::len));
        let ranks: Arc<[Rank]> =
            nodes.into_iter().flat_map(|members| chain(members, &is_linked)).collect();
        if ranks.is_sorted() {
            return None;
        }
        let mut positions = vec![0; ranks.len()];
        for (position, &rank) in (0..).zip(&*ranks) {
            positions[rank as usize] = position;
        }
        Some(Self { ranks, positions, ranks_per_node })
    }
}

/// Each rank is followed by the first of the rest that it has a link to, if there is one.
fn chain(mut rest: Vec<Rank>, is_linked: impl Fn(Rank, Rank) -> bool) -> Vec<Rank> {
    let mut chain = Vec::with_capacity(rest.len());
    while !rest.is_empty() {
        let linked_to = |&last: &Rank| rest.iter().position(|&next| is_linked(last, next));
        let next = chain.last().and_then(linked_to).unwrap_or(0);
        chain.push(rest.remove(next));
    }
    chain
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_nodes(nodes: &[u64]) -> Vec<Location> {
        nodes.iter().map(|&node| Location { node, ..Location::default() }).collect()
    }

    #[test]
    fn a_nodes_ranks_come_together() {
        assert_eq!(RankOrder::new(&on_nodes(&[5, 5, 2, 2]), |_, _| true), None);
        let order = RankOrder::new(&on_nodes(&[5, 2, 5, 2, 5, 2]), |_, _| true).unwrap();
        assert_eq!(*order.ranks, [0, 2, 4, 1, 3, 5]);
        assert_eq!(order.positions, [0, 3, 1, 4, 2, 5]);
        assert_eq!(order.ranks_per_node, 3);
    }

    #[test]
    fn bridged_pairs_become_neighbours() {
        let order = RankOrder::new(&on_nodes(&[0; 4]), |a, b| a % 2 == b % 2).unwrap();
        assert_eq!(*order.ranks, [0, 2, 1, 3]);
    }
}
