//! A scenario's document, which can still be changed.

use std::path::{Path, PathBuf};

use ringwright_text::{BadInput, Source};
use ringwright_workloads::ModelUse;

use super::{from_document, inference, training};
use crate::Scenario;
use crate::document::{Node, Read, Value};

const MODEL_STEPS: [&str; 2] = ["training", "inference"];

#[derive(Clone)]
pub struct ScenarioDoc {
    name: String,
    /// Where relative paths start.
    folder: PathBuf,
    document: Node,
}

/// The first map under `node` that has `key`: the path to that key, and its value.
fn find<'a>(node: &'a Node, key: &str) -> Option<(String, &'a Node)> {
    let within = |name: &str, child: &'a Node| {
        find(child, key).map(|(path, found)| (format!("{name}.{path}"), found))
    };
    match &node.value {
        Value::List(items) => {
            items.iter().enumerate().find_map(|(at, item)| within(&at.to_string(), item))
        }
        Value::Map(entries) => entries.iter().find_map(|(name, value)| {
            if name.is(key) { Some((key.into(), value)) } else { within(name.text().ok()?, value) }
        }),
        _ => None,
    }
}

impl ScenarioDoc {
    pub fn read(path: &Path, overrides: &[String]) -> Read<Self> {
        Self::new(&crate::examples::file_or_example(path)?, path.parent().unwrap_or(path))?
            .with(overrides)
    }

    pub fn new(source: &Source, folder: &Path) -> Read<Self> {
        Ok(Self {
            name: source.name.clone(),
            folder: folder.into(),
            document: Node::parse(source)?,
        })
    }

    /// A key may start with `training` or `inference`, for the first such step.
    pub fn with(&self, overrides: &[String]) -> Read<Self> {
        let mut doc = self.clone();
        for assignment in overrides {
            let in_full = |step: &&str| {
                let rest = assignment.strip_prefix(step).filter(|rest| rest.starts_with('.'))?;
                Some(find(&doc.document, step)?.0 + rest)
            };
            let in_full = MODEL_STEPS.iter().find_map(in_full);
            doc.document.set(in_full.as_ref().unwrap_or(assignment))?;
        }
        Ok(doc)
    }

    pub fn scenario(&self) -> Read<Scenario> {
        from_document(&self.document, &self.name, &self.folder)
    }

    /// The kind of step that a plan is for: `training`, or else `inference`.
    pub fn model_step(&self) -> Read<&'static str> {
        let kind = MODEL_STEPS.into_iter().find(|kind| find(&self.document, kind).is_some());
        kind.ok_or_else(|| {
            BadInput(format!("{}: there is no `training` or `inference` step to plan", self.name))
        })
    }

    /// The scenario without its workload, and the first such step, whatever that one's layout.
    pub fn model(&self) -> Read<(Scenario, ModelUse)> {
        let scenario = self.with(&["workload=[]".into()])?.scenario()?;
        let kind = self.model_step()?;
        let step = find(&self.document, kind).map_or(&self.document, |found| found.1);
        let model = if kind == "training" {
            let job = training::read(step, &scenario.cluster, &self.folder, None)?;
            find(step, "global_batch")
                .ok_or_else(|| step.error("a plan needs a `global_batch`"))?;
            ModelUse::Training(job)
        } else {
            ModelUse::Inference(inference::read(step, &scenario.cluster, &self.folder)?)
        };
        Ok((scenario, model))
    }

    pub fn names_a_library(&self) -> bool {
        self.document.entries().is_ok_and(|all| all.iter().any(|(key, _)| key.is("library")))
    }

    /// All but the workload and its faults, in a form that can be saved in any folder.
    pub fn hardware_yaml(&self) -> String {
        let mut document = self.document.clone();
        for key in ["from", "catalogue", "network.from"] {
            let child = |node: &'_ Node, name: &str| {
                node.entries()
                    .ok()?
                    .iter()
                    .find(|(key, _)| key.is(name))
                    .map(|(_, value)| value.clone())
            };
            let given = child(&self.document, "cluster").and_then(|cluster| {
                key.split('.').try_fold(cluster, |node, name| child(&node, name))
            });
            let path = given
                .and_then(|found| std::path::absolute(self.folder.join(found.text().ok()?)).ok());
            path.and_then(|path| {
                document.set(&format!("cluster.{key}={}", serde_json::to_string(&path).ok()?)).ok()
            });
        }
        let entries = document.entries().unwrap_or_default().iter();
        let kept = entries
            .filter(|(key, _)| !["workload", "faults", "expect"].iter().any(|name| key.is(name)));
        kept.map(|(key, value)| format!("{key}: {value}\n")).collect()
    }
}
