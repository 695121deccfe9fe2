//! Fabrics, irregular nodes, and the limit that a report names.

use crate::common::{json, ringwright, scenario};
use crate::{GIGABYTE, limit, simulate, time};

const ALL_TO_ALL: &str = "workload: [ all_to_all: { size: 1GiB } ]";
const RING: &str = "env: { NCCL_ALGO: Ring }\nworkload: [ all_reduce: { size: 1GiB } ]";

fn on_nccl(cluster: &str, rest: &str) -> String {
    format!("cluster: {{ {cluster} }}\nlibrary: nccl\n{rest}")
}

/// Eight nodes of four GPUs, two under each leaf.
fn on_fabric(network: &str, rest: &str) -> String {
    on_nccl(
        &format!(
            "gpu: h100, gpus_per_node: 4, nodes: 8, network: {{ nodes_per_leaf: 2, {network} }}"
        ),
        rest,
    )
}

fn bandwidth(text: &str) -> f64 {
    simulate(text)["collectives"][0]["busbw_gbs"].as_f64().unwrap()
}

#[track_caller]
fn assert_near(value: f64, expected: f64) {
    assert!((value / expected - 1.0).abs() < 0.1, "{value}, not {expected}");
}

#[test]
fn nvlink_domains_are_joined_by_the_network() {
    let workload = "workload: [ all_to_all: { size: 720MiB } ]";
    let racks =
        |nodes| simulate(&on_nccl(&format!("preset: gb200-nvl72, nodes: {nodes}"), workload));
    assert!(limit(&racks(18)).1.contains("links"));
    let report = racks(20);
    assert!(report["hardware"].as_str().unwrap().contains("domains of 18 nodes"));
    // Each GPU of the small domain sends nine tenths of its bytes through its NIC.
    assert_near(report["time_us"].as_f64().unwrap(), 0.9 * 755.0 / 49e-3);
    let ring = |size| {
        bandwidth(&on_nccl(&format!("preset: gb200-nvl72, nodes: 8, nvlink_nodes: {size}"), RING))
    };
    assert!(ring(1) < 200.0 && ring(4) > 2.0 * ring(1));
}

#[test]
fn each_tier_has_its_own_ratio_and_is_named() {
    let with =
        |ratios: &str| simulate(&on_fabric(&format!("nodes_per_pod: 4, {ratios}"), ALL_TO_ALL));
    assert!(limit(&with("oversubscription: 4")).1.starts_with("leaf"));
    let tapered = with("oversubscription: 2, pod_oversubscription: 4");
    assert!(limit(&tapered).1.starts_with("pod"));
    // Half of all bytes leave a pod, at an eighth of the NICs' rate.
    assert_near(tapered["time_us"].as_f64().unwrap(), 0.5 * 1073.74 * 8.0 / (0.9 * 49e-3));
    let error = ringwright(&["sim", &scenario(&on_fabric("nodes_per_pod: 3", ""))]).error_text();
    assert!(error.contains("whole leaves"), "{error}");
}

#[test]
fn placement_collisions_and_faulty_uplinks_cost_time() {
    let ring = |network: &str, faults: &str| {
        time(&on_fabric(network, &format!("faults: [ {faults} ]\n{RING}")))
    };
    let compact = ring("oversubscription: 2", "");
    assert_near(compact, ring("oversubscription: 1", ""));
    assert!(ring("oversubscription: 2, placement: scattered", "") > 1.5 * compact);
    assert!(ring("oversubscription: 2, topology: fat-tree, routing: ecmp", "") > 1.3 * compact);
    let tree = "oversubscription: 2, topology: fat-tree";
    assert_near(ring(tree, "lost_link: { leaf: 1, count: 2 }"), 2.0 * compact);
    assert_near(ring(tree, "slow_link: { leaf: 1, count: 4, factor: 0.25 }"), 4.0 * compact);
    let cut_off = scenario(&on_fabric(tree, "faults: [ lost_link: { leaf: 1, count: 4 } ]"));
    assert!(ringwright(&["sim", &cut_off]).error_text().contains("one must be left"));
    let dragonfly = |routing| {
        ring(
            &format!(
                "topology: dragonfly, nodes_per_pod: 2, oversubscription: 2, routing: {routing}"
            ),
            "",
        )
    };
    assert!(dragonfly("ecmp") > 2.0 * dragonfly("adaptive"));
}

