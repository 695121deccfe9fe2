//! A sweep as one self-contained page, with plots.

use maud::{Markup, html};
use ringwright_runner::{Limit, Outcome};
use ringwright_text::printable;
use ringwright_types::units::{self, microseconds};

use super::{FIGURES, Run, Swept, number};
use crate::Report;
use crate::html::{document, table};
use crate::plot::{Axis, Line, Marker, chart};

/// Values that span this factor are plotted on a logarithmic axis.
const WIDE: f64 = 8.0;
const LIMITS: [(Limit, &str, &str); 4] = [
    (Limit::Link, "●", "a NIC or a link of a node"),
    (Limit::Channels, "■", "the library's channels"),
    (Limit::Latency, "▲", "latency"),
    (Limit::LateRank, "◆", "a late rank"),
];

const BETWEEN_SWITCHES: (&str, &str) = ("▼", "a link between switches");

/// A plain number, a size, a rate or a time.
fn quantity(text: &str) -> Option<f64> {
    let size = || units::parse_size(text).ok().map(|bytes| bytes as f64);
    let time = || units::parse_time(text).ok().map(|time| time.as_secs_f64());
    number(text.trim_end_matches(":1")).or_else(size).or(units::parse_rate(text).ok()).or_else(time)
}

/// Where each value is on its axis: in proportion if all are quantities, and otherwise in turn.
fn places(values: &[&str]) -> Vec<f64> {
    let Some(numbers) = values.iter().map(|text| quantity(text)).collect::<Option<Vec<_>>>() else {
        return (0..values.len()).map(|index| index as f64).collect();
    };
    let least = numbers.iter().copied().fold(f64::MAX, f64::min);
    let is_wide = least > 0.0 && numbers.iter().any(|&number| number >= WIDE * least);
    numbers.into_iter().map(|number| if is_wide { number.log2() } else { number }).collect()
}

fn marker(run: &Run, figure: String) -> Marker {
    let bottleneck = run.report.main_collective().and_then(|call| call.bottleneck.as_ref());
    let limit = bottleneck.map(|bottleneck| bottleneck.limit);
    let symbol = match bottleneck {
        Some(found) if found.limit == Limit::Link && found.is_between_switches => {
            BETWEEN_SWITCHES.0
        }
        _ => LIMITS.iter().find(|each| Some(each.0) == limit).map_or("○", |each| each.1),
    };
    Marker { symbol, text: format!("{figure}; limited by {}", run.limit()) }
}

impl Swept {
    fn values_of(&self, key: usize) -> Vec<&str> {
        let mut values = Vec::new();
        for run in &self.reports {
            if !values.contains(&run.values[key].as_str()) {
                values.push(&run.values[key]);
            }
        }
        values
    }

    /// The key of the horizontal axis: one of quantities if there is any, and the one with most values.
    fn across(&self) -> usize {
        let merit = |&key: &usize| {
            let values = self.values_of(key);
            (values.len() > 1, values.iter().all(|text| quantity(text).is_some()), values.len())
        };
        (0..self.keys.len()).rev().max_by_key(merit).unwrap_or(0)
    }

    /// The run's keys and values, apart from the key `without` and those that all runs share.
    fn name(&self, run: &Run, without: Option<usize>) -> String {
        let varies =
            |key: usize| self.reports.iter().any(|other| other.values[key] != run.values[key]);
        let mut keys = Vec::from_iter((0..self.keys.len()).filter(|&key| Some(key) != without));
        if keys.iter().any(|&key| varies(key)) {
            keys.retain(|&key| varies(key));
        }
        let parts = keys.into_iter().map(|key| format!("{} = {}", self.keys[key], run.values[key]));
        printable(&Vec::from_iter(parts).join(", "))
    }

    fn completed(&self) -> impl Iterator<Item = &Run> {
        self.reports.iter().filter(|run| run.report.outcome == Outcome::Completed)
    }

