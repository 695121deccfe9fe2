//! A sweep as CSV, with a row for each run.

use ringwright_text::printable;
use serde::Serialize;

use super::{Run, Swept, number};

const COLUMNS: [&str; 21] = [
    "ranks",
    "outcome",
    "time_us",
    "peak_bytes",
    "library_peak_bytes",
    "headroom_bytes",
    "operation",
    "size_bytes",
    "busbw_gbs",
    "algorithm",
    "limit",
    "limited_by",
    "tokens_per_second",
    "mfu",
    "kv_cache_tokens",
    "warnings",
    "ttft_us",
    "tpot_us",
    "output_tokens_per_second",
    "days",
    "cost",
];

/// A spreadsheet would run text that starts like a formula.
fn cell(text: &str) -> String {
    let text = printable(text);
    let is_formula = text.starts_with(['=', '+', '-', '@']) && number(&text).is_none();
    if is_formula { format!("'{text}") } else { text }
}

/// The values of the keys and of `COLUMNS`.
fn row(run: &Run) -> impl Serialize {
    let report = &run.report;
    let call = report.main_collective();
    let training = report.training.as_ref();
    let speeds = report.inference.as_ref().and_then(|figures| figures.speeds);
    (
        Vec::from_iter(run.values.iter().map(|value| cell(value))),
        (report.ranks, report.outcome, report.time_us),
        (report.memory.peak_bytes, report.memory.library_peak_bytes, report.memory.headroom_bytes),
        (
            call.map(|call| &call.operation),
            call.map(|call| call.size_bytes),
            call.map(|call| call.busbw_gbs),
            call.map(|call| &call.algorithm),
        ),
        (call.and_then(|call| Some(call.bottleneck.as_ref()?.limit)), cell(&run.limit())),
        (training.map(|figures| figures.tokens_per_second), training.map(|figures| figures.mfu)),
        report.inference.as_ref().map(|figures| figures.kv_cache_tokens),
        cell(&report.warnings.join("; ")),
        speeds.map(|speeds| speeds.ttft_us),
        speeds.map(|speeds| speeds.tpot_us),
        speeds.map(|speeds| speeds.output_tokens_per_second),
        (training.and_then(|figures| figures.days), training.and_then(|figures| figures.cost)),
    )
}

impl Swept {
    pub fn csv(&self) -> std::io::Result<Vec<u8>> {
        let mut writer = csv::WriterBuilder::new().has_headers(false).from_writer(Vec::new());
        writer.write_record(self.keys.iter().map(String::as_str).chain(COLUMNS).map(cell))?;
        for run in &self.reports {
            writer.serialize(row(run))?;
        }
        writer.into_inner().map_err(|error| error.into_error())
    }
}
