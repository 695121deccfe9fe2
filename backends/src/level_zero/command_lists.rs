//! A bounded pool of all that one command needs: a list, an event, kernels and host memory.
//!
//! No command waits for another on the device, so a list always comes back, and whoever finds
//! none free can wait for one.

use std::ffi::CStr;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use ringwright_bindings::level_zero::{self as abi, Functions};
use ringwright_os::Backoff;
use ringwright_types::units::MIB;
use ringwright_types::{Address, Error, Result};

use super::driver::{Gpu, Owned, Status, call, make, status, structure};
use super::memory::{Block, Heap};
use crate::raw;

const SPIRV: &[u8] = include_bytes!("../../kernels/level_zero.spv");
const BUILD_FLAGS: &CStr = c"-ze-opt-greater-than-4GB-buffer-required";
const MAX_LISTS: usize = 8;
pub const BUFFER_BYTES: u64 = MIB;
pub const GROUP_SIZE: u32 = 256;
/// How long a submission is tried again while the driver says that it is out of memory.
const OUT_OF_MEMORY_RETRY: Duration = Duration::from_millis(200);

#[derive(Clone, Copy)]
pub enum Command {
    /// This many work items, from the buffer.
    WorkItems(u32),
    /// The request in the buffer, with this many work-groups.
    Verify(u32),
    Copy {
        from: Address,
        to: Address,
        bytes: u64,
    },
}

/// The fields are destroyed in their order.
struct CommandList {
    list: Owned,
    event: Owned,
    _events: Owned,
    work_items: Owned,
    verify: Owned,
    buffer: Block,
}

pub struct CommandListPool {
    /// Those that are free, and how many are in use.
    pool: Mutex<(Vec<CommandList>, usize)>,
    module: Owned,
    queue_group: u32,
    pub heap: Heap,
}

/// A command list, which goes back when this is dropped.
pub struct PooledList {
    list: Option<CommandList>,
    is_running: bool,
    lists: Arc<CommandListPool>,
}

impl CommandListPool {
    pub fn new(gpu: &'static Gpu) -> Result<Arc<Self>> {
        let heap = Heap::new(gpu)?;
        let queue_group = gpu.compute_queues()?;
        let mut module = 0;
        let code = structure!(ze_module_desc_t: ZE_STRUCTURE_TYPE_MODULE_DESC,
            format = abi::ZE_MODULE_FORMAT_IL_SPIRV, inputSize = SPIRV.len(), pInputModule = SPIRV.as_ptr(),
            pBuildFlags = BUILD_FLAGS.as_ptr());
        call!(
            gpu.ze,
            zeModuleCreate(
                heap.context.0,
                gpu.device,
                &raw const code,
                &raw mut module,
                ptr::null_mut()
            )
        )?;
        let module = Owned(module, gpu.ze.zeModuleDestroy);
        let lists = Arc::new(Self { pool: Mutex::default(), module, queue_group, heap });
        // With one in hand, a later failure to make another only means a wait.
        let first = lists.make()?;
        lists.pool.lock().0.push(first);
        Ok(lists)
    }

    fn make(&self) -> Result<CommandList> {
        let &Gpu { ze, mut device, .. } = self.heap.gpu;
        let context = self.heap.context.0;
        let buffer = Block::on_host(&self.heap, BUFFER_BYTES)?;
        let kernel = |name: &CStr| {
            let desc = structure!(ze_kernel_desc_t: ZE_STRUCTURE_TYPE_KERNEL_DESC, pKernelName = name.as_ptr());
            let kernel =
                make!(ze, zeKernelCreate(self.module.0, &raw const desc), zeKernelDestroy)?;
            call!(ze, zeKernelSetGroupSize(kernel.0, GROUP_SIZE, 1, 1))?;
            call!(
                ze,
                zeKernelSetArgumentValue(kernel.0, 0, 8, (&raw const buffer.address).cast())
            )?;
            Ok::<_, Error>(kernel)
        };
        let queue = structure!(ze_command_queue_desc_t: ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC,
            ordinal = self.queue_group, mode = abi::ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS);
        let pool = structure!(ze_event_pool_desc_t: ZE_STRUCTURE_TYPE_EVENT_POOL_DESC,
            flags = abi::ZE_EVENT_POOL_FLAG_HOST_VISIBLE, count = 1);
        // This scope makes a command's writes visible to the host and to other GPUs.
        let event = structure!(ze_event_desc_t: ZE_STRUCTURE_TYPE_EVENT_DESC,
            signal = abi::ZE_EVENT_SCOPE_FLAG_HOST, wait = abi::ZE_EVENT_SCOPE_FLAG_HOST);
        let events = make!(
            ze,
            zeEventPoolCreate(context, &raw const pool, 1, &raw mut device),
            zeEventPoolDestroy
        )?;
        Ok(CommandList {
            list: make!(
                ze,
                zeCommandListCreateImmediate(context, device, &raw const queue),
                zeCommandListDestroy
            )?,
            event: make!(ze, zeEventCreate(events.0, &raw const event), zeEventDestroy)?,
            _events: events,
            work_items: kernel(c"run_work_items")?,
            verify: kernel(c"verify")?,
            buffer,
        })
    }

