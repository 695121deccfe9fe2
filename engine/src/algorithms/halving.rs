//! Recursive halving and doubling: a reduce-scatter and an all-gather in logarithmic steps.
//!
//! Ranks beyond the largest power of two hand their input to a proxy and get the result back.
//! Every message has a slot of its own, and the partner's reply shows that it is free again.

use ringwright_types::operation::{Collective, Operation};

use super::{Definition, PlanRequest};
use crate::plan::{
    Builder, FlowControl, Form, Index, Op, Operand, Peers, Phase, Plan, Sharding, SlotCounts,
    Slots, Storage,
};
use crate::topology::Topology;

pub const DEFINITION: Definition = Definition { cost, plan };

/// Scratch holds three chunks for each rank, and the smallest scratch sets this limit.
const MAX_RANKS: u32 = 511;

fn cost(operation: &Operation, topology: &Topology) -> Option<f64> {
    if operation.collective != Collective::AllReduce || !(2..=MAX_RANKS).contains(&topology.ranks) {
        return None;
    }
    let proxied = if topology.ranks.is_power_of_two() { 0.0 } else { 1.0 };
    let steps = 2.0 * (f64::from(topology.ranks.ilog2()) + proxied);
    let rate = topology.far_rate().min(topology.links.all_pairs_rate);
    // Each level is a send and then a receive, which do not overlap.
    Some(
        topology.handshake_time(steps / 2.0)
            + 1.25 * steps * topology.far_latency()
            + (2.0 + 2.0 * proxied) * operation.block_bytes() as f64 / rate,
    )
}

fn message(peer: Index, phase: Phase, slot: Index) -> Operand {
    let storage = Storage::Slot { phase, flow_control: FlowControl::Implicit };
    Operand { peers: Peers { rank: peer, count: 1 }, storage, at: slot }
}

fn op(
    shard: Index,
    span: Index,
    sources: Vec<Operand>,
    destination: Operand,
    is_last_reduction: bool,
) -> Op {
    Op::Reduce { shard, span, sources, destinations: vec![destination], is_last_reduction }
}

fn plan(request: &PlanRequest) -> Plan {
    let rank = request.rank;
    let levels = request.ranks().ilog2();
    let core = 1 << levels;
    let mut program = Builder::new(rank, request.protocol, Slots::default());
    let input = program.own(Storage::Input, Index::ZERO);
    let output = program.own(Storage::Output, Index::ZERO);
    let whole = |sources, to| op(Index::ZERO, Index::constant(core), sources, to, false);
    let outer_peer = Some(rank ^ core).filter(|&outer_peer| outer_peer < request.ranks());
    let with_outer_peer =
        |outer_peer| message(Index::constant(outer_peer), Phase::Reduce, Index::constant(2 * core));

    match outer_peer {
        Some(proxy) if rank >= core => {
            program.push(whole(vec![input], with_outer_peer(proxy)));
            program.push(whole(vec![with_outer_peer(proxy)], output));
        }
        Some(extra_rank) => {
            program.push(whole(vec![input, with_outer_peer(extra_rank)], output));
            halve_and_double(&mut program, rank, levels, Storage::Output);
            program.repeat(1);
            program.push(whole(vec![output], with_outer_peer(extra_rank)));
        }
        None => halve_and_double(&mut program, rank, levels, Storage::Input),
    }
    if let Some(outer_peer) = outer_peer {
        program.handshake_with(Peers::one(outer_peer));
    }
    let sharding = Sharding::Interleaved { bytes: request.operation.block_bytes(), shards: core };
    request.assemble(sharding, SlotCounts::plain(3 * core).sending(core), vec![program])
}

/// At level `l` a rank and its partner differ in bit `l` and trade `2^l` shards.
fn halve_and_double(program: &mut Builder, rank: u32, levels: u32, first_source: Storage) {
    let partners = Index { form: Form::Flip, ..Index::members_from(rank) };
    program.handshake_with(Peers { rank: partners, count: levels });

    let mut trade = |start: u32, per_round: i16, rounds: u32, source: Storage| {
        let by_level = |form, base| Index { form, base, start, per_round, ..Index::ZERO };
        let mine = by_level(Form::Half, rank);
        let theirs = by_level(Form::OtherHalf, rank);
        let partner = by_level(Form::Flip, rank);
        let span = by_level(Form::Power, 0);
        program.repeat(rounds);
        let steps = if per_round > 0 {
            let results = message(partner, Phase::Broadcast, by_level(Form::Power, 1 << levels));
            [
                op(mine, span, vec![program.own(source, mine)], results, false),
                op(theirs, span, vec![results], program.own(Storage::Output, theirs), false),
            ]
        } else {
            let sums = message(partner, Phase::Reduce, span);
            let total = program.own(Storage::Output, mine);
            [
                op(theirs, span, vec![program.own(source, theirs)], sums, false),
                op(mine, span, vec![program.own(source, mine), sums], total, start == 0),
            ]
        };
        for op in steps {
            program.push(op);
        }
    };
    trade(levels - 1, -1, 1, first_source);
    if levels > 1 {
        trade(levels - 2, -1, levels - 2, Storage::Output);
        trade(0, -1, 1, Storage::Output);
    }
    trade(0, 1, levels, Storage::Output);
}
