//! The faults under which the simulator gives a slow cluster's curve.

use ringwright_scenarios::{Scenario, ScenarioDoc};
use serde::Serialize;

use super::curve::Curve;

/// A fault explains a curve if it comes this near.
const NEAR: f64 = 0.15;
const SHARES: [f64; 9] = [0.75, 0.6, 0.5, 0.4, 0.33, 0.25, 0.18, 0.125, 0.0625];

#[derive(Serialize)]
pub struct Cause {
    pub cause: String,
    /// The `--set` that simulates it.
    set: String,
    pub error: f64,
}

/// Each kind of fault in each of its strengths: the words, and the change.
fn faults(scenario: &Scenario) -> Vec<Vec<(String, String)>> {
    let cluster = &scenario.cluster;
    let node = scenario.cluster.node(0);
    let plain = |words: &str, change: &str| vec![(words.into(), change.into())];
    let graded = |words: &str, change: &dyn Fn(f64) -> String| {
        SHARES
            .map(|share| (format!("{words} at {:.0}% of the rate", 100.0 * share), change(share)))
            .into()
    };
    let slow = |part: &'static str| {
        move |share| format!("faults=[{{slow_link: {{node: 0, {part}: 0, factor: {share}}}}}]")
    };
    let mut all = Vec::new();
    if node.gpus > 1 {
        all.push(plain("no P2P between the GPUs", "cluster.p2p=false"));
        all.push(graded("one GPU's links", &slow("gpu")));
    }
    if cluster.uses_nics() {
        let rate = cluster.network.nic_rate();
        all.push(graded("one slow NIC", &slow("nic")));
        all.push(graded("all NICs", &|share| {
            format!("cluster.network.rate={:.3}GB/s", rate * share / 1e9)
        }));
        all.push(plain("no GPUDirect", "cluster.network.gpudirect=false"));
        all.push(plain("only one NIC of each node being used", "cluster.network.nics_per_node=1"));
        all.push(plain("TCP in place of RDMA", "cluster.network.kind=tcp"));
    }
    all
}

/// The nearest first.
pub fn find(curve: &Curve, doc: &ScenarioDoc, scenario: &Scenario) -> Vec<Cause> {
    let weigh = |(cause, set): (String, String)| {
        let faulty = doc.with(std::slice::from_ref(&set)).and_then(|doc| doc.scenario()).ok()?;
        Some(Cause {
            cause,
            set,
            error: (1.0 / curve.slowdown(curve.large(), &faulty).ok()? - 1.0).abs(),
        })
    };
    let nearest = |strengths: Vec<_>| {
        strengths.into_iter().filter_map(weigh).min_by(|a, b| a.error.total_cmp(&b.error))
    };
    let mut causes: Vec<_> = faults(scenario)
        .into_iter()
        .filter_map(nearest)
        .filter(|cause| cause.error <= NEAR)
        .collect();
    causes.sort_by(|a, b| a.error.total_cmp(&b.error));
    causes
}
