//! The route between any two GPUs.

use super::graph::Route;
use super::switches::Connection;
use super::{LinkId, Position, SimNetwork};
use crate::Time;
use crate::fabric::Layout;

/// Which of a node's NICs a GPU sends through.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum NicChoice {
    #[default]
    Own,
    /// The one on the receiver's rail, which a ring or a tree reaches on its way through the node.
    SameRail,
    /// The one on the receiver's rail, over PCIe. NCCL tries that before it lets a ring cross rails.
    SameRailOverPcie,
    /// The one on the receiver's rail, by way of that NIC's GPU. NCCL calls this PXN.
    Relayed,
}

/// How a library picks among routes.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    pub nic: NicChoice,
    /// It does not use the links between a node's GPUs.
    pub through_host: bool,
    /// Into how many it divides the traffic between two GPUs of different nodes.
    pub queue_pairs: u32,
}

/// One link of a route.
#[derive(Clone, Copy)]
pub struct Hop {
    pub link: LinkId,
    /// The share of the route's bytes that takes it.
    pub share: f64,
    /// Whether it is on the way between a GPU and its NIC, where each message takes a least time.
    pub is_beside_nic: bool,
}

impl Hop {
    pub fn whole(link: LinkId) -> Self {
        Self { link, share: 1.0, is_beside_nic: false }
    }
}

fn follow(at: Position, route: &Route, is_beside_nic: bool, visit: &mut impl FnMut(Hop)) -> Time {
    for link in &route.links {
        visit(Hop { is_beside_nic, ..Hop::whole(at.first_link + link) });
    }
    route.latency
}

impl SimNetwork {
    /// Visits the links from one GPU to another. Returns the latency, and whether NICs are used.
    pub fn route(
        &self,
        from: u32,
        to: u32,
        routing: Routing,
        mut visit: impl FnMut(Hop),
    ) -> (Time, bool) {
        let gpus = [from, to];
        let [from, to] = gpus.map(|gpu| self.position(gpu));
        if self.domain_at(from) == self.domain_at(to) {
            return (self.route_in_domain(from, to, routing, &mut visit), false);
        }
        let source = &self.runs[from.run].wiring;
        let (in_nic, [_, inward]) = &self.runs[to.run].wiring.network[to.index as usize];
        let is_on_rail = |index: &u32| {
            let nic = source.network[*index as usize].0;
            self.switches.rail_of(nic) == self.switches.rail_of(*in_nic)
        };
        let is_alike = from.run == to.run;
        let must_relay = self.cluster.network.fabric.layout == Layout::RailOnly;
        let mut latency = self.cluster.network.kind.latency;
        let sender = if routing.nic == NicChoice::SameRail && is_alike {
            to.index
        } else if routing.nic == NicChoice::Relayed && is_alike || must_relay {
            let gpus = source.network.len() as u32;
            let candidates = [from.index].into_iter().filter(|_| must_relay).chain(to.index..gpus);
            let index = candidates.chain(0..gpus).find(is_on_rail).unwrap_or(from.index);
            if index != from.index {
                latency +=
                    self.route_in_domain(from, Position { index, ..from }, routing, &mut visit);
            }
            index
        } else {
            from.index
        };
        let (own_nic, [own_way, _]) = &source.network[sender as usize];
        let is_over_pcie = routing.nic == NicChoice::SameRailOverPcie && is_alike;
        let other_way =
            is_over_pcie.then(|| &source.outward[from.index as usize][*in_nic as usize]);
        let (out_nic, outward) = match other_way {
            Some(Some(way)) if sender == from.index => (in_nic, way),
            _ => (own_nic, own_way),
        };
        latency += follow(from, outward, true, &mut visit) + follow(to, inward, true, &mut visit);
        latency += self.switches.route(
            [(from.node, *out_nic), (to.node, *in_nic)],
            Connection { gpus, queue_pairs: routing.queue_pairs },
            |link, share| visit(Hop { share, ..Hop::whole(link) }),
        );
        (latency, true)
    }

    fn route_in_domain(
        &self,
        from: Position,
        to: Position,
        routing: Routing,
        visit: &mut impl FnMut(Hop),
    ) -> Time {
        let source = &self.runs[from.run].wiring;
        let sender = from.index as usize;
        let receiver = to.index as usize;
        let is_local = from.node == to.node;
        if is_local && (sender == receiver || !self.has_domains()) {
            let routes = if routing.through_host { &source.through_host } else { &source.between };
            return follow(from, &routes[sender][receiver], false, visit);
        }
        visit(Hop::whole(from.first_link + source.ports[sender][0]));
        visit(Hop::whole(to.first_link + self.runs[to.run].wiring.ports[receiver][1]));
        let kind = &self.cluster.network.kind;
        let between_nodes = if kind.is_nvlink && !is_local { kind.latency } else { 0.0 };
        self.cluster.nodes[from.run].0.gpu.link_latency + between_nodes
    }
}
