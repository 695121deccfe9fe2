//! What InfiniBand's `ibnetdiscover` prints. Its switches' records hold every link.

use std::collections::{BTreeMap, BTreeSet};

use ringwright_text::pattern;

use super::FabricFile;
use super::graph::Graph;

/// The gigabits a second of one lane.
const LANES: [(&str, u32); 9] = [
    ("sdr", 2),
    ("ddr", 4),
    ("qdr", 8),
    ("fdr10", 10),
    ("fdr", 14),
    ("edr", 25),
    ("hdr", 50),
    ("ndr", 100),
    ("xdr", 200),
];

/// A switch's port, and what is at its other end.
struct Port<'a> {
    switch: usize,
    peer: &'a str,
    description: &'a str,
    gigabits: u32,
}

impl<'a> Port<'a> {
    fn parse(switch: usize, line: &'a str) -> Option<Self> {
        let port = pattern!(r#""([shr]-[0-9a-f]+)".*#\s*"(.*)".* ([0-9]{1,2})x([a-z]dr(?:10)?)\b"#);
        let (_, [peer, description, width, speed]) = port.captures(line)?.extract();
        let (_, lane) = LANES.iter().find(|(name, _)| *name == speed)?;
        Some(Self { switch, peer, description, gigabits: lane * width.parse::<u32>().ok()? })
    }

    /// A NIC's description starts with its host's name, unless nobody has set it.
    fn host(&self) -> Option<&'a str> {
        let is_unset = self.description.contains("mellanox technologies");
        self.description.split_whitespace().next().filter(|_| !is_unset)
    }
}

/// The value that has the most weight.
fn commonest<T: Ord>(values: impl Iterator<Item = (T, usize)>) -> Option<T> {
    let mut weights = BTreeMap::<T, usize>::new();
    for (value, weight) in values {
        *weights.entry(value).or_default() += weight;
    }
    weights.into_iter().max_by_key(|(_, weight)| *weight).map(|(value, _)| value)
}

/// The switches' numbers by their names, and their ports.
fn records(text: &str) -> Result<(BTreeMap<&str, usize>, Vec<Port<'_>>), String> {
    let mut switches = BTreeMap::new();
    let mut ports = Vec::new();
    let mut current = None;
    for (number, line) in (1..).zip(text.lines().map(str::trim)) {
        if let Some(header) = pattern!(r#"^[a-z]+\s+[0-9]+\s+"([shr]-[0-9a-f]+)""#).captures(line) {
            let (_, [name]) = header.extract();
            current = name.starts_with('s').then_some(switches.len());
            if current.is_some_and(|switch| switches.insert(name, switch).is_some()) {
                return Err(format!("line {number}: the switch `{name}` has a second record"));
            }
        } else if let Some(switch) = current.filter(|_| line.starts_with('[')) {
            let cause = "expected a port with its peer, a description and a speed such as 4xNDR";
            ports.push(Port::parse(switch, line).ok_or(format!("line {number}: {cause}"))?);
        }
    }
    Ok((switches, ports))
}

pub fn parse(text: &str) -> Result<FabricFile, String> {
    let (switches, ports) = records(text)?;
    let mut links = vec![Vec::new(); switches.len()];
    let mut hosts = BTreeMap::<&str, Vec<_>>::new();
    for port in &ports {
        if port.peer.starts_with('s') {
            let missing =
                || format!("the switch `{}` has no record; is the file cut short?", port.peer);
            links[port.switch].push((*switches.get(port.peer).ok_or_else(missing)?, port.gigabits));
        } else if port.peer.starts_with('h') && !port.description.contains("aggregation node") {
            hosts
                .entry(port.host().unwrap_or(port.peer))
                .or_default()
                .push((port.switch, port.gigabits));
        }
    }
    let nics = commonest(hosts.values().map(|links| (links.len(), links.len()))).unwrap_or(0);
    let all = hosts.len();
    // Storage and login nodes have fewer NICs.
    hosts.retain(|_, links| 2 * links.len() > nics);
    let speed = commonest(hosts.values().flatten().map(|&(_, gigabits)| (gigabits, 1)));
    let leaves_of =
        |links: &Vec<(usize, u32)>| BTreeSet::from_iter(links.iter().map(|link| link.0)).len();
    let leaves = commonest(hosts.values().map(|links| (leaves_of(links), 1))).unwrap_or(0);
    let is_odd = |links: &&Vec<(usize, u32)>| {
        links.len() != nics || links.iter().any(|link| Some(link.1) != speed)
    };
    let counts = [
        (
            all - hosts.len(),
            "hosts that are left out, since they have at most half of the usual NICs",
        ),
        (
            hosts.values().filter(is_odd).count(),
            "nodes that are simulated with the usual NICs, though theirs differ in number or speed",
        ),
        (
            hosts.keys().filter(|name| pattern!("^h-[0-9a-f]{16}$").is_match(name)).count(),
            "NICs that name no host, and count as a node each",
        ),
    ];
    let graph = Graph { links, hosts: hosts.into_values().collect() };
    let rails = if graph.has_separate_rails() { "rail-only" } else { "rail-optimised" };
    let mut fabric = graph.tiers()?;
    fabric.notes.extend(
        counts.iter().filter(|each| each.0 > 0).map(|(count, what)| format!("{what}: {count}")),
    );
    if leaves > 1 && leaves < nics {
        fabric.notes.push(format!("a node's {leaves} leaves are simulated as one"));
    }
    Ok(FabricFile {
        format: "ibnetdiscover",
        topology: Some(if leaves > 1 && leaves == nics { rails } else { "fat-tree" }),
        nics_per_node: Some(nics),
        speed_gbps: speed,
        ..fabric
    })
}
