//! Flow fidelity's estimate of one operation on an otherwise idle fabric.
//!
//! Long loops are run for two short lengths and extrapolated, so the work grows with the ranks but
//! not with their square or with the message.

mod network;
mod routines;
mod sample;
pub mod sharing;

use network::{Compiler, Network, Tile, part};
use ringwright_engine::plan::Plan;
use ringwright_types::Rank;
pub use routines::SharedRoutines;
use rustc_hash::FxHashMap;
use sample::{Bundle, Extent};

use crate::Time;
use crate::network::LinkId;
use crate::timing::Pricing;

/// Routines or estimates that are kept before a cache starts afresh.
pub const CACHED: usize = 1 << 17;

pub struct Estimate {
    /// From the last rank's arrival.
    pub time: Time,
    /// Seconds for which each link is needed.
    pub loads: Vec<(LinkId, Time)>,
    /// Of those, the seconds for which it carries bytes.
    pub carrying: Vec<Time>,
    /// Seconds for which the members' average channels are busy, added up.
    pub channel_time: Time,
}

/// How to estimate.
#[derive(Clone, Copy)]
pub struct Terms<'a> {
    /// The lanes that each rank may have.
    pub lanes: u32,
    /// Ranks after which a ring's hops repeat.
    pub period: u32,
    /// 2 for a plan that is fallen back on.
    pub greetings: u32,
    /// When each rank arrives, from the first; empty if all arrive together.
    pub arrivals: &'a [Time],
}

/// `plans` yields each member's plan and partner.
pub fn estimate(
    pricing: &Pricing,
    plans: impl Iterator<Item = (Plan, Rank)>,
    terms: Terms,
) -> Estimate {
    let (mut compiler, mut members, mut turns, mut channels) =
        (Compiler::new(pricing), 0, Vec::new(), 1);
    for (plan, partner) in plans {
        compiler.add(members, &plan, partner, terms);
        if members == 0 {
            (turns, channels) = (turns_by_program(&plan, terms.lanes), plan.channels);
        }
        members += 1;
    }
    let mut network = compiler.network;
    let links = renumber_links(&mut network);

    let (mut loads, mut carrying, mut channel_time) =
        (vec![0.0; links.len()], vec![0.0; links.len()], 0.0);
    for strand in &network.strands {
        let tiles = turns[strand.program as usize].iter().sum::<u64>() as f64;
        for block in part(&network.blocks, &strand.blocks) {
            let times = tiles * f64::from(block.rounds);
            for operation in part(&network.operations, &block.operations) {
                for &(link, needed, carried) in part(&network.loads, &operation.loads) {
                    loads[link as usize] += times * f64::from(needed);
                    carrying[link as usize] += times * f64::from(carried);
                }
                channel_time += times * operation.cost.map_or(0.0, |cost| f64::from(cost.channel))
                    / f64::from(channels);
            }
        }
    }
    let sampled = extrapolate(&network, &turns, terms, links.len());
    let last_arrival = terms.arrivals.iter().copied().fold(0.0, f64::max);
    let time = loads.iter().copied().fold(sampled, f64::max) - last_arrival;
    Estimate {
        time,
        loads: links.into_iter().zip(loads.iter().map(|load| load.min(time))).collect(),
        carrying,
        channel_time,
    }
}

/// For each program, the tiles of each of its lanes.
fn turns_by_program(plan: &Plan, lanes: u32) -> Vec<Vec<u64>> {
    let programs = (plan.programs.len() as u32).min(plan.channels);
    let lanes =
        if lanes >= plan.channels { plan.channels } else { (lanes / programs).max(1) * programs };
    let turns = |lane: u32| {
        (lane..plan.channels).step_by(lanes as usize).map(|channel| plan.iterations(channel)).sum()
    };
    (0..programs)
        .map(|program| (program..lanes).step_by(programs as usize).map(turns).collect())
        .collect()
}

/// Numbers the links that are used from 0, and returns their numbers in the fabric.
fn renumber_links(network: &mut Network) -> Vec<LinkId> {
    let (mut numbers, mut links) = (FxHashMap::default(), Vec::new());
    for (link, ..) in &mut network.loads {
        *link = *numbers.entry(*link).or_insert_with(|| {
            links.push(*link);
            links.len() as LinkId - 1
        });
    }
    links
}

