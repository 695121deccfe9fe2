//! A fabric's leaves and pods, from a file that lists its switches.

mod graph;
mod ibnetdiscover;
mod slurm;

use std::fmt;

use ringwright_text::{BadInput, SCHEMA, Source, pattern, printable};
use serde::Serialize;

/// What the file states. Its fields are named as a scenario's keys are.
#[derive(Default, Serialize)]
pub struct FabricFile {
    schema: u32,
    format: &'static str,
    nodes: usize,
    /// In a rail-optimised fabric, each number is of the leaves that serve the same nodes.
    nodes_per_leaf: Vec<usize>,
    nodes_per_pod: Vec<usize>,
    leaves: usize,
    topology: Option<&'static str>,
    nics_per_node: Option<usize>,
    speed_gbps: Option<u32>,
    oversubscription: Option<f64>,
    pod_oversubscription: Option<f64>,
    nvlink_nodes: Option<usize>,
    /// What has been left out or simplified.
    pub notes: Vec<String>,
}

impl FabricFile {
    /// `None` if the text is of neither format.
    pub fn of(Source { name, text }: &Source) -> Result<Option<Self>, BadInput> {
        let text = crate::plain(text);
        let fabric = if pattern!(r"(?m)^\s*(switch|block)name *=").is_match(&text) {
            slurm::parse(&text)
        } else if pattern!(r#"(?m)^\s*(switch|ca)\s+[0-9]+\s+"[sh]-"#).is_match(&text) {
            ibnetdiscover::parse(&text)
        } else {
            return Ok(None);
        };
        let fabric = fabric.map_err(|cause| BadInput(format!("{name}: {}", printable(&cause))))?;
        Ok(Some(Self { schema: SCHEMA, ..fabric }))
    }

    /// The keys of a `cluster`, in YAML.
    pub fn keys(&self) -> String {
        let list =
            |key: &str, sizes: &[usize]| (!sizes.is_empty()).then(|| format!("{key}: {sizes:?}"));
        let network = [
            Some(format!("fabric_nodes: {}", self.nodes)),
            list("nodes_per_leaf", &self.nodes_per_leaf),
            list("nodes_per_pod", &self.nodes_per_pod),
            self.topology.map(|layout| format!("kind: infiniband, topology: {layout}")),
            self.nics_per_node.map(|count| format!("nics_per_node: {count}")),
            self.speed_gbps.map(|speed| format!("speed: {speed}Gb/s")),
            self.oversubscription.map(|ratio| format!("oversubscription: {ratio}")),
            self.pod_oversubscription.map(|ratio| format!("pod_oversubscription: {ratio}")),
        ];
        let network = Vec::from_iter(network.into_iter().flatten()).join(", ");
        let domains = self.nvlink_nodes.map(|size| format!("nvlink_nodes: {size}\n"));
        format!("nodes: {}\n{}network: {{ {network} }}\n", self.nodes, domains.unwrap_or_default())
    }

    fn unknowns(&self) -> Vec<&'static str> {
        let all = [
            (true, "the GPUs"),
            (self.nics_per_node.is_none(), "the NICs, and whether they form rails"),
            (self.speed_gbps.is_none(), "the NICs' speed"),
            (self.topology.is_none(), "the oversubscription"),
        ];
        all.into_iter().filter_map(|(is_unknown, what)| is_unknown.then_some(what)).collect()
    }
}

/// Such as "2 leaves of 4 nodes".
fn in_words(count: usize, [one, several]: [&str; 2], sizes: &[usize]) -> String {
    let least = sizes.iter().min().unwrap_or(&0);
    let most = sizes.iter().max().unwrap_or(&0);
    let size = if least == most { most.to_string() } else { format!("{least} to {most}") };
    let name = if count == 1 { one } else { several };
    format!("{count} {name} of {size} {}", if *most == 1 { "node" } else { "nodes" })
}

impl fmt::Display for FabricFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "From {}. Nodes: {}.\n", self.format, self.nodes)?;
        let tiers = [
            (self.leaves, ["leaf", "leaves"], &self.nodes_per_leaf, self.oversubscription),
            (
                self.nodes_per_pod.len(),
                ["pod", "pods"],
                &self.nodes_per_pod,
                self.pod_oversubscription,
            ),
        ];
        for (count, names, sizes, ratio) in tiers.into_iter().filter(|tier| tier.0 > 0) {
            let ratio = ratio.map(|ratio| format!(", with an oversubscription of {ratio}:1"));
            writeln!(f, "It has {}{}.", in_words(count, names, sizes), ratio.unwrap_or_default())?;
        }
        if let Some(size) = self.nvlink_nodes {
            writeln!(f, "Its blocks are taken for NVLink domains of {size} nodes.")?;
        }
        if let Some((layout, nics)) = self.topology.zip(self.nics_per_node) {
            let speed =
                self.speed_gbps.map(|speed| format!(", at {speed} Gb/s")).unwrap_or_default();
            writeln!(f, "Its topology is {layout}. NICs in each node: {nics}{speed}.")?;
        }
        for note in &self.notes {
            writeln!(f, "Note: {note}.")?;
        }
        writeln!(f, "\nLeft unknown:\n  {}", self.unknowns().join("\n  "))
    }
}
