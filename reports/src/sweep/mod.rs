//! One scenario's reports under every combination of some values, as a table and as JSON.

mod page;
mod spreadsheet;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use ringwright_text::table::{left, right};
use ringwright_text::{SCHEMA, Table, printable};
use ringwright_types::units::{Bytes, microseconds};
use serde::Serialize;

use crate::Report;

#[derive(Serialize)]
pub struct Swept {
    schema: u32,
    keys: Vec<String>,
    pub reports: Vec<Run>,
}

#[derive(Serialize)]
pub struct Run {
    /// One for each key, as it was typed.
    values: Vec<String>,
    /// The same by their keys, with numbers as numbers.
    point: BTreeMap<String, Setting>,
    #[serde(flatten)]
    pub report: Report,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Setting {
    Whole(i64),
    Number(f64),
    Text(String),
}

fn number(text: &str) -> Option<f64> {
    text.parse().ok().filter(|number: &f64| number.is_finite())
}

impl Run {
    pub fn new(keys: &[String], values: Vec<String>, report: Report) -> Self {
        let setting = |text: &String| match text.parse() {
            Ok(whole) => Setting::Whole(whole),
            Err(_) => number(text).map_or_else(|| Setting::Text(text.clone()), Setting::Number),
        };
        let point = keys.iter().cloned().zip(values.iter().map(setting)).collect();
        Self { values, point, report }
    }

    /// What has gone wrong, or else what limits the calls that take the most time.
    fn limit(&self) -> String {
        let report = &self.report;
        let failure =
            report.failure.as_ref().map(|failure| &failure.cause).or(report.breaches.first());
        let bottleneck = report.main_collective().and_then(|call| call.bottleneck.as_ref());
        failure.cloned().or(bottleneck.map(ToString::to_string)).unwrap_or_default()
    }

    fn model_figures(&self) -> Option<String> {
        let training = self.report.training.as_ref().map(|figures| {
            let days = figures.days.map(|days| format!(", {days:.1} days")).unwrap_or_default();
            let cost = figures.cost.map(|cost| format!(", cost {cost:.0}")).unwrap_or_default();
            format!(
                "{:.0} tokens/s, {:.0}% MFU{days}{cost}",
                figures.tokens_per_second,
                100.0 * figures.mfu
            )
        });
        let inference = self.report.inference.as_ref();
        training.or(inference.map(|figures| {
            let cache = format!("KV cache of {} tokens", figures.kv_cache_tokens);
            let rate = figures.speeds.map(|speeds| speeds.output_tokens_per_second);
            rate.map_or(cache.clone(), |rate| format!("{rate:.0} tokens a second, {cache}"))
        }))
    }

    /// The cells under the keys and `FIGURES`.
    fn cells(&self) -> Vec<String> {
        let report = &self.report;
        let figures = [
            report.ranks.to_string(),
            report.outcome.to_string(),
            microseconds(report.time_us).to_string(),
            Bytes(report.memory.library_peak_bytes).to_string(),
            Bytes(report.memory.headroom_bytes).to_string(),
            report.main_collective().map(|call| call.algorithm.clone()).unwrap_or_default(),
            self.limit(),
            self.model_figures().unwrap_or_default(),
        ];
        self.values.iter().map(|value| printable(value)).chain(figures).collect()
    }
}

/// Each heading, and whether its column has numbers.
const FIGURES: [(&str, bool); 8] = [
    ("ranks", true),
    ("outcome", false),
    ("time", true),
    ("library memory", true),
    ("headroom", true),
    ("algorithm", false),
    ("limited by", false),
    ("", false),
];

impl Swept {
    pub fn new(keys: Vec<String>, reports: Vec<Run>) -> Self {
        Self { schema: SCHEMA, keys, reports }
    }

    /// One that holds only for some runs says for which.
    fn warnings(&self) -> Vec<String> {
        let all: BTreeSet<_> = self.reports.iter().flat_map(|run| &run.report.warnings).collect();
        let with_rows = |warning: &String| {
            let rows =
                (1..).zip(&self.reports).filter(|(_, run)| run.report.warnings.contains(warning));
            let rows = Vec::from_iter(rows.map(|(row, _): (u32, _)| row.to_string()));
            match rows.len() {
                count if count == self.reports.len() => warning.clone(),
                1 => format!("in row {}, {warning}", rows[0]),
                _ => format!("in rows {}, {warning}", rows.join(", ")),
            }
        };
        all.into_iter().map(with_rows).collect()
    }
}

impl fmt::Display for Swept {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let keys: Vec<_> = self.keys.iter().map(|key| printable(key)).collect();
        let figures =
            FIGURES.map(|(name, is_number)| if is_number { right(name) } else { left(name) });
        let mut table = Table::new(keys.iter().map(|key| left(key)).chain(figures));
        for run in &self.reports {
            table.text_row(&run.cells());
        }
        table.fmt(f)?;
        for warning in self.warnings() {
            writeln!(f, "Warning: {warning}")?;
        }
        Ok(())
    }
}
