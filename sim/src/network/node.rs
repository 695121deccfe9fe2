//! The links inside one type of node, and the routes over them.

use std::collections::BTreeMap;

use super::graph::{Graph, Link, Route, is};
use super::wiring;
use super::wiring::PCIE_LATENCY;
use crate::Time;
use crate::cluster::{Distance, Network, NodeType};

/// A write to the device's own memory, until another block sees it.
const MEMORY_LATENCY: Time = 0.6e-6;
/// What is left of a PCIe link's rate when a peer must read the bytes back from host memory.
const THROUGH_HOST: f64 = 0.8;

/// Link `g` is the memory of GPU `g`.
pub struct Node {
    pub links: Vec<Link>,
    /// By source GPU, then destination GPU.
    pub between: Vec<Vec<Route>>,
    /// Likewise, for a library that has fallen back on host memory.
    pub through_host: Vec<Vec<Route>>,
    /// For each GPU, all its links to other GPUs as one, out and in.
    pub ports: Vec<[u32; 2]>,
    /// Whether it matters to a ring in which order it passes the GPUs.
    pub is_irregular: bool,
    /// Whether any two GPUs are within the node's `p2p_distance`.
    pub has_near_pair: bool,
    /// For each GPU, its NIC, and the routes out to the network and in from it.
    pub network: Vec<(u32, [Route; 2])>,
    /// By GPU and then NIC, the route out to the network, if there is one.
    pub outward: Vec<Vec<Option<Route>>>,
}

fn distance_over(ends: [&str; 2]) -> Distance {
    let count = |kind| ends.iter().filter(|end| end.contains(kind)).count();
    match (count("cpu"), count("pcie")) {
        (2, _) => Distance::SeveralSockets,
        (1, _) => Distance::OneSocket,
        (_, 2) => Distance::SeveralSwitches,
        (_, 1) => Distance::OneSwitch,
        _ => Distance::OwnLinks,
    }
}

fn distance(route: &Route, links: &[Link]) -> Distance {
    let distances = route.links.iter().map(|&link| links[link as usize].distance);
    distances.max().unwrap_or(Distance::SameGpu)
}

