//! The `training` and `inference` steps.

use std::path::Path;

use ringwright_sim::catalogue::Gpu;
use ringwright_sim::cluster::Cluster;
use ringwright_types::names;
use ringwright_types::operation::DataType;
use ringwright_workloads::model::inference::{Inference, Weights};
use ringwright_workloads::model::training::{Layout, Training};
use ringwright_workloads::model::{Model, Quantisation};

use super::architecture::model;
use super::architecture::quantisation::{INT4_BITS, MXFP4_BITS, NVFP4_BITS};
use crate::document::{Fields, Node, Read};
use crate::keys;

const MAX_TOKENS: u64 = 1 << 24;
const USUAL_EFFICIENCY: f64 = 0.55;
/// The values of `weight_dtype` that are not data types, and the bits that each takes for a weight.
pub const FOUR_BIT_FORMATS: [(&str, f64); 4] =
    [("fp4", NVFP4_BITS), ("nvfp4", NVFP4_BITS), ("mxfp4", MXFP4_BITS), ("int4", INT4_BITS)];

/// The slowest GPU's speed and the smallest one's memory, shared among its ranks.
fn weakest_gpu(cluster: &Cluster) -> Gpu {
    let least = |of: fn(&Gpu) -> f64| {
        cluster.nodes.iter().map(|(node, _)| of(&node.gpu)).fold(f64::MAX, f64::min)
            / f64::from(cluster.ranks_per_gpu)
    };
    let flops = least(|gpu| gpu.flops);
    let memory = least(|gpu| gpu.memory as f64) as u64;
    let memory_rate = least(|gpu| gpu.memory_rate);
    Gpu { flops, memory, memory_rate, ..cluster.node(0).gpu.clone() }
}

/// `None` if it is left out or `auto`.
fn count(fields: &Fields, key: &str, most: u64) -> Read<Option<u64>> {
    fields.get(key).filter(|node| !node.is("auto")).map(|node| node.number(1, most)).transpose()
}

fn share(fields: &Fields, key: &str, usual: f64) -> Read<f64> {
    let read = |text: &str| {
        let share = text.strip_suffix('%').map_or(text.parse(), |percent| {
            percent.trim().parse().map(|percent: f64| percent / 100.0)
        });
        share
            .ok()
            .filter(|share| (0.01..=1.0).contains(share))
            .ok_or(format!("`{text}` is not a share from 1% to 100%, such as 0.5"))
    };
    Ok(fields.optional(key, |node| node.with(read))?.unwrap_or(usual))
}

/// Its layout has not been checked.
pub fn training(node: &Node, cluster: &Cluster, folder: &Path) -> Read<Training> {
    let fields = node.fields(keys::TRAINING)?;
    let ranks = u64::from(cluster.ranks());
    let [tp, pp, cp, ep, micro_batch] = ["tp", "pp", "cp", "ep", "micro_batch"]
        .map(|key| count(&fields, key, 1 << 16).map(|count| count.unwrap_or(1)));
    let tp = tp?;
    let pp = pp?;
    let cp = cp?;
    let micro_batch = micro_batch?;
    let levels = [("0", 0), ("1", 1), ("2", 2), ("3", 3), ("ddp", 0), ("fsdp", 3)];
    let zero = fields
        .optional("zero", |node| {
            node.with(|text| names::choose("level of sharding", text, &levels))
        })?
        .unwrap_or(1);
    let dp = count(&fields, "dp", 1 << 20)?.unwrap_or((ranks / (tp * pp * cp)).max(1));
    Ok(Training {
        model: model(fields.required("model")?, folder)?,
        layout: Layout { tp, pp, dp, cp, ep: ep?, zero, micro_batch },
        sequence: count(&fields, "seq_len", MAX_TOKENS)?.unwrap_or(4096),
        global_batch: count(&fields, "global_batch", 1 << 30)?.unwrap_or(dp * micro_batch * pp),
        data_type: fields.optional("dtype", Node::word)?.unwrap_or(DataType::Bf16),
        gradient_type: fields.optional("grad_dtype", Node::word)?.unwrap_or(DataType::F32),
        sequence_parallel: fields.optional("sequence_parallel", Node::truth)?.unwrap_or(true),
        recompute: fields
            .get("recompute")
            .filter(|node| !node.is("auto"))
            .map(Node::word)
            .transpose()?,
        efficiency: share(&fields, "efficiency", USUAL_EFFICIENCY)?,
        gpu: weakest_gpu(cluster),
        steps: 1,
    })
}

fn weights(stated: Option<&Node>, model: &Model, data_type: DataType) -> Read<Weights> {
    let Some(stated) = stated else {
        return Ok(model.quantisation.map_or(Weights::Plain(data_type), Weights::Quantised));
    };
    let only_experts = model.quantisation.is_some_and(|published| published.only_experts);
    match FOUR_BIT_FORMATS.into_iter().find(|(name, _)| stated.is(name)) {
        Some((_, bits)) => Ok(Weights::Quantised(Quantisation { bits, only_experts })),
        None => stated.word().map(Weights::Plain),
    }
}

pub fn inference(node: &Node, cluster: &Cluster, folder: &Path) -> Read<Inference> {
    let fields = node.fields(keys::INFERENCE)?;
    let model = model(fields.required("model")?, folder)?;
    let ranks = u64::from(cluster.ranks());
    let tp = count(&fields, "tp", 1024)?
        .unwrap_or((cluster.node(0).gpus * cluster.ranks_per_gpu).into());
    for (what, whole) in
        [("the cluster's ranks", ranks), ("the model's attention heads", model.heads)]
    {
        if !whole.is_multiple_of(tp) {
            return Err(node.error(format!("tp is {tp}, which does not divide {what}, {whole}")));
        }
    }
    let data_type = fields.optional("dtype", Node::word)?.unwrap_or(DataType::Bf16);
    Ok(Inference {
        weights: weights(fields.get("weight_dtype"), &model, data_type)?,
        model,
        tp,
        max_tokens: count(&fields, "max_tokens", MAX_TOKENS)?.unwrap_or(8192),
        max_batch: count(&fields, "max_batch", 1 << 16)?.unwrap_or(256),
        data_type,
        cache_type: fields.optional("kv_dtype", Node::word)?.unwrap_or(data_type),
        utilisation: share(&fields, "memory_utilisation", 0.9)?,
        efficiency: share(&fields, "efficiency", USUAL_EFFICIENCY)?,
        gpu: weakest_gpu(cluster),
    })
}
