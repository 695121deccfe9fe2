//! One step of training, as Megatron or FSDP would issue it. `docs/models.md` lists the calls.

use std::sync::Arc;

use ringwright_types::operation::Collective::{AllGather, AllReduce, AllToAll, ReduceScatter};
use ringwright_types::operation::{Collective, DataType};

use super::script::{call, compute, repeat};
use super::training::{Layout, Recompute, Training};
use super::{Layer, Script};
use crate::{Action, Group, Step};

const MAIN: usize = 0;
/// What Adam reads and writes for a parameter.
const OPTIMISER_BYTES: f64 = 32.0;

struct Schedule<'a, 'b> {
    script: &'a mut Script<'b>,
    job: &'a Training,
    recompute: Recompute,
    tp: Option<Arc<Group>>,
    cp: Option<Arc<Group>>,
    ep: Option<Arc<Group>>,
    pp: Option<Arc<Group>>,
    /// For dense parameters, and for routed ones.
    dp: [Option<Arc<Group>>; 2],
    /// Carries the data-parallel calls, beside the compute.
    side: usize,
}

impl Training {
    pub fn expand(&self, script: &mut Script) -> Vec<Step> {
        let Layout { tp, pp, dp, cp, ep, .. } = self.layout;
        let dense = script.group("dp", dp * cp, tp);
        let routed =
            if ep > 1 { script.group("expert dp", dp * cp / ep, tp * ep) } else { dense.clone() };
        let mut schedule = Schedule {
            job: self,
            recompute: self.chosen_recompute(),
            tp: script.group("tp", tp, 1),
            cp: script.group("cp", cp, tp),
            ep: script.group("ep", ep, tp),
            pp: script.group("pp", pp, tp * cp * dp),
            dp: [dense, routed],
            side: script.stream("data parallel"),
            script,
        };
        let width = (tp * cp * dp) as u32;
        let on = |stage: u64, steps: Vec<Step>| match pp {
            1 => steps,
            _ => vec![Step::Only {
                ranks: (stage as u32 * width..).take(width as usize).collect(),
                steps,
            }],
        };
        let of_stage = |stage| {
            let allocations =
                schedule.script.allocations(&self.allocations(stage, schedule.recompute));
            schedule.script.set_up.extend(on(stage, allocations));
            on(stage, schedule.step(stage))
        };
        (0..pp).flat_map(of_stage).collect()
    }
}

impl Schedule<'_, '_> {
    fn activations(&self) -> (u64, DataType) {
        (self.job.tokens() * self.job.model.hidden, self.job.data_type)
    }

    /// What precedes and what follows a block whose matrices are divided.
    fn around_block(&mut self) -> [Option<Step>; 2] {
        let activations = self.activations();
        let is_sharded = self.job.sequence_parallel;
        let before =
            is_sharded.then(|| self.script.collective(&self.tp, MAIN, AllGather, activations));
        [
            before.flatten(),
            self.script.collective(
                &self.tp,
                MAIN,
                if is_sharded { ReduceScatter } else { AllReduce },
                activations,
            ),
        ]
    }

    fn layer(&mut self, layer: &Layer, is_backward: bool) -> Vec<Step> {
        let job = self.job;
        let [before, after] = self.around_block();
        let key_width = layer.attention.map_or(0, |attention| attention.keys);
        let keys = job.layout.micro_batch * job.sequence * 2 * key_width.div_ceil(job.layout.tp);
        let experts = layer.experts();
        let routed =
            job.tokens().div_ceil(job.sequence_shards()) * experts.chosen * experts.input_width;
        let mut on = |group, collective, elements| {
            self.script.collective(group, MAIN, collective, (elements, job.data_type))
        };
        let context = on(&self.cp, AllGather, keys);
        let exchange = on(&self.ep, AllToAll, routed);
        let context_gradients = is_backward.then(|| on(&self.cp, ReduceScatter, keys)).flatten();
        let seconds = job.seconds(layer.flops(job.sequence)) * if is_backward { 2.0 } else { 1.0 };
        let share = Some(compute(seconds / layer.blocks() as f64));
        let mut steps = Vec::new();
        if layer.mixes_tokens() {
            steps.extend([
                before.clone(),
                context,
                share.clone(),
                context_gradients,
                after.clone(),
            ]);
        }
        if layer.feed_forward.is_some() {
            steps.extend([exchange.clone(), before, share, after, exchange]);
        }
        steps.into_iter().flatten().collect()
    }

