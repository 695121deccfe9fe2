//! What a performance of a scenario came to. Serialised, this is the JSON of `sim` and `run`.

mod bottleneck;
mod comparison;
mod failure;
pub mod html;
mod memory;
mod model;
mod plot;
pub mod table;
mod text;
pub mod trace;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use bottleneck::{Bottleneck, Limit};
pub use comparison::Comparison;
pub use failure::{Failure, Outcome};
pub(crate) use failure::{Standstill, diagnose};
pub(crate) use memory::{Books, DeviceState};
pub use memory::{Holder, Memory};
pub use model::{InferenceFigures, TrainingFigures};
use ringwright_sim::quirks::Quirk;
use ringwright_sim::{Fidelity, StreamActivity, Time};
use ringwright_telemetry::snapshot::{Diagnosis, Snapshot};
use ringwright_types::units::Bytes;
use serde::Serialize;

use crate::player::Record;
use crate::scenario::{Action, Expectations, ModelUse, Scenario, Site};

/// The version of every JSON document. Fields may be added without changing it.
pub const SCHEMA: u32 = 1;

/// A driver's raw results.
#[derive(Default)]
pub(crate) struct Performance {
    pub records: Vec<Record>,
    pub devices: Vec<DeviceState>,
    pub checked: bool,
    pub is_vendor: bool,
    pub quirks: Vec<Quirk>,
    /// Where the waits led, if it did not complete.
    pub waits: Option<Diagnosis>,
    pub standstill: Option<Standstill>,
    /// What was not given back, if the simulation was played out.
    pub leftovers: Vec<String>,
    /// The hardware, in words.
    pub setting: String,
    /// The library and the fidelity of a simulation.
    pub simulated: Option<(String, Fidelity)>,
    /// For each site, in a simulation.
    pub bottlenecks: Vec<Option<Bottleneck>>,
    pub timeline: Timeline,
    pub frames: Vec<Snapshot>,
    pub skipped_passes: u64,
}

/// What a simulation has recorded, if it was asked to.
#[derive(Clone, Debug, Default)]
pub(crate) struct Timeline {
    pub activities: Vec<StreamActivity>,
    /// When a GPU's used bytes changed, and to what.
    pub memory: Vec<(Time, u32, u64)>,
    pub end: Time,
}

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub schema: u32,
    pub scenario: String,
    pub outcome: Outcome,
    pub ranks: u32,
    pub hardware: String,
    /// With the version that was modelled.
    pub library: String,
    /// `None` on real devices.
    pub fidelity: Option<&'static str>,
    /// Passes of loops in steady state that were extrapolated.
    pub skipped_passes: u64,
    pub time_us: f64,
    pub memory: Memory,
    pub communicators: Vec<Communicator>,
    pub collectives: Vec<Collective>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub training: Option<TrainingFigures>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inference: Option<InferenceFigures>,
    /// Whether every result was compared with the right one.
    pub checked: bool,
    pub failure: Option<Failure>,
    /// The `expect` limits that were not kept.
    pub breaches: Vec<String>,
    pub warnings: Vec<String>,
    #[serde(skip)]
    pub(crate) timeline: Timeline,
    /// If they were asked for. The last has the diagnosis.
    #[serde(skip)]
    pub frames: Vec<Snapshot>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Communicator {
    pub name: String,
    pub ranks: u32,
    pub bytes: u64,
    pub leaked: bool,
    /// The line that made it; 0 for `world`.
    pub line: u32,
}

#[derive(Clone, Debug, Serialize)]
pub struct Collective {
    pub line: u32,
    pub operation: String,
    pub group: String,
    pub size_bytes: u64,
    pub calls: u64,
    pub algorithm: String,
    pub path: String,
    pub channels: u32,
    /// For one call, averaged over calls and ranks. It includes waiting for late ranks.
    pub time_us: f64,
    pub busbw_gbs: f64,
    pub wrong: u64,
    /// Only a simulation knows it.
    pub bottleneck: Option<Bottleneck>,
}

