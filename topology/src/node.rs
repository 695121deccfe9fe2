//! A topology as the node of a cluster.

use ringwright_sim::catalogue::{Interconnect, STAND_IN};
use ringwright_sim::cluster::{NodeType, Wire};
use ringwright_sim::network::{PCIE_LATENCY, socket_links};

use crate::{Part, Topology, distinct, pairs};

impl Topology {
    /// The nearest of the usual kinds, and whether it is the whole truth.
    fn interconnect(&self) -> Option<(Interconnect, bool)> {
        let links = self.links.as_ref()?;
        let gpus = self.gpus.len();
        let linked = self.linked_pairs();
        let shares_a_switch = |(a, b): (usize, usize)| {
            self.gpus[a].switch.is_some() && self.gpus[a].switch == self.gpus[b].switch
        };
        let is_cube = links.kind == Interconnect::NvlinkMesh && (gpus, linked) == (8, 16);
        Some(match linked {
            0 if pairs(gpus).any(shares_a_switch) => (Interconnect::PcieSwitch, false),
            0 => (Interconnect::Pcie, true),
            _ if is_cube => (Interconnect::CubeMesh, true),
            _ => (links.kind, linked == pairs(gpus).count()),
        })
    }

    /// The most links that one GPU has to the others.
    fn links_of_one(&self) -> u32 {
        let Some(links) = &self.links else { return 0 };
        let of_gpu = |number| {
            let own = links.direct.iter().filter(|((a, b), _)| [*a, *b].contains(&number));
            own.map(|(_, count)| count).sum::<u32>()
        };
        (0..self.gpus.len()).map(of_gpu).fold(links.to_switch, u32::max)
    }

    /// A GPU that such a machine might have.
    fn likely_model(&self) -> &'static str {
        match self.interconnect().map(|found| found.0) {
            Some(Interconnect::CubeMesh) => "v100-sxm2-32gb",
            Some(Interconnect::Xgmi) if self.linked_pairs() == pairs(8).count() => "mi300x",
            Some(Interconnect::Xgmi) => "mi250x",
            Some(Interconnect::NvSwitch | Interconnect::NvlinkMesh) => match self.links_of_one() {
                1..=4 => "rtx-3090",
                5..=6 => "v100-sxm2-32gb",
                8 => "h800",
                7..=12 => "a100-sxm-80gb",
                _ => STAND_IN,
            },
            _ => STAND_IN,
        }
    }

    /// The keys of a `cluster` in YAML: those that it states, and guesses.
    /// `is_given` says which keys the scenario has itself.
    pub fn keys(&self, is_given: impl Fn(&str) -> bool, warnings: &mut Vec<String>) -> [String; 2] {
        let model = self.model.or(self.relative).unwrap_or(self.likely_model());
        let nics = self.working_nics();
        if self.model.is_none() && !is_given("gpu") {
            warnings.push(format!(
                "the topology does not say which GPU it has; `gpu: {model}` is assumed"
            ));
        }
        if self.links.is_none() && !is_given("interconnect") && !is_given("links") {
            warnings.push("the topology does not say how the GPUs are linked; the GPU's usual `interconnect` is assumed".into());
        }
        let is_resized = is_given("gpus_per_node");
        let sockets = distinct(self.gpus.iter().map(|gpu| &gpu.numa)).filter(|_| !is_resized);
        let network = [
            self.network.map(|kind| format!("kind: {kind}")),
            (!nics.is_empty()).then(|| format!("nics_per_node: {}", nics.len())),
            nics.first().and_then(|nic| nic.gigabits).map(|speed| format!("speed: {speed}Gb/s")),
        ];
        let keys = [
            self.model.map(|model| format!("gpu: {model}")),
            (!self.gpus.is_empty()).then(|| format!("gpus_per_node: {}", self.gpus.len())),
            self.interconnect().map(|(kind, _)| format!("interconnect: {kind}")),
            // More NUMA nodes than this are parts of two sockets.
            sockets.map(|sockets| format!("sockets: {}", sockets.min(2))),
            Some(format!(
                "network: {{ {} }}",
                network.into_iter().flatten().collect::<Vec<_>>().join(", ")
            )),
        ];
        [keys.into_iter().flatten().map(|key| key + "\n").collect(), format!("gpu: {model}")]
    }

    /// Gives the node the links that the file shows.
    pub fn apply_links(&self, node: &mut NodeType) {
        let used = self.links_of_one();
        if self.interconnect() == Some((Interconnect::NvlinkMesh, true)) {
            // NVLinks that lead to no GPU of the file lead to GPUs that it does not show.
            let each = (used / (self.gpus.len() as u32 - 1)).max(1);
            node.gpu.mesh_gpus = node.gpu.nvlinks.max(used) / each + 1;
        }
        node.wires = self.wires(node);
    }

    /// Its links one by one, if the node's `interconnect` does not do them justice.
    fn wires(&self, node: &NodeType) -> Option<Vec<Wire>> {
        let (kind, is_usual) = self.interconnect()?;
        let links = self.links.as_ref()?;
        let gpu = &node.gpu;
        if is_usual || kind != node.interconnect || node.gpus as usize > self.gpus.len() {
            return None;
        }
        let gpus = &self.gpus[..node.gpus as usize];
        let mut wires = Vec::new();
        let mut join = |a: String, b: String, rate: f64, latency: f64| {
            wires.push(Wire { ends: [a, b], rate, latency })
        };
        let name = |number: usize| format!("gpu{number}");
        let most = self.links_of_one().max(gpu.nvlinks);
        let direct =
            links.direct.iter().map(|(&pair, &count)| (pair, f64::from(count) / f64::from(most)));
        for ((a, b), share) in direct.chain(links.on_one_card.iter().map(|&pair| (pair, 1.0))) {
            if b < gpus.len() {
                join(name(a), name(b), gpu.link_rate * share, gpu.link_latency);
            }
        }
        for &number in links.switched.range(..gpus.len()) {
            join(name(number), "nvswitch".into(), gpu.link_rate, gpu.link_latency / 2.0);
        }

        let mut numa: Vec<_> = gpus.iter().map(|part| &part.numa).collect();
        numa.sort();
        numa.dedup();
        let socket = |part: &Part| {
            let position = numa.iter().position(|known| **known == part.numa).unwrap_or(0);
            format!("cpu{}", position * node.sockets as usize / numa.len())
        };
        let stated = self.working_nics();
        let nic = |number: usize| {
            if stated.len() == node.nics as usize {
                stated[number].part.clone()
            } else {
                Part { switch: None, ..gpus[number * gpus.len() / node.nics as usize].clone() }
            }
        };
        let nics = (0..node.nics as usize).map(|number| (format!("nic{number}"), nic(number)));
        let mut switches = Vec::new();
        for (name, part) in (0..).map(name).zip(gpus.iter().cloned()).chain(nics) {
            let parent =
                part.switch.map_or_else(|| socket(&part), |number| format!("pcie{number}"));
            if part.switch.is_some() && !switches.contains(&parent) {
                join(parent.clone(), socket(&part), gpu.pcie_rate, PCIE_LATENCY);
                switches.push(parent.clone());
            }
            join(name, parent, gpu.pcie_rate, PCIE_LATENCY);
        }
        wires.extend(socket_links(node.sockets));
        Some(wires)
    }
}
