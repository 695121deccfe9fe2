//! The `inference` step.

use std::path::Path;

use ringwright_sim::cluster::Cluster;
use ringwright_types::operation::DataType;
use ringwright_workloads::model::inference::{Inference, Load, Pool, Server, Weights};
use ringwright_workloads::model::{Links, Model, Quantisation};

use super::architecture::model;
use super::architecture::quantisation::{INT4_BITS, MXFP4_BITS, NVFP4_BITS};
use super::model_keys::{MAX_TOKENS, count, share, weakest_gpu};
use crate::document::{Fields, Node, Read};
use crate::keys;

/// The values of `weight_dtype` that are not data types, and the bits that each takes for a weight.
pub const FOUR_BIT_FORMATS: [(&str, f64); 4] =
    [("fp4", NVFP4_BITS), ("nvfp4", NVFP4_BITS), ("mxfp4", MXFP4_BITS), ("int4", INT4_BITS)];
const MAX_BATCH: u64 = 1 << 16;

fn weights(stated: Option<&Node>, model: &Model, data_type: DataType) -> Read<Weights> {
    let Some(stated) = stated else {
        return Ok(model.quantisation.map_or(Weights::Plain(data_type), Weights::Quantised));
    };
    let only_experts = model.quantisation.is_some_and(|published| published.only_experts);
    let is_floating = !stated.is("int4");
    match FOUR_BIT_FORMATS.into_iter().find(|(name, _)| stated.is(name)) {
        Some((_, bits)) => Ok(Weights::Quantised(Quantisation { bits, only_experts, is_floating })),
        None => stated.word().map(Weights::Plain),
    }
}

fn pool(fields: &Fields, cluster: &Cluster, first_rank: u32, ranks: u64) -> Read<Pool> {
    let pp = count(fields, "pp", 1024)?.unwrap_or(1);
    let in_a_node = u64::from(cluster.node(0).gpus * cluster.ranks_per_gpu);
    Ok(Pool {
        first_rank,
        ranks,
        tp: count(fields, "tp", 1024)?.unwrap_or(in_a_node.min(ranks / pp).max(1)),
        pp,
        ep: count(fields, "ep", 1024)?.unwrap_or(1),
        attention_dp: fields.optional("attention_dp", Node::truth)?.unwrap_or(false),
    })
}

/// It has the cluster's first ranks.
fn prefill_pool(node: &Node, cluster: &Cluster) -> Read<Pool> {
    let fields = node.fields(keys::PREFILL)?;
    if cluster.ranks() == 1 {
        return Err(node.error("a pool for prefills needs a cluster of at least two ranks"));
    }
    let ranks = fields.required("gpus")?.number(1, u64::from(cluster.ranks() - 1))?;
    pool(&fields, cluster, 0, ranks)
}

/// Its pools have not been checked.
pub fn read(node: &Node, cluster: &Cluster, folder: &Path) -> Read<Inference> {
    let fields = node.fields(keys::INFERENCE)?;
    let model = model(fields.required("model")?, folder)?;
    let server = fields.optional("framework", Node::word)?.unwrap_or(Server::Vllm);
    let prefill = fields.optional("prefill", |node| prefill_pool(node, cluster))?;
    let first_rank = prefill.map_or(0, |pool| pool.ranks as u32);
    let decode = pool(&fields, cluster, first_rank, (cluster.ranks() - first_rank).into())?;
    let load = Load {
        input_tokens: count(&fields, "input_len", MAX_TOKENS)?.unwrap_or(1024),
        output_tokens: count(&fields, "output_len", 1 << 20)?.unwrap_or(256),
        requests: count(&fields, "requests", 1 << 40)?,
        concurrency: count(&fields, "concurrency", 1 << 20)?,
    };
    let usual_batch = if load.requests.or(load.concurrency).is_some() { 2048 } else { 256 };
    let data_type = fields.optional("dtype", Node::word)?.unwrap_or(DataType::Bf16);
    Ok(Inference {
        weights: weights(fields.get("weight_dtype"), &model, data_type)?,
        model,
        server,
        decode,
        prefill,
        load,
        max_tokens: count(&fields, "max_tokens", MAX_TOKENS)?.unwrap_or(8192),
        max_batch: count(&fields, "max_batch", MAX_BATCH)?.unwrap_or(usual_batch),
        data_type,
        cache_type: fields.optional("kv_dtype", Node::word)?.unwrap_or(data_type),
        utilisation: share(&fields, "memory_utilisation")?.unwrap_or(server.usual_utilisation()),
        efficiency: share(&fields, "efficiency")?,
        custom_all_reduce: fields.optional("custom_all_reduce", Node::truth)?.unwrap_or(true),
        gpu: weakest_gpu(cluster),
        links: Links::new(cluster),
    })
}
