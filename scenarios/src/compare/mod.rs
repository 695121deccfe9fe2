//! A real log of nccl-tests beside the prediction, with a verdict.

mod calibration;
mod causes;
mod curve;
mod log;

use std::fmt;
use std::path::Path;

use causes::Cause;
use curve::{Curve, LARGE};
use ringwright_types::operation::Collective;
use ringwright_types::units::{Bytes, MIB};
use serde::Serialize;

use crate::lines::refusal;
use crate::read::Draft;
use crate::report::SCHEMA;
use crate::report::table::Table;
use crate::{BadInput, Scenario};

/// Slower than this is unhealthy. The model is nearer than that on most healthy clusters.
const TOLERATED: f64 = 1.25;
/// Likewise for a log without large sizes, where the model and real runs both vary more.
const TOLERATED_WITHOUT_LARGE_SIZES: f64 = 2.0;

/// A log, and the scenario at the log's size.
pub struct Study {
    draft: Draft,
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

impl Study {
    pub fn new(
        path: &Path,
        scenario: &Path,
        overrides: &[String],
        collective: Option<Collective>,
    ) -> Result<Self, BadInput> {
        let (log, mut draft) =
            (log::read(path)?, Draft::read(scenario, overrides)?.with(&["workload=[]".into()])?);
        let Scenario { cluster, mut warnings, .. } = draft.scenario()?;
        if let Some((ranks, nodes)) =
            log.size.filter(|&size| size != (cluster.ranks(), cluster.node_count()))
        {
            if cluster.nodes.len() > 1
                || nodes == 0
                || !ranks.is_multiple_of(nodes.saturating_mul(cluster.ranks_per_gpu))
            {
                return Err(refusal(
                    path,
                    format!(
                        "it has {ranks} ranks on {nodes} nodes, and the scenario {} on {}",
                        cluster.ranks(),
                        cluster.node_count()
                    ),
                ));
            }
            let gpus = ranks / nodes / cluster.ranks_per_gpu;
            draft = draft.with(&[
                format!("cluster.nodes={nodes}"),
                format!("cluster.gpus_per_node={gpus}"),
            ])?;
            warnings.push(format!(
                "the scenario is simulated at the log's size, {nodes} × {gpus} GPUs"
            ));
        }
        let hint =
            log::named_in(&path.file_name().unwrap_or_default().to_string_lossy().to_lowercase());
        let ranks = draft.scenario()?.cluster.ranks();
        let curves = curve::curves(&log.rows, ranks, collective, hint)
            .map_err(|cause| refusal(path, cause))?;
        warnings.extend(
            log.is_truncated.then(|| {
                "the log is truncated: a table lacks its end, or a row its figures".into()
            }),
        );
        Ok(Self {
            draft,
            curves,
            has_wrong_elements: log.has_wrong_elements,
            is_truncated: log.is_truncated,
            warnings,
        })
    }

    fn judge(&self, curve: &Curve, scenario: &Scenario) -> Result<SweepVerdict, BadInput> {
        let point = |(row, time): (&log::Row, f64)| Point {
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
        let causes = if healthy { Vec::new() } else { causes::find(curve, &self.draft, scenario) };
        let (collective, dtype) = (curve.collective.to_string(), curve.data_type.to_string());
        Ok(SweepVerdict { collective, dtype, healthy, slowdown, causes, rows })
    }

    pub fn verdict(&self) -> Result<Verdict, BadInput> {
        let (scenario, mut warnings) = (self.draft.scenario()?, self.warnings.clone());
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
            ">size",
            ">measured µs",
            ">predicted µs",
            ">measured GB/s",
            ">predicted GB/s",
            ">ratio",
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
        self.causes.iter().try_for_each(|each| {
            writeln!(
                f,
                "  It would be explained, within {:.0}%, by {}.",
                100.0 * each.error,
                each.cause
            )
        })
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Predicted for {} with {}", self.hardware, self.library)?;
        self.sweeps.iter().try_for_each(|sweep| sweep.fmt(f))?;
        writeln!(f)?;
        self.warnings.iter().try_for_each(|warning| writeln!(f, "Warning: {warning}"))?;
        f.write_str(match (self.healthy, self.wrong_elements) {
            (true, _) => "The cluster is healthy.\n",
            (_, true) => "The cluster is not healthy: the log has wrong elements.\n",
            _ => "The cluster is not healthy: it is slower than it should be.\n",
        })
    }
}
