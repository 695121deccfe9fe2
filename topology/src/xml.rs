//! NCCL's and RCCL's topology XML: a dump, or a cloud's hint, which leaves links to be detected.

use std::collections::{BTreeMap, BTreeSet};

use ringwright_sim::catalogue::Interconnect;

use crate::xml_tree::{Element, Tree};
use crate::{Links, MAX_DEVICES, Nic, Part, Topology, pci_ids};

const NVSWITCH: &str = "0x068000";
const BRIDGE: &str = "0x0604";
const AMAZON: &str = "0x1d0f";

/// By `gcn`, or else by `sm`.
const RELATIVES: [(&str, &str); 13] = [
    ("908", "mi100"),
    ("910", "mi250x"),
    ("90a", "mi250x"),
    ("940", "mi300x"),
    ("942", "mi300x"),
    ("950", "mi355x"),
    ("70", "v100-sxm2-32gb"),
    ("75", "t4"),
    ("80", "a100-sxm-80gb"),
    ("86", "rtx-3090"),
    ("89", "l40s"),
    ("100", "b200"),
    ("120", "rtx-pro-6000"),
];

impl Tree {
    /// The `pci` elements that hold a `child`, and the others that are of one of the classes.
    fn devices(&self, child: &str, classes: &[&str]) -> [BTreeSet<usize>; 2] {
        let holders: BTreeSet<_> = self
            .named(child)
            .filter_map(|(at, _)| self.above(at, "pci").first().copied())
            .collect();
        let is_of_class =
            |pci: &Element| classes.iter().any(|class| pci.get("class").starts_with(class));
        let others =
            self.named("pci").filter(|(at, pci)| is_of_class(pci) && !holders.contains(at));
        let others = others.map(|(at, _)| at).collect();
        [holders, others]
    }

    fn part(&self, at: usize, name: &str) -> Part {
        let numa = self.above(at, "cpu").first().map(|&cpu| self.0[cpu].get("numaid").to_owned());
        let top =
            self.above(at, "pci").pop().filter(|&top| self.0[top].get("class").starts_with(BRIDGE));
        Part { name: name.into(), numa: numa.filter(|numa| !numa.is_empty()), switch: top }
    }

    /// `None` for a hint, and for links that all lead to GPUs which the file does not name.
    fn links(&self, gpus: &[usize]) -> Option<Links> {
        self.named("gpu").next()?;
        let is_amd = self.named("xgmi").next().is_some();
        let mut links =
            Links::new(if is_amd { Interconnect::Xgmi } else { Interconnect::NvlinkMesh });
        let stated: Vec<_> = self.named("nvlink").chain(self.named("xgmi")).collect();
        for &(at, link) in &stated {
            let holder = self.above(at, "pci").first().copied();
            let Some(own) = gpus.iter().position(|&gpu| Some(gpu) == holder) else { continue };
            let peer = gpus.iter().position(|&gpu| self.0[gpu].get("busid") == link.get("target"));
            if link.get("tclass") == NVSWITCH {
                links.kind = Interconnect::NvSwitch;
                links.switched.insert(own);
                links.to_switch +=
                    if own == 0 { link.get("count").parse::<u8>().map_or(0, u32::from) } else { 0 };
            } else if let Some(peer) = peer.filter(|&peer| peer != own) {
                let count = link.get("count").parse::<u8>().unwrap_or(1).max(1);
                links.direct.insert((own.min(peer), own.max(peer)), count.into());
            }
        }
        (stated.is_empty() || links.direct.len() + links.switched.len() > 0).then_some(links)
    }

