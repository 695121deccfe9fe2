//! The vendor profiles' memory against published observations, and Ringwright's against real runs.

mod common;

use common::{json, scenario};
use serde_json::Value;

const MIB: f64 = (1 << 20) as f64;

fn simulate(cluster: &str, library: &str, env: &str, workload: &str) -> Value {
    json(
        &[
            "sim",
            &scenario(&format!(
                "cluster: {{ {cluster} }}\nlibrary: {library}\nenv: {{ {env} }}\nworkload: [ {workload} ]"
            )),
        ],
        0,
    )
}

fn holders<'a>(report: &'a Value, purpose: &'a str) -> impl Iterator<Item = &'a Value> {
    report["memory"]["holders"]
        .as_array()
        .unwrap()
        .iter()
        .filter(move |holder| holder["purpose"] == purpose)
}

fn held(report: &Value, purpose: &str) -> u64 {
    holders(report, purpose).map(|holder| holder["bytes"].as_u64().unwrap()).sum()
}

fn library_mib(report: &Value) -> f64 {
    report["memory"]["library_peak_bytes"].as_f64().unwrap() / MIB
}

#[track_caller]
fn assert_within(share: f64, predicted: f64, observed: f64) {
    assert!((predicted - observed).abs() <= share * observed, "{predicted} is not {observed}");
}

/// NVIDIA/nccl issue 964. Its rank 0 is an end of the tree's chain, so other GPUs hold more.
#[test]
fn a100_groups_on_nccl_2_18() {
    for (ranks, observed) in [(2, 544.0), (3, 688.0), (4, 688.0)] {
        let ballast =
            "{ only: { ranks: [0], steps: [ { alloc: { name: ballast, size: 1GiB } } ] } }";
        let report = simulate(
            &format!("gpu: a100-sxm-40gb, gpus_per_node: {ranks}"),
            "nccl-2.18",
            "",
            ballast,
        );
        assert_eq!(report["memory"]["device"], 0);
        assert_within(0.02, library_mib(&report), observed);
    }
}

/// NVIDIA/nccl issue 2363 and pull request 2366.
#[test]
fn connecting_eagerly_costs_one_rank_a_512_mib_block() {
    let eager =
        simulate("gpu: b300, gpus_per_node: 1", "nccl-2.28.9", "NCCL_RUNTIME_CONNECT: 0", "");
    assert_eq!(held(&eager, "network send pool"), 536_870_912);
    assert!(holders(&eager, "network send pool").all(|pool| pool["allocations"] == 1));
    let on_3090 = |env| library_mib(&simulate("gpu: rtx-3090, gpus_per_node: 1", "nccl", env, ""));
    assert_within(0.02, on_3090("NCCL_RUNTIME_CONNECT: 0") - on_3090(""), 996.0 - 484.0);
}

/// sgl-project/sglang pull request 30908: suspending releases connections and channel metadata.
#[test]
fn what_suspending_releases_on_eight_gb200() {
    let report = simulate(
        "preset: gb200-nvl72, nodes: 2",
        "nccl-2.30.4",
        "",
        "{ all_gather: { size: 64MiB } }",
    );
    assert_within(
        0.02,
        (held(&report, "ring connections") + held(&report, "channel metadata")) as f64 / MIB,
        576.0,
    );
}

/// NVIDIA/nccl issue 1453.
#[test]
fn nvls_buffers_on_eight_h100() {
    let report = simulate("preset: dgx-h100", "nccl-2.22", "", "{ all_reduce: { size: 1GiB } }");
    assert_eq!(
        (held(&report, "NVLS buffers"), &report["collectives"][0]["algorithm"]),
        (268_435_456, &"NVLS".into())
    );
}

/// NVIDIA/nccl issues 342 and 525.
#[test]
fn shared_memory_segments_without_p2p() {
    let report = simulate(
        "gpu: t4, gpus_per_node: 2",
        "nccl",
        "NCCL_P2P_DISABLE: 1",
        "{ all_reduce: { size: 1MiB } }",
    );
    let connections = holders(&report, "ring connections").next().unwrap();
    // Two channels, each with a segment to receive in and a control block to send with.
    assert_eq!([&connections["allocations"], &connections["bytes"]], [4, 2 * (9_637_888 + 4096)]);
    assert_eq!(connections["on_host"], true);
}

