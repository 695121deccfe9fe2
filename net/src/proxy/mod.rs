//! A device's proxy: the thread that sends for its kernels, and receives for them.
//!
//! It serves all of the device's communicators, which share its links. A thread of the host that
//! waits for the network does the same work itself, since waking the proxy would take longer.

mod endpoint;
mod incoming;
mod link;
mod memory;
mod outgoing;
mod record;
mod state;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ringwright_engine::bootstrap::{NetworkKind, NetworkOffer, NetworkRequest};
use ringwright_engine::hal::Device;
use ringwright_engine::protocol::NetRegion;
use ringwright_engine::protocol::proxy::{Command, Region};
use ringwright_engine::topology::{Location, NetworkCosts};
use ringwright_os::Backoff;
use ringwright_types::{Error, Rank, Result};

use self::endpoint::ProxyEndpoint;
use self::memory::Memory;
pub use self::record::EndpointId;
use self::state::State;
use crate::endpoint::{Endpoint, ProcessId};
use crate::frame::{Frame, LinkFrame};
use crate::local_ranks::LocalRank;
use crate::nic;

/// How long the thread leaves the work to the host's executors, once they have done some.
const STANDING_BACK: Duration = Duration::from_micros(500);
/// The passes for which the thread keeps the device current.
const PASSES: u32 = 64;
/// How long the last messages of a process or a rank may take.
const LAST_MESSAGES: Duration = Duration::from_secs(2);

/// What a proxy needs of the process's service. It holds its own lock during these calls.
pub trait ProxyEvents: Sync {
    fn send(&'static self, process: ProcessId, frame: &Frame);
    fn is_dead(&self, process: ProcessId) -> bool;
    fn broadcast_status(&'static self, rank: &LocalRank);
    /// Messages between the rank and this peer may have been lost.
    fn on_error(&'static self, rank: &LocalRank, peer: Rank, cause: &str);
}

/// It lasts as long as the process.
pub struct Proxy {
    kind: NetworkKind,
    location: Location,
    offer: NetworkOffer,
    /// It is `None` from when the process exits, since the networks' libraries are then torn down.
    state: Mutex<Option<State>>,
    /// The device of its ranks, while it has any. TCP has no use for one.
    device: Mutex<Option<Arc<dyn Device>>>,
    frames: Mutex<Vec<(ProcessId, u64, LinkFrame)>>,
    has_frames: AtomicBool,
    is_attended: AtomicBool,
    thread: OnceLock<Thread>,
}

/// Runs `work` with the device current, if there is one.
fn with_current<T>(device: Option<&Arc<dyn Device>>, work: impl FnOnce() -> T) -> T {
    let Some(rdma) = device.and_then(|device| device.rdma()) else { return work() };
    let mut work = Some(work);
    let mut result = None;
    rdma.with_current(&mut || result = work.take().map(|work| work()));
    result.expect("a device runs the work once")
}

#[derive(Default)]
pub struct Proxies {
    all: Mutex<Vec<&'static Proxy>>,
    /// Opening a NIC may take long, and frames for the other proxies must not wait for it.
    opening: Mutex<()>,
}

impl Proxies {
    /// Returns the offer of the device's proxy for that network, which is started if there is none.
    pub fn open(
        &self,
        request: &NetworkRequest,
        own: &Endpoint,
        events: &'static dyn ProxyEvents,
    ) -> Result<Option<NetworkOffer>> {
        let _alone = self.opening.lock();
        let all = self.list();
        let is_it =
            |proxy: &&&Proxy| proxy.kind == request.kind && proxy.location == request.location;
        if let Some(proxy) = all.iter().find(is_it) {
            return Ok(Some(proxy.offer));
        }
        let opened = with_current(Some(request.device), || nic::open(request, own))?;
        let Some(nics) = opened else { return Ok(None) };
        let number = all.len() as u32;
        let offer = NetworkOffer {
            kind: request.kind,
            proxy: number,
            nics: nics.id,
            costs: NetworkCosts::typical(nics.class, nics.rate),
            has_gpudirect: nics.has_gpudirect,
        };
        let proxy: &'static Proxy = Box::leak(Box::new(Proxy {
            kind: request.kind,
            location: request.location,
            offer,
            state: Mutex::new(Some(State::new(number, events, nics.nics))),
            device: Mutex::default(),
            frames: Mutex::default(),
            has_frames: AtomicBool::new(false),
            is_attended: AtomicBool::new(false),
            thread: OnceLock::new(),
        }));
        let serve = move || {
            if let Some(nic) = nics.location {
                nic.bind_thread();
            }
            proxy.serve();
        };
        let thread = std::thread::Builder::new().name("ringwright-proxy".into()).spawn(serve);
        let thread = thread
            .map_err(|error| Error::Unavailable(format!("cannot start a thread: {error}")))?;
        proxy.thread.get_or_init(|| thread.thread().clone());
        self.all.lock().push(proxy);
        Ok(Some(offer))
    }

    pub fn get(&self, number: u32) -> Option<&'static Proxy> {
        self.all.lock().get(number as usize).copied()
    }

    pub fn list(&self) -> Vec<&'static Proxy> {
        self.all.lock().clone()
    }
}

