//! `rocm-smi --showtopo`, and `amd-smi topology` as tables or JSON.

use std::collections::BTreeMap;

use ringwright_sim::catalogue::Interconnect;
use serde_json::Value;

use crate::table::Table;
use crate::{Links, MAX_DEVICES, Part, Topology, distinct, pairs};

pub const SIGNS: [&str; 6] = [
    "between two gpus",
    "(topology) numa",
    "link type table",
    "weight table",
    "hops table",
    "access table",
];
/// The weight of one xGMI hop. A heavier pair is on the same fabric, but not linked.
const ONE_HOP: u64 = 15;

/// `kind` and `weight` give what the file says of a pair.
fn links(
    gpus: usize,
    kind: impl Fn(usize, usize) -> Option<String>,
    weight: impl Fn(usize, usize) -> Option<u64>,
) -> Result<Option<Links>, String> {
    let mut links = Links::new(Interconnect::Xgmi);
    for (a, b) in pairs(gpus) {
        let is_linked = match (kind(a, b).as_deref(), weight(a, b)) {
            (None | Some("n/a"), None) => return Ok(None),
            (None | Some("n/a" | "xgmi"), Some(weight)) => weight <= ONE_HOP,
            (Some("xgmi"), None) => true,
            (Some("pcie"), _) => false,
            (Some(other), _) => return Err(format!("`{other}` is no kind of link")),
        };
        if is_linked {
            links.direct.insert((a, b), 1);
        }
    }
    Ok(Some(links))
}

fn topology(format: &'static str, numa: Vec<Option<String>>, links: Option<Links>) -> Topology {
    let part = |(at, numa)| Part { name: format!("gpu{at}"), numa, switch: None };
    let numa_nodes = distinct(numa.iter());
    let gpus = numa.into_iter().enumerate().map(part).collect();
    let is_linked = links.as_ref().is_some_and(|links| !links.direct.is_empty());
    let relative = (!is_linked).then_some("mi100");
    Topology { format, gpus, numa_nodes, links, relative, ..Topology::default() }
}

pub fn tables(text: &str) -> Result<Topology, String> {
    let titled = |title: &str| {
        let start = [" between two gpus", " table"]
            .iter()
            .find_map(|end| text.find(&format!("{title}{end}")));
        let cut = || format!("the table of {title} is missing after its title");
        start.map(|start| Table::find(&text[start..])?.ok_or_else(cut)).transpose()
    };
    let all = [titled("link type")?, titled("weight")?, titled("hops")?, titled("access")?];
    let numa_line = |line: &str| {
        let (label, node) = line.split_once("(topology) numa node:")?;
        let gpu = label.rsplit_once("gpu")?.1.trim_matches(|c: char| !c.is_ascii_digit());
        Some((
            gpu.parse::<u8>().ok()?.into(),
            node.trim().parse::<u32>().ok().map(|node| node.to_string()),
        ))
    };
    let numa: BTreeMap<usize, _> = text.lines().filter_map(numa_line).collect();
    let mut counts = all.iter().flatten().map(|table| table.rows.len());
    let gpus =
        counts.next().or(numa.keys().last().map(|last| last + 1)).ok_or("it lists no GPU")?;
    if counts.any(|count| count != gpus) {
        return Err("its tables have different numbers of GPUs".into());
    }
    let cell = |table: usize, a: usize, b: usize| Some(all[table].as_ref()?.rows[a][b]);
    let links =
        links(gpus, |a, b| cell(0, a, b).map(String::from), |a, b| cell(1, a, b)?.parse().ok())?;
    let format = if text.contains(" table") { "amd-smi topology" } else { "rocm-smi --showtopo" };
    Ok(topology(format, (0..gpus).map(|gpu| numa.get(&gpu).cloned().flatten()).collect(), links))
}

pub fn json(text: &str) -> Result<Topology, String> {
    // A prompt may come before the list, and have brackets of its own.
    let before = &text[..text.find('{').unwrap_or(0)];
    let mut values =
        serde_json::Deserializer::from_str(&text[before.rfind('[').unwrap_or(before.len())..])
            .into_iter();
    let gpus: Vec<Value> = values
        .next()
        .ok_or("it is empty")?
        .map_err(|error| format!("it is not amd-smi's JSON: {error}"))?;
    if gpus.len() > MAX_DEVICES / 4 || !gpus.iter().all(|gpu| gpu["gpu"].is_u64()) {
        return Err(format!(
            "it is not a list of up to {} GPUs, as amd-smi writes",
            MAX_DEVICES / 4
        ));
    }
    let field = |name: &str, a: usize, b: usize| {
        let own = &gpus[a];
        let peer = &gpus[b]["gpu"];
        match own["links"].as_array() {
            Some(links) => links.iter().find(|link| link["gpu"] == *peer)?.get(name),
            None => own[name].get(format!("gpu_{peer}")),
        }
    };
    let kind = |a, b| field("link_type", a, b)?.as_str().map(String::from);
    let links = links(gpus.len(), kind, |a, b| field("weight", a, b)?.as_u64())?;
    Ok(topology("amd-smi topology --json", vec![None; gpus.len()], links))
}
