//! Slurm's `topology.conf`, of switches or of blocks, and what `scontrol show topology` prints.

use std::collections::{BTreeMap, BTreeSet};

use ringwright_text::pattern;
use ringwright_types::names;

use super::FabricFile;
use super::graph::Graph;

const FORMAT: &str = "Slurm's topology.conf";
const MAX_NAMES: usize = 1 << 21;
const MAX_NAME_BYTES: usize = 255;

/// One line.
struct Entry {
    name: String,
    is_block: bool,
    nodes: Vec<String>,
    switches: Vec<String>,
}

/// The numbers of a range such as `01-04,07`, as they are written in names.
fn numbers(ranges: &str, room: usize) -> Result<Vec<String>, String> {
    let mut all = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let ends = first.parse::<u64>().ok().zip(last.parse::<u64>().ok());
        let ends = ends.filter(|(low, high)| low <= high && first.len() <= 20);
        let (low, high) =
            ends.ok_or(format!("`[{ranges}]` is not a list of numbers such as [01-04,07]"))?;
        let names = (low..=high).map(|number| format!("{number:00$}", first.len()));
        all.extend(names.take(room + 1 - all.len()));
    }
    Ok(all)
}

/// Expands a list such as `rack[1-2]n[01-04],login`, and takes its names from `room`.
fn expand(list: &str, room: &mut usize) -> Result<Vec<String>, String> {
    let name = pattern!(r"(?:[^,\[\]]|\[[^\[\]]*\])+");
    if name.split(list).any(|between| between.contains(['[', ']'])) {
        return Err(format!("`{list}` has a bracket without its partner"));
    }
    let mut all = Vec::new();
    for found in name.find_iter(list) {
        let mut names = vec![String::new()];
        for (index, part) in found.as_str().split(['[', ']']).enumerate() {
            let endings = if index % 2 == 0 { vec![part.into()] } else { numbers(part, *room)? };
            if names.len() * endings.len() > *room
                || names[0].len() + endings[0].len() > MAX_NAME_BYTES
            {
                return Err(format!(
                    "it is over the limit of {MAX_NAMES} names, or of a name's length"
                ));
            }
            let extend =
                |start: &String| Vec::from_iter(endings.iter().map(|end| format!("{start}{end}")));
            names = names.iter().flat_map(extend).collect();
        }
        *room -= names.len();
        all.append(&mut names);
    }
    Ok(all)
}

fn entry(line: &str, room: &mut usize) -> Result<Option<Entry>, String> {
    let mut fields = BTreeMap::new();
    for field in pattern!(r" *= *").replace_all(line, "=").replace('"', "").split_whitespace() {
        let (key, value) = field.split_once('=').ok_or(format!("`{field}` is not KEY=VALUE"))?;
        let known = [
            "switchname",
            "blockname",
            "nodes",
            "switches",
            "linkspeed",
            "level",
            "blocksizes",
            "blockindex",
            "blocksize",
        ];
        if !known.contains(&key) {
            return Err(names::unknown("key", key, known));
        }
        fields.insert(key.to_owned(), value.to_owned());
    }
    let Some(name) = fields.get("switchname").or(fields.get("blockname")) else { return Ok(None) };
    let mut list = |key| fields.get(key).map_or(Ok(Vec::new()), |list: &String| expand(list, room));
    let switches = list("switches")?;
    // `scontrol` also lists the nodes below each higher switch.
    let nodes = if switches.is_empty() { list("nodes")? } else { Vec::new() };
    Ok(Some(Entry {
        name: name.clone(),
        is_block: fields.contains_key("blockname"),
        nodes,
        switches,
    }))
}

fn entries(text: &str) -> Result<Vec<Entry>, String> {
    let mut room = MAX_NAMES;
    let mut all = Vec::new();
    let mut pending = String::new();
    for (number, line) in (1..).zip(text.lines().chain([""])) {
        let line = line.split('#').next().unwrap_or_default().trim();
        pending += &line.replace('\t', " ");
        if pending.ends_with('\\') {
            pending.pop();
            continue;
        }
        let found = entry(&std::mem::take(&mut pending), &mut room);
        all.extend(found.map_err(|cause| format!("line {number}: {cause}"))?);
    }
    Ok(all)
}

fn blocks(entries: &[Entry]) -> Result<FabricFile, String> {
    let sizes: BTreeSet<_> =
        entries.iter().map(|block| block.nodes.len()).filter(|&size| size > 0).collect();
    let largest = *sizes.last().ok_or("it names no node")?;
    let note = format!("its blocks differ in size, and are simulated with {largest} nodes each");
    Ok(FabricFile {
        format: FORMAT,
        nodes: entries.iter().map(|block| block.nodes.len()).sum(),
        nvlink_nodes: Some(largest),
        notes: Vec::from_iter((sizes.len() > 1).then_some(note)),
        ..FabricFile::default()
    })
}

pub fn parse(text: &str) -> Result<FabricFile, String> {
    let entries = entries(text)?;
    if entries.iter().all(|entry| entry.is_block) {
        return blocks(&entries);
    }
    let mut numbers = BTreeMap::new();
    for (number, Entry { name, is_block, .. }) in entries.iter().enumerate() {
        if *is_block {
            return Err("it has both switches and blocks".into());
        }
        if numbers.insert(name, number).is_some() {
            return Err(format!("the switch `{name}` has two lines"));
        }
    }
    let mut links = vec![Vec::new(); entries.len()];
    let mut hosts = BTreeMap::<&str, Vec<_>>::new();
    for (number, entry) in entries.iter().enumerate() {
        for name in &entry.switches {
            let child =
                *numbers.get(name).ok_or(format!("the switch `{name}` has no line of its own"))?;
            links[number].push((child, 1));
            links[child].push((number, 1));
        }
        for node in &entry.nodes {
            hosts.entry(node).or_default().push((number, 1));
        }
    }
    let tiers = Graph { links, hosts: hosts.into_values().collect() }.tiers()?;
    Ok(FabricFile { format: FORMAT, oversubscription: None, pod_oversubscription: None, ..tiers })
}
