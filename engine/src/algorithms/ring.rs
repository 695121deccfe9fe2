//! Ring: shards travel from each rank to the next. With a root, the ring is cut into a chain.
//!
//! The ring is written over nodes, so that the hierarchical algorithm is the same code: a node
//! combines its members' inputs as each shard passes, and shares each result that arrives.

use ringwright_types::operation::{Collective, Operation};

use super::relay::TreeNode;
use super::traffic::Traffic;
use super::{Definition, Grid, PlanRequest, relay};
use crate::plan::{Destination, Edge, Index, LocalSlots, Peers, Phase, Plan, Slots, Source};
use crate::topology::Topology;

pub(crate) const DEFINITION: Definition =
    Definition { cost, plan: |request| over_nodes(request, Grid::new(request, 1)) };

/// The steps on the critical path of a ring of `members`, and the share of the size that each
/// member sends.
pub fn steps_and_share(collective: Collective, members: u32) -> Option<(f64, f64)> {
    let steps = f64::from(members - 1);
    let all = f64::from(members);
    match collective {
        _ if members < 2 => None,
        Collective::AllReduce => Some((2.0 * steps, 2.0 * steps / all)),
        Collective::ReduceScatter | Collective::AllGather => Some((steps, steps / all)),
        Collective::Broadcast | Collective::Reduce => Some((steps, 1.0)),
        _ => None,
    }
}

/// The traffic of a closed ring on each rail, if there are several nodes.
pub(super) fn traffic(operation: &Operation, topology: &Topology) -> Option<Traffic> {
    let nodes = topology.logical_nodes();
    let is_closed = topology.nodes > 1 && !operation.collective.has_root();
    let (steps, _) = steps_and_share(operation.collective, nodes).filter(|_| is_closed)?;
    let rail = Traffic::of_rail(operation, topology);
    let bytes = rail.bytes / f64::from(nodes);
    Some(Traffic {
        bytes,
        crossings: steps,
        messages_on_path: steps,
        messages: steps,
        peers: 2.0,
        local_bytes: rail.local_bytes + 2.0 * steps * bytes,
        ..rail
    })
}

fn cost(operation: &Operation, topology: &Topology) -> Option<f64> {
    if topology.ranks_per_node == 1
        && let Some(traffic) = traffic(operation, topology)
    {
        return Some(traffic.time(&topology.links));
    }
    let (steps, share) = steps_and_share(operation.collective, topology.ranks)?;
    let crossing = 1.0 / f64::from(topology.ranks_per_node);
    let latency =
        crossing * topology.far_latency() + (1.0 - crossing) * topology.links.local_latency;
    let bytes = share * operation.size(topology.ranks) as f64;
    let own = topology.handshake_time(2.0) + steps * latency + bytes / topology.far_rate();
    // One ring leaves a node by one NIC, so a ring for each rail is never slower.
    let on_rails =
        super::Algorithm::Hierarchical.cost(operation, topology).filter(|_| topology.nodes > 1);
    Some(on_rails.map_or(own, |time| own.max(1.1 * time)))
}

pub fn over_nodes(request: &PlanRequest, grid: Grid) -> Plan {
    if request.operation.collective.has_root() {
        chain(request, grid)
    } else {
        circle(request, grid)
    }
}

fn chain(request: &PlanRequest, grid: Grid) -> Plan {
    let collective = request.operation.collective;
    let next = (grid.node + 1) % grid.nodes;
    let previous = (grid.node + grid.nodes - 1) % grid.nodes;
    // Data flows in the ring's direction either way.
    let (parent, child) =
        if collective == Collective::Broadcast { (previous, next) } else { (next, previous) };
    let root_node = request.operation.root / grid.ranks_per_node;
    let tree_node = TreeNode {
        parent: (grid.node != root_node).then_some((parent, 0)),
        children: vec![(child != root_node).then_some(child)],
    };
    let sharding = request.sharding(grid.relays().count);
    let slots = relay::slots(collective, grid, 1);
    let (program, counts) = grid.acyclic_builder(request, slots, sharding, 1);
    let program = relay::program(request, grid, program, 0, &tree_node, 0);
    request.assemble(sharding, counts, vec![program])
}

