//! A call that is to be planned, and the steps from it to an execution plan.

use std::sync::{Arc, OnceLock};

use ringwright_types::Rank;
use ringwright_types::operation::{Collective, Operation};

use crate::algorithms::point_to_point::{self, Role};
use crate::algorithms::{Algorithm, PlanRequest, Resources};
use crate::arithmetic::Reduction;
use crate::plan::{Plan, Protocol};
use crate::protocol::{CommLayout, CommTopology, ExecutionPlan, PadSet};

#[derive(Clone, Copy)]
pub struct PlanQuery<'a> {
    pub operation: Operation,
    /// It is set for a send or a receive.
    pub role: Option<Role>,
    /// An algorithm that the program asks for in this call alone.
    pub algorithm: Option<Algorithm>,
    pub rank: Rank,
    pub comm_topology: &'a Arc<CommTopology>,
    pub layout: &'a CommLayout,
}

impl<'a> PlanQuery<'a> {
    pub fn request(&self, protocol: Protocol) -> PlanRequest<'a> {
        PlanRequest {
            operation: self.operation,
            topology: &self.comm_topology.topology,
            rank: self.rank,
            protocol,
            resources: self.layout.resources,
            fits_network: false,
        }
    }

    /// Whether it is a send that goes through its receiver's inbox, or the receive of one.
    pub fn is_eager(&self) -> bool {
        matches!(self.role, Some(Role::Send | Role::Receive))
            && self.operation.block_bytes() <= self.layout.resources.eager_bytes
    }

    pub fn execution_plan(
        &self,
        algorithm: Algorithm,
        plan: Plan,
        fallback: Option<Plan>,
    ) -> ExecutionPlan {
        debug_assert!(fallback.iter().all(|fallback| fallback.channels == plan.channels));
        let ranks = self.comm_topology.topology.ranks;
        ExecutionPlan {
            operation: self.operation,
            algorithm: algorithm.name(),
            vendor_protocol: None,
            pad_set: match self.role {
                Some(Role::Send) => PadSet::Send,
                Some(Role::Receive) => PadSet::Receive,
                Some(Role::Local) | None => PadSet::Collective,
            },
            reduction: Reduction::new(&self.operation, ranks, algorithm.rounds_partial_sums()),
            plan,
            fallback,
            compiled: OnceLock::new(),
        }
    }

    /// A small message goes through the receiver's inbox. Any other starts as a direct plan, even
    /// if it is bound to fall back. The receiver then claims scratch only once its sender is
    /// there, and never holds it in vain.
    pub fn p2p_plan(&self, role: Role) -> ExecutionPlan {
        let operation = Operation { collective: Collective::SendRecv, ..self.operation };
        let resources = Resources {
            channels: self.layout.p2p_channels,
            ll_channels: 1,
            ll_bytes: self.layout.resources.eager_bytes,
            ..self.layout.resources
        };
        let plan = |protocol| {
            let request = PlanRequest { operation, resources, ..self.request(protocol) };
            point_to_point::plan(&request, role)
        };
        if self.is_eager() {
            return self.execution_plan(Algorithm::Pairwise, plan(Protocol::Ll), None);
        }
        let fallback = (role != Role::Local).then(|| plan(Protocol::Staged));
        self.execution_plan(Algorithm::Pairwise, plan(Protocol::Direct), fallback)
    }
}