/// NVIDIA/nccl issue 1685 logs 32 channels for each peer, in blocks of 10 and 2 MiB.
#[test]
fn algorithms_connect_at_their_first_use() {
    let after =
        |env, workload| library_mib(&simulate("preset: dgx-h100", "nccl-2.27", env, workload));
    let all_to_all = "{ all_to_all: { size: 8MiB } }";
    assert_eq!(
        [after("", ""), after("", "{ all_gather: { size: 8MiB } }"), after("", all_to_all)],
        [246.0, 534.0, 246.0 + 7.0 * 32.0 * 12.0]
    );
    assert_eq!(
        after("NCCL_MAX_P2P_NCHANNELS: 4, NCCL_NVLS_ENABLE: 0", all_to_all),
        24.0 * 6.0 + 4.0 + 7.0 * 4.0 * 12.0
    );
    assert_eq!(after("NCCL_MIN_NCHANNELS: 64, NCCL_NVLS_ENABLE: 0", ""), 388.0);
}

#[test]
fn a_lazy_connection_runs_out_of_memory_in_the_call_that_needs_it() {
    let file = scenario(
        "cluster: { preset: dgx-h100 }\nlibrary: nccl\nworkload:\n- alloc: { name: model, size: 79484MiB }\n- all_gather: { size: 8MiB }\n- all_to_all: { size: 8MiB }",
    );
    let report = json(&["sim", &file], 1);
    assert_eq!(
        [&report["outcome"], &report["failure"]["line"]],
        [&Value::from("out_of_memory"), &6.into()]
    );
    assert_eq!(report["failure"]["request_bytes"], 10 << 20);
    assert_eq!(json(&["sim", &file, "--library", "ringwright"], 0)["outcome"], "completed");
}

/// Measured with NCCL 2.32.7 on an H200, as docs/accuracy.md describes.
#[test]
fn ranks_that_share_an_h200() {
    let settings = [
        ("", [389.0, 1157.0, 581.1, 293.1]),
        ("NCCL_MAX_NCHANNELS: 6, NCCL_BUFFSIZE: 16MiB", [41.0, 185.0, 185.1, 185.1]),
        ("NCCL_RUNTIME_CONNECT: 0", [901.0, 1669.0, 1125.1, 589.1]),
        ("NCCL_CUMEM_ENABLE: 0", [513.0, 1281.0, 929.3, 489.3]),
    ];
    for (setting, measured) in settings {
        for (ranks, observed) in [1u32, 2, 4, 8].into_iter().zip(measured) {
            let cluster = format!("gpu: h200, gpus_per_node: 1, ranks_per_gpu: {ranks}");
            let env = format!("NCCL_MAX_CTAS: {}, {setting}", (128 / ranks).min(64));
            let report = simulate(&cluster, "nccl-2.32.7", &env, "{ all_reduce: { size: 16MiB } }");
            println!("{ranks} ranks, {env}: {} MiB", library_mib(&report) / f64::from(ranks));
            assert_within(0.05, library_mib(&report) / f64::from(ranks), observed);
        }
    }
}

/// The figures are the ledger of `run tensor-parallel --backend cuda` on an H200.
#[test]
fn the_simulated_ledger_is_that_of_the_real_run() {
    let shared = "cluster={ gpu: h200, gpus_per_node: 1, ranks_per_gpu: 8 }";
    let report =
        json(&["sim", "tensor-parallel", "--set", shared, "--set", "launch=thread-per-gpu"], 0);
    let bytes = |purpose| holders(&report, purpose).map(|each| each["bytes"].clone()).collect();
    let held: [Vec<Value>; 2] = ["staging pool", "arena"].map(bytes);
    assert_eq!(held, [&[67_108_864][..], &[7_660_544, 8_090_624, 7_911_424]]);
}
