//! The `training` step.

use std::path::Path;

use ringwright_sim::cluster::Cluster;
use ringwright_types::names;
use ringwright_types::operation::DataType;
use ringwright_types::units::parse_time;
use ringwright_workloads::model::training::{
    ContextMethod, Dispatch, Framework, Layout, Recompute, Schedule, Training,
};
use ringwright_workloads::model::{Links, Precision};

use super::architecture::model;
use super::model_keys::{MAX_TOKENS, count, share, stated, weakest_gpu};
use crate::document::{Fields, Node, Read};
use crate::keys;

const MAX_WAYS: u64 = 1 << 16;
/// Each value of `zero`, with its level and whether copies of the model are sharded apart.
const LEVELS: [(&str, (u64, bool)); 7] = [
    ("0", (0, false)),
    ("1", (1, false)),
    ("2", (2, false)),
    ("3", (3, false)),
    ("ddp", (0, false)),
    ("fsdp", (3, false)),
    ("hsdp", (3, true)),
];

fn layout(fields: &Fields, cluster: &Cluster) -> Read<Layout> {
    let ways = |key| count(fields, key, MAX_WAYS).map(|count| count.unwrap_or(1));
    let tp = ways("tp")?;
    let pp = ways("pp")?;
    let cp = ways("cp")?;
    let rest = (u64::from(cluster.ranks()) / (tp * pp * cp)).max(1);
    let dp = count(fields, "dp", 1 << 20)?.unwrap_or(rest);
    let level = |node: &Node| node.with(|text| names::choose("level of sharding", text, &LEVELS));
    let (zero, is_hybrid) = fields.optional("zero", level)?.unwrap_or((1, false));
    let in_a_node = u64::from(cluster.node(0).gpus * cluster.ranks_per_gpu) / tp;
    let shard =
        count(fields, "shard", 1 << 20)?.or(is_hybrid.then_some(in_a_node.clamp(1, dp * cp)));
    if let Some(node) = stated(fields, "shard").filter(|_| zero == 0) {
        return Err(node.error("`shard` needs a level of `zero` that divides something"));
    }
    let method = |node: &Node| match node {
        _ if node.is("all-gather") || node.is("p2p") => Ok(ContextMethod::Ring),
        _ => node.word(),
    };
    Ok(Layout {
        tp,
        pp,
        dp,
        cp,
        ep: ways("ep")?,
        etp: count(fields, "etp", MAX_WAYS)?.unwrap_or(tp),
        vp: ways("vp")?,
        schedule: fields
            .optional("schedule", Node::word)?
            .unwrap_or(Schedule::OneForwardOneBackward),
        zero,
        shard: shard.filter(|&shard| shard != dp * cp),
        micro_batch: ways("micro_batch")?,
        cp_method: fields.optional("cp_method", method)?.unwrap_or(ContextMethod::Ring),
        expert_dispatch: fields
            .optional("expert_dispatch", Node::word)?
            .unwrap_or(Dispatch::AllToAll),
    })
}

fn recompute(text: &str) -> Result<Recompute, String> {
    match text.trim().parse::<u16>() {
        Ok(0) => Ok(Recompute::None),
        Ok(layers) => Ok(Recompute::Layers(layers.into())),
        Err(_) => names::choose("kind of recomputation", text, &Recompute::NAMED),
    }
}

/// Such as `15T`, `300B` or `1.4e12`.
fn tokens(text: &str) -> Result<f64, String> {
    let units = [('T', 1e12), ('B', 1e9), ('M', 1e6)];
    let with_unit = units.iter().find_map(|&(letter, unit)| {
        Some((text.strip_suffix([letter, letter.to_ascii_lowercase()])?, unit))
    });
    let (number, unit) = with_unit.unwrap_or((text, 1.0));
    let count = number.trim().parse().map(|number: f64| number * unit).ok();
    let bad =
        || format!("`{}` is not a number of tokens, such as 15T or 300B", text.escape_debug());
    count.filter(|count| (1.0..=1e18).contains(count)).ok_or_else(bad)
}

/// Its layout has not been checked. `budget` is the most memory that it may take, if that is less than the GPU's.
pub fn read(node: &Node, cluster: &Cluster, folder: &Path, budget: Option<u64>) -> Read<Training> {
    let fields = node.fields(keys::TRAINING)?;
    let layout = layout(&fields, cluster)?;
    let usual_framework = if layout.zero == 3 { Framework::Pytorch } else { Framework::Megatron };
    let framework = fields.optional("framework", Node::word)?.unwrap_or(usual_framework);
    let traits = framework.traits();
    let data_type = fields.optional("dtype", Node::word)?.unwrap_or(DataType::Bf16);
    let usual_precision = match data_type {
        DataType::F32 => Precision::Tf32,
        DataType::F16 => Precision::Fp16,
        _ => Precision::Bf16,
    };
    let stage_layers =
        |node: &Node| node.list()?.iter().map(|layers| layers.number(0, MAX_WAYS)).collect();
    let gpu = weakest_gpu(cluster);
    let mut model = model(fields.required("model")?, folder)?;
    if data_type.bytes() == 1 {
        model.warnings.push(format!(
            "`dtype: {data_type}` stores all weights and activations so; training in fp8 is `precision: fp8`"
        ));
    }
    let job = Training {
        model,
        layout,
        stage_layers: fields.optional("stage_layers", stage_layers)?,
        framework,
        sequence: count(&fields, "seq_len", MAX_TOKENS)?.unwrap_or(4096),
        global_batch: count(&fields, "global_batch", 1 << 30)?
            .unwrap_or(layout.dp * layout.micro_batch * layout.pp),
        data_type,
        gradient_type: fields.optional("grad_dtype", Node::word)?.unwrap_or(DataType::F32),
        precision: fields.optional("precision", Node::word)?.unwrap_or(usual_precision),
        attention: fields.optional("attention", Node::word)?.unwrap_or(traits.attention),
        sequence_parallel: fields.optional("sequence_parallel", Node::truth)?.unwrap_or(true),
        tp_overlap: fields.optional("tp_overlap", Node::truth)?.unwrap_or(traits.tp_overlap),
        expert_imbalance: fields
            .optional("expert_imbalance", |node| node.number(1.0, 1000.0))?
            .unwrap_or(1.0),
        recompute: stated(&fields, "recompute").map(|node| node.with(recompute)).transpose()?,
        fused_loss: stated(&fields, "fused_loss").map(Node::truth).transpose()?,
        efficiency: share(&fields, "efficiency")?,
        launch_seconds: fields
            .optional("launch_time", |node| node.with(parse_time))?
            .map_or(traits.launch_seconds, |time| time.as_secs_f64()),
        budget: budget.unwrap_or(gpu.memory.saturating_sub(gpu.context)),
        gpu,
        links: Links::new(cluster),
        total_tokens: fields.optional("tokens", |node| node.with(tokens))?,
        gpu_hour_price: fields.optional("gpu_hour_price", |node| node.number(0.0, 1e9))?,
        steps: 1,
    };
    let chooses_vp = fields.get("vp").is_some_and(|node| node.is("auto"));
    Ok(if chooses_vp { job.with_chosen_vp(cluster.ranks()) } else { job })
}
