//! All ranks' plans for one operation, priced once and joined by semaphores. Loops stay loops.

use std::ops::Range;

use ringwright_engine::plan::{
    Actions, Chunking, Control, Cursor, Loop, Op, Operand, PUT_DONE, Plan, Program, Scope,
    Semaphore,
};
use ringwright_types::Rank;
use rustc_hash::FxHashMap;

use super::EstimateArgs;
use super::totals::Totals;
use crate::Time;
use crate::timing::{Cost, Load, Pricing, on_grid};

/// Rounds that are spelled out of a loop whose peers change. A longer one repeats them.
const DISTINCT_ROUNDS: u32 = 8;
/// The peers whose distance stands for that of a large set.
const SAMPLED_PEERS: usize = 16;
/// The index of the semaphore that stands for a handshake.
const HANDSHAKE: u8 = u8::MAX;

/// Beyond this many ranks, every chunk is taken for an average one.
const MOST_RANKS_WITH_OWN_CHUNKS: u32 = 256;

#[derive(Clone, Copy)]
pub enum ChunkSize {
    Average,
    Full,
    Last,
}

pub struct Operation {
    /// `None` for a step that moves nothing.
    pub cost: Option<Cost>,
    pub loads: Range<u32>,
    /// Where its prices for a full chunk and for the last are, if they are told apart.
    own_chunks: Option<u32>,
    pub waits: Range<u32>,
    pub signals: Range<u32>,
}

pub struct LoopBody {
    pub operations: Range<u32>,
    /// How often the block runs for each chunk. Only a long loop's is sampled, and has a fraction.
    pub rounds: f32,
    /// Whether a chunk's work ends with it.
    pub ends_stage: bool,
    /// Whether it runs once, not for each chunk.
    pub is_once: bool,
}

/// One program of one rank.
pub struct RankProgram {
    pub member: u32,
    pub program: u32,
    pub start: Time,
    pub loops: Range<u32>,
}

#[derive(Default)]
pub struct OpGraph {
    pub rank_programs: Vec<RankProgram>,
    pub loops: Vec<LoopBody>,
    pub operations: Vec<Operation>,
    pub loads: Vec<Load>,
    chunk_prices: Vec<[(Cost, Range<u32>); 2]>,
    pub waits: Vec<u32>,
    /// Each semaphore with the time that its signal travels.
    pub signals: Vec<(u32, Time)>,
    /// For each semaphore, the credits that it starts with.
    pub credits: Vec<u8>,
    /// The most signals of one semaphore that can be waiting.
    pub most_signals: usize,
}

/// The lengths of a graph's lists at some point.
#[derive(Clone, Copy)]
pub struct GraphEnd {
    pub loops: usize,
    operations: usize,
    pub loads: usize,
}

impl OpGraph {
    fn end(&self) -> GraphEnd {
        GraphEnd {
            loops: self.loops.len(),
            operations: self.operations.len(),
            loads: self.loads.len(),
        }
    }

    fn truncate(&mut self, end: GraphEnd) {
        self.loops.truncate(end.loops);
        self.operations.truncate(end.operations);
        self.loads.truncate(end.loads);
    }
    pub fn price(&self, operation: &Operation, chunk: ChunkSize) -> Option<(Cost, &[Load])> {
        let (cost, loads) = match (operation.own_chunks, chunk) {
            (None, _) | (_, ChunkSize::Average) => (operation.cost?, operation.loads.clone()),
            (Some(at), chunk) => self.chunk_prices[at as usize][chunk as usize - 1].clone(),
        };
        Some((cost, slice_of(&self.loads, &loads)))
    }
}

pub struct Compiler<'a> {
    graph: OpGraph,
    totals: Totals,
    /// For each program, the chunks of all of its executors.
    chunks: Vec<f64>,
    /// The programs that the graph keeps. The others count only towards the totals.
    kept_programs: u32,
    pricing: &'a Pricing<'a>,
    /// By program, sender, waiter and kind.
    semaphores: FxHashMap<(u32, Rank, Rank, u8), u32>,
    actions: Actions,
    /// Whether the program that is being added has any.
    has_puts: bool,
    /// What each rank's proxy adds to its handshakes.
    handshake_delays: FxHashMap<Rank, Time>,
    /// A program, a remote peer, and when it would start after that one's handshake without delay.
    remote_starts: Vec<(u32, Rank, Time)>,
}

