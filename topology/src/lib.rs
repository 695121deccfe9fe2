//! One machine or a fabric, as a vendor's tool or a topology file describes it.

mod amd;
mod drawing;
mod fabric;
mod hwloc;
mod matrix;
mod node;
mod pci_ids;
mod table;
mod xml;
mod xml_tree;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

pub use fabric::FabricFile;
use ringwright_sim::catalogue::{Catalogue, Interconnect};
use ringwright_text::{BadInput, Source, printable, without_colours};

const MAX_DEVICES: usize = 1024;

#[derive(Clone, Debug, Default)]
pub struct Topology {
    format: &'static str,
    gpus: Vec<Part>,
    nics: Vec<Nic>,
    numa_nodes: Option<usize>,
    /// `None` if the file does not say whether there are any.
    links: Option<Links>,
    /// In the catalogue.
    model: Option<&'static str>,
    /// One of the same architecture or vendor, where the model is not known.
    relative: Option<&'static str>,
    network: Option<&'static str>,
}

/// A device on the PCIe tree.
#[derive(Clone, Debug, Default, PartialEq)]
struct Part {
    name: String,
    numa: Option<String>,
    /// The same for devices under one PCIe switch.
    switch: Option<usize>,
}

#[derive(Clone, Debug, Default)]
struct Nic {
    part: Part,
    gigabits: Option<u32>,
    /// Whether collectives would pass it over: it is virtual, or far from every GPU.
    is_aside: bool,
}

/// Between GPUs, besides PCIe.
#[derive(Clone, Debug)]
struct Links {
    kind: Interconnect,
    /// The GPUs on the NVSwitch.
    switched: BTreeSet<usize>,
    /// The lower GPU first, with the number of links.
    direct: BTreeMap<(usize, usize), u32>,
    /// Tiles of one Intel card.
    on_one_card: BTreeSet<(usize, usize)>,
    /// The NVLinks from each GPU to the switch; 0 if that is not known.
    to_switch: u32,
}

impl Links {
    fn new(kind: Interconnect) -> Self {
        Self {
            kind,
            switched: BTreeSet::new(),
            direct: BTreeMap::new(),
            on_one_card: BTreeSet::new(),
            to_switch: 0,
        }
    }

    fn joins(&self, a: usize, b: usize) -> bool {
        self.direct.contains_key(&(a, b))
            || self.switched.contains(&a) && self.switched.contains(&b)
    }
}

/// In lower case, without colours, and with one kind of line end.
fn plain(text: &str) -> String {
    without_colours(text).to_lowercase().replace("\r\n", "\n").replace('\r', "\n")
}

fn pairs(count: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..count).flat_map(move |a| (a + 1..count).map(move |b| (a, b)))
}

/// For each of `count` things, the lowest that a chain of `joined` pairs leads to.
fn components(count: usize, joined: impl Fn(usize, usize) -> bool) -> Vec<usize> {
    let mut lowest: Vec<_> = (0..count).collect();
    for (a, b) in pairs(count).filter(|&(a, b)| joined(a, b)) {
        let kept = lowest[a].min(lowest[b]);
        let merged = lowest[a].max(lowest[b]);
        for each in lowest.iter_mut().filter(|each| kept != merged && **each == merged) {
            *each = kept;
        }
    }
    lowest
}

fn distinct<'a>(names: impl Iterator<Item = &'a Option<String>>) -> Option<usize> {
    Some(names.flatten().collect::<BTreeSet<_>>().len()).filter(|&count| count > 0)
}

impl Topology {
    pub fn read(path: &Path) -> Result<Self, BadInput> {
        Self::of(&Source::file(path)?)
    }

    pub fn of(Source { name, text }: &Source) -> Result<Self, BadInput> {
        Self::parse(text).map_err(|cause| BadInput(format!("{name}: {}", printable(&cause))))
    }

    /// Tells the format from the content.
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = plain(text);
        let has = |words: &[&str]| words.iter().any(|word| text.contains(word));
        let mut topology = if has(&["<topology"]) && has(&["<object"]) {
            hwloc::parse(&text)
        } else if has(&["<system", "<graphs", "<algo"]) {
            xml::parse(&text)
        } else if has(&["\"gpu\""]) {
            amd::json(&text)
        } else if has(&amd::SIGNS) {
            amd::tables(&text)
        } else {
            matrix::parse(&text)
        }?;
        // A pasted page may name the GPU elsewhere, as PyTorch's `collect_env` does.
        topology.model = topology.model.or_else(|| Catalogue::built_in().named_in(&text));
        match topology.gpus.len().max(topology.nics.len()) {
            ..=MAX_DEVICES => Ok(topology),
            _ => Err(format!("it has more than the limit of {MAX_DEVICES} GPUs or NICs")),
        }
    }

    /// A machine on which no tool has found a GPU.
    pub fn without_gpus(numa_nodes: Option<usize>) -> Self {
        Self {
            format: "this machine, on which no vendor's tool answers",
            numa_nodes,
            ..Self::default()
        }
    }

    pub fn has_gpus(&self) -> bool {
        !self.gpus.is_empty()
    }

    fn linked_pairs(&self) -> usize {
        let joined =
            |links: &Links| pairs(self.gpus.len()).filter(|&(a, b)| links.joins(a, b)).count();
        self.links.as_ref().map_or(0, joined)
    }

    fn reachable_pairs(&self) -> usize {
        let Some(links) = &self.links else { return 0 };
        let joined = |a, b| links.joins(a, b) || links.on_one_card.contains(&(a, b));
        let lowest = components(self.gpus.len(), joined);
        pairs(lowest.len()).filter(|&(a, b)| lowest[a] == lowest[b]).count()
    }

    /// The NICs that collectives would use: the fastest that are not aside.
    fn working_nics(&self) -> Vec<&Nic> {
        let are_all_aside = self.nics.iter().all(|nic| nic.is_aside);
        let near = || self.nics.iter().filter(|nic| are_all_aside || !nic.is_aside);
        let fastest = near().map(|nic| nic.gigabits).max();
        near().filter(|nic| Some(nic.gigabits) == fastest).collect()
    }

    fn unknowns(&self) -> Vec<&'static str> {
        let nics = self.working_nics();
        let all = [
            (self.gpus.is_empty(), "the number of GPUs"),
            (self.model.is_none(), "the GPU's model"),
            (self.links.is_none(), "the links between GPUs, which may well exist"),
            (self.numa_nodes.is_none(), "the NUMA nodes"),
            (nics.is_empty(), "the NICs"),
            (nics.first().is_some_and(|nic| nic.gigabits.is_none()), "the NICs' speed"),
            (self.network.is_none(), "the kind of network"),
        ];
        all.into_iter().filter_map(|(is_unknown, what)| is_unknown.then_some(what)).collect()
    }
}
