//! One scenario under every combination of some values.

use std::fmt;
use std::path::Path;

use ringwright_reports::Report;
use ringwright_runner::SimOptions;
use ringwright_scenarios::ScenarioDoc;
use ringwright_text::table::{left, right};
use ringwright_text::{BadInput, SCHEMA, Table, printable};
use ringwright_types::units::{Bytes, microseconds};
use serde::Serialize;

use crate::simulate;

const MAX_RUNS: usize = 1000;

#[derive(Serialize)]
pub struct Swept {
    schema: u32,
    keys: Vec<String>,
    pub reports: Vec<Run>,
}

#[derive(Serialize)]
pub struct Run {
    /// One for each key.
    values: Vec<String>,
    #[serde(flatten)]
    pub report: Report,
}

/// A comma within brackets or braces is part of a value.
fn values(list: &str) -> Vec<String> {
    let mut depth = 0;
    let is_between = |c: char| {
        depth += i32::from("[{".contains(c)) - i32::from("]}".contains(c));
        c == ',' && depth == 0
    };
    list.split(is_between).map(|value| value.trim().into()).collect()
}

/// Each of `sweeps` is `KEY=a,b,c`. Every combination is checked before any is simulated.
pub fn sweep(
    path: &Path,
    overrides: &[String],
    sweeps: &[String],
    options: &SimOptions,
) -> Result<Swept, BadInput> {
    let doc = ScenarioDoc::read(path, overrides)?;
    let mut keys = Vec::new();
    let mut combinations = vec![Vec::new()];
    for sweep in sweeps {
        let parts = sweep.split_once('=').map(|(key, list)| (key.trim(), values(list)));
        let parts = parts.filter(|(_, values)| {
            !values.contains(&String::new()) && values.len() * combinations.len() <= MAX_RUNS
        });
        let (key, values) = parts.ok_or_else(|| {
            BadInput(format!(
                "--sweep {}: expected KEY=a,b,c, and at most {MAX_RUNS} combinations",
                printable(sweep)
            ))
        })?;
        keys.push(key.to_owned());
        let extend = |earlier: &Vec<String>| {
            values
                .iter()
                .map(|value| [&earlier[..], std::slice::from_ref(value)].concat())
                .collect::<Vec<_>>()
        };
        combinations = combinations.iter().flat_map(extend).collect();
    }
    let read = |values: &Vec<String>| {
        let changes: Vec<_> =
            keys.iter().zip(values).map(|(key, value)| format!("{key}={value}")).collect();
        let scenario = doc.with(&changes).and_then(|doc| doc.scenario());
        scenario
            .map_err(|error| BadInput(format!("with {}: {error}", printable(&changes.join(" ")))))
    };
    let scenarios = combinations.iter().map(read).collect::<Result<Vec<_>, _>>()?;
    let run = |(values, scenario)| simulate(scenario, options).map(|report| Run { values, report });
    let reports = combinations.into_iter().zip(&scenarios).map(run).collect::<Result<_, _>>()?;
    Ok(Swept { schema: SCHEMA, keys, reports })
}

impl fmt::Display for Swept {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let keys: Vec<_> = self.keys.iter().map(|key| printable(key)).collect();
        let mut table = Table::new(keys.iter().map(|key| left(key)).chain([
            right("ranks"),
            left("outcome"),
            right("time"),
            right("library memory"),
            right("headroom"),
            left(""),
        ]));
        for Run { values, report } in &self.reports {
            let of_model = report.training.as_ref().map(|figures| {
                format!(
                    "{:.0} tokens/s, {:.0}% MFU",
                    figures.tokens_per_second,
                    100.0 * figures.mfu
                )
            });
            let of_model = of_model.or(report
                .inference
                .as_ref()
                .map(|figures| format!("KV cache of {} tokens", figures.kv_cache_tokens)));
            let figures = [
                report.ranks.to_string(),
                report.outcome.to_string(),
                microseconds(report.time_us).to_string(),
                Bytes(report.memory.library_peak_bytes).to_string(),
                Bytes(report.memory.headroom_bytes).to_string(),
                report
                    .failure
                    .as_ref()
                    .map(|failure| failure.cause.clone())
                    .or(report.breaches.first().cloned())
                    .or(of_model)
                    .unwrap_or_default(),
            ];
            let cells: Vec<_> =
                values.iter().map(|value| printable(value)).chain(figures).collect();
            table.text_row(&cells);
        }
        let warnings: std::collections::BTreeSet<_> =
            self.reports.iter().flat_map(|run| &run.report.warnings).collect();
        table.fmt(f)?;
        for warning in warnings.iter() {
            writeln!(f, "Warning: {warning}")?;
        }
        Ok(())
    }
}