fn circle(request: &PlanRequest, grid: Grid) -> Plan {
    let collective = request.operation.collective;
    let reduces = collective.reduces();
    let gathers = collective != Collective::ReduceScatter;
    let has_rails = grid.ranks_per_node == request.topology.ranks_per_node;
    let traffic = traffic(&request.operation, request.topology).filter(|_| has_rails);
    let request = &traffic.map_or(*request, |traffic| request.limited_to(&traffic, 1));
    let sharding = request.sharding(request.ranks());
    let mut slots = Slots {
        inputs: grid.local_peer_slots(reduces),
        outputs: grid.local_peer_slots(gathers),
        edges: 1,
        ..Slots::default()
    };
    // With one slot for its edge, every rank of a ring would wait for the next.
    if request.needs_larger_chunks(sharding, slots.counts(), 1) {
        slots.local = LocalSlots::Shared;
    }
    let edge = |node| Edge { peer: grid.rail(node), phase: Phase::Reduce, slot: 0 };
    let next = edge(grid.node + 1);
    let previous = edge(grid.node + grid.nodes - 1);
    let onward = Destination::Edge(next);
    let arriving = Source::Edge(previous);
    let local_ranks = grid.local_ranks();
    let inputs = Source::InputsOf(local_ranks);
    let outputs = Destination::OutputsOf(local_ranks);
    // The shards that belong to the node `behind` places back, one place further each round.
    let shards = |behind: u32| {
        let first = (i64::from(grid.node) - i64::from(behind)) * i64::from(grid.ranks_per_node);
        let at = |local_rank: u32| {
            Index::cycle(
                first + i64::from(local_rank),
                -(grid.ranks_per_node as i32),
                request.ranks(),
            )
        };
        (at(grid.local_rank), at(0).across_members())
    };
    let middle_rounds = grid.nodes - 2;

    let mut program = grid.builder(request, slots);
    program.handshake_with(next.peer);
    program.handshake_with(previous.peer);
    if reduces {
        program.send_input(local_ranks, shards(1).1);
        program.reduce(shards(1).0, [inputs], [onward], false);
        program.repeat(middle_rounds);
        program.send_input(local_ranks, shards(2).1);
        program.reduce(shards(2).0, [arriving, inputs], [onward], false);
        program.repeat(1);
        program.send_input(local_ranks, shards(0).1);
    }
    match collective {
        Collective::ReduceScatter => {
            program.reduce(shards(0).0, [arriving, inputs], [Destination::WholeOutput], true);
        }
        Collective::AllGather => {
            program.reduce(shards(0).0, [Source::WholeInput], [onward, outputs], true)
        }
        // A result can take a shared slot only once the input has left it.
        _ if slots.local == LocalSlots::Shared && grid.ranks_per_node > 1 => {
            let kept = Destination::OutputsOf(Peers::one(request.rank));
            program.reduce(shards(0).0, [arriving, inputs], [onward, kept], true);
            program.reduce(shards(0).0, [Source::Output], [outputs], false);
        }
        _ => program.reduce(shards(0).0, [arriving, inputs], [onward, outputs], true),
    }
    if gathers {
        program.recv_output(local_ranks, shards(0).1);
        program.repeat(middle_rounds);
        program.reduce(shards(1).0, [arriving], [onward, outputs], false);
        program.recv_output(local_ranks, shards(1).1);
        program.repeat(1);
        program.reduce(shards(grid.nodes - 1).0, [arriving], [outputs], false);
        program.recv_output(local_ranks, shards(grid.nodes - 1).1);
    }
    request.assemble(sharding, slots.counts(), vec![program])
}
