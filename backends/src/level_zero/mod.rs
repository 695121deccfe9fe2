//! Intel's GPUs, through Level Zero.
//!
//! A kernel there may never see what the host or a peer writes while it runs, so none waits. Streams
//! and lanes are the host's, and a thread keeps them going while nobody polls.

mod abi;
mod descriptors;
mod driver;
mod memory;
mod stations;
mod worker;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use driver::Gpu;
use memory::{Heap, Use};
use ringwright_engine::hal::{
    AllocDesc, Allocator, BenchOp, BenchOps, Capabilities, Device, GraphId, Graphs, Ipc, IpcHandle,
    MemoryInfo, Queue, RegisteredMemory, Sharing, StreamId,
};
use ringwright_engine::protocol::{DevComm, ExecMode, MemoryKind, WorkBatch};
use ringwright_engine::topology::Links;
use ringwright_os::Backoff;
use ringwright_types::{Address, Error, Result};
use stations::{BUFFER_BYTES, Command, Lease, Stations};
use worker::Worker;

use crate::host;
use crate::location::location_of;
use crate::queues::Queues;

const CHANNELS: u32 = 32;
/// For a copy of the buffer's size, which may have to wait for a program's own kernels.
const COPY_DEADLINE: Duration = Duration::from_secs(60);
/// How long a peer's memory may take to accept a word.
const PROBE_DEADLINE: Duration = Duration::from_secs(5);

pub fn device_count() -> Result<usize> {
    Ok(driver::gpus()?.len())
}

struct Shared {
    queues: Queues<Worker>,
    is_closing: AtomicBool,
}

pub struct LevelZero {
    info: Capabilities,
    shared: Arc<Shared>,
    stations: Arc<Stations>,
    thread: Option<JoinHandle<()>>,
}

/// Wakes the thread once it has been used, and so once a command is there to be seen.
struct Waking<'a>(&'a LevelZero);

impl std::ops::Deref for Waking<'_> {
    type Target = Queues<Worker>;

    fn deref(&self) -> &Self::Target {
        &self.0.shared.queues
    }
}

impl Drop for Waking<'_> {
    fn drop(&mut self) {
        self.0.thread.iter().for_each(|handle| handle.thread().unpark());
    }
}

impl Shared {
    fn keep_going(&self) {
        let mut backoff = Backoff::default();
        while !self.is_closing.load(Ordering::Acquire) {
            if self.queues.advance_all() {
                backoff.pause();
            } else {
                std::thread::park();
                backoff = Backoff::default();
            }
        }
    }
}

impl LevelZero {
    pub fn open(ordinal: usize) -> Result<Self> {
        let gpus = driver::gpus()?;
        let missing =
            || Error::Unavailable(format!("there is no GPU {ordinal}: {} are visible", gpus.len()));
        let gpu = gpus.get(ordinal).ok_or_else(missing)?;
        let is_linked = |peer: &Gpu| peer.uuid == gpu.uuid || gpu.is_linked_to(peer);
        let info = Capabilities {
            name: gpu.name.clone(),
            location: location_of(gpu.uuid),
            // They only rank algorithms. Each step is a trip through the host.
            links: match gpus.iter().all(is_linked) {
                true => Links::uniform(20e-6, 100e9),
                false => Links { all_pairs_rate: 8e9, ..Links::uniform(20e-6, 20e9) },
            },
            channels: CHANNELS,
            resident_channels: None,
            queues: u32::MAX,
            queues_remedy: "",
            peer_access: true,
            one_address_space: false,
            exec_mode: ExecMode::HostDriven,
        };
        let stations = Stations::new(gpu)?;
        let shared = Arc::new(Shared { queues: Queues::new(), is_closing: AtomicBool::new(false) });
        let (own, builder) =
            (shared.clone(), std::thread::Builder::new().name("ringwright-ze".into()));
        let thread = builder.spawn(move || own.keep_going());
        let thread = thread
            .map_err(|error| Error::Unavailable(format!("cannot start a thread: {error}")))?;
        Ok(Self { info, shared, stations, thread: Some(thread) })
    }

