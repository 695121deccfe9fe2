//! One plan for all ranks of a flow.

use ringwright_engine::tuner::LayoutRequest;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use ringwright_engine::algorithms::point_to_point::Role;
use ringwright_engine::protocol::{CommLayout, CommTopology, ExecutionPlan};
use ringwright_engine::tuner::{PlanQuery, Tuner};
use ringwright_types::operation::Operation;
use rustc_hash::FxHashMap;

use super::CACHED;

/// A tuner whose ranks all share one plan. A flow plans each rank afresh and keeps no plan, so
/// a plan for every rank would only take memory.
pub struct SharedPlans {
    pub inner: Arc<dyn Tuner>,
    plans: Mutex<FxHashMap<PlanKey, KeptPlan>>,
}

/// A `CommTopology`'s address, and a call on it.
type PlanKey = (usize, Operation, Option<Role>);
/// The weak reference keeps that address from being reused.
type KeptPlan = (Weak<CommTopology>, Arc<ExecutionPlan>);

impl SharedPlans {
    pub fn new(inner: Arc<dyn Tuner>) -> Self {
        Self { inner, plans: Mutex::default() }
    }
}

impl Tuner for SharedPlans {
    fn layout(&self, members: &Arc<CommTopology>, request: LayoutRequest) -> Option<CommLayout> {
        self.inner.layout(members, request)
    }

    fn execution_plan(&self, call: &PlanQuery) -> Arc<ExecutionPlan> {
        // Eager sends and their receives are run by executors, which need their own ranks' plans.
        if call.is_eager() {
            return self.inner.execution_plan(call);
        }
        let mut plans = self.plans.lock();
        if plans.len() >= CACHED {
            plans.clear();
        }
        let key = (Arc::as_ptr(call.comm_topology) as usize, call.operation, call.role);
        plans
            .entry(key)
            .or_insert_with(|| {
                (Arc::downgrade(call.comm_topology), self.inner.execution_plan(call))
            })
            .1
            .clone()
    }
}