impl Node {
    /// Takes the GPUs' numbers within the node.
    pub fn is_linked(&self, from: u32, to: u32) -> bool {
        distance(&self.between[from as usize][to as usize], &self.links) <= Distance::OwnLinks
    }
    /// Fails if explicit links leave a GPU without a route that it needs.
    pub fn new(node: &NodeType, network: &Network, needs_network: bool) -> Result<Self, String> {
        let gpus = node.gpus;
        let mut links = Vec::new();
        let mut graph = Graph(BTreeMap::new());
        let mut add = |name: String, rate: f64, owners: &[&String], distance| {
            links.push(Link {
                name,
                rate,
                owners: owners.iter().map(|&owner| owner.clone()).collect(),
                distance,
            });
            links.len() as u32 - 1
        };
        let names: Vec<_> = (0..gpus).map(|index| format!("gpu{index}")).collect();
        for name in &names {
            add(format!("{name} memory"), node.gpu.memory_rate, &[], Distance::SameGpu);
        }
        let mut both_ways = |name: &String, what: &str, rate| {
            ["out", "in"]
                .map(|way| add(format!("{name}{what} {way}"), rate, &[name], Distance::OwnLinks))
        };
        let ports =
            names.iter().map(|name| both_ways(name, " links", node.gpu.link_rate)).collect();
        let bonds = wiring::bonds(node);
        let bond_rate = network.nic_rate() * f64::from(node.nics) / f64::from(bonds.max(1));
        let nics: Vec<_> =
            (0..bonds).map(|bond| both_ways(&format!("nic{bond}"), "", bond_rate)).collect();
        let wires =
            node.wires.as_deref().map_or_else(|| wiring::usual(node, network), wiring::merged);
        for wire in &wires {
            let [a, b] = &wire.ends;
            let is_usual_pcie =
                node.wires.is_none() && is(a, "gpu") && !is(b, "gpu") && b != "nvswitch";
            let rate =
                if is_usual_pcie && !node.p2p { wire.rate * THROUGH_HOST } else { wire.rate };
            let owners: Vec<_> = [a, b].into_iter().filter(|end| is(end, "gpu")).collect();
            for (from, to) in [(a, b), (b, a)] {
                let link = add(format!("{from} to {to}"), rate, &owners, distance_over([a, b]));
                graph.0.entry(from.clone()).or_default().push((to.clone(), link, wire.latency));
            }
        }

        let all: BTreeMap<&str, _> =
            graph.0.keys().map(|name| (&**name, graph.routes_from(name, &links))).collect();
        let direct = |from: &str, to: &str| {
            all.get(from)
                .and_then(|routes| routes.get(to))
                .ok_or(format!("no links lead from {from} to {to}"))
        };
        let nearest = |from: &str, kind: &str| {
            let reached = || all.get(from).into_iter().flatten().filter(|(name, _)| is(name, kind));
            let hops = reached()
                .map(|(_, route)| route.links.len())
                .min()
                .ok_or(format!("no links lead from {from} to a {kind}"))?;
            let mut nearest: Vec<&str> = reached()
                .filter(|(_, route)| route.links.len() == hops)
                .map(|(name, _)| *name)
                .collect();
            nearest.sort_by_key(|name| name.len());
            Ok::<_, String>(nearest)
        };
        // Through the memory of the processor that is nearest to `gpu`, unless `is_direct`.
        let route = |from: &str, to: &str, gpu: &str, is_direct: bool| {
            if is_direct {
                return direct(from, to).cloned();
            }
            let host = nearest(gpu, "cpu")?[0];
            let bounce = Route { links: Vec::new(), latency: PCIE_LATENCY };
            Ok(direct(from, host)?.then(&bounce).then(direct(host, to)?))
        };
        let all_pairs = |reach: Distance| {
            let pair = |from: &String, to: &String| {
                if from == to {
                    Ok(Route { links: Vec::new(), latency: MEMORY_LATENCY })
                } else {
                    let is_near = distance(direct(from, to)?, &links) <= reach;
                    route(from, to, to, is_near)
                }
            };
            let from_one = |from| names.iter().map(|to| pair(from, to)).collect();
            names.iter().map(from_one).collect::<Result<Vec<Vec<_>>, String>>()
        };
        let between = all_pairs(if node.p2p { node.p2p_distance } else { Distance::SameGpu })?;
        let is_near =
            |route: &Route| !route.links.is_empty() && distance(route, &links) <= node.p2p_distance;
        let of_gpus = names.iter().flat_map(|from| names.iter().flat_map(|to| direct(from, to)));
        let has_near_pair = of_gpus.into_iter().any(is_near);
        // Explicit links may leave the processors out.
        let through_host = all_pairs(Distance::SameGpu).unwrap_or_else(|_| between.clone());

        let connected = if needs_network { &names[..] } else { &[] };
        let choices =
            connected.iter().map(|name| nearest(name, "nic")).collect::<Result<Vec<_>, _>>()?;
        let is_direct = network.kind.gpudirect && node.gpudirect;
        let to_network = |(index, choice): (usize, &Vec<&str>)| {
            // GPUs with the same nearest NICs share them out evenly.
            let rivals =
                |among: &[Vec<&str>]| among.iter().filter(|other| *other == choice).count();
            let name = &names[index];
            let nic = choice[rivals(&choices[..index]) * choice.len() / rivals(&choices)];
            let number: u32 = nic[3..].parse().unwrap_or(0);
            let [out, back] =
                nics[number as usize].map(|link| Route { links: vec![link], latency: 0.0 });
            Ok((
                number,
                [
                    route(name, nic, name, is_direct)?.then(&out),
                    back.then(&route(nic, name, name, is_direct)?),
                ],
            ))
        };
        let network = choices.iter().enumerate().map(to_network).collect::<Result<_, String>>()?;
        let through_each_nic = |name: &String| {
            let through = |(number, [out, _]): (usize, &[u32; 2])| {
                let to_nic = route(name, &format!("nic{number}"), name, is_direct).ok()?;
                Some(to_nic.then(&Route { links: vec![*out], latency: 0.0 }))
            };
            nics.iter().enumerate().map(through).collect()
        };
        let outward = connected.iter().map(through_each_nic).collect();
        let has_direct_links = wires.iter().any(|wire| wire.ends.iter().all(|end| is(end, "gpu")));
        let is_irregular = node.p2p && (has_direct_links || node.wires.is_some());
        Ok(Self {
            links,
            between,
            through_host,
            ports,
            is_irregular,
            has_near_pair,
            network,
            outward,
        })
    }
}
