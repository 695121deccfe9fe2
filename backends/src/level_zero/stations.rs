//! A bounded pool of all that one command needs: a list, an event, kernels and host memory.
//!
//! No command waits for another on the device, so a station always comes back, and whoever finds
//! none free can wait for one.

use std::ffi::CStr;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use ringwright_os::Backoff;
use ringwright_types::units::MIB;
use ringwright_types::{Address, Error, Result};

use super::abi;
use super::abi::Functions;
use super::driver::{Gpu, Owned, Status, call, make, status, structure};
use super::memory::{Block, Heap};

const SPIRV: &[u8] = include_bytes!("../../kernels/orders.spv");
const BUILD_FLAGS: &CStr = c"-ze-opt-greater-than-4GB-buffer-required";
const MAX_STATIONS: usize = 8;
pub const BUFFER_BYTES: u64 = MIB;
pub const GROUP_SIZE: u32 = 256;
/// How long a submission is tried again while the driver says that it is out of memory.
const PATIENCE: Duration = Duration::from_millis(200);

#[derive(Clone, Copy)]
pub enum Command {
    /// This many orders, from the buffer.
    Orders(u32),
    /// The request in the buffer, with this many work-groups.
    Verify(u32),
    Copy {
        from: Address,
        to: Address,
        bytes: u64,
    },
}

/// The fields are destroyed in their order.
struct Station {
    list: Owned,
    event: Owned,
    _events: Owned,
    orders: Owned,
    verify: Owned,
    buffer: Block,
}

pub struct Stations {
    /// Those that are free, and how many are in use.
    pool: Mutex<(Vec<Station>, usize)>,
    module: Owned,
    queue_group: u32,
    pub heap: Heap,
}

/// A station, which goes back when this is dropped.
pub struct Lease {
    station: Option<Station>,
    is_running: bool,
    stations: Arc<Stations>,
}

impl Stations {
    pub fn new(gpu: &'static Gpu) -> Result<Arc<Self>> {
        let (heap, queue_group, mut module) = (Heap::new(gpu)?, gpu.compute_queues()?, 0);
        let code = structure!(ModuleDescription: ZE_STRUCTURE_TYPE_MODULE_DESC,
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
        let stations = Arc::new(Self { pool: Mutex::default(), module, queue_group, heap });
        // With one in hand, a later failure to make another only means a wait.
        let first = stations.make()?;
        stations.pool.lock().0.push(first);
        Ok(stations)
    }

    fn make(&self) -> Result<Station> {
        let (&Gpu { ze, mut device, .. }, context) = (self.heap.gpu, self.heap.context.0);
        let buffer = Block::on_host(&self.heap, BUFFER_BYTES)?;
        let kernel = |name: &CStr| {
            let wish = structure!(KernelDescription: ZE_STRUCTURE_TYPE_KERNEL_DESC, pKernelName = name.as_ptr());
            let kernel =
                make!(ze, zeKernelCreate(self.module.0, &raw const wish), zeKernelDestroy)?;
            call!(ze, zeKernelSetGroupSize(kernel.0, GROUP_SIZE, 1, 1))?;
            call!(
                ze,
                zeKernelSetArgumentValue(kernel.0, 0, 8, (&raw const buffer.address).cast())
            )?;
            Ok::<_, Error>(kernel)
        };
        let queue = structure!(QueueDescription: ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC,
            ordinal = self.queue_group, mode = abi::ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS);
        let pool = structure!(EventPoolDescription: ZE_STRUCTURE_TYPE_EVENT_POOL_DESC,
            flags = abi::ZE_EVENT_POOL_FLAG_HOST_VISIBLE, count = 1);
        // This scope makes a command's writes visible to the host and to other GPUs.
        let event = structure!(EventDescription: ZE_STRUCTURE_TYPE_EVENT_DESC,
            signal = abi::ZE_EVENT_SCOPE_FLAG_HOST, wait = abi::ZE_EVENT_SCOPE_FLAG_HOST);
        let events = make!(
            ze,
            zeEventPoolCreate(context, &raw const pool, 1, &raw mut device),
            zeEventPoolDestroy
        )?;
        Ok(Station {
            list: make!(
                ze,
                zeCommandListCreateImmediate(context, device, &raw const queue),
                zeCommandListDestroy
            )?,
            event: make!(ze, zeEventCreate(events.0, &raw const event), zeEventDestroy)?,
            _events: events,
            orders: kernel(c"carry_out")?,
            verify: kernel(c"verify")?,
            buffer,
        })
    }

    /// `None` while all are in use.
    pub fn lease(self: &Arc<Self>) -> Result<Option<Lease>> {
        let (free, used) = &mut *self.pool.lock();
        let station = match free.pop() {
            Some(station) => station,
            None if *used == 0 => self.make()?,
            None => match (*used < MAX_STATIONS).then(|| self.make()) {
                Some(Ok(station)) => station,
                _ => return Ok(None),
            },
        };
        *used += 1;
        Ok(Some(Lease { station: Some(station), is_running: false, stations: self.clone() }))
    }
}

impl Lease {
    fn parts(&self) -> (&'static Functions, &Station) {
        (
            self.stations.heap.gpu.ze,
            self.station.as_ref().expect("a lease has its station until it is dropped"),
        )
    }

    pub fn buffer(&self) -> Address {
        self.parts().1.buffer.address
    }

    fn append(&self, command: Command) -> Status {
        let ((ze, station), none) = (self.parts(), ptr::null_mut());
        let (list, event) = (station.list.0, station.event.0);
        let (kernel, groups) = match command {
            Command::Orders(count) => (&station.orders, count),
            Command::Verify(groups) => (&station.verify, groups),
            Command::Copy { from, to, bytes } => {
                return status!(
                    ze,
                    zeCommandListAppendMemoryCopy(list, to, from, bytes as usize, event, 0, none)
                );
            }
        };
        let groups = abi::GroupCount { groupCountX: groups, groupCountY: 1, groupCountZ: 1 };
        status!(
            ze,
            zeCommandListAppendLaunchKernel(list, kernel.0, &raw const groups, event, 0, none)
        )
    }

    pub fn submit(&mut self, command: Command) -> Result<()> {
        let ((ze, station), mut backoff) = (self.parts(), Backoff::default());
        call!(ze, zeEventHostReset(station.event.0))?;
        loop {
            match self.append(command) {
                status if status.is_out_of_memory() && backoff.waited() < PATIENCE => {
                    backoff.pause()
                }
                status => break status.check()?,
            }
        }
        self.is_running = true;
        Ok(())
    }

    pub fn is_over(&mut self) -> Result<bool> {
        let (ze, station) = self.parts();
        // Unlike a query, this notices a device that has hung.
        let status = status!(ze, zeEventHostSynchronize(station.event.0, 0));
        self.is_running = status.1 == abi::ZE_RESULT_NOT_READY;
        if self.is_running { Ok(false) } else { status.check().map(|()| true) }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let (free, used) = &mut *self.stations.pool.lock();
        *used -= 1;
        match self.station.take() {
            // It can neither be used nor destroyed, and nor can the module and the context.
            station if self.is_running => std::mem::forget((station, self.stations.clone())),
            station => free.extend(station),
        }
    }
}
