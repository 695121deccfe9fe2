//! The five founding incidents with their controls, and the other failures that can be planned for.

mod common;

use common::{json, ringwright, scenario};
use serde_json::Value;

const FIVE: [&str; 5] = [
    "leaked-groups",
    "reduce-scatter-scratch",
    "nonblocking-race",
    "graph-capture-fifo",
    "ipc-export-fails",
];

#[track_caller]
fn with(example: &str, changes: &[&str], status: i32) -> Value {
    let changes = changes.iter().flat_map(|change| ["--set", change]);
    json(&["sim", example].into_iter().chain(changes).collect::<Vec<_>>(), status)
}

/// The failure of a scenario that must end with `outcome`, at both fidelities alike.
#[track_caller]
fn failure(text: &str, outcome: &str) -> Value {
    let file = scenario(text);
    let [exact, flow] =
        ["exact", "flow"].map(|level| json(&["sim", &file, "--fidelity", level], 1));
    assert_eq!([&exact["outcome"], &flow["outcome"]], [outcome; 2], "{exact}\n{flow}");
    assert_eq!(exact["failure"]["rank"], flow["failure"]["rank"]);
    exact["failure"].clone()
}

#[track_caller]
fn completes(text: &str, changes: &[&str]) -> Value {
    with(&scenario(text), changes, 0)
}

#[track_caller]
fn assert_says(value: &Value, words: &str) {
    assert!(value.to_string().contains(words), "{value} lacks `{words}`");
}

fn number(report: &Value, field: &str) -> u64 {
    report["failure"][field].as_u64().unwrap()
}

#[test]
fn ringwright_completes_all_five() {
    let reports = FIVE.map(|example| with(example, &["library=ringwright"], 0));
    assert!(reports[0]["memory"]["library_peak_bytes"].as_u64() <= Some(128 << 20));
    assert_says(&reports[4]["warnings"], "falls back to shared host memory");
    let summary = json(&["sim", FIVE[2], "--library", "ringwright", "--seeds", "200"], 0);
    assert_eq!(summary["outcomes"]["completed"], 200);
}

#[test]
fn leaked_groups_fill_the_gpu() {
    let report = with(FIVE[0], &[], 1);
    assert_eq!(report["outcome"], "out_of_memory");
    assert_eq!(number(&report, "request_bytes"), 512 << 20);
    assert!((30..=32).contains(&number(&report, "request_number")));
    assert_says(&report["failure"]["cause"], "group alone, leaked from line 12");
    assert_says(&report["failure"]["remedies"], "Destroy groups");

    with(FIVE[0], &["workload.0.repeat.steps.1.repeat.steps.1={ destroy: alone }"], 0);
    let larger = with(FIVE[0], &["cluster.memory=24GiB"], 1);
    assert_eq!(number(&larger, "request_number"), number(&report, "request_number") + 16);
    assert_says(
        &with(FIVE[0], &["cluster.memory=32GiB"], 0)["warnings"],
        "would run out in iteration 9",
    );
}

#[test]
fn reduce_scatter_keeps_its_scratch() {
    let report = with(FIVE[1], &[], 1);
    let iteration = number(&report, "iteration");
    assert!(report["outcome"] == "out_of_memory" && (29..=31).contains(&iteration));
    with(FIVE[1], &["cluster.nodes=1"], 0);
    with(FIVE[1], &["library=oneccl-2021.13"], 0);
    let half = with(FIVE[1], &["workload.1.repeat.steps.0.reduce_scatter.size=1073741808"], 1);
    assert!(number(&half, "iteration").abs_diff(2 * iteration) <= 1);
    let short = with(FIVE[1], &["workload.1.repeat.times=10"], 0);
    assert_says(&short["warnings"], &format!("would run out in iteration {iteration}\""));
}