    /// On the side stream, after what the main one has been given so far.
    fn data_parallel(&mut self, collective: Collective, parameters: [u64; 2]) -> Vec<Step> {
        let data_type =
            if collective == AllGather { self.job.data_type } else { self.job.gradient_type };
        let parts =
            if self.dp[0] == self.dp[1] { [parameters[0] + parameters[1], 0] } else { parameters };
        let calls = self.dp.iter().zip(parts).filter_map(|(group, count)| {
            self.script.collective(group, self.side, collective, (count, data_type))
        });
        let calls: Vec<_> = calls.collect();
        calls
            .first()
            .map(|_| Step::Wait { stream: self.side, earlier: MAIN })
            .into_iter()
            .chain(calls)
            .collect()
    }

    fn join(&self) -> Step {
        Step::Wait { stream: MAIN, earlier: self.side }
    }

    fn reduce(&mut self, parameters: [u64; 2]) -> Vec<Step> {
        self.data_parallel(
            if self.job.layout.zero == 0 { AllReduce } else { ReduceScatter },
            parameters,
        )
    }

    /// With sharded weights, each layer's are gathered while the one before it computes.
    fn layers(
        &mut self,
        runs: Vec<(Layer, u64)>,
        mut work: impl FnMut(&mut Self, &Layer) -> [Vec<Step>; 2],
    ) -> Vec<Step> {
        let mut steps = Vec::new();
        for (index, &(layer, count)) in runs.iter().enumerate() {
            let [own, after] = work(self, &layer);
            if self.job.layout.zero < 3 {
                steps.extend(repeat(count, [own, after].concat()));
                continue;
            }
            let gather = self.data_parallel(AllGather, self.job.parameters(&layer));
            let join = vec![self.join()];
            if index == 0 {
                steps.extend([&gather[..], &join].concat());
            }
            steps.extend(repeat(count - 1, [&gather[..], &own, &join, &after].concat()));
            match runs.get(index + 1) {
                Some((next, _)) => {
                    let gather = self.data_parallel(AllGather, self.job.parameters(next));
                    steps.extend([gather, own, join, after].concat());
                }
                None => steps.extend([own, after].concat()),
            }
        }
        steps
    }

    /// The output layer's share of a pass, if the stage has it.
    fn head(&mut self, stage: u64, passes: f64) -> Option<Step> {
        let seconds = self.job.seconds(2.0 * self.job.model.embedding() as f64);
        (stage + 1 == self.job.layout.pp).then(|| compute(passes * seconds))
    }

    fn forward(&mut self, stage: u64) -> Vec<Step> {
        let job = self.job;
        let [before, after] = self.around_block();
        let outer = [job.outer_parameters(stage) * u64::from(job.layout.zero == 3), 0];
        let mut steps = self.data_parallel(AllGather, outer);
        steps.extend(steps.first().map(|_| self.join()));
        if stage == 0 {
            steps.extend(after);
        }
        steps.extend(self.layers(job.model.runs(job.layers_of(stage)), |own, layer| {
            [own.layer(layer, false), Vec::new()]
        }));
        steps.extend(
            self.head(stage, 1.0)
                .into_iter()
                .flat_map(|head| before.clone().into_iter().chain([head])),
        );
        steps
    }

