//! What a report says of a model's training.

use std::collections::BTreeMap;
use std::fmt;

use ringwright_runner::RunResult;
use ringwright_scenarios::Scenario;
use ringwright_types::units::{Bytes, microseconds};
use ringwright_workloads::model::Precision;
use ringwright_workloads::model::training::{Framework, Layout, Recompute, Savings, Training};
use serde::Serialize;

use crate::Failure;

const SECONDS_IN_A_DAY: f64 = 86_400.0;
/// Smaller shares of a step are left out of the text.
const LEAST_SHARE_SHOWN: f64 = 0.0005;

#[derive(Clone, Debug, Serialize)]
pub struct TrainingFigures {
    #[serde(flatten)]
    pub layout: Layout,
    framework: Framework,
    precision: Precision,
    pub recompute: String,
    fused_loss: bool,
    parameters: u64,
    /// The share of the peak at which compute runs, as stated or as it comes out.
    efficiency: f64,
    pub step_time_us: f64,
    /// What a step would be shorter by if every call took no time.
    pub exposed_communication_us: f64,
    breakdown: StepParts,
    pub tokens_per_second: f64,
    /// The model's own operations, over what the GPUs could do in the time in 16 bits.
    pub mfu: f64,
    /// PyTorch's two counters, on the fullest rank.
    allocated_bytes: u64,
    reserved_bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub days: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cost_per_billion_tokens: Option<f64>,
    /// Whether each different call was simulated once, and the schedule replayed with those times.
    pub(crate) composed: bool,
}

/// A rank's step, as a mean over the places of the pipeline.
#[derive(Clone, Debug, Serialize)]
struct StepParts {
    compute_us: f64,
    /// By group.
    communication_us: BTreeMap<String, f64>,
    bubble_us: f64,
    /// What stragglers and contention between groups add.
    other_us: f64,
}

impl TrainingFigures {
    /// `None` if the run has taken no step.
    pub fn new(scenario: &Scenario, job: &Training, run: &RunResult, time_us: f64) -> Option<Self> {
        let steps = job.steps as f64;
        let of_a_step = |seconds: f64| seconds * 1e6 / steps;
        let replayed = run.breakdown.as_ref()?;
        let step_time_us = time_us / steps;
        let tokens = job.global_batch as f64 * job.sequence as f64;
        let tokens_per_second = tokens / step_time_us * 1e6;
        let flops = 3.0 * job.model.flops(job.sequence) * tokens_per_second;
        let mfu = flops / (job.gpu.flops * f64::from(scenario.workload.ranks));
        // A replay can come out a little longer than a simulation of every call.
        let scale = (step_time_us / of_a_step(replayed.total)).min(1.0);
        let calls = replayed.calls.iter();
        let breakdown = StepParts {
            compute_us: scale * of_a_step(replayed.compute),
            communication_us: calls
                .map(|(name, time)| (name.clone(), scale * of_a_step(*time)))
                .collect(),
            bubble_us: scale * of_a_step(replayed.bubble),
            other_us: (step_time_us - of_a_step(replayed.total)).max(0.0),
        };
        let savings = job.savings();
        let needs = job.needs(savings);
        let price_of_a_second =
            job.gpu_hour_price.map(|price| price * f64::from(scenario.cluster.gpus()) / 3600.0);
        let seconds = job.total_tokens.map(|tokens| tokens / tokens_per_second);
        Some(Self {
            layout: job.layout,
            framework: job.framework,
            precision: job.precision,
            recompute: savings.recompute.to_string(),
            fused_loss: savings.fused_loss,
            parameters: job.model.parameters(),
            efficiency: job.efficiency.unwrap_or(mfu * step_time_us / breakdown.compute_us),
            step_time_us,
            exposed_communication_us: (step_time_us - of_a_step(run.compute_only_seconds?))
                .max(0.0),
            breakdown,
            tokens_per_second,
            mfu,
            allocated_bytes: needs.allocated(),
            reserved_bytes: needs.allocated() + needs.cache,
            days: seconds.map(|seconds| seconds / SECONDS_IN_A_DAY),
            cost: seconds.zip(price_of_a_second).map(|(seconds, price)| seconds * price),
            cost_per_billion_tokens: price_of_a_second.map(|price| price * 1e9 / tokens_per_second),
            composed: run.is_composed,
        })
    }

