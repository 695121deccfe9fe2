//! All ranks' plans for one operation, priced once and joined by semaphores. Loops stay loops.

use std::ops::Range;

use ringwright_engine::Rank;
use ringwright_engine::plan::{
    Actions, Cursor, FLAGS, Flag, Loop, Path, Plan, Program, Step, Term, WINDOW,
};
use rustc_hash::FxHashMap;

use crate::Time;
use crate::timing::{Cost, Load, Pricing};

/// Rounds that are spelled out of a loop whose peers change. A longer one repeats them.
const DISTINCT_ROUNDS: u32 = 8;
/// The peers whose distance stands for that of a large set.
const SAMPLED_PEERS: usize = 16;
/// Stands for a greeting or a farewell among a mailbox's flags.
const GREETING: u8 = u8::MAX;

pub struct Operation {
    /// `None` for a step that moves nothing.
    pub cost: Option<Cost>,
    pub loads: Range<u32>,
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
    pub waits: Vec<u32>,
    /// Each semaphore with the time that its signal travels.
    pub signals: Vec<(u32, f32)>,
    /// For each semaphore, whether it starts with a window of credits.
    pub credited: Vec<bool>,
    pub window: usize,
}

pub struct Compiler<'a> {
    pub network: Network,
    pricing: &'a Pricing<'a>,
    /// By program, sender, waiter and kind.
    semaphores: FxHashMap<(u32, Rank, Rank, u8), u32>,
    actions: Actions,
}

fn peers_change(body: &Loop) -> bool {
    let changes = |term: &Term| term.peers.rank.per_round != 0;
    body.steps.iter().any(|step| match step {
        Step::Reduce { sources, destinations, .. } => {
            sources.iter().chain(destinations).any(changes)
        }
        Step::Copy { source, destination, .. } => changes(source) || changes(destination),
        Step::Signal { peers, .. } | Step::Wait { peers, .. } => peers.rank.per_round != 0,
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

    /// `greetings` is 2 for a plan that is fallen back on.
    pub fn add(&mut self, member: u32, plan: &Plan, partner: Rank, greetings: u32) {
        self.network.window = plan.window as usize;
        for (number, program) in (0..plan.channels).zip(&plan.programs) {
            // All ranks start together, so a greeting is a fixed delay.
            let sets = program
                .greets
                .iter()
                .filter(|_| self.pricing.wire.greets && plan.path != Path::Packet);
            let peers = sets.flat_map(|set| {
                set.at(0, partner).step_by((set.count as usize).div_ceil(SAMPLED_PEERS))
            });
            let farthest = peers
                .filter(|&peer| peer != plan.rank)
                .map(|peer| self.pricing.latency(peer, plan.rank))
                .fold(0.0, f64::max);
            let (start, first) = (
                self.pricing.wire.launch + f64::from(greetings) * farthest,
                self.network.blocks.len() as u32,
            );
            self.add_program(plan, number, program, partner);
            self.network.strands.push(Strand {
                member,
                program: number,
                start,
                blocks: first..self.network.blocks.len() as u32,
            });
        }
    }

    fn add_program(&mut self, plan: &Plan, number: u32, program: &Program, partner: Rank) {
        let mut must_greet = plan.path == Path::Packet;
        for phase in &program.phases {
            for (loops_left, body) in (0..phase.len()).rev().zip(phase) {
                let spelled = match body.rounds {
                    _ if !peers_change(body) => 1,
                    rounds if rounds > 2 * DISTINCT_ROUNDS => DISTINCT_ROUNDS,
                    rounds => rounds,
                };
                let first = self.network.operations.len() as u32;
                for (round, step) in
                    (0..spelled).flat_map(|round| body.steps.iter().map(move |step| (round, step)))
                {
                    Cursor::steady(plan, step, round, partner, &mut self.actions);
                    if must_greet && self.actions.reads_inbox() {
                        must_greet = false;
                        self.add_exchange(plan, number, program, partner);
                        Cursor::steady(plan, step, round, partner, &mut self.actions);
                    }
                    self.add_operation(plan, number);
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
        if must_greet || plan.path == Path::Direct {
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

    /// A packet plan's greetings, or a direct plan's farewells.
    fn add_exchange(&mut self, plan: &Plan, number: u32, program: &Program, partner: Rank) {
        for sends in [true, false] {
            self.actions.clear();
            let flags = if sends { &mut self.actions.signals } else { &mut self.actions.waits };
            flags.extend(
                program.greeted(plan.rank, partner).map(|peer| Flag { peer, flag: GREETING }),
            );
            self.add_operation(plan, number);
        }
    }

    fn add_operation(&mut self, plan: &Plan, program: u32) {
        let (network, actions, tiling) = (&mut self.network, &self.actions, &plan.tiling);
        let starts = [network.loads.len(), network.waits.len(), network.signals.len()]
            .map(|start| start as u32);
        // The average chunk, where the last ones are short.
        let fullness = tiling.part_end as f64 / (tiling.tiles * tiling.tile_stride) as f64;
        let cost = (!actions.moves.is_empty())
            .then(|| self.pricing.price(plan, actions, fullness, &mut network.loads));
        let mut semaphore = |from: Rank, to: Rank, flag: u8| {
            let kind = if flag == GREETING { FLAGS } else { flag % FLAGS / WINDOW as u8 };
            *self.semaphores.entry((program, from, to, kind)).or_insert_with(|| {
                // A slot's credit comes with a move; an invitation does not.
                network.credited.push(kind % 2 == 1 && cost.is_some());
                network.credited.len() as u32 - 1
            })
        };
        network
            .waits
            .extend(actions.waits.iter().map(|wait| semaphore(wait.peer, plan.rank, wait.flag)));
        let signal = |sent: &Flag| {
            (
                semaphore(plan.rank, sent.peer, sent.flag),
                self.pricing.latency(plan.rank, sent.peer) as f32,
            )
        };
        network.signals.extend(actions.signals.iter().map(signal));
        network.operations.push(Operation {
            cost,
            loads: starts[0]..network.loads.len() as u32,
            waits: starts[1]..network.waits.len() as u32,
            signals: starts[2]..network.signals.len() as u32,
        });
    }
}

pub fn part<'a, T>(all: &'a [T], range: &Range<u32>) -> &'a [T] {
    &all[range.start as usize..range.end as usize]
}
