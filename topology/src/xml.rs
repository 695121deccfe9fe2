//! NCCL's and RCCL's topology XML: a dump, or a cloud's hint, which leaves links to be detected.

use std::collections::{BTreeMap, BTreeSet};

use quick_xml::events::{BytesStart, Event};
use ringwright_sim::catalogue::Interconnect;

use crate::{Links, MAX_DEVICES, Nic, Part, Topology};

const MAX_DEPTH: usize = 64;
const MAX_ELEMENTS: usize = 100_000;
const NVSWITCH: &str = "0x068000";
const BRIDGE: &str = "0x0604";
const AMAZON: &str = "0x1d0f";
/// By PCI device id.
const MODELS: [(&str, &str); 22] = [
    ("1db1", "v100-sxm2-16gb"),
    ("1db5", "v100-sxm2-32gb"),
    ("1eb8", "t4"),
    ("1e04", "rtx-2080-ti"),
    ("1e07", "rtx-2080-ti"),
    ("20b0", "a100-sxm-40gb"),
    ("20b2", "a100-sxm-80gb"),
    ("20f1", "a100-pcie-40gb"),
    ("2204", "rtx-3090"),
    ("2684", "rtx-4090"),
    ("26b9", "l40s"),
    ("2330", "h100-sxm"),
    ("2324", "h800"),
    ("2335", "h200"),
    ("2342", "gh200"),
    ("2901", "b200"),
    ("2941", "gb200"),
    ("738c", "mi100"),
    ("7408", "mi250x"),
    ("740c", "mi250x"),
    ("74a1", "mi300x"),
    ("74b5", "mi300x"),
];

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

struct Element {
    name: String,
    attributes: BTreeMap<String, String>,
    parent: Option<usize>,
}

impl Element {
    fn get(&self, name: &str) -> &str {
        self.attributes.get(name).map_or("", |value| value.trim())
    }
}

struct Tree(Vec<Element>);

fn element(start: &BytesStart, parent: Option<usize>) -> Result<Element, String> {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let mut attributes = start.attributes();
    let pairs = attributes
        .with_checks(false)
        .map(|each| each.map(|each| (text(each.key.0), text(&each.value))));
    let attributes = pairs.collect::<Result<_, _>>().map_err(|error| error.to_string())?;
    Ok(Element { name: text(start.name().0), attributes, parent })
}

impl Tree {
    /// Entities are never expanded.
    fn parse(text: &str) -> Result<Self, String> {
        let mut reader = quick_xml::Reader::from_str(text);
        let mut all = Vec::new();
        let mut open = Vec::new();
        while all.is_empty() || !open.is_empty() {
            let event = reader.read_event();
            let read = &text.as_bytes()[..text.len().min(reader.buffer_position() as usize)];
            let fail = |cause: String| {
                format!("line {}: {cause}", 1 + read.iter().filter(|&&byte| byte == b'\n').count())
            };
            match event.map_err(|error| fail(error.to_string()))? {
                Event::Start(start) => {
                    all.push(element(&start, open.last().copied()).map_err(fail)?);
                    open.push(all.len() - 1);
                }
                Event::Empty(start) => {
                    all.push(element(&start, open.last().copied()).map_err(fail)?)
                }
                Event::End(_) => drop(open.pop()),
                Event::Eof => return Err("the XML is cut short".into()),
                _ => {}
            }
            if open.len() > MAX_DEPTH || all.len() > MAX_ELEMENTS {
                return Err(format!(
                    "the XML is over the limit of {MAX_DEPTH} levels or {MAX_ELEMENTS} elements"
                ));
            }
        }
        Ok(Self(all))
    }

    fn named<'a>(&'a self, name: &'a str) -> impl Iterator<Item = (usize, &'a Element)> {
        self.0.iter().enumerate().filter(move |(_, element)| element.name == name)
    }

    /// From the element itself upwards.
    fn above(&self, at: usize, name: &str) -> Vec<usize> {
        let path = std::iter::successors(Some(at), |&at| self.0[at].parent);
        path.filter(|&at| self.0[at].name == name).collect()
    }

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
        model: MODELS.iter().find(|model| Some(model.0) == device).map(|model| model.1),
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
