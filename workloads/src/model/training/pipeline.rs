//! Writes a whole step: each rank's passes in order, and the sends between them.

use std::collections::HashMap;

use super::layout::Role;
use super::order::Task;
use super::stage::{MAIN, Writer};
use super::work::Pass;
use super::{Schedule, Training};
use crate::model::Script;
use crate::model::script::{call, repeat};
use crate::{Action, Step};

impl Training {
    pub fn expand(&self, script: &mut Script) -> Vec<Step> {
        let mut writer = Writer::new(script, self);
        let width = self.layout.width() as u32;
        let on = |place: u64, steps: Vec<Step>| match self.layout.pp {
            1 => steps,
            _ => vec![Step::Only {
                ranks: (place as u32 * width..).take(width as usize).collect(),
                steps,
            }],
        };
        let steps = (0..self.layout.pp).flat_map(|place| on(place, writer.step(place))).collect();
        for place in 0..self.layout.pp {
            let needs = self.needs_at(place, writer.savings);
            let parts = [&needs.parts[..], &[("allocator's cache", needs.cache)]].concat();
            let allocations = writer.script.allocations(&parts);
            writer.script.set_up.extend(on(place, allocations));
        }
        steps
    }
}

impl Writer<'_, '_> {
    fn step(&mut self, place: u64) -> Vec<Step> {
        let layout = self.job.layout;
        let is_plain = layout.has_plain_schedule();
        let first_stages = if layout.schedule == Schedule::DualPipe { 2 } else { 1 };
        let mut steps = self.prefetch(&layout.stages_of(place)[..first_stages]);
        if layout.vp == 1 {
            steps.extend(self.prefetch(&[]));
        }
        steps.extend(if is_plain { self.alternating(place) } else { self.listed(place) });
        steps.extend(self.end_of_passes());
        if layout.schedule == Schedule::DualPipe {
            // The two copies of a stage add their gradients.
            let (_, shard) = self.job.place_parameters(place);
            let mirror = (layout.pp - 1 - place) as u32;
            let both = [Action::Send { to: mirror }, Action::Recv { from: mirror }];
            let calls = both.map(|action| call(action, shard, self.job.gradient_type));
            let group = self.named_group("pp", self.job.division(Role::Pipeline));
            steps.extend(group.map(|group| self.script.site(&group, MAIN, calls.into())));
        }
        steps.extend(self.update(place));
        steps
    }

    /// Activations or their gradients, to and from other places of the pipeline.
    fn transfer(&mut self, group: &str, stream: usize, actions: &[Action]) -> Option<Step> {
        let job = self.job;
        let group = self.named_group(group, job.division(Role::Pipeline))?;
        let elements = (job.tokens() * job.model.hidden).div_ceil(job.sequence_shards());
        let calls = actions.iter().map(|&action| call(action, elements, job.data_type));
        Some(self.script.site(&group, stream, calls.collect()))
    }

    /// Sends to and receives from a neighbour, if there is one, and waits for that.
    fn exchange(&mut self, peer: Option<u64>, sends: bool, receives: bool) -> Vec<Step> {
        let Some(peer) = peer.filter(|&peer| peer < self.job.layout.pp) else { return Vec::new() };
        let send = sends.then_some(Action::Send { to: peer as u32 });
        let receive = receives.then_some(Action::Recv { from: peer as u32 });
        let actions = Vec::from_iter(send.into_iter().chain(receive));
        self.transfer("pp", MAIN, &actions).into_iter().collect()
    }

    /// One forward and one backward pass in turn, once the pipeline is full.
    fn alternating(&mut self, place: u64) -> Vec<Step> {
        let all = self.job.micro_batches();
        let ahead = self.job.warm_up(place);
        let earlier = place.checked_sub(1);
        let later = Some(place + 1);
        // Both passes of the first and of the last micro-batches differ from those between.
        let mut edges = vec![0, 1, ahead, ahead + 1, all - 1, all, all + ahead - 1, all + ahead];
        edges.retain(|&edge| edge <= all + ahead);
        edges.sort_unstable();
        edges.dedup();
        let mut steps = self.exchange(earlier, false, true);
        for edge in edges.windows(2) {
            let turn = edge[0];
            let has_forward = turn < all;
            let has_backward = turn >= ahead;
            let has_next_input = turn + 1 < all;
            let mut body = Vec::new();
            if has_forward {
                let task = Task { synchronises: turn == 0, ..Task::new(Pass::Forward, 0) };
                body.extend(self.pass(place, task));
            }
            body.extend(self.exchange(later, has_forward, has_backward));
            if has_backward {
                let synchronises = turn + 1 == all + ahead;
                body.extend(
                    self.pass(place, Task { synchronises, ..Task::new(Pass::Backward, 0) }),
                );
            }
            if has_backward || has_next_input {
                body.extend(self.exchange(earlier, has_backward, has_next_input));
            }
            steps.extend(repeat(edge[1] - turn, body));
        }
        steps
    }

