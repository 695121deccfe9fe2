//! Reducing towards a root and spreading from it along each rail, whatever shape the rail has.
//! Chains and trees share this.

use ringwright_types::operation::Collective;

use super::{Grid, PlanRequest};
use crate::plan::{Builder, Destination, Edge, Index, Peers, Phase, Slots, Source};

/// A team's neighbours, as team numbers.
pub struct TreeNode {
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
    Slots {
        inputs: grid.local_peer_slots(true),
        outputs: grid.local_peer_slots(true),
        edges: links,
    }
}

/// The program for the parts from `first_part`, of which each of the grid's relays takes one.
pub fn program(
    request: &PlanRequest,
    grid: Grid,
    slots: Slots,
    family: &TreeNode,
    first_part: u32,
) -> Builder {
    let collective = request.operation.collective;
    let (team, root) = (grid.local_ranks(), Peers::one(request.operation.root));
    let (relays, team_parts) = (grid.relays(), Index::members_from(first_part));
    let link = |team, flow, slot| Edge { peer: grid.rail(team), phase: flow, slot };
    let children = || (0..).zip(&family.children).filter_map(|(slot, &child)| Some((slot, child?)));

    let mut program = grid.builder(request, slots);
    if collective != Collective::Broadcast || root.contains(request.rank) {
        program.send_input(relays, team_parts);
    }
    let finish = |mut program: Builder| {
        if collective != Collective::Reduce || root.contains(request.rank) {
            program.recv_output(relays, team_parts);
        }
        program
    };
    let Some(number) = grid.relay_number() else { return finish(program) };
    let part = Index::constant(first_part + number);
    for team in family.parent.map(|parent| parent.0).into_iter().chain(children().map(|c| c.1)) {
        program.handshake_with(grid.rail(team));
    }

    if collective != Collective::Broadcast {
        let keeper = if collective == Collective::Reduce { root } else { Peers::one(request.rank) };
        let partial_sums =
            children().map(|(slot, child)| Source::Edge(link(child, Phase::Reduce, slot)));
        let destination = match family.parent {
            Some((parent, slot)) => Destination::Edge(link(parent, Phase::Reduce, slot)),
            None => Destination::OutputsOf(keeper),
        };
        let sources = partial_sums.chain([Source::InputsOf(team)]);
        program.reduce(part, sources, [destination], family.parent.is_none());
        if collective == Collective::Reduce {
            return finish(program);
        }
        // A phase of its own lets tiles follow each other up the rail without waiting for results.
        program.next_stage();
    }

    let result = |team| link(team, Phase::Broadcast, slots.edges - 1);
    let source = match family.parent {
        Some((parent, _)) => Source::Edge(result(parent)),
        None if collective == Collective::Broadcast => Source::InputsOf(root),
        None => Source::Output,
    };
    let onward = children().map(|(_, child)| Destination::Edge(result(child)));
    program.reduce(part, [source], onward.chain([Destination::OutputsOf(team)]), false);
    finish(program)
}
