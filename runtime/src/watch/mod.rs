//! What this process shows of itself: snapshots, dumps, and the log of its calls.

pub mod call_log;
pub mod dump;
pub(crate) mod initializing;
mod paths;
pub(crate) mod sampler;
pub(crate) mod server;
pub(crate) mod watchdog;

pub use sampler::{SnapshotAnnotator, set_annotator, snapshot};
