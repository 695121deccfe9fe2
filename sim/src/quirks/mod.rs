//! Small mechanisms at the device boundary: those of drivers and platforms, which a scenario
//! names, and the defects that come with a library's version. None says when it strikes.

mod broken_peer_path;
mod launch_race;
mod stale_mapping;
mod work_queue;
mod wrapper;

use ringwright_engine::launch::Launch;
use ringwright_engine::named_enum;

use crate::library::Library;
use crate::memory::Memory;
use crate::{Options, Time};
pub use launch_race::CALL_TIME as NONBLOCKING_CALL_TIME;
pub use wrapper::wrap;

named_enum! {
    /// A fault of the driver or the platform.
    Quirk, "quirk" {
        IpcExportFails = "ipc-export-fails",
        AcsHang = "acs-hang",
        PeerWritesDropped = "peer-writes-dropped",
    }
}

impl Quirk {
    pub fn description(self) -> &'static str {
        match self {
            Self::IpcExportFails => {
                "peer access is advertised, but no memory handle can be exported (ROCm/rccl 1454)"
            }
            Self::AcsHang => "PCIe ACS redirects peer traffic, which never ends (NVIDIA/nccl 2079)",
            Self::PeerWritesDropped => {
                "the IOMMU drops writes between GPUs without an error (pytorch/pytorch 87363)"
            }
        }
    }

    pub fn remedies(self) -> &'static [&'static str] {
        const AVOID: &str = "NCCL_P2P_DISABLE=1 avoids the path, at a cost in speed.";
        match self {
            Self::IpcExportFails => &[
                "On AMD GPUs, use the DKMS driver, or a ROCm after 6.2 with HSA_ENABLE_IPC_MODE_LEGACY=0.",
                AVOID,
            ],
            Self::AcsHang => &["Turn ACS off on the PCIe bridges.", AVOID],
            Self::PeerWritesDropped => &["Turn the IOMMU off in the BIOS.", AVOID],
        }
    }
}

/// Why a launch never runs, and what to do about it.
#[derive(Clone, Debug)]
pub struct Symptom {
    pub cause: String,
    pub remedies: &'static [&'static str],
}

pub(crate) struct Launching<'a> {
    pub launch: &'a Launch<'a>,
    pub is_captured: bool,
    pub now: Time,
    pub memory: &'a Memory,
}

/// Sees every launch that a host makes.
pub(crate) trait Defect: Send {
    fn strike(&mut self, launching: &Launching) -> Option<Symptom>;
}

pub(crate) fn defects(library: &Library, options: &Options) -> Vec<Box<dyn Defect>> {
    fn boxed(defect: impl Defect + 'static) -> Box<dyn Defect> {
        Box::new(defect)
    }
    let broken = options.quirks.iter().find(|&&quirk| quirk != Quirk::IpcExportFails);
    let races = options.nonblocking && library.has_launch_race();
    let all = [
        broken.map(|&quirk| boxed(broken_peer_path::BrokenPeerPath(quirk))),
        library.faulty_queue_depth().map(|depth| boxed(work_queue::WorkQueues::new(depth))),
        races.then(|| boxed(launch_race::LaunchRace::new(options.seed))),
        library.keeps_stale_mappings().then(|| boxed(stale_mapping::StaleMappings::default())),
    ];
    all.into_iter().flatten().collect()
}
