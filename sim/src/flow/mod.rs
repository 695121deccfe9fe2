//! Flow fidelity's estimate of one operation on an otherwise idle network.
//!
//! Long loops are run for two short lengths and extrapolated, so the work grows with the ranks but
//! not with their square or with the message.

mod due;
mod graph;
mod sample;
mod shared_plans;
pub mod sharing;
mod totals;

use graph::{ChunkSize, Compiler, OpGraph, slice_of};
use ringwright_engine::plan::Plan;
use ringwright_types::Rank;

use sample::{ChannelGroup, Extent};
pub use shared_plans::SharedPlans;
use totals::Totals;

use crate::Time;
use crate::network::LinkId;
use crate::timing::Pricing;

/// Plans or estimates that are kept before a cache starts afresh.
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
pub struct EstimateArgs<'a> {
    /// The executors that each rank may have.
    pub executors: u32,
    /// Ranks after which a ring's hops repeat.
    pub period: u32,
    /// A fallback plan takes 2 handshakes, and any other 1.
    pub handshakes: u32,
    /// When each rank arrives, from the first; empty if all arrive together.
    pub arrivals: &'a [Time],
}

/// `plans` yields each member's plan and partner.
pub fn estimate(
    pricing: &Pricing,
    plans: impl ExactSizeIterator<Item = (Plan, Rank)>,
    args: EstimateArgs,
) -> Estimate {
    let members = plans.len() as u64;
    let mut plans = plans.peekable();
    let (first, _) = plans.peek().expect("an operation has a member");
    let channels = first.channels;
    let mut iterations = iterations_by_program(first, args.executors);
    let chunks = iterations.iter().map(|executors| executors.iter().sum::<u64>() as f64).collect();
    // At the largest scales one program stands for all; the links' loads still count every one.
    if members * least_steps(first, args.period) > 4 * BUDGET {
        iterations.truncate(1);
    }
    let mut compiler = Compiler::new(pricing, chunks, iterations.len() as u32);
    for (member, (plan, partner)) in (0..).zip(plans) {
        compiler.add(member, &plan, partner, args);
    }
    let (graph, Totals { mut loads, carrying, channel_time, .. }) = compiler.finish();
    let sampled = extrapolate(&graph, &iterations, args, loads.len());
    let last_arrival = args.arrivals.iter().copied().fold(0.0, f64::max);
    let time = loads.iter().map(|load| load.1).fold(sampled, f64::max) - last_arrival;
    for (_, seconds) in &mut loads {
        *seconds = seconds.min(time);
    }
    Estimate { time, loads, carrying, channel_time: channel_time / f64::from(channels) }
}

/// The fewest of a rank's steps that a sample of all of its programs takes.
fn least_steps(plan: &Plan, period: u32) -> u64 {
    let of_program = |number| {
        let loops = plan.program(number).stages.iter().flatten();
        loops
            .map(|body| u64::from(body.rounds.min(2 * period)) * body.ops.len() as u64)
            .sum::<u64>()
    };
    (0..plan.distinct_channels()).map(of_program).sum()
}

/// For each program, the chunks of each of its executors.
fn iterations_by_program(plan: &Plan, executors: u32) -> Vec<Vec<u64>> {
    let programs = plan.distinct_channels();
    let executors = if executors >= plan.channels {
        plan.channels
    } else {
        (executors / programs).max(1) * programs
    };
    let iterations = |executor: u32| {
        (executor..plan.channels)
            .step_by(executors as usize)
            .map(|channel| plan.iterations(channel))
            .sum()
    };
    (0..programs)
        .map(|program| (program..executors).step_by(programs as usize).map(iterations).collect())
        .collect()
}

fn extrapolate(graph: &OpGraph, iterations: &[Vec<u64>], args: EstimateArgs, links: usize) -> Time {
    let most_iterations = iterations.iter().flatten().copied().max().unwrap_or(1);
    let most_executors = iterations.iter().map(Vec::len).max().unwrap_or(1) as u64;
    let most_rounds = graph.loops.iter().map(|body| body.rounds).fold(1.0, f32::max);
    let work = |extent: &Extent| {
        let effort = |operation: &graph::Operation| {
            1 + (operation.loads.len() + operation.signals.len()) as u64 / 16
        };
        let of_block = |body| {
            u64::from(extent.rounds_of(body))
                * slice_of(&graph.operations, &body.operations).iter().map(effort).sum::<u64>()
        };
        graph.loops.iter().map(of_block).sum::<u64>().max(1)
    };

    // Give up rounds first, then chunks, then the channels' separate identities.
    let few_iterations = most_iterations.min(FEW_ITERATIONS);
    let whole = Extent { fewer_iterations: 0, rounds: 0, long: f32::MAX };
    let has_wide_steps = graph.loops.iter().any(|body| body.operations.len() > 8);
    let mut extent = whole;
    let period = if has_wide_steps { 1 } else { args.period.max(4) };
    let excess = work(&whole) * most_executors * few_iterations;
    if excess > BUDGET && most_rounds > 3.0 * period as f32 {
        let affordable = (f64::from(most_rounds) * BUDGET as f64 / excess as f64) as u32;
        let rounds = (affordable / (2 * period)).max(1) * 2 * period;
        extent = Extent { rounds, long: most_rounds.max(1.5 * rounds as f32 + 1.0) - 1.0, ..whole };
    }
    let layers = (4 * BUDGET / (work(&extent) * few_iterations)).clamp(1, most_executors);
    let sampled_iterations = (BUDGET / (work(&extent) * layers))
        .max(if layers < most_executors { 2 } else { few_iterations })
        .min(most_iterations);
    let group = |executors: &[u64]| ChannelGroup {
        channels: executors.len() as u32,
        iterations: executors[0],
        chunk: ChunkSize::Average,
    };
    let mut groups: Vec<Vec<_>> = iterations
        .iter()
        .map(|executors| {
            executors.chunks(executors.len().div_ceil(layers as usize)).map(group).collect()
        })
        .collect();
    if layers == most_executors {
        for groups in &mut groups {
            let busy = groups.iter_mut().rev().filter(|group| group.iterations > 0);
            for (index, group) in busy.enumerate() {
                group.chunk = if index == 0 { ChunkSize::Last } else { ChunkSize::Full };
            }
        }
    }
    // Long pipelines and wide steps can make one program stand for all at a smaller scale too.
    if work(&extent) * sampled_iterations > 4 * BUDGET {
        for groups in groups.iter_mut().skip(1) {
            groups.clear();
        }
    }

    let sample = |iterations: u64, rounds: u32| {
        sample::run(
            graph,
            &groups,
            Extent { fewer_iterations: most_iterations - iterations, rounds, ..extent },
            links,
        )
    };
    let over_rounds = |iterations: u64| {
        let end = sample(iterations, extent.rounds);
        let half = extent.rounds / 2;
        let slope = if most_rounds > extent.long {
            (end - sample(iterations, half)) / f64::from(half)
        } else {
            0.0
        };
        end + slope.max(0.0) * (f64::from(most_rounds) - f64::from(extent.rounds))
    };
    let time = over_rounds(sampled_iterations);
    let half = sampled_iterations / 2;
    if sampled_iterations == most_iterations {
        return time;
    }
    time + (time - over_rounds(half)).max(0.0) / (sampled_iterations - half) as f64
        * (most_iterations - sampled_iterations) as f64
}

/// Steps that one sample should stay within.
const BUDGET: u64 = 200_000;
/// Chunks that show a pipeline's steady state.
const FEW_ITERATIONS: u64 = 8;
