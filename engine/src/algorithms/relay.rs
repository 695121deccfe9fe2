//! Reducing towards a root and spreading from it along each rail, whatever shape the rail has.
//! Chains and trees share this.

use super::{Grid, Request};
use crate::operation::Collective;
use crate::plan::{Builder, Destination, Flow, Index, Link, Peers, Slots, Source};

/// A team's neighbours, as team numbers.
pub struct Family {
    /// The parent, and which of its children this team is.
    pub parent: Option<(u32, u32)>,
    pub children: Vec<Option<u32>>,
}

pub fn slots(collective: Collective, grid: Grid, children: u32) -> Slots {
    let links = match collective {
        Collective::Broadcast => 1,
        Collective::Reduce => children,
        _ => children + 1,
    };
    Slots { offers: grid.mates(true), deliveries: grid.mates(true), links }
}

/// The program for the parts from `first_part`, of which each of the grid's relays takes one.
pub fn program(
    request: &Request,
    grid: Grid,
    slots: Slots,
    family: &Family,
    first_part: u32,
) -> Builder {
    let collective = request.operation.collective;
    let (team, root) = (grid.members(), Peers::one(request.operation.root));
    let (relays, team_parts) = (grid.relays(), Index::members_from(first_part));
    let link = |team, flow, slot| Link { peer: grid.rail(team), flow, slot };
    let children = || (0..).zip(&family.children).filter_map(|(slot, &child)| Some((slot, child?)));

    let mut program = grid.builder(request, slots);
    if collective != Collective::Broadcast || root.contains(request.rank) {
        program.offer(relays, team_parts);
    }
    let finish = |mut program: Builder| {
        if collective != Collective::Reduce || root.contains(request.rank) {
            program.accept(relays, team_parts);
        }
        program
    };
    let Some(number) = grid.relay_number() else { return finish(program) };
    let part = Index::constant(first_part + number);
    for team in family.parent.map(|parent| parent.0).into_iter().chain(children().map(|c| c.1)) {
        program.greet(grid.rail(team));
    }

    if collective != Collective::Broadcast {
        let keeper = if collective == Collective::Reduce { root } else { Peers::one(request.rank) };
        let partial_sums =
            children().map(|(slot, child)| Source::Link(link(child, Flow::Inward, slot)));
        let destination = match family.parent {
            Some((parent, slot)) => Destination::Link(link(parent, Flow::Inward, slot)),
            None => Destination::OutputsOf(keeper),
        };
        let sources = partial_sums.chain([Source::InputsOf(team)]);
        program.combine(part, sources, [destination], family.parent.is_none());
        if collective == Collective::Reduce {
            return finish(program);
        }
        // A phase of its own lets tiles follow each other up the rail without waiting for results.
        program.next_phase();
    }

    let result = |team| link(team, Flow::Outward, slots.links - 1);
    let source = match family.parent {
        Some((parent, _)) => Source::Link(result(parent)),
        None if collective == Collective::Broadcast => Source::InputsOf(root),
        None => Source::Output,
    };
    let onward = children().map(|(_, child)| Destination::Link(result(child)));
    program.combine(part, [source], onward.chain([Destination::OutputsOf(team)]), false);
    finish(program)
}
