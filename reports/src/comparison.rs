//! One scenario under several libraries, side by side.

use std::collections::BTreeSet;
use std::fmt;

use ringwright_text::table::left;
use ringwright_text::{SCHEMA, Table};
use ringwright_types::units::{Bytes, microseconds};
use serde::Serialize;

use crate::Report;

#[derive(Serialize)]
pub struct Comparison<'a, T> {
    pub schema: u32,
    pub reports: &'a [T],
}

impl<'a, T> Comparison<'a, T> {
    pub fn new(reports: &'a [T]) -> Self {
        Self { schema: SCHEMA, reports }
    }
}

/// A label for each row, and its cell for each report.
pub(super) fn rows(reports: &[Report]) -> Vec<Vec<String>> {
    let row = |label: String, cell: &dyn Fn(&Report) -> Option<String>| {
        std::iter::once(label)
            .chain(reports.iter().map(|report| cell(report).unwrap_or("-".into())))
            .collect::<Vec<_>>()
    };
    let mut rows = vec![
        row("outcome".into(), &|report| Some(report.outcome.to_string())),
        row("time".into(), &|report| Some(microseconds(report.time_us).to_string())),
        row("library memory".into(), &|report| {
            Some(Bytes(report.memory.library_peak_bytes).to_string())
        }),
        row("headroom".into(), &|report| Some(Bytes(report.memory.headroom_bytes).to_string())),
    ];
    let figures = |report: &Report| report.model_figures().unwrap_or_default().1;
    let most = reports.iter().map(figures).max_by_key(Vec::len).unwrap_or_default();
    rows.extend(most.into_iter().map(|(label, _)| {
        row(label.replacen("  ", "step: ", 1), &|report| {
            figures(report).into_iter().find(|own| own.0 == label).map(|own| own.1)
        })
    }));
    let groups: BTreeSet<_> = reports
        .iter()
        .flat_map(|report| &report.communicators)
        .map(|each| (each.line, &each.name))
        .collect();
    rows.extend(groups.into_iter().map(|(line, name)| {
        row(format!("memory of group {name}"), &|report| {
            let sizes = report
                .communicators
                .iter()
                .filter(|each| (each.line, &each.name) == (line, name))
                .map(|each| each.bytes);
            sizes.reduce(|a, b| a + b).map(|bytes| Bytes(bytes).to_string())
        })
    }));
    let most = reports
        .iter()
        .map(|report| &report.collectives)
        .max_by_key(|collectives| collectives.len());
    rows.extend(most.into_iter().flatten().enumerate().map(|(index, call)| {
        row(
            format!("line {}: {} {}", call.line, call.operation, Bytes(call.size_bytes)),
            &|report| {
                report.collectives.get(index).map(|own| {
                    format!("{} ({}, {})", microseconds(own.time_us), own.algorithm, own.path)
                })
            },
        )
    }));
    rows
}

/// What went wrong in a report, and its warnings.
pub(super) fn remarks(report: &Report) -> impl Iterator<Item = &String> {
    report
        .failure
        .iter()
        .flat_map(|failure| {
            [&failure.cause].into_iter().chain(&failure.chain).chain(&failure.remedies)
        })
        .chain(&report.breaches)
        .chain(&report.warnings)
}

impl fmt::Display for Comparison<'_, Report> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(first) = self.reports.first() else { return Ok(()) };
        let libraries = self.reports.iter().map(|report| left(&report.library));
        let mut table = Table::new([left("")].into_iter().chain(libraries));
        for row in rows(self.reports) {
            table.text_row(&row);
        }
        write!(f, "{}: {} ranks on {}\n\n{table}", first.scenario, first.ranks, first.hardware)?;
        for report in self.reports.iter() {
            for remark in remarks(report) {
                writeln!(f, "{}: {remark}", report.library)?;
            }
        }
        Ok(())
    }
}
