//! The host as a device: ordinary memory, and the callers' own threads as its engine.
//!
//! No worker thread exists. A thread runs its stream when it enqueues or polls, and a thread that
//! keeps polling also runs the other streams. So one thread can drive many ranks, and a rank that
//! has no core does not hold the others up.

mod lane;
mod memory;
mod stream;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use parking_lot::{Mutex, RwLock};
use ringwright_engine::device::{
    Device, DeviceInfo, GraphId, Handle, Instrument, MemoryInfo, Residence, Steps, StreamId,
};
use ringwright_engine::launch::{Launch, Seat};
use ringwright_engine::topology::Links;
use ringwright_engine::{Address, Error, Result, require};

use crate::mapping::Mapping;
use crate::{Backoff, machine, stepped};
pub(crate) use lane::Watched;
pub(crate) use memory::{Addresses, with_bytes, word, write, write_words};
use memory::{Heap, Vectors};
use stream::{Command, Core, Stream};

/// Commands that may be queued on a stream before a further one waits, as on a GPU.
const QUEUE_DEPTH: u64 = 1024;
/// Fruitless polls after which a thread helps the other streams.
const POLLS_PER_HELP: u32 = 64;

pub struct Host {
    info: DeviceInfo,
    core: Core,
    heap: Heap,
    /// Memory that is shared with other processes, this one's and theirs.
    mappings: Mutex<BTreeMap<Address, Mapping>>,
    next_id: AtomicU64,
    streams: RwLock<BTreeMap<u64, Arc<Stream>>>,
    graphs: Mutex<BTreeMap<u64, Arc<[Command]>>>,
}

impl Default for Host {
    fn default() -> Self {
        let vectors = Vectors::available().pop().unwrap_or(Vectors::Portable);
        let info = DeviceInfo {
            name: format!("host ({vectors:?})").to_lowercase(),
            location: machine::location(0),
            links: Links {
                network_latency: 20e-6,
                network_rate: 1.5e9,
                ..Links::uniform(0.3e-6, 10e9)
            },
            channels: 2,
            resident_channels: None,
            queues: (u32::MAX, ""),
            peer_access: true,
            one_address_space: true,
            steps: Steps::Never,
        };
        Self {
            info,
            core: Core { vectors, epoch: Instant::now() },
            heap: Heap::default(),
            mappings: Mutex::default(),
            next_id: AtomicU64::new(0),
            streams: RwLock::default(),
            graphs: Mutex::default(),
        }
    }
}

impl Host {
    /// A host that runs plans in steps, so that they can be tested without a GPU.
    pub fn stepped() -> Self {
        let mut host = Self::default();
        host.info.steps = Steps::Always;
        host
    }

    fn stream(&self, id: StreamId) -> Result<Arc<Stream>> {
        self.streams
            .read()
            .get(&id.0)
            .cloned()
            .ok_or_else(|| Error::Invalid("no such stream".into()))
    }

    fn keep(&self, mapping: Mapping) -> Address {
        let address = mapping.address();
        self.mappings.lock().insert(address, mapping);
        address
    }

    fn drive(&self, stream: &Stream) {
        thread_local!(static FRUITLESS: Cell<u32> = const { Cell::new(0) });
        stream.advance(self.core);
        FRUITLESS.set(if stream.backlog() == 0 { 0 } else { FRUITLESS.get() + 1 });
        if FRUITLESS.get() >= POLLS_PER_HELP {
            FRUITLESS.set(POLLS_PER_HELP - 4);
            self.help();
        }
    }

    fn submit(&self, id: StreamId, commands: impl IntoIterator<Item = Command>) -> Result<()> {
        let (stream, mut backoff) = (self.stream(id)?, Backoff::default());
        while stream.backlog() >= QUEUE_DEPTH {
            self.drive(&stream);
            backoff.pause();
        }
        commands.into_iter().for_each(|command| stream.submit(command));
        stream.advance(self.core);
        Ok(())
    }
}

impl Device for Host {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn memory(&self) -> Result<MemoryInfo> {
        Ok(memory::system_memory().unwrap_or(MemoryInfo { free: u64::MAX, total: u64::MAX }))
    }

    fn allocate(&self, bytes: u64, _: Residence) -> Result<Address> {
        self.heap.allocate(bytes)
    }

    fn allocate_shared(&self, bytes: u64, _: Residence) -> Result<Address> {
        Mapping::create(bytes).map(|mapping| self.keep(mapping))
    }

    fn seal(&self, address: Address) {
        self.mappings.lock().entry(address).and_modify(Mapping::seal);
    }

