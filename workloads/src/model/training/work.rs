//! A rank's work as kernels and calls, before it has streams and groups.

use ringwright_types::operation::{Collective, DataType};

use super::Training;
use super::layout::{Division, Layout, Role, Schedule};
use crate::model::kernels::{Cost, Kernels};

/// A collective also reduces and polls, so it takes more from compute than the copy with which a
/// GPU's `overlap_slowdown` is measured.
const COLLECTIVE_OVER_COPY: f64 = 1.8;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Pass {
    Forward,
    Backward,
    /// The two parts of a backward pass, which some schedules run apart.
    InputGradient,
    WeightGradient,
}

#[derive(Clone, Copy)]
pub struct Exchange {
    pub role: Role,
    pub collective: Collective,
    pub elements: u64,
    pub data_type: DataType,
}

#[derive(Clone)]
pub enum Work {
    Compute(Cost),
    Call(Exchange),
    /// The calls run beside the work, and both end before anything else starts.
    Overlapped(Vec<Exchange>, Vec<Work>),
}

impl Pass {
    /// Its place in a pair of figures for the forward and the backward pass.
    pub fn direction(self) -> usize {
        usize::from(self != Self::Forward)
    }
}

/// A time in which the GPU does none of the model's arithmetic.
pub fn delay(seconds: f64) -> Cost {
    Cost { seconds, ..Cost::default() }
}

impl Training {
    pub(super) fn kernels(&self) -> Kernels<'_> {
        Kernels(&self.gpu)
    }

    pub(super) fn streaming(&self, bytes: f64, launches: f64) -> Cost {
        self.kernels().streaming(bytes * self.framework.traits().streaming_factor, launches)
    }

    pub(super) fn division(&self, role: Role) -> Division {
        self.layout.division(role, self.links.domain)
    }

    /// `None` if there is nothing to send, or nobody to send it to.
    pub(super) fn exchange(
        &self,
        role: Role,
        collective: Collective,
        elements: u64,
        data_type: DataType,
    ) -> Option<Exchange> {
        let is_needed = elements > 0 && self.division(role).size > 1;
        is_needed.then_some(Exchange { role, collective, elements, data_type })
    }

    pub(super) fn seconds(&self, cost: Cost) -> f64 {
        self.efficiency.map_or(cost.seconds, |share| cost.flops / (self.gpu.flops * share))
    }

    fn estimate(&self, exchange: &Exchange) -> f64 {
        let Division { size, stride, .. } = self.division(exchange.role);
        let bytes = exchange.elements.saturating_mul(exchange.data_type.bytes());
        self.links.seconds(exchange.collective, bytes, size, stride)
    }

    /// Its kernels, with the estimated time of the calls that they wait for.
    fn total(&self, work: &[Work]) -> Cost {
        let of_one = |work: &Work| match work {
            Work::Compute(cost) => *cost,
            Work::Call(call) => Cost { launches: 2.0, ..delay(self.estimate(call)) },
            Work::Overlapped(calls, beside) => {
                Cost { launches: 2.0 * calls.len() as f64, ..Cost::default() } + self.total(beside)
            }
        };
        work.iter().map(of_one).sum()
    }

    /// The time of a step from that of one micro-batch and the usual bubble, which ranks layouts quickly.
    pub fn rough_seconds(&self) -> f64 {
        let recompute = self.savings().recompute;
        let of_stage = |stage| {
            let runs = self.runs(stage, recompute).into_iter();
            let of_run = |(layer, own, count)| {
                let passes =
                    [Pass::Forward, Pass::Backward].map(|pass| self.layer_work(&layer, pass, own));
                count as f64 * self.total(&passes.concat()).seconds
            };
            runs.map(of_run).sum::<f64>()
        };
        let Layout { pp, vp, schedule, .. } = self.layout;
        let is_plain = schedule == Schedule::OneForwardOneBackward;
        let bubble = (pp - 1) as f64 / vp as f64 / if is_plain { 1.0 } else { 3.0 };
        let stages = (0..vp).map(|turn| turn * pp + 1.min(pp - 1));
        (self.micro_batches() as f64 + bubble) * stages.map(of_stage).sum::<f64>()
    }

    /// What `work` loses to calls that run beside it, which take multiprocessors and memory bandwidth.
    pub(super) fn slowdown(&self, calls: &[Exchange], work: &[Work]) -> Work {
        let calling: f64 = calls.iter().map(|call| self.estimate(call)).sum();
        let shared = calling.min(self.total(work).seconds);
        Work::Compute(delay(shared * self.gpu.overlap_slowdown * COLLECTIVE_OVER_COPY))
    }

    pub(super) fn overlapped(
        &self,
        calls: impl IntoIterator<Item = Exchange>,
        mut work: Vec<Work>,
    ) -> Vec<Work> {
        let calls = Vec::from_iter(calls);
        if calls.is_empty() {
            return work;
        }
        work.push(self.slowdown(&calls, &work));
        vec![Work::Overlapped(calls, work)]
    }

    /// The time for which the GPU waits for the host to launch the work.
    pub(super) fn wait_for_host(&self, work: &[Work], host_factor: f64) -> Work {
        let total = self.total(work);
        let launching = total.launches * self.launch_seconds * host_factor;
        Work::Compute(delay((launching - total.seconds).max(0.0)))
    }
}
