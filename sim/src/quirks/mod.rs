//! Small mechanisms at the device boundary: those of drivers and platforms, which a scenario
//! names, and the defects that come with a library's version. None says when it strikes.

mod broken_peer_path;
mod launch_race;
mod stale_mapping;
mod work_queue;
mod wrapper;

pub use launch_race::CALL_TIME as NONBLOCKING_CALL_TIME;
use ringwright_engine::protocol::WorkBatch;
use ringwright_types::impl_names;
pub use wrapper::wrap;

use crate::Time;
use crate::library::Library;
use crate::memory::Memory;

/// A fault of the driver or the platform.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    serde::Serialize,
    serde::Deserialize
)]
#[derive(strum::Display, strum::EnumMessage, strum::VariantArray, strum::VariantNames)]
pub enum Quirk {
    #[strum(to_string = "ipc-export-fails")]
    IpcExportFails,
    #[strum(to_string = "acs-hang")]
    AcsHang,
    #[strum(to_string = "peer-writes-dropped")]
    PeerWritesDropped,
}

impl_names!(Quirk, "quirk");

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
    pub launch: &'a WorkBatch<'a>,
    pub is_captured: bool,
    pub now: Time,
    pub memory: &'a Memory,
}

/// Sees every launch that a host makes.
pub(crate) trait Defect: Send {
    fn on_launch(&mut self, launching: &Launching) -> Option<Symptom>;
}

pub(crate) fn defects(
    library: &Library,
    quirks: &[Quirk],
    nonblocking: bool,
    seed: u64,
) -> Vec<Box<dyn Defect>> {
    fn boxed(defect: impl Defect + 'static) -> Box<dyn Defect> {
        Box::new(defect)
    }
    let broken = quirks.iter().find(|&&quirk| quirk != Quirk::IpcExportFails);
    let races = nonblocking && library.has_launch_race();
    let all = [
        broken.map(|&quirk| boxed(broken_peer_path::BrokenPeerPath(quirk))),
        library.faulty_queue_depth().map(|depth| boxed(work_queue::WorkQueues::new(depth))),
        races.then(|| boxed(launch_race::LaunchRace::new(seed))),
        library.keeps_stale_mappings().then(|| boxed(stale_mapping::StaleMappings::default())),
    ];
    all.into_iter().flatten().collect()
}
