//! NVIDIA GPUs, through the driver alone.

mod abi;
mod driver;
mod encode;
mod foreign;
mod launch;
mod memory;
mod pace;
mod sharing;
mod warm_up;

use std::collections::HashMap;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use parking_lot::{Mutex, RwLock};
use ringwright_engine::device::{
    Device, DeviceInfo, GraphId, Handle, Instrument, MemoryInfo, Residence, Steps, StreamId,
};
use ringwright_engine::launch::{Launch, Seat};
use ringwright_engine::topology::Links;
use ringwright_engine::{Address, Error, Result};

use crate::mapping::Mapping;
use crate::{Backoff, host, machine, stepped};
use driver::{Context, Kernels, Shared, call, fetch};
pub use foreign::{Sequencer, current_device};
use memory::Blocks;
use pace::Pace;

const QUEUES_VARIABLE: &str = "CUDA_DEVICE_MAX_CONNECTIONS";
/// Blocks that fill a GPU's links, and leave most multiprocessors to the program.
const CHANNELS: u32 = 32;
/// How long an allocation that does not fit waits for a chance to free released memory.
const RELEASE_WAIT: Duration = Duration::from_secs(1);

const WINDOW_WORDS: usize = 4096;
/// How long a peer's memory may take to accept a word.
const PROBE_DEADLINE: Duration = Duration::from_secs(5);

/// Asks the driver for its 32 hardware queues, not the default 8, unless the user has chosen.
/// Ranks that share a GPU need a queue each. Does nothing once the process has a second thread.
pub fn ask_for_all_queues() {
    let alone = std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1);
    if alone && std::env::var_os(QUEUES_VARIABLE).is_none() {
        // SAFETY: no other thread exists that could be reading the environment.
        unsafe { std::env::set_var(QUEUES_VARIABLE, "32") }
    }
}

pub fn device_count() -> Result<usize> {
    Ok(driver::initialise()? as usize)
}

struct Streams {
    live: Vec<StreamId>,
    /// The driver deals hardware queues out to streams in order of creation. Making one stream for
    /// each queue at the start, and reusing them, keeps live ones from sharing a queue.
    spare: Vec<StreamId>,
}

pub struct Cuda {
    info: DeviceInfo,
    kernels: Kernels,
    /// Carries the copies that are ordered with no other stream.
    service: Shared<sys::CUstream_st>,
    /// Pinned memory through which words are read: the driver waits for a copy to any other
    /// memory inside the call, where it can keep other threads from launching.
    window: Mutex<Address>,
    /// Submitting work holds this for reading; freeing memory tries for it, and never waits.
    no_free: RwLock<()>,
    streams: Mutex<Streams>,
    stream_count: AtomicU32,
    paces: RwLock<HashMap<StreamId, Arc<Mutex<Pace>>>>,
    /// The ends of what has been put on a program's own streams.
    foreign_ends: Mutex<Vec<Shared<sys::CUevent_st>>>,
    blocks: Mutex<Blocks>,
    /// The UUIDs of the other GPUs that this one has been given access to.
    peers: Mutex<Vec<(u128, Context)>>,
    context: Context,
}

fn raw(stream: StreamId) -> sys::CUstream {
    ptr::with_exposed_provenance_mut(stream.0 as usize)
}

fn raw_graph(graph: GraphId) -> sys::CUgraphExec {
    ptr::with_exposed_provenance_mut(graph.0 as usize)
}

