//! The JSON Schema of scenarios. It checks keys and shapes, and suggests names; values are the reader's.

use ringwright_sim::catalogue::Interconnect;
use ringwright_sim::fabric::{Layout, LoadBalancing, Placement};
use ringwright_sim::quirks::Quirk;
use ringwright_types::Limit;
use ringwright_types::operation::{Collective, DataType, ReduceOp};
use ringwright_workloads::model::inference::Server;
use ringwright_workloads::model::training::{ContextMethod, Dispatch, Framework, Schedule};
use ringwright_workloads::model::{AttentionKernel, Precision};
use serde_json::{Map, Value, json};

use super::workload::{CONTROL_STEPS, TRANSFERS};
use super::{architecture, cluster, inference};
use crate::LaunchMode;
use crate::document::Node;
use crate::keys;

fn scalar() -> Value {
    json!({ "type": ["string", "number", "boolean"] })
}

fn suggested(names: impl IntoIterator<Item = impl ToString>) -> Value {
    let names: Vec<_> = names.into_iter().map(|name| name.to_string()).collect();
    json!({ "type": "string", "examples": names })
}

fn names(presets: Vec<(String, Node)>) -> Value {
    suggested(presets.into_iter().map(|preset| preset.0))
}

fn list(items: Value) -> Value {
    json!({ "type": "array", "items": items })
}

fn either(first: Value, second: Value) -> Value {
    json!({ "anyOf": [first, second] })
}

fn object(keys: &[&str], value: fn(&str) -> Value) -> Value {
    let properties: Map<_, _> = keys.iter().map(|&key| (key.into(), value(key))).collect();
    json!({ "type": "object", "properties": properties, "additionalProperties": false })
}

fn map(keys: &[&str]) -> Value {
    object(keys, field)
}

/// Outside steps and faults, a key means the same wherever it stands.
fn field(key: &str) -> Value {
    match key {
        "cluster" => map(&keys::of_cluster()),
        "node_types" => list(map(&[keys::NODE, &["nics_per_node"]].concat())),
        "network" => map(keys::NETWORK),
        "links" => list(map(keys::LINK)),
        "prefill" => map(keys::PREFILL),
        "schedule" => suggested(Schedule::ALL),
        "precision" => suggested(Precision::ALL),
        "attention" => suggested(AttentionKernel::ALL),
        "cp_method" => suggested(ContextMethod::ALL),
        "expert_dispatch" => suggested(Dispatch::ALL),
        "framework" => {
            let training = Framework::ALL.iter().map(|each| each.name());
            suggested(training.chain(Server::ALL.iter().map(|each| each.name())))
        }
        "between" | "uniform" | "stage_layers" => list(scalar()),
        "limits" => map(&Limit::ALL.iter().map(|limit| limit.name()).collect::<Vec<_>>()),
        "env" => json!({ "type": "object", "additionalProperties": scalar() }),
        "expect" => map(keys::EXPECT),
        "faults" => list(object(keys::FAULT, fault)),
        "normal" => map(keys::NORMAL),
        "lognormal" => map(keys::LOGNORMAL),
        "workload" => {
            json!({ "type": ["array", "null"], "items": { "$ref": "#/definitions/step" } })
        }
        "steps" => list(json!({ "$ref": "#/definitions/step" })),
        "ranks" => list(either(scalar(), list(scalar()))),
        "model" => either(names(architecture::presets()), json!({ "type": "object" })),
        "preset" => names(cluster::presets()),
        "quirks" => list(suggested(Quirk::ALL)),
        "launch" => suggested(LaunchMode::ALL),
        "interconnect" => suggested(Interconnect::ALL),
        "topology" => suggested(Layout::ALL),
        "routing" => suggested(LoadBalancing::ALL),
        "placement" => suggested(Placement::ALL),
        "nodes_per_leaf" | "nodes_per_pod" => either(scalar(), list(scalar())),
        "dtype" | "grad_dtype" | "kv_dtype" => suggested(DataType::ALL),
        "weight_dtype" => {
            let plain = DataType::ALL.iter().map(|data_type| data_type.name());
            suggested(plain.chain(inference::FOUR_BIT_FORMATS.map(|format| format.0)))
        }
        "op" => suggested(ReduceOp::ALL),
        _ => scalar(),
    }
}

fn fault(kind: &str) -> Value {
    let keys = match kind {
        "slow_link" => keys::SLOW_LINK,
        "lost_link" => keys::LOST_LINK,
        "link_flap" => keys::LINK_FLAP,
        "straggler" => &["rank", "probability", "factor"],
        "kill" => &["rank", "probability", "at"],
        _ => keys::JITTER,
    };
    object(keys, |_| either(scalar(), map(keys::DISTRIBUTION)))
}

fn calls() -> Vec<&'static str> {
    Collective::ALL.iter().map(|each| each.name()).chain(TRANSFERS.iter().copied()).collect()
}

fn step(kind: &str) -> Value {
    match kind {
        "alloc" => map(keys::ALLOC),
        "group" => map(keys::GROUP),
        "repeat" => map(keys::REPEAT),
        "only" => map(keys::ONLY),
        "capture" => map(keys::CAPTURE),
        "wait" => map(keys::WAIT),
        "training" => map(keys::TRAINING),
        "inference" => map(keys::INFERENCE),
        "compute" => either(scalar(), map(&["time", "stream"])),
        "replay" => either(scalar(), map(&["name", "stream"])),
        "batch" => list(one_of(&calls())),
        "free" | "destroy" | "forget" => scalar(),
        "sync" => map(&[]),
        call => map(&keys::of_call(call)),
    }
}

fn one_of(kinds: &[&str]) -> Value {
    let mut with_arguments = object(kinds, step);
    with_arguments["maxProperties"] = 1.into();
    either(json!({ "enum": ["barrier", "sync"] }), with_arguments)
}

pub fn schema() -> Value {
    let mut schema = map(keys::SCENARIO);
    schema["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    schema["title"] = "Ringwright scenario".into();
    schema["required"] = json!(["cluster"]);
    schema["definitions"] = json!({ "step": one_of(&[CONTROL_STEPS, &calls()].concat()) });
    schema
}