    fn backward(&mut self, stage: u64, is_last: bool) -> Vec<Step> {
        let job = self.job;
        let [before, after] = self.around_block();
        let reduces = is_last || job.layout.effective_zero() >= 2;
        let mut steps: Vec<_> = self
            .head(stage, 2.0)
            .into_iter()
            .flat_map(|head| [head].into_iter().chain(after.clone()))
            .collect();
        let work = |own: &mut Self, layer: &Layer| {
            let again =
                if own.recompute == Recompute::Full { own.layer(layer, false) } else { Vec::new() };
            [
                [again, own.layer(layer, true)].concat(),
                if reduces { own.reduce(job.parameters(layer)) } else { Vec::new() },
            ]
        };
        steps.extend(
            self.layers(job.model.runs(job.layers_of(stage)).into_iter().rev().collect(), work),
        );
        if stage == 0 {
            steps.extend(before);
        }
        steps.extend(self.reduce([job.outer_parameters(stage) * u64::from(reduces), 0]));
        steps
    }

    /// Sends to and receives from a neighbouring stage, if there is one.
    fn exchange(&mut self, peer: Option<u64>, sends: bool, receives: bool) -> Vec<Step> {
        let (Some(group), Some(peer)) = (&self.pp, peer.filter(|&peer| peer < self.job.layout.pp))
        else {
            return Vec::new();
        };
        let (elements, data_type) = self.activations();
        let peer = peer as u32;
        let actions = [
            sends.then_some(Action::Send { to: peer }),
            receives.then_some(Action::Recv { from: peer }),
        ];
        let calls = actions
            .into_iter()
            .flatten()
            .map(|action| call(action, elements.div_ceil(self.job.sequence_shards()), data_type));
        vec![self.script.site(group, MAIN, calls.collect())]
    }

    /// One forward and one backward pass in turn, once the pipeline is full.
    fn passes(&mut self, stage: u64) -> Vec<Step> {
        let all = self.job.micro_batches();
        let earlier = stage.checked_sub(1);
        let later = Some(stage + 1);
        let ahead = all.min(self.job.layout.pp - stage - 1);
        let forward = self.forward(stage);
        let input = self.exchange(earlier, false, true);
        let output = self.exchange(earlier, true, false);
        let mut steps = Vec::new();
        if ahead > 0 {
            steps.extend(repeat(
                ahead,
                [&input[..], &forward, &self.exchange(later, true, false)].concat(),
            ));
        }
        if all > ahead {
            let turn = [forward, self.exchange(later, true, true)].concat();
            steps.extend(input);
            if all > ahead + 1 {
                steps.extend(repeat(
                    all - ahead - 1,
                    [turn.clone(), self.backward(stage, false), self.exchange(earlier, true, true)]
                        .concat(),
                ));
            }
            steps.extend([turn, self.backward(stage, ahead == 0), output.clone()].concat());
        }
        for (times, is_last) in [(ahead.saturating_sub(1), false), (ahead.min(1), true)]
            .into_iter()
            .filter(|each| each.0 > 0)
        {
            steps.extend(repeat(
                times,
                [self.exchange(later, false, true), self.backward(stage, is_last), output.clone()]
                    .concat(),
            ));
        }
        steps
    }

    fn step(&mut self, stage: u64) -> Vec<Step> {
        let job = self.job;
        let mut steps = self.passes(stage);
        let (whole, shard) = self.job.stage_parameters(stage);
        let updated = if job.layout.zero == 0 { whole } else { shard };
        steps
            .extend([self.join(), compute(updated as f64 * OPTIMISER_BYTES / job.gpu.memory_rate)]);
        if matches!(job.layout.zero, 1 | 2) {
            steps.extend(self.data_parallel(AllGather, [job.outer_parameters(stage), 0]));
            for (layer, count) in job.model.runs(job.layers_of(stage)) {
                steps.extend(repeat(count, self.data_parallel(AllGather, job.parameters(&layer))));
            }
            steps.push(self.join());
        }
        steps
    }
}
