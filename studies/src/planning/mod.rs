//! Tries a model's layouts on its cluster, and ranks those that fit.

mod serving;
mod training;

use std::fmt;
use std::path::Path;
use std::sync::Mutex;

use ringwright_reports::{InferenceFigures, TrainingFigures};
use ringwright_scenarios::{Scenario, ScenarioDoc};
use ringwright_text::{BadInput, SCHEMA};
use ringwright_types::names;
use ringwright_types::units::Bytes;
use ringwright_workloads::ModelUse;
use serde::Serialize;

const SHOWN: usize = 20;

/// It is told the share that is done.
type Progress<'a> = &'a (dyn Fn(f64) + Sync);

#[derive(Serialize)]
pub struct Plan {
    schema: u32,
    hardware: String,
    library: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    global_batch: Option<u64>,
    #[serde(flatten)]
    pub search: Search,
    warnings: Vec<String>,
}

#[derive(Serialize)]
pub struct Search {
    /// Valid layouts, whether or not they fit.
    tried: usize,
    /// Those of them that were not ruled out by their memory or by an estimate of their time.
    simulated: usize,
    /// The best first.
    pub layouts: Vec<Choice>,
    /// The least that a rank needs under any layout, without the library.
    least_bytes: u64,
    /// How the layout with the fastest tokens misses the latency limits even with one client.
    #[serde(skip_serializing_if = "Option::is_none")]
    nearest: Option<String>,
}

#[derive(Serialize)]
pub struct Choice {
    #[serde(flatten)]
    training: Option<TrainingFigures>,
    #[serde(flatten)]
    inference: Option<InferenceFigures>,
    headroom_bytes: u64,
}

/// The keys that keep the scenario's values.
struct Pins(Vec<&'static str>);

impl Pins {
    fn new(pins: &[String], keys: &[&'static str]) -> Result<Self, BadInput> {
        let choices = Vec::from_iter(keys.iter().map(|&key| (key, key)));
        let key = |pin: &String| {
            let key = pin.split_once('=').map_or(&**pin, |(key, _)| key);
            names::choose("key to pin", key, &choices).map_err(BadInput)
        };
        pins.iter().map(key).collect::<Result<_, _>>().map(Self)
    }

    fn has(&self, key: &str) -> bool {
        self.0.contains(&key)
    }

    /// The values to try for a key.
    fn or<T>(&self, key: &str, stated: T, others: impl IntoIterator<Item = T>) -> Vec<T> {
        if self.has(key) { vec![stated] } else { others.into_iter().collect() }
    }
}

/// Each of `items` with each of the values that `values` gives for it.
fn vary<T: Copy, V>(items: Vec<T>, values: impl Fn(&T) -> Vec<V>, set: fn(&mut T, V)) -> Vec<T> {
    let variants = |item: T| {
        values(&item).into_iter().map(move |value| {
            let mut variant = item;
            set(&mut variant, value);
            variant
        })
    };
    items.into_iter().flat_map(variants).collect()
}

fn divisors(number: u64) -> impl Iterator<Item = u64> + Clone {
    (1..=number).filter(move |&each| number.is_multiple_of(each))
}

/// The results in the order of the items.
fn on_all_cores<T: Sync, R: Send>(
    items: &[T],
    progress: Progress,
    work: impl Fn(&T) -> R + Sync,
) -> Vec<R> {
    let queue = Mutex::new(items.iter().enumerate());
    let results = Mutex::new(Vec::new());
    let take_items = || {
        while let Some((number, item)) = queue.lock().ok().and_then(|mut queue| queue.next()) {
            progress(number as f64 / items.len() as f64);
            let result = work(item);
            if let Ok(mut results) = results.lock() {
                results.push((number, result));
            }
        }
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| {
        for _ in 0..cores {
            scope.spawn(take_items);
        }
    });
    let mut results = results.into_inner().unwrap_or_default();
    results.sort_by_key(|result| result.0);
    results.into_iter().map(|result| result.1).collect()
}

/// A pin is a key of the step, with or without a value for it.
pub fn plan(
    path: &Path,
    overrides: &[String],
    pins: &[String],
    progress: Progress,
) -> Result<Plan, BadInput> {
    let doc = ScenarioDoc::read(path, overrides)?;
    let kind = doc.model_step()?;
    let keys = if kind == "training" { training::KEYS } else { serving::KEYS };
    let pinned = Pins::new(pins, keys)?;
    let values = pins.iter().filter(|pin| pin.contains('=')).map(|pin| format!("{kind}.{pin}"));
    let (scenario, model): (Scenario, _) = doc.with(&Vec::from_iter(values))?.model()?;
    let (search, global_batch) = match &model {
        ModelUse::Training(job) => {
            (training::search(&scenario, job, &pinned, progress)?, Some(job.global_batch))
        }
        ModelUse::Inference(server) => {
            (serving::search(&scenario, server, &pinned, progress)?, None)
        }
    };
    Ok(Plan {
        schema: SCHEMA,
        hardware: scenario.cluster.describe(),
        library: scenario.library.name().into(),
        global_batch,
        search,
        warnings: [scenario.simulation_warnings(), model.model().warnings.clone()].concat(),
    })
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let subject =
            self.global_batch.map_or("Serving".into(), |size| format!("A global batch of {size}"));
        writeln!(f, "{subject} on {} with {}", self.hardware, self.library)?;
        for warning in self.warnings.iter() {
            writeln!(f, "Warning: {warning}")?;
        }
        let Search { tried, simulated, layouts, least_bytes, nearest } = &self.search;
        if let Some(nearest) = nearest {
            return writeln!(f, "No layout keeps the limits of `expect`. {nearest}.");
        }
        if layouts.is_empty() {
            return writeln!(
                f,
                "None of {tried} layouts fits and keeps the scenario's `expect`. The leanest needs {} a rank, and the library's memory.",
                Bytes(*least_bytes)
            );
        }
        let shown = &layouts[..layouts.len().min(SHOWN)];
        let table = if self.global_batch.is_some() {
            training::table(shown)
        } else {
            serving::table(shown)
        };
        let fitting = layouts.len();
        write!(
            f,
            "Of {tried} layouts, the {simulated} most promising were simulated, and {fitting} of those fit and keep `expect`. The best:\n\n{table}"
        )
    }
}
