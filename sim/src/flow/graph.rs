//! All ranks' plans for one operation, priced once and joined by semaphores. Loops stay loops.

use std::ops::Range;

use ringwright_engine::plan::{
    Actions, Chunking, Cursor, Loop, Op, Operand, PIPELINE_DEPTH, Plan, Program, Protocol,
    SEMAPHORES_PER_PAD, Semaphore,
};
use ringwright_types::Rank;
use rustc_hash::FxHashMap;

use super::EstimateArgs;
use crate::Time;
use crate::timing::{Cost, Load, Pricing, on_grid};

/// Rounds that are spelled out of a loop whose peers change. A longer one repeats them.
const DISTINCT_ROUNDS: u32 = 8;
/// The peers whose distance stands for that of a large set.
const SAMPLED_PEERS: usize = 16;
/// The index of the semaphore that stands for a handshake or an exit barrier.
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
    /// For each semaphore, whether it starts with a credit for each slot.
    pub credited: Vec<bool>,
    pub pipeline_depth: usize,
}

impl OpGraph {
    pub fn price(&self, operation: &Operation, chunk: ChunkSize) -> Option<(Cost, &[Load])> {
        let (cost, loads) = match (operation.own_chunks, chunk) {
            (None, _) | (_, ChunkSize::Average) => (operation.cost?, operation.loads.clone()),
            (Some(at), chunk) => self.chunk_prices[at as usize][chunk as usize - 1].clone(),
        };
        Some((cost, slice_of(&self.loads, &loads)))
    }
}

pub struct Compiler<'a> {
    pub graph: OpGraph,
    pricing: &'a Pricing<'a>,
    /// By program, sender, waiter and kind.
    semaphores: FxHashMap<(u32, Rank, Rank, u8), u32>,
    actions: Actions,
}

fn peers_change(body: &Loop) -> bool {
    let changes = |term: &Operand| term.peers.rank.per_round != 0;
    body.ops.iter().any(|step| match step {
        Op::Reduce { sources, destinations, .. } => sources.iter().chain(destinations).any(changes),
        Op::Copy { source, destination, .. } => changes(source) || changes(destination),
        Op::Signal { peers, .. } | Op::Wait { peers, .. } => peers.rank.per_round != 0,
    })
}

impl<'a> Compiler<'a> {
    pub fn new(pricing: &'a Pricing<'a>) -> Self {
        Self {
            graph: OpGraph::default(),
            pricing,
            semaphores: FxHashMap::default(),
            actions: Actions::default(),
        }
    }

    pub fn add(&mut self, member: u32, plan: &Plan, partner: Rank, args: EstimateArgs) {
        self.graph.pipeline_depth = plan.pipeline_depth as usize;
        let arrival = |rank: Rank| args.arrivals.get(rank as usize).copied().unwrap_or(0.0);
        let sampled = if args.arrivals.is_empty() { SAMPLED_PEERS } else { usize::MAX };
        for (number, program) in (0..plan.channels).zip(&plan.programs) {
            // An LL plan starts without waiting for its handshakes.
            let sets =
                if plan.protocol == Protocol::Ll { &[] } else { &program.handshake_sets[..] }
                    .iter();
            let peers = sets
                .flat_map(|set| set.at(0, partner).step_by((set.count as usize).div_ceil(sampled)));
            let heard_at = |peer: Rank| {
                if self.pricing.wire.has_handshake {
                    let trips = f64::from(args.handshakes);
                    arrival(peer) + trips * self.pricing.latency(peer, plan.rank)
                } else {
                    arrival(peer)
                }
            };
            let others = peers.filter(|&peer| peer != plan.rank);
            let start = on_grid(
                self.pricing.wire.launch + others.map(heard_at).fold(arrival(plan.rank), f64::max),
            );
            let first = self.graph.loops.len() as u32;
            self.add_program(plan, number, program, partner, args.executors);
            self.graph.rank_programs.push(RankProgram {
                member,
                program: number,
                start,
                loops: first..self.graph.loops.len() as u32,
            });
        }
    }

    fn add_program(
        &mut self,
        plan: &Plan,
        number: u32,
        program: &Program,
        partner: Rank,
        executors: u32,
    ) {
        let mut needs_handshake = plan.protocol == Protocol::Ll;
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
                    Cursor::steady(plan, step, round, partner, &mut self.actions);
                    if needs_handshake && self.actions.reads_ll_buffer() {
                        needs_handshake = false;
                        self.add_exchange(plan, number, program, partner);
                        Cursor::steady(plan, step, round, partner, &mut self.actions);
                    }
                    if !is_literal {
                        let fullness = shard_end as f64 / (chunks * chunk_stride) as f64;
                        self.resize_moves(&plan.chunking, fullness, (step, round, partner));
                    }
                    self.add_operation(plan, number);
                    if has_own_chunks && !self.actions.reduce_copies.is_empty() {
                        self.add_chunk_prices(plan, (step, round, partner));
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
        if needs_handshake || plan.protocol == Protocol::Direct {
            let first = self.graph.operations.len() as u32;
            self.add_exchange(plan, number, program, partner);
            self.graph.loops.push(LoopBody {
                operations: first..first + 2,
                rounds: 1.0,
                ends_stage: true,
                is_once: true,
            });
        }
    }

    /// For the operation that was added last.
    fn add_chunk_prices(&mut self, plan: &Plan, step: (&Op, u32, Rank)) {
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
        (step, round, partner): (&Op, u32, Rank),
    ) {
        let span = if let Op::Reduce { span, .. } = step { span.at(round, 0, partner) } else { 1 };
        let bytes = (fullness * (chunking.chunk_bytes * u64::from(span)) as f64).round() as u64;
        for each in self.actions.reduce_copies.iter_mut() {
            each.bytes = bytes;
        }
    }

    /// An LL plan's handshakes, or a direct plan's exit barrier.
    fn add_exchange(&mut self, plan: &Plan, number: u32, program: &Program, partner: Rank) {
        for sends in [true, false] {
            self.actions.clear();
            let semaphores =
                if sends { &mut self.actions.signals } else { &mut self.actions.waits };
            semaphores.extend(
                program
                    .handshake_peers(plan.rank, partner)
                    .map(|peer| Semaphore { peer, index: HANDSHAKE }),
            );
            self.add_operation(plan, number);
        }
    }

    fn add_operation(&mut self, plan: &Plan, program: u32) {
        let graph = &mut self.graph;
        let actions = &self.actions;
        let starts =
            [graph.loads.len(), graph.waits.len(), graph.signals.len()].map(|start| start as u32);
        let cost = (!actions.reduce_copies.is_empty())
            .then(|| self.pricing.price(plan, actions, &mut graph.loads));
        let mut semaphore = |from: Rank, to: Rank, index: u8| {
            let kind = if index == HANDSHAKE {
                SEMAPHORES_PER_PAD
            } else {
                index % SEMAPHORES_PER_PAD / PIPELINE_DEPTH as u8
            };
            *self.semaphores.entry((program, from, to, kind)).or_insert_with(|| {
                // A slot's credit comes with a move; an invitation does not.
                graph.credited.push(kind % 2 == 1 && cost.is_some());
                graph.credited.len() as u32 - 1
            })
        };
        graph
            .waits
            .extend(actions.waits.iter().map(|wait| semaphore(wait.peer, plan.rank, wait.index)));
        let signal = |sent: &Semaphore| {
            (
                semaphore(plan.rank, sent.peer, sent.index),
                self.pricing.latency(plan.rank, sent.peer),
            )
        };
        graph.signals.extend(actions.signals.iter().map(signal));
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
