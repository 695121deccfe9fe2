//! Writes the steps of one pass through one stage. `docs/models.md` lists the calls.

use std::collections::HashMap;
use std::sync::Arc;

use ringwright_types::operation::Collective::{self, AllGather, AllReduce, ReduceScatter};

use super::layout::{Division, Role};
use super::order::Task;
use super::work::{Exchange, Pass, Work, delay};
use super::{Savings, Training};
use crate::model::Script;
use crate::model::script::{compute, repeat};
use crate::{Group, Step};

pub const MAIN: usize = 0;
/// What clipping, Adam and the copy to the working weights read and write for a parameter.
const OPTIMISER_BYTES: f64 = 44.0;
/// Adam's alone, which is all that counts beside a stated efficiency.
const ADAM_BYTES: f64 = 32.0;

pub struct Writer<'a, 'b> {
    pub script: &'a mut Script<'b>,
    pub job: &'a Training,
    pub savings: Savings,
    groups: HashMap<String, Option<Arc<Group>>>,
}

/// A stage's like layers, or what it has beside its layers.
struct Unit {
    work: Vec<Work>,
    /// Dense and routed.
    parameters: [u64; 2],
    count: u64,
}

impl<'a, 'b> Writer<'a, 'b> {
    pub fn new(script: &'a mut Script<'b>, job: &'a Training) -> Self {
        Self { script, job, savings: job.savings(), groups: HashMap::new() }
    }

    pub fn named_group(&mut self, name: &str, division: Division) -> Option<Arc<Group>> {
        let made = || self.script.group(name, division.size, division.stride);
        self.groups.entry(name.into()).or_insert_with(made).clone()
    }

    fn call(&mut self, exchange: &Exchange, stream: usize) -> Option<Step> {
        let division = self.job.division(exchange.role);
        let group = self.named_group(division.name, division);
        let payload = (exchange.elements, exchange.data_type);
        self.script.collective(&group, stream, exchange.collective, payload)
    }

    /// On the named stream, after what the main one has been given so far.
    fn beside(&mut self, name: &str, calls: &[Exchange]) -> Vec<Step> {
        if calls.is_empty() {
            return Vec::new();
        }
        let stream = self.script.stream(name);
        let calls = Vec::from_iter(calls.iter().filter_map(|call| self.call(call, stream)));
        [Step::Wait { stream, earlier: MAIN }].into_iter().chain(calls).collect()
    }

    fn join(&mut self, name: &str) -> Step {
        Step::Wait { stream: MAIN, earlier: self.script.stream(name) }
    }

    /// `depth` counts the overlapped calls around the work, each of which has a stream of its own.
    fn steps(&mut self, work: &[Work], depth: usize) -> Vec<Step> {
        let is_compute = |work: &Work| matches!(work, Work::Compute(_));
        let mut steps = Vec::new();
        for run in work.chunk_by(|a, b| is_compute(a) && is_compute(b)) {
            match &run[0] {
                Work::Compute(_) => {
                    let seconds = |work: &Work| match work {
                        Work::Compute(cost) => self.job.seconds(*cost),
                        _ => 0.0,
                    };
                    let seconds: f64 = run.iter().map(seconds).sum();
                    steps.extend((seconds > 0.0).then(|| compute(seconds)));
                }
                Work::Call(call) => steps.extend(self.call(call, MAIN)),
                Work::Overlapped(calls, work) => {
                    let name = if depth == 0 { "overlap" } else { "inner overlap" };
                    steps.extend(self.beside(name, calls));
                    steps.extend(self.steps(work, depth + 1));
                    steps.push(self.join(name));
                }
            }
        }
        steps
    }

    fn data_parallel(&self, collective: Collective, [dense, routed]: [u64; 2]) -> Vec<Exchange> {
        let job = self.job;
        let data_type = if collective == AllGather { job.input_type() } else { job.gradient_type };
        let parts =
            if job.layout.has_expert_groups() { [dense, routed] } else { [dense + routed, 0] };
        let calls = [Role::Data, Role::ExpertData].into_iter().zip(parts);
        calls.filter_map(|(role, count)| job.exchange(role, collective, count, data_type)).collect()
    }

