//! The `cluster` key.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use ringwright_engine::comm::MAX_RANKS;
use ringwright_sim::catalogue::Catalogue;
use ringwright_sim::cluster::{Cluster, NodeType, Wire};
use ringwright_sim::network::{SimNetwork, is_named};
use ringwright_text::{Source, pattern};
use ringwright_topology::{FabricFile, Topology};
use ringwright_types::{Limit, names, units};

use super::network;
use super::network::seconds;
use crate::document::{Fields, Node, Read};
use crate::keys;

const MAX_PER_NODE: u32 = 128;
const MAX_NVLINK_DOMAIN: u32 = 576;
const MAX_WIRES: usize = 10_000;

/// Each preset's name and `cluster`.
pub fn presets() -> Vec<(String, Node)> {
    super::presets(include_str!("../../data/presets.yaml"))
}

const MAX_NESTING: usize = 4;

/// A `cluster` with what it takes from files and presets.
struct Resolved {
    node: Node,
    topology: Option<Topology>,
    catalogue: Option<PathBuf>,
}

fn keys_of(fabric: &FabricFile, source: &Source, warnings: &mut Vec<String>) -> Read<Node> {
    warnings.extend(fabric.notes.iter().map(|note| format!("{}: {note}", source.name)));
    Node::parse(&Source { name: source.name.clone(), text: fabric.keys() })
}

/// A key of its own comes first, then one of its `from`, then one of its `preset`.
fn resolve(own: &Node, folder: &Path, depth: usize, warnings: &mut Vec<String>) -> Read<Resolved> {
    let fields = own.fields(&keys::of_cluster())?;
    let presets = presets();
    let named: Vec<_> = presets.iter().map(|(name, preset)| (&**name, preset)).collect();
    let preset = fields
        .optional("preset", |node| node.with(|name| names::choose("preset", name, &named)))?;
    let catalogue = fields.optional("catalogue", Node::text)?.map(|path| folder.join(path));
    let mut resolved = Resolved { node: own.clone(), topology: None, catalogue };
    let mut guesses = None;
    let network = fields.optional("network", |node| node.fields(keys::NETWORK))?;
    if let Some(from) = network.and_then(|network| network.get("from")) {
        let source = Source::file(&folder.join(from.text()?))?;
        let cause = "it is neither Slurm's topology.conf nor the output of ibnetdiscover";
        let fabric = FabricFile::of(&source)?.ok_or_else(|| from.error(cause))?;
        resolved.node.inherit(&keys_of(&fabric, &source, warnings)?);
    }
    if let Some(from) = fields.get("from") {
        let path = folder.join(from.text()?);
        let source = Source::file(&path)?;
        if pattern!(r"(?im)^cluster *:").is_match(&source.text) {
            let document = if depth < MAX_NESTING { Some(Node::parse(&source)?) } else { None };
            let document = document
                .ok_or_else(|| from.error("the files' `from` keys go round in a circle"))?;
            let cluster = document
                .entries()?
                .iter()
                .find(|(key, _)| key.is("cluster"))
                .map_or(&document, |entry| &entry.1);
            let inner = resolve(cluster, path.parent().unwrap_or(&path), depth + 1, warnings)?;
            resolved.node.inherit(&inner.node);
            resolved.topology = inner.topology;
            resolved.catalogue = resolved.catalogue.or(inner.catalogue);
        } else if let Some(fabric) = FabricFile::of(&source)? {
            resolved.node.inherit(&keys_of(&fabric, &source, warnings)?);
        } else {
            let topology = Topology::of(&source)?;
            let is_given =
                |key: &str| fields.get(key).is_some() || preset.is_some() && key != "gpus_per_node";
            if !topology.has_gpus() && preset.is_none() && !is_given("gpus_per_node") {
                return Err(from.error("the file names no GPU; add `gpus_per_node` and `gpu`"));
            }
            let [stated, guessed] = topology
                .keys(is_given, warnings)
                .map(|text| Node::parse(&Source { name: source.name.clone(), text }));
            resolved.node.inherit(&stated?);
            resolved.topology = Some(topology);
            guesses = Some(guessed?);
        }
    }
    for base in preset.into_iter().chain(&guesses) {
        resolved.node.inherit(base);
    }
    Ok(resolved)
}

