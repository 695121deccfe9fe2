//! The same diagnosis and the same stragglers in simulation.

use serde_json::{Value, json};

use crate::common::{json, scenario};

const LIBRARIES: [&str; 2] = ["nccl", "ringwright"];
const STEP: &str =
    "compute: 4ms, all_reduce: { size: 1MiB, group: near }, all_reduce: { size: 1MiB, group: far }";

fn simulate(library: &str, faults: &str, steps: &str, status: i32) -> Value {
    let text = format!(
        "{{ cluster: {{ gpu: h100, gpus_per_node: 4, nodes: 4 }}, library: {library}, faults: [{faults}], \
         workload: [ group: {{ name: near, size: 4 }}, group: {{ name: far, stride: 4 }}, {steps} ] }}"
    );
    json(&["sim", &scenario(&text)], status)
}

#[test]
fn the_rank_with_a_call_too_many_is_named_and_not_those_that_agree() {
    let steps = format!(
        "only: {{ ranks: [9], steps: [ all_reduce: {{ size: 1MiB, group: far }} ] }}, {STEP}"
    );
    for library in LIBRARIES {
        let failure = &simulate(library, "", &steps, 1)["failure"];
        assert_eq!(json!([failure["rank"], failure["ranks"]]), json!([9, [9]]), "{failure:#}");
    }
}

#[test]
fn in_a_circle_of_waits_the_rank_in_the_rarest_call_is_named() {
    let steps =
        format!("only: {{ ranks: [9], steps: [ all_reduce: {{ size: 1MiB }} ] }}, {STEP}, {STEP}");
    let failure = &simulate("nccl", "", &steps, 1)["failure"];
    assert_eq!(json!([failure["kind"], failure["ranks"]]), json!(["deadlock", [9]]), "{failure:#}");
}

#[test]
fn all_ranks_that_leave_a_call_out_are_named() {
    let ranks = Vec::from_iter((0..16).filter(|rank| ![3, 10].contains(rank)));
    let steps = format!("only: {{ ranks: {ranks:?}, steps: [ all_reduce: {{ size: 1MiB }} ] }}");
    assert_eq!(simulate("nccl", "", &steps, 1)["failure"]["ranks"], json!([3, 10]));
}

#[test]
fn stragglers_come_worst_first_and_without_their_victims() {
    let faults = "straggler: { rank: 6, factor: 1.2 }, straggler: { rank: 13, factor: 1.5 }";
    let steps = format!("repeat: {{ times: 8, steps: [{STEP}] }}");
    for library in LIBRARIES {
        let report = simulate(library, faults, &steps, 0);
        let stragglers = report["stragglers"].as_array().unwrap();
        assert_eq!(
            Value::from_iter(stragglers.iter().map(|each| each["rank"].clone())),
            json!([13, 6])
        );
        let delay_us = stragglers[0]["delay_us"].as_f64().unwrap();
        assert!((delay_us / (8.0 * 2000.0) - 1.0).abs() < 0.05, "{delay_us}");
        assert_eq!(simulate(library, "", &steps, 0)["stragglers"], json!([]));
    }
}
