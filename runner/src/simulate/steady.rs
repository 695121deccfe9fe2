//! Long loops in steady state are extrapolated from a few passes.
//!
//! The workload is run with every long top-level `repeat` cut short, and then with one of them
//! twice and three times as long. If each lengthening adds the same time, and changes neither the
//! memory nor any call outside the loop, the remaining passes must be alike.

use std::time::Duration;

use ringwright_sim::Fidelity;
use ringwright_text::BadInput;
use ringwright_workloads::{Step, Workload};

use crate::RunResult;

/// The shortest runs to try. The second is for loops that take a while to settle.
const PASSES: [u64; 2] = [4, 48];
/// A loop is long if it has this many times those passes.
const LONG: u64 = 16;
const TOLERANCE: f64 = 2e-3;

/// `None` if the workload has no long loop, or one that is not steady.
pub fn extrapolate(
    workload: &Workload,
    fidelity: impl Fn(&Workload) -> Fidelity,
    run_once: impl Fn(&Workload, Fidelity) -> Result<RunResult, BadInput>,
) -> Result<Option<RunResult>, BadInput> {
    'attempts: for passes in PASSES {
        let length = |(index, step): (usize, &Step)| match step {
            Step::Repeat { times, .. } if *times >= LONG * passes => Some((index, *times)),
            _ => None,
        };
        let loops: Vec<_> = workload.steps.iter().enumerate().filter_map(length).collect();
        if loops.is_empty() {
            break;
        }
        let cut = |longer: usize, factor: u64| {
            let mut workload = workload.clone();
            for &(index, _) in &loops {
                if let Step::Repeat { times, .. } = &mut workload.steps[index] {
                    *times = passes * if index == longer { factor } else { 1 };
                }
            }
            workload
        };
        let fidelity = fidelity(&cut(loops[0].0, 3));
        let base = run_once(&cut(0, 1), fidelity)?;
        let mut total = run_once(&cut(0, 1), fidelity)?;
        for &(index, times) in &loops {
            let twice = run_once(&cut(index, 2), fidelity)?;
            let thrice = run_once(&cut(index, 3), fidelity)?;
            if !is_steady(&base, &twice, &thrice) {
                continue 'attempts;
            }
            add(&mut total, &base, &thrice, 1.0);
            add(&mut total, &twice, &thrice, (times - 3 * passes) as f64 / passes as f64);
            total.skipped_passes += times - 3 * passes;
        }
        return Ok(Some(total));
    }
    Ok(None)
}

fn is_steady(base: &RunResult, twice: &RunResult, thrice: &RunResult) -> bool {
    let is_linear =
        |[a, b, c]: [f64; 3]| ((c - b) - (b - a)).abs() <= TOLERANCE * (c - b).abs() + 10.0;
    let ranks_agree =
        base.records.iter().zip(&twice.records).zip(&thrice.records).all(|((a, b), c)| {
            // A wait that grows with the loop could reach the deadline.
            let mut outside = b.sites.iter().zip(&c.sites).filter(|(b, c)| b.calls == c.calls);
            [a, b, c].iter().all(|record| record.fault.is_none())
                && is_linear([a, b, c].map(|record| record.finished.as_nanos() as f64))
                && b.communicators.len() == c.communicators.len()
                && outside.all(|(b, c)| {
                    b.nanoseconds.abs_diff(c.nanoseconds) as f64
                        <= TOLERANCE * b.nanoseconds as f64 + 1000.0
                })
        });
    ranks_agree
        && [base, twice, thrice].iter().all(|each| each.stall.is_none())
        && base
            .devices
            .iter()
            .zip(&thrice.devices)
            .all(|(a, c)| a.peak() == c.peak() && a.held == c.held)
}

/// Adds `times` the difference from `shorter` to `longer`.
fn add(total: &mut RunResult, shorter: &RunResult, longer: &RunResult, times: f64) {
    let more = |a: u64, b: u64| (b.saturating_sub(a) as f64 * times).round() as u64;
    for ((total, a), b) in total.records.iter_mut().zip(&shorter.records).zip(&longer.records) {
        let added = b.finished.saturating_sub(a.finished).as_secs_f64() * times;
        total.finished = total
            .finished
            .saturating_add(Duration::try_from_secs_f64(added).unwrap_or(Duration::MAX));
        for ((total, a), b) in total.sites.iter_mut().zip(&a.sites).zip(&b.sites) {
            total.calls = total.calls.saturating_add(more(a.calls, b.calls));
            total.nanoseconds =
                total.nanoseconds.saturating_add(more(a.nanoseconds, b.nanoseconds));
        }
    }
}
