//! The two libraries' figures side by side, as JSON and as a table.

use std::fmt;

use ringwright_text::table::right;
use ringwright_text::{SCHEMA, Table, printable};
use ringwright_types::units::Bytes;
use serde::Serialize;
use statrs::statistics::Statistics;

use super::Bench;
use super::rank::{Cell, RankRecord};

#[derive(Serialize)]
pub struct Results {
    schema: u32,
    collective: String,
    data_type: String,
    ranks: u32,
    processes: u32,
    hardware: String,
    ranks_per_device: u32,
    ringwright: Library,
    other: Library,
    rows: Vec<Row>,
    /// The geometric means of the rows' ratios.
    eager_ratio: Option<f64>,
    graph_ratio: Option<f64>,
    checked: bool,
    pub failure: Option<String>,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct Library {
    name: String,
    /// Only Ringwright tells it.
    transport: Option<String>,
    /// The limit that the benchmark has set in its config.
    max_ctas: Option<u32>,
    /// Device memory for each rank. The host has no such figure.
    first_communicator_bytes: Option<u64>,
    further_communicator_bytes: Option<u64>,
}

/// A ratio is the other library's time over Ringwright's.
#[derive(Serialize)]
struct Row {
    size_bytes: u64,
    ringwright: Figures,
    other: Figures,
    eager_ratio: f64,
    graph_ratio: Option<f64>,
}

#[derive(Serialize)]
struct Figures {
    eager_us: f64,
    graph_us: Option<f64>,
    wrong: u64,
}

impl Figures {
    /// A batch takes as long as its slowest rank, and the figure is the median batch.
    fn of(cells: &[&Cell]) -> Self {
        let median = |times: fn(&Cell) -> &[f64]| {
            let slowest =
                |batch: usize| cells.iter().map(|cell| times(cell)[batch]).fold(0.0, f64::max);
            let mut batches: Vec<_> = (0..times(cells[0]).len()).map(slowest).collect();
            batches.sort_by(f64::total_cmp);
            batches.get(batches.len() / 2).copied()
        };
        Self {
            eager_us: median(|cell| &cell.eager_us).unwrap_or_default(),
            graph_us: median(|cell| &cell.graph_us),
            wrong: cells.iter().map(|cell| cell.wrong).sum(),
        }
    }
}

fn geometric_mean(ratios: impl Iterator<Item = f64>) -> Option<f64> {
    Some(ratios.geometric_mean()).filter(|mean| mean.is_finite())
}

impl Results {
    pub(super) fn new(bench: &Bench, records: Result<Vec<RankRecord>, String>) -> Self {
        let Bench { devices, sweep, sites, sides, ranks_per_device, .. } = bench;
        let info = devices.context_of(devices.own.start).device.capabilities();
        let is_gpu = info.resident_channels.is_some();
        let failure = records.as_ref().err().map(|failure| printable(failure).to_string());
        let records = records.unwrap_or_default();
        let library = |side: usize| {
            let first = records.first().map(|record| &record.0[side]);
            let for_a_rank = |bytes: u64| bytes / u64::from(*ranks_per_device);
            let measured = if is_gpu { first } else { None };
            Library {
                name: sides[side].name.clone(),
                transport: first.and_then(|record| record.transport.clone()),
                max_ctas: sides[side].max_ctas,
                first_communicator_bytes: measured.map(|record| for_a_rank(record.first_bytes)),
                further_communicator_bytes: measured.map(|record| for_a_rank(record.further_bytes)),
            }
        };
        let measured_sites = if records.is_empty() { &[] } else { &sites[..] };
        let mut rows = Vec::new();
        for (index, site) in measured_sites.iter().enumerate() {
            let [ringwright, other] = [0, 1].map(|side| {
                Figures::of(&Vec::from_iter(
                    records.iter().map(|record| &record.0[side].cells[index]),
                ))
            });
            rows.push(Row {
                size_bytes: site.calls[0].size,
                eager_ratio: other.eager_us / ringwright.eager_us,
                graph_ratio: other
                    .graph_us
                    .zip(ringwright.graph_us)
                    .map(|(other, own)| other / own),
                ringwright,
                other,
            });
        }
        let mut warnings = Vec::new();
        if is_gpu && *ranks_per_device > 1 {
            warnings.push(format!(
                "{ranks_per_device} ranks share a GPU, so these figures say nothing of the links \
                 between GPUs, and NCCL is not tuned for this"
            ));
        }
        Self {
            schema: SCHEMA,
            collective: sweep.collective.to_string(),
            data_type: sweep.data_type.to_string(),
            ranks: devices.ranks(),
            processes: devices.ranks() / devices.own.len() as u32,
            hardware: info.name.clone(),
            ranks_per_device: *ranks_per_device,
            ringwright: library(0),
            other: library(1),
            eager_ratio: geometric_mean(rows.iter().map(|row| row.eager_ratio)),
            graph_ratio: geometric_mean(rows.iter().filter_map(|row| row.graph_ratio)),
            rows,
            checked: sweep.check,
            failure,
            warnings,
        }
    }

