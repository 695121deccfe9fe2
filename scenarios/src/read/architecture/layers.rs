//! Which blocks each layer has.

use ringwright_text::printable;
use ringwright_workloads::model::{Layer, Span};

use super::blocks::Blocks;
use super::config::Config;
use crate::document::{Node, Read};

const MAX_LAYERS: u64 = 1024;
const MAX_SPAN: u64 = 1 << 30;
const KINDS: [&str; 2] = ["layer_types", "layers_block_type"];
/// Nemotron-H's list of kinds, with a character for each layer.
const PATTERN: &str = "hybrid_override_pattern";
pub const DEPTH: [&str; 3] = ["num_hidden_layers", "n_layer", "n_layers"];

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Full,
    Sliding,
    Chunked,
    Recurrent,
    /// Only a dense feed-forward block.
    Dense,
    /// Only a mixture of experts.
    Mixture,
}

impl Kind {
    fn named(name: &str) -> Option<Self> {
        Some(match name {
            "full_attention" | "attention" | "*" => Self::Full,
            "sliding_attention" => Self::Sliding,
            "chunked_attention" => Self::Chunked,
            "linear_attention" | "mamba" | "M" => Self::Recurrent,
            "mlp" | "-" => Self::Dense,
            "moe" | "E" => Self::Mixture,
            _ => return None,
        })
    }
}

fn depth(config: &Config) -> Read<u64> {
    if config.get(&DEPTH).is_some() {
        return config.required(&DEPTH, MAX_LAYERS);
    }
    let listed = match (config.get(&[PATTERN]), config.get(&KINDS)) {
        (Some(pattern), _) => pattern.text()?.chars().count(),
        (None, Some(kinds)) => kinds.list()?.len(),
        (None, None) => 0,
    };
    let listed = Some(listed as u64).filter(|listed| (1..=MAX_LAYERS).contains(listed));
    listed.map_or_else(|| config.required(&DEPTH, MAX_LAYERS), Ok)
}

/// What the config calls a layer's kind, if it lists them.
fn listed_kind(config: &Config, layer: u64) -> Read<Option<String>> {
    if let Some(pattern) = config.get(&[PATTERN]) {
        let kind = pattern.text()?.chars().nth(layer as usize);
        let kind =
            kind.ok_or_else(|| pattern.error("the model has more layers than this lists"))?;
        return Ok(Some(kind.into()));
    }
    let name = config.of_layer(&KINDS, layer)?.map(Node::text).transpose()?;
    Ok(name.map(String::from))
}

/// Whether a layer is at the offset in its period, if the config has that period.
fn is_at_offset(config: &Config, [period, offset]: [&str; 2], layer: u64) -> Read<Option<bool>> {
    let offset = config.number(&[offset], MAX_LAYERS)?.unwrap_or(0);
    Ok(config.optional(&[period], MAX_LAYERS)?.map(|period| layer % period == offset))
}

/// Whether a layer is the last of its period, if the config has one.
fn ends_period(config: &Config, period: &[&str], layer: u64) -> Read<Option<bool>> {
    Ok(config.optional(period, MAX_LAYERS)?.map(|period| (layer + 1).is_multiple_of(period)))
}

/// A layer's kind where the config gives a rule in place of a list.
fn kind_by_rule(config: &Config, layer: u64) -> Read<Kind> {
    let attends = ends_period(config, &["full_attention_interval"], layer)?
        .or(is_at_offset(config, ["attn_layer_period", "attn_layer_offset"], layer)?)
        .or(config.lists("attn_layer_indices", layer)?)
        .unwrap_or(!config.has("mamba") && !config.has("mamba2"));
    if !attends {
        return Ok(Kind::Recurrent);
    }
    let periods = ["sliding_window_pattern", "_sliding_window_pattern", "no_rope_layer_interval"];
    let is_full = ends_period(config, &periods, layer)? == Some(true)
        || config.truth("use_sliding_window")? == Some(false)
        || config.number(&["max_window_layers"], MAX_LAYERS)?.is_some_and(|first| layer < first);
    Ok(match (is_full, config.get(&["attention_chunk_size"])) {
        (true, _) => Kind::Full,
        (false, Some(_)) => Kind::Chunked,
        (false, None) => Kind::Sliding,
    })
}

/// Whether a layer of a model with experts has them.
fn has_experts(config: &Config, layer: u64) -> Read<bool> {
    if let Some(kind) = config.of_layer(&["mlp_layer_types"], layer)? {
        return Ok(!kind.is("dense"));
    }
    if let Some(is_listed) = config.lists("moe_layers", layer)? {
        return Ok(is_listed);
    }
    let first = ["first_k_dense_replace", "moe_layer_start_index", "num_dense_layers"];
    let steps = ["decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval"];
    Ok(layer >= config.number(&first, MAX_LAYERS)?.unwrap_or(0)
        && ends_period(config, &steps, layer)?.unwrap_or(true)
        && is_at_offset(config, ["expert_layer_period", "expert_layer_offset"], layer)?
            .unwrap_or(true)
        && config.lists("mlp_only_layers", layer)? != Some(true))
}

fn span(config: &Config, kind: Kind) -> Read<Span> {
    let limited = match kind {
        Kind::Sliding => config.optional(&["sliding_window"], MAX_SPAN)?.map(Span::SlidingWindow),
        Kind::Chunked => config.optional(&["attention_chunk_size"], MAX_SPAN)?.map(Span::Chunk),
        _ => None,
    };
    Ok(limited.unwrap_or(Span::All))
}

pub fn read(blocks: &Blocks, warnings: &mut Vec<String>) -> Read<Vec<Layer>> {
    let config = blocks.config;
    let recurrence = blocks.recurrence()?;
    let dense = blocks.dense()?;
    let mixture = blocks.mixture()?;
    let mut layers = Vec::new();
    for number in 0..depth(config)? {
        let kind = match listed_kind(config, number)? {
            None => kind_by_rule(config, number)?,
            Some(name) => Kind::named(&name)
                .filter(|&kind| kind != Kind::Recurrent || recurrence.is_some())
                .unwrap_or_else(|| {
                    let name = printable(&name);
                    warnings.push(format!("the model's `{name}` layers count as full attention"));
                    Kind::Full
                }),
        };
        let mut layer = Layer::default();
        match kind {
            Kind::Dense => layer.feed_forward = Some(dense),
            Kind::Mixture => layer.feed_forward = mixture.or(Some(dense)),
            Kind::Recurrent if recurrence.is_some() => layer.recurrence = recurrence,
            _ => layer.attention = Some(blocks.attention(span(config, kind)?)?),
        }
        if config.has("parallel_mixers") {
            layer.recurrence = recurrence;
            layer.attention = Some(blocks.attention(Span::All)?);
        }
        if layer.feed_forward.is_none() && !config.has("single_blocks") {
            let is_sparse = mixture.is_some() && has_experts(config, number)?;
            layer.feed_forward = if is_sparse { mixture } else { Some(dense) };
        }
        layer.norm_parameters = layer.blocks() * blocks.hidden;
        layers.push(layer);
    }
    Ok(layers)
}
