//! A first estimate of a call's time, for choices that must be made before anything is simulated.

use ringwright_sim::cluster::Cluster;
use ringwright_types::operation::Collective;

/// What every call takes, and what each further rank of a ring adds.
const CALL_SECONDS: f64 = 10e-6;
const HOP_SECONDS: f64 = 2e-6;

#[derive(Clone, Copy, Debug)]
pub struct Links {
    /// The consecutive ranks that need no NIC to reach each other.
    pub domain: u64,
    local_rate: f64,
    /// `None` if the GPUs have no links of their own.
    link_latency: Option<f64>,
    /// One rank's share of its node's NICs.
    network_rate: f64,
}

impl Links {
    pub fn new(cluster: &Cluster) -> Self {
        let node = cluster.node(0);
        let ranks = node.gpus * cluster.ranks_per_gpu;
        let has_links = node.interconnect.is_fast() && node.p2p;
        Self {
            domain: u64::from(ranks) * u64::from(cluster.nvlink_nodes),
            local_rate: if has_links { node.gpu.link_rate } else { node.gpu.pcie_rate },
            link_latency: has_links.then_some(node.gpu.link_latency),
            network_rate: cluster.network.nic_rate() * f64::from(node.nics.max(1))
                / f64::from(ranks),
        }
    }

    /// Of one kernel that meets its peers twice and reads their memory, if it can reach them.
    pub fn direct_all_reduce(&self, bytes: u64, size: u64) -> Option<f64> {
        let latency = self.link_latency.filter(|_| size <= self.domain)?;
        let moved = bytes as f64 * Collective::AllReduce.bus_factor(size as u32);
        Some(4.0 * latency + moved / self.local_rate)
    }

    /// For a group of `size` ranks that are `stride` apart.
    pub fn seconds(&self, collective: Collective, bytes: u64, size: u64, stride: u64) -> f64 {
        let local = (self.domain / stride).clamp(1, size) as f64;
        let ranks = size as f64;
        let bytes = bytes as f64;
        let is_local = local == ranks;
        let moving = match collective {
            Collective::SendRecv if is_local => bytes / self.local_rate,
            Collective::SendRecv => bytes / self.network_rate,
            Collective::AllToAll => {
                let block = bytes / ranks;
                let near = block * (local - 1.0) / self.local_rate;
                near.max(block * (ranks - local) / self.network_rate)
            }
            _ => {
                let across = if is_local { f64::MAX } else { local * self.network_rate };
                let rate = self.local_rate.min(across);
                bytes * collective.bus_factor(size as u32) / rate + ranks * HOP_SECONDS
            }
        };
        CALL_SECONDS + moving
    }
}
