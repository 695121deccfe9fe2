//! Where a communicator's ranks are, and what the links between them can do.

use std::sync::Arc;

use ringwright_types::Rank;
use rustc_hash::FxHashMap;

use crate::plan::{CHANNEL_GRAIN, MAX_PEERS};
use crate::rank_order::RankOrder;

/// Where a device is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Location {
    pub node: u64,
    /// Ranks of one process share an address space.
    pub process: u64,
    /// The device's UUID.
    pub device: u128,
}

/// Seconds from a kernel's command to the peer's kernel seeing its effect, without the network's
/// own latency: two trips over PCIe, and both proxies.
pub const PROXY_LATENCY: f64 = 3.5e-6;
/// Seconds for which a put occupies a proxy.
pub const PROXY_PUT_TIME: f64 = 0.3e-6;

/// About the bytes of a channel's scratch across nodes.
const USUAL_SCRATCH: f64 = 1.8e6;

/// What a rank's NICs can do together.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct NetworkCosts {
    /// Seconds for a small message, one way.
    pub latency: f64,
    /// Bytes a second, each way.
    pub rate: f64,
    /// The least seconds for which a message occupies them.
    pub message_time: f64,
    /// Whether a large message starts only when its receiver has asked for it.
    pub has_rendezvous: bool,
}

/// Kinds of NIC that differ much in their latency. No driver reports that reliably.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NicClass {
    /// InfiniBand, RoCE or Slingshot.
    Rdma,
    /// Amazon's Elastic Fabric Adapter.
    Efa,
    Sockets,
}

impl NetworkCosts {
    /// The costs of NICs that carry `rate` bytes a second together. The times are those of the
    /// simulator's catalogue, and only rank algorithms.
    pub fn typical(class: NicClass, rate: f64) -> Self {
        let (latency, message_time, rate) = match class {
            NicClass::Rdma => (2.5e-6, 0.6e-6, rate),
            NicClass::Efa => (14e-6, 7.3e-6, rate),
            NicClass::Sockets => (15e-6, 3e-6, rate.min(3.6e9)),
        };
        Self { latency, rate, message_time, has_rendezvous: class != NicClass::Sockets }
    }
}

/// Estimates by which algorithms are ranked. Rates are bytes a second out of one device.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Links {
    /// Seconds for one step between two devices of a node.
    pub local_latency: f64,
    /// The rate when every device of a node sends to every other.
    pub all_pairs_rate: f64,
    /// The rate when every device sends to one neighbour.
    pub neighbour_rate: f64,
    /// Seconds for one step between nodes.
    pub network_latency: f64,
    /// The rate when every device of a node sends to another node.
    pub network_rate: f64,
    /// The least seconds that each message to another node then takes. Each channel sends its own.
    pub message_time: f64,
    /// What a message that is too large to travel inline waits for, beyond `network_latency`.
    pub rendezvous_latency: f64,
}

impl Links {
    pub const PCIE: Self = Self { all_pairs_rate: 8e9, ..Self::uniform(3e-6, 20e9) };
    /// The channels that fill PCIe.
    pub const PCIE_CHANNELS: u32 = 32;

    /// Links with one latency and one rate, whoever talks to whom.
    pub const fn uniform(latency: f64, rate: f64) -> Self {
        Self {
            local_latency: latency,
            all_pairs_rate: rate,
            neighbour_rate: rate,
            network_latency: latency,
            network_rate: rate,
            message_time: 0.6e-6,
            rendezvous_latency: 0.0,
        }
    }

    /// The same links, with a network whose NICs `sharing` ranks have in common.
    pub fn with_network(self, network: NetworkCosts, sharing: u32) -> Self {
        let sharing = f64::from(sharing);
        Self {
            network_latency: self.local_latency + PROXY_LATENCY + network.latency,
            network_rate: network.rate / sharing,
            message_time: (network.message_time * sharing).max(PROXY_PUT_TIME),
            rendezvous_latency: if network.has_rendezvous { 2.0 * network.latency } else { 0.0 },
            ..self
        }
    }

    pub fn slower_of(self, other: Self) -> Self {
        Self {
            local_latency: self.local_latency.max(other.local_latency),
            all_pairs_rate: self.all_pairs_rate.min(other.all_pairs_rate),
            neighbour_rate: self.neighbour_rate.min(other.neighbour_rate),
            network_latency: self.network_latency.max(other.network_latency),
            network_rate: self.network_rate.min(other.network_rate),
            message_time: self.message_time.max(other.message_time),
            rendezvous_latency: self.rendezvous_latency.max(other.rendezvous_latency),
        }
    }
}

