//! The `cluster` key.

use ringwright_engine::communicator::MAX_RANKS;
use ringwright_engine::units;
use ringwright_sim::catalogue::Catalogue;
use ringwright_sim::cluster::{Cluster, NodeType};

use crate::document::{Node, Read};

pub fn read(node: &Node) -> Read<Cluster> {
    let fields = node.fields(&[
        "nodes",
        "gpus_per_node",
        "gpu",
        "memory",
        "interconnect",
        "p2p",
        "ranks_per_gpu",
        "network",
    ])?;
    let catalogue = Catalogue::built_in();
    let gpu = fields.required("gpu")?.with(|name| catalogue.gpu(name))?;
    let mut machine = NodeType::new(gpu, fields.required("gpus_per_node")?.number(1, 128)?);
    machine.gpu.memory = fields.optional("memory", Node::size)?.unwrap_or(gpu.memory);
    machine.interconnect = fields.optional("interconnect", Node::word)?.unwrap_or(gpu.interconnect);
    machine.p2p = fields.optional("p2p", Node::truth)?.unwrap_or(true);
    let mut kind = catalogue.network("infiniband").map_err(|cause| node.error(cause))?.clone();
    if let Some(network) =
        fields.optional("network", |node| node.fields(&["kind", "nics_per_node", "speed"]))?
    {
        kind = network
            .optional("kind", |node| node.with(|name| catalogue.network(name).cloned()))?
            .unwrap_or(kind);
        kind.speed =
            network.optional("speed", |node| node.with(units::parse_rate))?.unwrap_or(kind.speed);
        machine.nics =
            network.optional("nics_per_node", |node| node.number(1, 128))?.unwrap_or(machine.nics);
    }
    let nodes =
        fields.optional("nodes", |node| node.number(1, MAX_RANKS / machine.gpus))?.unwrap_or(1);
    let mut cluster = Cluster::uniform(machine, nodes, &kind);
    let most = (MAX_RANKS / cluster.gpus()).min(31);
    cluster.ranks_per_gpu =
        fields.optional("ranks_per_gpu", |node| node.number(1, most))?.unwrap_or(1);
    Ok(cluster)
}