/// `folder` is where relative paths start.
pub fn read(node: &Node, folder: &Path, warnings: &mut Vec<String>) -> Read<Cluster> {
    let keys = keys::of_cluster();
    let Resolved { node, topology, catalogue } = resolve(node, folder, 0, warnings)?;
    let fields = node.fields(&keys)?;
    let catalogue = match catalogue {
        Some(path) => Cow::Owned(crate::catalogue(&path)?),
        None => Cow::Borrowed(Catalogue::built_in()),
    };
    let nothing = node.emptied();
    let network_fields = fields.get("network").unwrap_or(&nothing).fields(keys::NETWORK)?;
    let nics = network_fields.optional("nics_per_node", |node| node.number(1, MAX_PER_NODE))?;

    let own_type = |listed: &Node| {
        let mut complete = listed.clone();
        listed.fields(&[keys::NODE, &["nics_per_node"]].concat())?;
        complete.inherit(&node);
        node_type(&complete.fields(&[&keys[..], &["nics_per_node"]].concat())?, &catalogue, nics)
    };
    let mut nodes: Vec<_> = match fields.optional("node_types", Node::list)? {
        None => vec![node_type(&fields, &catalogue, nics)?],
        Some(types @ [_, ..]) if types.len() <= 1024 => {
            types.iter().map(own_type).collect::<Read<_>>()?
        }
        Some(_) => return Err(node.error("`node_types` lists 1 to 1,024 types")),
    };
    for (node, _) in nodes.iter_mut().filter(|(node, _)| node.wires.is_none()) {
        if let Some(topology) = &topology {
            topology.apply_links(node);
        }
    }
    let ranks_per_gpu = fields.optional("ranks_per_gpu", |node| node.number(1, 31))?.unwrap_or(1);
    let gpus: u64 =
        nodes.iter().map(|(node, count)| u64::from(node.gpus) * u64::from(*count)).sum();
    if gpus * u64::from(ranks_per_gpu) > MAX_RANKS.into() {
        return Err(node.error(format!("the cluster has more than the limit of {MAX_RANKS} ranks")));
    }
    let limits = fields.optional("limits", limits)?.unwrap_or_default();
    let network = network::read(&network_fields, &catalogue)?;
    let mut cluster = Cluster { nodes, nvlink_nodes: 1, network, ranks_per_gpu, limits };
    cluster.nvlink_nodes = nvlink_nodes(&fields, &cluster, warnings)?;
    if cluster.network.fabric.pods.is_some()
        || cluster.nodes.iter().any(|(node, _)| node.wires.is_some())
    {
        SimNetwork::new(&cluster, 0).map_err(|cause| node.error(cause))?;
    }
    Ok(cluster)
}

fn nvlink_nodes(fields: &Fields, cluster: &Cluster, warnings: &mut Vec<String>) -> Read<u32> {
    let count = cluster.node_count();
    let stated = fields.optional("nvlink_nodes", |node| node.number(1, MAX_RANKS))?;
    let is_one_domain = cluster.network.kind.is_nvlink;
    if is_one_domain && stated.is_some_and(|stated| stated < count) {
        warnings.push(
            "`network.kind` makes all nodes one NVLink domain, so `nvlink_nodes` has no effect"
                .into(),
        );
    }
    let size = if is_one_domain { count } else { stated.unwrap_or(1).min(count) };
    let types = || cluster.nodes.iter().map(|(node, _)| node);
    let place = fields.get("nvlink_nodes").unwrap_or(fields.map);
    if size > 1 && !is_one_domain && types().any(|node| node.gpu.nvlinks == 0) {
        return Err(place.error("`nvlink_nodes` needs GPUs that have NVLinks"));
    }
    let gpus = cluster.gpus().min(size * types().map(|node| node.gpus).max().unwrap_or(0));
    if gpus > MAX_NVLINK_DOMAIN {
        return Err(
            place.error(format!("NVLink joins at most {MAX_NVLINK_DOMAIN} GPUs, not {gpus}"))
        );
    }
    Ok(size)
}

