//! Send and receive. The peer is a parameter of the launch, so one plan serves every peer.

use super::PlanRequest;
use crate::plan::{Builder, Destination, Edge, Index, Peers, Phase, Plan, Protocol, Slots, Source};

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
    request.assemble(request.sharding(1), slots.total(), vec![program])
}
