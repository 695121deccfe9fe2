//! The XML of hwloc's `lstopo`, versions 1 to 3.

use ringwright_sim::catalogue::Interconnect;
use ringwright_text::pattern;

use crate::xml_tree::Tree;
use crate::{Links, Nic, Part, Topology, pci_ids};

const NVIDIA: &str = "10de";
const AMD: &str = "1002";
const INTEL: &str = "8086";
const NVSWITCH: &str = "0680";
/// As libibverbs numbers a port's states.
const PORT_ACTIVE: &str = "4";
/// An NVLink's megabytes a second, of every generation from Volta to Hopper.
const NVLINK_RATE: u32 = 25_000;

/// A PCI device's element and ids.
#[derive(Clone, Copy)]
struct Device<'a> {
    at: usize,
    class: &'a str,
    vendor: &'a str,
    id: &'a str,
}

impl Device<'_> {
    /// A board's own display chip is none.
    fn is_gpu(&self) -> bool {
        match self.class {
            "0300" => [NVIDIA, AMD].contains(&self.vendor),
            "0302" | "0380" | "1200" => [NVIDIA, AMD, INTEL].contains(&self.vendor),
            _ => false,
        }
    }
}

struct Machine<'a> {
    tree: &'a Tree,
    devices: Vec<Device<'a>>,
}

impl<'a> Machine<'a> {
    fn new(tree: &'a Tree) -> Self {
        let device = |(at, _)| {
            let ids = pattern!(r"^([0-9a-f]{4}) \[([0-9a-f]{4}):([0-9a-f]{4})\]");
            let (_, [class, vendor, id]) =
                ids.captures(tree.0.get::<usize>(at)?.get("pci_type"))?.extract();
            Some(Device { at, class, vendor, id })
        };
        let devices = tree.named("object").filter(|(_, object)| object.get("type") == "pcidev");
        Self { tree, devices: devices.filter_map(device).collect() }
    }

    fn part(&self, at: usize, name: String) -> Part {
        let above = self.tree.above(at, "object");
        let attribute = |at: usize, name| self.tree.0[at].get(name);
        let nodeset = above.iter().map(|&at| attribute(at, "nodeset")).find(|set| !set.is_empty());
        let mut numa_nodes =
            self.tree.named("object").filter(|(_, each)| each.get("type") == "numanode");
        let numa = numa_nodes.find(|(_, node)| Some(node.get("nodeset")) == nodeset);
        let package =
            above.iter().find(|&&at| ["package", "socket"].contains(&attribute(at, "type")));
        let numa = numa.map(|(at, _)| at).or(package.copied());
        // From the top come the host bridge, the root port, and then a switch's upstream port.
        let switch = above.iter().rev().filter(|&&at| attribute(at, "type") == "bridge").nth(2);
        Part {
            name,
            numa: numa.map(|at| attribute(at, "os_index").into()),
            switch: switch.copied(),
        }
    }

    /// Whether it lists the states of its ports, and none is active.
    fn is_down(&self, device: &Device) -> bool {
        let is_state = pattern!("^port[0-9]+state$");
        let states = self.tree.named("info").filter(|(at, info)| {
            is_state.is_match(info.get("name"))
                && self.tree.above(*at, "object").contains(&device.at)
        });
        let states = Vec::from_iter(states.map(|(_, info)| info.get("value")));
        !states.is_empty() && !states.contains(&PORT_ACTIVE)
    }

    /// With its kind of network, where that shows.
    fn nic(&self, device: &Device) -> (Nic, Option<&'static str>) {
        let kind = match (device.vendor, device.class) {
            (_, "0207" | "0c06") => Some("infiniband"),
            ("17db", _) => Some("slingshot"),
            ("1d0f", _) if device.id.starts_with("efa") => Some("efa"),
            ("15b3", _) => Some("roce"),
            _ => None,
        };
        let children = self.tree.named("object").filter(|(_, each)| each.parent == Some(device.at));
        let name = children
            .last()
            .map_or(self.tree.0[device.at].get("pci_busid"), |(_, last)| last.get("name"));
        let part = self.part(device.at, name.into());
        (Nic { part, gigabits: None, is_aside: kind.is_none() }, kind)
    }