fn extrapolate(network: &Network, turns: &[Vec<u64>], terms: Terms, links: usize) -> Time {
    let (most_turns, most_lanes) = (
        turns.iter().flatten().copied().max().unwrap_or(1),
        turns.iter().map(Vec::len).max().unwrap_or(1) as u64,
    );
    let most_rounds = network.blocks.iter().map(|block| block.rounds).fold(1.0, f32::max);
    let work = |extent: &Extent| {
        let effort = |operation: &network::Operation| {
            1 + (operation.loads.len() + operation.signals.len()) as u64 / 16
        };
        let of_block = |block| {
            u64::from(extent.rounds_of(block))
                * part(&network.operations, &block.operations).iter().map(effort).sum::<u64>()
        };
        network.blocks.iter().map(of_block).sum::<u64>().max(1)
    };

    // Give up rounds first, then tiles, then the channels' separate identities.
    let (few_turns, whole) =
        (most_turns.min(FEW_TURNS), Extent { fewer_turns: 0, rounds: 0, long: f32::MAX });
    let has_wide_steps = network.blocks.iter().any(|block| block.operations.len() > 8);
    let (mut extent, period) = (whole, if has_wide_steps { 1 } else { terms.period.max(4) });
    let excess = work(&whole) * most_lanes * few_turns;
    if excess > BUDGET && most_rounds > 3.0 * period as f32 {
        let affordable = (f64::from(most_rounds) * BUDGET as f64 / excess as f64) as u32;
        let rounds = (affordable / (2 * period)).max(1) * 2 * period;
        extent = Extent { rounds, long: most_rounds.max(1.5 * rounds as f32 + 1.0) - 1.0, ..whole };
    }
    let layers = (4 * BUDGET / (work(&extent) * few_turns)).clamp(1, most_lanes);
    let sampled_turns = (BUDGET / (work(&extent) * layers))
        .max(if layers < most_lanes { 2 } else { few_turns })
        .min(most_turns);
    let bundle = |lanes: &[u64]| Bundle {
        channels: lanes.len() as u32,
        turns: lanes[0],
        tile: Tile::Average,
    };
    let mut bundles: Vec<Vec<_>> = turns
        .iter()
        .map(|lanes| lanes.chunks(lanes.len().div_ceil(layers as usize)).map(bundle).collect())
        .collect();
    for lanes in bundles.iter_mut().filter(|_| layers == most_lanes) {
        let busy = lanes.iter_mut().rev().filter(|lane| lane.turns > 0);
        busy.zip([Tile::Last].into_iter().chain(std::iter::repeat(Tile::Full)))
            .for_each(|(lane, tile)| lane.tile = tile);
    }
    // At the largest scales one program stands for all; the links' loads still count every one.
    if work(&extent) * sampled_turns > 4 * BUDGET {
        bundles.iter_mut().skip(1).for_each(Vec::clear);
    }

    let sample = |turns: u64, rounds: u32| {
        sample::run(
            network,
            &bundles,
            Extent { fewer_turns: most_turns - turns, rounds, ..extent },
            links,
        )
    };
    let over_rounds = |turns: u64| {
        let (end, half) = (sample(turns, extent.rounds), extent.rounds / 2);
        let slope = if most_rounds > extent.long {
            (end - sample(turns, half)) / f64::from(half)
        } else {
            0.0
        };
        end + slope.max(0.0) * (f64::from(most_rounds) - f64::from(extent.rounds))
    };
    let (time, half) = (over_rounds(sampled_turns), sampled_turns / 2);
    if sampled_turns == most_turns {
        return time;
    }
    time + (time - over_rounds(half)).max(0.0) / (sampled_turns - half) as f64
        * (most_turns - sampled_turns) as f64
}

/// Steps that one sample should stay within.
const BUDGET: u64 = 200_000;
/// Tiles that show a pipeline's steady state.
const FEW_TURNS: u64 = 8;
