//! All ranks' plans for one operation, priced once and joined by semaphores. Loops stay loops.

use std::ops::Range;

use ringwright_engine::plan::{
    Actions, Chunking, Cursor, Loop, Op, Operand, PIPELINE_DEPTH, Plan, Program, Protocol,
    SEMAPHORES_PER_PAD, Semaphore,
};
use ringwright_types::Rank;
use rustc_hash::FxHashMap;

use super::Terms;
use crate::Time;
use crate::timing::{Cost, Load, Pricing, on_grid};

/// Rounds that are spelled out of a loop whose peers change. A longer one repeats them.
const DISTINCT_ROUNDS: u32 = 8;
/// The peers whose distance stands for that of a large set.
const SAMPLED_PEERS: usize = 16;
/// Stands for a greeting or a farewell among a mailbox's flags.
const GREETING: u8 = u8::MAX;

/// Beyond this many ranks, every tile is taken for an average one.
const MOST_RANKS_WITH_OWN_TILES: u32 = 256;

#[derive(Clone, Copy)]
pub enum Tile {
    Average,
    Full,
    Last,
}

pub struct Operation {
    /// `None` for a step that moves nothing.
    pub cost: Option<Cost>,
    pub loads: Range<u32>,
    /// Where its prices for a full tile and for the last are, if they are told apart.
    own_tiles: Option<u32>,
    pub waits: Range<u32>,
    pub signals: Range<u32>,
}

pub struct Block {
    pub operations: Range<u32>,
    /// How often the block runs for each tile. Only a long loop's is sampled, and has a fraction.
    pub rounds: f32,
    /// Whether a tile's work ends with it.
    pub ends_phase: bool,
    /// Whether it runs once, not for each tile.
    pub is_once: bool,
}

/// One program of one rank.
pub struct Strand {
    pub member: u32,
    pub program: u32,
    pub start: Time,
    pub blocks: Range<u32>,
}

#[derive(Default)]
pub struct Network {
    pub strands: Vec<Strand>,
    pub blocks: Vec<Block>,
    pub operations: Vec<Operation>,
    pub loads: Vec<Load>,
    tile_prices: Vec<[(Cost, Range<u32>); 2]>,
    pub waits: Vec<u32>,
    /// Each semaphore with the time that its signal travels.
    pub signals: Vec<(u32, Time)>,
    /// For each semaphore, whether it starts with a window of credits.
    pub credited: Vec<bool>,
    pub window: usize,
}

impl Network {
    pub fn price(&self, operation: &Operation, tile: Tile) -> Option<(Cost, &[Load])> {
        let (cost, loads) = match (operation.own_tiles, tile) {
            (None, _) | (_, Tile::Average) => (operation.cost?, operation.loads.clone()),
            (Some(at), tile) => self.tile_prices[at as usize][tile as usize - 1].clone(),
        };
        Some((cost, part(&self.loads, &loads)))
    }
}

