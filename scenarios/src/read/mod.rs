//! Turns a document into a checked scenario.

pub mod cluster;
mod faults;
mod workload;

use std::path::Path;
pub(crate) use workload::MAX_STREAMS;

use ringwright_engine::config::Config;
use ringwright_sim::catalogue::Catalogue;
use ringwright_sim::library::Library;

use crate::document::{BadInput, Node, Read};
use crate::scenario::{Expectations, LaunchMode, Scenario};
use crate::source::{Source, printable};

/// Reads a file or a built-in example, with `KEY=VALUE` overrides.
pub fn load(path: &Path, overrides: &[String]) -> Read<Scenario> {
    from_source(&Source::scenario(path)?, path.parent().unwrap_or(path), overrides)
}

/// Reads a scenario that is not in a file.
pub fn parse(text: &str) -> Read<Scenario> {
    from_source(&Source { name: "scenario".into(), text: text.into() }, Path::new(""), &[])
}

/// The built-in catalogue with a file's entries added.
pub fn catalogue(path: &Path) -> Read<Catalogue> {
    let source = Source::file(path)?;
    Catalogue::built_in()
        .extended(&source.text)
        .map_err(|cause| BadInput(format!("{}: {}", source.name, printable(&cause))))
}

fn from_source(source: &Source, folder: &Path, overrides: &[String]) -> Read<Scenario> {
    let mut document = Node::parse(source)?;
    overrides.iter().try_for_each(|assignment| document.set(assignment))?;
    let fields = document.fields(&[
        "cluster",
        "library",
        "env",
        "launch",
        "nonblocking",
        "quirks",
        "faults",
        "workload",
        "expect",
    ])?;
    let cluster = cluster::read(fields.required("cluster")?, folder)?;
    let (mut library, warning) =
        fields.optional("library", |node| node.with(Library::named))?.unwrap_or_default();
    let mut warnings = Vec::from_iter(warning);
    Ok(Scenario {
        name: source.name.clone(),
        env: fields
            .optional("env", |node| environment(node, &mut library, &mut warnings))?
            .unwrap_or_default(),
        launch: fields.optional("launch", Node::word)?.unwrap_or(LaunchMode::ProcessPerGpu),
        workload: workload::read(fields.get("workload"), cluster.ranks())?,
        expect: fields.optional("expect", expectations)?.unwrap_or_default(),
        simulation_keys: ["library", "launch", "nonblocking", "faults"]
            .into_iter()
            .filter(|key| fields.get(key).is_some())
            .map(String::from)
            .collect(),
        faults: fields.optional("faults", |node| faults::read(node, &cluster))?.unwrap_or_default(),
        quirks: fields
            .optional("quirks", |node| node.list()?.iter().map(Node::word).collect())?
            .unwrap_or_default(),
        nonblocking: fields.optional("nonblocking", Node::truth)?.unwrap_or(false),
        library,
        cluster,
        warnings,
    })
}

fn environment(
    node: &Node,
    library: &mut Library,
    warnings: &mut Vec<String>,
) -> Read<Vec<(String, String)>> {
    let mut variables = Vec::new();
    for (key, value) in node.entries()? {
        let name = key.text()?.to_uppercase();
        if !value.with(|value| library.set(&name, value))? {
            warnings.push(format!(
                "{} is not modelled for {}, and has no effect",
                printable(&name),
                library.name()
            ));
        }
        variables.push((name, value.text()?.to_owned()));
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