fn limits(node: &Node) -> Read<Vec<(Limit, u64)>> {
    node.fields(&Limit::ALL.iter().map(|limit| limit.name()).collect::<Vec<_>>())?;
    let limit = |(key, value): &(Node, Node)| {
        let limit: Limit = key.word()?;
        Ok((
            limit,
            if limit.is_bytes() { value.size()? } else { value.number(0, u32::MAX.into())? },
        ))
    };
    node.entries()?.iter().filter(|(_, value)| !value.is("unlimited")).map(limit).collect()
}

fn node_type(fields: &Fields, catalogue: &Catalogue, nics: Option<u32>) -> Read<(NodeType, u32)> {
    let gpu = fields.required("gpu")?.with(|name| catalogue.gpu(name))?;
    let mut node = NodeType::new(gpu, fields.required("gpus_per_node")?.number(1, MAX_PER_NODE)?);
    node.gpu.memory = fields.optional("memory", Node::size)?.unwrap_or(gpu.memory);
    for (key, rate) in
        [("link_rate", &mut node.gpu.link_rate), ("pcie_rate", &mut node.gpu.pcie_rate)]
    {
        *rate = fields.optional(key, |node| node.with(units::parse_rate))?.unwrap_or(*rate);
    }
    node.gpu.link_latency = seconds(fields, "link_latency")?.unwrap_or(gpu.link_latency);
    let mesh_gpus = fields.optional("mesh_gpus", |node| node.number(1, MAX_PER_NODE))?;
    node.gpu.mesh_gpus = mesh_gpus.unwrap_or(gpu.mesh_gpus);
    node.interconnect = fields.optional("interconnect", Node::word)?.unwrap_or(gpu.interconnect);
    node.p2p = fields.optional("p2p", Node::truth)?.unwrap_or(true);
    node.gpudirect = fields.optional("gpudirect", Node::truth)?.unwrap_or(true);
    node.sockets =
        fields.optional("sockets", |sockets| sockets.number(1, node.gpus))?.unwrap_or(node.sockets);
    node.nics = fields
        .optional("nics_per_node", |node| node.number(1, MAX_PER_NODE))?
        .or(nics)
        .unwrap_or(node.nics);
    if let Some(list) = fields.get("links") {
        if list.list()?.len() > MAX_WIRES {
            return Err(list.error(format!("a node may have {MAX_WIRES} links")));
        }
        let installed = NodeType { gpus: node.gpus.max(mesh_gpus.unwrap_or(0)), ..node.clone() };
        let mut wires =
            list.list()?.iter().map(|link| wire(link, &installed)).collect::<Read<Vec<_>>>()?;
        let is_unused =
            |end: &String| (node.gpus..installed.gpus).any(|gpu| *end == format!("gpu{gpu}"));
        wires.retain(|wire| !wire.ends.iter().any(is_unused));
        let numbers = wires
            .iter()
            .flat_map(|wire| &wire.ends)
            .filter_map(|end| end.strip_prefix("nic")?.parse::<u32>().ok());
        node.nics = numbers.max().map_or(0, |last| last + 1);
        node.wires = Some(wires);
    }
    Ok((node, fields.optional("nodes", |nodes| nodes.number(1, MAX_RANKS))?.unwrap_or(1)))
}

fn wire(link: &Node, node: &NodeType) -> Read<Wire> {
    let fields = link.fields(keys::LINK)?;
    let end = |end: &Node| {
        let name = end.name()?.to_lowercase();
        let Some((kind, count)) = [("gpu", node.gpus), ("nic", MAX_PER_NODE)]
            .into_iter()
            .find(|(kind, _)| is_named(&name, kind))
        else {
            return Ok(name);
        };
        match name[3..].parse::<u32>() {
            Ok(number) if number < count => Ok(format!("{kind}{number}")),
            _ => Err(end.error(format!("there is no `{name}`: the last is {kind}{}", count - 1))),
        }
    };
    let between = fields.required("between")?;
    let [a, b] = between.list()? else {
        return Err(between.error("a link is between two ends, such as [gpu0, gpu1]"));
    };
    let latency = seconds(&fields, "latency")?.unwrap_or(node.gpu.link_latency);
    Ok(Wire {
        ends: [end(a)?, end(b)?],
        rate: fields.required("speed")?.with(units::parse_rate)?,
        latency,
    })
}
