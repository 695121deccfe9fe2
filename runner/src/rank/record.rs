//! What one rank has measured and met in a run.

use std::sync::Arc;
use std::time::Duration;

use ringwright_types::{Error, Rank};
use ringwright_workloads::{Group, Position};
use serde::{Deserialize, Deserializer, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Record {
    pub started: Duration,
    pub finished: Duration,
    pub sites: Vec<SiteRecord>,
    pub communicators: Vec<CommunicatorRecord>,
    /// The times of a benchmark's marks.
    pub marks: Vec<Duration>,
    pub fault: Option<Box<Fault>>,
    pub warnings: Vec<String>,
    /// The transport of the rank's first communicator, in words.
    pub transport: Option<String>,
    /// The growth of the last outermost loop whose memory kept growing to its end.
    pub growth: Option<Growth>,
}

/// The ledger's total over a run of passes, each of which has added to it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Growth {
    pub last_pass: u64,
    pub passes: u64,
    pub bytes_before: u64,
    pub bytes: u64,
}

impl Growth {
    /// Takes in the total at the end of a pass. The first pass may make whatever it needs once.
    pub fn after(self, pass: u64, bytes: u64) -> Self {
        if pass > 1 && bytes > self.bytes {
            Self { last_pass: pass, passes: self.passes + 1, bytes, ..self }
        } else {
            Self { last_pass: pass, passes: 0, bytes_before: bytes, bytes }
        }
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct SiteRecord {
    pub calls: u64,
    pub nanoseconds: u64,
    pub wrong: u64,
    pub method: Option<Method>,
}

type Name = &'static str;

/// Leaks the name, which is harmless: other processes' records are read once, before the report.
fn keep<'a, D: Deserializer<'a>>(from: D) -> Result<Name, D::Error> {
    String::deserialize(from).map(|name| &*name.leak())
}

/// How a call was carried out.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Method {
    #[serde(deserialize_with = "keep")]
    pub algorithm: Name,
    /// The path, or a simulated library's protocol.
    #[serde(deserialize_with = "keep")]
    pub path: Name,
    pub channels: u32,
    pub through_host: bool,
    pub crosses_network: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CommunicatorRecord {
    pub group: Arc<Group>,
    pub id: u128,
    pub ranks: u32,
    pub bytes: u64,
    pub leaked: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fault {
    /// Ranks in it are those of `within`.
    pub error: Error,
    /// The group and the set of it in which the error arose.
    pub within: Option<(Arc<Group>, u32)>,
    pub rank: Rank,
    pub at: Duration,
    pub position: Position,
    /// For a failed allocation, how many of that size the rank had asked for.
    pub request_number: Option<u64>,
}
