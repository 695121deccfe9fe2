//! NVIDIA's and AMD's GPUs, through CUDA's driver or HIP's runtime, which are much alike.

mod arguments;
mod context;
mod cuda;
mod device;
mod driver;
mod encode;
mod external_stream;
mod facts;
mod flatten;
mod graphs;
mod hip;
mod images;
mod kernels;
mod launch;
mod links;
mod memory;
mod multicast;
mod nvml;
mod rdma;
mod registration;
mod sharing;
mod status;
mod stream_ops;
mod throttle;
mod vendor;
mod vmm;
mod vmm_blocks;
mod warm_up;

use std::collections::HashMap;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::{Duration, Instant};

use context::Context;
use cudarc::driver::sys;
use driver::{Driver, Event, Shared, call, fetch, status};
pub use external_stream::LaunchOrder;
use graphs::Graphs;
use kernels::Kernels;
use memory::{Blocks, Kind};
use parking_lot::{Mutex, RwLock};
use ringwright_engine::hal::{Capabilities, GpuDesc, StreamId};
use ringwright_engine::protocol::MemoryKind;
use ringwright_os::Backoff;
use ringwright_types::{Address, Error, Result};
use throttle::LaunchThrottle;
pub use vendor::{Vendor, ask_for_all_queues};

use crate::location::location_of;

/// How long an allocation that does not fit waits for a chance to free released memory.
const RELEASE_WAIT: Duration = Duration::from_secs(1);

/// A program often replays a graph within this time of its last captured call.
const REPLAY_AFTER_CAPTURE: Duration = Duration::from_millis(100);

const BOUNCE_WORDS: usize = 4096;

