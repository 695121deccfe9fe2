//! Allocations, and sharing them between processes as dma-bufs.
//!
//! Kernels find their addresses in orders, so every block is made resident by hand. Leave to reach
//! all memory would instead forbid freeing any while a kernel runs.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;
use ringwright_engine::protocol::MemoryKind;
use ringwright_types::{Address, Error, Result};

use super::descriptors::{Key, Offer};
use super::driver::{Gpu, Owned, call, status, structure};
use super::{abi, descriptors};

const ALIGNMENT: usize = 256;
const DMA_BUF: u32 = abi::ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF;

#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    Own,
    /// Other GPUs write it, which this one's cache would not notice.
    Lanes,
    /// Likewise, and other processes import it.
    Shared,
}

/// Freed when dropped.
pub struct Block {
    gpu: &'static Gpu,
    context: Arc<Owned>,
    pub address: Address,
    bytes: u64,
    residence: MemoryKind,
}

impl Block {
    /// `extension` is null, or says how it is shared.
    fn obtain(
        heap: &Heap,
        bytes: u64,
        residence: MemoryKind,
        is_cached: bool,
        extension: *const c_void,
    ) -> Result<Self> {
        let (Heap { gpu, context, .. }, size, mut address) = (heap, bytes.max(1) as usize, 0);
        let relaxed = structure!(RelaxedLimits: ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXP_DESC,
            pNext = extension, flags = abi::ZE_RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE);
        let next = if bytes > gpu.usual_limit { (&raw const relaxed).cast() } else { extension };
        let status = match residence {
            MemoryKind::Host => {
                let wish =
                    structure!(HostAllocation: ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC, pNext = next);
                status!(
                    gpu.ze,
                    zeMemAllocHost(context.0, &raw const wish, size, ALIGNMENT, &raw mut address)
                )
            }
            MemoryKind::Device => {
                let flags = if is_cached { 0 } else { abi::ZE_DEVICE_MEM_ALLOC_FLAG_BIAS_UNCACHED };
                let wish = structure!(DeviceAllocation: ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC, pNext = next, flags = flags);
                status!(
                    gpu.ze,
                    zeMemAllocDevice(
                        context.0,
                        &raw const wish,
                        size,
                        ALIGNMENT,
                        gpu.device,
                        &raw mut address
                    )
                )
            }
        };
        if status.is_out_of_memory() || status.1 == abi::ZE_RESULT_ERROR_UNSUPPORTED_SIZE {
            return Err(Error::OutOfMemory { requested: bytes });
        }
        let block = status.check().map(|()| Self {
            gpu,
            context: context.clone(),
            address,
            bytes,
            residence,
        })?;
        heap.make_resident(address, bytes).map(|()| block)
    }

    pub fn on_host(heap: &Heap, bytes: u64) -> Result<Self> {
        Self::obtain(heap, bytes, MemoryKind::Host, true, ptr::null())
    }

    fn offer(&self) -> Result<Offer> {
        let mut export = structure!(Export: ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_FD, flags = DMA_BUF, fd = -1);
        let mut facts = structure!(AllocationProperties: ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES,
            pNext = (&raw mut export).cast());
        call!(
            self.gpu.ze,
            zeMemGetAllocProperties(self.context.0, self.address, &raw mut facts, ptr::null_mut())
        )?;
        match export.fd {
            ..0 => Err(Error::Driver("the driver has exported no dma-buf".into())),
            // SAFETY: the descriptor is the driver's, which closes it when the memory is freed.
            descriptor => Offer::new(unsafe { BorrowedFd::borrow_raw(descriptor) }),
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let _ = status!(self.gpu.ze, zeMemFree(self.context.0, self.address));
    }
}

/// What a peer needs to reach a block.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
struct Ticket {
    bytes: u64,
    /// Zeros for a peer of this process.
    key: Key,
}

enum Sharing {
    None,
    Exportable(Option<Offer>),
    /// A process opens a dma-buf once, however many communicators use it.
    Imported {
        ticket: Ticket,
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
            zeContextMakeMemoryResident(self.context.0, device, address, bytes.max(1) as usize)
        ) {
            status if status.is_out_of_memory() => Err(Error::OutOfMemory { requested: bytes }),
            status => status.check(),
        }
    }

    pub fn allocate(&self, bytes: u64, residence: MemoryKind, purpose: Use) -> Result<Address> {
        let exportable =
            structure!(Exportable: ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_DESC, flags = DMA_BUF);
        let (extension, sharing) = match purpose {
            Use::Shared => ((&raw const exportable).cast(), Sharing::Exportable(None)),
            _ => (ptr::null(), Sharing::None),
        };
        let block = Block::obtain(self, bytes, residence, purpose == Use::Own, extension)?;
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
        if let Some((_, Sharing::Exportable(offer))) = self.blocks.lock().get_mut(&address) {
            *offer = None;
        }
    }

    /// Whether the host can use the address as it is.
    pub fn is_on_host(&self, address: Address) -> bool {
        let mut facts =
            structure!(AllocationProperties: ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES);
        let asked = call!(
            self.gpu.ze,
            zeMemGetAllocProperties(self.context.0, address, &raw mut facts, ptr::null_mut())
        );
        asked.is_ok() && facts.r#type == abi::ZE_MEMORY_TYPE_HOST
    }

    pub fn bytes_on_device(&self) -> u64 {
        let is_own = |(block, sharing): &&(Block, Sharing)| {
            block.residence == MemoryKind::Device && !matches!(sharing, Sharing::Imported { .. })
        };
        self.blocks.lock().values().filter(is_own).map(|each| each.0.bytes).sum()
    }

    pub fn export(&self, address: Address) -> Result<Vec<u8>> {
        let mut blocks = self.blocks.lock();
        let (block, sharing) =
            blocks.get_mut(&address).ok_or(Error::Invalid("no such memory".into()))?;
        let key = match sharing {
            Sharing::Exportable(Some(offer)) => offer.0,
            Sharing::Exportable(offer) => offer.insert(block.offer()?).0,
            _ => Key::default(),
        };
        Ok(bytemuck::bytes_of(&Ticket { bytes: block.bytes, key }).into())
    }

    fn ticket(key: &[u8]) -> Result<Ticket> {
        bytemuck::try_pod_read_unaligned(key)
            .map_err(|_| Error::Driver("the memory was not exported".into()))
    }

    /// Lets this GPU use a block of this process. One that has not been exported is its own.
    pub fn reach(&self, address: Address, key: &[u8]) -> Result<()> {
        Self::ticket(key).map_or(Ok(()), |ticket| self.make_resident(address, ticket.bytes))
    }

    pub fn import(&self, key: &[u8], residence: MemoryKind) -> Result<Address> {
        let (wanted, mut blocks) = (Self::ticket(key)?, self.blocks.lock());
        for (&address, (_, sharing)) in &mut *blocks {
            if let Sharing::Imported { ticket, users, .. } = sharing
                && *ticket == wanted
            {
                *users += 1;
                return Ok(address);
            }
        }
        let descriptor = descriptors::take(wanted.key)?;
        let import = structure!(Import: ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_IMPORT_FD, flags = DMA_BUF, fd = descriptor.as_raw_fd());
        let block =
            Block::obtain(self, wanted.bytes, residence, false, (&raw const import).cast())?;
        let address = block.address;
        blocks.insert(
            address,
            (block, Sharing::Imported { ticket: wanted, users: 1, _descriptor: descriptor }),
        );
        Ok(address)
    }
}