    /// Copies of a sharded model add their gradients once in a step.
    fn reductions(&self, parameters: [u64; 2], is_last: bool) -> Vec<Exchange> {
        let job = self.job;
        let collective = if job.layout.zero == 0 { AllReduce } else { ReduceScatter };
        let routed = if job.layout.has_expert_groups() { 0 } else { parameters[1] };
        let shard = job.shard_of([parameters[0] + routed, 0]);
        let copies = job.exchange(Role::Replicas, AllReduce, shard, job.gradient_type);
        let calls = self.data_parallel(collective, parameters).into_iter();
        calls.chain(copies.filter(|_| is_last)).collect()
    }

    /// What a framework without flat buffers copies and casts around its data-parallel calls.
    fn copies(&self, parameters: [u64; 2], gathers: bool, has_gradients: bool) -> Work {
        let job = self.job;
        let whole = parameters.iter().sum::<u64>() as f64;
        let shard = job.shard_of(parameters) as f64;
        let wide = job.data_type.bytes() as f64;
        let gradient = job.gradient_type.bytes() as f64;
        let mut bytes = 0.0;
        if gathers && job.layout.zero == 3 {
            bytes += shard * (4.0 + wide) + whole * 2.0 * wide;
        }
        if has_gradients && !job.framework.traits().accumulates_in_place {
            let added = if job.layout.zero >= 2 { shard } else { whole };
            let additions = 1.0 - 1.0 / job.micro_batches() as f64;
            bytes += whole * (wide + gradient) + additions * added * 3.0 * gradient;
        }
        Work::Compute(job.streaming(bytes, 0.0))
    }

    /// A pass that is paired with one in the other direction computes while its experts' tokens travel.
    fn hide_dispatch(&self, work: Vec<Work>) -> Vec<Work> {
        let is_dispatch = |call: &Exchange| {
            matches!(call.role, Role::Expert | Role::ExpertAcrossDomains | Role::ExpertWithinDomain)
        };
        let mut calls = Vec::new();
        let mut rest = Vec::new();
        for each in work {
            match each {
                Work::Call(call) if is_dispatch(&call) => calls.push(call),
                // The network is the slower part of DeepEP's, and the other runs beside it.
                Work::Overlapped(across, _) if across.iter().all(is_dispatch) => {
                    calls.extend(across)
                }
                other => rest.push(other),
            }
        }
        self.job.overlapped(calls, rest)
    }

    /// In the order of the pass.
    fn units(&self, stage: u64, task: Task) -> Vec<Unit> {
        let job = self.job;
        let unit = |work| Unit { work, parameters: [0, 0], count: 1 };
        let layers = job.runs(stage, self.savings.recompute).into_iter();
        let layers = layers.map(|(layer, recompute, count)| {
            let work = job.layer_work(&layer, task.pass, recompute);
            let work = if task.is_paired { self.hide_dispatch(work) } else { work };
            Unit { work, parameters: job.parameters(&layer), count }
        });
        let embedding = (stage == 0).then(|| unit(job.embedding_work(task.pass)));
        let fused_loss = self.savings.fused_loss;
        let loss = job.has_loss(stage).then(|| unit(job.loss_work(task.pass, fused_loss)));
        // All that lies outside the layers is gathered first, and reduced last.
        let outer = Unit { parameters: [job.outer_parameters(stage), 0], ..unit(Vec::new()) };
        let mut units: Vec<_> =
            [outer].into_iter().chain(embedding).chain(layers).chain(loss).collect();
        if task.pass != Pass::Forward {
            units.reverse();
        }
        units
    }

