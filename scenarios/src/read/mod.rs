//! Turns a document into a checked scenario.

pub mod architecture;
pub mod cluster;
mod doc;
mod faults;
pub mod inference;
mod model_keys;
mod network;
pub mod schema;
mod training;
mod workload;

use std::path::Path;
use std::sync::Arc;

pub use doc::ScenarioDoc;
use ringwright_engine::config::Config;
use ringwright_sim::catalogue::Catalogue;
use ringwright_sim::library::Library;
use ringwright_text::{BadInput, Source, printable};
use ringwright_types::units::parse_time;
use ringwright_workloads::model::training::Training;
use ringwright_workloads::{ModelUse, Workload};
pub use workload::{MAX_STREAMS, workload_of};

use crate::document::{Node, Read};
use crate::{Expectations, LaunchMode, Scenario, keys};

/// Reads a file or a built-in example, with `KEY=VALUE` overrides.
pub fn load(path: &Path, overrides: &[String]) -> Read<Scenario> {
    ScenarioDoc::read(path, overrides)?.scenario()
}

/// Reads a scenario that is not in a file.
pub fn parse(text: &str) -> Read<Scenario> {
    ScenarioDoc::new(&Source { name: "scenario".into(), text: text.into() }, Path::new(""))?
        .scenario()
}

/// The built-in catalogue with a file's entries added.
pub fn catalogue(path: &Path) -> Read<Catalogue> {
    let source = Source::file(path)?;
    Catalogue::built_in()
        .extended(&source.text)
        .map_err(|cause| BadInput(format!("{}: {}", source.name, printable(&cause))))
}

/// The entries of a built-in file.
fn presets(yaml: &str) -> Vec<(String, Node)> {
    let entry = |(name, preset): &(Node, Node)| Ok((name.text()?.to_owned(), preset.clone()));
    let document = Node::parse(&Source { name: "presets".into(), text: yaml.into() });
    let entries =
        document.and_then(|document| document.entries()?.iter().map(entry).collect::<Read<_>>());
    entries.expect("the built-in presets are valid")
}

fn from_document(document: &Node, name: &str, folder: &Path) -> Read<Scenario> {
    let fields = document.fields(keys::SCENARIO)?;
    let mut warnings = Vec::new();
    let cluster = cluster::read(fields.required("cluster")?, folder, &mut warnings)?;
    let (mut library, warning) =
        fields.optional("library", |node| node.with(Library::named))?.unwrap_or_default();
    warnings.extend(warning);
    let workload = workload::read(fields.get("workload"), &cluster, folder, None)?;
    warnings.extend(workload.models.iter().flat_map(|(used, _)| used.model().warnings.clone()));
    Ok(Scenario {
        name: name.into(),
        env: fields
            .optional("env", |node| environment(node, &mut library, &mut warnings))?
            .unwrap_or_default(),
        launch: fields.optional("launch", Node::word)?.unwrap_or(LaunchMode::ProcessPerGpu),
        written_workload: fields
            .get("workload")
            .filter(|_| !workload.models.is_empty())
            .map(|node| Arc::new((node.clone(), folder.into()))),
        workload,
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
    let fields = node.fields(keys::EXPECT)?;
    Ok(Expectations {
        max_library_memory: fields.optional("max_library_memory", Node::size)?,
        min_headroom: fields.optional("min_headroom", Node::size)?,
        max_leaked: fields.optional("max_leaked", |node| node.number(0, u64::MAX))?,
        max_ttft: fields.optional("max_ttft", |node| node.with(parse_time))?,
        max_tpot: fields.optional("max_tpot", |node| node.with(parse_time))?,
    })
}

impl Scenario {
    pub fn with_workload(&self, workload: Workload) -> Self {
        Self {
            name: self.name.clone(),
            cluster: self.cluster.clone(),
            library: self.library.clone(),
            faults: self.faults.clone(),
            quirks: self.quirks.clone(),
            env: self.env.clone(),
            workload,
            written_workload: None,
            simulation_keys: self.simulation_keys.clone(),
            warnings: self.warnings.clone(),
            ..*self
        }
    }

    /// The same with a training job that takes less memory, if its keys leave a choice.
    pub fn with_leaner_training(&self) -> Read<Option<Self>> {
        let Some(job) = self.workload.training() else { return Ok(None) };
        let Some(budget) = job.tighter_budget() else { return Ok(None) };
        let workload = match self.written_workload.as_deref() {
            Some((node, folder)) => {
                workload::read(Some(node), &self.cluster, folder, Some(budget))?
            }
            None => {
                let job = Training { budget, ..job.clone() };
                workload::workload_of(ModelUse::Training(job), self.workload.ranks)
            }
        };
        let written_workload = self.written_workload.clone();
        Ok(Some(Self { written_workload, ..self.with_workload(workload) }))
    }

    /// The warnings of reading it, and those that any simulation of it deserves.
    pub fn simulation_warnings(&self) -> Vec<String> {
        [self.warnings.clone(), self.library.caveats(&self.cluster)].concat()
    }

    /// `config`, changed by the scenario's `RINGWRIGHT_*` variables.
    pub fn configure(&self, mut config: Config) -> Config {
        for (name, value) in self.env.iter().filter(|(name, _)| name.starts_with("RINGWRIGHT")) {
            config.set(name, value).expect("checked when the scenario was read");
        }
        config
    }
}