    fn plot(
        &self,
        what: &str,
        figure: fn(&Report) -> Option<f64>,
        label: fn(f64) -> String,
    ) -> Markup {
        let key = self.across();
        let values = self.values_of(key);
        let places = places(&values);
        let mut series = Vec::<(String, Vec<(f64, f64, &Run)>)>::new();
        for run in self.completed() {
            let Some(height) = figure(&run.report) else { continue };
            let name = self.name(run, Some(key));
            let index = series.iter().position(|known| known.0 == name).unwrap_or(series.len());
            if index == series.len() {
                series.push((name, Vec::new()));
            }
            let place = values.iter().position(|value| *value == run.values[key]).unwrap_or(0);
            series[index].1.push((places[place], height, run));
        }
        let heights = series.iter().flat_map(|(_, points)| points).map(|point| point.1);
        let Some(most) = heights.reduce(f64::max) else { return html! {} };
        let line = |(name, mut points): (String, Vec<(f64, f64, &Run)>)| {
            points.sort_by(|a, b| a.0.total_cmp(&b.0));
            Line {
                name,
                markers: points
                    .iter()
                    .map(|&(_, height, run)| marker(run, label(height)))
                    .collect(),
                points: points.into_iter().map(|(place, height, _)| (place, height)).collect(),
            }
        };
        let ticks = places.iter().copied().zip(values.iter().map(|value| printable(value)));
        chart(
            &format!("{what} against {}", printable(&self.keys[key])),
            &Axis::of_values(ticks.collect()),
            &Axis::from_zero(most, 1.0, label),
            &Vec::from_iter(series.into_iter().map(line)),
        )
    }

    fn summary(&self) -> Markup {
        let by_time = |a: &&Run, b: &&Run| a.report.time_us.total_cmp(&b.report.time_us);
        let ends = [
            ("shortest", self.completed().min_by(by_time)),
            ("longest", self.completed().max_by(by_time)),
        ];
        let failed = self.reports.len() - self.completed().count();
        html! {
            @for (which, run) in ends {
                @if let Some(run) = run {
                    p {
                        "The " (which) " run takes " b { (microseconds(run.report.time_us)) } ", with "
                        (self.name(run, None)) "."
                        @if !run.limit().is_empty() { " Its limit: " (run.limit()) "." }
                    }
                }
            }
            @if failed > 0 {
                p { "Runs that do not complete, and are left out of the plots: " (failed) "." }
            }
        }
    }

    pub fn page(&self) -> String {
        let first = &self.reports[0].report;
        let keys: Vec<_> = self.keys.iter().map(|key| printable(key)).collect();
        let headings: Vec<_> =
            keys.iter().map(String::as_str).chain(FIGURES.map(|each| each.0)).collect();
        let time = |time| microseconds(time).to_string();
        let tokens = |report: &Report| Some(report.training.as_ref()?.tokens_per_second);
        let bandwidth = |report: &Report| Some(report.main_collective()?.busbw_gbs);
        let rate = |rate: f64| format!("{} GB/s", (rate * 10.0).round() / 10.0);
        let body = html! {
            p {
                "Simulated by Ringwright. The first run has " (first.ranks) " ranks on " (first.hardware)
                ", with " (first.library) "."
            }
            (self.summary())
            @for warning in self.warnings() { p { b { "Warning:" } " " (warning) } }
            p.legend {
                "A point's shape shows what limits the collective that takes the most time: "
                span { (BETWEEN_SWITCHES.0) " " (BETWEEN_SWITCHES.1) } " "
                @for (_, symbol, words) in LIMITS { span { (symbol) " " (words) } " " }
            }
            (self.plot("Time", |report| Some(report.time_us), time))
            (self.plot("Tokens a second", tokens, |count| format!("{count:.0}")))
            (self.plot("Bus bandwidth of that collective", bandwidth, rate))
            h2 { "All runs" }
            (table(&headings, self.reports.iter().map(Run::cells)))
        };
        document(&first.scenario, body)
    }
}