    fn queues(&self) -> Waking<'_> {
        Waking(self)
    }

    fn heap(&self) -> &Heap {
        &self.stations.heap
    }

    fn wait_for<T>(
        &self,
        deadline: Duration,
        mut poll: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        let mut backoff = Backoff::default();
        while backoff.waited() < deadline {
            match poll()? {
                Some(result) => return Ok(result),
                None => backoff.pause(),
            }
        }
        Err(Error::Driver(format!("a copy on {} never finished", self.info.name)))
    }

    fn lease(&self) -> Result<Lease> {
        self.wait_for(COPY_DEADLINE, || self.stations.lease())
    }

    fn copy(
        &self,
        lease: &mut Lease,
        [from, to]: [Address; 2],
        bytes: u64,
        deadline: Duration,
    ) -> Result<()> {
        lease.submit(Command::Copy { from, to, bytes })?;
        self.wait_for(deadline, || Ok(lease.is_over()?.then_some(())))
    }
}

impl Drop for LevelZero {
    fn drop(&mut self) {
        self.shared.is_closing.store(true, Ordering::Release);
        let Some(handle) = self.thread.take() else { return };
        handle.thread().unpark();
        // A finished launch can be the last that holds the device.
        if handle.thread().id() != std::thread::current().id() {
            let _ = handle.join();
        }
    }
}

impl Device for LevelZero {
    fn capabilities(&self) -> &Capabilities {
        &self.info
    }

    fn allocator(&self) -> &dyn Allocator {
        self
    }

    fn ipc(&self) -> &dyn Ipc {
        self
    }

    fn queue(&self) -> &dyn Queue {
        self
    }

    fn graphs(&self) -> &dyn Graphs {
        self
    }

    fn bench_ops(&self) -> &dyn BenchOps {
        self
    }
}

impl Allocator for LevelZero {
    /// The core interface does not tell what others have taken.
    fn memory_info(&self) -> Result<MemoryInfo> {
        let total = self.heap().gpu.memory_bytes()?;
        Ok(MemoryInfo { free: total.saturating_sub(self.heap().bytes_on_device()), total })
    }

    fn allocate(&self, desc: &AllocDesc) -> Result<Address> {
        let usage = match desc.sharing {
            Sharing::Private => Use::Own,
            Sharing::Devices => Use::Lanes,
            Sharing::Processes => Use::Shared,
        };
        self.heap().allocate(desc.bytes, desc.kind, usage)
    }

    unsafe fn free(&self, address: Address) {
        self.heap().release(address);
    }

    unsafe fn zero(&self, address: Address, bytes: u64) -> Result<()> {
        unsafe {
            let zeros = vec![0; BUFFER_BYTES.min(bytes) as usize];
            let mut pieces = (0..bytes).step_by(BUFFER_BYTES as usize);
            pieces.try_for_each(|at| {
                self.write(address + at, &zeros[..BUFFER_BYTES.min(bytes - at) as usize])
            })
        }
    }

    unsafe fn write(&self, address: Address, data: &[u8]) -> Result<()> {
        if self.heap().is_on_host(address) {
            host::write(address, data);
            return Ok(());
        }
        let mut lease = self.lease()?;
        let (buffer, size) = (lease.buffer(), BUFFER_BYTES as usize);
        data.chunks(size).zip((address..).step_by(size)).try_for_each(|(piece, to)| {
            host::write(buffer, piece);
            self.copy(&mut lease, [buffer, to], piece.len() as u64, COPY_DEADLINE)
        })
    }

    unsafe fn read(&self, address: Address, data: &mut [u8]) -> Result<()> {
        let mut lease = self.lease()?;
        let (buffer, size) = (lease.buffer(), BUFFER_BYTES as usize);
        data.chunks_mut(size).zip((address..).step_by(size)).try_for_each(|(piece, from)| {
            self.copy(&mut lease, [from, buffer], piece.len() as u64, COPY_DEADLINE)
                .map(|()| host::read(buffer, piece))
        })
    }