impl Performance {
    pub fn library(&self) -> &str {
        self.simulated.as_ref().map_or("ringwright", |(library, _)| library)
    }

    /// A few of the ranks' own, and the soonest that growth would exhaust a device.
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

impl Report {
    pub(crate) fn new(scenario: &Scenario, mut performance: Performance) -> Self {
        let frames = std::mem::take(&mut performance.frames);
        let (timeline, performance) = (std::mem::take(&mut performance.timeline), &performance);
        let (records, sites) = (&performance.records, &scenario.workload.sites);
        let (outcome, mut failure) = failure::diagnose(performance, sites);
        let failed_rank = failure
            .as_ref()
            .filter(|_| outcome == Outcome::OutOfMemory)
            .map(|failure| failure.rank);
        let tightest = (0..).zip(&performance.devices).min_by_key(|(_, device)| {
            (!failed_rank.is_some_and(|rank| device.ranks.contains(&rank)), device.headroom())
        });
        let (number, device) = tightest.expect("a scenario has a device");
        let start = records.iter().map(|record| record.started).min().unwrap_or_default();
        let faults = records.iter().filter_map(|record| record.fault.as_ref());
        let standstill = performance.standstill.as_ref().map(|standstill| standstill.at);
        let end = (standstill.or(faults.map(|fault| fault.at).max()))
            .or(records.iter().map(|record| record.finished).max());
        // The clocks of a run that was cut short are still running.
        let is_whole = standstill.is_none() && records.iter().all(|record| record.fault.is_none());
        let measured = if is_whole { rows(sites) } else { Vec::new() };
        let memory = Memory::new(number, device, records);
        if let Some(failure) = failure.as_mut().filter(|_| outcome == Outcome::OutOfMemory) {
            memory.explain(device, failure);
            if scenario.workload.models.iter().any(|each| matches!(each.0, ModelUse::Training(..)))
            {
                failure.remedies.push("`ringwright plan` lists the layouts that fit.".into());
            }
        }
        let report = Self {
            schema: SCHEMA,
            frames,
            scenario: scenario.name.clone(),
            outcome,
            ranks: scenario.workload.ranks,
            hardware: performance.setting.clone(),
            library: performance.library().into(),
            fidelity: performance.simulated.as_ref().map(|(_, fidelity)| fidelity.name()),
            skipped_passes: performance.skipped_passes,
            timeline,
            time_us: end.unwrap_or_default().saturating_sub(start).as_nanos() as f64 / 1e3,
            memory,
            communicators: communicators(device, records),
            collectives: measured
                .iter()
                .filter_map(|sites| collective(sites, performance))
                .collect(),
            training: None,
            inference: None,
            checked: performance.checked,
            failure,
            breaches: breaches(&scenario.expect, performance),
            warnings: [
                match performance.simulated {
                    Some(_) => scenario.simulation_warnings(),
                    None => scenario.warnings.clone(),
                },
                performance.warnings(),
            ]
            .concat(),
        };
        report.with_last_frame_told()
    }

    fn with_last_frame_told(mut self) -> Self {
        let Some(last) = self.frames.last_mut() else { return self };
        last.diagnosis = self.failure.clone().map(|failure| Diagnosis {
            headline: failure.headline(self.outcome),
            rank: failure.rank,
            cause: failure.cause,
            chain: failure.chain,
            remedies: failure.remedies,
        });
        let skipped = self.skipped_passes;
        let skipped = (skipped > 0).then(|| format!("only the first passes of loops in steady state are shown; {skipped} were extrapolated"));
        last.warnings =
            self.breaches.iter().chain(&self.warnings).cloned().chain(skipped).collect();
        self
    }