#[test]
fn the_launch_race_strikes_on_some_seeds() {
    let seeds =
        |change: &str, status| json(&["sim", FIVE[2], "--seeds", "200", "--set", change], status);
    let summary = seeds("nonblocking=true", 1);
    assert!((1..200).contains(&summary["outcomes"]["hang"].as_u64().unwrap()), "{summary}");
    let replayed = json(&["sim", FIVE[2], "--seed", &summary["first_failing_seed"].to_string()], 1);
    assert_says(&replayed["failure"]["cause"], "watchdog");
    assert_says(
        &replayed["failure"]["chain"],
        &format!("waits for rank {} to arrive", replayed["failure"]["rank"]),
    );
    for control in ["nonblocking=false", "library=nccl-2.25"] {
        assert_eq!(seeds(control, 0)["outcomes"]["completed"], 200);
    }
}

#[test]
fn a_capture_poisons_the_work_queue() {
    let report = with(FIVE[3], &[], 1);
    assert_eq!((&report["outcome"], number(&report, "iteration")), (&"hang".into(), 8191));
    assert_eq!(number(&with(FIVE[3], &["env.NCCL_WORK_FIFO_DEPTH=128"], 1), "iteration"), 15);

    let large = "{ all_reduce: { size: 200000, dtype: bf16 } }";
    let capture = format!("{{ capture: {{ name: large, steps: [ {large} ] }} }}");
    let controls = [
        format!("workload.1={{ repeat: {{ times: 1, steps: [ {capture}, {large} ] }} }}"),
        "workload.0.repeat.times=1".into(),
        format!("workload.2.repeat.steps.0={large}"),
        "library=nccl-2.22".into(),
    ];
    for control in controls.iter() {
        let _ = with(FIVE[3], &[control], 0);
    }
}

#[test]
fn a_failed_export_stops_rccl_at_start_up() {
    let report = with(FIVE[4], &[], 1);
    assert_eq!([&report["outcome"], &report["time_us"]], [&Value::from("error"), &0.0.into()]);
    assert_says(&report["failure"]["remedies"], "DKMS");
    with(FIVE[4], &["env.NCCL_P2P_DISABLE=1"], 0);
    let real = json(&["run", FIVE[4], "--backend", "host"], 0);
    assert_says(&real["warnings"], "invalid argument");
}

#[test]
fn broken_peer_paths_hang_nccl_and_slow_ringwright() {
    for (quirk, symptom) in
        [("acs-hang", "never finished"), ("peer-writes-dropped", "never arrived")]
    {
        let text = format!(
            "cluster: {{ preset: dgx-a100 }}\nlibrary: nccl\nquirks: [{quirk}]\nworkload: [ {{ all_reduce: {{ size: 64MiB }} }} ]"
        );
        assert_says(&failure(&text, "hang")["remedies"], "NCCL_P2P_DISABLE");
        completes(&text, &["env.NCCL_P2P_DISABLE=1"]);
        let broken = completes(&text, &["library=ringwright"]);
        let healthy = completes(&text, &["library=ringwright", "quirks=[]"]);
        assert_says(&broken["warnings"], symptom);
        assert!(broken["time_us"].as_f64().unwrap() > 5.0 * healthy["time_us"].as_f64().unwrap());
    }
}

#[test]
fn limits_stop_nccl_where_ringwright_makes_do() {
    let groups = "{ repeat: { times: 70, steps: [ { group: { name: g, size: 8 } }, { all_reduce: { size: 1GiB, group: g } } ] } }";
    let small = "{ all_reduce: { size: 64MiB } }";
    let cases = [
        (
            "gpu: rtx-2080-ti, gpus_per_node: 4, p2p: false",
            "shm: 64MB",
            "nccl-2.18",
            small,
            "/dev/shm",
        ),
        (
            "gpu: t4, gpus_per_node: 1, nodes: 2, gpudirect: false",
            "memlock: 8MiB",
            "nccl",
            small,
            "locked memory",
        ),
        ("gpu: t4, gpus_per_node: 1, nodes: 2", "bar1: 32MiB", "nccl", small, "BAR1"),
        ("gpu: h200, gpus_per_node: 8", "descriptors: 1024", "nccl", groups, "file descriptors"),
        (
            "gpu: h200, gpus_per_node: 8",
            "multicast_slots: 128",
            "nccl-2.29.7",
            groups,
            "multicast slots",
        ),
    ];
    for (cluster, limit, library, steps, resource) in cases {
        let text = format!(
            "cluster: {{ {cluster}, limits: {{ {limit} }} }}\nlibrary: {library}\nworkload: [ {steps} ]"
        );
        assert_says(
            &with(&scenario(&text), &[], 1)["failure"]["cause"],
            &format!("out of {resource}"),
        );
        completes(&text, &["cluster.limits={}"]);
        completes(&text, &["library=ringwright"]);
    }
}

