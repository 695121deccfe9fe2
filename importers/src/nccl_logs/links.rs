//! The links between a node's GPUs, from the picture of the system that NCCL logs under GRAPH.

use std::collections::{BTreeMap, HashMap};

use ringwright_scenarios::write::Links;
use ringwright_sim::catalogue::Interconnect;
use ringwright_text::pattern;

const MAX_GPUS: usize = 128;

/// One GPU's links, in GB/s.
#[derive(Default)]
struct Gpu {
    to_switch: f64,
    to_peers: Vec<f64>,
    is_amd: bool,
}

/// The GPUs of one communicator on one node.
#[derive(Default)]
struct Picture {
    gpus: BTreeMap<String, Gpu>,
    /// The GPU whose links are being listed.
    current: Option<String>,
}

#[derive(Default)]
pub struct Pictures {
    /// By the rank that logs it.
    open: HashMap<usize, Picture>,
    largest: Picture,
}

impl Pictures {
    pub fn add(&mut self, logger: usize, text: &str) {
        if text.starts_with("=== system : ") {
            self.close(logger);
            self.open.insert(logger, Picture::default());
        } else if text.starts_with("=====") {
            self.close(logger);
        }
        let Some(picture) = self.open.get_mut(&logger) else { return };
        let link = pattern!(r"^ *\+ ([a-z0-9]+)\[([0-9]{1,5}\.[0-9]+)\] - ([a-z]+)/(\S+)");
        let Some((_, [kind, rate, end, id])) = link.captures(text).map(|found| found.extract())
        else {
            return;
        };
        let rate = rate.parse().unwrap_or(0.0);
        if kind == "pci" {
            picture.current = (end == "gpu" && picture.gpus.len() < MAX_GPUS).then(|| id.into());
            picture.gpus.extend(picture.current.clone().map(|id| (id, Gpu::default())));
        } else if let Some(gpu) = picture.current.as_ref().and_then(|id| picture.gpus.get_mut(id)) {
            gpu.is_amd |= kind == "xgmi";
            match end {
                "nvs" => gpu.to_switch += rate,
                "gpu" if gpu.to_peers.len() < MAX_GPUS => gpu.to_peers.push(rate),
                _ => {}
            }
        }
    }

    fn close(&mut self, logger: usize) {
        let closed = self.open.remove(&logger);
        if let Some(picture) = closed.filter(|picture| picture.gpus.len() > self.largest.gpus.len())
        {
            self.largest = picture;
        }
    }

    /// `None` if no picture has several GPUs. Adds a note if the links are of no usual kind.
    pub fn links(&self, notes: &mut Vec<String>) -> Option<Links> {
        let mut open = Vec::from_iter(&self.open);
        open.sort_by_key(|(logger, _)| **logger);
        let pictures = open.into_iter().map(|(_, picture)| picture).chain([&self.largest]);
        let gpus = &pictures.max_by_key(|picture| picture.gpus.len())?.gpus;
        let first = gpus.values().next().filter(|_| gpus.len() > 1)?;
        let peers = first.to_peers.len();
        let is_regular = gpus.values().all(|gpu| gpu.to_peers.len() == peers);
        let is_even = first.to_peers.iter().all(|&rate| rate == first.to_peers[0]);
        let interconnect = match (gpus.len(), peers) {
            _ if first.to_switch > 0.0 => Interconnect::NvSwitch,
            (_, 0) if is_regular => Interconnect::Pcie,
            (count, _) if is_regular && count == peers + 1 && first.is_amd => Interconnect::Xgmi,
            (count, _) if is_regular && count == peers + 1 => Interconnect::NvlinkMesh,
            (8, 4) if is_regular && !is_even => Interconnect::CubeMesh,
            (count, _) if is_regular && is_even && count % (peers + 1) == 0 => {
                Interconnect::NvlinkBridge
            }
            _ => {
                notes.push(
                    "the GPUs' links are irregular, and are left out; `cluster.links` takes them"
                        .into(),
                );
                return None;
            }
        };
        let is_mesh = peers > 0 && interconnect != Interconnect::CubeMesh;
        Some(Links {
            interconnect: interconnect.name(),
            link_rate: is_mesh
                .then(|| format!("{}GB/s", first.to_peers.iter().sum::<f64>().round().max(1.0))),
            mesh_gpus: is_mesh.then_some(peers + 1),
        })
    }
}
