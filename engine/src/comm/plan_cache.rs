//! The execution plans that a communicator keeps for reuse.

use std::sync::Arc;

use ringwright_types::operation::Operation;
use rustc_hash::FxHashMap;

use crate::algorithms::Algorithm;
use crate::algorithms::point_to_point::Role;
use crate::protocol::ExecutionPlan;
use crate::tuner::{PlanQuery, Tuner};

/// A job with ever-changing sizes starts the cache afresh at this many plans.
const CAPACITY: usize = 512;

type PlanKey = (Operation, Option<Role>, Option<Algorithm>);

#[derive(Default)]
pub(super) struct PlanCache {
    plans: FxHashMap<PlanKey, Arc<ExecutionPlan>>,
    /// Small calls often repeat, and hashing would show in their time.
    latest: Option<(PlanKey, Arc<ExecutionPlan>)>,
}

impl PlanCache {
    pub fn get(&mut self, tuner: &dyn Tuner, query: &PlanQuery) -> Arc<ExecutionPlan> {
        let key = (query.operation, query.role, query.algorithm);
        if let Some((latest_key, plan)) = &self.latest
            && *latest_key == key
        {
            return plan.clone();
        }
        if self.plans.len() >= CAPACITY {
            self.plans.clear();
        }
        let plan = self.plans.entry(key).or_insert_with(|| tuner.execution_plan(query));
        self.latest = Some((key, plan.clone()));
        plan.clone()
    }
}