#[test]
fn each_captured_launch_costs_2_mib_from_2_19_to_2_21() {
    let text = "cluster: { gpu: l40s, gpus_per_node: 2 }\nworkload:\n\
        - capture: { name: g, steps: [ { repeat: { times: 64, steps: [ { all_reduce: { size: 8KiB } } ] } } ] }";
    let captured = |changes: &[&str]| {
        let holders = completes(text, changes)["memory"]["holders"].as_array().unwrap().clone();
        holders
            .iter()
            .find(|holder| holder["purpose"] == "captured launches")
            .map(|holder| holder["bytes"].clone())
    };
    assert_eq!(captured(&["library=nccl-2.19"]), Some((128 << 20).into()));
    for changes in [
        &["library=nccl-2.18"][..],
        &["library=nccl-2.22"],
        &["library=nccl-2.19", "env.NCCL_CUMEM_ENABLE=0"],
    ] {
        assert_eq!(captured(changes), None);
    }
}

#[test]
fn a_reallocated_buffer_meets_its_stale_mapping() {
    let text = "cluster: { gpu: arc-pro-b60, gpus_per_node: 2 }\nlibrary: oneccl-2021.17\nworkload:\n\
        - repeat: { times: 5, steps: [ { alloc: { name: x, size: 1MiB } }, { all_reduce: { size: 1MiB, buffer: x } }, { free: x } ] }";
    assert_eq!(failure(text, "hang")["iteration"], 2);
    for control in [
        "env.CCL_ZE_CACHE_OPEN_IPC_HANDLES=0",
        "workload.0.repeat.steps.2=sync",
        "library=ringwright",
    ] {
        completes(text, &[control]);
    }
}

#[test]
fn a_node_without_gpudirect_slows_everyone() {
    let text = "cluster: { gpu: a100-pcie-40gb, gpus_per_node: 8, node_types: [ { nodes: 1 }, { nodes: 1 } ] }\n\
        library: nccl\nworkload: [ { all_to_all: { size: 1GiB } } ]";
    let time = |changes| completes(text, changes)["time_us"].as_f64().unwrap();
    assert!(time(&["cluster.node_types.1.gpudirect=false"]) > 1.5 * time(&[]));
}

#[test]
fn a_flap_costs_its_length_or_outlasts_the_retries() {
    let text = "cluster: { preset: dgx-h100, nodes: 2 }\nlibrary: nccl-2.21\n\
        faults: [ { link_flap: { node: 1, nic: 2, at: 200us, for: 10s } } ]\nworkload: [ { all_reduce: { size: 128MiB } } ]";
    assert_says(&failure(text, "error")["cause"], "node 1 nic2 is down for 10 s");
    for fidelity in ["exact", "flow"] {
        let report = json(
            &["sim", &scenario(text), "--set", "env.NCCL_IB_TIMEOUT=20", "--fidelity", fidelity],
            0,
        );
        assert!((report["time_us"].as_f64().unwrap() / 1e7 - 1.0).abs() < 1e-3);
    }
}

#[test]
fn a_dead_rank_is_an_error_unless_nccl_shares_its_node() {
    let text = |library: &str, nodes: u32| {
        format!(
            "cluster: {{ preset: dgx-h100, nodes: {nodes} }}\nlibrary: {library}\nfaults: [ {{ kill: {{ rank: 5, at: 2ms }} }} ]\n\
             workload: [ {{ repeat: {{ times: 100, steps: [ {{ compute: 1ms }}, {{ all_reduce: {{ size: 1MiB }} }} ] }} }} ]"
        )
    };
    for (library, nodes, outcome) in
        [("ringwright", 1, "error"), ("nccl", 1, "hang"), ("nccl", 2, "error")]
    {
        let failure = failure(&text(library, nodes), outcome);
        assert_eq!([&failure["rank"], &failure["iteration"]], [5, 2]);
        assert_says(&failure["cause"], "rank 5 has died");
    }
}

