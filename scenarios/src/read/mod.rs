//! Turns a document into a checked scenario.

mod cluster;
mod workload;

use std::path::Path;

use ringwright_engine::config::Config;
use ringwright_engine::units;

use crate::document::{Node, Read};
use crate::scenario::{Expectations, LaunchMode, Scenario};
use crate::source::{Source, printable};

/// Reads a file or a built-in example, with `KEY=VALUE` overrides.
pub fn load(path: &Path, overrides: &[String]) -> Read<Scenario> {
    from_source(&Source::scenario(path)?, overrides)
}

pub fn from_source(source: &Source, overrides: &[String]) -> Read<Scenario> {
    let mut document = Node::parse(source)?;
    overrides.iter().try_for_each(|assignment| document.set(assignment))?;
    let fields = document.fields(&["cluster", "library", "env", "launch", "workload", "expect"])?;
    let cluster = cluster::read(fields.required("cluster")?)?;
    fields.optional("library", |node| {
        node.with(|name| units::choose("library", name, &[("ringwright", ())]))
    })?;
    let mut warnings = Vec::new();
    Ok(Scenario {
        name: source.name.clone(),
        env: fields.optional("env", |node| environment(node, &mut warnings))?.unwrap_or_default(),
        launch: fields.optional("launch", Node::word)?.unwrap_or(LaunchMode::ProcessPerGpu),
        workload: workload::read(fields.get("workload"), cluster.ranks())?,
        expect: fields.optional("expect", expectations)?.unwrap_or_default(),
        simulation_keys: ["library", "launch"]
            .into_iter()
            .filter(|key| fields.get(key).is_some())
            .map(String::from)
            .collect(),
        cluster,
        warnings,
    })
}

fn environment(node: &Node, warnings: &mut Vec<String>) -> Read<Vec<(String, String)>> {
    let mut variables = Vec::new();
    for (key, value) in node.entries()? {
        let name = key.text()?.to_uppercase();
        if name.starts_with("RINGWRIGHT") {
            value.with(|value| Config::default().set(&name, value))?;
            variables.push((name, value.text()?.to_owned()));
        } else {
            warnings.push(format!("{} is not modelled, and has no effect", printable(&name)));
        }
    }
    Ok(variables)
}

fn expectations(node: &Node) -> Read<Expectations> {
    let fields = node.fields(&["max_library_memory", "min_headroom", "max_leaked"])?;
    Ok(Expectations {
        max_library_memory: fields.optional("max_library_memory", Node::size)?,
        min_headroom: fields.optional("min_headroom", Node::size)?,
        max_leaked: fields.optional("max_leaked", |node| node.number(0, u64::MAX))?,
    })
}

impl Scenario {
    /// `config`, changed by the scenario's `RINGWRIGHT_*` variables.
    pub(crate) fn configure(&self, mut config: Config) -> Config {
        for (name, value) in self.env.iter().filter(|(name, _)| name.starts_with("RINGWRIGHT")) {
            config.set(name, value).expect("checked when the scenario was read");
        }
        config
    }
}
