//! An all-reduce in which nodes exchange their sums in small groups, level by level.
//!
//! It crosses the network half as often as a tree, since no result has to come back down. Every
//! level sends a rail's whole share, so it suits small messages, and two nodes.

use ringwright_types::operation::Operation;

use super::traffic::Traffic;
use super::{Grid, PlanRequest};
use crate::plan::{Destination, Edge, Index, Peers, Phase, Plan, Slots, Source};
use crate::topology::Topology;

/// The most nodes in a group.
pub const RADICES: [u32; 3] = [2, 4, 8];
/// The plan of more levels would not fit in a kernel's arguments.
const MAX_LEVELS: usize = 8;

/// The sizes of the groups at each level. Returns `None` if the nodes cannot be divided so.
fn group_sizes(topology: &Topology, radix: u32) -> Option<Vec<u32>> {
    let mut rest = topology.logical_nodes();
    let mut sizes = Vec::new();
    while rest > 1 {
        let size = (2..=radix).rfind(|&size| rest.is_multiple_of(size))?;
        sizes.push(size);
        rest /= size;
    }
    let has_short_strides = i16::try_from(topology.ranks).is_ok();
    (has_short_strides && (1..=MAX_LEVELS).contains(&sizes.len())).then_some(sizes)
}

pub fn traffic(operation: &Operation, topology: &Topology, radix: u32) -> Option<Traffic> {
    let sizes = group_sizes(topology, radix)?;
    let peers = f64::from(sizes.iter().map(|size| size - 1).sum::<u32>());
    let levels = sizes.len() as f64;
    let rail = Traffic::of_rail(operation, topology);
    Some(Traffic {
        crossings: levels,
        messages_on_path: peers,
        messages: peers,
        messages_between_chunks: peers / levels,
        peers,
        local_bytes: rail.local_bytes + (peers + 3.0 * levels) * rail.bytes,
        ..rail
    })
}

pub fn plan(request: &PlanRequest, radix: u32) -> Plan {
    let sizes = group_sizes(request.topology, radix).expect("its traffic has been estimated");
    let grid = Grid::new(request, request.topology.ranks_per_node);
    let local_ranks = grid.local_ranks();
    let sharding = request.sharding(grid.ranks_per_node);
    let peer_slots = grid.local_peer_slots(true);
    let edges = sizes.iter().map(|size| size - 1).sum();
    let slots = Slots { inputs: peer_slots, outputs: peer_slots, edges, ..Slots::default() };
    let (mut program, counts) = grid.acyclic_builder(request, slots, sharding, 1);
    let shard = Index::constant(grid.local_rank);

    program.send_input(local_ranks, Index::members_from(0));
    let mut sources = vec![Source::InputsOf(local_ranks)];
    let mut stride = grid.ranks_per_node;
    let mut first_slot = 0;
    for size in sizes {
        let place = request.rank / stride % size;
        let members = |first: u32, count: u32| {
            let first_rank = request.rank - place * stride + first * stride;
            let rank = Index { per_member: stride as i16, ..Index::constant(first_rank) };
            if count == 1 {
                Some(Peers::one(first_rank))
            } else {
                (count > 0).then_some(Peers { rank, count })
            }
        };
        let before = members(0, place);
        let after = members(place + 1, size - place - 1);
        let edge =
            |peers: Option<Peers>, slot| Some(Edge { peer: peers?, phase: Phase::Reduce, slot });
        for peers in before.into_iter().chain(after) {
            program.handshake_with(peers);
        }
        // A receiver has no slot for itself, so this rank's is one lower at those before it.
        let own_slot = first_slot + place;
        let sent = [edge(before, own_slot.saturating_sub(1)), edge(after, own_slot)];
        let kept = Destination::OutputsOf(Peers::one(request.rank));
        let destinations = sent.into_iter().flatten().map(Destination::Edge).chain([kept]);
        program.reduce(shard, sources, destinations, false);
        // All members of a group reduce in one order.
        let in_order = [
            edge(before, first_slot).map(Source::Edge),
            Some(Source::Output),
            edge(after, own_slot).map(Source::Edge),
        ];
        sources = in_order.into_iter().flatten().collect();
        stride *= size;
        first_slot += size - 1;
    }
    program.reduce(shard, sources, [Destination::OutputsOf(local_ranks)], true);
    program.recv_output(local_ranks, Index::members_from(0));
    request.assemble(sharding, counts, vec![program])
}
