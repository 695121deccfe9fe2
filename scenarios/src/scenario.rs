//! A scenario once it has been read and checked.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use ringwright_sim::cluster::Cluster;
use ringwright_sim::faults::Fault;
use ringwright_sim::library::Library;
use ringwright_sim::quirks::Quirk;
use ringwright_types::impl_names;
use ringwright_workloads::Workload;

use crate::document::Node;

/// How the job's ranks are spread over processes and threads.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    serde::Serialize,
    serde::Deserialize
)]
#[derive(strum::Display, strum::EnumMessage, strum::VariantArray, strum::VariantNames)]
pub enum LaunchMode {
    #[strum(to_string = "process-per-gpu")]
    ProcessPerGpu,
    #[strum(to_string = "thread-per-gpu")]
    ThreadPerGpu,
    #[strum(to_string = "one-thread")]
    OneThread,
}

impl_names!(LaunchMode, "launch mode");

#[derive(Clone, Debug)]
pub struct Scenario {
    pub name: String,
    pub cluster: Cluster,
    pub library: Library,
    pub faults: Vec<Fault>,
    pub quirks: Vec<Quirk>,
    pub nonblocking: bool,
    pub env: Vec<(String, String)>,
    pub launch: LaunchMode,
    pub workload: Workload,
    /// The workload as it was written, and the folder where its paths start.
    pub(crate) written_workload: Option<Arc<(Node, PathBuf)>>,
    pub expect: Expectations,
    /// The keys given that mean something only in simulation.
    pub simulation_keys: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Expectations {
    pub max_library_memory: Option<u64>,
    pub min_headroom: Option<u64>,
    /// In communicators.
    pub max_leaked: Option<u64>,
    /// A server's mean time to a request's first token, and for each further one.
    pub max_ttft: Option<Duration>,
    pub max_tpot: Option<Duration>,
}
