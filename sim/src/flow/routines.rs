//! One routine for all ranks of a flow.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use ringwright_engine::algorithms::point_to_point::Role;
use ringwright_engine::protocol::{CommLayout, CommTopology, ExecutionPlan};
use ringwright_engine::tuner::{PlanQuery, Tuner};
use ringwright_types::operation::Operation;
use rustc_hash::FxHashMap;

use super::CACHED;

/// A policy whose ranks all share one routine. A flow plans each rank afresh and keeps no plan, so
/// a plan for every rank would only take memory.
pub struct SharedRoutines {
    pub inner: Arc<dyn Tuner>,
    routines: Mutex<FxHashMap<RoutineKey, KeptRoutine>>,
}

/// A membership's address, and a call on it.
type RoutineKey = (usize, Operation, Option<Role>);
/// The weak reference keeps the membership's address from being reused.
type KeptRoutine = (Weak<CommTopology>, Arc<ExecutionPlan>);

impl SharedRoutines {
    pub fn new(inner: Arc<dyn Tuner>) -> Self {
        Self { inner, routines: Mutex::default() }
    }
}

impl Tuner for SharedRoutines {
    fn layout(&self, members: &CommTopology, retries: u32) -> Option<CommLayout> {
        self.inner.layout(members, retries)
    }

    fn execution_plan(&self, call: &PlanQuery) -> Arc<ExecutionPlan> {
        let mut routines = self.routines.lock();
        if routines.len() >= CACHED {
            routines.clear();
        }
        let key = (Arc::as_ptr(call.comm_topology) as usize, call.operation, call.role);
        routines
            .entry(key)
            .or_insert_with(|| {
                (Arc::downgrade(call.comm_topology), self.inner.execution_plan(call))
            })
            .1
            .clone()
    }
}