    unsafe fn read_words(&self, address: Address, words: &mut [u64]) -> Result<()> {
        unsafe {
            if !self.heap().is_on_host(address) {
                return self.read(address, bytemuck::cast_slice_mut(words));
            }
            host::read_words(address, words);
            Ok(())
        }
    }

    unsafe fn load_word(&self, address: Address) -> u64 {
        host::word(address).load(Ordering::Acquire)
    }

    unsafe fn store_word(&self, address: Address, value: u64) {
        host::word(address).store(value, Ordering::Release);
    }
}

impl Ipc for LevelZero {
    fn export(&self, address: Address, residence: MemoryKind) -> Result<IpcHandle> {
        Ok(IpcHandle {
            owner: self.info.location,
            kind: residence,
            address,
            key: self.heap().export(address)?,
        })
    }

    fn close_export(&self, address: Address) {
        self.heap().seal(address);
    }

    fn import(
        &self,
        &IpcHandle { owner, kind: residence, address, ref key }: &IpcHandle,
    ) -> Result<Address> {
        let (own, is_here) = (self.heap().gpu, owner.process == self.info.location.process);
        let peer =
            driver::gpus()?.iter().find(|gpu| gpu.uuid == owner.device && gpu.uuid != own.uuid);
        if residence == MemoryKind::Device && peer.is_some_and(|peer| !own.can_reach(peer)) {
            return Err(Error::Unavailable(format!(
                "{} has no peer access to GPU {:032x}",
                own.name, owner.device
            )));
        }
        if is_here {
            self.heap().reach(address, key).map(|()| address)
        } else {
            self.heap().import(key, residence)
        }
    }

    unsafe fn close_import(&self, address: Address) {
        self.heap().release(address);
    }

    fn register(&self, _: Address) -> Option<RegisteredMemory> {
        None
    }

    fn buffer_id(&self, _: Address) -> Option<u64> {
        None
    }

    /// Another GPU would first have to make it resident.
    fn is_peer_accessible(&self, _: Address) -> bool {
        false
    }

    unsafe fn probe(&self, from: Address, to: Address, _: MemoryKind) -> Result<()> {
        self.copy(&mut self.lease()?, [from, to], 8, PROBE_DEADLINE)
    }
}

impl Queue for LevelZero {
    fn create_stream(&self) -> Result<StreamId> {
        Ok(self.shared.queues.create_stream(Worker::new(&self.stations)))
    }

    fn destroy_stream(&self, stream: StreamId) {
        self.queues().destroy_stream(stream)
    }

    unsafe fn launch(&self, stream: StreamId, launch: &WorkBatch) -> Result<()> {
        self.queues().launch(stream, launch.to_owned_batch())
    }

    fn release_comm(&self, _: &DevComm) {}

    fn stream_wait_stream(&self, earlier: StreamId, later: StreamId) -> Result<()> {
        self.queues().stream_wait_stream(earlier, later)
    }

    fn poll(&self, stream: StreamId) -> Result<bool> {
        self.queues().poll(stream)
    }

    fn progress(&self) {}
}

impl Graphs for LevelZero {
    fn begin_capture(&self, stream: StreamId) -> Result<()> {
        self.queues().begin_capture(stream)
    }

    fn is_capturing(&self, stream: StreamId) -> bool {
        self.queues().is_capturing(stream)
    }

    fn end_capture(&self, stream: StreamId) -> Result<GraphId> {
        self.queues().end_capture(stream)
    }

    unsafe fn replay(&self, graph: GraphId, stream: StreamId) -> Result<()> {
        self.queues().replay(graph, stream)
    }

    fn destroy_graph(&self, graph: GraphId) {
        self.queues().destroy_graph(graph)
    }
}

impl BenchOps for LevelZero {
    unsafe fn enqueue(&self, stream: StreamId, op: BenchOp) -> Result<()> {
        self.queues().enqueue_bench_op(stream, op)
    }
}
