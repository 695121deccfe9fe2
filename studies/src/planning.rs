//! Tries a training job's layouts on its cluster, and ranks those that fit.

use std::fmt;
use std::path::Path;
use std::sync::Mutex;

use ringwright_reports::TrainingFigures;
use ringwright_runner::SimOptions;
use ringwright_scenarios::{Scenario, ScenarioDoc};
use ringwright_text::table::{left, right};
use ringwright_text::{BadInput, SCHEMA, Table};
use ringwright_types::units::{Bytes, microseconds};
use ringwright_workloads::model::training::{Layout, Recompute, Training};
use serde::Serialize;

use crate::simulate;

/// Context parallelism is tried while it leaves a rank this many tokens.
const LEAST_TOKENS: u64 = 4096;
const SHOWN: usize = 20;

#[derive(Serialize)]
pub struct Plan {
    schema: u32,
    hardware: String,
    library: String,
    global_batch: u64,
    /// Valid layouts, whether or not they fit.
    tried: usize,
    /// The fastest first.
    pub layouts: Vec<Choice>,
    /// The least that a rank needs under any layout, without the library.
    least_bytes: u64,
    warnings: Vec<String>,
}

#[derive(Serialize)]
pub struct Choice {
    #[serde(flatten)]
    figures: TrainingFigures,
    headroom_bytes: u64,
}

fn divisors(number: u64) -> impl Iterator<Item = u64> + Clone {
    (1..=number).filter(move |&each| number.is_multiple_of(each))
}

fn layouts(job: &Training, scenario: &Scenario) -> Vec<Training> {
    let cluster = &scenario.cluster;
    let mut all = Vec::new();
    let ranks = u64::from(cluster.ranks());
    let experts = job.model.experts();
    for tp in divisors(cluster.node(0).gpus.into()) {
        for pp in divisors(ranks / tp) {
            for cp in divisors(ranks / tp / pp)
                .filter(|&cp| cp == 1 || cp.is_power_of_two() && job.sequence / cp >= LEAST_TOKENS)
            {
                // FSDP would gather every weight again for each of a pipeline's micro-batches.
                let levels = [1, 3].into_iter().filter(|&zero| zero == 1 || pp == 1);
                let of_level = |zero| {
                    divisors(experts).map(move |ep| Layout {
                        tp,
                        pp,
                        dp: ranks / tp / pp / cp,
                        cp,
                        ep,
                        zero,
                        ..job.layout
                    })
                };
                all.extend(levels.flat_map(of_level).map(|layout| Training {
                    layout,
                    steps: 1,
                    ..job.clone()
                }));
            }
        }
    }
    all.retain(|job| job.check(cluster.ranks()).is_ok());
    all
}

/// `report_progress` is told the share that is done.
pub fn plan(
    path: &Path,
    overrides: &[String],
    report_progress: &(dyn Fn(f64) + Sync),
) -> Result<Plan, BadInput> {
    let (scenario, job) = ScenarioDoc::read(path, overrides)?.training()?;
    let all = layouts(&job, &scenario);
    let recompute = job.recompute.unwrap_or(Recompute::Full);
    let least_bytes = all.iter().map(|job| job.bytes(recompute)).min();
    let least_bytes = least_bytes.ok_or_else(|| {
        BadInput(format!(
            "no layout divides a global batch of {} among {} ranks",
            job.global_batch,
            scenario.cluster.ranks()
        ))
    })?;
    let candidates: Vec<_> =
        all.iter().filter(|job| job.bytes(recompute) < job.gpu.memory).collect();
    let queue = Mutex::new(candidates.iter().enumerate());
    let reports = Mutex::new(Vec::new());
    let work = || {
        while let Some((number, job)) = queue.lock().ok().and_then(|mut queue| queue.next()) {
            report_progress(number as f64 / candidates.len() as f64);
            let workload = ringwright_scenarios::workload_of(job, scenario.cluster.ranks());
            let report =
                simulate(&Scenario { workload, ..scenario.clone() }, &SimOptions::default());
            if let Ok(mut reports) = reports.lock() {
                reports.push((number, report));
            }
        }
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| {
        for _ in 0..cores {
            scope.spawn(work);
        }
    });
    let mut reports = reports.into_inner().unwrap_or_default();
    reports.sort_by_key(|report| report.0);
    let reports = reports.into_iter().map(|report| report.1).collect::<Result<Vec<_>, _>>()?;
    let fitting = reports.into_iter().filter(|report| report.is_success());
    let mut layouts: Vec<_> = fitting
        .filter_map(|report| {
            Some(Choice { figures: report.training?, headroom_bytes: report.memory.headroom_bytes })
        })
        .collect();
    layouts.sort_by(|a, b| a.figures.step_time_us.total_cmp(&b.figures.step_time_us));
    Ok(Plan {
        schema: SCHEMA,
        hardware: scenario.cluster.describe(),
        library: scenario.library.name().into(),
        global_batch: job.global_batch,
        tried: all.len(),
        layouts,
        least_bytes,
        warnings: scenario.simulation_warnings(),
    })
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "A global batch of {} on {} with {}",
            self.global_batch, self.hardware, self.library
        )?;
        for warning in self.warnings.iter() {
            writeln!(f, "Warning: {warning}")?;
        }
        if self.layouts.is_empty() {
            return writeln!(
                f,
                "None of {} layouts fits and keeps the scenario's `expect`. The leanest needs {} a rank, and the library's memory.",
                self.tried,
                Bytes(self.least_bytes)
            );
        }
        let mut table = Table::new([
            right("tp"),
            right("pp"),
            right("dp"),
            right("cp"),
            right("ep"),
            right("zero"),
            left("recompute"),
            right("step"),
            right("exposed communication"),
            right("MFU"),
            right("headroom"),
        ]);
        for Choice { figures, headroom_bytes } in self.layouts.iter().take(SHOWN) {
            let Layout { tp, pp, dp, cp, ep, zero, .. } = &figures.layout;
            let mfu = format!("{:.0}%", 100.0 * figures.mfu);
            let [step, exposed] =
                [figures.step_time_us, figures.exposed_communication_us].map(microseconds);
            table.row(&[
                tp,
                pp,
                dp,
                cp,
                ep,
                zero,
                &figures.recompute,
                &step,
                &exposed,
                &mfu,
                &Bytes(*headroom_bytes),
            ]);
        }
        write!(f, "{} of {} layouts fit. The fastest:\n\n{table}", self.layouts.len(), self.tried)
    }
}
