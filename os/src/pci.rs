//! The machine's PCI tree, as sysfs shows it.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

const DEVICES: &str = "/sys/bus/pci/devices";
/// The classes of display controllers and of accelerators.
const GPU_CLASSES: [&str; 2] = ["0x03", "0x12"];

/// One PCI function. Its path leads from the root complex through every bridge above it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PciDevice(PathBuf);

/// How far apart two devices are, nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Distance {
    /// Traffic stays below a root port, and crosses this many bridges.
    Switches(usize),
    HostBridge,
    NumaNode,
    Sockets,
}

impl PciDevice {
    /// Finds the device with an address such as `0000:1b:00.0`.
    pub fn find(address: &str) -> Option<Self> {
        Self::at(&Path::new(DEVICES).join(address))
    }

    /// The device that a folder or a link in sysfs stands for.
    pub fn at(path: &Path) -> Option<Self> {
        path.canonicalize().ok().map(Self)
    }

    pub fn address(&self) -> String {
        self.0.file_name().unwrap_or_default().to_string_lossy().into()
    }

    pub fn attribute(&self, name: &str) -> Option<String> {
        Some(fs::read_to_string(self.0.join(name)).ok()?.trim().into())
    }

    /// The machine's GPUs of this one's vendor in order, whether or not the process may use them.
    pub fn gpus_of_vendor(&self) -> Vec<Self> {
        let entries = fs::read_dir(DEVICES).into_iter().flatten().flatten();
        let vendor = self.attribute("vendor");
        let is_gpu = |device: &Self| {
            let class = device.attribute("class").unwrap_or_default();
            GPU_CLASSES.iter().any(|prefix| class.starts_with(prefix))
                && device.attribute("vendor") == vendor
        };
        let mut gpus: Vec<_> =
            entries.filter_map(|entry| Self::at(&entry.path())).filter(is_gpu).collect();
        gpus.sort();
        gpus
    }

    /// The names from its root complex down to itself.
    fn route(&self) -> Vec<&std::ffi::OsStr> {
        let is_above_root = |name: &&std::ffi::OsStr| !name.as_encoded_bytes().starts_with(b"pci");
        self.0.iter().skip_while(is_above_root).collect()
    }

    pub fn distance_to(&self, other: &Self) -> Distance {
        let own = self.route();
        let theirs = other.route();
        let shared = own.iter().zip(&theirs).take_while(|(a, b)| a == b).count();
        match shared {
            0 if self.attribute("numa_node") == other.attribute("numa_node") => Distance::NumaNode,
            0 => Distance::Sockets,
            1 => Distance::HostBridge,
            _ => Distance::Switches(own.len() + theirs.len() - 2 * shared),
        }
    }

    /// Keeps the calling thread on this device's cores, as far as the process may use them.
    pub fn bind_thread(&self) {
        let Some(list) = self.attribute("local_cpulist") else { return };
        let Ok(allowed) = sched_getaffinity(None) else { return };
        let mut near = CpuSet::new();
        for range in list.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (Ok(first), Ok(last)) = (first.parse(), last.parse::<usize>()) else { continue };
            for core in (first..=last.min(CpuSet::MAX_CPU - 1)).filter(|&core| allowed.is_set(core))
            {
                near.set(core);
            }
        }
        // With no core in common the call fails, and the thread stays where it is.
        let _ = sched_setaffinity(None, &near);
    }
}
