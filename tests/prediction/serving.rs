//! What a server's latency and throughput must obey.

use serde_json::Value;

use crate::common::{File, json, ringwright, scenario};

fn server(gpus: u32, keys: &str) -> File {
    let (nodes, each) = if gpus > 8 { (gpus / 8, 8) } else { (1, gpus) };
    scenario(&format!(
        "cluster: {{ gpu: h100-sxm, gpus_per_node: {each}, nodes: {nodes} }}\nlibrary: nccl\n\
         workload: [ inference: {{ {keys} }} ]"
    ))
}

fn figures(gpus: u32, keys: &str) -> Value {
    json(&["sim", &server(gpus, keys)], 0)["inference"].take()
}

fn number(figures: &Value, key: &str) -> f64 {
    figures[key].as_f64().unwrap()
}

#[test]
fn one_request_is_bound_by_arithmetic_and_then_by_reading_the_weights() {
    let alone = figures(1, "model: llama-3-8b, concurrency: 1, input_len: 4096, output_len: 101");
    let multiplying_us = 2.0 * 7e9 * 4096.0 / 989e12 * 1e6;
    let reading_us = 2.0 * 7.5e9 / 3000e9 * 1e6;
    assert!((1.3..2.2).contains(&(number(&alone, "ttft_us") / multiplying_us)), "{alone}");
    assert!((1.0..1.6).contains(&(number(&alone, "tpot_us") / reading_us)), "{alone}");
    let latency = number(&alone, "ttft_us") + 100.0 * number(&alone, "tpot_us");
    assert!((number(&alone, "request_latency_us") / latency - 1.0).abs() < 1e-9);
}

/// Little's law: the requests under way are the rate of requests times their latency.
#[test]
fn throughput_and_latency_agree_in_every_layout() {
    for (gpus, keys) in [
        (1, "model: llama-3-8b"),
        (8, "model: llama-3-8b, tp: 2"),
        (8, "model: llama-3-70b, tp: 4, pp: 2"),
        (8, "model: qwen3-30b-a3b, ep: 8"),
        (16, "model: qwen3-30b-a3b, tp: 16, ep: 16, attention_dp: true"),
        (16, "model: llama-3-70b, tp: 8, prefill: { gpus: 8, tp: 4 }"),
    ] {
        let served = figures(gpus, &format!("{keys}, concurrency: 64, output_len: 200"));
        let rate = number(&served, "output_tokens_per_second") / 200.0;
        let under_way = rate * number(&served, "request_latency_us") / 1e6;
        assert!((58.0..64.01).contains(&under_way), "{keys}: {under_way}");
    }
}

#[test]
fn requests_beyond_the_kv_cache_wait() {
    let keys = "model: llama-3-8b, framework: trtllm, input_len: 8000, output_len: 2000";
    let full = figures(1, keys);
    let fitting = (number(&full, "kv_cache_tokens") / 10_000.0).floor();
    assert_eq!([number(&full, "concurrency"), number(&full, "max_concurrency")], [fitting; 2]);
    let crowded = figures(1, &format!("{keys}, concurrency: {}", 2.0 * fitting));
    let ratio = |key| number(&crowded, key) / number(&full, key);
    assert!(ratio("ttft_us") > 10.0 && (ratio("output_tokens_per_second") - 1.0).abs() < 0.1);

    let report = json(&["sim", &server(1, "model: llama-3-8b, input_len: 1000000")], 0);
    assert!(report["warnings"].to_string().contains("no room for one request"));
    assert!(report["inference"]["ttft_us"].is_null());
}

#[test]
fn a_pool_for_prefills_steadies_decoding_and_pays_for_the_transfer() {
    let keys = "model: llama-3-70b, tp: 8, input_len: 8000, output_len: 500";
    let apart = format!("{keys}, prefill: {{ gpus: 8 }}");
    let tpot =
        |gpus, keys: &str| number(&figures(gpus, &format!("{keys}, concurrency: 32")), "tpot_us");
    assert!(tpot(16, &apart) < 0.7 * tpot(8, keys));

    let alone = server(16, &format!("{apart}, concurrency: 1"));
    let ttft = |speed: &str| {
        let speed = format!("cluster.network.speed={speed}");
        number(&json(&["sim", &alone, "--set", &speed], 0)["inference"], "ttft_us")
    };
    // A rank sends one head's keys and values of 80 layers.
    let bits = 8000.0 * 80.0 * 2.0 * 128.0 * 16.0;
    let added_us = ttft("10Gb/s") - ttft("20Gb/s");
    assert!((added_us / (bits / 20e9 * 1e6) - 1.0).abs() < 0.15, "{added_us}");
}

#[test]
fn a_plan_finds_the_most_throughput_within_the_latency_limits() {
    let server = server(8, "model: llama-3-70b, weight_dtype: fp8, max_batch: 64");
    let limit = ["--set", "expect.max_tpot=18ms"];
    let plan = json(&[&["plan", &server][..], &limit].concat(), 0);
    let layouts = plan["layouts"].as_array().unwrap();
    assert!(layouts.len() > 1 && layouts.iter().all(|each| number(each, "tpot_us") <= 18_000.0));
    assert!(layouts.is_sorted_by_key(|each| -number(each, "output_tokens_per_second")));
    let changes =
        ["tp", "pp", "concurrency"].map(|key| format!("--set=inference.{key}={}", layouts[0][key]));
    let changes = changes.each_ref().map(String::as_str);
    let report = json(&[&["sim", &server][..], &limit, &changes].concat(), 0);
    assert_eq!(report["inference"]["tpot_us"], layouts[0]["tpot_us"]);

    let strict = ["--set", "expect.max_tpot=1ms"];
    assert!(
        ringwright(&[&["plan", &server][..], &strict].concat()).stdout.contains("No layout keeps")
    );
    let report = json(&[&["sim", &server][..], &strict].concat(), 1);
    assert!(report["breaches"][0].as_str().unwrap().starts_with("max_tpot is 1 ms"));
}
