//! What the `training` and `inference` steps read alike.

use ringwright_sim::catalogue::Gpu;
use ringwright_sim::cluster::Cluster;

use crate::document::{Fields, Node, Read};

pub const MAX_TOKENS: u64 = 1 << 24;

/// The slowest GPU's speed and the smallest one's memory, shared among its ranks.
pub fn weakest_gpu(cluster: &Cluster) -> Gpu {
    let gpus = || cluster.nodes.iter().map(|(node, _)| &node.gpu);
    let least = |of: fn(&Gpu) -> f64| {
        gpus().map(of).fold(f64::MAX, f64::min) / f64::from(cluster.ranks_per_gpu)
    };
    let flops = least(|gpu| gpu.flops);
    let memory = least(|gpu| gpu.memory as f64) as u64;
    let memory_rate = least(|gpu| gpu.memory_rate);
    let slowest = gpus().min_by(|a, b| a.flops.total_cmp(&b.flops));
    Gpu { flops, memory, memory_rate, ..slowest.unwrap_or(&cluster.node(0).gpu).clone() }
}

/// `None` if it is left out or `auto`.
pub fn stated<'a>(fields: &Fields<'a>, key: &str) -> Option<&'a Node> {
    fields.get(key).filter(|node| !node.is("auto"))
}

pub fn count(fields: &Fields, key: &str, most: u64) -> Read<Option<u64>> {
    stated(fields, key).map(|node| node.number(1, most)).transpose()
}

pub fn share(fields: &Fields, key: &str) -> Read<Option<f64>> {
    let read = |text: &str| {
        let share = text.strip_suffix('%').map_or(text.parse(), |percent| {
            percent.trim().parse().map(|percent: f64| percent / 100.0)
        });
        share
            .ok()
            .filter(|share| (0.01..=1.0).contains(share))
            .ok_or(format!("`{text}` is not a share from 1% to 100%, such as 0.5"))
    };
    stated(fields, key).map(|node| node.with(read)).transpose()
}
