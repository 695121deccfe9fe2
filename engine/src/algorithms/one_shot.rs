//! One-shot: every contribution goes straight to the ranks that need it, in one step.

use super::{Definition, Grid, Request, flat};
use crate::operation::{Collective, Operation};
use crate::plan::{Destination, Index, MAX_TEAM, Peers, Plan, Slots, Source};
use crate::topology::Topology;

pub const DEFINITION: Definition = Definition { cost, plan };

fn cost(operation: &Operation, topology: &Topology) -> Option<f64> {
    let applies = topology.ranks <= MAX_TEAM
        && !matches!(operation.collective, Collective::AllToAll | Collective::SendRecv);
    // Two ranks send no more than with two shots, but each folds all of the message.
    let folding = if operation.collective == Collective::AllReduce { 1.05 } else { 1.0 };
    let moving = folding * topology.all_pairs_time(operation.block_bytes() as f64);
    applies.then(|| topology.far_latency() + moving)
}

fn plan(request: &Request) -> Plan {
    let grid = Grid::new(request, request.ranks());
    let (everyone, root) = (grid.members(), Peers::one(request.operation.root));
    let recipients = match request.operation.collective {
        Collective::AllReduce => everyone,
        Collective::Reduce => root,
        Collective::Broadcast => return broadcast(request, grid),
        _ => return flat::by_parts(request),
    };
    let slots = Slots { offers: grid.mates(true), ..Slots::default() };

    let mut program = grid.builder(request, slots);
    program.offer(recipients, Index::ZERO);
    if recipients.contains(request.rank) {
        let sources = [Source::InputsOf(everyone)];
        program.combine(Index::ZERO, sources, [Destination::WholeOutput], true);
    }
    request.assemble(request.cut(1), slots.chunks(), vec![program])
}

fn broadcast(request: &Request, grid: Grid) -> Plan {
    let (root, slots) = (request.operation.root, Slots { deliveries: 1, ..Slots::default() });
    let mut program = grid.builder(request, slots);
    if request.rank == root {
        let everyone = [Destination::OutputsOf(grid.members())];
        program.combine(Index::ZERO, [Source::WholeInput], everyone, false);
    } else {
        program.accept(Peers::one(root), Index::ZERO);
    }
    request.assemble(request.cut(1), slots.chunks(), vec![program])
}