    /// The entries of a distance matrix that are not 0, with the two devices of each.
    fn distances(&self, name: &str) -> Option<Vec<([Device<'a>; 2], u32)>> {
        let elements = &self.tree.0;
        let matrix = elements
            .iter()
            .position(|each| each.name.starts_with("distances2") && each.get("name") == name)?;
        let words = |name: &'a str| {
            let lists = self.tree.named(name).filter(move |(_, list)| list.parent == Some(matrix));
            lists.flat_map(|(_, list)| list.text.split_whitespace())
        };
        let device = |index: &str| {
            let number = index.rsplit(':').next()?;
            let (at, _) =
                self.tree.named("object").find(|(_, each)| each.get("gp_index") == number)?;
            let above = self.tree.above(at, "object");
            self.devices.iter().find(|device| above.contains(&device.at)).copied()
        };
        let members: Vec<_> = words("indexes").take(crate::MAX_DEVICES).map(device).collect();
        let pairs = members.iter().flat_map(|from| members.iter().map(move |to| (from, to)));
        let entry = |((from, to), value): ((&Option<Device<'a>>, &Option<Device<'a>>), &str)| {
            Some(([(*from)?, (*to)?], value.parse().ok().filter(|&value| value > 0)?))
        };
        Some(pairs.zip(words("u64values")).filter_map(entry).collect())
    }

    /// `None` unless hwloc was built with the vendor's library, or shows an NVSwitch.
    fn links(&self, gpus: &[Device]) -> Option<Links> {
        let is_switch = |device: &Device| (device.class, device.vendor) == (NVSWITCH, NVIDIA);
        if self.devices.iter().any(is_switch) {
            return Some(Links {
                switched: (0..gpus.len()).collect(),
                ..Links::new(Interconnect::NvSwitch)
            });
        }
        let (kind, entries) = match self.distances("nvlinkbandwidth") {
            Some(entries) => (Interconnect::NvlinkMesh, entries),
            None => (Interconnect::Xgmi, self.distances("xgmihops")?),
        };
        let mut links = Links::new(kind);
        for (ends, value) in entries {
            let count = if kind == Interconnect::Xgmi {
                u32::from(value == 1)
            } else {
                value.div_ceil(NVLINK_RATE)
            };
            let ends = ends.map(|end| gpus.iter().position(|gpu| gpu.at == end.at));
            if let [Some(a), Some(b)] = ends
                && a < b
                && count > 0
            {
                links.direct.insert((a, b), count.min(u8::MAX.into()));
            }
        }
        Some(links)
    }
}

pub fn parse(text: &str) -> Result<Topology, String> {
    let tree = Tree::parse(text)?;
    let machine = Machine::new(&tree);
    if machine.devices.is_empty() {
        return Err("lstopo has listed no PCI device; run it without `--no-io`".into());
    }
    if machine.devices.len() > 4 * crate::MAX_DEVICES {
        return Err(format!(
            "it has more than the limit of {} PCI devices",
            4 * crate::MAX_DEVICES
        ));
    }
    let mut gpus: Vec<_> = machine.devices.iter().copied().filter(Device::is_gpu).collect();
    gpus.sort_by_key(|gpu| tree.0[gpu.at].get("pci_busid"));
    let is_nic = |device: &&Device| {
        (device.class.starts_with("02") || device.class == "0c06") && !machine.is_down(device)
    };
    let (nics, kinds): (Vec<_>, Vec<_>) =
        machine.devices.iter().filter(is_nic).map(|nic| machine.nic(nic)).unzip();
    let numa_nodes =
        tree.named("object").filter(|(_, each)| each.get("type") == "numanode").count();
    let part = |(number, gpu): (usize, &Device)| machine.part(gpu.at, format!("gpu{number}"));
    Ok(Topology {
        format: "lstopo",
        gpus: gpus.iter().enumerate().map(part).collect(),
        nics,
        numa_nodes: Some(numa_nodes.max(1)),
        links: machine.links(&gpus),
        model: gpus.first().and_then(|gpu| pci_ids::model(gpu.id)),
        relative: None,
        network: kinds.into_iter().flatten().min(),
    })
}
