//! Which of the machine's other GPUs a GPU reaches over NVLink or xGMI.
//!
//! A launcher often shows each process only its own GPU. The driver then knows of no other, so the
//! rest are found in sysfs, and are asked about through NVML or sysfs.

use std::ffi::{CString, c_char, c_int, c_uint, c_void};
use std::sync::LazyLock;

use cudarc::driver::sys::CUdevice;
use ringwright_engine::hal::{PciAddress, PeerLinks};
use ringwright_os::libraries::{self, Library};
use ringwright_os::pci::PciDevice;

use super::cuda;
use super::driver::Driver;

/// `NVML_P2P_CAPS_INDEX_NVLINK`
const NVLINK_CAPABILITY: c_int = 2;
/// `NVML_NVLINK_MAX_LINKS`
const MAX_NVLINKS: c_uint = 18;

pub struct GpuLinks {
    pub kind: PeerLinks,
    pub unlinked_peers: Vec<PciAddress>,
}

impl Driver {
    pub(super) fn pci_address(self, device: CUdevice) -> Option<PciAddress> {
        let text = match self {
            Self::Cuda => cuda::bus_id(device),
            Self::Hip(hip) => hip.bus_id(device),
        };
        PciAddress::parse(std::ffi::CStr::from_bytes_until_nul(&text.ok()?).ok()?.to_str().ok()?)
    }

    pub(super) fn links(self, device: CUdevice) -> GpuLinks {
        let is_linked = |peer| match self {
            Self::Cuda => cuda::has_nvlink(device, peer),
            Self::Hip(hip) => hip.has_xgmi(device, peer),
        };
        let visible = self.devices().filter(|&peer| peer != device);
        let mut peers: Vec<_> =
            visible.map(|peer| (self.pci_address(peer), is_linked(peer))).collect();
        let own =
            self.pci_address(device).and_then(|address| PciDevice::find(&address.to_string()));
        if let Some(own) = own {
            for hidden in own.gpus_of_vendor().into_iter().filter(|gpu| *gpu != own) {
                let address = PciAddress::parse(&hidden.address());
                if peers.iter().all(|(known, _)| *known != address)
                    && let Some(is_linked) = self.is_linked_to_hidden(&own, &hidden)
                {
                    peers.push((address, is_linked));
                }
            }
        }
        let kind = match peers.iter().map(|(_, is_linked)| *is_linked).max() {
            None => PeerLinks::Alone,
            Some(false) => PeerLinks::Pcie,
            Some(true) => PeerLinks::Own,
        };
        GpuLinks {
            kind,
            unlinked_peers: peers.iter().filter(|peer| !peer.1).filter_map(|peer| peer.0).collect(),
        }
    }

    fn is_linked_to_hidden(self, own: &PciDevice, peer: &PciDevice) -> Option<bool> {
        if let Self::Cuda = self {
            return nvml_sees_link(own, peer);
        }
        let hive = |gpu: &PciDevice| gpu.attribute("xgmi_hive_info/xgmi_hive_id");
        Some(hive(own).is_some() && hive(own) == hive(peer))
    }
}

/// Returns `None` if NVML is missing, or knows nothing of this process's GPU.
fn nvml_sees_link(own: &PciDevice, peer: &PciDevice) -> Option<bool> {
    type Handle = *mut c_void;
    type Init = unsafe extern "C" fn() -> c_int;
    type Find = unsafe extern "C" fn(*const c_char, *mut Handle) -> c_int;
    type PairStatus = unsafe extern "C" fn(Handle, Handle, c_int, *mut c_int) -> c_int;
    type LinkState = unsafe extern "C" fn(Handle, c_uint, *mut c_int) -> c_int;
    static NVML: LazyLock<Option<Library>> = LazyLock::new(|| {
        let (_, library) = libraries::load(&["libnvidia-ml.so.1"], None)?;
        // SAFETY: the function has this type.
        let status = unsafe { library.get::<Init>(b"nvmlInit_v2").ok()?() };
        (status == 0).then_some(library)
    });
    let nvml = NVML.as_ref()?;
    // SAFETY: the functions have these types, and each writes one value to a local.
    unsafe {
        let find = nvml.get::<Find>(b"nvmlDeviceGetHandleByPciBusId_v2").ok()?;
        let handle_of = |gpu: &PciDevice| {
            let address = CString::new(gpu.address()).ok()?;
            let mut handle = std::ptr::null_mut();
            (find(address.as_ptr(), &raw mut handle) == 0).then_some(handle)
        };
        let own = handle_of(own)?;
        let mut answer = -1;
        if let Some(peer) = handle_of(peer) {
            let pair_status = nvml.get::<PairStatus>(b"nvmlDeviceGetP2PStatus").ok()?;
            let status = pair_status(own, peer, NVLINK_CAPABILITY, &raw mut answer);
            return Some(status == 0 && answer == 0);
        }
        // A container may hide the peer from NVML too. An active link then speaks for it.
        let link_state = nvml.get::<LinkState>(b"nvmlDeviceGetNvLinkState").ok()?;
        Some(
            (0..MAX_NVLINKS).any(|link| link_state(own, link, &raw mut answer) == 0 && answer == 1),
        )
    }
}