struct Streams {
    live: Vec<StreamId>,
    /// The driver deals hardware queues out to streams in order of creation. Making one stream for
    /// each queue at the start, and reusing them, keeps live ones from sharing a queue.
    spare: Vec<StreamId>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum StreamActivity {
    Idle,
    Capturing,
    Running,
}

impl StreamActivity {
    /// Nothing runs after a kernel has failed.
    fn after(has_ended: Result<bool>) -> Self {
        if has_ended == Ok(false) { Self::Running } else { Self::Idle }
    }
}

pub struct Gpu {
    driver: Driver,
    info: Capabilities,
    can_publish: bool,
    needs_flush: bool,
    kernels: Kernels,
    /// Carries the copies that are ordered with no other stream.
    service: Shared<sys::CUstream_st>,
    /// Pinned memory through which words are read: the driver waits for a copy to any other
    /// memory inside the call, where it can keep other threads from launching.
    bounce_buffer: Mutex<Address>,
    /// Submitting work holds this for reading; freeing memory tries for it, and never waits.
    no_free: RwLock<()>,
    streams: Mutex<Streams>,
    stream_count: AtomicU32,
    throttles: RwLock<HashMap<StreamId, Arc<Mutex<LaunchThrottle>>>>,
    /// The ends of what has been put on a program's own streams.
    external_ends: Mutex<Vec<Event>>,
    /// When a call was last captured on a program's own stream.
    last_capture: Mutex<Option<Instant>>,
    graphs: Graphs,
    groups: multicast::Groups,
    blocks: Mutex<Blocks>,
    /// The identities of the other GPUs that this one has been given access to.
    peers: Mutex<Vec<(u128, Context)>>,
    context: Context,
}

fn raw(stream: StreamId) -> sys::CUstream {
    ptr::with_exposed_provenance_mut(stream.0 as usize)
}

fn new_stream(driver: Driver) -> Result<StreamId> {
    let stream =
        fetch!(driver, cuStreamCreate(sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
    Ok(StreamId(stream.expose_provenance() as u64))
}

impl Gpu {
    pub fn open(vendor: Vendor, ordinal: usize) -> Result<Self> {
        let (driver, count) = vendor.initialise()?;
        if ordinal >= count as usize {
            return Err(Error::Unavailable(format!(
                "there is no GPU {ordinal}: {count} are visible"
            )));
        }
        let device = fetch!(driver, cuDeviceGet(ordinal as i32))?;
        let name = driver.name(device)?;
        let facts = driver.examine(device, &name)?;
        let context = Context::retain(driver, device)?;
        let _entered = context.enter()?;
        let kernels = Kernels::load(driver, &facts)?;
        let queues = vendor.queues();
        let resident = kernels.plans.blocks_per_multiprocessor(crate::kernel_abi::THREADS)?
            * facts.multiprocessors;
        let links = driver.links(device);
        let desc = GpuDesc {
            family: driver.family(),
            name,
            location: location_of(driver.identity(device)?),
            multiprocessors: facts.multiprocessors,
            resident_blocks: resident,
            peer_links: links.kind,
            // One queue is for the service stream.
            queues: queues.count() - 1,
            queues_remedy: queues.remedy,
        };
        let info = Capabilities {
            pci_address: driver.pci_address(device),
            // AMD's older and consumer GPUs hold writes that come over PCIe in a cache, the HDP,
            // which no kernel of another GPU flushes here.
            orders_peer_writes: facts.can_publish || links.unlinked_peers.is_empty(),
            unlinked_peers: links.unlinked_peers,
            nvlink_domain: links.nvlink_domain,
            has_multicast: multicast::is_supported(driver, device),
            ..Capabilities::of_gpu(desc)
        };
        let spare = (0..info.queues).map(|_| new_stream(driver)).collect::<Result<_>>()?;
        let gpu = Self {
            driver,
            info,
            can_publish: facts.can_publish,
            needs_flush: facts.needs_flush,
            kernels,
            service: Shared(raw(new_stream(driver)?)),
            bounce_buffer: Mutex::new(memory::allocate(
                driver,
                8 * BOUNCE_WORDS as u64,
                Kind::Host,
            )?),
            no_free: RwLock::default(),
            streams: Mutex::new(Streams { live: Vec::new(), spare }),
            stream_count: AtomicU32::new(0),
            throttles: RwLock::default(),
            external_ends: Mutex::default(),
            last_capture: Mutex::default(),
            graphs: Graphs::default(),
            groups: multicast::Groups::default(),
            blocks: Mutex::default(),
            peers: Mutex::default(),
            context,
        };
        gpu.warm_up()?;
        Ok(gpu)
    }

    fn is_idle(&self, stream: StreamId) -> Result<bool> {
        status!(self.driver, cuStreamQuery(raw(stream))).is_ready()
    }

    /// Tells `act` what the streams are doing while no work can start. `None` if some is starting.
    fn with_activity<T>(&self, act: impl FnOnce(StreamActivity) -> T) -> Option<T> {
        let _no_work = self.no_free.try_write()?;
        let _entered = self.context.enter().ok()?;
        let of_stream = |&stream: &StreamId| {
            if self.driver.is_capturing(raw(stream)) {
                StreamActivity::Capturing
            } else {
                StreamActivity::after(self.is_idle(stream))
            }
        };
        let own = self.streams.lock().live.iter().map(of_stream).max();
        let of_end = |&end: &Event| StreamActivity::after(self.driver.has_passed(end));
        let foreign = self.external_ends.lock().iter().map(of_end).max();
        Some(act(own.max(foreign).unwrap_or(StreamActivity::Idle)))
    }

    /// Frees released memory if that cannot block: nothing is running, and nothing can start.
    fn flush_if_idle(&self) {
        self.flush_if_idle_and(|| true);
    }

    /// The same, unless the program may be about to replay a new graph, which no lock here keeps it
    /// from. Closing a mapping would then wait for that graph, the graph for a peer that is still
    /// capturing, and the peer for this process to map its next buffer.
    fn flush_unless_replay_is_near(&self) {
        let is_long_ago = |captured: Instant| captured.elapsed() >= REPLAY_AFTER_CAPTURE;
        self.flush_if_idle_and(|| self.last_capture.lock().is_none_or(is_long_ago));
    }

    fn flush_if_idle_and(&self, is_allowed: impl FnOnce() -> bool) {
        if !self.blocks.lock().has_released() {
            return;
        }
        self.with_activity(|activity| {
            if activity == StreamActivity::Idle && is_allowed() {
                self.blocks.lock().flush(self.driver);
            }
        });
    }

    fn is_on_host(&self, address: Address) -> bool {
        let known = self.blocks.lock().kind_of(address);
        known.map_or_else(
            || self.context.enter().is_ok_and(|_entered| memory::is_pinned(self.driver, address)),
            |kind| kind == MemoryKind::Host,
        )
    }

    fn submit<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _no_free = self.no_free.read();
        let _entered = self.context.enter()?;
        work()
    }

    fn enqueue(
        &self,
        stream: StreamId,
        weight: u32,
        work: impl FnOnce(sys::CUstream) -> Result<()>,
    ) -> Result<()> {
        let throttle = self.throttles.read().get(&stream).cloned();
        let _entered = self.context.enter_to_enqueue()?;
        if let Some(throttle) = throttle {
            throttle.lock().wait_for_room(raw(stream), weight)?;
        }
        let _no_free = self.no_free.read();
        work(raw(stream))
    }

    fn service(&self, copy: impl FnOnce(sys::CUstream) -> Result<()>) -> Result<()> {
        let _entered = self.context.enter()?;
        copy(self.service.0)?;
        call!(self.driver, cuStreamSynchronize(self.service.0))
    }

    fn enable_access(&self, uuid: u128) -> Result<()> {
        let mut peers = self.peers.lock();
        if peers.iter().any(|peer| peer.0 == uuid) {
            return Ok(());
        }
        let driver = self.driver;
        let reachable = |&peer: &sys::CUdevice| {
            driver.identity(peer) == Ok(uuid)
                && fetch!(driver, cuDeviceCanAccessPeer(self.context.device, peer)) == Ok(1)
        };
        let unreachable = || {
            Error::Unavailable(format!("{} has no peer access to GPU {uuid:032x}", self.info.name))
        };
        let device = driver.devices().find(reachable).ok_or_else(unreachable)?;
        let peer = Context::retain(driver, device)?;
        // Peer access is granted to the current context.
        let _current = self.context.enter()?;
        peer.enable_access_from_current()?;
        peers.push((uuid, peer));
        Ok(())
    }

    /// Tries again for a while if memory runs out while released blocks wait to be freed.
    fn allocate_after_frees(&self, allocate: impl Fn() -> Result<Address>) -> Result<Address> {
        let _entered = self.context.enter()?;
        let mut backoff = Backoff::default();
        loop {
            let may_improve = self.blocks.lock().has_released() && backoff.waited() < RELEASE_WAIT;
            self.flush_if_idle();
            match allocate() {
                Err(error) if error.is_memory() && may_improve => backoff.pause(),
                result => return result,
            }
        }
    }

    fn obtain_vmm(&self, bytes: u64, handle_type: u32) -> Result<Address> {
        let device = self.context.device;
        self.allocate_after_frees(|| self.blocks.lock().vmm.allocate(device, bytes, handle_type))
    }

    fn obtain(&self, bytes: u64, kind: Kind) -> Result<Address> {
        if let Some(address) = self.blocks.lock().reuse(bytes, kind) {
            return Ok(address);
        }
        let address = self.allocate_after_frees(|| memory::allocate(self.driver, bytes, kind))?;
        self.blocks.lock().record(address, bytes, kind);
        Ok(address)
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        let Ok(_entered) = self.context.enter() else { return };
        self.blocks.get_mut().flush(self.driver);
        self.groups.unload_kernels();
        self.throttles.get_mut().clear();
        let _ = call!(
            self.driver,
            cuMemFreeHost(ptr::with_exposed_provenance_mut(*self.bounce_buffer.get_mut() as usize))
        );
        let Streams { live, spare } = self.streams.get_mut();
        for stream in live.iter().chain(&*spare).map(|&stream| raw(stream)).chain([self.service.0])
        {
            let _ = call!(self.driver, cuStreamDestroy_v2(stream));
        }
        let _ = call!(self.driver, cuModuleUnload(self.kernels.module.0));
    }
}
