//! Hierarchical: two-shot inside each node, and one ring across the nodes for each local rank.
//! Every rank's network link carries an equal share, and only the nodes add to the ring's length.

use super::{Definition, ring};
use crate::operation::Operation;
use crate::topology::Topology;

pub const DEFINITION: Definition =
    Definition { cost, plan: |request| ring::over_teams(request, request.topology.team) };

fn cost(operation: &Operation, topology: &Topology) -> Option<f64> {
    let (steps, across) = ring::steps_and_share(operation.collective, topology.teams())?;
    let (_, inside) = ring::steps_and_share(operation.collective, topology.team)?;
    let size = operation.size(topology.ranks) as f64;
    let network = across * size / f64::from(topology.team) / topology.far_rate();
    let local = inside * size / topology.links.all_pairs_rate;
    let latency = steps * topology.far_latency() + (steps + 2.0) * topology.links.local_latency;
    Some(latency + network.max(local))
}
