//! Reducing towards a root and spreading from it along each rail, whatever shape the rail has.
//! Chains and trees share this.

use ringwright_types::operation::Collective;

use super::{Grid, PlanRequest};
use crate::plan::{Builder, Destination, Edge, Index, Peers, Phase, Slots, Source};

/// A node's neighbours, as node numbers.
pub struct TreeNode {
    /// The parent, and which of its children this node is.
    pub parent: Option<(u32, u32)>,
    pub children: Vec<Option<u32>>,
}

pub fn slots(collective: Collective, grid: Grid, children: u32) -> Slots {
    let edges = match collective {
        Collective::Broadcast => 1,
        Collective::Reduce => children,
        _ => children + 1,
    };
    Slots {
        inputs: grid.local_peer_slots(true),
        outputs: grid.local_peer_slots(true),
        edges,
        ..Slots::default()
    }
}

/// The program for the shards from `first_shard`, of which each of the grid's relays takes one.
/// Results arrive in `result_slot`.
pub fn program(
    request: &PlanRequest,
    grid: Grid,
    mut program: Builder,
    result_slot: u32,
    tree_node: &TreeNode,
    first_shard: u32,
) -> Builder {
    let collective = request.operation.collective;
    let local_ranks = grid.local_ranks();
    let root = Peers::one(request.operation.root);
    let relays = grid.relays();
    let relay_shards = Index::members_from(first_shard);
    let edge = |node, phase, slot| Edge { peer: grid.rail(node), phase, slot };
    let children =
        || (0..).zip(&tree_node.children).filter_map(|(slot, &child)| Some((slot, child?)));

    if collective != Collective::Broadcast || root.contains(request.rank) {
        program.send_input(relays, relay_shards);
    }
    let finish = |mut program: Builder| {
        if collective != Collective::Reduce || root.contains(request.rank) {
            program.recv_output(relays, relay_shards);
        }
        program
    };
    let Some(number) = grid.relay_number() else { return finish(program) };
    let shard = Index::constant(first_shard + number);
    for node in tree_node.parent.map(|parent| parent.0).into_iter().chain(children().map(|c| c.1)) {
        program.handshake_with(grid.rail(node));
    }

    if collective != Collective::Broadcast {
        let keeper = if collective == Collective::Reduce { root } else { Peers::one(request.rank) };
        let partial_sums =
            children().map(|(slot, child)| Source::Edge(edge(child, Phase::Reduce, slot)));
        let destination = match tree_node.parent {
            Some((parent, slot)) => Destination::Edge(edge(parent, Phase::Reduce, slot)),
            None => Destination::OutputsOf(keeper),
        };
        let sources = partial_sums.chain([Source::InputsOf(local_ranks)]);
        program.reduce(shard, sources, [destination], tree_node.parent.is_none());
        if collective == Collective::Reduce {
            return finish(program);
        }
        // A stage of its own lets chunks follow each other up the rail without waiting for results.
        program.next_stage();
    }

    let result = |node| edge(node, Phase::Broadcast, result_slot);
    let source = match tree_node.parent {
        Some((parent, _)) => Source::Edge(result(parent)),
        None if collective == Collective::Broadcast => Source::InputsOf(root),
        None => Source::Output,
    };
    let onward = children().map(|(_, child)| Destination::Edge(result(child)));
    program.reduce(shard, [source], onward.chain([Destination::OutputsOf(local_ranks)]), false);
    finish(program)
}
