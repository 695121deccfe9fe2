//! Send and receive. The peer is a parameter of the launch, so one plan serves every peer.

use super::PlanRequest;
use crate::plan::{
    Builder, Destination, Edge, Index, MAX_PIPELINE_DEPTH, Opening, PIPELINE_DEPTH, Peers, Phase,
    Plan, Protocol, Slots, Source,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Send,
    Receive,
    /// A rank's send to itself together with the matching receive.
    Local,
}

pub fn plan(request: &PlanRequest, role: Role) -> Plan {
    let slots = Slots { edges: 1, ..Slots::default() };
    let edge = Edge { peer: Peers::PARTNER, phase: Phase::Reduce, slot: 0 };
    let mut program = Builder::new(request.rank, request.protocol, slots);
    if role != Role::Local {
        program.handshake_with(Peers::PARTNER);
    }
    let operands = match (role, request.protocol) {
        (Role::Local, _) => Some((Source::WholeInput, Destination::WholeOutput)),
        (Role::Send, Protocol::Direct) => {
            Some((Source::WholeInput, Destination::OutputsOf(Peers::PARTNER)))
        }
        (Role::Send, _) => Some((Source::WholeInput, Destination::Edge(edge))),
        (Role::Receive, Protocol::Direct) => None,
        (Role::Receive, _) => Some((Source::Edge(edge), Destination::WholeOutput)),
    };
    if let Some((source, destination)) = operands {
        program.reduce(Index::ZERO, [source], [destination], false);
    }
    let has_network = request.resources.network.is_some();
    let opening = match (role, request.protocol) {
        (Role::Send, Protocol::Ll) => Opening::EagerSend,
        (Role::Send, Protocol::Staged) if has_network => Opening::SendThroughNetwork,
        _ => Opening::Plain,
    };
    // A credit takes long to cross a network, so more and smaller messages are on their way.
    let depth = if has_network { MAX_PIPELINE_DEPTH } else { PIPELINE_DEPTH };
    let programs = vec![program.finish(opening)];
    request.assemble_programs(request.sharding(1), slots.counts_at_depth(depth), programs, 1)
}
