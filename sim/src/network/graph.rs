//! A node's links as a graph, and the shortest routes through it.

use std::collections::BTreeMap;

use crate::Time;
use crate::cluster::Distance;

#[derive(Clone, Debug)]
pub struct Link {
    pub name: String,
    pub rate: f64,
    /// The GPU or NIC whose faults slow it.
    pub owners: Vec<String>,
    /// The least distance of two GPUs whose route takes it.
    pub distance: Distance,
}

/// Links are numbered within the node.
#[derive(Clone, Debug, Default)]
pub struct Route {
    pub links: Vec<u32>,
    pub latency: Time,
}

impl Route {
    pub fn then(&self, next: &Self) -> Self {
        Self {
            links: [&self.links[..], &next.links].concat(),
            latency: self.latency + next.latency,
        }
    }
}

/// For each vertex, its neighbours with the link to them and its latency.
pub struct Graph(pub BTreeMap<String, Vec<(String, u32, Time)>>);

impl Graph {
    /// The routes with the fewest hops, and among them the widest. Only a GPU's neighbour GPUs can
    /// forward through it, and no NIC forwards.
    pub fn routes_from(&self, start: &str, links: &[Link]) -> BTreeMap<&str, Route> {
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
