//! Fits the rate and the latency of a cluster's links to a log.

use ringwright_engine::operation::Collective;

use super::Study;
use super::curve::Curve;
use super::log::Row;
use crate::BadInput;
use crate::read::Draft;

/// Runs on like hardware differ by about this much, so a smaller error is left alone.
const NOISE: f64 = 0.03;
/// A value stays within this factor of the catalogue's.
const REACH: f64 = 16.0;
const HALVINGS: usize = 9;

struct Knob {
    key: &'static str,
    /// In the unit.
    value: f64,
    unit: &'static str,
    /// Whether more of it is faster.
    is_rate: bool,
}

impl Knob {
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

    /// The change that makes the rows come out right, unless they do already or none does.
    fn fit(&self, draft: &Draft, curve: &Curve, rows: &[Row]) -> Result<Option<String>, BadInput> {
        let slowdown =
            |speed: f64| curve.slowdown(rows, &draft.with(&[self.at(speed)])?.scenario()?);
        if rows.is_empty() || (slowdown(1.0)? - 1.0).abs() <= NOISE {
            return Ok(None);
        }
        let [mut slow, mut fast] = [1.0 / REACH, REACH];
        for _ in 0..HALVINGS {
            let middle = (slow * fast).sqrt();
            *if slowdown(middle)? > 1.0 { &mut fast } else { &mut slow } = middle;
        }
        let speed = (slow * fast).sqrt();
        Ok(((slowdown(speed)? - 1.0).abs() <= NOISE).then(|| self.at(speed)))
    }
}

impl Study {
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
        let cluster = self.draft.scenario()?.cluster;
        let (node, network) = (cluster.node(0), &cluster.network);
        let local = match node.interconnect.is_fast() && node.p2p {
            true => Knob::rate("link_rate", node.gpu.link_rate),
            false => Knob::rate("pcie_rate", node.gpu.pcie_rate),
        };
        // The first that can account for the log is taken.
        let (rates, latency) = match cluster.node_count() > 1 && !network.kind.is_nvlink {
            true => (
                vec![Knob::rate("network.rate", network.nic_rate()), local],
                Knob::latency("network.latency", network.kind.latency),
            ),
            false => (vec![local], Knob::latency("link_latency", node.gpu.link_latency)),
        };
        let mut changes = Vec::from_iter(latency.fit(&self.draft, curve, &curve.small())?);
        let draft = self.draft.with(&changes)?;
        changes.extend(
            rates
                .iter()
                .find_map(|knob| knob.fit(&draft, curve, curve.large()).transpose())
                .transpose()?,
        );
        let draft = self.draft.with(&changes)?;
        let error = 100.0 * (1.0 / curve.slowdown(curve.large(), &draft.scenario()?)? - 1.0);
        let mut notes: Vec<_> = changes.iter().map(|change| format!("fitted {change}")).collect();
        notes.push(format!(
            "the log's largest sizes of {} are now predicted within {:.0}%",
            curve.collective,
            error.abs()
        ));
        let head: String = notes.iter().map(|note| format!("# Calibration: {note}\n")).collect();
        Ok((head + &draft.hardware_yaml(), notes))
    }
}
