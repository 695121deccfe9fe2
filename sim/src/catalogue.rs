//! GPUs and networks, as data files describe them.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use serde::Deserialize;

use crate::entries;
use crate::entries::{
    Count, Joined, Positive, Rate, Seconds, Share, Size, Switch, Tera, Text, add, entry, find,
};
pub use crate::interconnect::Interconnect;

entry! {
    /// Rates are what a collective achieves, in bytes a second; latencies are in seconds.
    Gpu from WrittenGpu {
        source: String as Text,
        architecture: String as Text,
        memory: u64 as Size,
        /// What the driver keeps of the memory for each process.
        context: u64 as Size,
        /// Bytes read plus bytes written.
        memory_rate: f64 as Rate,
        /// Its peak for dense 16-bit matrices.
        flops: f64 as Tera,
        multiprocessors: u32 as Positive,
        /// Bytes that one channel reads plus writes.
        channel_rate: f64 as Rate,
        interconnect: Interconnect as Joined,
        /// All of its links to other GPUs together, in one direction.
        link_rate: f64 as Rate,
        link_latency: f64 as Seconds,
        pcie_rate: f64 as Rate,
        /// The channels that the vendor's library runs over those links.
        vendor_channels: u32 as Positive,
        /// The channels that it gives to reduction in the switch; 0 if there is none.
        nvls_channels: u32 as Count,
    }
}

entry! {
    NetworkKind from WrittenNetwork {
        source: String as Text,
        /// One way, from NIC to NIC.
        latency: f64 as Seconds,
        /// The least time for which a message occupies a NIC and the thread that posts it.
        message_time: f64 as Seconds,
        /// Added to a vendor's messages of LL128 and Simple, which wait for the receiver or a flush.
        bulk_latency: f64 as Seconds,
        /// The share of the line rate that carries data.
        efficiency: f64 as Share,
        /// The share of that which is left between different leaves, where routes collide.
        spine_efficiency: f64 as Share,
        /// The line rate of a NIC, unless the cluster states one.
        speed: f64 as Rate,
        /// The most that one NIC carries, where the host's processors set a limit.
        max_rate: f64 as Rate,
        gpudirect: bool as Switch,
        /// Whether its NICs need memory to be registered.
        rdma: bool as Switch,
        /// Whether the GPUs' own links join the nodes, in place of NICs.
        is_nvlink: bool as Switch,
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    gpus: BTreeMap<String, WrittenGpu>,
    #[serde(default)]
    networks: BTreeMap<String, WrittenNetwork>,
}

#[derive(Clone, Debug, Default)]
pub struct Catalogue {
    pub gpus: BTreeMap<String, Gpu>,
    pub networks: BTreeMap<String, NetworkKind>,
}

/// The GPU that describes one that the catalogue lacks.
pub const STAND_IN: &str = "h100-sxm";

impl Catalogue {
    /// The entry for a driver's name of a GPU: of those with its model, the nearest in memory.
    pub fn product(&self, name: &str, memory_bytes: u64) -> Option<&str> {
        let name = name.to_lowercase();
        let words: Vec<_> = name.split([' ', '-']).collect();
        let is_model =
            |part: &&str| !part.starts_with("sxm") && !part.ends_with("gb") && *part != "pcie";
        let is_alike =
            |entry: &&Gpu| entry.name.split('-').filter(is_model).all(|part| words.contains(&part));
        let distance = |entry: &&Gpu| {
            (
                entry.name.contains("pcie") != words.contains(&"pcie"),
                entry.memory.abs_diff(memory_bytes),
            )
        };
        self.gpus.values().filter(is_alike).min_by_key(distance).map(|entry| &*entry.name)
    }

    pub fn built_in() -> &'static Self {
        static BUILT_IN: OnceLock<Catalogue> = OnceLock::new();
        BUILT_IN.get_or_init(|| {
            Self::default()
                .extended(include_str!("../data/hardware.yaml"))
                .expect("the built-in catalogue is valid")
        })
    }

    /// This catalogue with a file's entries added, or put in place of those of the same name.
    pub fn extended(&self, yaml: &str) -> Result<Self, String> {
        let file: File = entries::parse(yaml)?;
        let mut catalogue = self.clone();
        add("GPU", file.gpus, &mut catalogue.gpus)?;
        add("network", file.networks, &mut catalogue.networks)?;
        Ok(catalogue)
    }

    pub fn gpu(&self, name: &str) -> Result<&Gpu, String> {
        find("GPU", name, &self.gpus)
    }

    pub fn network(&self, name: &str) -> Result<&NetworkKind, String> {
        find("network", name, &self.networks)
    }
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
            assert_eq!(Catalogue::built_in().product(name, gibibytes << 30), entry);
        }
    }
}
