//! Device memory whose release never blocks.
//!
//! Freeing waits for every running kernel, and a kernel may be waiting for the very thread that
//! frees. Released blocks therefore wait in a cache, where they can be reused, until no stream of
//! the device is busy.

use std::collections::BTreeMap;
use std::ptr;

use cudarc::driver::sys::{self, CUresult};
use ringwright_engine::device::Residence;
use ringwright_engine::{Address, Error, Result};

use super::driver::{self, call, fetch};
use super::sharing::Regions;

#[derive(Clone, Copy, PartialEq, Eq)]
struct Block {
    bytes: u64,
    residence: Residence,
    /// Whether other processes may have it open.
    is_shared: bool,
}

#[derive(Default)]
pub struct Blocks {
    live: BTreeMap<Address, Block>,
    released: Vec<(Address, Block)>,
    pub regions: Regions,
}

impl Blocks {
    /// A released block of just this kind, now live again.
    pub fn reuse(&mut self, bytes: u64, residence: Residence) -> Option<Address> {
        let index = self
            .released
            .iter()
            .rposition(|(_, block)| *block == Block { bytes, residence, is_shared: false })?;
        let (address, block) = self.released.swap_remove(index);
        self.live.insert(address, block);
        Some(address)
    }

    /// Where the live block that holds `address` is, if it is one of these.
    pub fn residence_of(&self, address: Address) -> Option<Residence> {
        let (start, block) = self.live.range(..=address).next_back()?;
        (address - start < block.bytes).then_some(block.residence)
    }

    pub fn record(&mut self, address: Address, bytes: u64, residence: Residence) {
        self.live.insert(address, Block { bytes, residence, is_shared: false });
    }

    pub fn mark_shared(&mut self, address: Address) {
        self.live.entry(address).and_modify(|block| block.is_shared = true);
    }

    pub fn is_shared(&self, address: Address) -> bool {
        self.live.get(&address).is_some_and(|block| block.is_shared)
    }

    pub fn release(&mut self, address: Address) {
        self.released.extend(self.live.remove_entry(&address));
        self.regions.release(address);
    }

    pub fn has_released(&self) -> bool {
        !self.released.is_empty() || self.regions.has_released()
    }

    /// Gives released blocks back to the driver. The device must be idle.
    pub fn flush(&mut self) {
        self.regions.flush();
        for (address, block) in self.released.drain(..) {
            // A failure here means that the context is already lost, and its memory with it.
            let _ = match block.residence {
                Residence::Device => call!(cuMemFree_v2(address)),
                Residence::Host => {
                    call!(cuMemFreeHost(ptr::with_exposed_provenance_mut(address as usize)))
                }
            };
        }
    }
}

pub fn allocate(bytes: u64, residence: Residence) -> Result<Address> {
    let size = bytes.max(1) as usize;
    if residence == Residence::Host {
        // With unified addressing, every GPU sees portable memory at the host's own address.
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        return Ok(fetch!(cuMemHostAlloc(size, flags))?.expose_provenance() as Address);
    }
    let mut address = 0;
    // SAFETY: the driver is loaded, a context is current, and `address` outlives the call.
    match unsafe { sys::cuMemAlloc_v2(&raw mut address, size) } {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::OutOfMemory { requested: bytes }),
        status => driver::check("cuMemAlloc", status).map(|()| address),
    }
}

/// Peer access covers plain allocations, which are those that legacy IPC can export. It does not
/// cover virtual-memory mappings or stream-ordered pools.
pub fn is_plain(address: Address) -> bool {
    let attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE;
    let mut plain = 0u32;
    call!(cuPointerGetAttribute((&raw mut plain).cast(), attribute, address)).is_ok() && plain != 0
}

/// Whether `address` is in host memory that the driver has pinned.
pub fn is_pinned(address: Address) -> bool {
    let attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    let mut kind = 0u32;
    call!(cuPointerGetAttribute((&raw mut kind).cast(), attribute, address)).is_ok()
        && kind == sys::CUmemorytype::CU_MEMORYTYPE_HOST as u32
}
