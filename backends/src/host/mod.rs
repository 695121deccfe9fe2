//! The host as a device: ordinary memory, and the callers' own threads as its engine.
//!
//! No worker thread exists. A thread runs its stream when it enqueues or polls, and a thread that
//! keeps polling also runs the other streams. So one thread can drive many ranks, and a rank that
//! has no core does not hold the others up.

mod ll_fast_path;
mod memory;
mod worker;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;

pub(crate) use memory::{Addresses, Words, read, read_words, with_bytes, word, write, write_words};
use memory::{Heap, Vectors};
use parking_lot::Mutex;
use ringwright_engine::hal::{
    AllocDesc, Allocator, BenchOp, BenchOps, Capabilities, Device, GraphId, Graphs, Ipc, IpcHandle,
    MemoryInfo, Queue, RegisteredMemory, Sharing, StreamId,
};
use ringwright_engine::protocol::{DevComm, ExecMode, MemoryKind, WorkBatch};
use ringwright_engine::topology::Links;
use ringwright_os::Mapping;
use ringwright_types::{Address, Result, require};
use worker::{HostLaunch, Worker};

use crate::host_driven;
use crate::location::location_of;
use crate::queues::Queues;

pub struct Host {
    info: Capabilities,
    vectors: Vectors,
    heap: Heap,
    /// Memory that is shared with other processes, this one's and theirs.
    mappings: Mutex<BTreeMap<Address, Mapping>>,
    queues: Queues<Worker>,
}

impl Default for Host {
    fn default() -> Self {
        let vectors = Vectors::available().pop().unwrap_or(Vectors::Portable);
        let info = Capabilities {
            name: format!("host ({vectors:?})").to_lowercase(),
            location: location_of(0),
            links: Links {
                network_latency: 20e-6,
                network_rate: 1.5e9,
                message_time: 5e-6,
                ..Links::uniform(0.3e-6, 10e9)
            },
            channels: 2,
            resident_channels: None,
            queues: u32::MAX,
            queues_remedy: "",
            peer_access: true,
            one_address_space: true,
            exec_mode: ExecMode::Kernel,
        };
        Self {
            info,
            vectors,
            heap: Heap::default(),
            mappings: Mutex::default(),
            queues: Queues::new(),
        }
    }
}

impl Host {
    /// A host that runs plans in steps, so that they can be tested without a GPU.
    pub fn host_driven() -> Self {
        let mut host = Self::default();
        host.info.exec_mode = ExecMode::HostDriven;
        host
    }

    fn queues(&self) -> &Queues<Worker> {
        &self.queues
    }

    fn keep(&self, mapping: Mapping) -> Address {
        let address = mapping.address();
        self.mappings.lock().insert(address, mapping);
        address
    }
}

impl Device for Host {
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

impl Allocator for Host {
    fn memory_info(&self) -> Result<MemoryInfo> {
        Ok(memory::system_memory().unwrap_or(MemoryInfo { free: u64::MAX, total: u64::MAX }))
    }

    fn allocate(&self, desc: &AllocDesc) -> Result<Address> {
        match desc.sharing {
            Sharing::Private | Sharing::Devices => self.heap.allocate(desc.bytes),
            Sharing::Processes => Mapping::create(desc.bytes).map(|mapping| self.keep(mapping)),
        }
    }

    unsafe fn free(&self, address: Address) {
        unsafe {
            self.close_import(address);
            self.heap.free(address);
        }
    }

    unsafe fn zero(&self, address: Address, bytes: u64) -> Result<()> {
        memory::zero(address, bytes);
        Ok(())
    }

    unsafe fn write(&self, address: Address, data: &[u8]) -> Result<()> {
        memory::write(address, data);
        Ok(())
    }

    unsafe fn read(&self, address: Address, data: &mut [u8]) -> Result<()> {
        memory::read(address, data);
        Ok(())
    }

    unsafe fn read_words(&self, address: Address, words: &mut [u64]) -> Result<()> {
        read_words(address, words);
        Ok(())
    }

    unsafe fn load_word(&self, address: Address) -> u64 {
        memory::word(address).load(Ordering::Acquire)
    }

    unsafe fn store_word(&self, address: Address, value: u64) {
        memory::word(address).store(value, Ordering::Release);
    }
}

impl Ipc for Host {
    fn export(&self, address: Address, residence: MemoryKind) -> Result<IpcHandle> {
        let key =
            self.mappings.lock().get(&address).map(Mapping::key).transpose()?.unwrap_or_default();
        Ok(IpcHandle { owner: self.info.location, kind: residence, address, key })
    }

    fn close_export(&self, address: Address) {
        self.mappings.lock().entry(address).and_modify(Mapping::seal);
    }

    fn import(&self, handle: &IpcHandle) -> Result<Address> {
        require!(handle.owner.device == 0, "the host cannot reach another device's memory");
        match handle.owner.process == self.info.location.process {
            true => Ok(handle.address),
            false => Mapping::open(&handle.key).map(|mapping| self.keep(mapping)),
        }
    }

    unsafe fn close_import(&self, address: Address) {
        self.mappings.lock().remove(&address);
    }

    fn register(&self, _: Address) -> Option<RegisteredMemory> {
        None
    }

    fn buffer_id(&self, _: Address) -> Option<u64> {
        None
    }

    fn is_peer_accessible(&self, _: Address) -> bool {
        true
    }

    unsafe fn probe(&self, from: Address, to: Address, _: MemoryKind) -> Result<()> {
        unsafe {
            self.store_word(to, self.load_word(from));
            Ok(())
        }
    }
}

impl Queue for Host {
    fn create_stream(&self) -> Result<StreamId> {
        Ok(self.queues.create_stream(Worker::new(self.vectors)))
    }

    fn destroy_stream(&self, stream: StreamId) {
        self.queues().destroy_stream(stream)
    }

    unsafe fn launch(&self, stream: StreamId, launch: &WorkBatch) -> Result<()> {
        if self.queues.do_at_once(stream, |worker| worker.tries_express(launch)) {
            return Ok(());
        }
        let work = match launch.dev_comm.layout.work_queue {
            Some(_) => HostLaunch::Steps(
                launch.dev_comm.clone(),
                host_driven::book(launch, self.is_capturing(stream), true)?,
            ),
            None => HostLaunch::Lanes(launch.to_owned_batch()),
        };
        self.queues.launch(stream, work)
    }

    fn release_comm(&self, seat: &DevComm) {
        host_driven::retire(seat);
    }

    fn stream_wait_stream(&self, earlier: StreamId, later: StreamId) -> Result<()> {
        self.queues().stream_wait_stream(earlier, later)
    }

    fn poll(&self, stream: StreamId) -> Result<bool> {
        self.queues().poll(stream)
    }

    fn progress(&self) {
        self.queues.advance_all();
    }
}

impl Graphs for Host {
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

impl BenchOps for Host {
    unsafe fn enqueue(&self, stream: StreamId, op: BenchOp) -> Result<()> {
        self.queues().enqueue_bench_op(stream, op)
    }
}
