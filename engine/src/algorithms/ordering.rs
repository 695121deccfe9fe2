//! Turns a plan that was written for positions into one for ranks.

use std::sync::Arc;

use ringwright_types::Rank;
use ringwright_types::operation::Operation;

use super::PlanRequest;
use crate::plan::{Form, Index, Op, Operand, Peers, Plan, Storage};

/// Runs `plan` on the ranks' positions in the topology's order, if it has one.
pub fn plan_in_order(request: &PlanRequest, plan: fn(&PlanRequest) -> Plan) -> Plan {
    let PlanRequest { operation, topology, rank, .. } = *request;
    let Some(order) = &topology.order else { return plan(request) };
    let by_position = PlanRequest {
        operation: Operation { root: topology.position_of(operation.root), ..operation },
        topology: &topology.by_position(),
        rank: topology.position_of(rank),
        ..*request
    };
    let has_blocks = operation.collective.blocks(topology.ranks) > 1;
    relabel(plan(&by_position), &order.ranks, has_blocks)
}

/// Where a buffer has a block for each rank, the blocks belong to ranks and not to positions.
fn relabel(mut plan: Plan, order: &Arc<[Rank]>, has_blocks: bool) -> Plan {
    let to_ranks = |peers: &mut Peers| {
        if peers.rank == Index::constant(peers.rank.base) {
            peers.rank.base = order[peers.rank.base as usize];
        } else {
            peers.rank.form = Form::Ordered;
        }
    };
    // A constant names the only shard of a buffer without blocks.
    let to_blocks = |shard: &mut Index| {
        if has_blocks && shard.modulus != 0 {
            shard.form = Form::Ordered;
        }
    };
    let relabel_operand = |operand: &mut Operand| {
        to_ranks(&mut operand.peers);
        if matches!(operand.storage, Storage::Input | Storage::Output) {
            to_blocks(&mut operand.at);
        }
    };
    for program in &mut plan.programs {
        program.handshake_sets.iter_mut().for_each(to_ranks);
        for op in program.stages.iter_mut().flatten().flat_map(|body| &mut body.ops) {
            match op {
                Op::Reduce { shard, sources, destinations, .. } => {
                    to_blocks(shard);
                    sources.iter_mut().chain(destinations).for_each(relabel_operand);
                }
                Op::Copy { shard, source, destination } => {
                    to_blocks(shard);
                    relabel_operand(source);
                    relabel_operand(destination);
                }
                Op::Signal { peers, .. } | Op::Wait { peers, .. } => to_ranks(peers),
                Op::Control(_) => {}
            }
        }
    }
    Plan { rank: order[plan.rank as usize], order: Some(order.clone()), ..plan }
}