    /// Each layer's weights are gathered while the one before it computes, and its gradients are
    /// reduced while the next one does.
    pub fn pass(&mut self, stage: u64, task: Task) -> Vec<Step> {
        let job = self.job;
        let layout = job.layout;
        let is_forward = task.pass == Pass::Forward;
        let has_gradients = matches!(task.pass, Pass::Backward | Pass::WeightGradient);
        let gathers_first = is_forward && task.synchronises && self.gathers_at_first_use();
        let gathers = job.gathers_each_pass() || gathers_first;
        let reduces = has_gradients && (task.synchronises || layout.zero >= 2 && layout.pp == 1);
        let units = self.units(stage, task);
        let gather_of = |unit: &Unit| {
            // What lies outside the layers stays gathered from the forward pass on.
            let is_needed = gathers && layout.pp == 1 && (is_forward || !unit.work.is_empty());
            if is_needed { self.data_parallel(AllGather, unit.parameters) } else { Vec::new() }
        };
        let gathers_of = Vec::from_iter(units.iter().map(gather_of));
        let mut steps = self.beside("gather", &gathers_of[0]);
        let mut is_gathering = !steps.is_empty();
        for (index, unit) in units.iter().enumerate() {
            let own = &gathers_of[index];
            let next = gathers_of.get(index + 1).map_or(&[][..], Vec::as_slice);
            let mut reductions = self.reductions(unit.parameters, task.synchronises);
            reductions.retain(|_| reduces);
            for (times, ahead) in [(unit.count - 1, &own[..]), (1, next)] {
                if times == 0 {
                    continue;
                }
                let mut work = unit.work.clone();
                work.push(job.slowdown(&[ahead, &reductions].concat(), &unit.work));
                work.push(self.copies(unit.parameters, gathers, has_gradients));
                let waits = is_gathering && !own.is_empty();
                let mut body = Vec::from_iter(waits.then(|| self.join("gather")));
                body.extend(self.beside("gather", ahead));
                body.extend(self.steps(&work, 0));
                body.extend(self.beside("reduce", &reductions));
                is_gathering |= !ahead.is_empty();
                steps.extend(repeat(times, body));
            }
        }
        steps
    }

    /// The gathers of all of a stage's weights.
    fn gathers(&mut self, stage: u64, stream: usize) -> Vec<Step> {
        let mut steps = Vec::new();
        for unit in self.units(stage, Task::new(Pass::Forward, 0)) {
            let calls = self.data_parallel(AllGather, unit.parameters);
            let calls = calls.iter().filter_map(|call| self.call(call, stream)).collect();
            steps.extend(repeat(unit.count, calls));
        }
        steps
    }

    /// A pipeline gathers a whole stage ahead, or else each place would delay all the later ones.
    pub fn prefetch(&mut self, stages: &[u64]) -> Vec<Step> {
        if self.job.layout.pp == 1 || !self.gathers_at_first_use() {
            return Vec::new();
        }
        let stream = self.script.stream("gather");
        let waits = [self.join("gather"), Step::Wait { stream, earlier: MAIN }];
        let gathers = stages.iter().flat_map(|&stage| self.gathers(stage, stream));
        waits.into_iter().chain(gathers).collect()
    }

    fn gathers_at_first_use(&self) -> bool {
        match self.job.layout.zero {
            0 => false,
            3 => true,
            _ => self.job.framework.traits().overlaps_gather,
        }
    }

    /// Waits for the gradients.
    pub fn end_of_passes(&mut self) -> Option<Step> {
        let layout = self.job.layout;
        let has_peers = layout.dp * layout.cp > 1 || layout.has_expert_groups();
        has_peers.then(|| self.join("reduce"))
    }

    pub fn update(&mut self, place: u64) -> Vec<Step> {
        let job = self.job;
        let traits = job.framework.traits();
        let (whole, updated) = job.place_parameters(place);
        let seconds = if job.efficiency.is_some() {
            updated as f64 * ADAM_BYTES / job.gpu.memory_rate
        } else {
            let is_cleared = traits.accumulates_in_place && job.layout.zero < 2;
            let cleared = if is_cleared { whole * job.gradient_type.bytes() } else { 0 };
            let bytes = updated as f64 * OPTIMISER_BYTES + cleared as f64;
            (job.streaming(bytes, 8.0) + delay(traits.step_seconds)).seconds
        };
        let mut steps = vec![compute(seconds)];
        if job.layout.zero > 0 && !self.gathers_at_first_use() {
            for stage in job.layout.stages_of(place) {
                steps.extend(self.gathers(stage, MAIN));
            }
        }
        steps
    }
}
