//! A real log of nccl-tests beside the prediction, with a verdict.

mod calibration;
mod causes;
mod curve;

use std::fmt;
use std::path::Path;

use causes::Cause;
use curve::{Curve, LARGE};
use ringwright_importers::nccl_tests;
use ringwright_scenarios::{Scenario, ScenarioDoc};
use ringwright_sim::catalogue::{Catalogue, Gpu, Interconnect};
use ringwright_text::table::right;
use ringwright_text::{BadInput, SCHEMA, Table, file_error};
use ringwright_types::operation::Collective;
use ringwright_types::units::{Bytes, MIB};
use serde::Serialize;

/// Slower than this is unhealthy. The model is nearer than that on most healthy clusters.
const TOLERATED: f64 = 1.25;
/// Likewise for a log without large sizes, where the model and real runs both vary more.
const TOLERATED_WITHOUT_LARGE_SIZES: f64 = 2.0;

/// A log, and the scenario at the log's size.
pub struct LogComparison {
    doc: ScenarioDoc,
    curves: Vec<Curve>,
    has_wrong_elements: bool,
    is_truncated: bool,
    warnings: Vec<String>,
}

#[derive(Serialize)]
pub struct Verdict {
    schema: u32,
    pub healthy: bool,
    hardware: String,
    library: String,
    wrong_elements: bool,
    truncated: bool,
    sweeps: Vec<SweepVerdict>,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct SweepVerdict {
    collective: String,
    dtype: String,
    healthy: bool,
    /// Measured over predicted time, at the largest sizes.
    slowdown: f64,
    causes: Vec<Cause>,
    rows: Vec<Point>,
}

#[derive(Serialize)]
struct Point {
    size_bytes: u64,
    time_us: f64,
    busbw_gbs: f64,
    predicted_time_us: f64,
    predicted_busbw_gbs: f64,
}

fn vendors_library(gpu: &Gpu) -> &'static str {
    match &gpu.architecture {
        name if name.starts_with("sm") => "nccl",
        name if name.starts_with("gfx") => "rccl",
        _ => "oneccl",
    }
}

impl LogComparison {
    pub fn new(
        path: &Path,
        scenario: &Path,
        overrides: &[String],
        collective: Option<Collective>,
    ) -> Result<Self, BadInput> {
        let log = nccl_tests::read(path)?;
        let mut doc = ScenarioDoc::read(scenario, overrides)?.with(&["workload=[]".into()])?;
        let Scenario { cluster, mut warnings, .. } = doc.scenario()?;
        let gpu = &cluster.node(0).gpu;
        if !doc.names_a_library() && !log.is_of_ringwright {
            let library = vendors_library(gpu);
            doc = doc.with(&[format!("library={library}")])?;
            warnings.push(format!(
                "the scenario has no `library`, so the log is taken for {library}'s"
            ));
        }
        let logged = log.gpu.as_ref().and_then(|name| Catalogue::built_in().gpu(name).ok());
        if let Some(logged) = logged.filter(|logged| logged.architecture != gpu.architecture) {
            warnings.push(format!(
                "the log is of {} GPUs, and the scenario has {}",
                logged.name, gpu.name
            ));
        }
        if let Some((ranks, nodes)) =
            log.size.filter(|&size| size != (cluster.ranks(), cluster.node_count()))
        {
            if cluster.nodes.len() > 1
                || nodes == 0
                || !ranks.is_multiple_of(nodes.saturating_mul(cluster.ranks_per_gpu))
            {
                return Err(file_error(
                    path,
                    format!(
                        "it has {ranks} ranks on {nodes} nodes, and the scenario {} on {}",
                        cluster.ranks(),
                        cluster.node_count()
                    ),
                ));
            }
            let gpus = ranks / nodes / cluster.ranks_per_gpu;
            let node = cluster.node(0);
            // The machine keeps its links to the GPUs that the run has left out.
            if gpus < node.gpus && node.interconnect != Interconnect::NvlinkBridge {
                doc = doc
                    .with(&[format!("cluster.mesh_gpus={}", node.gpus.max(node.gpu.mesh_gpus))])?;
            }
            doc = doc.with(&[
                format!("cluster.nodes={nodes}"),
                format!("cluster.gpus_per_node={gpus}"),
            ])?;
            warnings.push(format!(
                "the scenario is simulated at the log's size, {nodes} × {gpus} GPUs"
            ));
        }
        let hint = nccl_tests::named_in(
            &path.file_name().unwrap_or_default().to_string_lossy().to_lowercase(),
        );
        let ranks = doc.scenario()?.cluster.ranks();
        let curves = curve::curves(&log.rows, ranks, collective, hint)
            .map_err(|cause| file_error(path, cause))?;
        if log.is_truncated {
            warnings
                .push("the log is truncated: a table lacks its end, or a row its figures".into());
        }
        Ok(Self {
            doc,
            curves,
            has_wrong_elements: log.has_wrong_elements,
            is_truncated: log.is_truncated,
            warnings,
        })
    }

