//! The host as a device: ordinary memory, and the callers' own threads as its engine.
//!
//! No worker thread exists. A thread runs its stream when it enqueues or polls, and a thread that
//! keeps polling also runs the other streams. So one thread can drive many ranks, and a rank that
//! has no core does not hold the others up.

mod express;
mod lane;
mod memory;
mod worker;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;
use ringwright_engine::device::{
    Device, DeviceInfo, GraphId, Handle, Instrument, MemoryInfo, Residence, Steps, StreamId,
};
use ringwright_engine::launch::{Launch, Seat};
use ringwright_engine::topology::Links;
use ringwright_engine::{Address, Result, require};

use crate::mapping::Mapping;
use crate::queues::{Queues, queue_methods};
use crate::{machine, stepped};
pub(crate) use lane::Watched;
pub(crate) use memory::{
    Addresses, read, read_words, with_bytes, with_bytes_mut, word, write, write_words,
};
use memory::{Heap, Vectors};
use worker::{Work, Worker};

pub struct Host {
    info: DeviceInfo,
    vectors: Vectors,
    heap: Heap,
    /// Memory that is shared with other processes, this one's and theirs.
    mappings: Mutex<BTreeMap<Address, Mapping>>,
    queues: Queues<Worker>,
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
                message_time: 5e-6,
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
            vectors,
            heap: Heap::default(),
            mappings: Mutex::default(),
            queues: Queues::new(),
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
        read_words(address, words);
        Ok(())
    }

    fn load_word(&self, address: Address) -> u64 {
        memory::word(address).load(Ordering::Acquire)
    }

    fn store_word(&self, address: Address, value: u64) {
        memory::word(address).store(value, Ordering::Release);
    }

    fn create_stream(&self) -> Result<StreamId> {
        Ok(self.queues.create_stream(Worker::new(self.vectors)))
    }

    fn launch(&self, stream: StreamId, launch: &Launch) -> Result<()> {
        if self.queues.do_at_once(stream, |worker| worker.tries_express(launch)) {
            return Ok(());
        }
        let work = match launch.seat.layout.desk {
            Some(_) => Work::Steps(
                launch.seat.clone(),
                stepped::book(launch, self.is_capturing(stream), true)?,
            ),
            None => Work::Lanes(launch.hold()),
        };
        self.queues.launch(stream, work)
    }

    fn retire(&self, seat: &Seat) {
        stepped::retire(seat);
    }

    fn help(&self) {
        self.queues.advance_all();
    }

    queue_methods!();
}
