//! An NVIDIA or AMD GPU's memory, as a NIC registers it.

use std::ops::Range;

use ringwright_engine::hal::{DmaBuf, GpuFamily, Rdma};
use ringwright_types::Address;

use super::driver::Driver;
use super::{Gpu, cuda};

impl Rdma for Gpu {
    fn export_dmabuf(&self, range: Range<Address>) -> Option<DmaBuf> {
        // HIP's runtime exports none, so its memory needs AMD's peer-memory interface.
        let Driver::Cuda = self.driver else { return None };
        let _entered = self.context.enter().ok()?;
        let page = ringwright_os::machine::page_bytes();
        let range = range.start / page * page..range.end.next_multiple_of(page);
        let descriptor = cuda::dmabuf_of(self.context.device, range.clone())?;
        Some(DmaBuf { descriptor, range })
    }

    fn with_current(&self, work: &mut dyn FnMut()) {
        let _entered = self.context.enter();
        work();
    }

    fn needs_flush(&self) -> bool {
        self.needs_flush
    }

    fn identity(&self) -> (GpuFamily, u32) {
        (self.driver.family(), self.context.device as u32)
    }
}
