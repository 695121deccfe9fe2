//! The links inside one type of node, and the routes over them.

use std::collections::BTreeMap;

use super::wiring;
use super::wiring::PCIE_LATENCY;
use crate::Time;
use crate::cluster::{Network, NodeType};

/// A write to the device's own memory, until another block sees it.
const MEMORY_LATENCY: Time = 0.6e-6;
/// What is left of a PCIe link's rate when a peer must read the bytes back from host memory.
const THROUGH_HOST: f64 = 0.8;

#[derive(Clone, Debug)]
pub struct Link {
    pub name: String,
    pub rate: f64,
    /// The GPU or NIC whose faults slow it.
    pub owners: Vec<String>,
}

/// Links are numbered within the node.
#[derive(Clone, Debug, Default)]
pub struct Route {
    pub links: Vec<u32>,
    pub latency: Time,
}

impl Route {
    fn then(&self, next: &Self) -> Self {
        Self {
            links: [&self.links[..], &next.links].concat(),
            latency: self.latency + next.latency,
        }
    }
}

/// Link `g` is the memory of GPU `g`.
pub struct Node {
    pub links: Vec<Link>,
    /// By source GPU, then destination GPU.
    pub between: Vec<Vec<Route>>,
    /// Likewise, for a library that has fallen back on host memory.
    pub through_host: Vec<Vec<Route>>,
    /// For each GPU, all its links to other GPUs as one, out and in.
    pub ports: Vec<[u32; 2]>,
    /// Whether those links form a mesh, over which a library can spread its rings.
    pub is_mesh: bool,
    /// For each GPU, its NIC, and the routes out to the network and in from it.
    pub network: Vec<(u32, [Route; 2])>,
}

/// For each vertex, its neighbours with the link to them and its latency.
struct Graph(BTreeMap<String, Vec<(String, u32, Time)>>);

impl Graph {
    /// The routes with the fewest hops, and among them the widest. Only a GPU's neighbour GPUs can
    /// forward through it, and no NIC forwards.
    fn routes_from(&self, start: &str, links: &[Link]) -> BTreeMap<&str, Route> {
        let width = |route: &Route| {
            route.links.iter().map(|&link| links[link as usize].rate).fold(f64::MAX, f64::min)
        };
        let mut found: BTreeMap<&str, Route> = self
            .0
            .get_key_value(start)
            .map(|(name, _)| (&**name, Route::default()))
            .into_iter()
            .collect();
        let mut frontier: Vec<&str> = found.keys().copied().collect();
        while !frontier.is_empty() {
            let mut next = BTreeMap::<&str, Route>::new();
            for vertex in frontier {
                for (neighbour, link, latency) in &self.0[vertex] {
                    let among_gpus = [start, vertex, neighbour].iter().all(|name| is(name, "gpu"));
                    let forwards =
                        vertex == start || among_gpus || !is(vertex, "gpu") && !is(vertex, "nic");
                    let route =
                        found[vertex].then(&Route { links: vec![*link], latency: *latency });
                    if forwards
                        && !found.contains_key(&**neighbour)
                        && next.get(&**neighbour).is_none_or(|best| width(&route) > width(best))
                    {
                        next.insert(neighbour, route);
                    }
                }
            }
            frontier = next.keys().copied().collect();
            found.append(&mut next);
        }
        found
    }
}

/// Whether `name` is `kind` and a number.
pub fn is(name: &str, kind: &str) -> bool {
    name.strip_prefix(kind).is_some_and(|number| number.parse::<u32>().is_ok())
}

impl Node {
    /// Fails if explicit links leave a GPU without a route that it needs.
    pub fn new(node: &NodeType, network: &Network, needs_network: bool) -> Result<Self, String> {
        let gpus = node.gpus;
        let mut links = Vec::new();
        let mut graph = Graph(BTreeMap::new());
        let mut add = |name: String, rate: f64, owners: &[&String]| {
            links.push(Link {
                name,
                rate,
                owners: owners.iter().map(|&owner| owner.clone()).collect(),
            });
            links.len() as u32 - 1
        };
        let names: Vec<_> = (0..gpus).map(|index| format!("gpu{index}")).collect();
        for name in &names {
            add(format!("{name} memory"), node.gpu.memory_rate, &[]);
        }
        let mut both_ways = |name: &String, what: &str, rate| {
            ["out", "in"].map(|way| add(format!("{name}{what} {way}"), rate, &[name]))
        };
        let ports =
            names.iter().map(|name| both_ways(name, " links", node.gpu.link_rate)).collect();
        let bonds = wiring::bonds(node);
        let bond_rate = network.nic_rate() * f64::from(node.nics) / f64::from(bonds.max(1));
        let nics: Vec<_> =
            (0..bonds).map(|bond| both_ways(&format!("nic{bond}"), "", bond_rate)).collect();
        for wire in node.wires.clone().unwrap_or_else(|| wiring::usual(node, network)) {
            let [a, b] = &wire.ends;
            let is_usual_pcie =
                node.wires.is_none() && is(a, "gpu") && !is(b, "gpu") && b != "nvswitch";
            let rate =
                if is_usual_pcie && !node.p2p { wire.rate * THROUGH_HOST } else { wire.rate };
            let owners: Vec<_> = [a, b].into_iter().filter(|end| is(end, "gpu")).collect();
            for (from, to) in [(a, b), (b, a)] {
                let link = add(format!("{from} to {to}"), rate, &owners);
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
        let all_pairs = |is_direct: bool| {
            let pair = |from: &String, to: &String| {
                if from == to {
                    Ok(Route { links: Vec::new(), latency: MEMORY_LATENCY })
                } else {
                    route(from, to, to, is_direct)
                }
            };
            let from_one = |from| names.iter().map(|to| pair(from, to)).collect();
            names.iter().map(from_one).collect::<Result<Vec<Vec<_>>, String>>()
        };
        let between = all_pairs(node.p2p)?;
        // Explicit links may leave the processors out.
        let through_host = all_pairs(false).unwrap_or_else(|_| between.clone());

        let connected = if needs_network { &names[..] } else { &[] };
        let choices =
            connected.iter().map(|name| nearest(name, "nic")).collect::<Result<Vec<_>, _>>()?;
        let to_network = |(index, choice): (usize, &Vec<&str>)| {
            // GPUs with the same nearest NICs share them out evenly.
            let rivals =
                |among: &[Vec<&str>]| among.iter().filter(|other| *other == choice).count();
            let name = &names[index];
            let nic = choice[rivals(&choices[..index]) * choice.len() / rivals(&choices)];
            let number: u32 = nic[3..].parse().unwrap_or(0);
            let [out, back] =
                nics[number as usize].map(|link| Route { links: vec![link], latency: 0.0 });
            let is_direct = network.kind.gpudirect && node.gpudirect;
            Ok((
                number,
                [
                    route(name, nic, name, is_direct)?.then(&out),
                    back.then(&route(nic, name, name, is_direct)?),
                ],
            ))
        };
        let network = choices.iter().enumerate().map(to_network).collect::<Result<_, String>>()?;
        let is_mesh = node.wires.is_none()
            && node.p2p
            && node.interconnect.is_fast()
            && !graph.0.contains_key("nvswitch");
        Ok(Self { links, between, through_host, ports, is_mesh, network })
    }
}
