//! What a run of a scenario came to. Serialised, this is the JSON of `sim` and `run`.

mod comparison;
mod failure;
pub mod html;
mod inference;
mod memory;
mod plot;
mod stragglers;
pub mod sweep;
mod text;
pub mod trace;
mod training;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use comparison::Comparison;
pub use failure::{Failure, diagnose};
pub use inference::InferenceFigures;
pub use memory::{Holder, Memory};
use ringwright_runner::{Bottleneck, DeviceState, Outcome, Record, RunResult, Timeline};
use ringwright_scenarios::{Expectations, Scenario};
use ringwright_telemetry::snapshot::{Diagnosis, Snapshot, Straggler};
use ringwright_text::SCHEMA;
use ringwright_types::units::Bytes;
use ringwright_workloads::{Action, CallSite, ModelUse};
use serde::Serialize;
pub use training::TrainingFigures;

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
    /// The ranks that make the others wait, worst first.
    pub stragglers: Vec<Straggler>,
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
    pub timeline: Timeline,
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

impl Report {
    pub fn new(scenario: &Scenario, mut run: RunResult) -> Self {
        let frames = std::mem::take(&mut run.frames);
        let timeline = std::mem::take(&mut run.timeline);
        let run = &run;
        let records = &run.records;
        let sites = &scenario.workload.sites;
        let (outcome, mut failure) = failure::diagnose(run, sites);
        let is_out_of_memory = outcome == Outcome::OutOfMemory;
        let failed_rank =
            if is_out_of_memory { failure.as_ref().map(|failure| failure.rank) } else { None };
        let tightest = (run.first_device..).zip(&run.devices).min_by_key(|(_, device)| {
            (!failed_rank.is_some_and(|rank| device.ranks.contains(&rank)), device.headroom())
        });
        let (number, device) = tightest.expect("a scenario has a device");
        let start = records.iter().map(|record| record.started).min().unwrap_or_default();
        let faults = records.iter().filter_map(|record| record.fault.as_ref());
        let stall = run.stall.as_ref().map(|stall| stall.at);
        let end = stall
            .or(faults.map(|fault| fault.at).max())
            .or(records.iter().map(|record| record.finished).max());
        // The clocks of a run that was cut short are still running.
        let is_whole = stall.is_none() && records.iter().all(|record| record.fault.is_none());
        let measured = if is_whole { rows(sites) } else { Vec::new() };
        let memory = Memory::new(number, device, records);
        if is_out_of_memory && let Some(failure) = &mut failure {
            memory.explain(device, failure);
            if scenario.workload.models.iter().any(|each| matches!(each.0, ModelUse::Training(..)))
            {
                failure.remedies.push("`ringwright plan` lists the layouts that fit.".into());
            }
            if let [(ModelUse::Inference(server), _)] = &scenario.workload.models[..] {
                inference::explain_out_of_memory(server, failure);
            }
            if let Some(job) = scenario.workload.training() {
                training::explain_out_of_memory(job, scenario.workload.ranks, failure);
            }
        }
        let mut report = Self {
            schema: SCHEMA,
            frames,
            scenario: scenario.name.clone(),
            outcome,
            ranks: scenario.workload.ranks,
            hardware: run.setting.clone(),
            library: run.library().into(),
            fidelity: run.simulated.as_ref().map(|(_, fidelity)| fidelity.name()),
            skipped_passes: run.skipped_passes,
            timeline,
            time_us: end.unwrap_or_default().saturating_sub(start).as_nanos() as f64 / 1e3,
            memory,
            communicators: communicators(device, records),
            collectives: measured.iter().filter_map(|sites| collective(sites, run)).collect(),
            stragglers: Vec::new(),
            training: None,
            inference: None,
            checked: run.checked,
            failure,
            breaches: breaches(&scenario.expect, run),
            warnings: [
                match run.simulated {
                    Some(_) => scenario.simulation_warnings(),
                    None => scenario.warnings.clone(),
                },
                run.warnings(),
            ]
            .concat(),
        };
        if is_whole && !run.is_composed {
            report.stragglers = stragglers::find(run, report.time_us);
        }
        if run.simulated.is_some() && report.failure.is_none() {
            report.add_model_figures(scenario, run);
        }
        report.with_diagnosis_in_last_frame()
    }