    /// Each with its kind of network, where that shows.
    fn nics(&self) -> Vec<(Nic, Option<&'static str>)> {
        let mut names = BTreeSet::new();
        let nets = self
            .named("net")
            .filter(|(_, net)| net.get("name").is_empty() || names.insert(net.get("name")));
        let [_, bare] = self.devices("net", &["0x02"]);
        let nic = |at: usize| {
            let own = &self.0[at];
            let card = self.above(at, "pci").first().map(|&pci| &self.0[pci]);
            let name = own.get("name");
            let of_card = |key| card.map_or("", |card| card.get(key));
            let kind = match name {
                _ if name.starts_with("cxi") => Some("slingshot"),
                _ if of_card("vendor") == AMAZON => Some("efa"),
                _ if of_card("class").starts_with("0x0207") => Some("infiniband"),
                _ if name.starts_with("mlx") || name.starts_with("bnxt") => {
                    of_card("class").starts_with("0x0200").then_some("roce")
                }
                _ => (own.get("gdr") == "0").then_some("tcp"),
            };
            // One plugin gives kilobits.
            let megabits = own
                .get("speed")
                .parse::<u32>()
                .ok()
                .map(|speed| if speed > 10_000_000 { speed / 1000 } else { speed });
            let part = self.part(at, if name.is_empty() { of_card("busid") } else { name });
            (
                Nic {
                    part,
                    gigabits: megabits.map(|speed| speed / 1000).filter(|&speed| speed > 0),
                    is_aside: card.is_none(),
                },
                kind,
            )
        };
        nets.map(|(at, _)| at).chain(bare).map(nic).collect()
    }
}

pub fn parse(text: &str) -> Result<Topology, String> {
    let tree = Tree::parse(text)?;
    match &*tree.0[0].name {
        "system" => {}
        "graphs" => return Err("it is an NCCL_GRAPH_FILE of chosen rings and trees, not a topology; NCCL_TOPO_DUMP_FILE writes one".into()),
        other => return Err(format!("its root is `{other}`, and a topology's is `system`")),
    }
    let mut gpus: Vec<_> = tree.devices("gpu", &["0x03", "0x12"]).into_iter().flatten().collect();
    if gpus.len() > MAX_DEVICES {
        return Err(format!("it has more than the limit of {MAX_DEVICES} GPUs"));
    }
    let numbers: BTreeMap<_, _> = tree
        .named("gpu")
        .map(|(_, gpu)| (gpu.parent, gpu.get("dev").parse::<u32>().ok()))
        .collect();
    gpus.sort_by_key(|&at| (numbers.get(&Some(at)).copied().flatten(), tree.0[at].get("busid")));
    let numa: BTreeSet<_> =
        tree.named("cpu").map(|(_, cpu)| [cpu.get("numaid"), cpu.get("affinity")]).collect();
    let numa: BTreeSet<_> =
        numa.iter().filter_map(|names| names.iter().find(|name| !name.is_empty())).collect();
    let device = gpus.first().and_then(|&at| tree.0[at].get("device").strip_prefix("0x"));
    let architecture = tree.named("gpu").next().map(|(_, gpu)| match gpu.get("gcn") {
        "" => gpu.get("sm"),
        gcn => gcn.trim_start_matches("gfx"),
    });
    let (nics, kinds): (Vec<_>, Vec<_>) = tree.nics().into_iter().unzip();
    let mut topology = Topology {
        format: if tree.named("gpu").next().is_some() {
            "NCCL topology dump"
        } else {
            "NCCL topology hint"
        },
        gpus: gpus
            .iter()
            .enumerate()
            .map(|(number, &at)| tree.part(at, &format!("gpu{number}")))
            .collect(),
        numa_nodes: Some(numa.len()).filter(|&count| count > 0),
        links: tree.links(&gpus),
        model: device.and_then(pci_ids::model),
        relative: RELATIVES.iter().find(|each| Some(each.0) == architecture).map(|each| each.1),
        nics,
        network: None,
    };
    let working = topology.working_nics().first().map(|nic| nic.part.clone());
    topology.network = topology
        .nics
        .iter()
        .zip(kinds)
        .find(|(nic, _)| Some(&nic.part) == working.as_ref())
        .and_then(|found| found.1);
    Ok(topology)
}
