//! This machine as the start of a scenario.

use ringwright_sim::catalogue::{Catalogue, STAND_IN};
use ringwright_sim::quirks::Quirk;
use ringwright_types::Limit;
use ringwright_types::units::MIB;

use super::probes::Gpu;
use super::system::Nic;

pub fn describe(
    gpus: &[Gpu],
    p2p: bool,
    nics: &[Nic],
    limits: &[(Limit, u64)],
    quirks: &[Quirk],
) -> String {
    let mut lines = vec![match gpus
        .first()
        .map(|gpu| Catalogue::built_in().product(&gpu.name, gpu.memory_bytes))
    {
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
    if !p2p {
        lines.push("p2p: false".into());
    }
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