    fn add_model_figures(&mut self, scenario: &Scenario, run: &RunResult) {
        let workload = &scenario.workload;
        self.training = workload
            .training()
            .and_then(|job| TrainingFigures::new(scenario, job, run, self.time_us));
        for (model, sites) in &workload.models {
            if let ModelUse::Inference(server) = model {
                let sites = workload.sites[sites.clone()].iter().map(|site| &**site);
                let figures = InferenceFigures::new(scenario, server, sites, run);
                self.breaches.extend(figures.breaches(&scenario.expect));
                self.warnings.extend(figures.warning());
                self.inference = Some(figures);
                break;
            }
        }
    }

    fn with_diagnosis_in_last_frame(mut self) -> Self {
        let Some(last) = self.frames.last_mut() else { return self };
        last.diagnosis = self.failure.clone().map(|failure| Diagnosis {
            headline: failure.headline(self.outcome),
            rank: Some(failure.rank),
            ranks: failure.ranks,
            kind: failure.kind,
            cause: failure.cause,
            chain: failure.chain,
            remedies: failure.remedies,
            ..Diagnosis::default()
        });
        for frame in &mut self.frames {
            frame.stragglers.clone_from(&self.stragglers);
        }
        let Some(last) = self.frames.last_mut() else { return self };
        let skipped = self.skipped_passes;
        let skipped = (skipped > 0).then(|| format!("only the first passes of loops in steady state are shown; {skipped} were extrapolated"));
        last.warnings =
            self.breaches.iter().chain(&self.warnings).cloned().chain(skipped).collect();
        self
    }

    /// The title and the rows of what it says of a model.
    fn model_figures(&self) -> Option<(String, Vec<(String, String)>)> {
        let training = self.training.as_ref().map(|figures| (figures.title(), figures.rows()));
        training.or(self.inference.as_ref().map(|figures| (figures.title(), figures.rows())))
    }

    /// The line whose calls take the most time together.
    pub fn main_collective(&self) -> Option<&Collective> {
        let total = |each: &Collective| each.time_us * each.calls as f64;
        self.collectives.iter().max_by(|a, b| total(a).total_cmp(&total(b)))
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
        let name = each.group.name.to_string();
        let line = each.group.line;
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

/// A model's pipeline may have a group for each direction of its links.
fn group_name(site: &CallSite) -> &str {
    let name = &*site.group.name;
    if name.starts_with("pp up ") || name.starts_with("pp down ") { "pp" } else { name }
}

/// Sites of one line that differ only in their peers, such as a pipeline's, share a row.
fn rows(sites: &[Arc<CallSite>]) -> Vec<Vec<&CallSite>> {
    let mut rows = Vec::<Vec<&CallSite>>::new();
    let mut numbers = BTreeMap::new();
    for site in sites {
        let calls: Vec<_> =
            site.calls.iter().map(|call| (call.name(), call.size, call.data_type)).collect();
        let has_peers = site.calls.iter().all(|call| !matches!(call.action, Action::Collective(_)));
        let key = (site.line, group_name(site), calls, (!has_peers).then_some(site.number));
        let number = *numbers.entry(key).or_insert(rows.len());
        rows.resize_with(rows.len().max(number + 1), Vec::new);
        rows[number].push(site);
    }
    rows
}

fn collective(sites: &[&CallSite], run: &RunResult) -> Option<Collective> {
    let records = &run.records;
    let site = sites[0];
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
        group: group_name(site).into(),
        size_bytes: site.calls.iter().map(|call| call.size).fold(0, u64::saturating_add),
        calls: of_ranks().map(|each| each.calls).max()?,
        algorithm: method.algorithm.to_string(),
        path: method.path.to_string(),
        channels: method.channels,
        time_us,
        busbw_gbs: if time_us > 0.0 { bus_bytes / time_us / 1e3 } else { 0.0 },
        bottleneck: run.bottlenecks.get(site.number).cloned().flatten(),
        wrong: of_ranks().map(|each| each.wrong).sum(),
    })
}

/// Each limit holds for every device, not only the one that the report shows.
fn breaches(expect: &Expectations, run: &RunResult) -> Vec<String> {
    let devices = || run.devices.iter();
    let library = devices().map(DeviceState::library_peak).max().unwrap_or(0);
    let headroom = devices().map(DeviceState::headroom).min().unwrap_or(0);
    let leaks =
        |record: &Record| record.communicators.iter().filter(|each| each.leaked).count() as u64;
    let leaked = run.records.iter().map(leaks).max().unwrap_or(0);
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
