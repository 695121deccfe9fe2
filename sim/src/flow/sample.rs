//! Runs a network with its loops cut short: one event for each step, and no memory.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::network::{Block, Network, Tile, part};
use crate::Time;
use crate::timing::serve;

/// Lanes of one program that run as one.
#[derive(Clone, Copy)]
pub struct Bundle {
    pub channels: u32,
    pub turns: u64,
    pub tile: Tile,
}

/// How much of the loops to run.
#[derive(Clone, Copy)]
pub struct Extent {
    pub fewer_turns: u64,
    /// For the loops of more than `long` rounds.
    pub rounds: u32,
    pub long: f32,
}

impl Extent {
    pub fn rounds_of(&self, block: &Block) -> u32 {
        if block.rounds > self.long { self.rounds } else { block.rounds.round() as u32 }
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

struct Lane {
    strand: u32,
    /// Bundles of one number talk to each other, through semaphores of their own.
    bundle: u32,
    block: u32,
    phase_start: u32,
    operation: u32,
    round: u32,
    waited: u32,
    turn: u64,
    ready: Time,
    busy_until: Time,
    /// How far the bundle's last channel is behind its first.
    trail: f32,
}

struct Sample<'a> {
    network: &'a Network,
    bundles: &'a [Vec<Bundle>],
    extent: Extent,
    lanes: Vec<Lane>,
    semaphores: Vec<Semaphore>,
    times: Vec<Time>,
    due: BinaryHeap<Reverse<(u64, u32)>>,
}

/// When the last lane finishes. `bundles` lists those of each program.
pub fn run(network: &Network, bundles: &[Vec<Bundle>], extent: Extent, links: usize) -> Time {
    let layers = bundles.iter().map(Vec::len).max().unwrap_or(0);
    let fresh = |&credited: &bool| Semaphore {
        first: 0,
        count: if credited { network.window as u8 } else { 0 },
        waiter: NOBODY,
    };
    let semaphores = (0..layers).flat_map(|_| network.credited.iter().map(fresh)).collect();
    let times = vec![0.0; layers * network.credited.len() * network.window];
    let mut sample = Sample {
        network,
        bundles,
        extent,
        lanes: Vec::new(),
        semaphores,
        times,
        due: BinaryHeap::new(),
    };
    // In the order of the channels, as exact fidelity starts them.
    for (index, strands) in network
        .strands
        .chunk_by(|a, b| a.member == b.member)
        .scan(0, |next, strands| Some((std::mem::replace(next, *next + strands.len()), strands)))
    {
        for (bundle, (strand, each)) in (0..layers)
            .flat_map(|bundle| (index..).zip(strands).map(move |strand| (bundle, strand)))
        {
            let Some(Bundle { turns, .. }) = bundles[each.program as usize].get(bundle) else {
                continue;
            };
            let is_skipped = |block: &u32| *turns == 0 && !network.blocks[*block as usize].is_once;
            let block =
                each.blocks.clone().find(|block| !is_skipped(block)).unwrap_or(each.blocks.end);
            let (strand, bundle, ready) = (strand as u32, bundle as u32, each.start);
            sample.lanes.push(Lane {
                strand,
                bundle,
                block,
                phase_start: block,
                operation: 0,
                round: 0,
                waited: 0,
                turn: 0,
                ready,
                busy_until: 0.0,
                trail: 0.0,
            });
        }
    }
    (0..sample.lanes.len() as u32).for_each(|lane| sample.await_next(lane));
    let mut free_at = vec![0.0; links];
    while let Some(Reverse((_, lane))) = sample.due.pop() {
        sample.step(lane, &mut free_at);
    }
    let is_done = |lane: &Lane| lane.block == network.strands[lane.strand as usize].blocks.end;
    debug_assert!(sample.lanes.iter().all(is_done), "a sampled plan is stuck");
    sample
        .lanes
        .iter()
        .map(|lane| lane.ready.max(lane.busy_until) + f64::from(lane.trail))
        .fold(0.0, f64::max)
}

impl Sample<'_> {
    /// Collects the signals for a lane's next step, and schedules it once all have been sent.
    fn await_next(&mut self, id: u32) {
        let (network, lane) = (self.network, &mut self.lanes[id as usize]);
        if lane.block == network.strands[lane.strand as usize].blocks.end {
            return;
        }
        let operation = &network.operations
            [(network.blocks[lane.block as usize].operations.start + lane.operation) as usize];
        for &wait in &part(&network.waits, &operation.waits)[lane.waited as usize..] {
            let index = lane.bundle as usize * network.credited.len() + wait as usize;
            let semaphore = &mut self.semaphores[index];
            if semaphore.count == 0 {
                semaphore.waiter = id;
                return;
            }
            (lane.ready, lane.waited) = (
                lane.ready.max(self.times[index * network.window + usize::from(semaphore.first)]),
                lane.waited + 1,
            );
            (semaphore.first, semaphore.count) =
                ((semaphore.first + 1) % network.window as u8, semaphore.count - 1);
        }
        self.due.push(Reverse((lane.ready.to_bits(), id)));
    }

    fn step(&mut self, id: u32, free_at: &mut [Time]) {
        let (network, lane) = (self.network, &mut self.lanes[id as usize]);
        let block = &network.blocks[lane.block as usize];
        let operation = &network.operations[(block.operations.start + lane.operation) as usize];
        let bundle = self.bundles[network.strands[lane.strand as usize].program as usize]
            [lane.bundle as usize];
        if let Some((cost, loads)) = network.price(operation, bundle.tile) {
            (lane.ready, lane.busy_until) =
                serve(lane.ready, lane.busy_until, cost, loads, bundle.channels.into(), free_at);
            lane.trail = loads
                .iter()
                .fold(lane.trail, |trail, load| trail.max((bundle.channels - 1) as f32 * load.1));
        }

        (lane.operation, lane.waited) = (lane.operation + 1, 0);
        if lane.operation == block.operations.len() as u32 {
            (lane.operation, lane.round) = (0, lane.round + 1);
        }
        if lane.round == self.extent.rounds_of(block) {
            (lane.round, lane.block) = (0, lane.block + 1);
            if block.ends_phase {
                lane.turn += 1;
                if !block.is_once && lane.turn + self.extent.fewer_turns < bundle.turns {
                    lane.block = lane.phase_start;
                } else {
                    (lane.turn, lane.phase_start) = (0, lane.block);
                }
            }
        }

        let (sent, layer) = (lane.ready, lane.bundle as usize * network.credited.len());
        for &(signal, latency) in part(&network.signals, &operation.signals) {
            let semaphore = &mut self.semaphores[layer + signal as usize];
            let slot = (semaphore.first + semaphore.count) % network.window as u8;
            self.times[(layer + signal as usize) * network.window + usize::from(slot)] =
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
