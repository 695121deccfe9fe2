//! A model's `config.json` by its Hugging Face id, from the hub's cache or else from the hub.

use std::path::PathBuf;

use hf_hub::Cache;
use hf_hub::api::sync::ApiBuilder;

const FILE: &str = "config.json";

/// Such as `Qwen/Qwen3-8B`.
pub fn is_id(name: &str) -> bool {
    let is_part = |part: &str| {
        let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(is_allowed)
    };
    let is_file = name.to_lowercase().ends_with(".json");
    !is_file && name.split_once('/').is_some_and(|(owner, model)| is_part(owner) && is_part(model))
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub fn config_of(id: &str) -> Result<PathBuf, String> {
    let cache =
        variable("HF_HUB_CACHE").map_or_else(Cache::from_env, |path| Cache::new(path.into()));
    if let Some(path) = cache.model(id.into()).get(FILE) {
        return Ok(path);
    }
    let missing = |cause: &dyn std::fmt::Display| {
        format!(
            "`{id}` is no folder here, and its {FILE} cannot be had from the Hugging Face hub: {cause}"
        )
    };
    if variable("HF_HUB_OFFLINE")
        .is_some_and(|value| !["0", "false"].contains(&&*value.to_lowercase()))
    {
        return Err(missing(&"it is not in the cache, and HF_HUB_OFFLINE is set"));
    }
    let mut client =
        ApiBuilder::from_env().with_cache_dir(cache.path().clone()).with_progress(false);
    if let Some(token) = variable("HF_TOKEN") {
        client = client.with_token(Some(token));
    }
    let id = id.to_owned();
    let (sender, answer) = std::sync::mpsc::channel();
    // The client has no deadline of its own.
    std::thread::spawn(move || sender.send(client.build().and_then(|hub| hub.model(id).get(FILE))));
    match answer.recv_timeout(std::time::Duration::from_secs(30)) {
        Ok(Ok(path)) => Ok(path),
        Ok(Err(cause)) => Err(missing(&format!("{cause}. A gated model needs HF_TOKEN"))),
        Err(_) => Err(missing(&"it has not answered in 30 s")),
    }
}