fn new_stream() -> Result<StreamId> {
    let stream = fetch!(cuStreamCreate(sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
    Ok(StreamId(stream.expose_provenance() as u64))
}

fn is_idle(stream: sys::CUstream) -> Result<bool> {
    // SAFETY: the driver is loaded and the stream is live.
    match unsafe { sys::cuStreamQuery(stream) } {
        CUresult::CUDA_ERROR_NOT_READY => Ok(false),
        status => driver::check("a kernel", status).map(|()| true),
    }
}

fn is_capturing(stream: sys::CUstream) -> bool {
    let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let known = call!(cuStreamIsCapturing(stream, &raw mut status)).is_ok();
    known && status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE
}

/// Native atomics between two GPUs mean NVLink. The rates only rank algorithms.
fn links(device: sys::CUdevice, count: i32) -> Links {
    let atomics = sys::CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
    let is_nvlink = |peer| fetch!(cuDeviceGetP2PAttribute(atomics, device, peer)) == Ok(1);
    if (0..count)
        .filter_map(|ordinal| fetch!(cuDeviceGet(ordinal)).ok())
        .all(|peer| peer == device || is_nvlink(peer))
    {
        Links::uniform(2e-6, 200e9)
    } else {
        Links { all_pairs_rate: 8e9, ..Links::uniform(3e-6, 20e9) }
    }
}

impl Cuda {
    pub fn open(ordinal: usize) -> Result<Self> {
        let count = driver::initialise()?;
        if ordinal >= count as usize {
            return Err(Error::Unavailable(format!(
                "there is no GPU {ordinal}: {count} are visible"
            )));
        }
        let device = fetch!(cuDeviceGet(ordinal as i32))?;
        let name = driver::name(device)?;
        let major =
            driver::attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor =
            driver::attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        if (major, minor) < (7, 5) {
            return Err(Error::Unavailable(format!(
                "{name} has compute capability {major}.{minor}; 7.5 is the oldest"
            )));
        }
        let context = Context::retain(device)?;
        let _entered = context.enter()?;
        let kernels = Kernels::load()?;
        let per_multiprocessor = fetch!(cuOccupancyMaxActiveBlocksPerMultiprocessor(
            kernels.plans.0,
            abi::THREADS as i32,
            0
        ))?;
        let resident = per_multiprocessor as u32
            * driver::attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let queues = std::env::var(QUEUES_VARIABLE)
            .ok()
            .and_then(|text| text.trim().parse().ok())
            .unwrap_or(8u32);
        let info = DeviceInfo {
            name,
            location: machine::location(driver::uuid(device)?),
            links: links(device, count),
            channels: CHANNELS.min(resident / 4),
            resident_channels: Some(resident),
            // One queue is for the service stream.
            queues: (queues.clamp(2, 32) - 1, "CUDA_DEVICE_MAX_CONNECTIONS=32 allows the most, 31"),
            peer_access: true,
            one_address_space: false,
            steps: Steps::WhenNeeded,
        };
        let spare = (0..info.queues.0).map(|_| new_stream()).collect::<Result<_>>()?;
        let cuda = Self {
            info,
            kernels,
            service: Shared(raw(new_stream()?)),
            window: Mutex::new(memory::allocate(8 * WINDOW_WORDS as u64, Residence::Host)?),
            no_free: RwLock::default(),
            streams: Mutex::new(Streams { live: Vec::new(), spare }),
            stream_count: AtomicU32::new(0),
            paces: RwLock::default(),
            foreign_ends: Mutex::default(),
            blocks: Mutex::default(),
            peers: Mutex::default(),
            context,
        };
        cuda.warm_up().map(|()| cuda)
    }

    /// Frees released memory if that cannot block: nothing is running, and nothing can start.
    fn flush_if_idle(&self) {
        if !self.blocks.lock().has_released() {
            return;
        }
        let (Some(_no_work), Ok(_entered)) = (self.no_free.try_write(), self.context.enter())
        else {
            return;
        };
        if self
            .streams
            .lock()
            .live
            .iter()
            .all(|&stream| !is_capturing(raw(stream)) && is_idle(raw(stream)) != Ok(false))
            && self.foreign_ends.lock().iter().all(|end| foreign::has_passed(end.0) != Ok(false))
        {
            self.blocks.lock().flush();
        }
    }

    fn is_on_host(&self, address: Address) -> bool {
        let known = self.blocks.lock().residence_of(address);
        known.map_or_else(
            || self.context.enter().is_ok_and(|_entered| memory::is_pinned(address)),
            |residence| residence == Residence::Host,
        )
    }

    fn submit<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let (_no_free, _entered) = (self.no_free.read(), self.context.enter()?);
        work()
    }

    fn enqueue(
        &self,
        stream: StreamId,
        weight: u32,
        work: impl FnOnce(sys::CUstream) -> Result<()>,
    ) -> Result<()> {
        let (pace, _entered) =
            (self.paces.read().get(&stream).cloned(), self.context.enter_to_enqueue()?);
        pace.iter().try_for_each(|pace| pace.lock().admit(raw(stream), weight))?;
        let _no_free = self.no_free.read();
        work(raw(stream))
    }

    fn service(&self, copy: impl FnOnce(sys::CUstream) -> Result<()>) -> Result<()> {
        let _entered = self.context.enter()?;
        copy(self.service.0)?;
        call!(cuStreamSynchronize(self.service.0))
    }

    fn enable_access(&self, uuid: u128) -> Result<()> {
        let mut peers = self.peers.lock();
        if peers.iter().any(|peer| peer.0 == uuid) {
            return Ok(());
        }
        let mut devices =
            (0..driver::initialise()?).filter_map(|ordinal| fetch!(cuDeviceGet(ordinal)).ok());
        let reachable = |&peer: &sys::CUdevice| {
            driver::uuid(peer) == Ok(uuid)
                && fetch!(cuDeviceCanAccessPeer(self.context.device, peer)) == Ok(1)
        };
        let unreachable = || {
            Error::Unavailable(format!("{} has no peer access to GPU {uuid:032x}", self.info.name))
        };
        let (peer, _entered) = (
            Context::retain(devices.find(reachable).ok_or_else(unreachable)?)?,
            self.context.enter()?,
        );
        // SAFETY: the driver is loaded and both contexts are live.
        match unsafe { sys::cuCtxEnablePeerAccess(peer.handle.0, 0) } {
            CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => {}
            status => driver::check("cuCtxEnablePeerAccess", status)?,
        }
        peers.push((uuid, peer));
        Ok(())
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        let Ok(_entered) = self.context.enter() else { return };
        self.blocks.get_mut().flush();
        self.paces.get_mut().clear();
        let _ =
            call!(cuMemFreeHost(ptr::with_exposed_provenance_mut(*self.window.get_mut() as usize)));
        let Streams { live, spare } = self.streams.get_mut();
        for stream in live.iter().chain(&*spare).map(|&stream| raw(stream)).chain([self.service.0])
        {
            let _ = call!(cuStreamDestroy_v2(stream));
        }
        let _ = call!(cuModuleUnload(self.kernels.module.0));
    }
}

impl Device for Cuda {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn memory(&self) -> Result<MemoryInfo> {
        self.flush_if_idle();
        let (_entered, mut total) = (self.context.enter()?, 0);
        let free = fetch!(cuMemGetInfo_v2(&raw mut total))?;
        Ok(MemoryInfo { free: free as u64, total: total as u64 })
    }

    fn allocate(&self, bytes: u64, residence: Residence) -> Result<Address> {
        if let Some(address) = self.blocks.lock().reuse(bytes, residence) {
            return Ok(address);
        }
        self.flush_if_idle();
        let _entered = self.context.enter()?;
        let mut backoff = Backoff::default();
        let address = loop {
            let may_improve = self.blocks.lock().has_released() && backoff.waited() < RELEASE_WAIT;
            match memory::allocate(bytes, residence) {
                Err(error) if error.is_memory() && may_improve => backoff.pause(),
                result => break result?,
            }
            self.flush_if_idle();
        };
        self.blocks.lock().record(address, bytes, residence);
        Ok(address)
    }

    fn allocate_shared(&self, bytes: u64, residence: Residence) -> Result<Address> {
        if residence == Residence::Device {
            let address = self.allocate(bytes.next_multiple_of(sharing::GRANULE), residence)?;
            self.blocks.lock().mark_shared(address);
            return Ok(address);
        }
        let _entered = self.context.enter()?;
        self.blocks.lock().regions.pin(Mapping::create(bytes)?)
    }

    fn seal(&self, address: Address) {
        self.blocks.lock().regions.mapping(address).into_iter().for_each(Mapping::seal);
    }

    fn close(&self, address: Address) {
        self.free(address);
    }

    fn free(&self, address: Address) {
        self.blocks.lock().release(address);
        self.flush_if_idle();
    }

    fn export(&self, address: Address, residence: Residence) -> Result<Handle> {
        let (mut blocks, _entered) = (self.blocks.lock(), self.context.enter()?);
        let key = match blocks.is_shared(address) {
            true => sharing::export(address)?,
            false => blocks
                .regions
                .mapping(address)
                .map(|mapping| mapping.key())
                .transpose()?
                .unwrap_or_default(),
        };
        Ok(Handle { owner: self.info.location, residence, address, key })
    }

    fn import(&self, handle: &Handle) -> Result<Address> {
        if handle.owner.process != self.info.location.process {
            let _entered = self.context.enter()?;
            return self.blocks.lock().regions.open(handle);
        }
        if handle.residence == Residence::Device && handle.owner.device != self.info.location.device
        {
            self.enable_access(handle.owner.device)?;
        }
        Ok(handle.address)
    }

    fn probe(&self, from: Address, to: Address, residence: Residence) -> Result<()> {
        // No link leads to this GPU's own memory, and a copy within it may need a multiprocessor.
        if residence == Residence::Host || self.blocks.lock().residence_of(to).is_some() {
            let mut word = [0];
            return self.read_words(from, &mut word).and_then(|()| self.write_word(to, word[0]));
        }
        // A copy that hangs takes its stream with it, so this is not the service stream.
        let stream = self.create_stream()?;
        let mut backoff = Backoff::default();
        self.instrument(stream, Instrument::Copy { from, to, bytes: 8 })?;
        while !self.poll(stream)? {
            if backoff.waited() >= PROBE_DEADLINE {
                return Err(Error::Driver("a test copy to another GPU never finished".into()));
            }
            backoff.pause();
        }
        self.destroy_stream(stream);
        Ok(())
    }

    fn is_shareable(&self, address: Address) -> bool {
        self.context.enter_to_enqueue().is_ok_and(|_entered| memory::is_plain(address))
    }

    fn zero(&self, address: Address, bytes: u64) -> Result<()> {
        // A memset is a kernel, which may find every multiprocessor taken; a copy needs none.
        static ZEROS: [u8; 1 << 22] = [0; _];
        let mut pieces = (0..bytes).step_by(ZEROS.len());
        pieces.try_for_each(|at| {
            self.write(address + at, &ZEROS[..ZEROS.len().min((bytes - at) as usize)])
        })
    }

    fn write(&self, address: Address, data: &[u8]) -> Result<()> {
        if self.is_on_host(address) {
            host::write(address, data);
            return Ok(());
        }
        self.service(|stream| {
            call!(cuMemcpyHtoDAsync_v2(address, data.as_ptr().cast(), data.len(), stream))
        })
    }

    fn read(&self, address: Address, data: &mut [u8]) -> Result<()> {
        self.service(|stream| {
            call!(cuMemcpyDtoHAsync_v2(data.as_mut_ptr().cast(), address, data.len(), stream))
        })
    }

    fn read_words(&self, address: Address, words: &mut [u64]) -> Result<()> {
        let (is_on_host, window) = (self.is_on_host(address), self.window.lock());
        for (words, mut from) in
            words.chunks_mut(WINDOW_WORDS).zip((address..).step_by(8 * WINDOW_WORDS))
        {
            if !is_on_host {
                let to = ptr::with_exposed_provenance_mut(*window as usize);
                self.service(|stream| {
                    call!(cuMemcpyDtoHAsync_v2(to, from, size_of_val(words), stream))
                })?;
                from = *window;
            }
            words
                .iter_mut()
                .zip((from..).step_by(8))
                .for_each(|(word, at)| *word = self.load_word(at));
        }
        Ok(())
    }

    fn load_word(&self, address: Address) -> u64 {
        host::word(address).load(Ordering::Acquire)
    }

    fn store_word(&self, address: Address, value: u64) {
        host::word(address).store(value, Ordering::Release);
    }

    fn create_stream(&self) -> Result<StreamId> {
        let (mut streams, _entered) = (self.streams.lock(), self.context.enter()?);
        let stream = streams.spare.pop().map_or_else(new_stream, Ok)?;
        streams.live.push(stream);
        self.paces.write().entry(stream).or_default();
        self.stream_count.fetch_add(1, Ordering::Relaxed);
        Ok(stream)
    }

    fn destroy_stream(&self, stream: StreamId) {
        let mut streams = self.streams.lock();
        streams.live.retain(|&live| live != stream);
        streams.spare.push(stream);
        self.stream_count.fetch_sub(1, Ordering::Relaxed);
        drop(streams);
        self.flush_if_idle();
    }

    fn launch(&self, stream: StreamId, launch: &Launch) -> Result<()> {
        match launch.seat.layout.desk {
            Some(desk) => self.launch_steps(stream, launch, desk),
            None => self.launch_fused(stream, launch),
        }
    }

    fn retire(&self, seat: &Seat) {
        stepped::retire(seat);
    }

    fn instrument(&self, stream: StreamId, instrument: Instrument) -> Result<()> {
        let kernels = &self.kernels;
        self.enqueue(stream, 1, |stream| match instrument {
            Instrument::Delay(time) => {
                driver::launch(kernels.delay, (1, 1, 1), stream, [&(time.as_nanos() as u64)])
            }
            Instrument::Copy { from, to, bytes } => {
                call!(cuMemcpyDtoDAsync_v2(to, from, bytes as usize, stream))
            }
            Instrument::StartClock(total) => {
                driver::launch(kernels.add_time, (1, 1, 1), stream, [&total, &u64::MAX])
            }
            Instrument::StopClock(total) => {
                driver::launch(kernels.add_time, (1, 1, 1), stream, [&total, &1])
            }
            Instrument::Verify { actual, expected, elements, element_bytes, wrong } => {
                let grid = (elements.div_ceil(256).clamp(1, 1024) as u32, 256, 1);
                driver::launch(
                    kernels.verify,
                    grid,
                    stream,
                    [&actual, &expected, &elements, &element_bytes, &wrong],
                )
            }
        })
    }

    fn order(&self, earlier: StreamId, later: StreamId) -> Result<()> {
        self.submit(|| {
            let event = fetch!(cuEventCreate(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
            let ordered = call!(cuEventRecord(event, raw(earlier)))
                .and_then(|()| call!(cuStreamWaitEvent(raw(later), event, 0)));
            call!(cuEventDestroy_v2(event)).and(ordered)
        })
    }

    fn poll(&self, stream: StreamId) -> Result<bool> {
        let _entered = self.context.enter()?;
        is_idle(raw(stream))
    }

    fn begin_capture(&self, stream: StreamId) -> Result<()> {
        // Relaxed, so that other ranks' threads, and this one, may still allocate and copy.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        self.submit(|| call!(cuStreamBeginCapture_v2(raw(stream), mode)))
    }

    fn is_capturing(&self, stream: StreamId) -> bool {
        self.context.enter_to_enqueue().is_ok_and(|_entered| is_capturing(raw(stream)))
    }

    fn end_capture(&self, stream: StreamId) -> Result<GraphId> {
        self.submit(|| {
            let graph = driver::with_result(|graph| call!(cuStreamEndCapture(raw(stream), graph)))?;
            let executable = fetch!(cuGraphInstantiateWithFlags(graph, 0));
            call!(cuGraphDestroy(graph))?;
            let executable = executable?;
            // An upload that is queued behind a waiting kernel holds up the making of later graphs.
            self.service(|service| call!(cuGraphUpload(executable, service)))?;
            Ok(GraphId(executable.expose_provenance() as u64))
        })
    }

    fn replay(&self, graph: GraphId, stream: StreamId) -> Result<()> {
        self.enqueue(stream, pace::GRAPH, |stream| call!(cuGraphLaunch(raw_graph(graph), stream)))
    }

    fn destroy_graph(&self, graph: GraphId) {
        let _ = self.submit(|| call!(cuGraphExecDestroy(raw_graph(graph))));
    }
}