#[test]
fn pxn_keeps_sends_on_their_rails_and_sharp_halves_an_all_reduce() {
    let cluster = "gpu: h100, gpus_per_node: 8, nodes: 4, network: { nodes_per_leaf: 4, oversubscription: 4 }";
    let without_pxn = format!("env: {{ NCCL_PXN_DISABLE: 1 }}\n{ALL_TO_ALL}");
    assert!(time(&on_nccl(cluster, &without_pxn)) > 3.0 * time(&on_nccl(cluster, ALL_TO_ALL)));
    assert_near(
        time(&on_fabric("topology: rail-only", ALL_TO_ALL)),
        time(&on_fabric("", ALL_TO_ALL)),
    );
    assert!(
        simulate(&on_fabric("topology: rail-only", &without_pxn))["warnings"]
            .to_string()
            .contains("would fail")
    );
    let sharp = simulate(&on_fabric(
        "sharp: true",
        &format!("env: {{ NCCL_COLLNET_ENABLE: 1 }}\n{GIGABYTE}"),
    ));
    assert_eq!(sharp["collectives"][0]["algorithm"], "CollNetDirect");
    assert!(sharp["time_us"].as_f64().unwrap() < 0.7 * time(&on_fabric("", RING)));
    for variable in
        ["NCCL_ALGO: CollnetDirect", "NCCL_COLLNET_ENABLE: 1", "NCCL_ALGO: 'allreduce:tree'"]
    {
        let report = simulate(&on_fabric("", &format!("env: {{ {variable} }}")));
        assert!(report["warnings"][0].as_str().unwrap().starts_with(&variable[..9]), "{variable}");
    }
}

#[test]
fn the_p2p_level_decides_which_gpus_reach_each_other() {
    let with = |cluster: &str, level: &str| {
        on_nccl(cluster, &format!("env: {{ NCCL_P2P_LEVEL: {level} }}\n{GIGABYTE}"))
    };
    let cards = "gpu: l40s, gpus_per_node: 4, interconnect: pcie-switch";
    for (level, status) in [("NVL", 0), ("PIX", 1)] {
        json(&["sim", &scenario(&format!("quirks: [acs-hang]\n{}", with(cards, level)))], status);
    }
    assert_eq!(time(&with("preset: dgx-a100", "NVL")), time(&with("preset: dgx-a100", "SYS")));
    assert!(time(&with("preset: dgx-a100", "LOC")) > 4.0 * time(&with("preset: dgx-a100", "NVL")));
}

#[test]
fn children_that_share_resources_take_less_memory() {
    let child = |shares: u32| {
        let steps = "all_reduce: { size: 1GiB }, group: { name: child, size: 8 }, all_reduce: { size: 1GiB, group: child }";
        let rest =
            format!("env: {{ NCCL_COMM_SPLIT_SHARE_RESOURCES: {shares} }}\nworkload: [ {steps} ]");
        simulate(&on_nccl("preset: dgx-a100", &rest))["communicators"][1]["bytes"].as_u64().unwrap()
    };
    assert!(child(1) > 0 && 3 * child(1) < child(0));
}

#[test]
fn rings_use_all_links_of_a_node_and_only_those_between_their_members() {
    let by_links = |gpus: u32, links: &[(String, String, u32)]| {
        let link = |(a, b, rate): &(String, String, u32)| {
            format!("{{ between: [{a}, {b}], speed: {rate}GB/s }}")
        };
        let links = Vec::from_iter(links.iter().map(link)).join(", ");
        bandwidth(&on_nccl(&format!("gpu: v100, gpus_per_node: {gpus}, links: [ {links} ]"), RING))
    };
    let gpu = |number: u32| format!("gpu{number}");
    // Each pair of neighbours has two links, which are listed one by one.
    let circle = Vec::from_iter((0..10).map(|at| (gpu(at % 5), gpu((at + 1) % 5), 20)));
    assert_near(by_links(5, &circle), 80.0);
    let switches = Vec::from_iter((0..12).map(|at| (gpu(at % 4), format!("switch{}", at / 4), 30)));
    assert_near(by_links(4, &switches), 90.0);
    assert_near(bandwidth(&on_nccl("preset: dgx-1", RING)), 134.0);
    assert_near(bandwidth(&on_nccl("gpu: mi300x, gpus_per_node: 3", RING)), 2.0 * 316.0 / 7.0);
    let pair = "workload: [ group: { name: pair, size: 2, stride: 4 }, all_reduce: { size: 1GiB, group: pair } ]";
    assert_near(bandwidth(&on_nccl("preset: mi300x-node", pair)), 316.0 / 7.0);
}

#[test]
fn the_limit_is_a_late_rank_or_a_link_that_other_calls_share() {
    let late =
        "workload: [ only: { ranks: [3], steps: [ compute: 5ms ] }, all_gather: { size: 8MiB } ]";
    let rivals = "workload: [ group: { name: other, size: 32 }, all_to_all: { size: 256MiB }, \
                  all_to_all: { size: 256MiB, group: other, stream: side } ]";
    for fidelity in ["exact", "flow"] {
        let bottleneck = |text: &str| {
            json(&["sim", &scenario(text), "--fidelity", fidelity], 0)["collectives"][0]["bottleneck"].clone()
        };
        let waiting = bottleneck(&on_nccl("preset: dgx-a100", late));
        assert_eq!(
            (waiting["limit"].as_str(), waiting["rank"].as_u64()),
            (Some("late_rank"), Some(3))
        );
        let shared = bottleneck(&on_fabric("oversubscription: 4", rivals));
        assert!(shared["limit"] == "link" && shared["shared"] == true, "{shared}");
        assert!(shared["link"].as_str().unwrap().starts_with("leaf"), "{shared}");
        assert_eq!(bottleneck(&on_fabric("oversubscription: 4", ALL_TO_ALL))["shared"], false);
    }
}
