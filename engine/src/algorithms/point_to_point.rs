//! Send and receive. The peer is a parameter of the launch, so one plan serves every peer.

use super::Request;
use crate::plan::{Builder, Destination, Flow, Index, Link, Path, Peers, Plan, Slots, Source};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Send,
    Receive,
    /// A rank's send to itself together with the matching receive.
    Local,
}

pub fn plan(request: &Request, role: Role) -> Plan {
    let slots = Slots { links: 1, ..Slots::default() };
    let link = Link { peer: Peers::PARTNER, flow: Flow::Inward, slot: 0 };
    let mut program = Builder::new(request.rank, request.path, slots);
    if role != Role::Local {
        program.greet(Peers::PARTNER);
    }
    let operands = match (role, request.path) {
        (Role::Local, _) => Some((Source::WholeInput, Destination::WholeOutput)),
        (Role::Send, Path::Direct) => {
            Some((Source::WholeInput, Destination::OutputsOf(Peers::PARTNER)))
        }
        (Role::Send, _) => Some((Source::WholeInput, Destination::Link(link))),
        (Role::Receive, Path::Direct) => None,
        (Role::Receive, _) => Some((Source::Link(link), Destination::WholeOutput)),
    };
    if let Some((source, destination)) = operands {
        program.combine(Index::ZERO, [source], [destination], false);
    }
    request.assemble(request.cut(1), slots.chunks(), vec![program])
}
