//! Hierarchical: two-shot inside each node, and one ring across the nodes for each local rank.
//! Every rank's network link carries an equal share, and only the nodes add to the ring's length.
//!
//! A root's own link already carries the whole message. Where that link is the limit, the root's
//! rail stays idle, and the others share its shard.

use ringwright_types::operation::{Collective, Operation};

use super::{Definition, Grid, PlanRequest, rail_exchange, ring};
use crate::plan::Plan;
use crate::topology::Topology;

pub const DEFINITION: Definition = Definition { cost, plan };

/// Seconds for each byte, if a rail carries `across` of its shard, and the busiest link within a node
/// `inside` of the message.
fn byte_time(topology: &Topology, rails: u32, [across, inside]: [f64; 2]) -> f64 {
    (across / f64::from(rails) / topology.far_rate()).max(inside / topology.links.all_pairs_rate)
}

/// With a root: the seconds for each byte, and whether its rail is idle.
fn rooted_byte_time(topology: &Topology) -> (f64, bool) {
    let local_ranks = topology.ranks_per_node;
    let with_root = byte_time(
        topology,
        local_ranks,
        [1.0, 2.0 * f64::from(local_ranks - 1) / f64::from(local_ranks)],
    );
    let without = byte_time(topology, local_ranks - 1, [1.0; 2]);
    (with_root.min(without), without < with_root)
}

fn cost(operation: &Operation, topology: &Topology) -> Option<f64> {
    if operation.collective == Collective::AllToAll {
        let is_grid = topology.nodes > 1 && topology.ranks_per_node > 1;
        return is_grid.then(|| {
            rail_exchange::traffic(operation, topology).time(&topology.links)
                + 2.0 * topology.links.local_latency
        });
    }
    let (steps, across) = ring::steps_and_share(operation.collective, topology.logical_nodes())?;
    let (_, inside) = ring::steps_and_share(operation.collective, topology.ranks_per_node)?;
    if let Some(traffic) = ring::traffic(operation, topology) {
        return Some(traffic.time(&topology.links) + (steps + 2.0) * topology.links.local_latency);
    }
    let byte_time = if operation.collective.has_root() {
        rooted_byte_time(topology).0
    } else {
        byte_time(topology, topology.ranks_per_node, [across, inside])
    };
    let latency = steps * topology.far_latency() + (steps + 2.0) * topology.links.local_latency;
    Some(latency + byte_time * operation.size(topology.ranks) as f64)
}

fn plan(request: &PlanRequest) -> Plan {
    let PlanRequest { operation, topology, .. } = request;
    if operation.collective == Collective::AllToAll {
        return rail_exchange::plan(request);
    }
    let spares_root = operation.collective.has_root() && rooted_byte_time(topology).1;
    let idle_local_rank = spares_root.then_some(operation.root % topology.ranks_per_node);
    ring::over_nodes(
        request,
        Grid { idle_local_rank, ..Grid::new(request, topology.ranks_per_node) },
    )
}
