//! What only NVIDIA's driver has.

use std::ffi::{CStr, c_int};
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr;

use cudarc::driver::sys;
use cudarc::driver::sys::{CUdevice, CUdevice_attribute as Attribute, CUresult};
use ringwright_types::{Address, Error, Result};

use super::facts::DeviceFacts;
use super::images;
use super::status::{Status, with_result};

/// CUDA 12.0, the oldest driver that accepts the embedded PTX.
const OLDEST_DRIVER: c_int = 12_000;
/// From CUDA 12.3 on, a graph can hold a programmatic dependent launch.
const DEPENDENT_LAUNCH_DRIVER: c_int = 12_030;

/// Like the shared macros of these names, for a function that HIP lacks.
macro_rules! attempt {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        // SAFETY: as for the shared calls.
        let code = unsafe { cudarc::driver::sys::$function($($argument),*) };
        $crate::gpu::cuda::status(stringify!($function), code)
    }};
}
macro_rules! call {
    ($($call:tt)+) => { $crate::gpu::cuda::attempt!($($call)+).check() };
}
macro_rules! fetch {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::gpu::status::with_result(|result| $crate::gpu::cuda::call!($function(result $(, $argument)*)))
    };
}
pub(super) use attempt;
pub(super) use call;
pub(super) use fetch;

pub fn status(function: &'static str, code: CUresult) -> Status {
    let describe = |code| format!("{} (CUDA error {code})", reason(code));
    Status { function, code: code as c_int, describe }
}

fn reason(code: c_int) -> String {
    let mut text = ptr::null();
    // SAFETY: the code has been a `CUresult`. The driver leaves `text` null or points it at a
    // static string.
    unsafe {
        let code = std::mem::transmute::<c_int, CUresult>(code);
        let known = sys::cuGetErrorString(code, &raw mut text) == CUresult::CUDA_SUCCESS;
        if known { CStr::from_ptr(text).to_string_lossy().into() } else { "unknown error".into() }
    }
}

pub fn load() -> Result<(), String> {
    // SAFETY: this only tries to load NVIDIA's library. Without the check, cudarc would panic.
    if !unsafe { sys::is_culib_present() } {
        return Err("the NVIDIA driver (libcuda.so.1) is not installed".into());
    }
    let version = fetch!(cuDriverGetVersion()).map_err(|error| error.to_string())?;
    if version < OLDEST_DRIVER {
        let major = version / 1000;
        let minor = version % 1000 / 10;
        return Err(format!(
            "the driver is for CUDA {major}.{minor}; 12.0 (driver 525) is the oldest"
        ));
    }
    Ok(())
}

fn attribute_of(device: CUdevice, attribute: Attribute) -> Result<u32> {
    fetch!(cuDeviceGetAttribute(attribute, device)).map(|value| value as u32)
}

pub fn compute_capability(device: CUdevice) -> Result<(u32, u32)> {
    let major = attribute_of(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute_of(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    Ok((major, minor))
}

pub(super) fn examine(device: CUdevice, name: &str) -> Result<DeviceFacts> {
    let (major, minor) = compute_capability(device)?;
    if (major, minor) < (7, 5) {
        return Err(Error::Unavailable(format!(
            "{name} has compute capability {major}.{minor}; 7.5 is the oldest"
        )));
    }
    let multiprocessors =
        attribute_of(device, Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
    // From Hopper on, a GPU orders a NIC's writes before its own later reads of host memory. That
    // does not hold where the host is reached by another link than the NIC, as on Grace.
    let needs_flush = major < 9 || cfg!(target_arch = "aarch64");
    let images = images::for_gpu(major, minor);
    let has_dependent_launch = major >= images::DEPENDENT_LAUNCH_MAJOR
        && fetch!(cuDriverGetVersion())? >= DEPENDENT_LAUNCH_DRIVER;
    Ok(DeviceFacts {
        images,
        multiprocessors,
        can_publish: true,
        needs_flush,
        has_dependent_launch,
    })
}

pub fn bus_id(device: CUdevice) -> Result<[u8; 16]> {
    let mut text = [0u8; 16];
    call!(cuDeviceGetPCIBusId(text.as_mut_ptr().cast(), 16, device)).map(|()| text)
}

/// The range must be of whole pages. Only the open kernel driver exports any.
pub fn dmabuf_of(device: CUdevice, range: Range<Address>) -> Option<OwnedFd> {
    let supported = Attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED;
    fetch!(cuDeviceGetAttribute(supported, device)).ok().filter(|&value| value == 1)?;
    let kind = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
    let bytes = (range.end - range.start) as usize;
    let mut descriptor: c_int = -1;
    call!(cuMemGetHandleForAddressRange((&raw mut descriptor).cast(), range.start, bytes, kind, 0))
        .ok()?;
    // SAFETY: the driver has opened the descriptor for this caller.
    Some(unsafe { OwnedFd::from_raw_fd(descriptor) })
}

/// Native atomics between two GPUs mean NVLink.
pub fn has_nvlink(device: CUdevice, peer: CUdevice) -> bool {
    let atomics = sys::CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
    fetch!(cuDeviceGetP2PAttribute(atomics, device, peer)) == Ok(1)
}

/// Peer access covers plain allocations, which are those that legacy IPC can export. It does not
/// cover virtual-memory mappings or stream-ordered pools.
pub fn is_plain(address: Address) -> bool {
    let attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE;
    pointer_attribute(attribute, address).is_some_and(|plain| plain != 0)
}

pub fn stream_id(stream: sys::CUstream) -> Result<u64> {
    with_result(|id| call!(cuStreamGetId(stream, id)))
}

pub fn buffer_id(address: Address) -> Option<u64> {
    pointer_attribute(sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID, address)
}

/// The plain allocation, or the mapped piece of VMM memory, that holds `address`.
pub fn range_around(address: Address) -> Result<Range<Address>> {
    let mut bytes = 0;
    let start = fetch!(cuMemGetAddressRange_v2(&raw mut bytes, address))?;
    Ok(start..start + bytes as u64)
}

/// One that is a number of up to 8 bytes.
fn pointer_attribute(attribute: sys::CUpointer_attribute, address: Address) -> Option<u64> {
    let mut value = 0u64;
    call!(cuPointerGetAttribute((&raw mut value).cast(), attribute, address)).ok()?;
    Some(value)
}
