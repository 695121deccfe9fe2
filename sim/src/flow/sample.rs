//! Runs a network with its loops cut short: one event for each step, and no memory.

use super::due::Due;

use super::graph::{ChunkSize, LoopBody, OpGraph, slice_of};
use crate::Time;
use crate::timing::serve;

/// Executors of one program that run as one.
#[derive(Clone, Copy)]
pub struct ChannelGroup {
    pub channels: u32,
    pub iterations: u64,
    pub chunk: ChunkSize,
}

/// How much of the loops to run.
#[derive(Clone, Copy)]
pub struct Extent {
    pub fewer_iterations: u64,
    /// For the loops of more than `long` rounds.
    pub rounds: u32,
    pub long: f32,
}

impl Extent {
    pub fn rounds_of(&self, body: &LoopBody) -> u32 {
        if body.rounds > self.long { self.rounds } else { body.rounds.round() as u32 }
    }
}

/// The signals that have been sent and not yet waited for, as a ring within `Sample::times`.
#[derive(Clone, Copy)]
struct Semaphore {
    first: u8,
    count: u8,
    waiter: u32,
}

const NOBODY: u32 = u32::MAX;

struct Executor {
    rank_program: u32,
    /// Groups of one number talk to each other, through semaphores of their own.
    group: u32,
    body: u32,
    stage_start: u32,
    operation: u32,
    round: u32,
    waited: u32,
    iteration: u64,
    ready: Time,
    busy_until: Time,
    /// How far the group's last channel is behind its first.
    trail: f32,
}

struct Sample<'a> {
    graph: &'a OpGraph,
    groups: &'a [Vec<ChannelGroup>],
    extent: Extent,
    executors: Vec<Executor>,
    semaphores: Vec<Semaphore>,
    times: Vec<Time>,
    due: Due,
}

/// When the last executor finishes. `groups` lists those of each program.
pub fn run(graph: &OpGraph, groups: &[Vec<ChannelGroup>], extent: Extent, links: usize) -> Time {
    let layers = groups.iter().map(Vec::len).max().unwrap_or(0);
    let fresh = |&count: &u8| Semaphore { first: 0, count, waiter: NOBODY };
    let semaphores = (0..layers).flat_map(|_| graph.credits.iter().map(fresh)).collect();
    let times = vec![0.0; layers * graph.credits.len() * graph.most_signals];
    let mut sample = Sample {
        graph,
        groups,
        extent,
        executors: Vec::new(),
        semaphores,
        times,
        due: Due::default(),
    };
    // In the order of the channels, as exact fidelity starts them.
    for (index, rank_programs) in
        graph.rank_programs.chunk_by(|a, b| a.member == b.member).scan(0, |next, rank_programs| {
            Some((std::mem::replace(next, *next + rank_programs.len()), rank_programs))
        })
    {
        for (group, (rank_program, each)) in (0..layers).flat_map(|group| {
            (index..).zip(rank_programs).map(move |rank_program| (group, rank_program))
        }) {
            let Some(ChannelGroup { iterations, .. }) = groups[each.program as usize].get(group)
            else {
                continue;
            };
            let is_skipped = |body: &u32| *iterations == 0 && !graph.loops[*body as usize].is_once;
            let body = each.loops.clone().find(|body| !is_skipped(body)).unwrap_or(each.loops.end);
            let rank_program = rank_program as u32;
            let group = group as u32;
            let ready = each.start;
            sample.executors.push(Executor {
                rank_program,
                group,
                body,
                stage_start: body,
                operation: 0,
                round: 0,
                waited: 0,
                iteration: 0,
                ready,
                busy_until: 0.0,
                trail: 0.0,
            });
        }
    }
    for executor in 0..sample.executors.len() as u32 {
        sample.await_next(executor);
    }
    let mut free_at = vec![0.0; links];
    while let Some(executor) = sample.due.pop() {
        sample.step(executor, &mut free_at);
    }
    let is_done = |executor: &Executor| {
        executor.body == graph.rank_programs[executor.rank_program as usize].loops.end
    };
    debug_assert!(sample.executors.iter().all(is_done), "a sampled plan is stuck");
    sample
        .executors
        .iter()
        .map(|executor| executor.ready.max(executor.busy_until) + f64::from(executor.trail))
        .fold(0.0, f64::max)
}

impl Sample<'_> {
    /// Collects the signals for an executor's next step, and schedules it once all have been sent.
    fn await_next(&mut self, id: u32) {
        let graph = self.graph;
        let executor = &mut self.executors[id as usize];
        if executor.body == graph.rank_programs[executor.rank_program as usize].loops.end {
            return;
        }
        let operation = &graph.operations
            [(graph.loops[executor.body as usize].operations.start + executor.operation) as usize];
        for &wait in &slice_of(&graph.waits, &operation.waits)[executor.waited as usize..] {
            let index = executor.group as usize * graph.credits.len() + wait as usize;
            let semaphore = &mut self.semaphores[index];
            if semaphore.count == 0 {
                semaphore.waiter = id;
                return;
            }
            executor.ready = executor
                .ready
                .max(self.times[index * graph.most_signals + usize::from(semaphore.first)]);
            executor.waited += 1;
            semaphore.first = (semaphore.first + 1) % graph.most_signals as u8;
            semaphore.count -= 1;
        }
        self.due.push(executor.ready, id);
    }

    fn step(&mut self, id: u32, free_at: &mut [Time]) {
        let graph = self.graph;
        let executor = &mut self.executors[id as usize];
        let body = &graph.loops[executor.body as usize];
        let operation = &graph.operations[(body.operations.start + executor.operation) as usize];
        let group = self.groups
            [graph.rank_programs[executor.rank_program as usize].program as usize]
            [executor.group as usize];
        if let Some((cost, loads)) = graph.price(operation, group.chunk) {
            let (ready, busy_until) = serve(
                executor.ready,
                executor.busy_until,
                cost,
                loads,
                group.channels.into(),
                free_at,
            );
            executor.ready = ready;
            executor.busy_until = busy_until;
            executor.trail = loads.iter().fold(executor.trail, |trail, load| {
                trail.max((group.channels - 1) as f32 * load.1)
            });
        }

        executor.operation += 1;
        executor.waited = 0;
        if executor.operation == body.operations.len() as u32 {
            executor.operation = 0;
            executor.round += 1;
        }
        if executor.round == self.extent.rounds_of(body) {
            executor.round = 0;
            executor.body += 1;
            if body.ends_stage {
                executor.iteration += 1;
                if !body.is_once
                    && executor.iteration + self.extent.fewer_iterations < group.iterations
                {
                    executor.body = executor.stage_start;
                } else {
                    executor.iteration = 0;
                    executor.stage_start = executor.body;
                }
            }
        }

        let sent = executor.ready;
        let layer = executor.group as usize * graph.credits.len();
        for &(signal, latency) in slice_of(&graph.signals, &operation.signals) {
            let semaphore = &mut self.semaphores[layer + signal as usize];
            let slot = (semaphore.first + semaphore.count) % graph.most_signals as u8;
            self.times[(layer + signal as usize) * graph.most_signals + usize::from(slot)] =
                sent + latency;
            semaphore.count += 1;
            let waiter = std::mem::replace(&mut semaphore.waiter, NOBODY);
            if waiter != NOBODY {
                self.await_next(waiter);
            }
        }
        self.await_next(id);
    }
}
