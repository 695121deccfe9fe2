//! The host's private allocations.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;

use parking_lot::Mutex;
use ringwright_engine::hal::MemoryInfo;
use ringwright_types::{Address, Error, Result};

use crate::raw;

const ALIGNMENT: usize = 256;
/// A smaller allocation is not worth a look at the machine's free memory.
const CHECKED_BYTES: u64 = 1 << 26;

#[derive(Default)]
pub struct Heap {
    layouts: Mutex<BTreeMap<Address, Layout>>,
}

impl Heap {
    pub fn allocate(&self, bytes: u64) -> Result<Address> {
        let full = Error::OutOfMemory { requested: bytes };
        // The kernel overcommits, and would kill the process later rather than refuse now.
        if bytes > CHECKED_BYTES && system_memory().is_some_and(|memory| bytes > memory.free) {
            return Err(full);
        }
        let size = usize::try_from(bytes.max(1)).ok();
        let Some(layout) = size.and_then(|size| Layout::from_size_align(size, ALIGNMENT).ok())
        else {
            return Err(full);
        };
        // SAFETY: the layout is not empty.
        let start = unsafe { alloc::alloc(layout) };
        if start.is_null() {
            return Err(full);
        }
        let address = start.expose_provenance() as Address;
        self.layouts.lock().insert(address, layout);
        Ok(address)
    }

    /// # Safety
    /// Nothing uses the allocation any more.
    pub unsafe fn free(&self, address: Address) {
        if let Some(layout) = self.layouts.lock().remove(&address) {
            // SAFETY: `allocate` made this address with this layout, and it is freed once.
            unsafe { alloc::dealloc(raw::pointer(address), layout) }
        }
    }
}

/// What Linux says of the machine's memory. It is `None` elsewhere.
pub fn system_memory() -> Option<MemoryInfo> {
    let text = std::fs::read_to_string("/proc/meminfo").ok()?;
    let field = |name: &str| {
        let value = text.lines().find_map(|line| line.strip_prefix(name))?;
        Some(value.trim().trim_end_matches("kB").trim().parse::<u64>().ok()? * 1024)
    };
    Some(MemoryInfo { free: field("MemAvailable:")?, total: field("MemTotal:")? })
}
