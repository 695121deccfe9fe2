//! This machine as the start of a scenario.

use ringwright_engine::limit::Limit;
use ringwright_engine::units::MIB;
use ringwright_sim::catalogue::Catalogue;
use ringwright_sim::quirks::Quirk;

use super::probes::Gpu;
use super::system::Nic;

const STAND_IN: &str = "h100-sxm";

/// The catalogue's entry for a product: of those with its model, the nearest in memory.
fn entry_for(gpu: &Gpu) -> Option<&'static str> {
    let product = gpu.name.to_lowercase();
    let words: Vec<_> = product.split([' ', '-']).collect();
    let is_model =
        |part: &&str| !part.starts_with("sxm") && !part.ends_with("gb") && *part != "pcie";
    let entries = Catalogue::built_in().gpus.values();
    let alike = entries
        .filter(|entry| entry.name.split('-').filter(is_model).all(|part| words.contains(&part)));
    let distance = |entry: &&ringwright_sim::catalogue::Gpu| {
        (
            entry.name.contains("pcie") != words.contains(&"pcie"),
            entry.memory.abs_diff(gpu.memory_bytes),
        )
    };
    alike.min_by_key(distance).map(|entry| &*entry.name)
}

pub fn describe(
    gpus: &[Gpu],
    p2p: bool,
    nics: &[Nic],
    limits: &[(Limit, u64)],
    quirks: &[Quirk],
) -> String {
    let mut lines = vec![match gpus.first().map(entry_for) {
        Some(Some(name)) => format!("gpu: {name}"),
        Some(None) => format!("gpu: {STAND_IN}  # a stand-in: this GPU is not in the catalogue"),
        None => format!("gpu: {STAND_IN}  # a stand-in: no GPU was found"),
    }];
    lines.push(format!("gpus_per_node: {}", gpus.len().max(1)));
    lines.extend(
        gpus.iter()
            .map(|gpu| gpu.memory_bytes / MIB)
            .min()
            .map(|least| format!("memory: {least}MiB")),
    );
    lines.extend((!p2p).then(|| "p2p: false".into()));
    if let Some(fastest @ Nic { kind, gigabits }) = nics.first() {
        let count = nics.iter().filter(|nic| *nic == fastest).count();
        lines.push(format!(
            "network: {{ kind: {kind}, nics_per_node: {count}, speed: {gigabits}Gb/s }}"
        ));
    }
    let limit = |&(limit, amount): &(Limit, u64)| match limit.is_bytes() {
        _ if amount >= if limit.is_bytes() { 1 << 50 } else { 1 << 32 } => {
            format!("{limit}: unlimited")
        }
        true if amount.is_multiple_of(MIB) => format!("{limit}: {}MiB", amount / MIB),
        _ => format!("{limit}: {amount}"),
    };
    lines
        .push(format!("limits: {{ {} }}", limits.iter().map(limit).collect::<Vec<_>>().join(", ")));
    let quirks: Vec<_> = quirks.iter().map(|quirk| quirk.name()).collect();
    format!("cluster:\n  {}\nquirks: [{}]\n", lines.join("\n  "), quirks.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn products_find_their_entries() {
        for (name, gibibytes, entry) in [
            ("NVIDIA H100 80GB HBM3", 79, Some("h100-sxm")),
            ("NVIDIA H200", 139, Some("h200")),
            ("NVIDIA GH200 120GB", 95, Some("gh200")),
            ("NVIDIA A100-SXM4-80GB", 79, Some("a100-sxm-80gb")),
            ("NVIDIA A100-PCIE-40GB", 39, Some("a100-pcie-40gb")),
            ("NVIDIA GeForce RTX 2080 Ti", 11, Some("rtx-2080-ti")),
            ("NVIDIA L4", 22, None),
        ] {
            assert_eq!(entry_for(&Gpu { name: name.into(), memory_bytes: gibibytes << 30 }), entry);
        }
    }
}