    /// Labels and values, for a table or a page.
    pub(crate) fn rows(&self) -> Vec<(String, String)> {
        let StepParts { compute_us, communication_us, bubble_us, other_us } = &self.breakdown;
        let calls =
            communication_us.iter().map(|(name, time)| (format!("waiting for {name}"), time));
        let rest =
            [("pipeline bubble".into(), bubble_us), ("late ranks and contention".into(), other_us)];
        let parts = [("compute".into(), compute_us)].into_iter().chain(calls).chain(rest);
        let parts = parts.filter(|part| *part.1 >= LEAST_SHARE_SHOWN * self.step_time_us);
        let with_share = |(label, &time): (String, &f64)| {
            let share = 100.0 * time / self.step_time_us;
            (format!("  {label}"), format!("{} ({share:.1}%)", microseconds(time)))
        };
        let memory = format!(
            "{} allocated, {} reserved",
            Bytes(self.allocated_bytes),
            Bytes(self.reserved_bytes)
        );
        let others = [
            ("tokens a second", Some(format!("{:.0}", self.tokens_per_second))),
            ("MFU", Some(format!("{:.1}% of the 16-bit peak", 100.0 * self.mfu))),
            ("fullest rank", Some(memory)),
            ("days", self.days.map(|days| format!("{days:.1}"))),
            ("cost", self.cost.map(|cost| format!("{cost:.0}"))),
            (
                "cost of a billion tokens",
                self.cost_per_billion_tokens.map(|cost| format!("{cost:.2}")),
            ),
        ];
        let others = others.into_iter().filter_map(|(label, value)| Some((label.into(), value?)));
        let step = ("step".into(), microseconds(self.step_time_us).to_string());
        [step].into_iter().chain(parts.map(with_share)).chain(others).collect()
    }

    pub(crate) fn title(&self) -> String {
        let is_unusual = self.fused_loss && !self.framework.traits().fuses;
        format!(
            "Training of {:.2} billion parameters with {} in {}: {}, recompute {}{}",
            self.parameters as f64 / 1e9,
            self.framework,
            self.precision,
            self.layout,
            self.recompute,
            if is_unusual { ", with a fused loss" } else { "" }
        )
    }
}

impl fmt::Display for TrainingFigures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        crate::text::figures(f, &self.title(), &self.rows())?;
        if self.composed {
            writeln!(
                f,
                "  Each different call was simulated once, and the schedule replayed with those times."
            )?;
        }
        Ok(())
    }
}

/// Changes of one key each, with the words for them.
fn changes(job: &Training) -> Vec<(String, Training)> {
    let layout = job.layout;
    let with_layout = |layout| Training { layout, ..job.clone() };
    let with_recompute = |kind| Training { recompute: Some(kind), ..job.clone() };
    let with_ways = |tp: u64, pp: u64, cp: u64| {
        let dp = layout.dp * layout.tp * layout.pp * layout.cp / (tp * pp * cp);
        let etp = if layout.etp == layout.tp { tp } else { layout.etp };
        with_layout(Layout { tp, pp, cp, dp: dp.max(1), etp, ..layout })
    };
    let Layout { tp, pp, cp, .. } = layout;
    let kinds = [Recompute::Selective, Recompute::ByOperation, Recompute::Full];
    let mut all =
        vec![("fused_loss: true".into(), Training { fused_loss: Some(true), ..job.clone() })];
    all.extend(kinds.map(|kind| (format!("recompute: {kind}"), with_recompute(kind))));
    all.push(("micro_batch: 1".into(), with_layout(Layout { micro_batch: 1, ..layout })));
    all.extend([1, 3].map(|zero| {
        (format!("zero: {zero}"), with_layout(Layout { zero, shard: None, ..layout }))
    }));
    all.push((format!("tp: {}", 2 * tp), with_ways(2 * tp, pp, cp)));
    all.push((format!("pp: {}", 2 * pp), with_ways(tp, 2 * pp, cp)));
    all.push((format!("cp: {}", 2 * cp), with_ways(tp, pp, 2 * cp)));
    all
}

/// Says what a job that has run out of memory needs in all, since it stops at the first part that
/// fails, and which changes would make room.
pub fn explain_out_of_memory(job: &Training, ranks: u32, failure: &mut Failure) {
    /// What a change must leave for the library, whose whole need the failed run has not shown.
    const MARGIN: f64 = 0.95;
    const MOST_NAMED: usize = 4;
    let savings = job.savings();
    let Savings { recompute, .. } = savings;
    let needs = job.needs(savings);
    let parts = needs.parts.iter().filter(|(_, bytes)| *bytes > 0);
    let parts = Vec::from_iter(parts.map(|(name, bytes)| format!("{} of {name}", Bytes(*bytes))));
    failure.cause += &format!(
        ". With recompute {recompute}, the fullest rank needs {} for the model: {}",
        Bytes(needs.allocated()),
        parts.join(", ")
    );
    let room = (MARGIN * job.gpu.memory as f64) as u64;
    let cure = |(words, changed): (String, Training)| {
        changed.check(ranks).ok()?;
        let bytes = changed.needs(changed.savings()).least_bytes();
        let is_enough = bytes < room.min(needs.least_bytes());
        is_enough.then(|| format!("With `{words}` the model needs {}.", Bytes(bytes)))
    };
    let cures = changes(job).into_iter().filter_map(cure).take(MOST_NAMED);
    failure.remedies.splice(..0, cures);
}
