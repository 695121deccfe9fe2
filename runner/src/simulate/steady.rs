//! Long loops in steady state are extrapolated from a few passes.
//!
//! The workload is run with every long `repeat` cut short, and then with one of them twice and three
//! times as long. If each lengthening adds the same time, and changes neither the memory nor any
//! call outside the loop, the remaining passes must be alike. Each of those runs treats the long
//! loops within the cut ones likewise.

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

type RunOnce<'a> = &'a dyn Fn(&Workload, Fidelity) -> Result<RunResult, BadInput>;

struct Loop {
    /// Its place in the workload's steps, and then in those of each `repeat` on the way to it.
    path: Vec<usize>,
    times: u64,
    /// How often the loops around it start it.
    starts: u64,
}

/// The outermost loops of at least `least` passes, apart from those that are `cut` already.
fn long_loops(steps: &[Step], least: u64, cut: &[Vec<usize>], around: &Loop) -> Vec<Loop> {
    let mut found = Vec::new();
    for (index, step) in steps.iter().enumerate() {
        let Step::Repeat { times: times @ 1.., steps } = step else { continue };
        let path = [&around.path[..], &[index]].concat();
        let own = Loop { path, times: *times, starts: around.starts.saturating_mul(around.times) };
        if own.times >= least && !cut.contains(&own.path) {
            found.push(own);
        } else {
            found.extend(long_loops(steps, least, cut, &own));
        }
    }
    found
}

fn set_times(steps: &mut [Step], path: &[usize], passes: u64) {
    match (&mut steps[path[0]], &path[1..]) {
        (Step::Repeat { times, .. }, []) => *times = passes,
        (Step::Repeat { steps, .. }, rest) => set_times(steps, rest, passes),
        _ => unreachable!("a loop's path leads through loops"),
    }
}

/// Makes one loop of each that holds nothing but another.
fn merge_loops(steps: &mut [Step]) {
    for step in steps {
        let Step::Repeat { times, steps } = step else { continue };
        merge_loops(steps);
        if let [Step::Repeat { times: inner, steps: body }] = &mut steps[..]
            && let Some(product) = times.checked_mul(*inner)
        {
            *times = product;
            *steps = std::mem::take(body);
        }
    }
}

/// `None` if the workload has no long loop, or one that is not steady.
pub fn extrapolate(
    workload: &Workload,
    fidelity: impl Fn(&Workload) -> Fidelity,
    run_once: impl Fn(&Workload, Fidelity) -> Result<RunResult, BadInput>,
) -> Result<Option<RunResult>, BadInput> {
    if !workload.steps.iter().any(|step| matches!(step, Step::Repeat { .. })) {
        return Ok(None);
    }
    let mut workload = workload.clone();
    merge_loops(&mut workload.steps);
    for passes in PASSES {
        let mut longest = workload.clone();
        let mut cut = Vec::new();
        while let Some(found) = loops_of(&longest, passes, &cut).pop() {
            set_times(&mut longest.steps, &found.path, passes * if cut.is_empty() { 3 } else { 1 });
            cut.push(found.path);
        }
        if cut.is_empty() {
            break;
        }
        let attempt = Attempt { passes, fidelity: fidelity(&longest), run_once: &run_once };
        if let Some(total) = attempt.run(&workload, &[])? {
            return Ok(Some(total));
        }
    }
    Ok(None)
}

fn loops_of(workload: &Workload, passes: u64, cut: &[Vec<usize>]) -> Vec<Loop> {
    let whole = Loop { path: Vec::new(), times: 1, starts: 1 };
    long_loops(&workload.steps, LONG * passes, cut, &whole)
}

struct Attempt<'a> {
    passes: u64,
    fidelity: Fidelity,
    run_once: RunOnce<'a>,
}

impl Attempt<'_> {
    /// `None` if a loop is not steady.
    fn run(&self, workload: &Workload, cut: &[Vec<usize>]) -> Result<Option<RunResult>, BadInput> {
        let passes = self.passes;
        let loops = loops_of(workload, passes, cut);
        if loops.is_empty() {
            return (self.run_once)(workload, self.fidelity).map(Some);
        }
        let cut: Vec<_> = cut.iter().chain(loops.iter().map(|each| &each.path)).cloned().collect();
        let run = |longer: usize, factor: u64| {
            let mut workload = workload.clone();
            for (index, Loop { path, .. }) in loops.iter().enumerate() {
                set_times(
                    &mut workload.steps,
                    path,
                    passes * if index == longer { factor } else { 1 },
                );
            }
            self.run(&workload, &cut)
        };
        let Some(base) = run(0, 1)? else { return Ok(None) };
        let Some(mut total) = run(0, 1)? else { return Ok(None) };
        for (index, &Loop { times, starts, .. }) in loops.iter().enumerate() {
            let Some(twice) = run(index, 2)? else { return Ok(None) };
            let Some(thrice) = run(index, 3)? else { return Ok(None) };
            if !is_steady(&base, &twice, &thrice) {
                return Ok(None);
            }
            let skipped = times - 3 * passes;
            add(&mut total, &base, &thrice, 1.0);
            add(&mut total, &twice, &thrice, skipped as f64 / passes as f64);
            total.skipped_passes =
                total.skipped_passes.saturating_add(skipped.saturating_mul(starts));
        }
        Ok(Some(total))
    }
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
    let skipped = more(shorter.skipped_passes, longer.skipped_passes);
    total.skipped_passes = total.skipped_passes.saturating_add(skipped);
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
