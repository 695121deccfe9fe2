//! Everything that a scenario can name.

use std::fmt;
use std::path::Path;

use ringwright_sim::catalogue::Catalogue;
use ringwright_sim::library::Library;
use ringwright_sim::quirks::Quirk;
use ringwright_text::table::left;
use ringwright_text::{SCHEMA, Table, printable};
use ringwright_types::units::Bytes;
use serde::Serialize;

use crate::examples;
use crate::read::{architecture, cluster};

#[derive(Serialize)]
pub struct Item {
    pub name: String,
    pub description: String,
}

#[derive(Serialize)]
pub struct Listing {
    pub schema: u32,
    pub gpus: Vec<Item>,
    pub networks: Vec<Item>,
    pub presets: Vec<Item>,
    pub models: Vec<Item>,
    pub libraries: Vec<Item>,
    pub quirks: Vec<Item>,
    pub examples: Vec<Item>,
}

fn item(name: &str, description: impl fmt::Display) -> Item {
    Item { name: printable(name), description: printable(&description.to_string()) }
}

impl Listing {
    pub fn new(catalogue: &Catalogue) -> Self {
        let gpus = catalogue.gpus.values().map(|gpu| {
            let rate = if gpu.interconnect.is_fast() { gpu.link_rate } else { gpu.pcie_rate } / 1e9;
            item(
                &gpu.name,
                format_args!(
                    "{}, {} at {rate} GB/s ({})",
                    Bytes(gpu.memory),
                    gpu.interconnect,
                    gpu.source
                ),
            )
        });
        let networks = catalogue.networks.values().map(|kind| {
            if kind.is_nvlink {
                item(&kind.name, "the GPUs' own links")
            } else {
                item(
                    &kind.name,
                    format_args!(
                        "{} Gb/s unless stated, {:.1} µs",
                        kind.speed * 8e-9,
                        kind.latency * 1e6
                    ),
                )
            }
        });
        let presets = cluster::presets().into_iter().filter_map(|(name, preset)| {
            let cluster = cluster::read(&preset, Path::new(""), &mut Vec::new()).ok()?;
            let kind = &cluster.network.kind;
            let nics = cluster.nodes[0].0.nics;
            let network = if kind.is_nvlink {
                String::new()
            } else {
                format!(", {nics} × {} Gb/s {}", kind.speed * 8e-9, kind.name)
            };
            Some(item(&name, cluster.describe() + &network))
        });
        let models = architecture::presets().into_iter().filter_map(|(name, config)| {
            let model = architecture::model(&config, Path::new("")).ok()?;
            Some(item(
                &name,
                format_args!(
                    "{:.1} billion parameters in {} layers",
                    model.parameters() as f64 / 1e9,
                    model.depth()
                ),
            ))
        });
        let vendors = Library::known().into_iter().map(|(name, versions)| item(name, versions));
        let examples = examples::ALL.iter().map(|(name, text)| {
            item(name, text.lines().next().unwrap_or("").trim_start_matches("# "))
        });
        Self {
            schema: SCHEMA,
            gpus: gpus.collect(),
            networks: networks.collect(),
            presets: presets.collect(),
            models: models.collect(),
            libraries: [item("ringwright", "the default")].into_iter().chain(vendors).collect(),
            quirks: Quirk::ALL
                .iter()
                .map(|quirk| item(quirk.name(), quirk.description()))
                .collect(),
            examples: examples.collect(),
        }
    }
}

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { gpus, networks, presets, models, libraries, quirks, examples, .. } = self;
        let sections = [
            ("GPUs", gpus),
            ("Networks", networks),
            ("Presets", presets),
            ("Models", models),
            ("Libraries", libraries),
            ("Quirks", quirks),
            ("Examples", examples),
        ];
        for (title, items) in sections {
            let mut table = Table::new([left(""), left("")]);
            for item in items.iter() {
                table.row(&[&item.name, &item.description]);
            }
            writeln!(f, "{title}{table}")?;
        }
        Ok(())
    }
}