    /// `None` while all are in use.
    pub fn acquire(self: &Arc<Self>) -> Result<Option<PooledList>> {
        let (free, used) = &mut *self.pool.lock();
        let list = match free.pop() {
            Some(list) => list,
            None if *used == 0 => self.make()?,
            None => match (*used < MAX_LISTS).then(|| self.make()) {
                Some(Ok(list)) => list,
                _ => return Ok(None),
            },
        };
        *used += 1;
        Ok(Some(PooledList { list: Some(list), is_running: false, lists: self.clone() }))
    }
}

impl PooledList {
    fn parts(&self) -> (&'static Functions, &CommandList) {
        (
            self.lists.heap.gpu.ze,
            self.list.as_ref().expect("the list is held until this is dropped"),
        )
    }

    pub fn buffer_address(&self) -> Address {
        self.parts().1.buffer.address
    }

    /// The host memory that holds a command's arguments and results.
    pub fn buffer(&mut self) -> &mut [u8] {
        assert!(!self.is_running);
        // SAFETY: the list owns the buffer, and no command is using it.
        unsafe { raw::bytes_mut(self.buffer_address(), BUFFER_BYTES) }
    }

    fn append(&self, command: Command) -> Status {
        let (ze, parts) = self.parts();
        let none = ptr::null_mut();
        let list = parts.list.0;
        let event = parts.event.0;
        let (kernel, groups) = match command {
            Command::WorkItems(count) => (&parts.work_items, count),
            Command::Verify(groups) => (&parts.verify, groups),
            Command::Copy { from, to, bytes } => {
                return status!(
                    ze,
                    zeCommandListAppendMemoryCopy(
                        list,
                        raw::pointer(to).cast(),
                        raw::pointer(from).cast(),
                        bytes as usize,
                        event,
                        0,
                        none
                    )
                );
            }
        };
        let groups = abi::ze_group_count_t { groupCountX: groups, groupCountY: 1, groupCountZ: 1 };
        status!(
            ze,
            zeCommandListAppendLaunchKernel(list, kernel.0, &raw const groups, event, 0, none)
        )
    }

    /// # Safety
    /// The memory that the command names stays live until it is over.
    pub unsafe fn submit(&mut self, command: Command) -> Result<()> {
        let (ze, list) = self.parts();
        let mut backoff = Backoff::default();
        call!(ze, zeEventHostReset(list.event.0))?;
        loop {
            match self.append(command) {
                status if status.is_out_of_memory() && backoff.waited() < OUT_OF_MEMORY_RETRY => {
                    backoff.pause()
                }
                status => break status.check()?,
            }
        }
        self.is_running = true;
        Ok(())
    }

    pub fn is_over(&mut self) -> Result<bool> {
        let (ze, list) = self.parts();
        // Unlike a query, this notices a device that has hung.
        let status = status!(ze, zeEventHostSynchronize(list.event.0, 0));
        self.is_running = status.1 == abi::ZE_RESULT_NOT_READY;
        if self.is_running { Ok(false) } else { status.check().map(|()| true) }
    }
}

impl Drop for PooledList {
    fn drop(&mut self) {
        let (free, used) = &mut *self.lists.pool.lock();
        *used -= 1;
        match self.list.take() {
            // It can neither be used nor destroyed, and nor can the module and the context.
            list if self.is_running => std::mem::forget((list, self.lists.clone())),
            list => free.extend(list),
        }
    }
}
