//! What must hold of the predictions on any fabric, with any library.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use ringwright_runner::SimOptions;
use ringwright_sim::Fidelity;

use crate::simulate;

/// Every leaf has two nodes. Under ECMP the uplinks are counted, since another number hashes anew.
const FABRICS: &[&str] = &[
    "topology: rail-optimised",
    "topology: fat-tree",
    "topology: rail-only",
    "topology: rail-optimised, nodes_per_pod: 4, pod_oversubscription: 2",
    "topology: fat-tree, nodes_per_pod: 4, placement: scattered, fabric_nodes: 16",
    "topology: dragonfly, nodes_per_pod: 2",
    "topology: dragonfly, nodes_per_pod: 4, routing: ecmp, uplinks: 4",
    "topology: fat-tree, routing: ecmp, uplinks: 4, kind: roce",
    "topology: rail-optimised, sharp: true",
];
/// Each with its GPUs in a node.
const MACHINES: &[(&str, u32)] = &[
    ("gpu: h100-sxm", 8),
    ("gpu: a100-sxm-80gb, interconnect: nvlink-mesh", 4),
    ("gpu: mi300x", 8),
    ("gpu: gb200, nvlink_nodes: 2", 4),
    ("gpu: l40s", 4),
];
const LIBRARIES: &[&str] = &[
    "library: ringwright",
    "library: nccl",
    "library: nccl, env: { NCCL_PXN_DISABLE: 1, NCCL_COLLNET_ENABLE: 1 }",
    "library: nccl-2.21, env: { NCCL_ALGO: Ring }",
    "library: rccl",
];
const COLLECTIVES: &[&str] = &["all_reduce", "all_gather", "all_to_all"];

#[derive(Clone, Copy, Debug)]
struct Case {
    fabric: &'static str,
    machine: (&'static str, u32),
    library: &'static str,
    collective: &'static str,
    nodes: u32,
    nics: u32,
    gigabits: f64,
    link_gbs: f64,
    ratio: f64,
    bytes: u64,
}

impl Case {
    fn seconds(&self) -> f64 {
        let Self {
            fabric,
            machine: (machine, gpus),
            library,
            collective,
            nodes,
            nics,
            gigabits,
            link_gbs,
            ratio,
            bytes,
        } = self;
        let text = format!(
            "{{ cluster: {{ {machine}, gpus_per_node: {gpus}, nodes: {nodes}, link_rate: {link_gbs}GB/s, \
             network: {{ {fabric}, nodes_per_leaf: 2, oversubscription: {ratio}, nics_per_node: {nics}, \
             speed: {gigabits}Gb/s }} }}, {library}, workload: [ {collective}: {{ size: {bytes} }} ] }}"
        );
        let options = SimOptions { fidelity: Some(Fidelity::Flow), ..SimOptions::default() };
        let report = simulate(&ringwright_scenarios::parse(&text).unwrap(), &options).unwrap();
        assert!(report.is_success(), "{report}");
        report.time_us / 1e6
    }

    /// The least time in which the first leaf's nodes can take in what they lack, at line rate.
    fn cut_seconds(&self) -> f64 {
        let outside = f64::from(self.nodes - 2) / f64::from(self.nodes);
        let lacking = match self.collective {
            "all_reduce" => 1.0,
            "all_gather" => outside,
            _ => outside * f64::from(2 * self.machine.1),
        };
        let uplinks = 2.0 * f64::from(self.nics) * self.gigabits * 1e9 / 8.0 / self.ratio;
        lacking * self.bytes as f64 / uplinks
    }
}

fn cases() -> impl Strategy<Value = Case> {
    let choices = (select(FABRICS), select(MACHINES), select(LIBRARIES), select(COLLECTIVES));
    let sizes = (select(&[4u32, 6, 8][..]), 1..=8u32, 100.0..800.0, 150.0..700.0, 22..=30u32);
    (choices, sizes, select(&[1.0, 1.5, 2.0, 4.0, 7.0][..])).prop_map(
        |(
            (fabric, machine, library, collective),
            (nodes, nics, gigabits, link_gbs, power),
            ratio,
        )| Case {
            fabric,
            machine,
            library,
            collective,
            nodes,
            nics,
            gigabits,
            link_gbs,
            ratio,
            bytes: 3 << power,
        },
    )
}

/// `PROPTEST_CASES` asks for more.
fn config() -> ProptestConfig {
    let usual = ProptestConfig::default();
    ProptestConfig {
        cases: if std::env::var_os("PROPTEST_CASES").is_some() { usual.cases } else { 40 },
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..usual
    }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn one_percent_more_oversubscription_costs_at_most_two_and_nothing_beats_the_cut(case in cases()) {
        let before = case.seconds();
        let after = Case { ratio: 1.01 * case.ratio, ..case }.seconds();
        prop_assert!(after <= 1.02 * before, "{before} s, and then {after} s");
        prop_assert!(before >= case.cut_seconds(), "{before} s, under the cut's {}", case.cut_seconds());
    }

    #[test]
    fn an_all_to_all_that_is_bound_by_the_spine_follows_the_ratio(case in cases()) {
        let case = Case { collective: "all_to_all", bytes: 3 << 28, gigabits: 100.0, ..case };
        let growth = Case { ratio: 16.0, ..case }.seconds() / Case { ratio: 8.0, ..case }.seconds();
        prop_assert!((growth - 2.0).abs() <= 0.1, "it takes {growth} times as long");
    }

    #[test]
    fn faster_links_and_a_further_nic_are_not_slower(case in cases()) {
        let before = case.seconds();
        let mut better = vec![
            Case { gigabits: 1.25 * case.gigabits, ..case },
            Case { link_gbs: 1.25 * case.link_gbs, ..case },
        ];
        // On real fabrics too, ECMP then has other collisions, and another rail means more relays over PCIe.
        let relays_over_pcie = case.fabric.contains("rail-only") && case.machine.0.contains("l40s");
        if !case.fabric.contains("ecmp") && !relays_over_pcie {
            better.push(Case { nics: case.nics + 1, ..case });
        }
        for case in better {
            let after = case.seconds();
            prop_assert!(after <= 1.05 * before, "{before} s, and {after} s with {case:?}");
        }
    }
}
