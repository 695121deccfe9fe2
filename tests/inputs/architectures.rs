//! Models' configs as they are published.

use serde_json::{Value, json};

use crate::common::{json as report, ringwright, scenario};

/// The report of serving the model on one GPU that has room for any.
fn served(model: &Value, keys: &str) -> Value {
    let file = scenario(&format!(
        "cluster: {{ gpu: h100-sxm, gpus_per_node: 1, memory: 8TiB }}\n\
         workload: [ inference: {{ model: {model}, max_batch: 1, max_tokens: 16, {keys} }} ]"
    ));
    report(&["sim", &file], 0)
}

fn figure(report: &Value, key: &str) -> u64 {
    report["inference"][key].as_u64().unwrap()
}

fn small(changes: Value) -> Value {
    let mut config = json!({
        "model_type": "llama", "hidden_size": 1024, "num_hidden_layers": 8, "vocab_size": 1000,
        "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128,
        "intermediate_size": 4096,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

#[test]
fn parameters_are_within_a_hundredth_of_what_transformers_builds() {
    let mut misses = Vec::new();
    for line in include_str!("model_types.jsonl").lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        let report = served(&case["config"], "");
        let ratio = figure(&report, "parameters") as f64 / case["parameters"].as_f64().unwrap();
        if (ratio - 1.0).abs() > 0.01 {
            misses.push(format!("{ratio} for {line}"));
        }
    }
    assert!(misses.is_empty(), "{misses:#?}");
}

#[test]
fn presets_have_their_published_billions() {
    for (name, billions) in [
        ("qwen3-30b-a3b", 30.5),
        ("qwen3-235b-a22b", 235.0),
        ("gpt-oss-20b", 20.9),
        ("gpt-oss-120b", 116.8),
        ("llama-4-scout", 107.8),
        ("llama-4-maverick", 400.0),
        ("kimi-k2", 1026.0),
    ] {
        let report = served(&json!(name), "");
        let ratio = figure(&report, "parameters") as f64 / 1e9 / billions;
        assert!((ratio - 1.0).abs() < 0.003, "{name}: {ratio}");
        assert_eq!(report["warnings"], json!([]), "{name}");
    }
}

#[test]
fn quantised_weights_take_their_bits() {
    const ATTENTION: u64 = 8 * (2 * 1024 * (1024 + 256) + 2 * 1024);
    const FEED_FORWARD: u64 = 8 * 3 * 1024 * 4096;
    let peak = |model: &Value, keys| served(model, keys)["memory"]["peak_bytes"].as_f64().unwrap();
    let assert_saves = |model: Value, keys, parameters: u64, bits: f64| {
        let saved = peak(&model, "weight_dtype: bf16") - peak(&model, keys);
        let expected = parameters as f64 * (16.0 - bits) / 8.0;
        // Allocations are rounded up to 2 MiB.
        assert!((saved - expected).abs() <= f64::from(2 << 20), "{saved} for {model}");
    };
    let groups =
        json!({ "group_0": { "weights": { "num_bits": 4, "type": "float", "group_size": 16 } } });
    for (scheme, bits) in [
        (json!({ "quant_method": "fp8" }), 8.0),
        (json!({ "quant_method": "awq", "bits": 4, "group_size": 32 }), 4.5),
        (json!({ "quant_method": "gptq", "bits": 8, "group_size": -1 }), 8.0),
        (json!({ "quant_method": "bitsandbytes", "load_in_4bit": true }), 4.5),
        (json!({ "quant_method": "compressed-tensors", "config_groups": groups }), 4.5),
    ] {
        let model = small(json!({ "quantization_config": scheme }));
        assert_saves(model, "", ATTENTION + FEED_FORWARD, bits);
    }
    assert_saves(small(json!({})), "weight_dtype: mxfp4", ATTENTION + FEED_FORWARD, 4.25);
    let scheme = json!({ "quant_method": "fp8", "ignore": ["re:.*self_attn.*"] });
    let mixture =
        json!({ "num_experts": 4, "num_experts_per_tok": 1, "quantization_config": scheme });
    assert_saves(small(mixture), "", 4 * FEED_FORWARD, 8.0);
}

#[test]
fn only_layers_with_attention_have_a_kv_cache() {
    let each_token =
        |report: &Value| figure(report, "kv_cache_bytes") / figure(report, "kv_cache_tokens");
    assert_eq!(each_token(&served(&small(json!({})), "")), 8 * 1024);
    assert_eq!(each_token(&served(&small(json!({})), "kv_dtype: fp8")), 8 * 512);
    let hybrid = served(&small(json!({ "model_type": "qwen3_next" })), "");
    assert_eq!(each_token(&hybrid), 2 * 1024);
    let state = 32 * 128 * 128 + 3 * 8192;
    assert_eq!(figure(&hybrid, "state_bytes"), 6 * 2 * state);
}

#[test]
fn a_sliding_window_saves_the_arithmetic_outside_it() {
    let step = |window: Value| {
        let model = small(json!({ "sliding_window": window }));
        let file = scenario(&format!(
            "cluster: {{ gpu: h100-sxm, gpus_per_node: 1 }}\n\
             workload: [ training: {{ model: {model}, seq_len: 16384, recompute: none }} ]"
        ));
        report(&["sim", &file], 0)["training"]["step_time_us"].as_f64().unwrap()
    };
    let all = step(Value::Null);
    assert_eq!(step(json!(16384)), all);
    // A token attends to 8,192 others on average, and to 6,144 or 3,584 with these windows.
    let ratio = (all - step(json!(4096))) / (all - step(json!(8192)));
    assert!((ratio - 4608.0 / 2048.0).abs() < 1e-3, "{ratio}");
}

#[test]
fn what_is_not_understood_is_said() {
    for (changes, warning) in [
        (json!({ "model_type": "new_net" }), "`new_net` is not known"),
        (json!({ "layer_types": vec!["conv"; 8] }), "`conv` layers count as full attention"),
        (json!({ "quantization_config": { "quant_method": "vq" } }), "`vq` is not known"),
        (json!({ "vision_config": {} }), "only the language model"),
    ] {
        let report = served(&small(changes), "");
        let warnings = report["warnings"].as_array().unwrap();
        assert_eq!(warnings.len(), 1, "{warnings:?}");
        assert!(warnings[0].as_str().unwrap().contains(warning), "{warnings:?}");
    }
    let short = format!("inference.model={}", small(json!({ "layer_types": ["full_attention"] })));
    let output = ringwright(&["sim", "llama-serving", "--set", &short]);
    assert_eq!(output.status, Some(2));
    assert!(output.stderr.contains("the model has more"), "{}", output.stderr);
}
