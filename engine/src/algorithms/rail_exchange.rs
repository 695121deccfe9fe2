//! An all-to-all across nodes. A rank sends its blocks for another node in one message along its
//! rail, and the receiver hands them out within that node.
//!
//! That takes fewer and larger messages than pairwise, and none changes rails. Nodes `a` and `b`
//! meet in round `(a + b) mod nodes`, so it works in place. The channels of a group divide the rounds.

use ringwright_types::operation::Operation;

use super::traffic::Traffic;
use super::{Grid, PlanRequest};
use crate::plan::{
    FlowControl, Index, LocalSlots, Op, Operand, Peers, Phase, Plan, SlotCounts, Slots, Storage,
};
use crate::topology::Topology;

const INVITATION: u8 = Phase::Reduce.credit();
/// The most rounds whose messages a channel sends before it receives any.
const MAX_ROUNDS_AHEAD: u32 = 16;
const USUAL_CHANNELS: u32 = 32;

/// The most channels that divide the rounds evenly.
fn channels_per_group(topology: &Topology, channels: u32) -> u32 {
    let nodes = topology.logical_nodes();
    let divides =
        |&count: &u32| nodes.is_multiple_of(count) && u16::try_from(topology.ranks / count).is_ok();
    (2..=channels.min(nodes)).rfind(divides).unwrap_or(1)
}

pub fn traffic(operation: &Operation, topology: &Topology) -> Traffic {
    let nodes = f64::from(topology.logical_nodes());
    let local_ranks = f64::from(topology.ranks_per_node);
    let bytes = operation.block_bytes() as f64 * local_ranks;
    let channels_per_group = f64::from(channels_per_group(topology, USUAL_CHANNELS));
    Traffic {
        bytes,
        parts: local_ranks,
        crossings: nodes / channels_per_group,
        messages_on_path: nodes - 1.0,
        messages: nodes - 1.0,
        messages_between_chunks: nodes - 1.0,
        is_pipelined: false,
        channels_per_group,
        peers: nodes - 1.0,
        local_bytes: 6.0 * bytes * nodes,
        node_bytes: bytes * nodes * (local_ranks - 1.0) / local_ranks,
    }
}

pub fn plan(request: &PlanRequest) -> Plan {
    let PlanRequest { operation, topology, .. } = *request;
    let grid = Grid::new(request, topology.ranks_per_node);
    let parts = grid.ranks_per_node;
    let most_channels =
        if request.resources.is_sequential { 1 } else { request.resources.channels };
    let channels = channels_per_group(topology, most_channels);
    let rounds = grid.nodes / channels;
    let request = &request.limited_to(&traffic(&operation, topology), channels);
    let sharding = request.sharding(1);
    let counts = |rounds_ahead: u32, send_depth| SlotCounts {
        joined: parts,
        send_depth,
        ..SlotCounts::plain(parts - 1 + rounds_ahead * parts).sending(parts)
    };
    // If no slot is used twice, no sender has to wait for an invitation.
    let all_ahead = counts(rounds, u64::from(rounds).next_power_of_two().min(4));
    let sends_ahead =
        rounds <= MAX_ROUNDS_AHEAD && request.has_one_chunk_a_group(sharding, all_ahead, channels);

    let per_channel = if channels > 1 { (rounds * parts) as u16 } else { 0 };
    let in_partner_node = |local_rank: u32| {
        let first = i64::from(local_rank) - i64::from(grid.node * parts);
        Index { per_channel, ..Index::cycle(first, parts as i32, topology.ranks) }
    };
    let partner = Peers { rank: in_partner_node(grid.local_rank), count: 1 };
    let shard = in_partner_node(0).across_members();
    let message = Operand {
        peers: Peers::joined(partner.rank, parts),
        storage: Storage::Slot { phase: Phase::Reduce, flow_control: FlowControl::Implicit },
        at: Index {
            per_round: if sends_ahead { parts as i16 } else { 0 },
            ..Index::members_from(parts - 1)
        },
    };

    let slots = Slots { inputs: parts - 1, local: LocalSlots::Shared, ..Slots::default() };
    let mut program = grid.builder(request, slots);
    let all_partners = Index { per_round: 0, per_member: parts as i16, ..partner.rank };
    program.handshake_with(Peers { rank: all_partners, count: rounds });
    program.repeat(rounds);
    if !sends_ahead {
        program.push(Op::Signal { peers: partner, semaphore: INVITATION });
        program.push(Op::Wait { peers: partner, semaphore: INVITATION });
    }
    let input = program.own(Storage::Input, shard);
    program.push(Op::Copy { shard, source: input, destination: message });
    if sends_ahead {
        program.repeat(rounds);
    }
    let onward = program.local_message(grid.local_ranks(), Phase::Reduce, false);
    program.push(Op::Copy { shard, source: message, destination: onward });
    program.recv_input(grid.local_ranks(), shard);
    let counts = if sends_ahead { all_ahead } else { counts(1, 1) };
    request.assemble_programs(sharding, counts, vec![request.finish(program)], channels)
}