    /// Whether the workload completed and kept its `expect` limits.
    pub fn is_success(&self) -> bool {
        self.outcome == Outcome::Completed && self.breaches.is_empty()
    }
}

/// A communicator with several ranks on the device is listed once, with their sum.
fn communicators(device: &DeviceState, records: &[Record]) -> Vec<Communicator> {
    let mut merged = BTreeMap::new();
    for each in device.ranks.iter().flat_map(|&rank| &records[rank as usize].communicators) {
        let (name, line) = (each.group.name.to_string(), each.group.line);
        let entry = merged.entry((each.group.number, each.id)).or_insert(Communicator {
            name,
            ranks: each.ranks,
            bytes: 0,
            leaked: false,
            line,
        });
        entry.bytes += each.bytes;
        entry.leaked |= each.leaked;
    }
    merged.into_values().collect()
}

/// Sites of one line that differ only in their peers, such as a pipeline's, share a row.
fn rows(sites: &[Arc<Site>]) -> Vec<Vec<&Site>> {
    let (mut rows, mut numbers) = (Vec::<Vec<&Site>>::new(), BTreeMap::new());
    for site in sites {
        let calls: Vec<_> =
            site.calls.iter().map(|call| (call.name(), call.size, call.data_type)).collect();
        let has_peers = site.calls.iter().all(|call| !matches!(call.action, Action::Collective(_)));
        let key = (site.line, site.group.number, calls, (!has_peers).then_some(site.number));
        let number = *numbers.entry(key).or_insert(rows.len());
        rows.resize_with(rows.len().max(number + 1), Vec::new);
        rows[number].push(site);
    }
    rows
}

fn collective(sites: &[&Site], performance: &Performance) -> Option<Collective> {
    let (records, site) = (&performance.records, sites[0]);
    let of_ranks = || {
        let all =
            records.iter().flat_map(|record| sites.iter().map(|site| &record.sites[site.number]));
        all.filter(|each| each.calls > 0)
    };
    let method = of_ranks().find_map(|each| each.method)?;
    let nanoseconds: f64 = of_ranks().map(|each| each.nanoseconds as f64).sum();
    let time_us = nanoseconds / of_ranks().map(|each| each.calls as f64).sum::<f64>() / 1e3;
    let ranks = site.group.sizes().into_iter().max()?;
    let bus_bytes: f64 =
        site.calls.iter().map(|call| call.size as f64 * call.collective().bus_factor(ranks)).sum();
    Some(Collective {
        line: site.line,
        operation: if let [call] = site.calls[..] {
            call.name().into()
        } else {
            format!("batch of {}", site.calls.len())
        },
        group: site.group.name.to_string(),
        size_bytes: site.calls.iter().map(|call| call.size).fold(0, u64::saturating_add),
        calls: of_ranks().map(|each| each.calls).max()?,
        algorithm: method.algorithm.to_string(),
        path: method.path.to_string(),
        channels: method.channels,
        time_us,
        busbw_gbs: if time_us > 0.0 { bus_bytes / time_us / 1e3 } else { 0.0 },
        bottleneck: performance.bottlenecks.get(site.number).cloned().flatten(),
        wrong: of_ranks().map(|each| each.wrong).sum(),
    })
}

/// Each limit holds for every device, not only the one that the report shows.
fn breaches(expect: &Expectations, performance: &Performance) -> Vec<String> {
    let devices = || performance.devices.iter();
    let library = devices().map(DeviceState::library_peak).max().unwrap_or(0);
    let headroom = devices().map(DeviceState::headroom).min().unwrap_or(0);
    let leaks =
        |record: &Record| record.communicators.iter().filter(|each| each.leaked).count() as u64;
    let leaked = performance.records.iter().map(leaks).max().unwrap_or(0);
    let breaches = [
        expect.max_library_memory.filter(|&most| library > most).map(|most| {
            format!(
                "max_library_memory is {}, but the library takes {}",
                Bytes(most),
                Bytes(library)
            )
        }),
        expect.min_headroom.filter(|&least| headroom < least).map(|least| {
            format!("min_headroom is {}, but {} is left", Bytes(least), Bytes(headroom))
        }),
        expect
            .max_leaked
            .filter(|&most| leaked > most)
            .map(|most| format!("max_leaked is {most}, but a rank leaks {leaked} communicators")),
    ];
    breaches.into_iter().flatten().collect()
}