impl Proxy {
    pub fn name(&self) -> &'static str {
        self.kind.name()
    }

    fn with_state<T>(&self, act: impl FnOnce(&mut State) -> T) -> Option<T> {
        self.state.lock().as_mut().map(act)
    }

    fn wake(&self) {
        self.thread.wait().unpark();
    }

    fn pass(&self, state: &mut State) -> bool {
        let has_frames = self.has_frames.load(Ordering::Relaxed)
            && self.has_frames.swap(false, Ordering::Acquire);
        if has_frames {
            let frames = std::mem::take(&mut *self.frames.lock());
            for (from, link, frame) in frames {
                state.handle_frame(from, link, frame);
            }
        }
        state.pass() || has_frames
    }

    /// A library may look at the device whenever it connects or registers. The device's lock is
    /// held meanwhile, so that no other thread than the program's ever drops it.
    fn with_device<T>(&self, work: impl FnOnce() -> T) -> T {
        if self.kind == NetworkKind::Tcp {
            return work();
        }
        with_current(self.device.lock().as_ref(), work)
    }

    /// A graph's replay does not tell the host, so the thread polls for as long as it has ranks.
    fn serve(&self) {
        let mut backoff = Backoff::default();
        loop {
            if self.is_attended.swap(false, Ordering::Relaxed) {
                std::thread::park_timeout(STANDING_BACK);
                continue;
            }
            let Some((has_advanced, is_unused)) = self.with_device(|| self.run_passes()) else {
                return;
            };
            if has_advanced {
                backoff = Backoff::default();
            } else if is_unused {
                std::thread::park();
            } else {
                backoff.pause();
            }
        }
    }

    /// Returns whether anything has happened, and whether the proxy is unused. TCP's passes are
    /// system calls, and need no device.
    fn run_passes(&self) -> Option<(bool, bool)> {
        let passes = if self.kind == NetworkKind::Tcp { 1 } else { PASSES };
        self.with_state(|state| {
            let has_advanced = (0..passes).fold(false, |any, _| self.pass(state) || any);
            (has_advanced, state.is_unused())
        })
    }

    /// Does one pass on the calling thread.
    pub fn progress(&self) {
        self.is_attended.store(true, Ordering::Relaxed);
        if self.with_device(|| self.with_state(|state| self.pass(state))) == Some(true) {
            ringwright_os::note_work();
        }
    }

    pub fn deliver(&self, from: ProcessId, link: u64, frame: LinkFrame) {
        self.frames.lock().push((from, link, frame));
        self.has_frames.store(true, Ordering::Release);
        self.wake();
    }

    pub fn add(&self, id: EndpointId, rank: Arc<LocalRank>) {
        let mut device = self.device.lock();
        device.get_or_insert_with(|| rank.endpoint_config.device.clone());
        self.with_state(|state| state.endpoints.insert(id, ProxyEndpoint::new(rank)));
        self.wake();
    }

    /// The rank's memory is kept for as long as a transfer uses it.
    pub fn remove(&self, id: EndpointId) {
        let removed = self.with_state(|state| state.endpoints.remove(&id));
        drop(removed);
        self.collect();
    }

    pub fn push(&self, id: EndpointId, command: Command) {
        self.with_state(|state| state.submit(id, command));
    }

    pub fn set_region(
        &self,
        id: EndpointId,
        device: &dyn Device,
        which: Region,
        region: Option<NetRegion>,
    ) {
        let memory = region.map(|region| self.memory_for(device, region));
        self.with_state(|state| {
            let regions = &mut state.endpoints.get_mut(&id)?.regions;
            match memory {
                Some(memory) => regions.insert(which, memory),
                None => regions.remove(&which),
            }
        });
        self.collect();
    }

    /// Communicators share their pools, and so their registrations.
    fn memory_for(&self, device: &dyn Device, region: NetRegion) -> Arc<Memory> {
        let is_it = |memory: &&Arc<Memory>| *memory.range() == region.range;
        if let Some(known) =
            self.with_state(|state| state.memories.iter().find(is_it).cloned()).flatten()
        {
            return known;
        }
        let rdma = device.rdma().filter(|_| region.is_on_gpu);
        let dmabuf = rdma.and_then(|rdma| rdma.export_dmabuf(region.range.clone()));
        let memory = Arc::new(Memory { region, dmabuf });
        self.with_state(|state| state.memories.push(memory.clone()));
        memory
    }

    /// Frees the memory that nothing uses. Only a program's own thread calls this.
    pub fn collect(&self) {
        let unused = self.with_device(|| self.with_state(State::take_unused_memory));
        drop(unused);
        let mut device = self.device.lock();
        let is_idle =
            self.with_state(|state| state.endpoints.is_empty() && state.memories.is_empty());
        let released = device.take_if(|_| is_idle == Some(true));
        drop(device);
        drop(released);
    }

    /// Waits until all that has been sent to these processes has taken effect, or for a while.
    pub fn drain(&self, processes: &[ProcessId]) {
        let asked = self.with_state(|state| state.drain(processes)).unwrap_or_default();
        self.pass_while(Instant::now() + LAST_MESSAGES, |state| {
            self.pass(state);
            !state.is_drained(&asked)
        });
    }

    /// Takes in what a process has sent before its death, and closes its links.
    pub fn on_death(&self, process: ProcessId) {
        self.pass_while(Instant::now() + LAST_MESSAGES, |state| state.take_last_messages(process));
        self.with_device(|| self.with_state(|state| state.remove_process(process)));
    }

    /// Sends what it can, and then keeps out of libraries that are about to be torn down.
    pub fn stop(&self, deadline: Instant) {
        self.pass_while(deadline, |state| {
            self.pass(state);
            state.has_unsent()
        });
        std::mem::forget(self.state.lock().take());
    }

    fn pass_while(&self, deadline: Instant, mut step: impl FnMut(&mut State) -> bool) {
        let mut backoff = Backoff::default();
        while self.with_device(|| self.with_state(&mut step)) == Some(true)
            && Instant::now() < deadline
        {
            backoff.pause();
        }
    }
}