    fn close(&self, address: Address) {
        self.mappings.lock().remove(&address);
    }

    fn free(&self, address: Address) {
        self.close(address);
        self.heap.free(address);
    }

    fn export(&self, address: Address, residence: Residence) -> Result<Handle> {
        let key =
            self.mappings.lock().get(&address).map(Mapping::key).transpose()?.unwrap_or_default();
        Ok(Handle { owner: self.info.location, residence, address, key })
    }

    fn import(&self, handle: &Handle) -> Result<Address> {
        require!(handle.owner.device == 0, "the host cannot reach another device's memory");
        match handle.owner.process == self.info.location.process {
            true => Ok(handle.address),
            false => Mapping::open(&handle.key).map(|mapping| self.keep(mapping)),
        }
    }

    fn probe(&self, from: Address, to: Address, _: Residence) -> Result<()> {
        self.store_word(to, self.load_word(from));
        Ok(())
    }

    fn is_shareable(&self, _: Address) -> bool {
        true
    }

    fn zero(&self, address: Address, bytes: u64) -> Result<()> {
        memory::zero(address, bytes);
        Ok(())
    }

    fn write(&self, address: Address, data: &[u8]) -> Result<()> {
        memory::write(address, data);
        Ok(())
    }

    fn read(&self, address: Address, data: &mut [u8]) -> Result<()> {
        memory::read(address, data);
        Ok(())
    }

    fn read_words(&self, address: Address, words: &mut [u64]) -> Result<()> {
        words
            .iter_mut()
            .zip((address..).step_by(8))
            .for_each(|(word, at)| *word = self.load_word(at));
        Ok(())
    }

    fn load_word(&self, address: Address) -> u64 {
        memory::word(address).load(Ordering::Acquire)
    }

    fn store_word(&self, address: Address, value: u64) {
        memory::word(address).store(value, Ordering::Release);
    }

    fn create_stream(&self) -> Result<StreamId> {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        self.streams.write().insert(id, Arc::default());
        Ok(StreamId(id))
    }

    fn destroy_stream(&self, stream: StreamId) {
        self.streams.write().remove(&stream.0);
    }

    fn launch(&self, stream: StreamId, launch: &Launch) -> Result<()> {
        let command = match launch.seat.layout.desk {
            Some(_) => Command::Steps(
                launch.seat.clone(),
                stepped::book(launch, self.is_capturing(stream))?,
            ),
            None => Command::Launch(launch.hold()),
        };
        self.submit(stream, [command])
    }

    fn retire(&self, seat: &Seat) {
        stepped::retire(seat);
    }

    fn instrument(&self, stream: StreamId, instrument: Instrument) -> Result<()> {
        self.submit(stream, [Command::Instrument(instrument)])
    }

    fn order(&self, earlier: StreamId, later: StreamId) -> Result<()> {
        let earlier = self.stream(earlier)?;
        let count = earlier.submitted();
        self.submit(later, [Command::After(earlier, count)])
    }

    fn poll(&self, stream: StreamId) -> Result<bool> {
        let stream = self.stream(stream)?;
        self.drive(&stream);
        Ok(stream.backlog() == 0)
    }

    fn help(&self) {
        let streams: Vec<_> =
            self.streams.read().values().filter(|each| each.backlog() > 0).cloned().collect();
        streams.iter().for_each(|stream| stream.advance(self.core));
    }

    fn begin_capture(&self, stream: StreamId) -> Result<()> {
        require!(!self.is_capturing(stream), "the stream is already being captured");
        *self.stream(stream)?.capture.lock() = Some(Vec::new());
        Ok(())
    }

    fn is_capturing(&self, stream: StreamId) -> bool {
        self.stream(stream).is_ok_and(|stream| stream.capture.lock().is_some())
    }

    fn end_capture(&self, stream: StreamId) -> Result<GraphId> {
        let commands = self.stream(stream)?.capture.lock().take();
        let commands =
            commands.ok_or_else(|| Error::Invalid("the stream is not being captured".into()))?;
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        self.graphs.lock().insert(id, commands.into());
        Ok(GraphId(id))
    }

    fn replay(&self, graph: GraphId, stream: StreamId) -> Result<()> {
        let commands = self.graphs.lock().get(&graph.0).cloned();
        self.submit(
            stream,
            commands.ok_or_else(|| Error::Invalid("no such graph".into()))?.iter().cloned(),
        )
    }

    fn destroy_graph(&self, graph: GraphId) {
        self.graphs.lock().remove(&graph.0);
    }
}
