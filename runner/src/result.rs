//! The raw results of a run, real or simulated.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use ringwright_sim::quirks::Quirk;
use ringwright_sim::{Fidelity, StreamActivity, Time};
use ringwright_telemetry::snapshot::{Diagnosis, Snapshot};
use ringwright_workloads::Position;
use ringwright_workloads::model::training::replay::Breakdown;
use serde::Serialize;

use crate::bottleneck::Bottleneck;
use crate::device_state::DeviceState;
use crate::rank::Record;

/// A driver's raw results.
#[derive(Default)]
pub struct RunResult {
    pub records: Vec<Record>,
    pub devices: Vec<DeviceState>,
    /// The number of the first of those, where they stand for the rest.
    pub first_device: u32,
    pub checked: bool,
    pub is_vendor: bool,
    pub quirks: Vec<Quirk>,
    /// Where the waits led, if it did not complete.
    pub waits: Option<Diagnosis>,
    pub stall: Option<Stall>,
    /// What was not given back, if the simulation ran to its end.
    pub leftovers: Vec<String>,
    /// The hardware, in words.
    pub setting: String,
    /// The library and the fidelity of a simulation.
    pub simulated: Option<(String, Fidelity)>,
    /// A simulation has one entry for each call site.
    pub bottlenecks: Vec<Option<Bottleneck>>,
    pub timeline: Timeline,
    pub frames: Vec<Snapshot>,
    pub skipped_passes: u64,
    /// Whether each different call was simulated once, and the schedule run with those times.
    pub is_composed: bool,
    /// How long a simulated training job would take if every call took no time.
    pub compute_only_seconds: Option<f64>,
    /// Where its time goes.
    pub breakdown: Option<Breakdown>,
}

/// What a simulation has recorded, if it was asked to.
#[derive(Clone, Debug, Default)]
pub struct Timeline {
    pub activities: Vec<StreamActivity>,
    /// When a GPU's used bytes changed, and to what.
    pub memory: Vec<(Time, u32, u64)>,
    pub end: Time,
}

impl RunResult {
    /// Whether a rank has stalled, failed or got a wrong result.
    pub fn has_failed(&self) -> bool {
        let has_rank_failed = |record: &Record| {
            record.fault.is_some() || record.sites.iter().any(|site| site.wrong > 0)
        };
        self.stall.is_some() && self.waits.is_some() || self.records.iter().any(has_rank_failed)
    }

    pub fn library(&self) -> &str {
        self.simulated.as_ref().map_or("ringwright", |(library, _)| library)
    }

    /// The ranks' own warnings, and one for the device that growth would exhaust first.
    pub fn warnings(&self) -> Vec<String> {
        let own: BTreeSet<_> = self.records.iter().flat_map(|record| &record.warnings).collect();
        let mut own: Vec<_> = own.into_iter().cloned().collect();
        // Sets of one group give the same warning but for the rank.
        own.dedup_by(|a, b| a.split(" (rank ").next() == b.split(" (rank ").next());
        let projections = self.devices.iter().filter_map(|device| device.projection(&self.records));
        own.extend(projections.min_by_key(|projection| projection.0).map(|soonest| soonest.1));
        own
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Completed,
    OutOfMemory,
    Hang,
    Mismatch,
    Error,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Completed => "completed",
            Self::OutOfMemory => "out of memory",
            Self::Hang => "hang",
            Self::Mismatch => "mismatch",
            Self::Error => "error",
        })
    }
}

/// The end of a simulation in which no rank has been given an error.
pub struct Stall {
    pub outcome: Outcome,
    pub position: Position,
    pub at: Duration,
}