    pub fn is_success(&self) -> bool {
        self.failure.is_none()
            && self.rows.iter().all(|row| row.ringwright.wrong + row.other.wrong == 0)
    }

    fn times(&self) -> Table {
        let headings = [
            "size",
            "eager µs",
            "other's",
            "ratio",
            "graph µs",
            "other's",
            "ratio",
            "wrong",
            "other's",
        ];
        let mut table = Table::new(headings.map(right));
        let number = |value: Option<f64>| value.map_or("-".into(), |value| format!("{value:.2}"));
        let wrong =
            |figures: &Figures| if self.checked { figures.wrong.to_string() } else { "-".into() };
        for Row { size_bytes, ringwright, other, eager_ratio, graph_ratio } in &self.rows {
            table.row(&[
                &Bytes(*size_bytes),
                &number(Some(ringwright.eager_us)),
                &number(Some(other.eager_us)),
                &number(Some(*eager_ratio)),
                &number(ringwright.graph_us),
                &number(other.graph_us),
                &number(*graph_ratio),
                &wrong(ringwright),
                &wrong(other),
            ]);
        }
        let means = [self.eager_ratio, self.graph_ratio].map(number);
        table.row(&[&"mean", &"", &"", &means[0], &"", &"", &means[1], &"", &""]);
        table
    }
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { collective, data_type, ranks, processes, hardware, ringwright, other, .. } =
            self;
        let processes =
            if *processes == 1 { "one process".into() } else { format!("{processes} processes") };
        writeln!(f, "{collective} of {data_type}: {ranks} ranks in {processes} on {hardware}")?;
        let transport = ringwright.transport.as_ref().map(|name| format!(" (transport: {name})"));
        let limit = other.max_ctas.map(|count| format!(" (maxCTAs {count})"));
        writeln!(
            f,
            "Ringwright{} against {}{}",
            transport.unwrap_or_default(),
            other.name,
            limit.unwrap_or_default()
        )?;
        if let Some(failure) = &self.failure {
            return writeln!(f, "Failed while {failure}");
        }
        writeln!(f, "\n{}", self.times())?;
        writeln!(f, "A ratio is the other's time over Ringwright's, and their mean is geometric.")?;
        for library in [ringwright, other] {
            let memory = library.first_communicator_bytes.zip(library.further_communicator_bytes);
            if let Some((first, further)) = memory {
                writeln!(
                    f,
                    "{} takes {} of GPU memory for a rank's first communicator, and {} for each further one.",
                    library.name,
                    Bytes(first),
                    Bytes(further)
                )?;
            }
        }
        for warning in self.warnings.iter() {
            writeln!(f, "Warning: {warning}")?;
        }
        Ok(())
    }
}