fn send_depth(plan: &Plan) -> u8 {
    plan.send_slots.map_or(1, |slots| slots.depth as u8)
}

fn peers_change(body: &Loop) -> bool {
    let changes = |term: &Operand| term.peers.rank.per_round != 0;
    body.ops.iter().any(|step| match step {
        Op::Reduce { sources, destinations, .. } => sources.iter().chain(destinations).any(changes),
        Op::Copy { source, destination, .. } => changes(source) || changes(destination),
        Op::Signal { peers, .. } | Op::Wait { peers, .. } => peers.rank.per_round != 0,
        Op::Control(_) => false,
    })
}

impl<'a> Compiler<'a> {
    pub fn new(pricing: &'a Pricing<'a>, chunks: Vec<f64>, kept_programs: u32) -> Self {
        Self {
            graph: OpGraph::default(),
            totals: Totals::default(),
            chunks,
            kept_programs,
            pricing,
            semaphores: FxHashMap::default(),
            actions: Actions::default(),
            has_puts: false,
            handshake_delays: FxHashMap::default(),
            remote_starts: Vec::new(),
        }
    }

    pub fn add(&mut self, member: u32, plan: &Plan, partner: Rank, args: EstimateArgs) {
        self.graph.most_signals = plan.pipeline_depth.max(send_depth(plan).into()).max(2) as usize;
        let comm = self.pricing.comm;
        if comm.layout.resources.network.is_some() {
            let delay = f64::from(args.handshakes) * self.pricing.handshake_delay(plan);
            self.handshake_delays.insert(plan.rank, delay);
        }
        let arrival = |rank: Rank| args.arrivals.get(rank as usize).copied().unwrap_or(0.0);
        let sampled = if args.arrivals.is_empty() { SAMPLED_PEERS } else { usize::MAX };
        for number in 0..plan.distinct_channels() {
            let program = plan.program(number);
            let scope = plan.scope(number, partner);
            let end = self.graph.end();
            self.add_program(plan, number, program, scope, args.executors);
            self.totals.add(&mut self.graph, end, self.chunks[number as usize]);
            if number >= self.kept_programs {
                self.graph.truncate(end);
                continue;
            }
            let starts_with_handshakes = program.opens_with(Control::AwaitHandshakes);
            let sets = program.handshake_sets.iter().filter(|_| starts_with_handshakes);
            let peers = sets.flat_map(|&set| {
                plan.ranks_of(set, 0, scope).step_by((set.count as usize).div_ceil(sampled))
            });
            let heard_at = |peer: Rank| {
                if self.pricing.wire.has_handshake {
                    let trips = f64::from(args.handshakes);
                    arrival(peer) + trips * self.pricing.latency(peer, plan.rank)
                } else {
                    arrival(peer)
                }
            };
            let launch = self.pricing.wire.launch;
            let mut start = on_grid(launch + arrival(plan.rank));
            for peer in peers.filter(|&peer| peer != plan.rank) {
                let after_peer = on_grid(launch + heard_at(peer));
                start = start.max(after_peer);
                if comm.comm_topology.is_remote(&comm.layout, plan.rank, peer) {
                    let program = self.graph.rank_programs.len() as u32;
                    self.remote_starts.push((program, peer, after_peer));
                }
            }

            self.graph.rank_programs.push(RankProgram {
                member,
                program: number,
                start,
                loops: end.loops as u32..self.graph.loops.len() as u32,
            });
        }
    }

    pub fn finish(mut self) -> (OpGraph, Totals) {
        for (program, peer, after_peer) in self.remote_starts {
            let start = &mut self.graph.rank_programs[program as usize].start;
            *start = start.max(after_peer + self.handshake_delays[&peer]);
        }
        (self.graph, self.totals)
    }