pub struct Compiler<'a> {
    pub network: Network,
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
            network: Network::default(),
            pricing,
            semaphores: FxHashMap::default(),
            actions: Actions::default(),
        }
    }

    pub fn add(&mut self, member: u32, plan: &Plan, partner: Rank, terms: Terms) {
        self.network.window = plan.pipeline_depth as usize;
        let arrival = |rank: Rank| terms.arrivals.get(rank as usize).copied().unwrap_or(0.0);
        let sampled = if terms.arrivals.is_empty() { SAMPLED_PEERS } else { usize::MAX };
        for (number, program) in (0..plan.channels).zip(&plan.programs) {
            let sets = program.handshake_sets.iter().filter(|_| plan.protocol != Protocol::Ll);
            let peers = sets
                .flat_map(|set| set.at(0, partner).step_by((set.count as usize).div_ceil(sampled)));
            let greeted = |peer: Rank| match self.pricing.wire.greets {
                true => {
                    let trips = f64::from(terms.greetings);
                    arrival(peer) + trips * self.pricing.latency(peer, plan.rank)
                }
                false => arrival(peer),
            };
            let others = peers.filter(|&peer| peer != plan.rank);
            let start = on_grid(
                self.pricing.wire.launch + others.map(greeted).fold(arrival(plan.rank), f64::max),
            );
            let first = self.network.blocks.len() as u32;
            self.add_program(plan, number, program, partner, terms.lanes);
            self.network.strands.push(Strand {
                member,
                program: number,
                start,
                blocks: first..self.network.blocks.len() as u32,
            });
        }
    }

    fn add_program(
        &mut self,
        plan: &Plan,
        number: u32,
        program: &Program,
        partner: Rank,
        lanes: u32,
    ) {
        let mut must_greet = plan.protocol == Protocol::Ll;
        // A lane whose only tile is shorter gets ahead at every shared link, and then no longer
        // waits when the others do.
        let Chunking { chunks: tiles, chunk_stride: tile_stride, shard_end: part_end, .. } =
            plan.chunking;
        let has_own_tiles = (2..=plan.channel_groups().into()).contains(&tiles)
            && lanes >= plan.channels
            && self.pricing.seat.layout.ranks <= MOST_RANKS_WITH_OWN_TILES;
        // A short plan keeps its parts' own lengths, which decide who gets a shared link first.
        let is_literal = plan.chunking.chunks == 1
            && program.stages.iter().flatten().all(|body| body.rounds <= 2 * DISTINCT_ROUNDS);
        for phase in &program.stages {
            for (loops_left, body) in (0..phase.len()).rev().zip(phase) {
                let spelled = match body.rounds {
                    _ if !is_literal && !peers_change(body) => 1,
                    rounds if rounds > 2 * DISTINCT_ROUNDS => DISTINCT_ROUNDS,
                    rounds => rounds,
                };
                let first = self.network.operations.len() as u32;
                for (round, step) in
                    (0..spelled).flat_map(|round| body.ops.iter().map(move |step| (round, step)))
                {
                    Cursor::steady(plan, step, round, partner, &mut self.actions);
                    if must_greet && self.actions.reads_ll_buffer() {
                        must_greet = false;
                        self.add_exchange(plan, number, program, partner);
                        Cursor::steady(plan, step, round, partner, &mut self.actions);
                    }
                    if !is_literal {
                        let fullness = part_end as f64 / (tiles * tile_stride) as f64;
                        self.resize_moves(&plan.chunking, fullness, (step, round, partner));
                    }
                    self.add_operation(plan, number);
                    if has_own_tiles && !self.actions.reduce_copies.is_empty() {
                        self.add_tile_prices(plan, (step, round, partner));
                    }
                }
                let (operations, rounds) = (
                    first..self.network.operations.len() as u32,
                    body.rounds as f32 / spelled as f32,
                );
                self.network.blocks.push(Block {
                    operations,
                    rounds,
                    ends_phase: loops_left == 0,
                    is_once: false,
                });
            }
        }
        if must_greet || plan.protocol == Protocol::Direct {
            let first = self.network.operations.len() as u32;
            self.add_exchange(plan, number, program, partner);
            self.network.blocks.push(Block {
                operations: first..first + 2,
                rounds: 1.0,
                ends_phase: true,
                is_once: true,
            });
        }
    }

    /// For the operation that was added last.
    fn add_tile_prices(&mut self, plan: &Plan, step: (&Op, u32, Rank)) {
        let Chunking { chunks: tiles, chunk_stride: tile_stride, shard_end: part_end, .. } =
            plan.chunking;
        let prices = [tile_stride, part_end - (tiles - 1) * tile_stride].map(|bytes| {
            self.resize_moves(&plan.chunking, bytes as f64 / tile_stride as f64, step);
            let (start, loads) = (self.network.loads.len() as u32, &mut self.network.loads);
            (self.pricing.price(plan, &self.actions, loads), start..loads.len() as u32)
        });
        let Network { operations, tile_prices, .. } = &mut self.network;
        operations
            .last_mut()
            .into_iter()
            .for_each(|last| last.own_tiles = Some(tile_prices.len() as u32));
        tile_prices.push(prices);
    }

    /// Gives all of the step's moves this share of a chunk.
    fn resize_moves(
        &mut self,
        tiling: &Chunking,
        fullness: f64,
        (step, round, partner): (&Op, u32, Rank),
    ) {
        let span = if let Op::Reduce { span, .. } = step { span.at(round, 0, partner) } else { 1 };
        let bytes = (fullness * (tiling.chunk_bytes * u64::from(span)) as f64).round() as u64;
        self.actions.reduce_copies.iter_mut().for_each(|each| each.bytes = bytes);
    }

    /// A packet plan's greetings, or a direct plan's farewells.
    fn add_exchange(&mut self, plan: &Plan, number: u32, program: &Program, partner: Rank) {
        for sends in [true, false] {
            self.actions.clear();
            let flags = if sends { &mut self.actions.signals } else { &mut self.actions.waits };
            flags.extend(
                program
                    .handshake_peers(plan.rank, partner)
                    .map(|peer| Semaphore { peer, index: GREETING }),
            );
            self.add_operation(plan, number);
        }
    }

    fn add_operation(&mut self, plan: &Plan, program: u32) {
        let (network, actions) = (&mut self.network, &self.actions);
        let starts = [network.loads.len(), network.waits.len(), network.signals.len()]
            .map(|start| start as u32);
        let cost = (!actions.reduce_copies.is_empty())
            .then(|| self.pricing.price(plan, actions, &mut network.loads));
        let mut semaphore = |from: Rank, to: Rank, flag: u8| {
            let kind = if flag == GREETING {
                SEMAPHORES_PER_PAD
            } else {
                flag % SEMAPHORES_PER_PAD / PIPELINE_DEPTH as u8
            };
            *self.semaphores.entry((program, from, to, kind)).or_insert_with(|| {
                // A slot's credit comes with a move; an invitation does not.
                network.credited.push(kind % 2 == 1 && cost.is_some());
                network.credited.len() as u32 - 1
            })
        };
        network
            .waits
            .extend(actions.waits.iter().map(|wait| semaphore(wait.peer, plan.rank, wait.index)));
        let signal = |sent: &Semaphore| {
            (
                semaphore(plan.rank, sent.peer, sent.index),
                self.pricing.latency(plan.rank, sent.peer),
            )
        };
        network.signals.extend(actions.signals.iter().map(signal));
        network.operations.push(Operation {
            cost,
            own_tiles: None,
            loads: starts[0]..network.loads.len() as u32,
            waits: starts[1]..network.waits.len() as u32,
            signals: starts[2]..network.signals.len() as u32,
        });
    }
}

pub fn part<'a, T>(all: &'a [T], range: &Range<u32>) -> &'a [T] {
    &all[range.start as usize..range.end as usize]
}
