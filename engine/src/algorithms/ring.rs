//! Ring: parts travel from each rank to the next. With a root, the ring is cut into a chain.
//!
//! The ring is written over teams, so that the hierarchical algorithm is the same code: a team
//! combines its members' inputs as each part passes, and shares each result that arrives.

use super::relay::{self, Family};
use super::{Definition, Grid, Request};
use crate::operation::{Collective, Operation};
use crate::plan::{Destination, Flow, Index, Link, Plan, Slots, Source};
use crate::topology::Topology;

pub(crate) const DEFINITION: Definition =
    Definition { cost, plan: |request| over_teams(request, Grid::new(request, 1)) };

/// The steps on the critical path of a ring of `members`, and the share of the size that each
/// member sends.
pub fn steps_and_share(collective: Collective, members: u32) -> Option<(f64, f64)> {
    let (steps, all) = (f64::from(members - 1), f64::from(members));
    match collective {
        _ if members < 2 => None,
        Collective::AllReduce => Some((2.0 * steps, 2.0 * steps / all)),
        Collective::ReduceScatter | Collective::AllGather => Some((steps, steps / all)),
        Collective::Broadcast | Collective::Reduce => Some((steps, 1.0)),
        _ => None,
    }
}

fn cost(operation: &Operation, topology: &Topology) -> Option<f64> {
    let (steps, share) = steps_and_share(operation.collective, topology.ranks)?;
    let crossing = 1.0 / f64::from(topology.team);
    let latency =
        crossing * topology.far_latency() + (1.0 - crossing) * topology.links.local_latency;
    Some(steps * latency + share * operation.size(topology.ranks) as f64 / topology.far_rate())
}

pub fn over_teams(request: &Request, grid: Grid) -> Plan {
    if request.operation.collective.has_root() {
        chain(request, grid)
    } else {
        circle(request, grid)
    }
}

fn chain(request: &Request, grid: Grid) -> Plan {
    let collective = request.operation.collective;
    let (next, previous) =
        ((grid.team + 1) % grid.teams, (grid.team + grid.teams - 1) % grid.teams);
    // Data flows in the ring's direction either way.
    let (parent, child) =
        if collective == Collective::Broadcast { (previous, next) } else { (next, previous) };
    let root_team = request.operation.root / grid.size;
    let family = Family {
        parent: (grid.team != root_team).then_some((parent, 0)),
        children: vec![(child != root_team).then_some(child)],
    };
    let slots = relay::slots(collective, grid, 1);
    let program = relay::program(request, grid, slots, &family, 0);
    request.assemble(request.cut(grid.relays().count), slots.chunks(), vec![program])
}

fn circle(request: &Request, grid: Grid) -> Plan {
    let collective = request.operation.collective;
    let (reduces, gathers) = (collective.reduces(), collective != Collective::ReduceScatter);
    let slots = Slots { offers: grid.mates(reduces), deliveries: grid.mates(gathers), links: 1 };
    let link = |team| Link { peer: grid.rail(team), flow: Flow::Inward, slot: 0 };
    let (next, previous) = (link(grid.team + 1), link(grid.team + grid.teams - 1));
    let (onward, arriving) = (Destination::Link(next), Source::Link(previous));
    let team = grid.members();
    let (inputs, outputs) = (Source::InputsOf(team), Destination::OutputsOf(team));
    // The parts that belong to the team `behind` places back, one place further each round.
    let parts = |behind: u32| {
        let first = (i64::from(grid.team) - i64::from(behind)) * i64::from(grid.size);
        let at =
            |seat: u32| Index::cycle(first + i64::from(seat), -(grid.size as i32), request.ranks());
        (at(grid.seat), at(0).across_members())
    };
    let middle_rounds = grid.teams - 2;

    let mut program = grid.builder(request, slots);
    program.greet(next.peer);
    program.greet(previous.peer);
    if reduces {
        program.offer(team, parts(1).1);
        program.combine(parts(1).0, [inputs], [onward], false);
        program.repeat(middle_rounds);
        program.offer(team, parts(2).1);
        program.combine(parts(2).0, [arriving, inputs], [onward], false);
        program.repeat(1);
        program.offer(team, parts(0).1);
    }
    match collective {
        Collective::ReduceScatter => {
            program.combine(parts(0).0, [arriving, inputs], [Destination::WholeOutput], true);
        }
        Collective::AllGather => {
            program.combine(parts(0).0, [Source::WholeInput], [onward, outputs], true)
        }
        _ => program.combine(parts(0).0, [arriving, inputs], [onward, outputs], true),
    }
    if gathers {
        program.accept(team, parts(0).1);
        program.repeat(middle_rounds);
        program.combine(parts(1).0, [arriving], [onward, outputs], false);
        program.accept(team, parts(1).1);
        program.repeat(1);
        program.combine(parts(grid.teams - 1).0, [arriving], [outputs], false);
        program.accept(team, parts(grid.teams - 1).1);
    }
    request.assemble(request.cut(request.ranks()), slots.chunks(), vec![program])
}
