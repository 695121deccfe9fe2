//! The `cluster.network` key.

use ringwright_engine::comm::MAX_RANKS;
use ringwright_sim::catalogue::Catalogue;
use ringwright_sim::cluster::Network;
use ringwright_sim::fabric::{Fabric, Layout, Tier};
use ringwright_types::units;

use crate::document::{Fields, Node, Read, Value};

const MAX_UPLINKS: u32 = 65_536;
const LEAVES_PER_DRAGONFLY_POD: u32 = 16;

pub fn seconds(fields: &Fields, key: &str) -> Read<Option<f64>> {
    fields.optional(key, |node| Ok(node.with(units::parse_time)?.as_secs_f64()))
}

pub fn read(fields: &Fields, catalogue: &Catalogue) -> Read<Network> {
    let kind = fields.optional("kind", |node| node.with(|name| catalogue.network(name)))?;
    let mut network = Network::new(
        kind.map_or_else(|| catalogue.network("infiniband"), Ok)
            .map_err(|cause| fields.map.error(cause))?,
    );
    let kind = &mut network.kind;
    kind.speed =
        fields.optional("speed", |node| node.with(units::parse_rate))?.unwrap_or(kind.speed);
    kind.latency = seconds(fields, "latency")?.unwrap_or(kind.latency);
    kind.gpudirect = fields.optional("gpudirect", Node::truth)?.unwrap_or(kind.gpudirect);
    let rate = fields.optional("rate", |node| node.with(units::parse_rate))?;
    network.achieved = rate.map_or(1.0, |rate| rate / network.nic_rate());
    network.fabric = fabric(fields)?;
    Ok(network)
}

fn fabric(fields: &Fields) -> Read<Fabric> {
    let mut fabric = Fabric::new(fields.optional("topology", Node::word)?.unwrap_or(Layout::Rail));
    let leaves = fields.optional("nodes_per_leaf", sizes)?.unwrap_or(fabric.leaves.nodes);
    fabric.leaves = tier(fields, leaves, "")?;
    let usual_pods = (fabric.layout == Layout::Dragonfly)
        .then(|| vec![LEAVES_PER_DRAGONFLY_POD * fabric.leaves.most_nodes()]);
    let pods = fields.optional("nodes_per_pod", sizes)?.or(usual_pods);
    fabric.pods = pods.map(|nodes| tier(fields, nodes, "pod_")).transpose()?;
    for key in ["pod_oversubscription", "pod_uplinks"] {
        if let Some(node) = fields.get(key).filter(|_| fabric.pods.is_none()) {
            return Err(node.error(format!("`{key}` needs `nodes_per_pod`")));
        }
    }
    fabric.load_balancing =
        fields.optional("routing", Node::word)?.unwrap_or(fabric.load_balancing);
    fabric.placement = fields.optional("placement", Node::word)?.unwrap_or(fabric.placement);
    fabric.nodes = fields.optional("fabric_nodes", |node| node.number(1, MAX_RANKS))?.unwrap_or(0);
    fabric.has_sharp = fields.optional("sharp", Node::truth)?.unwrap_or(false);
    Ok(fabric)
}

/// One number of nodes, or a list of them.
fn sizes(node: &Node) -> Read<Vec<u32>> {
    let numbers = match &node.value {
        Value::List(items) if !items.is_empty() => items,
        _ => std::slice::from_ref(node),
    };
    numbers.iter().map(|number| number.number(1, MAX_RANKS)).collect()
}

fn tier(fields: &Fields, nodes: Vec<u32>, prefix: &str) -> Read<Tier> {
    Ok(Tier {
        nodes,
        oversubscription: fields
            .optional(&format!("{prefix}oversubscription"), ratio)?
            .unwrap_or(1.0),
        uplinks: fields
            .optional(&format!("{prefix}uplinks"), |node| node.number(1, MAX_UPLINKS))?,
    })
}

fn ratio(node: &Node) -> Read<f64> {
    node.with(|text| {
        let (down, up) = text.split_once(':').unwrap_or((text, "1"));
        let parts = down.parse::<f64>().ok().zip(up.parse::<f64>().ok());
        let ratio =
            parts.map(|(down, up)| down / up).filter(|ratio| (1.0..=1000.0).contains(ratio));
        ratio.ok_or_else(|| format!("`{text}` is not a ratio from 1 to 1000, such as 4 or 4:1"))
    })
}
