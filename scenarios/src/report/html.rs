//! One self-contained page for a scenario, under one library or several.

use ringwright_types::units::{Bytes, GIB, MIB, microseconds};

use super::Report;
use super::comparison::{remarks, rows};
use super::plot::{Axis, chart, escape};
use crate::bench::Results;

const STYLE: &str = "
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 900px; margin: 2em auto; padding: 0 1em; overflow-wrap: break-word }
h2 { font-size: 1.15em; margin: 1.8em 0 .4em }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; padding: .25em .8em .25em 0; border-bottom: 1px solid #8884 }
.chart { width: 100%; font-size: 13px; fill: currentColor }
.grid { stroke: #8884 }
.legend span { margin-right: 1.5em }
";

fn table(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let cells = |tag: &str, row: &mut dyn Iterator<Item = &str>| {
        row.map(|cell| format!("<{tag}>{}</{tag}>", escape(cell))).collect::<String>()
    };
    let body: String = rows
        .into_iter()
        .map(|row| format!("<tr>{}</tr>", cells("td", &mut row.iter().map(String::as_str))))
        .collect();
    format!("<table><tr>{}</tr>{body}</table>", cells("th", &mut headings.iter().copied()))
}

fn memory_chart(reports: &[Report]) -> String {
    let line = |report: &Report| {
        let (timeline, mut points) = (&report.timeline, vec![(0.0, 0.0)]);
        let changes = timeline.memory.iter().filter(|change| change.1 == report.memory.device);
        for (time, bytes) in changes.map(|change| (change.0 * 1e6, change.2 as f64)) {
            points.extend([(time, points[points.len() - 1].1), (time, bytes)]);
        }
        points.push((timeline.end * 1e6, points[points.len() - 1].1));
        points
    };
    let lines: Vec<_> = reports.iter().map(|report| (&*report.library, line(report))).collect();
    let (end, most) = lines
        .iter()
        .flat_map(|line| &line.1)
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

fn bandwidth_chart(reports: &[Report], sweeps: &[Results]) -> String {
    let line = |sweep: &Results| {
        sweep
            .rows
            .iter()
            .map(|row| ((row.size_bytes.max(1) as f64).log2(), row.out_of_place.busbw_gbs))
            .collect::<Vec<_>>()
    };
    let lines: Vec<_> =
        reports.iter().zip(sweeps).map(|(report, sweep)| (&*report.library, line(sweep))).collect();
    let points = || lines.iter().flat_map(|line| &line.1);
    let Some(first) = points().map(|point| point.0.round() as u32).min() else {
        return String::new();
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

fn details(report: &Report) -> String {
    let calls = report.collectives.iter().map(|each| {
        let (what, method) = (
            format!("{} on {}", each.operation, each.group),
            format!("{}, {}", each.algorithm, each.path),
        );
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
    let library = escape(&report.library);
    format!(
        "<h2>Collectives with {library}</h2>{}<h2>Memory at the peak with {library}</h2>{}",
        table(
            &["Line", "Operation", "Size", "Calls", "Algorithm", "Time each", "Limited by"],
            calls
        ),
        table(&["Holder", "Purpose", "Blocks", "Memory"], holders),
    )
}

/// `sweeps` has a bandwidth sweep for each of `reports`, of which there is at least one.
pub fn page(reports: &[Report], sweeps: &[Results]) -> String {
    let (title, hardware, ranks) =
        (escape(&reports[0].scenario), escape(&reports[0].hardware), reports[0].ranks);
    let headings: Vec<_> =
        [""].into_iter().chain(reports.iter().map(|report| &*report.library)).collect();
    let remark = |report: &Report, text: &str| {
        format!("<p><b>{}:</b> {}</p>", escape(&report.library), escape(text))
    };
    let remarks: String = reports
        .iter()
        .flat_map(|report| remarks(report).map(move |text| remark(report, text)))
        .collect();
    format!(
        "<!doctype html><html lang=\"en\"><meta charset=\"utf-8\"><meta name=\"viewport\" content=\"width=device-width\">\
         <title>{title}</title><style>{STYLE}</style><h1>{title}</h1><p>{ranks} ranks on {hardware}, simulated by Ringwright.</p>\
         {}{remarks}{}{}{}</html>\n",
        table(&headings, rows(reports)),
        memory_chart(reports),
        bandwidth_chart(reports, sweeps),
        reports.iter().map(details).collect::<String>(),
    )
}
