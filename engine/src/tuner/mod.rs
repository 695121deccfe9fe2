//! Sizing a communicator, and choosing the algorithm and the protocol of each call.

mod query;
mod selection;
mod sizing;

use std::sync::Arc;

pub use query::PlanQuery;
pub use selection::choose_algorithm;
pub use sizing::{LL_BUFFER_BYTES, MAX_LL_RANKS, MAX_P2P_BATCH};

use crate::protocol::{CommLayout, CommTopology, ExecutionPlan};

/// A library's choices. The simulator has one for each vendor's library too.
///
/// Every answer must depend only on what all ranks share, since each rank asks for itself.
pub trait Tuner: Send + Sync {
    /// The layout after `retries` attempts have run out of memory, or `None` to give up.
    fn layout(&self, comm_topology: &CommTopology, retries: u32) -> Option<CommLayout>;

    fn execution_plan(&self, query: &PlanQuery) -> Arc<ExecutionPlan>;
}

/// Ringwright's own choices.
pub struct DefaultTuner;

impl Tuner for DefaultTuner {
    fn layout(&self, comm_topology: &CommTopology, retries: u32) -> Option<CommLayout> {
        sizing::layout(comm_topology, retries)
    }

    fn execution_plan(&self, query: &PlanQuery) -> Arc<ExecutionPlan> {
        Arc::new(selection::select(query))
    }
}
