//! Allocations, and sharing them between processes as dma-bufs.
//!
//! Kernels find their addresses in work items, so every block is made resident explicitly. Access to
//! all memory would instead forbid freeing any while a kernel runs.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;
use ringwright_bindings::level_zero as abi;
use ringwright_engine::protocol::MemoryKind;
use ringwright_types::{Address, Error, Result};

use super::driver::{Gpu, Owned, call, status, structure};
use crate::raw;
use ringwright_os::descriptors;
use ringwright_os::descriptors::{ExportedFd, Key};

const ALIGNMENT: usize = 256;
const DMA_BUF: u32 = abi::ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF;

#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    Own,
    /// Other GPUs write it, which this one's cache would not notice.
    Peers,
    /// Likewise, and other processes import it.
    Shared,
}

/// Freed when dropped.
pub struct Block {
    gpu: &'static Gpu,
    context: Arc<Owned>,
    pub address: Address,
    bytes: u64,
    kind: MemoryKind,
}

impl Block {
    /// `extension` is null, or says how it is shared.
    fn obtain(
        heap: &Heap,
        bytes: u64,
        kind: MemoryKind,
        is_cached: bool,
        extension: *const c_void,
    ) -> Result<Self> {
        let Heap { gpu, context, .. } = heap;
        let size = bytes.max(1) as usize;
        let mut start = ptr::null_mut();
        let relaxed = structure!(ze_relaxed_allocation_limits_exp_desc_t: ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXP_DESC,
            pNext = extension, flags = abi::ZE_RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE);
        let next = if bytes > gpu.usual_limit { (&raw const relaxed).cast() } else { extension };
        let status = match kind {
            MemoryKind::Host => {
                let desc = structure!(ze_host_mem_alloc_desc_t: ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC, pNext = next);
                status!(
                    gpu.ze,
                    zeMemAllocHost(context.0, &raw const desc, size, ALIGNMENT, &raw mut start)
                )
            }
            MemoryKind::Device => {
                let flags = if is_cached { 0 } else { abi::ZE_DEVICE_MEM_ALLOC_FLAG_BIAS_UNCACHED };
                let desc = structure!(ze_device_mem_alloc_desc_t: ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC, pNext = next, flags = flags);
                status!(
                    gpu.ze,
                    zeMemAllocDevice(
                        context.0,
                        &raw const desc,
                        size,
                        ALIGNMENT,
                        gpu.device,
                        &raw mut start
                    )
                )
            }
        };
        if status.is_out_of_memory() || status.1 == abi::ZE_RESULT_ERROR_UNSUPPORTED_SIZE {
            return Err(Error::OutOfMemory { requested: bytes });
        }
        status.check()?;
        let address = start.expose_provenance() as Address;
        let block = Self { gpu, context: context.clone(), address, bytes, kind };
        heap.make_resident(address, bytes)?;
        Ok(block)
    }

    pub fn on_host(heap: &Heap, bytes: u64) -> Result<Self> {
        Self::obtain(heap, bytes, MemoryKind::Host, true, ptr::null())
    }

    fn exported_fd(&self) -> Result<ExportedFd> {
        let mut export = structure!(ze_external_memory_export_fd_t: ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_FD, flags = DMA_BUF, fd = -1);
        let mut facts = structure!(ze_memory_allocation_properties_t: ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES,
            pNext = (&raw mut export).cast());
        call!(
            self.gpu.ze,
            zeMemGetAllocProperties(
                self.context.0,
                raw::pointer(self.address).cast(),
                &raw mut facts,
                ptr::null_mut()
            )
        )?;
        match export.fd {
            ..0 => Err(Error::Driver("the driver has exported no dma-buf".into())),
            // SAFETY: the descriptor is the driver's, which closes it when the memory is freed.
            descriptor => ExportedFd::new(unsafe { BorrowedFd::borrow_raw(descriptor) }),
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let _ = status!(self.gpu.ze, zeMemFree(self.context.0, raw::pointer(self.address).cast()));
    }
}

/// What a peer needs to reach a block.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
struct BlockHandle {
    bytes: u64,
    /// Zeros for a peer of this process.
    key: Key,
}

enum Sharing {
    None,
    Exportable(Option<ExportedFd>),
    /// A process opens a dma-buf once, however many communicators use it.
    Imported {
        handle: BlockHandle,
        users: u32,
        _descriptor: OwnedFd,
    },
}

pub struct Heap {
    pub gpu: &'static Gpu,
    pub context: Arc<Owned>,
    blocks: Mutex<BTreeMap<Address, (Block, Sharing)>>,
}

impl Heap {
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        Ok(Self { gpu, context: gpu.context()?, blocks: Mutex::default() })
    }

