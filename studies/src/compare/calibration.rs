//! Fits the rate and the latency of a cluster's links to a log.

use ringwright_importers::nccl_tests::Row;
use ringwright_scenarios::ScenarioDoc;
use ringwright_sim::cluster::Cluster;
use ringwright_text::BadInput;
use ringwright_types::operation::Collective;

use super::curve::{Curve, LARGE, SMALL, median};
use super::{LogComparison, TOLERATED_WITHOUT_LARGE_SIZES};

/// Runs on like hardware differ by about this much, so a smaller error is left alone.
const NOISE: f64 = 0.03;
/// A value stays within this factor of the catalogue's.
const REACH: f64 = 16.0;
const HALVINGS: usize = 9;

struct FitParam {
    key: &'static str,
    /// In the unit.
    value: f64,
    unit: &'static str,
    /// Whether more of it is faster.
    is_rate: bool,
}

impl FitParam {
    fn rate(key: &'static str, value: f64) -> Self {
        Self { key, value: value / 1e9, unit: "GB/s", is_rate: true }
    }

    fn latency(key: &'static str, value: f64) -> Self {
        Self { key, value: value * 1e6, unit: "us", is_rate: false }
    }

    /// At this many times the catalogue's speed.
    fn at(&self, speed: f64) -> String {
        let value = if self.is_rate { self.value * speed } else { self.value / speed };
        format!("cluster.{}={value:.3}{}", self.key, self.unit)
    }

    /// The speed at which the rows come out right, unless they do already or none does.
    fn fit(&self, doc: &ScenarioDoc, curve: &Curve, rows: &[Row]) -> Result<Option<f64>, BadInput> {
        let slowdown = |speed: f64| curve.slowdown(rows, &doc.with(&[self.at(speed)])?.scenario()?);
        if rows.is_empty() || (slowdown(1.0)? - 1.0).abs() <= NOISE {
            return Ok(None);
        }
        let mut slow = 1.0 / REACH;
        let mut fast = REACH;
        for _ in 0..HALVINGS {
            let middle = (slow * fast).sqrt();
            if slowdown(middle)? > 1.0 {
                fast = middle;
            } else {
                slow = middle;
            }
        }
        let speed = (slow * fast).sqrt();
        Ok(((slowdown(speed)? - 1.0).abs() <= NOISE).then_some(speed))
    }

    /// The median error over the sizes at which a rate matters.
    fn error(&self, speed: f64, doc: &ScenarioDoc, curve: &Curve) -> Result<f64, BadInput> {
        let rows = &curve.rows[curve.rows.partition_point(|row| row.size <= SMALL)..];
        let predicted = curve.predict(rows, &doc.with(&[self.at(speed)])?.scenario()?)?;
        let errors = rows.iter().zip(predicted).map(|(row, time)| time / row.time_us - 1.0);
        Ok(median(errors.map(f64::abs).collect()))
    }
}

fn has_network(cluster: &Cluster) -> bool {
    cluster.uses_nics()
}

/// Why the NICs' fitted speed would not hold on more nodes, if it would not. On two, a tree sends
/// half of what a ring does, and so hides the rate behind the library's choice and its own losses.
fn doubt(
    nic: &FitParam,
    speed: f64,
    doc: &ScenarioDoc,
    curve: &Curve,
) -> Result<Option<String>, BadInput> {
    let cluster = doc.scenario()?.cluster;
    if cluster.node_count() != 2 || curve.collective != Collective::AllReduce {
        return Ok(None);
    }
    let line_rate = cluster.network.kind.speed / 1e9;
    let crossing = curve.rows.iter().map(|row| row.algbw_gbs).fold(0.0, f64::max);
    if nic.value * speed > line_rate && crossing <= line_rate * f64::from(cluster.node(0).nics) {
        return Ok(Some("the log is faster than predicted, but within the NICs' speed".into()));
    }
    let ring = doc.with(&["env.NCCL_ALGO=Ring".into()])?;
    let other = nic.fit(&ring, curve, curve.large())?.unwrap_or(1.0);
    let is_open = speed < 1.0
        && other >= 1.0
        && nic.error(other, &ring, curve)? < 2.0 * nic.error(speed, doc, curve)?;
    Ok(is_open.then(|| "the log fits a tree over slower NICs, and a ring over these".into()))
}

/// The change to the first rate that can account for the log, or why there is none.
fn fit_rate(doc: &ScenarioDoc, curve: &Curve) -> Result<Result<Option<String>, String>, BadInput> {
    let scenario = doc.scenario()?;
    let cluster = &scenario.cluster;
    let slowdown = curve.slowdown(curve.large(), &scenario)?;
    if curve.rows.iter().all(|row| row.size <= LARGE)
        && slowdown.max(1.0 / slowdown) <= TOLERATED_WITHOUT_LARGE_SIZES
    {
        return Ok(Err("the log has no size at which a rate decides; go on to 1 GiB".into()));
    }
    let nic = FitParam::rate("network.rate", cluster.network.nic_rate());
    if has_network(cluster)
        && let Some(speed) = nic.fit(doc, curve, curve.large())?
    {
        let advise = |doubt| Err(format!("{doubt}; measure with NCCL_ALGO=Ring, or on more nodes"));
        return Ok(doubt(&nic, speed, doc, curve)?.map_or(Ok(Some(nic.at(speed))), advise));
    }
    let node = cluster.node(0);
    let local = if node.interconnect.is_fast() && node.p2p {
        FitParam::rate("link_rate", node.gpu.link_rate)
    } else {
        FitParam::rate("pcie_rate", node.gpu.pcie_rate)
    };
    Ok(Ok(local.fit(doc, curve, curve.large())?.map(|speed| local.at(speed))))
}

impl LogComparison {
    /// A scenario without a workload, and what has been changed in it.
    pub fn calibrate(&self) -> Result<(String, Vec<String>), BadInput> {
        for (is_so, what) in
            [(self.has_wrong_elements, "has wrong elements"), (self.is_truncated, "is truncated")]
        {
            if is_so {
                return Err(BadInput(format!("the log {what}, so nothing is calibrated on it")));
            }
        }
        let curve = self
            .curves
            .iter()
            .find(|curve| curve.collective == Collective::AllReduce)
            .unwrap_or(&self.curves[0]);
        let cluster = self.doc.scenario()?.cluster;
        let latency = if has_network(&cluster) {
            FitParam::latency("network.latency", cluster.network.kind.latency)
        } else {
            FitParam::latency("link_latency", cluster.node(0).gpu.link_latency)
        };
        // Each depends a little on the other, so the rate is fitted before and after.
        let rough = Vec::from_iter(fit_rate(&self.doc, curve)?.ok().flatten());
        let speed = latency.fit(&self.doc.with(&rough)?, curve, &curve.small())?;
        let mut changes = Vec::from_iter(speed.map(|speed| latency.at(speed)));
        let rate = fit_rate(&self.doc.with(&changes)?, curve)?;
        changes.extend(rate.clone().ok().flatten());
        let doc = self.doc.with(&changes)?;
        let error = 100.0 * (1.0 / curve.slowdown(curve.large(), &doc.scenario()?)? - 1.0);
        let mut notes: Vec<_> = changes.iter().map(|change| format!("fitted {change}")).collect();
        notes.extend(rate.err().map(|doubt| format!("no rate is changed: {doubt}")));
        notes.push(format!(
            "the log's largest sizes of {} are predicted within {:.0}%",
            curve.collective,
            error.abs()
        ));
        let head: String = notes.iter().map(|note| format!("# Calibration: {note}\n")).collect();
        Ok((head + &doc.hardware_yaml(), notes))
    }
}
