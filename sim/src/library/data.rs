//! The contents of `data/libraries.yaml`.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use serde::Deserialize;

use crate::entries;
use crate::entries::{Count, Factor, Positive, Seconds, Size, Switch, Text, entry};

entry! {
    /// A library from one version on.
    Release from WrittenRelease {
        /// The newest version of the library that is known.
        newest: String as Text,
        /// From the end of the previous kernel to the first step.
        launch: f64 as Seconds,
        /// What its kernels' code and stacks add to each process's context.
        kernels: u64 as Size,
        /// Whether every device allocation takes at least 2 MiB.
        cumem: bool as Switch,
        /// Whether an algorithm connects at its first use. It needs `cumem`.
        lazy_connect: bool as Switch,
        max_channels: u32 as Positive,
        communicator_blocks: u32 as Count,
        /// Whether a one-rank communicator sizes its network pool as for NVLink.
        large_pool_when_alone: bool as Switch,
        ll_bytes: u64 as Size,
        ll128_bytes: u64 as Size,
        has_pat: bool as Switch,
        has_tree: bool as Switch,
        /// Whether PXN is on unless a variable says otherwise.
        has_pxn: bool as Switch,
        /// For each channel, direction and GPU; 0 without NVLS.
        nvls_slot: u64 as Size,
        nvls_by_collective_channels: bool as Switch,
        nvls_rounding: u64 as Size,
        /// The most NVLS channels within one NVLink domain.
        nvls_domain_channels: u32 as Count,
        /// Taken for the first collective across nodes.
        scratch: u64 as Size,
        /// Whether each reduce-scatter across nodes keeps a buffer the size of its input.
        retains_scratch: bool as Switch,
        /// What a channel's share of the elements is rounded up to; 0 for nothing.
        share_elements: u32 as Count,
        /// Whether a captured launch has a work buffer of its own, and poisons the work queue.
        has_old_work_queue: bool as Switch,
        has_launch_race: bool as Switch,
        keeps_stale_mappings: bool as Switch,
        /// Whether host buffers come from the driver, given `cumem`, and not from `/dev/shm`.
        has_host_cumem: bool as Switch,
        /// Whether it fails when multicast slots run out. Earlier versions go on without NVLS.
        needs_multicast_slots: bool as Switch,
        /// The default of `NCCL_IB_TIMEOUT`.
        ib_timeout: u32 as Count,
    }
}

entry! {
    /// What a protocol costs on real hardware.
    Costs from WrittenCosts {
        step: f64 as Seconds,
        network_step: f64 as Seconds,
        /// Added to a step each time that the channels double: fences wait for each other's writes.
        crowding: f64 as Seconds,
        /// Likewise for a network's step, in its `message_time`s: one thread posts for all channels.
        network_crowding: f64 as Factor,
        /// Bytes of a link's time for each byte of payload: on most links, and between a GPU and its NIC.
        inflation: f64 as Factor,
        network_inflation: f64 as Factor,
        /// Multiplies a channel's rate in a tree, whose two phases really run side by side.
        tree_factor: f64 as Factor,

        /// The bytes of a chunk after which the next rank can start.
        slice: u64 as Size,
        chunk: u64 as Size,
    }
}

/// Rates are in GB/s.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Generation {
    architectures: Vec<String>,
    pub ll: [f64; 3],
    pub ring_ll128: f64,
    pub tree_ll128: [f64; 3],
    pub tree: [f64; 3],
    pub rates: [f64; 3],
    pub network_rates: [f64; 3],
    /// The share of the links' rate that NVLS achieves, and the rate of one of its channels.
    #[serde(default)]
    pub nvls: (f64, f64),
}

/// Microseconds for each protocol.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Latencies {
    pub base: [f64; 3],
    pub nvlink: [f64; 3],
    pub pcie: [f64; 3],
    pub network: [f64; 3],
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Estimates {
    pub ring: Latencies,
    pub tree: Latencies,
    pub tree_by_size: [Vec<f64>; 3],
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    libraries: BTreeMap<String, WrittenRelease>,
    protocols: BTreeMap<String, WrittenCosts>,
    generations: Vec<Generation>,
    estimates: Estimates,
}

pub struct Data {
    pub releases: BTreeMap<String, Release>,
    pub protocols: BTreeMap<String, Costs>,
    generations: Vec<Generation>,
    pub estimates: Estimates,
}

impl Data {
    pub fn get() -> &'static Self {
        static DATA: OnceLock<Data> = OnceLock::new();
        DATA.get_or_init(|| {
            Self::parse(include_str!("../../data/libraries.yaml"))
                .expect("the built-in profiles are valid")
        })
    }

    fn parse(yaml: &str) -> Result<Self, String> {
        let File { libraries, protocols, generations, estimates } = entries::parse(yaml)?;
        let mut data =
            Self { releases: BTreeMap::new(), protocols: BTreeMap::new(), generations, estimates };
        entries::add("library", libraries, &mut data.releases)?;
        entries::add("protocol", protocols, &mut data.protocols)?;
        Ok(data)
    }

    /// An architecture that is not listed is taken for Hopper.
    pub fn generation(&self, architecture: &str) -> &Generation {
        let find = |name: &str| {
            self.generations
                .iter()
                .find(|each| each.architectures.iter().any(|known| known == name))
        };
        find(architecture).or(find("sm90")).unwrap_or(&self.generations[0])
    }
}