    /// Memory is only committed here, so this is where it may run out.
    fn make_resident(&self, address: Address, bytes: u64) -> Result<()> {
        let Gpu { ze, device, .. } = *self.gpu;
        match status!(
            ze,
            zeContextMakeMemoryResident(
                self.context.0,
                device,
                raw::pointer(address).cast(),
                bytes.max(1) as usize
            )
        ) {
            status if status.is_out_of_memory() => Err(Error::OutOfMemory { requested: bytes }),
            status => status.check(),
        }
    }

    pub fn allocate(&self, bytes: u64, kind: MemoryKind, purpose: Use) -> Result<Address> {
        let exportable = structure!(ze_external_memory_export_desc_t: ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_DESC, flags = DMA_BUF);
        let (extension, sharing) = match purpose {
            Use::Shared => ((&raw const exportable).cast(), Sharing::Exportable(None)),
            _ => (ptr::null(), Sharing::None),
        };
        let block = Block::obtain(self, bytes, kind, purpose == Use::Own, extension)?;
        let address = block.address;
        self.blocks.lock().insert(address, (block, sharing));
        Ok(address)
    }

    /// Frees a block, or undoes an import.
    pub fn release(&self, address: Address) {
        let mut blocks = self.blocks.lock();
        match blocks.get_mut(&address) {
            Some((_, Sharing::Imported { users: users @ 2.., .. })) => *users -= 1,
            _ => drop(blocks.remove(&address)),
        }
    }

    pub fn seal(&self, address: Address) {
        if let Some((_, Sharing::Exportable(exported_fd))) = self.blocks.lock().get_mut(&address) {
            *exported_fd = None;
        }
    }

    /// Whether the host can use the address as it is.
    pub fn is_on_host(&self, address: Address) -> bool {
        let mut facts = structure!(ze_memory_allocation_properties_t: ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES);
        let asked = call!(
            self.gpu.ze,
            zeMemGetAllocProperties(
                self.context.0,
                raw::pointer(address).cast(),
                &raw mut facts,
                ptr::null_mut()
            )
        );
        asked.is_ok() && facts.type_ == abi::ZE_MEMORY_TYPE_HOST
    }

    pub fn bytes_on_device(&self) -> u64 {
        let is_own = |(block, sharing): &&(Block, Sharing)| {
            block.kind == MemoryKind::Device && !matches!(sharing, Sharing::Imported { .. })
        };
        self.blocks.lock().values().filter(is_own).map(|each| each.0.bytes).sum()
    }

    pub fn export(&self, address: Address) -> Result<Vec<u8>> {
        let mut blocks = self.blocks.lock();
        let (block, sharing) =
            blocks.get_mut(&address).ok_or(Error::Invalid("no such memory".into()))?;
        let key = match sharing {
            Sharing::Exportable(Some(exported_fd)) => exported_fd.0,
            Sharing::Exportable(exported_fd) => exported_fd.insert(block.exported_fd()?).0,
            _ => Key::default(),
        };
        Ok(bytemuck::bytes_of(&BlockHandle { bytes: block.bytes, key }).into())
    }

    fn parse_handle(key: &[u8]) -> Result<BlockHandle> {
        bytemuck::try_pod_read_unaligned(key)
            .map_err(|_| Error::Driver("the memory was not exported".into()))
    }

    /// Lets this GPU use a block of this process. One that has not been exported is its own.
    pub fn reach(&self, address: Address, key: &[u8]) -> Result<()> {
        Self::parse_handle(key).map_or(Ok(()), |handle| self.make_resident(address, handle.bytes))
    }

    pub fn import(&self, key: &[u8], kind: MemoryKind) -> Result<Address> {
        let wanted = Self::parse_handle(key)?;
        let mut blocks = self.blocks.lock();
        for (&address, (_, sharing)) in &mut *blocks {
            if let Sharing::Imported { handle, users, .. } = sharing
                && *handle == wanted
            {
                *users += 1;
                return Ok(address);
            }
        }
        let descriptor = descriptors::take(wanted.key)?;
        let import = structure!(ze_external_memory_import_fd_t: ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_IMPORT_FD, flags = DMA_BUF, fd = descriptor.as_raw_fd());
        let block = Block::obtain(self, wanted.bytes, kind, false, (&raw const import).cast())?;
        let address = block.address;
        blocks.insert(
            address,
            (block, Sharing::Imported { handle: wanted, users: 1, _descriptor: descriptor }),
        );
        Ok(address)
    }
}