    fn add_program(
        &mut self,
        plan: &Plan,
        number: u32,
        program: &Program,
        scope: Scope,
        executors: u32,
    ) {
        self.has_puts = false;
        // An executor whose only chunk is shorter gets ahead at every shared link, and then no longer
        // waits when the others do.
        let Chunking { chunks, chunk_stride, shard_end, .. } = plan.chunking;
        let has_own_chunks = (2..=plan.channel_groups().into()).contains(&chunks)
            && executors >= plan.channels
            && self.pricing.comm.layout.ranks <= MOST_RANKS_WITH_OWN_CHUNKS;
        // A short plan keeps its shards' own lengths, which decide who gets a shared link first.
        let is_literal = plan.chunking.chunks == 1
            && program.stages.iter().flatten().all(|body| body.rounds <= 2 * DISTINCT_ROUNDS);
        for stage in &program.stages {
            for (loops_left, body) in (0..stage.len()).rev().zip(stage) {
                let spelled = match body.rounds {
                    _ if !is_literal && !peers_change(body) => 1,
                    rounds if rounds > 2 * DISTINCT_ROUNDS => DISTINCT_ROUNDS,
                    rounds => rounds,
                };
                let first = self.graph.operations.len() as u32;
                for (round, step) in
                    (0..spelled).flat_map(|round| body.ops.iter().map(move |step| (round, step)))
                {
                    self.expand(plan, number, (step, round, scope));
                    if !is_literal {
                        let fullness = shard_end as f64 / (chunks * chunk_stride) as f64;
                        self.resize_moves(&plan.chunking, fullness, (step, round, scope));
                    }
                    self.add_operation(plan, number);
                    if has_own_chunks && !self.actions.reduce_copies.is_empty() {
                        self.add_chunk_prices(plan, (step, round, scope));
                    }
                }
                let operations = first..self.graph.operations.len() as u32;
                let rounds = body.rounds as f32 / spelled as f32;
                self.graph.loops.push(LoopBody {
                    operations,
                    rounds,
                    ends_stage: loops_left == 0,
                    is_once: false,
                });
            }
        }
        let first = self.graph.operations.len() as u32;
        for step in &program.epilogue {
            self.expand(plan, number, (step, 0, scope));
            self.add_operation(plan, number);
        }
        if self.has_puts {
            // The channel ends when all of its send slots are free.
            self.actions.clear();
            let done = Semaphore { peer: plan.rank, index: PUT_DONE, count: 1 };
            self.actions.waits.resize(send_depth(plan).into(), done);
            self.add_operation(plan, number);
        }
        let operations = first..self.graph.operations.len() as u32;
        if !operations.is_empty() {
            self.graph.loops.push(LoopBody {
                operations,
                rounds: 1.0,
                ends_stage: true,
                is_once: true,
            });
        }
    }

    /// For the operation that was added last.
    fn add_chunk_prices(&mut self, plan: &Plan, step: (&Op, u32, Scope)) {
        let Chunking { chunks, chunk_stride, shard_end, .. } = plan.chunking;
        let prices = [chunk_stride, shard_end - (chunks - 1) * chunk_stride].map(|bytes| {
            self.resize_moves(&plan.chunking, bytes as f64 / chunk_stride as f64, step);
            let start = self.graph.loads.len() as u32;
            let loads = &mut self.graph.loads;
            (self.pricing.price(plan, &self.actions, loads), start..loads.len() as u32)
        });
        let OpGraph { operations, chunk_prices, .. } = &mut self.graph;
        if let Some(last) = operations.last_mut() {
            last.own_chunks = Some(chunk_prices.len() as u32);
        }
        chunk_prices.push(prices);
    }

    /// Gives all of the step's moves this share of a chunk.
    fn resize_moves(
        &mut self,
        chunking: &Chunking,
        fullness: f64,
        (step, round, scope): (&Op, u32, Scope),
    ) {
        let span =
            if let Op::Reduce { span, .. } = step { span.at(round, 0, scope.partner) } else { 1 };
        let bytes = (fullness * (chunking.chunk_bytes * u64::from(span)) as f64).round() as u64;
        for each in self.actions.reduce_copies.iter_mut() {
            each.bytes = bytes;
        }
    }

    /// Spells an op out, with a semaphore for each handshake.
    fn expand(&mut self, plan: &Plan, program: u32, (step, round, scope): (&Op, u32, Scope)) {
        Cursor::steady(plan, step, round, scope, &mut self.actions);
        let peers = plan.handshake_peers(program, scope.partner);
        let handshakes = peers.map(|peer| Semaphore { peer, index: HANDSHAKE, count: 1 });
        match self.actions.control {
            Some(Control::SendHandshakes) => self.actions.signals.extend(handshakes),
            Some(Control::AwaitHandshakes) => self.actions.waits.extend(handshakes),
            _ => {}
        }
    }

