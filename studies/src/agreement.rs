//! Flow fidelity, and the extrapolation of loops, against simulating everything.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use ringwright_reports::Report;
use ringwright_runner::{SimOptions, simulate_workload};
use ringwright_scenarios::Scenario;
use ringwright_sim::Fidelity;

use crate::simulate;

fn time(scenario: &Scenario, fidelity: Fidelity) -> f64 {
    let report =
        simulate(scenario, &SimOptions { fidelity: Some(fidelity), ..SimOptions::default() })
            .unwrap();
    assert!(report.is_success(), "{report}");
    report.time_us
}

const MACHINES: &[(&str, u32)] = &[
    ("preset: dgx-h100", 8),
    ("preset: dgx-1", 8),
    ("preset: aws-p4d", 8),
    ("preset: mi300x-node", 8),
    ("gpu: gh200, gpus_per_node: 4, network: { kind: slingshot }", 4),
    ("gpu: l40s, gpus_per_node: 2, network: { kind: tcp, nics_per_node: 1 }", 2),
    ("gpu: a100-pcie-40gb, gpus_per_node: 6, network: { kind: roce, nics_per_node: 2 }", 6),
    ("gpu: h200, gpus_per_node: 1, network: { topology: fat-tree, oversubscription: 3 }", 1),
];
const METHODS: &[(&str, &str)] = &[
    ("ringwright", "RINGWRIGHT_ALGORITHM: auto"),
    ("ringwright", "RINGWRIGHT_ALGORITHM: ring"),
    ("ringwright", "RINGWRIGHT_ALGORITHM: tree"),
    ("ringwright", "RINGWRIGHT_ALGORITHM: halving-doubling"),
    ("ringwright", "RINGWRIGHT_ALGORITHM: hierarchical"),
    ("nccl", ""),
    ("nccl-2.21", "NCCL_ALGO: Ring"),
    ("nccl", "NCCL_ALGO: Tree"),
    ("rccl", ""),
];
const FAULTS: &[&str] = &[
    "",
    "{ slow_link: { nic: 0, factor: 0.4 } }",
    "{ slow_link: { gpu: 0, factor: 0.3 } }",
    "{ straggler: { rank: 1, factor: 3 } }",
];
const COLLECTIVES: &[&str] = &[
    "all_reduce",
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "broadcast",
    "reduce",
    "sendrecv",
];

fn scenarios() -> impl Strategy<Value = String> {
    let choices = (
        select(MACHINES),
        select(&[1u32, 2, 3, 4, 7, 16, 32][..]),
        select(METHODS),
        select(FAULTS),
        select(COLLECTIVES),
        12..=29u32,
    );
    choices.prop_map(|((devices, gpus), nodes, (library, env), fault, collective, power)| {
        let nodes = nodes.max(2 / gpus);
        let ranks = u64::from(nodes * gpus);
        // Exact fidelity has to stay affordable.
        let size = (1u64 << power).min((4 << 30) / ranks).next_multiple_of(16 * ranks);
        format!(
            "{{ cluster: {{ {devices}, nodes: {nodes} }}, library: {library}, env: {{ {env} }}, faults: [ {fault} ], \
             workload: [ {{ compute: 5us }}, {{ {collective}: {{ size: {size} }} }} ] }}"
        )
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 150, rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 0, ..ProptestConfig::default() })]

    #[test]
    fn flow_is_within_5_percent_of_exact(text in scenarios()) {
        let scenario = ringwright_scenarios::parse(&text).unwrap();
        let error = time(&scenario, Fidelity::Flow) / time(&scenario, Fidelity::Exact) - 1.0;
        prop_assert!(error.abs() <= 0.05, "flow is off by {error}");
    }
}

#[test]
fn concurrent_collectives_share_links_in_both_fidelities() {
    let with = |steps: &str| {
        ringwright_scenarios::parse(&format!("{{ cluster: {{ preset: dgx-a100 }}, library: nccl, workload: [ {{ group: {{ name: other, size: 8 }} }}, {steps} ] }}")).unwrap()
    };
    let first = "{ all_reduce: { size: 1GiB } }";
    let both =
        with(&format!("{first}, {{ all_reduce: {{ size: 1GiB, group: other, stream: side }} }}"));
    let overlapped = with(&format!("{first}, {{ compute: {{ time: 5ms, stream: side }} }}"));
    for &fidelity in Fidelity::ALL {
        let alone = time(&with(first), fidelity);
        assert!((time(&both, fidelity) / alone - 2.0).abs() < 0.1);
        assert_eq!(time(&overlapped, fidelity), alone);
    }
}

#[test]
fn a_steady_loop_is_extrapolated_and_any_other_is_simulated_in_full() {
    let with = |times: u64, extra: &str| {
        let steps = format!("{{ compute: 50us }}, {{ all_reduce: {{ size: 64KiB }} }}, {extra}");
        ringwright_scenarios::parse(&format!("{{ cluster: {{ gpu: h200, gpus_per_node: 2 }}, workload: [ {{ repeat: {{ times: {times}, steps: [ {steps} ] }} }}, barrier ] }}")).unwrap()
    };
    let options = SimOptions { fidelity: Some(Fidelity::Exact), ..SimOptions::default() };
    let steady = with(1000, "");
    let short = simulate(&steady, &options).unwrap();
    let whole = Report::new(
        &steady,
        simulate_workload(&steady, &steady.workload, &options, Fidelity::Exact, false).unwrap(),
    );
    assert_eq!(
        (short.skipped_passes, whole.skipped_passes, short.collectives[0].calls),
        (988, 0, 1000)
    );
    assert!((short.time_us / whole.time_us - 1.0).abs() < 1e-3);
    assert_eq!(
        simulate(&with(1_000_000_000, ""), &options).unwrap().collectives[0].calls,
        1_000_000_000
    );

    let leaking = simulate(&with(1000, "{ alloc: { name: leak, size: 1GiB } }"), &options).unwrap();
    assert_eq!(leaking.failure.and_then(|failure| failure.iteration), Some(140));
    let drifting = simulate(
        &with(1000, "{ compute: { time: 1ms, stream: side } }, { wait: { for: side } }"),
        &options,
    )
    .unwrap();
    assert!((drifting.time_us / 1e6 - 1.0).abs() < 0.01);
}