    /// The group for one direction of the link from `sender` to its neighbour. A rank only sends or
    /// only receives in each, so that none of its transfers waits for another.
    fn link_name(&self, sender: u64, goes_up: bool) -> String {
        let pp = self.job.layout.pp;
        let wraps = if goes_up { sender + 1 == pp } else { sender == 0 };
        let set = if wraps && !pp.is_multiple_of(2) { 2 } else { sender % 2 };
        format!("pp {} {set}", if goes_up { "up" } else { "down" })
    }

    /// A pair of passes begins when both inputs are there, and hands on both outputs at its end.
    fn task(&mut self, place: u64, task: Task) -> Vec<Step> {
        let mut parts = self.parts(place, task);
        if task.is_paired {
            let backward = Task { pass: Pass::Backward, turn: 1 - task.turn, ..task };
            for (part, more) in parts.iter_mut().zip(self.parts(place, backward)) {
                part.extend(more);
            }
        }
        parts.concat()
    }

    /// A pass's input, the pass, and its output. The transfers have streams of their own.
    fn parts(&mut self, place: u64, task: Task) -> [Vec<Step>; 3] {
        let layout = self.job.layout;
        let pp = layout.pp;
        let stage = layout.stages_of(place)[task.turn];
        let own = self.pass(stage, task);
        if task.pass == Pass::WeightGradient {
            return [Vec::new(), own, Vec::new()];
        }
        let is_forward = task.pass == Pass::Forward;
        let is_mirrored = layout.schedule == Schedule::DualPipe && task.turn == 1;
        let goes_up = is_forward != is_mirrored;
        let neighbours = [(place + pp - 1) % pp, (place + 1) % pp];
        let [from, to] = if goes_up { neighbours } else { [neighbours[1], neighbours[0]] };
        let ends = [stage == 0, self.job.has_loss(stage)];
        let [is_source, is_sink] = if is_forward { ends } else { [ends[1], ends[0]] };
        let mut input = Vec::new();
        if is_forward && task.synchronises && layout.vp > 1 {
            let next = Some(stage + pp).filter(|&next| next < layout.stages());
            input.extend(self.prefetch(next.as_slice()));
        }
        if !is_source {
            let stream = self.script.stream(if goes_up { "from below" } else { "from above" });
            let action = Action::Recv { from: from as u32 };
            input.extend(self.transfer(&self.link_name(from, goes_up), stream, &[action]));
            input.push(Step::Wait { stream: MAIN, earlier: stream });
        }
        let mut output = Vec::new();
        if !is_sink {
            let stream = self.script.stream(if goes_up { "to above" } else { "to below" });
            let action = Action::Send { to: to as u32 };
            output.push(Step::Wait { stream, earlier: MAIN });
            output.extend(self.transfer(&self.link_name(place, goes_up), stream, &[action]));
        }
        [input, own, output]
    }

    /// Any other schedule, with the part that repeats itself as a loop.
    fn listed(&mut self, place: u64) -> Vec<Step> {
        let tasks = self.job.tasks(place);
        let period = self.job.period();
        let mut written = HashMap::new();
        let mut steps = Vec::new();
        let mut rest = &tasks[..];
        while !rest.is_empty() {
            let first = &rest[..period.min(rest.len())];
            let times = rest.chunks_exact(period).take_while(|&chunk| chunk == first).count();
            let (times, body) = if times > 1 { (times, first) } else { (1, &rest[..1]) };
            let of_task = |&task: &Task| -> Vec<Step> {
                written.entry(task).or_insert_with(|| self.task(place, task)).clone()
            };
            steps.extend(repeat(times as u64, body.iter().flat_map(of_task).collect()));
            rest = &rest[times * body.len()..];
        }
        steps
    }
}
