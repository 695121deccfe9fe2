//! GPUs and networks, as data files describe them.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use serde::Deserialize;

use crate::entries;
use crate::entries::{
    Count, Factor, Joined, Positive, Rate, Ratio, Seconds, Share, Size, Switch, Tera, Text, add,
    entry, find,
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
        /// The share of that peak which large matmuls sustain.
        matmul_efficiency: f64 as Share = 0.7,
        /// What narrow matmuls gain over those; 0 if it has none.
        fp8_speedup: f64 as Factor = 0.0,
        fp4_speedup: f64 as Factor = 0.0,
        /// The share of the peak that each pass of fused attention sustains on long sequences.
        attention_efficiency: f64 as Share = 0.5,
        attention_backward_efficiency: f64 as Share = 0.45,
        /// The rate of a kernel that only reads and writes, over `memory_rate`.
        streaming_efficiency: f64 as Ratio = 1.0,
        /// The least time of a kernel.
        kernel_time: f64 as Seconds = 3e-6,
        /// The time that compute loses for each second in which a collective runs beside it.
        overlap_slowdown: f64 as Factor = 0.26,
        multiprocessors: u32 as Positive,
        /// Bytes that one channel reads plus writes.
        channel_rate: f64 as Rate,
        interconnect: Interconnect as Joined,
        /// All of its links to other GPUs together, in one direction.
        link_rate: f64 as Rate,
        link_latency: f64 as Seconds,
        /// How many NVLinks that is; 0 if it has none.
        nvlinks: u32 as Count = 0,
        /// The GPUs of a whole mesh or bridge. A node with fewer leaves some links unused.
        mesh_gpus: u32 as Count = 0,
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
        /// The latency that its driver or plugin states, by which a vendor's library chooses algorithms.
        stated_latency: f64 as Seconds = 0.0,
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

    /// It also takes a model alone, such as `h100`, and the name that a driver prints.
    pub fn gpu(&self, name: &str) -> Result<&Gpu, String> {
        find("GPU", name, &self.gpus).or_else(|unknown| self.spelled(name).ok_or(unknown))
    }

    pub fn network(&self, name: &str) -> Result<&NetworkKind, String> {
        find("network", name, &self.networks)
    }
}
