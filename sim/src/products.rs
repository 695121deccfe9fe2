//! GPUs' names as drivers print them and people shorten them, matched with the catalogue's entries.

use std::cmp::Reverse;

use crate::catalogue::{Catalogue, Gpu};

const VENDORS: [&str; 7] = ["nvidia", "tesla", "geforce", "amd", "instinct", "radeon", "intel"];
/// Words of a driver's name that do not tell one entry from another.
const DESCRIPTIONS: [&str; 15] = [
    "r",
    "tm",
    "ac",
    "data",
    "center",
    "gpu",
    "graphics",
    "generation",
    "blackwell",
    "server",
    "workstation",
    "edition",
    "oam",
    "vf",
    "mi250",
];
const CARDS: [&str; 2] = ["pcie", "nvl"];

fn words(name: &str) -> Vec<String> {
    let words = name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    words.map(str::to_lowercase).collect()
}

fn is_capacity(word: &str) -> bool {
    word.strip_suffix("gb").is_some_and(|number| number.parse::<u32>().is_ok())
}

/// Whether the word tells variants of one model apart.
fn is_variant(word: &str) -> bool {
    word.starts_with("sxm") || is_capacity(word) || CARDS.contains(&word)
}

fn is_card(words: &[String]) -> bool {
    words.iter().any(|word| CARDS.contains(&word.as_str()))
}

impl Catalogue {
    /// Of the entries with the model that `given` names, the one with most of its other words, and
    /// then the nearest in memory. Without a memory size that is the largest.
    fn nearest(&self, given: &[String], memory_bytes: u64) -> Option<&Gpu> {
        let rank = |entry: &Gpu| {
            let own = words(&entry.name);
            let is_alike = own.iter().all(|word| is_variant(word) || given.contains(word));
            let shared = own.iter().filter(|word| given.contains(word)).count();
            let wanted = if memory_bytes == 0 { u64::MAX } else { memory_bytes };
            let distance = entry.memory.abs_diff(wanted);
            is_alike.then_some((is_card(&own) != is_card(given), Reverse(shared), distance))
        };
        let ranked = self.gpus.values().filter_map(|entry| Some((rank(entry)?, entry)));
        ranked.min_by_key(|(rank, _)| *rank).map(|(_, entry)| entry)
    }

    /// The entry that is nearest to a driver's name of a GPU. `memory_bytes` is 0 if unknown.
    pub fn product(&self, name: &str, memory_bytes: u64) -> Option<&str> {
        self.nearest(&words(name), memory_bytes).map(|entry| &*entry.name)
    }

    /// The first GPU that a line of `text` names after its vendor, as tools print it.
    pub fn named_in(&self, text: &str) -> Option<&str> {
        const MOST_WORDS: usize = 6;
        text.lines().find_map(|line| {
            let words = words(line);
            let vendor = words.iter().position(|word| VENDORS.contains(&word.as_str()))?;
            let name = &words[vendor..words.len().min(vendor + MOST_WORDS)];
            let is_same_kind = |entry: &&Gpu| {
                !is_card(name)
                    || is_card(&self::words(&entry.name))
                    || !entry.interconnect.is_fast()
            };
            self.nearest(name, 0).filter(is_same_kind).map(|entry| &*entry.name)
        })
    }

    /// The entry that accounts for every word of `name`, so that a slip is not taken for another GPU.
    pub(crate) fn spelled(&self, name: &str) -> Option<&Gpu> {
        let given = words(name);
        let entry = self.nearest(&given, 0)?;
        let own = words(&entry.name);
        let is_from_driver = given.iter().any(|word| VENDORS.contains(&word.as_str()));
        let is_accounted_for = |word: &String| match word.strip_suffix("gb").map(str::parse::<f64>)
        {
            _ if own.contains(word) => true,
            // A GH200's name has its processor's memory.
            Some(Ok(_)) if is_from_driver && entry.name == "gh200" => true,
            Some(Ok(stated)) => (entry.memory as f64 / (stated * 1e9) - 1.03).abs() < 0.08,
            _ if word.starts_with("sxm") => entry.interconnect.is_fast() && !is_card(&own),
            _ if word == "pcie" => !entry.interconnect.is_fast(),
            _ => {
                word.starts_with("hbm")
                    || VENDORS.contains(&word.as_str())
                    || DESCRIPTIONS.contains(&word.as_str())
            }
        };
        given.iter().all(is_accounted_for).then_some(entry)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn products_find_their_entries() {
        for (name, gibibytes, entry) in [
            ("NVIDIA H100 80GB HBM3", 79, "h100-sxm"),
            ("NVIDIA H100 PCIe", 79, "h100-pcie"),
            ("NVIDIA H100 NVL", 93, "h100-nvl"),
            ("NVIDIA H200", 139, "h200"),
            ("NVIDIA H200 NVL", 139, "h200-nvl"),
            ("NVIDIA H20", 95, "h20"),
            ("NVIDIA GH200 480GB", 95, "gh200"),
            ("NVIDIA A100-SXM4-40GB", 39, "a100-sxm-40gb"),
            ("NVIDIA A100-PCIE-40GB", 39, "a100-pcie-40gb"),
            ("NVIDIA A100 80GB PCIe", 79, "a100-pcie-80gb"),
            ("NVIDIA A800-SXM4-80GB", 79, "a800"),
            ("NVIDIA GeForce RTX 2080 Ti", 11, "rtx-2080-ti"),
            ("NVIDIA L4", 22, "l4"),
            ("NVIDIA RTX 6000 Ada Generation", 48, "rtx-6000-ada"),
            ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 95, "rtx-pro-6000"),
            ("Tesla V100-SXM2-16GB", 16, "v100-sxm2-16gb"),
            ("AMD Instinct MI300X VF", 192, "mi300x"),
            ("AMD Instinct MI250X/MI250", 64, "mi250x"),
            ("Intel(R) Data Center GPU Max 1550", 64, "max-1550"),
            ("Intel(R) Arc(TM) Pro B60 Graphics", 24, "arc-pro-b60"),
        ] {
            let catalogue = Catalogue::built_in();
            assert_eq!(catalogue.product(name, gibibytes << 30), Some(entry));
            assert_eq!(catalogue.product(name, 0), Some(entry));
            assert_eq!(catalogue.gpu(name).map(|gpu| &*gpu.name), Ok(entry));
        }
        assert_eq!(Catalogue::built_in().product("NVIDIA TITAN V", 0), None);
        assert_eq!(Catalogue::built_in().named_in("Tesla V100 PCIe 32GB"), None);
    }

    #[test]
    fn a_model_alone_is_the_usual_one_and_a_slip_is_refused() {
        let entry = |name| Catalogue::built_in().gpu(name).ok().map(|gpu| &*gpu.name);
        assert_eq!(entry("h100"), Some("h100-sxm"));
        assert_eq!(entry("A100"), Some("a100-sxm-80gb"));
        assert_eq!(entry("a100-40gb"), Some("a100-sxm-40gb"));
        for slip in ["h100-pcei", "h100-40gb", "v100-pcie", "rtx-3090-ti", "l4-sxm", "nvidia", ""] {
            assert_eq!(entry(slip), None, "{slip}");
        }
    }
}
