//! The program's own GPU and memory.

use ringwright_backends::gpu::Vendor;
use ringwright_engine::hal::AllocDesc;
use ringwright_engine::protocol::MemoryKind;

use crate::{Backend, Device, Result};

/// [`Backend::Hip`] if the program has loaded HIP, and otherwise [`Backend::Cuda`].
pub fn backend_of_program() -> Backend {
    match Vendor::of_program() {
        Vendor::Nvidia => Backend::Cuda,
        Vendor::Amd => Backend::Hip,
    }
}

/// The index of the GPU that the calling thread has chosen. It is 0 for a backend without that idea.
pub fn current_device(backend: Backend) -> Result<usize> {
    backend.vendor().map_or(Ok(0), Vendor::current_device)
}

/// Allocates memory that is the program's own, and that [`Device::memory`] does not count.
pub fn allocate(device: &Device, bytes: u64) -> Result<u64> {
    match &device.gpu {
        Some(gpu) => gpu.allocate_for_program(bytes),
        None => device.hal().allocator().allocate(&AllocDesc::private(bytes, MemoryKind::Host)),
    }
}

/// Frees memory. On a GPU, this waits for all of the process's kernels.
///
/// # Safety
/// The address is from [`allocate`] on this device, and nothing uses the memory again.
pub unsafe fn free(device: &Device, address: u64) -> Result<()> {
    // SAFETY: as the caller promises.
    unsafe {
        match &device.gpu {
            Some(gpu) => gpu.free_for_program(address)?,
            None => device.hal().allocator().free(address),
        }
    }
    Ok(())
}