#[test]
fn the_programs_own_mistakes_are_told_in_plain_words() {
    let reduce = |keys: &str| format!("{{ all_reduce: {{ size: 1MiB, {keys} }} }}");
    let world = reduce("");
    let twin = reduce("group: twin");
    let cases = [
        (world.clone(), reduce("dtype: i32"), "mismatch", "262144 × i32"),
        (
            world.clone(),
            "sync".into(),
            "hang",
            "rank 1 has finished without taking part in all_reduce of 1 MiB on `world` (line 5)",
        ),
        (
            "{ send: { to: 1, size: 1MiB } }".into(),
            "{ send: { to: 0, size: 1MiB } }".into(),
            "hang",
            "ranks 0 and 1 each send first",
        ),
        (format!("{world}, {twin}"), format!("{twin}, {world}"), "hang", "in opposite orders"),
        ("{ group: { name: late, size: 2 } }".into(), world.clone(), "hang", "`late`"),
    ];
    for (first, second, outcome, cause) in cases {
        for library in ["ringwright", "nccl"] {
            let text = format!(
                "cluster: {{ gpu: h200, gpus_per_node: 2 }}\nlibrary: {library}\nworkload:\n- group: {{ name: twin, size: 2 }}\n\
                 - only: {{ ranks: [0], steps: [ {first} ] }}\n- only: {{ ranks: [1], steps: [ {second} ] }}"
            );
            assert_says(&failure(&text, outcome)["cause"], cause);
        }
    }
}

#[test]
fn a_chain_leads_through_other_groups_to_its_root() {
    let text = "cluster: { gpu: h200, gpus_per_node: 3 }\nworkload:\n\
        - group: { name: a, ranks: [[0, 1]] }\n- group: { name: b, ranks: [[1, 2]] }\n\
        - only: { ranks: [1], steps: [ { barrier: { group: b } } ] }\n\
        - only: { ranks: [2], steps: [ { compute: 1h } ] }\n- barrier: { group: a }\n- sync";
    let failure = failure(text, "hang");
    assert_eq!(failure["rank"], 2);
    assert_says(&failure["chain"], "rank 1 in barrier on `b` (line 5) waits for rank 2 to arrive");
    assert_says(&failure["cause"], "the deadline passed after 30 min");
}

#[test]
fn a_death_ends_the_channels_that_wait_for_the_comm_buffers_scratch() {
    for microseconds in (10..120).step_by(2) {
        let file = scenario(&format!(
            "cluster: {{ gpu: l40s, nodes: 2, gpus_per_node: 1 }}
env: {{ RINGWRIGHT_ALGORITHM: ring, RINGWRIGHT_POOL: 0, RINGWRIGHT_MAX_CHANNELS: 3 }}
faults: [ {{ kill: {{ rank: 1, at: {microseconds}us }} }} ]
workload: [ {{ repeat: {{ times: 50, steps: [ {{ all_reduce: {{ size: 24KiB }} }} ] }} }} ]"
        ));
        assert_eq!(json(&["sim", &file, "--fidelity", "exact"], 1)["outcome"], "error");
    }
}

#[test]
fn a_quick_soak_covers_every_algorithm_transport_and_fault() {
    let soak = json(&["soak", "--seeds", "2000"], 0);
    assert_eq!(soak["passed"], 2000);
    for kind in ["algorithm", "transport", "fault"] {
        assert!(
            soak["counts"][kind].as_object().unwrap().values().all(|count| count != 0),
            "{soak}"
        );
    }
}

#[test]
fn the_doctor_describes_this_machine_as_a_scenario() {
    let examination: Value =
        serde_json::from_str(&ringwright(&["doctor", "--json"]).stdout).unwrap();
    let checks = examination["checks"].as_array().unwrap();
    let shared = checks.iter().find(|check| check["name"] == "shared memory").unwrap();
    assert_eq!(shared["detail"], "8 MiB checked");
    let machine = examination["scenario"].as_str().unwrap();
    completes(&format!("{machine}workload: [ {{ all_reduce: {{ size: 1MiB }} }} ]"), &[]);
}
