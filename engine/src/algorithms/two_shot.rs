//! Two-shot: each rank computes one part of the result, then hands it to those who need it.
//! On the direct path every byte is read once and written once.

use super::{Definition, flat};
use crate::operation::{Collective, Operation};
use crate::plan::MAX_TEAM;
use crate::topology::Topology;

pub const DEFINITION: Definition = Definition { cost, plan: flat::by_parts };

fn cost(operation: &Operation, topology: &Topology) -> Option<f64> {
    // With a root, the two shots use a link in opposite directions, and overlap.
    let passes = match operation.collective {
        Collective::AllReduce => 2.0,
        Collective::Broadcast | Collective::Reduce => 1.0,
        _ => return None,
    };
    let part = operation.block_bytes() as f64 / f64::from(topology.ranks);
    (topology.ranks <= MAX_TEAM)
        .then(|| 2.0 * topology.far_latency() + passes * topology.all_pairs_time(part))
}
