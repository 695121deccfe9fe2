//! One scenario over many seeds.

use std::collections::BTreeMap;
use std::fmt;
use std::rc::Rc;

use ringwright_runner::{Outcome, SimOptions};
use ringwright_scenarios::Scenario;
use ringwright_text::{BadInput, SCHEMA};
use ringwright_types::units::microseconds;
use serde::Serialize;
use statrs::distribution::{Binomial, DiscreteCDF};

use crate::simulate;

#[derive(Debug, Serialize)]
pub struct Summary {
    pub schema: u32,
    pub library: String,
    pub runs: u64,
    pub outcomes: BTreeMap<Outcome, u64>,
    /// The first seed that fails, or breaches an `expect`.
    pub first_failing_seed: Option<u64>,
    /// Of the runs that completed.
    pub p50: Option<Quantile>,
    pub p99: Option<Quantile>,
    pub warnings: Vec<String>,
}

/// A time with its 95% confidence interval. A bound is missing where the runs are too few.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Quantile {
    pub time_us: f64,
    pub low_us: Option<f64>,
    pub high_us: Option<f64>,
}

/// The number of runs below the true quantile is binomial, which bounds it by order statistics.
fn quantile(sorted: &[f64], share: f64) -> Option<Quantile> {
    let time_us = *sorted.get(((sorted.len() as f64 * share).ceil() as usize).checked_sub(1)?)?;
    let below = Binomial::new(share, sorted.len() as u64).ok()?;
    let first_reaching =
        |chance: f64| (0..=sorted.len()).find(|&count| below.cdf(count as u64) >= chance);
    let bound = |index: Option<usize>| sorted.get(index?).copied();
    Some(Quantile {
        time_us,
        low_us: bound(first_reaching(0.025).and_then(|count| count.checked_sub(1))),
        high_us: bound(first_reaching(0.975)),
    })
}

/// Runs the seeds from `options.seed` on.
pub fn summarise(
    scenario: &Scenario,
    options: &SimOptions,
    runs: u64,
) -> Result<Summary, BadInput> {
    let mut outcomes = BTreeMap::new();
    let mut times = Vec::new();
    let mut first_failing_seed = None;
    for run in 0..runs {
        let overall = |report_progress: Rc<dyn Fn(f64)>| {
            Rc::new(move |share: f64| report_progress((run as f64 + share) / runs as f64))
                as Rc<dyn Fn(f64)>
        };
        let options = SimOptions {
            seed: options.seed.wrapping_add(run),
            progress: options.progress.clone().map(overall),
            ..options.clone()
        };
        let report = simulate(scenario, &options)?;
        *outcomes.entry(report.outcome).or_default() += 1;
        if report.outcome == Outcome::Completed {
            times.push(report.time_us);
        }
        first_failing_seed = first_failing_seed.or((!report.is_success()).then_some(options.seed));
    }
    times.sort_by(f64::total_cmp);
    let library = scenario.library.name().into();
    let warnings = scenario.simulation_warnings();
    Ok(Summary {
        schema: SCHEMA,
        library,
        runs,
        outcomes,
        first_failing_seed,
        p50: quantile(&times, 0.5),
        p99: quantile(&times, 0.99),
        warnings,
    })
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let outcomes: Vec<_> =
            self.outcomes.iter().map(|(outcome, count)| format!("{count} {outcome}")).collect();
        writeln!(f, "{} runs with {}: {}", self.runs, self.library, outcomes.join(", "))?;
        for (name, quantile) in [("p50", self.p50), ("p99", self.p99)] {
            let Some(Quantile { time_us, low_us, high_us }) = quantile else { continue };
            let [low, high] = [low_us, high_us].map(|bound| {
                bound.map_or("(needs more seeds)".into(), |time| microseconds(time).to_string())
            });
            writeln!(
                f,
                "  {name}: {}, with 95% confidence from {low} to {high}",
                microseconds(time_us)
            )?;
        }
        if let Some(seed) = self.first_failing_seed {
            writeln!(f, "The first failure is with --seed {seed}.")?;
        }
        for warning in self.warnings.iter() {
            writeln!(f, "Warning: {warning}")?;
        }
        Ok(())
    }
}

/// The summaries of one scenario under several libraries.
#[derive(Serialize)]
pub struct Summaries<'a> {
    schema: u32,
    reports: &'a [Summary],
}

impl<'a> Summaries<'a> {
    pub fn new(reports: &'a [Summary]) -> Self {
        Self { schema: SCHEMA, reports }
    }
}

impl fmt::Display for Summaries<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for summary in self.reports {
            summary.fmt(f)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn intervals_are_the_textbook_order_statistics() {
        let ranks: Vec<f64> = (1..=100).map(f64::from).collect();
        assert_eq!(
            quantile(&ranks, 0.5),
            Some(Quantile { time_us: 50.0, low_us: Some(40.0), high_us: Some(61.0) })
        );
        assert_eq!(
            quantile(&ranks, 0.99),
            Some(Quantile { time_us: 99.0, low_us: Some(97.0), high_us: None })
        );
        assert_eq!(quantile(&[], 0.5), None);
    }
}