/// The same on every rank, so that all ranks make the same choices.
#[derive(Clone, Debug, PartialEq)]
pub struct Topology {
    pub ranks: u32,
    pub nodes: u32,
    /// The size of the equal runs of consecutive ranks that share a node; 1 if there are none.
    pub ranks_per_node: u32,
    /// The most ranks on one device.
    pub ranks_per_device: u32,
    pub one_process: bool,
    pub links: Links,
    /// It is set if rings and trees visit the ranks in another order than their own.
    pub order: Option<Arc<RankOrder>>,
}

impl Topology {
    pub fn new(locations: &[Location], links: Links) -> Self {
        let mut nodes = FxHashMap::<u64, u32>::default();
        let mut devices = FxHashMap::<(u64, u128), u32>::default();
        for location in locations {
            *nodes.entry(location.node).or_default() += 1;
            *devices.entry((location.node, location.device)).or_default() += 1;
        }
        let runs = locations.chunk_by(|a, b| a.node == b.node);
        let address_space = |at: &Location| (at.node, at.process);
        Self {
            ranks: locations.len() as u32,
            nodes: nodes.len() as u32,
            ranks_per_node: equal_run_length(runs.map(<[_]>::len)),
            ranks_per_device: devices.into_values().max().unwrap_or(1),
            one_process: locations.windows(2).all(|w| address_space(&w[0]) == address_space(&w[1])),
            links,
            order: None,
        }
    }

    /// The same members, numbered by their positions in the order.
    pub fn by_position(&self) -> Self {
        let ranks_per_node =
            self.order.as_ref().map_or(self.ranks_per_node, |order| order.ranks_per_node);
        Self { ranks_per_node, order: None, ..*self }
    }

    pub fn position_of(&self, rank: Rank) -> u32 {
        self.order.as_ref().map_or(rank, |order| order.positions[rank as usize])
    }

    pub fn rank_at(&self, position: u32) -> Rank {
        self.order.as_ref().map_or(position, |order| order.ranks[position as usize])
    }

    pub fn logical_nodes(&self) -> u32 {
        self.ranks / self.ranks_per_node
    }

    /// Seconds for a step that may leave the node.
    pub fn far_latency(&self) -> f64 {
        if self.nodes > 1 { self.links.network_latency } else { self.links.local_latency }
    }

    /// The rate between neighbours that may be on different nodes.
    pub fn far_rate(&self) -> f64 {
        let local = self.links.neighbour_rate;
        if self.nodes > 1 { self.links.network_rate.min(local) } else { local }
    }

    /// Seconds for the handshakes with this many remote peers. Within a node no algorithm needs more
    /// time for them than another.
    pub fn handshake_time(&self, remote_peers: f64) -> f64 {
        let Links { network_latency, message_time, .. } = self.links;
        if self.nodes > 1 { network_latency + remote_peers * message_time } else { 0.0 }
    }

    pub fn remote_ranks(&self) -> f64 {
        f64::from(self.ranks - self.ranks / self.nodes)
    }

    /// Seconds for a rank to send `bytes` to every other rank at once.
    pub fn all_pairs_time(&self, bytes: f64) -> f64 {
        let local = f64::from(self.ranks / self.nodes);
        let inside = (local - 1.0) / self.links.all_pairs_rate;
        (bytes * inside).max(self.remote_ranks() * self.network_time(bytes))
    }

    /// Seconds for which sending `bytes` to one rank of another node occupies the NIC.
    fn network_time(&self, bytes: f64) -> f64 {
        // Scratch has two slots to receive and two to send for each peer of a round.
        let largest_chunk = USUAL_SCRATCH / 4.0 / f64::from(self.ranks.min(32));
        let messages = (bytes / CHANNEL_GRAIN as f64).clamp(1.0, 16.0).max(bytes / largest_chunk);
        (bytes / self.links.network_rate).max(messages * (self.links.message_time + PROXY_PUT_TIME))
    }
}

/// The largest number that divides all of these lengths, and that one operand can name.
pub(crate) fn equal_run_length(lengths: impl Iterator<Item = usize>) -> u32 {
    let common = lengths.fold(0, |common, length| greatest_common_divisor(common, length as u32));
    (1..=MAX_PEERS.min(common)).rfind(|size| common.is_multiple_of(*size)).unwrap_or(1)
}

fn greatest_common_divisor(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_nodes(nodes: &[u64]) -> Topology {
        let buffer = |(&node, device)| Location { node, process: 0, device };
        let locations: Vec<_> = nodes.iter().zip(0..).map(buffer).collect();
        Topology::new(&locations, Links::uniform(1e-6, 1e9))
    }

    #[test]
    fn ranks_per_node_divides_every_run_of_a_node() {
        assert_eq!(on_nodes(&[0, 0, 0, 1, 1, 1]).ranks_per_node, 3);
        assert_eq!(on_nodes(&[0, 0, 0, 0, 1, 1]).ranks_per_node, 2);
        assert_eq!(on_nodes(&[0, 1, 0, 1]).ranks_per_node, 1);
        assert_eq!(on_nodes(&[7; 256]).ranks_per_node, 64);
    }
}
