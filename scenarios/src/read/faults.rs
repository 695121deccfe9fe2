//! The `faults` key, and the distributions in it.

use ringwright_sim::cluster::Cluster;
use ringwright_sim::fabric::Level;
use ringwright_sim::faults::{Distribution, Fault, Pick};
use ringwright_sim::network::SimNetwork;
use ringwright_types::{names, units};

use crate::document::{Fields, Node, Read, Value};
use crate::keys;

pub fn read(list: &Node, cluster: &Cluster) -> Read<Vec<Fault>> {
    let mut faults = Vec::new();
    for fault in list.list()? {
        let kinds = fault.fields(keys::FAULT)?;
        faults.extend(kinds.optional("slow_link", |node| slow_link(node, cluster))?);
        faults.extend(kinds.optional("lost_link", |node| {
            uplinks(&node.fields(keys::LOST_LINK)?, None, cluster)
        })?);
        faults.extend(kinds.optional("link_flap", |node| link_flap(node, cluster))?);
        faults.extend(kinds.optional("straggler", |node| {
            let (rank, factor) = of_rank(node, "factor", cluster)?;
            Ok(Fault::Straggler { rank, factor: factors(factor)? })
        })?);
        faults.extend(kinds.optional("kill", |node| {
            let (rank, at) = of_rank(node, "at", cluster)?;
            Ok(Fault::Kill { rank, at: times(at)? })
        })?);
        if let Some(jitter) = kinds.optional("jitter", |node| node.fields(keys::JITTER))? {
            faults.extend(jitter.optional("compute", factors)?.map(Fault::ComputeJitter));
            faults.extend(jitter.optional("launch", times)?.map(Fault::LaunchJitter));
            faults.extend(jitter.optional("step", times)?.map(Fault::StepJitter));
        }
    }
    Ok(faults)
}

fn factors(node: &Node) -> Read<Distribution> {
    distribution(node, |node| node.number(0.0, 1000.0))
}

fn times(node: &Node) -> Read<Distribution> {
    distribution(node, |node| Ok(node.with(units::parse_time)?.as_secs_f64()))
}

/// The rank that a fault strikes, and its one other value.
fn of_rank<'a>(node: &'a Node, key: &str, cluster: &Cluster) -> Read<(Pick, &'a Node)> {
    let fields = node.fields(&["rank", "probability", key])?;
    let rank = pick(fields.required("rank")?, cluster.ranks(), probability(&fields, "rank")?)?;
    Ok((rank, fields.required(key)?))
}

fn link_flap(node: &Node, cluster: &Cluster) -> Read<Fault> {
    let fields = node.fields(keys::LINK_FLAP)?;
    let (node, nic) = link(&fields, "nic", cluster)?;
    let at = times(fields.required("at")?)?;
    let lasts = times(fields.required("for")?)?;
    Ok(Fault::LinkFlap { node, nic, at, lasts })
}

fn slow_link(node: &Node, cluster: &Cluster) -> Read<Fault> {
    let fields = node.fields(keys::SLOW_LINK)?;
    let places = ["nic", "gpu", "leaf", "pod"];
    let given: Vec<_> = places.into_iter().filter(|key| fields.get(key).is_some()).collect();
    let [key] = given[..] else {
        return Err(node.error("a slow link needs either `nic` or `gpu`, or else `leaf` or `pod`"));
    };
    let factor = distribution(fields.required("factor")?, |node| node.number(0.001, 1.0))?;
    let is_of_node = ["nic", "gpu"].contains(&key);
    let stray = if is_of_node { "count" } else { "node" };
    if let Some(node) = fields.get(stray) {
        return Err(node.error(format!("`{stray}` does not go with `{key}`")));
    }
    if !is_of_node {
        return uplinks(&fields, Some(factor), cluster);
    }
    let (node, number) = link(&fields, key, cluster)?;
    Ok(Fault::SlowLink { node, is_nic: key == "nic", number, factor })
}

fn uplinks(fields: &Fields, factor: Option<Distribution>, cluster: &Cluster) -> Read<Fault> {
    let (level, node) = match (fields.get("leaf"), fields.get("pod")) {
        (Some(node), None) => (Level::Leaf, node),
        (None, Some(node)) => (Level::Pod, node),
        _ => return Err(fields.map.error("a lost link needs either `leaf` or `pod`")),
    };
    let network = SimNetwork::new(cluster, 0).map_err(|cause| node.error(cause))?;
    let switches = network.switch_count(level);
    if switches == 0 {
        return Err(node.error("the fabric has no pods; `network.nodes_per_pod` makes them"));
    }
    let switch = pick(node, switches, probability(fields, level.name())?)?;
    let count = fields.optional("count", |node| node.number(1, 65_536))?.unwrap_or(1);
    Ok(Fault::SlowUplinks { level, switch, count, factor })
}

/// A node, and its `nic` or `gpu`.
fn link(fields: &Fields, key: &str, cluster: &Cluster) -> Read<(Pick, Pick)> {
    // The probability is for each link, so it goes to the last choice that is left open.
    let is_open = fields.required(key)?.is("any");
    let chance = probability(fields, if is_open { key } else { "node" })?;
    let machine = fields
        .optional("node", |node| {
            pick(node, cluster.node_count(), if is_open { 1.0 } else { chance })
        })?
        .unwrap_or(Pick::Number(0));
    let kind = cluster.node(if let Pick::Number(number) = machine { number } else { 0 });
    let number =
        pick(fields.required(key)?, if key == "nic" { kind.nics } else { kind.gpus }, chance)?;
    Ok((machine, number))
}

fn probability(fields: &Fields, key: &str) -> Read<f64> {
    match fields.get("probability") {
        None => Ok(1.0),
        Some(node) if fields.get(key).is_some_and(|choice| choice.is("any")) => {
            node.number(0.0, 1.0)
        }
        Some(node) => Err(node.error(format!("`probability` needs `{key}: any`"))),
    }
}

fn pick(node: &Node, count: u32, probability: f64) -> Read<Pick> {
    match node.text()? {
        _ if count == 0 => Err(node.error("the node has none of these")),
        text if text.starts_with(char::is_alphabetic) => node.with(|word| {
            names::choose(
                "choice",
                word,
                &[("random", Pick::Random), ("any", Pick::Each(probability))],
            )
        }),
        _ => node.number(0, count - 1).map(Pick::Number),
    }
}

/// A plain value, or one distribution whose values are read by `value`.
fn distribution(node: &Node, value: impl Fn(&Node) -> Read<f64>) -> Read<Distribution> {
    if !matches!(node.value, Value::Map(_)) {
        return value(node).map(Distribution::Fixed);
    }
    node.fields(keys::DISTRIBUTION)?;
    let [(kind, arguments)] = node.entries()? else {
        return Err(node.error("expected one distribution"));
    };
    Ok(if kind.is("uniform") {
        let [least, most] = arguments.list()? else {
            return Err(arguments.error("expected [least, most]"));
        };
        Distribution::Uniform { least: value(least)?, most: value(most)? }
    } else if kind.is("normal") {
        let fields = arguments.fields(keys::NORMAL)?;
        Distribution::Normal {
            mean: value(fields.required("mean")?)?,
            deviation: value(fields.required("deviation")?)?,
        }
    } else if kind.is("lognormal") {
        let fields = arguments.fields(keys::LOGNORMAL)?;
        Distribution::LogNormal {
            median: value(fields.required("median")?)?,
            sigma: fields.required("sigma")?.number(0.0, 10.0)?,
        }
    } else {
        Distribution::Exponential { mean: value(arguments)? }
    })
}
