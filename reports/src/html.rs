//! One self-contained page for a scenario, under one library or several.

use maud::{DOCTYPE, Markup, PreEscaped, html};
use ringwright_types::operation::Collective;
use ringwright_types::units::{Bytes, GIB, MIB, microseconds};

use crate::Report;
use crate::comparison::{remarks, rows};
use crate::plot::{Axis, Line, chart};

/// The bandwidth of one collective against its size.
pub struct Sweep {
    pub collective: Collective,
    pub ranks: u32,
    pub rows: Vec<Bandwidth>,
}

/// One size of a bandwidth sweep.
pub struct Bandwidth {
    pub size_bytes: u64,
    pub busbw_gbs: f64,
}

const STYLE: &str = "
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 900px; margin: 2em auto; padding: 0 1em; overflow-wrap: break-word }
h2 { font-size: 1.15em; margin: 1.8em 0 .4em }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; padding: .25em .8em .25em 0; border-bottom: 1px solid #8884 }
td:not(:last-child) { white-space: nowrap }
.chart { width: 100%; font-size: 13px; fill: currentColor }
.grid { stroke: #8884 }
.legend span { margin-right: 1.5em; display: inline-block }
.marker { font-size: 17px; text-anchor: middle; dominant-baseline: central; cursor: default }
.table { overflow-x: auto }
";

pub(crate) fn table(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> Markup {
    html! {
        div.table {
            table {
                tr { @for heading in headings { th { @for part in heading.split_inclusive('.') { (part) wbr; } } } }
                @for row in rows {
                    tr { @for cell in row { td { (cell) } } }
                }
            }
        }
    }
}

pub(crate) fn document(title: &str, body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            meta charset="utf-8";
            meta name="viewport" content="width=device-width";
            title { (title) }
            style { (PreEscaped(STYLE)) }
            h1 { (title) }
            (body)
        }
    };
    page.into_string() + "\n"
}

fn memory_chart(reports: &[Report]) -> Markup {
    let line = |report: &Report| {
        let timeline = &report.timeline;
        let mut points = vec![(0.0, 0.0)];
        let changes = timeline.memory.iter().filter(|change| change.1 == report.memory.device);
        for (time, bytes) in changes.map(|change| (change.0 * 1e6, change.2 as f64)) {
            points.extend([(time, points[points.len() - 1].1), (time, bytes)]);
        }
        points.push((timeline.end * 1e6, points[points.len() - 1].1));
        points
    };
    let lines: Vec<_> =
        reports.iter().map(|report| Line::plain(&report.library, line(report))).collect();
    let (end, most) = lines
        .iter()
        .flat_map(|line| &line.points)
        .fold((1.0, 1.0), |(x, y), point| (point.0.max(x), point.1.max(y)));
    let unit = if most > 2.0 * GIB as f64 { GIB } else { MIB } as f64;
    let title = if reports.iter().any(|report| report.skipped_passes > 0) {
        "Memory of the fullest GPU over the first passes"
    } else {
        "Memory of the fullest GPU over time"
    };
    chart(
        title,
        &Axis::from_zero(end, 1.0, |time| microseconds(time).to_string()),
        &Axis::from_zero(most, unit, |bytes| Bytes(bytes as u64).to_string()),
        &lines,
    )
}

fn bandwidth_chart(reports: &[Report], sweeps: &[Sweep]) -> Markup {
    let line = |sweep: &Sweep| {
        sweep
            .rows
            .iter()
            .map(|row| ((row.size_bytes.max(1) as f64).log2(), row.busbw_gbs))
            .collect::<Vec<_>>()
    };
    let lines: Vec<_> = reports
        .iter()
        .zip(sweeps)
        .map(|(report, sweep)| Line::plain(&report.library, line(sweep)))
        .collect();
    let points = || lines.iter().flat_map(|line| &line.points);
    let Some(first) = points().map(|point| point.0.round() as u32).min() else {
        return html! {};
    };
    let last = points().map(|point| point.0.round() as u32).max().unwrap_or(0).max(first + 1);
    let sizes = Axis {
        ticks: (first..last + 4)
            .step_by(4)
            .map(|power| (power.into(), Bytes(1 << power).to_string()))
            .collect(),
    };
    let rates = Axis::from_zero(points().map(|point| point.1).fold(1.0, f64::max), 1.0, |rate| {
        format!("{} GB/s", (rate * 10.0).round() / 10.0)
    });
    chart(
        &format!(
            "Bus bandwidth of {} on {} ranks against size",
            sweeps[0].collective, sweeps[0].ranks
        ),
        &sizes,
        &rates,
        &lines,
    )
}

fn details(report: &Report) -> Markup {
    let calls = report.collectives.iter().map(|each| {
        let what = format!("{} on {}", each.operation, each.group);
        let method = format!("{}, {}", each.algorithm, each.path);
        let limit = each.bottleneck.as_ref().map_or(String::new(), ToString::to_string);
        vec![
            each.line.to_string(),
            what,
            Bytes(each.size_bytes).to_string(),
            each.calls.to_string(),
            method,
            microseconds(each.time_us).to_string(),
            limit,
        ]
    });
    let holders = report.memory.holders.iter().map(|each| {
        vec![
            each.name.clone(),
            each.purpose.clone(),
            each.allocations.to_string(),
            Bytes(each.bytes).to_string(),
        ]
    });
    let call_headings =
        ["Line", "Operation", "Size", "Calls", "Algorithm", "Time each", "Limited by"];
    html! {
        @if let Some((title, _)) = report.model_figures() {
            h2 { "The model with " (report.library) }
            p { (title) "." }
        }
        h2 { "Collectives with " (report.library) }
        (table(&call_headings, calls))
        h2 { "Memory at the peak with " (report.library) }
        (table(&["Holder", "Purpose", "Blocks", "Memory"], holders))
    }
}

/// `sweeps` has a bandwidth sweep for each of `reports`, of which there is at least one.
pub fn page(reports: &[Report], sweeps: &[Sweep]) -> String {
    let first = &reports[0];
    // A composed step has no history of its own.
    let is_composed = |report: &Report| report.training.as_ref().is_some_and(|job| job.composed);
    let mut headings = vec![""];
    headings.extend(reports.iter().map(|report| &*report.library));
    let body = html! {
        p { (first.ranks) " ranks on " (first.hardware) ", simulated by Ringwright." }
        (table(&headings, rows(reports)))
        @for report in reports {
            @for remark in remarks(report) {
                p { b { (report.library) ":" } " " (remark) }
            }
        }
        @if !reports.iter().any(is_composed) { (memory_chart(reports)) }
        (bandwidth_chart(reports, sweeps))
        @for report in reports { (details(report)) }
    };
    document(&first.scenario, body)
}
