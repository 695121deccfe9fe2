//! A topology for people, and as JSON.

use std::collections::BTreeMap;
use std::fmt;

use ringwright_sim::catalogue::Interconnect;
use ringwright_text::table::{left, right};
use ringwright_text::{SCHEMA, Table, printable};
use serde::{Serialize, Serializer};

use crate::{Links, Part, Topology};

#[derive(Serialize)]
struct Summary {
    schema: u32,
    format: &'static str,
    gpus: usize,
    nics: usize,
    numa_nodes: Option<usize>,
    linked_gpu_pairs: usize,
    reachable_gpu_pairs: usize,
    gpu: Option<&'static str>,
    unknown: Vec<&'static str>,
}

impl Serialize for Topology {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let summary = Summary {
            schema: SCHEMA,
            format: self.format,
            gpus: self.gpus.len(),
            nics: self.nics.len(),
            numa_nodes: self.numa_nodes,
            linked_gpu_pairs: self.linked_pairs(),
            reachable_gpu_pairs: self.reachable_pairs(),
            gpu: self.model,
            unknown: self.unknowns(),
        };
        summary.serialize(to)
    }
}

impl Topology {
    fn tree(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let speed = |gigabits: Option<u32>| {
            gigabits.map(|speed| format!(" ({speed} Gb/s)")).unwrap_or_default()
        };
        let nics = self.nics.iter().map(|nic| (&nic.part, speed(nic.gigabits)));
        let mut nodes = BTreeMap::<_, BTreeMap<_, Vec<String>>>::new();
        for (Part { name, numa, switch }, note) in
            self.gpus.iter().map(|gpu| (gpu, String::new())).chain(nics)
        {
            let place = (numa.is_none(), numa.as_ref().map(|numa| (numa.len(), numa)));
            nodes
                .entry(place)
                .or_default()
                .entry(switch)
                .or_default()
                .push(printable(name) + &note);
        }
        for ((_, numa), branches) in nodes {
            writeln!(f, "\nNUMA node {}", numa.map_or("unknown".into(), |numa| printable(numa.1)))?;
            for (at, (switch, names)) in branches.iter().enumerate() {
                let (twig, stem) =
                    if at + 1 == branches.len() { ('└', ' ') } else { ('├', '│') };
                let lines: Vec<_> = names.chunks(4).map(|names| names.join(", ")).collect();
                let through = if switch.is_some() { "PCIe switch ─ " } else { "" };
                writeln!(
                    f,
                    "{twig}─ {through}{}",
                    lines.join(&format!(",\n{stem}  {:1$}", "", through.chars().count()))
                )?;
            }
        }
        Ok(())
    }

    fn links(&self, f: &mut fmt::Formatter<'_>, links: &Links) -> fmt::Result {
        let kind = match links.kind {
            Interconnect::Xgmi => "xGMI links",
            Interconnect::XeLink => "Xe Link lanes",
            _ => "NVLinks",
        };
        if !links.switched.is_empty() {
            writeln!(
                f,
                "\nNVSwitch joins {} of the {} GPUs.",
                links.switched.len(),
                self.gpus.len()
            )?;
        }
        if links.direct.is_empty() {
            return if links.switched.is_empty() {
                writeln!(f, "\nOnly PCIe joins the GPUs.")
            } else {
                Ok(())
            };
        }
        let headings: Vec<_> = (0..self.gpus.len()).map(|number| number.to_string()).collect();
        let mut table =
            Table::new([left("")].into_iter().chain(headings.iter().map(|heading| right(heading))));
        for (a, gpu) in self.gpus.iter().enumerate() {
            let cell = |b: usize| match links.direct.get(&(a.min(b), a.max(b))) {
                Some(count) => count.to_string(),
                None if links.on_one_card.contains(&(a.min(b), a.max(b))) => "card".into(),
                None => "·".into(),
            };
            let cells: Vec<_> =
                [printable(&gpu.name)].into_iter().chain((0..self.gpus.len()).map(cell)).collect();
            table.row(&cells.iter().map(|cell| cell as &dyn fmt::Display).collect::<Vec<_>>());
        }
        write!(f, "\n{kind} between GPUs\n{table}")
    }
}

impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let model = self.model.map(|model| format!(" ({model})")).unwrap_or_default();
        writeln!(
            f,
            "From {}. GPUs: {}{model}. NICs: {}.",
            self.format,
            self.gpus.len(),
            self.nics.len()
        )?;
        self.tree(f)?;
        for links in self.links.iter() {
            self.links(f, links)?;
        }
        let unknowns = self.unknowns();
        if !unknowns.is_empty() {
            writeln!(f, "\nLeft unknown:\n  {}", unknowns.join("\n  "))?;
        }
        Ok(())
    }
}
