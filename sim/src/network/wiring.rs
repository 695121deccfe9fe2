//! The usual links of a node with each kind of interconnect.

use std::collections::{BTreeMap, BTreeSet};

use super::graph::is;
use crate::Time;
use crate::catalogue::Interconnect;
use crate::cluster::{Network, NodeType, Wire};

pub const PCIE_LATENCY: Time = 0.4e-6;
const SOCKET_LATENCY: Time = 0.3e-6;
/// What peers get of the link between two sockets, in each direction.
const SOCKET_RATE: f64 = 24e9;
const GPUS_PER_SWITCH: u32 = 4;

/// The NVLinks of a DGX-1: two GPUs and the number of links between them, out of six each.
const CUBE_MESH: [(u32, u32, u32); 16] = [
    (0, 1, 1),
    (0, 2, 1),
    (0, 3, 2),
    (0, 4, 2),
    (1, 2, 2),
    (1, 3, 1),
    (1, 5, 2),
    (2, 3, 2),
    (2, 6, 1),
    (3, 7, 1),
    (4, 5, 1),
    (4, 6, 1),
    (4, 7, 2),
    (5, 6, 2),
    (5, 7, 1),
    (6, 7, 2),
];

/// NICs beyond one for each GPU are bonded. Returns how many bonds there are.
pub fn bonds(node: &NodeType) -> u32 {
    if node.wires.is_some() { node.nics } else { node.nics.min(node.gpus) }
}

pub fn usual(node: &NodeType, network: &Network) -> Vec<Wire> {
    let gpu = &node.gpu;
    let gpus = node.gpus;
    let mut wires = Vec::new();
    let mut join = |a: String, b: String, rate: f64, latency: Time| {
        wires.push(Wire { ends: [a, b], rate, latency })
    };
    let name = |index: u32| format!("gpu{index}");
    let pairs = (0..gpus).flat_map(|a| (a + 1..gpus).map(move |b| (a, b)));
    match node.interconnect {
        Interconnect::Pcie | Interconnect::PcieSwitch => {}
        Interconnect::NvSwitch => {
            for a in 0..gpus {
                join(name(a), "nvswitch".into(), gpu.link_rate, gpu.link_latency / 2.0);
            }
        }
        Interconnect::CubeMesh if gpus <= 8 => {
            for (a, b, links) in CUBE_MESH.into_iter().filter(|link| link.1 < gpus) {
                join(name(a), name(b), gpu.link_rate * f64::from(links) / 6.0, gpu.link_latency);
            }
        }
        kind => {
            let is_bridged = kind == Interconnect::NvlinkBridge;
            let size = gpu.mesh_gpus.max(if is_bridged { 2 } else { gpus });
            for (a, b) in pairs.filter(|(a, b)| a / size == b / size) {
                join(name(a), name(b), gpu.link_rate / f64::from(size - 1), gpu.link_latency)
            }
        }
    }

    // Where GPUs have links of their own, each NIC shares a PCIe switch with the GPUs it serves.
    let bonds = bonds(node);
    let socket = |index: u32| format!("cpu{}", index * node.sockets / gpus);
    let switch = |index: u32| match node.interconnect {
        Interconnect::Pcie | Interconnect::NvlinkBridge => None,
        Interconnect::PcieSwitch => Some(index / GPUS_PER_SWITCH),
        _ => Some(index * bonds / gpus),
    };
    let parent =
        |index: u32| switch(index).map_or_else(|| socket(index), |number| format!("pcie{number}"));
    for index in 0..gpus {
        join(name(index), parent(index), gpu.pcie_rate, PCIE_LATENCY);
        if switch(index).is_some() && (index == 0 || switch(index) != switch(index - 1)) {
            join(parent(index), socket(index), gpu.pcie_rate, PCIE_LATENCY);
        }
    }
    for bond in 0..bonds {
        // The NIC's own link to the network is the narrow one.
        let rate = network.nic_rate() * f64::from(node.nics) / f64::from(bonds);
        join(
            format!("nic{bond}"),
            parent((bond * gpus).div_ceil(bonds)),
            rate.max(gpu.pcie_rate),
            0.0,
        );
    }
    wires.extend(socket_links(node.sockets));
    wires
}

pub fn socket_links(sockets: u32) -> impl Iterator<Item = Wire> {
    let wire = |a, b| Wire {
        ends: [a, b].map(|end| format!("cpu{end}")),
        rate: SOCKET_RATE,
        latency: SOCKET_LATENCY,
    };
    (0..sockets).flat_map(move |a| (a + 1..sockets).map(move |b| wire(a, b)))
}

/// Links between the same two ends as one, and likewise switches that join the same GPUs. Traffic is
/// spread over all of them, where a route would take only one.
pub fn merged(wires: &[Wire]) -> Vec<Wire> {
    let mut neighbours = BTreeMap::<&str, BTreeSet<&str>>::new();
    for Wire { ends: [a, b], .. } in wires {
        neighbours.entry(a).or_default().insert(b);
        neighbours.entry(b).or_default().insert(a);
    }
    let mut first_with = BTreeMap::new();
    let mut stand_ins = BTreeMap::new();
    for (&name, joined) in &neighbours {
        let is_switch = !["gpu", "nic", "cpu"].iter().any(|kind| is(name, kind));
        if is_switch && joined.iter().all(|end| is(end, "gpu")) {
            stand_ins.insert(name, *first_with.entry(joined).or_insert(name));
        }
    }
    let mut merged = Vec::<Wire>::new();
    let mut places = BTreeMap::new();
    for wire in wires {
        let ends =
            wire.ends.each_ref().map(|end| stand_ins.get(end.as_str()).copied().unwrap_or(end));
        let place = *places.entry(BTreeSet::from(ends)).or_insert(merged.len());
        match merged.get_mut(place) {
            Some(known) => known.rate += wire.rate,
            None => merged.push(Wire { ends: ends.map(String::from), ..*wire }),
        }
    }
    merged
}
