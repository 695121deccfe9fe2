//! Seeded simulation testing: each seed picks a topology, a workload, an interleaving and faults,
//! and the engine runs them with real bytes while the checkers watch.

mod checks;
mod generate;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::panic::catch_unwind;
use std::sync::atomic::{AtomicU64, Ordering};

use ringwright_engine::algorithms::Algorithm;
use ringwright_runner::{SimOptions, simulate_workload};
use ringwright_sim::Fidelity;
use ringwright_text::table::{left, right};
use ringwright_text::{SCHEMA, Table};
use serde::Serialize;

/// For each kind of thing, the seeds that had it.
type Counts = BTreeMap<&'static str, BTreeMap<String, u64>>;

#[derive(Debug, Serialize)]
pub struct Soak {
    pub schema: u32,
    pub passed: u64,
    pub counts: Counts,
    /// The lowest seed that failed.
    pub violation: Option<Violation>,
}

#[derive(Debug, Serialize)]
pub struct Violation {
    pub seed: u64,
    pub finding: String,
    pub scenario: String,
    pub replay: String,
}

/// The seed's scenario, if it has no fault and so can also run on a real backend.
pub fn scenario_without_faults(seed: u64) -> Option<String> {
    let case = generate::case(seed);
    case.faults.is_empty().then_some(case.text)
}

/// What the seed has exercised, or else what it has found.
fn run_once(seed: u64, case: &generate::Case) -> Result<Vec<(&'static str, String)>, String> {
    let scenario = ringwright_scenarios::parse(&case.text).map_err(|error| error.to_string())?;
    let options = SimOptions { check: true, seed, runs_to_end: true, ..SimOptions::default() };
    let run = simulate_workload(&scenario, &scenario.workload, &options, Fidelity::Exact, false)
        .map_err(|error| error.to_string())?;
    let (outcome, failure) = ringwright_reports::diagnose(&run, &scenario.workload.sites);
    if let Some(finding) = checks::violation(case, &run, outcome) {
        return Err(failure
            .iter()
            .fold(finding, |finding, failure| format!("{finding} ({})", failure.cause)));
    }
    let methods = run.records[0].sites.iter().filter_map(|site| site.method);
    let used = methods.flat_map(|method| {
        [("algorithm", method.algorithm), ("transport", method.path)]
            .into_iter()
            .chain(method.through_host.then_some(("transport", "host memory")))
            .chain(method.crosses_network.then_some(("transport", "network")))
    });
    let faults = case.faults.iter().map(|&fault| ("fault", fault));
    let mut seen: Vec<_> = used.chain(faults).map(|(kind, name)| (kind, name.to_owned())).collect();
    seen.push(("outcome", outcome.to_string()));
    seen.sort();
    seen.dedup();
    Ok(seen)
}

impl Soak {
    fn new() -> Self {
        let zeros =
            |names: &mut dyn Iterator<Item = &str>| names.map(|name| (name.into(), 0)).collect();
        let counts = [
            ("algorithm", zeros(&mut Algorithm::ALL.iter().map(|each| each.name()))),
            (
                "transport",
                zeros(&mut ["packet", "direct", "staged", "host memory", "network"].into_iter()),
            ),
            ("fault", zeros(&mut generate::fault_names().map(|name| name as &str))),
        ];
        Self { schema: SCHEMA, passed: 0, counts: counts.into(), violation: None }
    }

    /// Runs the seeds on all cores, up to the first that fails. `report_progress` is told the share done.
    pub fn run(seeds: Range<u64>, report_progress: &(dyn Fn(f64) + Sync)) -> Self {
        let next = AtomicU64::new(seeds.start);
        let soak = std::sync::Mutex::new(Self::new());
        let work = || {
            loop {
                let seed = next.fetch_add(1, Ordering::Relaxed);
                if !seeds.contains(&seed) {
                    return;
                }
                let case = generate::case(seed);
                let result = catch_unwind(|| run_once(seed, &case))
                    .unwrap_or_else(|_| Err("a panic".into()));
                let Ok(mut soak) = soak.lock() else { return };
                soak.add(seed, case.text, result);
                report_progress(soak.passed as f64 / (seeds.end - seeds.start) as f64);
                if soak.violation.is_some() {
                    return;
                }
            }
        };
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        std::thread::scope(|scope| {
            for _ in 0..cores {
                scope.spawn(work);
            }
        });
        soak.into_inner().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    fn add(
        &mut self,
        seed: u64,
        scenario: String,
        result: Result<Vec<(&'static str, String)>, String>,
    ) {
        match result {
            Ok(seen) => {
                self.passed += 1;
                for (kind, name) in seen {
                    *self.counts.entry(kind).or_default().entry(name).or_default() += 1;
                }
            }
            Err(finding) if self.violation.as_ref().is_none_or(|earlier| seed < earlier.seed) => {
                let replay = format!("ringwright soak --seed {seed} --seeds 1");
                self.violation = Some(Violation { seed, finding, scenario, replay });
            }
            Err(_) => {}
        }
    }
}

impl fmt::Display for Soak {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(Violation { seed, finding, scenario, replay }) = &self.violation {
            return writeln!(
                f,
                "Seed {seed} fails. {finding}\n\n{scenario}\nReplay it with: {replay}"
            );
        }
        writeln!(f, "{} seeds pass.", self.passed)?;
        for (kind, counts) in self.counts.iter() {
            let mut table = Table::new([left(kind), right("seeds")]);
            for (name, count) in counts.iter() {
                table.row(&[name, count]);
            }
            write!(f, "\n{table}")?;
        }
        Ok(())
    }
}
