//! The search for rings that together fill a node's links.
//!
//! All rings carry the same share of a message, so the busiest link sets their rate. Each ring in turn
//! is taken out and laid again where links are cheapest, and links that stay the busiest get dearer.

use crate::cluster::Distance;
use crate::network::Node;

/// Rings that come this near the bound are taken at once.
pub const NEAR_ENOUGH: f64 = 0.98;
const USUAL_MOST_RINGS: usize = 16;
/// The rounds of one search, times the members.
const EFFORT: usize = 480;
/// Partial rings that are tried in the search for one.
const MOST_TRIES: u32 = 400;

#[derive(Clone, Default)]
pub struct Found {
    /// Each is an order of the members' places in their list.
    pub orders: Vec<Vec<usize>>,
    /// The bytes a second of all together.
    pub rate: f64,
    /// Whether they need only the GPUs' own links.
    pub is_linked: bool,
}

/// Some different GPUs of one node.
pub struct Members<'a> {
    pub node: &'a Node,
    pub gpus: &'a [u32],
}

/// A branch-and-bound search for the cheapest order.
struct Tour<'a> {
    costs: &'a [Vec<f64>],
    /// For each member, the others from the cheapest on.
    nearest: Vec<Vec<usize>>,
    is_closed: bool,
    order: Vec<usize>,
    best: (f64, Vec<usize>),
    tries: u32,
}

impl Tour<'_> {
    fn cheapest(costs: &[Vec<f64>], start: usize, is_closed: bool) -> Vec<usize> {
        let count = costs.len();
        let nearest_to = |from: usize| {
            let mut others: Vec<_> = (1..count).map(|step| (from + step) % count).collect();
            others.sort_by(|&a, &b| costs[from][a].total_cmp(&costs[from][b]));
            others
        };
        let mut tour = Tour {
            costs,
            nearest: (0..count).map(nearest_to).collect(),
            is_closed,
            order: vec![start],
            best: (f64::INFINITY, Vec::new()),
            tries: 0,
        };
        tour.extend(start, 0.0);
        tour.best.1
    }

    fn extend(&mut self, last: usize, cost: f64) {
        let left = self.costs.len() - self.order.len();
        if left == 0 {
            let cost = cost + if self.is_closed { self.costs[last][self.order[0]] } else { 0.0 };
            if cost < self.best.0 {
                self.best = (cost, self.order.clone());
            }
            return;
        }
        for place in 0..self.nearest[last].len() {
            let next = self.nearest[last][place];
            let cost = cost + self.costs[last][next];
            if cost >= self.best.0 || self.tries >= MOST_TRIES {
                return;
            }
            if !self.order.contains(&next) {
                self.tries += 1;
                self.order.push(next);
                self.extend(next, cost);
                self.order.pop();
            }
        }
    }
}

/// `start`, and then the others by turns on either side of it. Between them, the orders from every
/// start in both directions use all links of a whole mesh equally, which a search rarely finds.
fn zigzag(start: usize, members: usize, is_mirrored: bool) -> impl Iterator<Item = usize> {
    (0..members).map(move |step| {
        let distance = step.div_ceil(2);
        let is_ahead = (step % 2 == 1) != is_mirrored;
        (start + if is_ahead { distance } else { members - distance }) % members
    })
}

/// Where the search starts. A closed ring keeps one member out of the zigzag, to close it with.
fn first_orders(starts: &[usize], members: usize, is_closed: bool) -> Vec<Vec<usize>> {
    let order = |(index, &start): (usize, &usize)| {
        if !is_closed {
            return zigzag(start, members, starts[..index].contains(&start)).collect();
        }
        let others = members - 1;
        let rest = zigzag(index % others, others, index / others % 2 == 1);
        [0].into_iter().chain(rest.map(|other| other + 1)).collect()
    };
    starts.iter().enumerate().map(order).collect()
}