    /// The remote peers to which the op puts, each with its bytes.
    fn puts(&self, plan: &Plan) -> Vec<(Rank, u64)> {
        let comm = self.pricing.comm;
        let mut puts = Vec::new();
        for each in
            self.actions.reduce_copies.iter().filter(|_| comm.layout.resources.network.is_some())
        {
            let ranks = self.actions.destinations(each).iter().map(|buffer| buffer.rank);
            let remote =
                ranks.filter(|&peer| comm.comm_topology.is_remote(&comm.layout, plan.rank, peer));
            puts.extend(remote.map(|peer| (peer, each.bytes)));
        }
        // The parts of a joined message go in one put.
        puts.dedup_by(|part, first| {
            let is_joined = part.0 == first.0;
            first.1 += if is_joined { part.1 } else { 0 };
            is_joined
        });
        puts
    }

    fn add_operation(&mut self, plan: &Plan, program: u32) {
        let puts = self.puts(plan);
        self.has_puts |= !puts.is_empty();
        let graph = &mut self.graph;
        let actions = &self.actions;
        let starts =
            [graph.loads.len(), graph.waits.len(), graph.signals.len()].map(|start| start as u32);
        let cost = (!actions.reduce_copies.is_empty())
            .then(|| self.pricing.price(plan, actions, &mut graph.loads));
        if program >= self.kept_programs {
            let loads = starts[0]..graph.loads.len() as u32;
            return graph.operations.push(Operation {
                cost,
                loads,
                own_chunks: None,
                waits: 0..0,
                signals: 0..0,
            });
        }
        let mut semaphore = |from: Rank, to: Rank, index: u8, credits: Option<u8>| {
            let id = *self.semaphores.entry((program, from, to, index)).or_insert_with(|| {
                graph.credits.push(0);
                graph.credits.len() as u32 - 1
            });
            if let Some(credits) = credits {
                graph.credits[id as usize] = credits;
            }
            id
        };
        // A sender waits for the credit of the message that last had its slot.
        let credits = |wait: &Semaphore| {
            let is_data = |sent: &&Semaphore| {
                sent.peer == wait.peer && Semaphore::credit_of(sent.index) == Some(wait.index)
            };
            actions.signals.iter().find(is_data).map(|sent| (sent.count - wait.count) as u8)
        };
        let waits = actions.waits.iter();
        graph
            .waits
            .extend(waits.map(|wait| semaphore(wait.peer, plan.rank, wait.index, credits(wait))));
        let pricing = self.pricing;
        let is_remote =
            |peer| pricing.comm.comm_topology.is_remote(&pricing.comm.layout, plan.rank, peer);
        let signal = |sent: &Semaphore| {
            let put =
                puts.iter().find(|put| put.0 == sent.peer && Semaphore::is_data_ready(sent.index));
            let latency = match put {
                Some(&(peer, bytes)) => pricing.put_latencies(plan, peer, bytes)[0],
                None if sent.index == HANDSHAKE && is_remote(sent.peer) => {
                    pricing.latency(plan.rank, sent.peer) + pricing.handshake_delay(plan)
                }
                None => pricing.latency(plan.rank, sent.peer),
            };
            (semaphore(plan.rank, sent.peer, sent.index, None), latency)
        };
        graph.signals.extend(actions.signals.iter().map(signal));
        let done_after =
            puts.iter().map(|&(peer, bytes)| pricing.put_latencies(plan, peer, bytes)[1]);
        if let Some(latency) = done_after.reduce(f64::max) {
            // Send slots go round like credits that a rank gives itself.
            let send_slots = semaphore(plan.rank, plan.rank, PUT_DONE, Some(send_depth(plan)));
            graph.waits.push(send_slots);
            graph.signals.push((send_slots, latency));
        }
        graph.operations.push(Operation {
            cost,
            own_chunks: None,
            loads: starts[0]..graph.loads.len() as u32,
            waits: starts[1]..graph.waits.len() as u32,
            signals: starts[2]..graph.signals.len() as u32,
        });
    }
}

pub fn slice_of<'a, T>(all: &'a [T], range: &Range<u32>) -> &'a [T] {
    &all[range.start as usize..range.end as usize]
}
