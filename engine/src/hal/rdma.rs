//! Letting a NIC read and write a GPU's memory, which NVIDIA calls GPUDirect RDMA.

use std::ops::Range;
use std::os::fd::OwnedFd;

use ringwright_types::Address;

/// Whole pages of a GPU's memory, as a descriptor that a NIC's driver accepts.
pub struct DmaBuf {
    pub descriptor: OwnedFd,
    pub range: Range<Address>,
}

/// What a network needs of a GPU in order to register its memory.
///
/// Nothing here proves that a NIC reaches that memory, so the engine tries it with real bytes.
pub trait Rdma: Send + Sync {
    /// Exports the pages around a range of one of the device's allocations. Without a dma-buf, a
    /// NIC's driver needs the vendor's peer-memory module.
    fn export_dmabuf(&self, range: Range<Address>) -> Option<DmaBuf>;

    /// Runs `work` with this device current, as libraries that inspect its addresses expect. That
    /// disturbs no graph capture.
    fn with_current(&self, work: &mut dyn FnMut());

    /// Whether a kernel may see a flag in host memory before it sees what the NIC has written.
    fn needs_flush(&self) -> bool;

    /// The vendor, and the device's number in this process.
    fn identity(&self) -> (super::GpuFamily, u32);
}
