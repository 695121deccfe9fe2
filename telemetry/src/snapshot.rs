//! A job at one moment, whether it is simulated, recorded or live. Ranks are world ranks.
//!
//! These types are format 1 of recordings and dumps. Their names in JSON never change, and a new
//! field needs a default. `tests/released` holds files that must stay readable.

use std::sync::Arc;

use ringwright_types::Rank;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Snapshot {
    pub title: String,
    pub library: String,
    pub time_us: f64,
    /// The pass of a scenario's outermost loop that the first rank's host is in.
    pub iteration: Option<u64>,
    /// A live job's `spans` are not known.
    pub is_simulated: bool,
    pub devices: Vec<DeviceState>,
    /// Devices that hold the same share one of these.
    pub ledgers: Vec<Vec<MemoryEntry>>,
    /// In order.
    pub ranks: Vec<RankState>,
    pub groups: Vec<Group>,
    /// What the groups' channels are running.
    pub calls: Vec<CallInfo>,
    pub links: Vec<LinkState>,
    /// What has ended since the previous snapshot.
    pub spans: Vec<Span>,
    pub diagnosis: Option<Diagnosis>,
    pub warnings: Vec<String>,
    /// In a dump, each rank's last calls, in words.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub recent: Vec<(Rank, String)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DeviceState {
    /// Its machine and itself, the same in every process. Only a job of processes has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<(String, String)>,
    pub name: Arc<str>,
    pub node: u32,
    pub capacity_bytes: u64,
    /// The most that the library may take.
    pub budget_bytes: Option<u64>,
    /// In use, but in no ledger: driver contexts, and other allocators.
    pub context_bytes: u64,
    pub ledger: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Holder {
    User,
    Pool,
    Communicator,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MemoryEntry {
    pub holder: Holder,
    /// Tells the device's communicators apart, in order of creation.
    pub number: u32,
    pub name: Arc<str>,
    pub origin: Arc<str>,
    pub is_leaked: bool,
    pub purpose: Arc<str>,
    pub on_host: bool,
    pub blocks: u64,
    pub bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RankState {
    pub rank: Rank,
    pub device: u32,
    pub state: HostState,
}

/// What is known of a rank's host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HostState {
    #[default]
    Running,
    #[serde(rename = "joining")]
    Initializing {
        group: Arc<str>,
        #[serde(rename = "absentee")]
        missing_rank: Rank,
    },
    Finished,
    Dead,
    /// By a fault of its library or its driver.
    Stuck {
        cause: String,
        remedies: Vec<String>,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Group {
    /// The same in every process. Only a job of processes has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    pub name: Arc<str>,
    pub origin: Arc<str>,
    pub ranks: u32,
    /// Whether its traffic goes through host memory.
    pub through_host: bool,
    pub is_leaked: bool,
    pub failure: Option<String>,
    /// The rank that the failure names.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub culprit: Option<Rank>,
    /// Those that the snapshot's source can see.
    pub members: Vec<Member>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub rank: Rank,
    /// By all of its operations that have finished.
    pub moved_bytes: u64,
    /// Those that are not idle.
    pub channels: Vec<Channel>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Channel {
    pub number: u32,
    pub call: usize,
    pub share_done: f32,
    pub moved_bytes: u64,
    pub wait: Option<(WaitKind, Rank)>,
}

/// What a channel waits for. Earlier kinds say more about the cause of a stall.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum WaitKind {
    /// The peer has not arrived at this operation.
    #[serde(rename = "greeting")]
    Handshake,
    /// The peer has yet to signal data, room for data, or its exit barrier.
    #[serde(rename = "flag")]
    Semaphore,
    /// This rank's other channels hold all scratch memory.
    #[serde(rename = "slab")]
    Scratch,
    /// After a failure, the peer may still be accessing this rank's memory.
    #[serde(rename = "departure")]
    Quiesce,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CallInfo {
    /// Such as `all_reduce` or `send`.
    pub name: String,
    pub bytes: u64,
    pub algorithm: String,
    /// Where in the program it is, in words; or empty.
    pub place: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Condition {
    #[default]
    #[serde(rename = "sound")]
    Healthy,
    Slow,
    /// The ranks that would use it go through host memory instead.
    FallenBack,
    Failed,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LinkState {
    /// `None` for one that belongs to no node.
    pub node: Option<u32>,
    pub name: Arc<str>,
    /// 0 where it is not known.
    pub rate_gbs: f32,
    /// The share of the time since the previous snapshot for which it was busy.
    pub load: f32,
    pub condition: Condition,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Span {
    pub rank: Rank,
    /// A call's name, or `compute`.
    pub name: Arc<str>,
    pub start_us: f64,
    pub end_us: f64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Diagnosis {
    pub headline: String,
    /// The rank at the root of it.
    pub rank: Rank,
    pub cause: String,
    /// Who waits for whom, up to the root.
    pub chain: Vec<String>,
    pub remedies: Vec<String>,
}
