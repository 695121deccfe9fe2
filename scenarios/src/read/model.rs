//! The `training` and `inference` steps, and the `config.json` of their models.

use std::path::Path;

use ringwright_sim::catalogue::Gpu;
use ringwright_sim::cluster::Cluster;
use ringwright_text::Source;
use ringwright_types::names;
use ringwright_types::operation::DataType;
use ringwright_types::units::MAX_BYTES;
use ringwright_workloads::model::inference::Inference;
use ringwright_workloads::model::training::{Layout, Training};
use ringwright_workloads::model::{Experts, Model};

use crate::document::{Fields, Node, Read};
use crate::keys;

const MAX_WIDTH: u64 = 1 << 18;
const MAX_TOKENS: u64 = 1 << 24;
const USUAL_EFFICIENCY: f64 = 0.55;
/// Model types whose feed-forward blocks have no gate.
const UNGATED: [&str; 10] = [
    "gpt2",
    "gptj",
    "gpt_neox",
    "gpt_bigcode",
    "opt",
    "bloom",
    "falcon",
    "phi",
    "starcoder2",
    "mpt",
];

/// Each preset's name and config.
pub fn presets() -> Vec<(String, Node)> {
    super::presets(include_str!("../../data/models.yaml"))
}

/// A config, of which most keys mean nothing here.
struct Config<'a>(&'a Node);

impl<'a> Config<'a> {
    fn get(&self, names: &[&str]) -> Option<&'a Node> {
        let entries = self.0.entries().ok()?;
        let given = |name: &&str| {
            entries.iter().find(|(key, value)| {
                key.is(name) && !matches!(value.value, crate::document::Value::Nothing)
            })
        };
        names.iter().find_map(given).map(|entry| &entry.1)
    }

    fn optional(&self, names: &[&str], most: u64) -> Read<Option<u64>> {
        Ok(self
            .get(names)
            .map(|node| node.number(0, most))
            .transpose()?
            .filter(|&number| number > 0))
    }

    fn required(&self, names: &[&str], most: u64) -> Read<u64> {
        self.optional(names, most)?
            .ok_or_else(|| self.0.error(format!("the model's config has no `{}`", names[0])))
    }

    fn experts(&self, dense_width: u64) -> Read<Option<Experts>> {
        let count =
            self.optional(&["num_local_experts", "n_routed_experts", "num_experts"], 4096)?;
        let Some(count) = count.filter(|&count| count > 1) else { return Ok(None) };
        let width = self.optional(&["moe_intermediate_size"], MAX_WIDTH)?.unwrap_or(dense_width);
        let shared = self.optional(&["n_shared_experts"], 64)?.map(|shared| shared * width);
        Ok(Some(Experts {
            count,
            chosen: self.required(&["num_experts_per_tok", "experts_per_token"], count.min(64))?,
            width,
            shared_width: shared
                .or(self.optional(&["shared_expert_intermediate_size"], MAX_WIDTH)?)
                .unwrap_or(0),
            first_layer: self.optional(&["first_k_dense_replace"], 1024)?.unwrap_or(0),
        }))
    }

    fn model(&self) -> Read<Model> {
        let hidden = self.required(&["hidden_size", "n_embd", "d_model"], MAX_WIDTH / 2)?;
        let heads = self.required(&["num_attention_heads", "n_head", "n_heads"], 1024)?;
        let key_value_heads =
            self.optional(&["num_key_value_heads", "num_kv_heads"], heads)?.unwrap_or(heads);
        let (attention_parameters, attention_widths, cache_width) = match self
            .optional(&["kv_lora_rank"], 8192)?
        {
            None => {
                let head = self.optional(&["head_dim"], 4096)?.unwrap_or(hidden.div_ceil(heads));
                let queries = heads * head;
                let keys = key_value_heads * head;
                (2 * hidden * (queries + keys), [queries, keys, queries], (2 * keys, true))
            }
            Some(latent) => {
                let [plain, rotary, value] = ["qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"]
                    .map(|name| self.required(&[name], 4096));
                let plain = plain?;
                let rotary = rotary?;
                let values = heads * value?;
                let queries = heads * (plain + rotary);
                let for_queries = self
                    .optional(&["q_lora_rank"], 8192)?
                    .map_or(hidden * queries, |rank| rank * (hidden + 1 + queries));
                let for_keys = hidden * (latent + rotary) + latent * (1 + heads * plain + values);
                (
                    for_queries + for_keys + values * hidden,
                    [queries, queries, values],
                    (latent + rotary, false),
                )
            }
        };
        let kind = self
            .get(&["model_type"])
            .and_then(|node| node.text().ok())
            .unwrap_or("")
            .to_lowercase();
        let dense_width = self
            .optional(&["intermediate_size", "n_inner", "ffn_dim"], MAX_WIDTH)?
            .unwrap_or(4 * hidden);
        let is_usually_tied =
            ["gpt2", "opt", "bloom", "gemma"].iter().any(|start| kind.starts_with(start));
        let model = Model {
            hidden,
            layers: self.required(&["num_hidden_layers", "n_layer", "n_layers"], 1024)?,
            heads,
            key_value_heads,
            vocabulary: self.required(&["vocab_size"], 1 << 22)?,
            ties_embeddings: self
                .get(&["tie_word_embeddings"])
                .map_or(Ok(is_usually_tied), Node::truth)?,
            attention_parameters,
            attention_widths,
            cache_width,
            matrices: if UNGATED.contains(&&*kind) { 2 } else { 3 },
            dense_width,
            experts: self.experts(dense_width)?,
        };
        Some(model)
            .filter(|model| model.parameters() <= MAX_BYTES / 32)
            .ok_or_else(|| self.0.error("the model has over 35 trillion parameters"))
    }
}

/// A preset's name, the path of a config or of its folder, or a config's keys.
pub fn model(node: &Node, folder: &Path) -> Read<Model> {
    let config = match node.text().map(|name| (name, folder.join(name))) {
        Err(_) => node.clone(),
        Ok((_, path)) if path.is_dir() => {
            Node::parse_json(&Source::file(&path.join("config.json"))?)?
        }
        Ok((name, path))
            if path.exists() || name.contains('/') || name.to_lowercase().ends_with(".json") =>
        {
            Node::parse_json(&Source::file(&path)?)?
        }
        Ok(_) => {
            let presets = presets();
            let named: Vec<_> = presets.iter().map(|(name, config)| (&**name, config)).collect();
            node.with(|name| names::choose("model", &name.replace("3.1", "3"), &named).cloned())?
        }
    };
    config.entries()?;
    Config(Config(&config).get(&["text_config"]).unwrap_or(&config)).model()
}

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
        model,
        tp,
        max_tokens: count(&fields, "max_tokens", MAX_TOKENS)?.unwrap_or(8192),
        max_batch: count(&fields, "max_batch", 1 << 16)?.unwrap_or(256),
        data_type,
        weight_type: fields.optional("weight_dtype", Node::word)?.unwrap_or(data_type),
        utilisation: share(&fields, "memory_utilisation", 0.9)?,
        efficiency: share(&fields, "efficiency", USUAL_EFFICIENCY)?,
        gpu: weakest_gpu(cluster),
    })
}
