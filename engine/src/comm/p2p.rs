//! The order in which a group's sends and receives are launched.
//!
//! Those that do not fit in one batch follow in later ones. All ranks cut the same global order, so
//! the earliest unfinished send and its receive can always run.

use ringwright_types::operation::Operation;
use ringwright_types::{Address, Rank};
use rustc_hash::FxHashMap;

use super::args::P2pArgs;
use crate::algorithms::point_to_point::Role;

/// A send, a receive, or a rank's send to itself together with its receive.
pub(super) struct P2pTask {
    pub order: P2pOrder,
    pub role: Role,
    pub peer: Rank,
    pub operation: Operation,
    pub input: Address,
    pub output: Address,
}

/// A message's place in the global order. Its sender and its receiver work out the same one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct P2pOrder {
    /// How many earlier messages of the group have the same sender and receiver. Two such messages
    /// share signal pads, and so never share a batch.
    pub repetition: u32,
    distance: u32,
    sender: Rank,
}

/// The tasks of a validated group, in their order.
pub(super) fn schedule(group: &[P2pArgs], rank: Rank, ranks: u32) -> Vec<P2pTask> {
    let mut own_receives = group.iter().filter(|args| args.peer == rank && !args.is_send);
    let mut repetitions = FxHashMap::<(bool, Rank), u32>::default();
    let mut tasks = Vec::with_capacity(group.len());
    for args in group {
        let P2pArgs { is_send, peer, address, .. } = *args;
        let (role, input, output) = match (is_send, peer == rank) {
            (true, true) => {
                (Role::Local, address, own_receives.next().map_or(0, |own| own.address))
            }
            (false, true) => continue,
            (true, false) => (Role::Send, address, 0),
            (false, false) => (Role::Receive, 0, address),
        };
        let sender = if is_send { rank } else { peer };
        let receiver = if is_send { peer } else { rank };
        let count = repetitions.entry((is_send, peer)).or_default();
        let order =
            P2pOrder { repetition: *count, distance: (receiver + ranks - sender) % ranks, sender };
        *count += 1;
        tasks.push(P2pTask { order, role, peer, operation: args.operation(), input, output });
    }
    tasks.sort_by_key(|task| task.order);
    tasks
}