impl Members<'_> {
    fn route(&self, from: usize, to: usize) -> &[u32] {
        &self.node.between[self.gpus[from] as usize][self.gpus[to] as usize].links
    }

    fn rate(&self, link: u32) -> f64 {
        self.node.links[link as usize].rate
    }

    fn links_of<'a>(&'a self, order: &'a [usize], is_closed: bool) -> impl Iterator<Item = u32> {
        let next = order.iter().skip(1).chain(order.first().filter(|_| is_closed));
        order.iter().zip(next).flat_map(|(&from, &to)| self.route(from, to)).copied()
    }

    /// The rates of the links by which a member's routes to other members leave it. Where it has
    /// links of its own to members, only those count.
    fn outlets(&self, from: usize) -> Vec<f64> {
        let routes = (0..self.gpus.len()).map(|to| self.route(from, to));
        let has_direct = routes.clone().any(|route| route.len() == 1);
        let usable = routes.filter(|route| !has_direct || route.len() == 1);
        let mut links: Vec<_> = usable.filter_map(|route| route.first().copied()).collect();
        links.sort_unstable();
        links.dedup();
        links.into_iter().map(|link| self.rate(link)).collect()
    }

    /// The rate of the narrowest of those links.
    pub fn narrowest(&self) -> f64 {
        (0..self.gpus.len()).flat_map(|from| self.outlets(from)).fold(f64::MAX, f64::min)
    }

    /// No rings can carry more than the member with the least outlets sends.
    fn bound(&self) -> f64 {
        (0..self.gpus.len()).map(|from| self.outlets(from).iter().sum()).fold(f64::MAX, f64::min)
    }

    /// The fastest set of at most `most` rings within the node.
    pub fn rings(&self, most: usize) -> Found {
        let bound = self.bound();
        let one_a_link = (bound / self.narrowest()).round() as usize;
        let counts = [one_a_link, 2 * one_a_link].into_iter().chain(1..=USUAL_MOST_RINGS);
        let mut best = Found::default();
        for count in counts.filter(|count| (1..=most).contains(count)) {
            let found = self.search(&vec![0; count], true, bound);
            if found.rate > best.rate / NEAR_ENOUGH {
                best = found;
            }
            if best.rate >= NEAR_ENOUGH * bound {
                break;
            }
        }
        best
    }

    /// A path through the node from each of `starts`, for rings that go on to other nodes.
    pub fn paths(&self, starts: &[usize]) -> Found {
        let members = self.gpus.len() as f64;
        self.search(starts, false, self.bound() * members / (members - 1.0))
    }

    fn search(&self, starts: &[usize], is_closed: bool, bound: f64) -> Found {
        let members = self.gpus.len();
        let rings = starts.len() as f64;
        let widest = (0..members).flat_map(|from| self.outlets(from)).fold(0.0, f64::max);
        let bound = bound.min(rings * widest);
        let mut uses = vec![0.0; self.node.links.len()];
        let mut prices = vec![1.0; self.node.links.len()];
        let mut orders = first_orders(starts, members, is_closed);
        for link in orders.iter().flat_map(|order| self.links_of(order, is_closed)) {
            uses[link as usize] += 1.0;
        }
        let mut best = Found::default();
        for round in 0..=EFFORT.div_ceil(members) {
            for (order, &start) in orders.iter_mut().zip(starts).filter(|_| round > 0) {
                for link in self.links_of(order, is_closed) {
                    uses[link as usize] -= 1.0;
                }
                // A high power makes the busiest links count most.
                let cost_of = |&link: &u32| {
                    let load = |uses: f64| (uses * widest / self.rate(link)).powi(4);
                    let known = uses[link as usize];
                    prices[link as usize] * (load(known + 1.0) - load(known))
                };
                let costs_from = |from| {
                    (0..members).map(|to| self.route(from, to).iter().map(cost_of).sum()).collect()
                };
                let costs: Vec<Vec<f64>> = (0..members).map(costs_from).collect();
                *order = Tour::cheapest(&costs, start, is_closed);
                for link in self.links_of(order, is_closed) {
                    uses[link as usize] += 1.0;
                }
            }
            let loads = || uses.iter().zip(&self.node.links).map(|(uses, link)| uses / link.rate);
            let busiest = loads().fold(0.0, f64::max);
            if rings / busiest > best.rate {
                let mut used = uses.iter().zip(&self.node.links).filter(|(uses, _)| **uses > 0.0);
                let is_linked = used.all(|(_, link)| link.distance <= Distance::OwnLinks);
                best = Found { orders: orders.clone(), rate: rings / busiest, is_linked };
            }
            if best.rate >= NEAR_ENOUGH * bound {
                break;
            }
            for (price, load) in prices.iter_mut().zip(loads()) {
                *price *= if load >= NEAR_ENOUGH * busiest { 1.5 } else { 1.0 };
            }
        }
        best
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalogue::{Catalogue, Interconnect};
    use crate::cluster::{Network, NodeType};

    /// The shares of a GPU's links' rate that rings and paths among these GPUs get.
    fn shares(interconnect: Interconnect, installed: u32, gpus: &[u32]) -> [f64; 2] {
        let catalogue = Catalogue::built_in();
        let mut kind = NodeType::new(catalogue.gpu("v100").unwrap(), installed);
        kind.interconnect = interconnect;
        let network = Network::new(catalogue.network("infiniband").unwrap());
        let members = Members { node: &Node::new(&kind, &network, false).unwrap(), gpus };
        let starts = Vec::from_iter(0..gpus.len());
        [members.rings(32), members.paths(&starts)].map(|found| found.rate / kind.gpu.link_rate)
    }

    #[test]
    fn rings_fill_whole_meshes_and_get_only_their_own_part_of_one() {
        for gpus in [4, 5, 6, 8, 12] {
            let [rings, paths] = shares(Interconnect::Xgmi, gpus, &Vec::from_iter(0..gpus));
            assert!((rings - 1.0).abs() < 1e-6, "{gpus}: {rings}");
            assert!(gpus == 5 || paths > 1.0, "{gpus}: {paths}");
        }
        assert!((shares(Interconnect::CubeMesh, 8, &Vec::from_iter(0..8))[0] - 1.0).abs() < 1e-6);
        assert!((shares(Interconnect::CubeMesh, 8, &[0, 1, 2, 3])[0] - 4.0 / 6.0).abs() < 1e-6);
        assert!((shares(Interconnect::Xgmi, 8, &[2, 5])[0] - 1.0 / 7.0).abs() < 1e-6);
    }
}
