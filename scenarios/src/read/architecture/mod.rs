//! A model's shape, from a preset, a Hugging Face id or a `config.json`.

mod blocks;
mod config;
mod hub;
mod layers;
pub mod quantisation;

use std::path::Path;

use ringwright_text::{Source, printable};
use ringwright_types::names;
use ringwright_types::units::MAX_BYTES;
use ringwright_workloads::model::Model;

use crate::document::{Node, Read};
use blocks::{Blocks, MAX_HEADS, MAX_WIDTH};
use config::{Config, first};

const MAX_ROWS: u64 = 1 << 22;
const HIDDEN: [&str; 4] = ["hidden_size", "n_embd", "n_embed", "d_model"];
const HEADS: [&str; 4] = ["num_attention_heads", "n_head", "n_heads", "num_heads"];

/// Each preset's name and config.
pub fn presets() -> Vec<(String, Node)> {
    super::presets(include_str!("../../../data/models.yaml"))
}

/// A preset's name, the path of a config or of its folder, an id on the hub, or a config's keys.
pub fn model(node: &Node, folder: &Path) -> Read<Model> {
    let config = match node.text().map(|name| (name, folder.join(name))) {
        Err(_) => node.clone(),
        Ok((_, path)) if path.is_dir() => {
            Node::parse_json(&Source::file(&path.join("config.json"))?)?
        }
        Ok((name, path)) if hub::is_id(name) && !path.parent().is_some_and(Path::exists) => {
            let path = hub::config_of(name).map_err(|cause| node.error(printable(&cause)))?;
            Node::parse_json(&Source::file(&path)?)?
        }
        Ok((name, path))
            if path.exists() || name.contains('/') || name.to_lowercase().ends_with(".json") =>
        {
            Node::parse_json(&Source::file(&path)?)?
        }
        Ok(_) => {
            let presets = presets();
            let named: Vec<_> = presets.iter().map(|(name, config)| (&**name, config)).collect();
            let with_hint =
                |cause| format!("{cause} (A Hugging Face id or a config.json works too.)");
            let choose =
                |name: &str| names::choose("model", &name.replace("3.1", "3"), &named).cloned();
            node.with(|name| choose(name).map_err(with_hint))?
        }
    };
    config.entries()?;
    from_config(&Config::new(&config)?)
}

fn warnings(config: &Config) -> Vec<String> {
    let mut warnings = Vec::new();
    if let Some(name) = config.model_type.filter(|_| !config.is_known()) {
        warnings.push(format!(
            "the model type `{}` is not known, so only the keys that it shares with known types \
             count: compare the number of parameters with the published one",
            printable(name)
        ));
    }
    // Only nested configs are saved without the values that equal their defaults.
    for names in [&HIDDEN[..], &layers::DEPTH] {
        let is_default = first(config.own, names).is_none() && config.get(names).is_some();
        if is_default && !config.is_nested() {
            let name = names[0];
            warnings
                .push(format!("the model's config has no `{name}`, so its type's default counts"));
        }
    }
    if first(config.outer, &["vision_config", "audio_config"]).is_some() {
        warnings.push("only the language model counts, without its vision or audio encoder".into());
    }
    warnings
}

fn from_config(config: &Config) -> Read<Model> {
    let mut warnings = warnings(config);
    let hidden = config.required(&HIDDEN, MAX_WIDTH / 2)?;
    let heads = config.required(&HEADS, MAX_HEADS)?;
    let layers = layers::read(&Blocks { config, hidden, heads }, &mut warnings)?;
    let has_experts = layers.iter().any(|layer| layer.experts().count > 0);
    let quantisation = match config.get_anywhere("quantization_config") {
        Some(node) => quantisation::read(node, has_experts, &mut warnings)?,
        None => None,
    };
    let positions = if config.has("learned_positions") {
        config.required(&["max_position_embeddings", "n_positions"], MAX_ROWS)?
    } else {
        0
    };
    warnings.dedup();
    let model = Model {
        hidden,
        heads,
        vocabulary: config.required(&["vocab_size"], MAX_ROWS)?,
        positions,
        ties_embeddings: config
            .get_anywhere("tie_word_embeddings")
            .map_or(Ok(false), Node::truth)?,
        layers,
        quantisation,
        warnings,
    };
    if model.parameters() > MAX_BYTES / 32 {
        return Err(config.own.error("the model has over 35 trillion parameters"));
    }
    Ok(model)
}