    fn judge(&self, curve: &Curve, scenario: &Scenario) -> Result<SweepVerdict, BadInput> {
        let point = |(row, time): (&nccl_tests::Row, f64)| Point {
            size_bytes: row.size,
            time_us: row.time_us,
            busbw_gbs: row.busbw_gbs,
            predicted_time_us: time,
            predicted_busbw_gbs: row.size as f64
                * curve.collective.bus_factor(scenario.cluster.ranks())
                / time
                / 1e3,
        };
        let rows: Vec<_> =
            curve.rows.iter().zip(curve.predict(&curve.rows, scenario)?).map(point).collect();
        let largest = rows.iter().rev().take(curve.large().len());
        let slowdown =
            curve::median(largest.map(|point| point.time_us / point.predicted_time_us).collect());
        let has_large = rows.iter().any(|point| point.size_bytes > LARGE);
        let healthy = slowdown <= if has_large { TOLERATED } else { TOLERATED_WITHOUT_LARGE_SIZES };
        let causes = if healthy { Vec::new() } else { causes::find(curve, &self.doc, scenario) };
        let collective = curve.collective.to_string();
        let dtype = curve.data_type.to_string();
        Ok(SweepVerdict { collective, dtype, healthy, slowdown, causes, rows })
    }

    pub fn verdict(&self) -> Result<Verdict, BadInput> {
        let scenario = self.doc.scenario()?;
        let mut warnings = self.warnings.clone();
        let sweeps: Vec<_> = self
            .curves
            .iter()
            .map(|curve| self.judge(curve, &scenario))
            .collect::<Result<_, _>>()?;
        if self.curves.iter().flat_map(|curve| &curve.rows).all(|row| row.size <= LARGE) {
            warnings.push(format!(
                "the log has no size above {} MiB, so only a gross fault would show",
                LARGE / MIB
            ));
        }
        if sweeps.iter().any(|sweep| sweep.slowdown < 1.0 / TOLERATED) {
            warnings.push(
                "the cluster is faster than predicted; the scenario may understate it".into(),
            );
        }
        Ok(Verdict {
            schema: SCHEMA,
            healthy: !self.has_wrong_elements && sweeps.iter().all(|sweep| sweep.healthy),
            hardware: scenario.cluster.describe(),
            library: scenario.library.name().into(),
            wrong_elements: self.has_wrong_elements,
            truncated: self.is_truncated,
            sweeps,
            warnings,
        })
    }
}

impl fmt::Display for SweepVerdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = Table::new([
            right("size"),
            right("measured µs"),
            right("predicted µs"),
            right("measured GB/s"),
            right("predicted GB/s"),
            right("ratio"),
        ]);
        for row in &self.rows {
            let figures = [
                row.time_us,
                row.predicted_time_us,
                row.busbw_gbs,
                row.predicted_busbw_gbs,
                row.time_us / row.predicted_time_us,
            ];
            let [a, b, c, d, e] = figures.map(|figure| format!("{figure:.2}"));
            table.row(&[&Bytes(row.size_bytes), &a, &b, &c, &d, &e]);
        }
        write!(f, "\n{} of {}, with bus bandwidths\n{table}", self.collective, self.dtype)?;
        writeln!(f, "The largest sizes take {:.2} times as long as predicted.", self.slowdown)?;
        if !self.healthy && self.causes.is_empty() {
            writeln!(
                f,
                "No single known fault explains that; check the scenario against the cluster."
            )?;
        }
        for each in self.causes.iter() {
            writeln!(
                f,
                "  It would be explained, within {:.0}%, by {}.",
                100.0 * each.error,
                each.cause
            )?;
        }
        Ok(())
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Predicted for {} with {}", self.hardware, self.library)?;
        for sweep in self.sweeps.iter() {
            sweep.fmt(f)?;
        }
        writeln!(f)?;
        for warning in self.warnings.iter() {
            writeln!(f, "Warning: {warning}")?;
        }
        f.write_str(match (self.healthy, self.wrong_elements) {
            (true, _) => "The cluster is healthy.\n",
            (_, true) => "The cluster is not healthy: the log has wrong elements.\n",
            _ => "The cluster is not healthy: it is slower than it should be.\n",
        })
    }
}
