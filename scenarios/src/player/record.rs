//! What one rank has to say after playing.

use std::sync::Arc;
use std::time::Duration;

use ringwright_engine::{Error, Rank};

use crate::scenario::Group;

#[derive(Clone, Debug, Default)]
pub struct Record {
    pub started: Duration,
    pub finished: Duration,
    pub sites: Vec<SiteRecord>,
    pub communicators: Vec<CommunicatorRecord>,
    /// The times of a benchmark's marks.
    pub marks: Vec<Duration>,
    pub fault: Option<Fault>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct SiteRecord {
    pub calls: u64,
    pub nanoseconds: u64,
    pub wrong: u64,
    pub method: Option<Method>,
}

/// How a call was carried out.
#[derive(Clone, Copy, Debug)]
pub struct Method {
    pub algorithm: &'static str,
    /// The path, or a simulated library's protocol.
    pub path: &'static str,
    pub channels: u32,
}

#[derive(Clone, Debug)]
pub struct CommunicatorRecord {
    pub group: Arc<Group>,
    pub id: u128,
    pub ranks: u32,
    pub bytes: u64,
    pub leaked: bool,
}

#[derive(Clone, Debug)]
pub struct Fault {
    /// Ranks in it are those of `within`.
    pub error: Error,
    /// The group and the set of it in which the error arose.
    pub within: Option<(Arc<Group>, u32)>,
    pub rank: Rank,
    pub at: Duration,
    /// The pass of the outermost `repeat`, from 1; 0 outside one.
    pub iteration: u64,
    pub line: Option<u32>,
    /// For a failed allocation, how many of that size the rank had asked for.
    pub request_number: Option<u64>,
}
