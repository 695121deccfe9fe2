//! Ringwright's choice of an algorithm and a protocol for one call.

use ringwright_types::operation::Collective;

use super::query::PlanQuery;
use crate::algorithms::point_to_point::Role;
use crate::algorithms::{Algorithm, PlanRequest, nvls};
use crate::config::Nvls;
use crate::plan::{Plan, Protocol};
use crate::protocol::ExecutionPlan;

/// A later algorithm wins only below this share of an earlier one's cost, since the earlier ones
/// have more protocols to choose from.
const WINNING_MARGIN: f64 = 0.99;

pub fn select(query: &PlanQuery) -> ExecutionPlan {
    let PlanQuery { operation, comm_topology, layout, .. } = *query;
    let ranks = comm_topology.topology.ranks;
    if let Some(role) = query.role {
        return query.p2p_plan(role);
    }
    if ranks == 1 {
        return query.p2p_plan(Role::Local);
    }
    let algorithm = choose_algorithm(query);
    if prefers_nvls(query, algorithm) {
        let plan = nvls::plan(&query.request(Protocol::Staged));
        let like_two_shot = query.execution_plan(Algorithm::TwoShot, plan, None);
        return ExecutionPlan { algorithm: nvls::NAME, ..like_two_shot };
    }
    let supports = |protocol| algorithm.supports(protocol, &operation, ranks, &layout.resources);
    if supports(Protocol::Ll) {
        let plan = algorithm.plan(&query.request(Protocol::Ll));
        return query.execution_plan(algorithm, plan, None);
    }
    let may_go_direct = comm_topology.may_go_direct(layout) || comm_topology.may_register(layout);
    if may_go_direct && supports(Protocol::Direct) {
        let direct = algorithm.plan(&query.request(Protocol::Direct));
        // Each channel falls back by itself, so both plans must have the same channels.
        let mut request = query.request(Protocol::Staged);
        request.resources.channels = direct.channels;
        return query.execution_plan(algorithm, direct, Some(algorithm.plan(&request)));
    }
    let request = PlanRequest { fits_network: true, ..query.request(Protocol::Staged) };
    let staged = algorithm.plan(&request);
    // Two-shot gives the same bits as one-shot, and has a direct form where that has none.
    if algorithm == Algorithm::OneShot
        && comm_topology.may_register(layout)
        && comm_topology.settings.algorithm.or(query.algorithm).is_none()
        && Algorithm::TwoShot.cost(&operation, &comm_topology.topology).is_some()
    {
        let direct = Algorithm::TwoShot.plan(&query.request(Protocol::Direct));
        let direct = Plan { channels: staged.channels, ..direct };
        return query.execution_plan(algorithm, direct, Some(staged));
    }
    query.execution_plan(algorithm, staged, None)
}

/// An algorithm that is asked for keeps its order of reduction.
fn prefers_nvls(query: &PlanQuery, other: Algorithm) -> bool {
    let PlanQuery { operation, comm_topology, layout, .. } = query;
    if !layout.has_multicast || comm_topology.settings.algorithm.or(query.algorithm).is_some() {
        return false;
    }
    let topology = &comm_topology.topology;
    let Some(cost) = nvls::cost(operation, topology) else { return false };
    comm_topology.options.nvls == Nvls::Always
        || other.cost(operation, topology).is_some_and(|others| cost < WINNING_MARGIN * others)
}

/// The algorithm that the settings ask for, or else the cheapest.
///
/// The protocol and the comm buffer's size only decide between one-shot and two-shot. Those give
/// the same bits, so neither has a say in the order of reduction.
pub fn choose_algorithm(query: &PlanQuery) -> Algorithm {
    let PlanQuery { operation, comm_topology, layout, .. } = query;
    let topology = &comm_topology.topology;
    let applies = |algorithm: Algorithm| algorithm.cost(operation, topology).is_some();
    if let Some(forced) = comm_topology.settings.algorithm.or(query.algorithm)
        && applies(forced)
    {
        return forced;
    }
    let cheapest = cheapest(query);
    let is_flat = matches!(cheapest, Algorithm::OneShot | Algorithm::TwoShot);
    let shares_one_gpu =
        layout.resources.overlaps_steps && topology.ranks_per_device == topology.ranks;
    if !is_flat || !applies(Algorithm::TwoShot) {
        cheapest
    } else if Algorithm::OneShot.supports(
        Protocol::Ll,
        operation,
        topology.ranks,
        &layout.resources,
    ) {
        // Only one-shot has an LL form, which needs no handshake before the data.
        Algorithm::OneShot
    } else if comm_topology.may_go_direct(layout) {
        // Only two-shot has a direct form, which needs no scratch.
        Algorithm::TwoShot
    } else if comm_topology.time_sliced && topology.ranks == 2 {
        // On a time-sliced GPU each round trip is a context switch.
        Algorithm::OneShot
    } else if operation.collective == Collective::Broadcast && shares_one_gpu {
        // Two-shot only spares the root's link, and these ranks have none.
        Algorithm::OneShot
    } else {
        cheapest
    }
}

fn cheapest(query: &PlanQuery) -> Algorithm {
    let mut best = None;
    for &algorithm in Algorithm::ALL {
        let Some(cost) = algorithm.cost(&query.operation, &query.comm_topology.topology) else {
            continue;
        };
        if best.is_none_or(|(least, _)| cost < WINNING_MARGIN * least) {
            best = Some((cost, algorithm));
        }
    }
    best.expect("ring or pairwise always applies").1
}
