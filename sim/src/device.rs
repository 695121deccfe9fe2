//! A simulation, and its GPUs as the engine's devices.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use ringwright_engine::device::{
    Device, DeviceInfo, GraphId, Handle, Instrument, MemoryInfo, Residence, Steps, StreamId,
    gpu_channels,
};
use ringwright_engine::launch::Launch;
use ringwright_engine::limit::Limit;
use ringwright_engine::policy::Policy;
use ringwright_engine::topology::Location;
use ringwright_engine::{Address, Error, Result, require};
use rustc_hash::FxHashMap;

use crate::Time;
use crate::cluster::Cluster;
use crate::fabric::Fabric;
use crate::faults::{Noise, Outage};
use crate::flow::SharedRoutines;
use crate::library::Library;
use crate::quirks;
use crate::world::{Command, Event, Fidelity, History, Mishap, Options, World};

struct Shared {
    world: Mutex<World>,
    fabric: Arc<Fabric>,
    policy: Arc<dyn Policy>,
    graphs: Mutex<(u64, FxHashMap<u64, Vec<Command>>)>,
    /// Set if polling runs the events; it holds since when there have been none.
    idle_since: Mutex<Option<Option<Instant>>>,
}

#[derive(Clone)]
pub struct Simulation(Arc<Shared>);

struct Gpu {
    shared: Arc<Shared>,
    number: u32,
    info: DeviceInfo,
}

impl Simulation {
    /// A simulation that one driver advances with [`Self::next_wake_up`]. It is deterministic.
    pub fn new(
        cluster: &Cluster,
        library: &Library,
        options: Options,
    ) -> std::result::Result<Self, String> {
        let mut fabric = Fabric::new(cluster)?;
        let noise = Noise::new(&options.faults, options.seed, &mut fabric);
        let fabric = Arc::new(fabric);
        let room = |gpu| {
            let gpu = &fabric.node_type(gpu).gpu;
            gpu.memory.saturating_sub(gpu.context * u64::from(options.processes))
        };
        let (free, own) = ((0..cluster.gpus()).map(room).collect(), library.policy(&fabric));
        let policy = if options.fidelity == Fidelity::Flow {
            Arc::new(SharedRoutines::new(own.clone()))
        } else {
            own.clone()
        };
        let world = Mutex::new(World::new(fabric.clone(), options, library, own, noise, free));
        Ok(Self(Arc::new(Shared {
            world,
            fabric,
            policy,
            graphs: Mutex::default(),
            idle_since: Mutex::new(None),
        })))
    }

    /// Makes the simulation advance when threads poll its streams, as a real device does. While it
    /// has nothing to do, its clock follows the real one.
    pub fn for_threads(self) -> Self {
        *self.0.idle_since.lock() = Some(None);
        self
    }

    /// The policy that contexts on this simulation's devices must have.
    pub fn policy(&self) -> Arc<dyn Policy> {
        self.0.policy.clone()
    }

    pub fn fabric(&self) -> &Fabric {
        &self.0.fabric
    }

    /// Every GPU of the cluster.
    pub fn devices(&self) -> Vec<Arc<dyn Device>> {
        let fabric = self.fabric();
        let (mut estimates, quirks) = (None, self.0.world.lock().options.quirks.clone());
        let device = |number: u32| {
            let node = fabric.node_type(number);
            estimates.take_if(|(known, _)| !std::ptr::eq(*known, node));
            let info = DeviceInfo {
                name: node.gpu.name.clone(),
                location: Location {
                    node: fabric.domain(number).into(),
                    process: fabric.position(number).node.into(),
                    device: number.into(),
                },
                links: estimates.get_or_insert_with(|| (node, fabric.estimates(number))).1,
                channels: gpu_channels(node.gpu.multiprocessors, node.interconnect.is_fast()),
                resident_channels: Some(node.gpu.multiprocessors),
                queues: (31, "a GPU has 32 hardware queues"),
                peer_access: node.p2p,
                one_address_space: true,
                steps: Steps::Never,
            };
            quirks::wrap(Arc::new(Gpu { shared: self.0.clone(), number, info }), &quirks)
        };
        (0..fabric.cluster.gpus()).map(device).collect()
    }

    pub fn now(&self) -> Time {
        self.0.world.lock().now
    }

    pub fn wake_at(&self, time: Time, token: u64) {
        self.0.world.lock().events.schedule(time, Event::Host(token));
    }

    /// Wakes the driver when at most `backlog` of the stream's present commands are left.
    pub fn wake_when_drained(&self, stream: StreamId, backlog: u64, token: u64) {
        let (mut world, id) = (self.0.world.lock(), stream.0 as usize);
        let count = world.streams[id].submitted.saturating_sub(backlog);
        world.after(id, count, Event::Host(token));
    }

    /// Commands that the stream has yet to finish.
    pub fn backlog(&self, stream: StreamId) -> u64 {
        let stream = &self.0.world.lock().streams[stream.0 as usize];
        stream.submitted - stream.finished
    }

    /// The token of a wake-up that nobody asked for, at which a driver can show progress.
    pub const TICK: u64 = u64::MAX;

    /// The share of the first stream's commands so far that have finished.
    pub fn share_finished(&self) -> f64 {
        self.0
            .world
            .lock()
            .streams
            .first()
            .map_or(0.0, |stream| stream.finished as f64 / stream.submitted.max(1) as f64)
    }

    /// The token of a wake-up in the middle of a long gap between events, while a film is made.
    pub const LULL: u64 = u64::MAX - 1;

    /// Runs until the driver is due, for at most `events`, which it counts down. Returns the token;
    /// `None` when no event is left.
    pub fn next_wake_up(&self, events: &mut u64) -> Option<u64> {
        let mut world = self.0.world.lock();
        while *events > 0 {
            if world.options.films && world.edge_forward() {
                return Some(Self::LULL);
            }
            *events -= 1;
            match world.step()? {
                Event::Host(token) => return Some(token),
                Event::GiveUp => break,
                _ => {}
            }
        }
        Some(Self::TICK)
    }

    /// For how long each link has carried bytes, if a film is made.
    pub fn link_use(&self) -> Vec<Time> {
        self.0.world.lock().link_use()
    }

    pub fn outages(&self) -> Vec<Outage> {
        self.0.world.lock().noise.outages.clone()
    }

    /// With no event left, lets what still waits fail. Returns whether anything happened.
    pub fn break_stall(&self) -> bool {
        self.0.world.lock().break_stall()
    }

    /// Each rank that is to die, and when. The driver calls [`Self::kill`] at that time.
    pub fn deaths(&self) -> Vec<(u32, Time)> {
        self.0.world.lock().noise.deaths.clone()
    }

    pub fn kill(&self, stream: StreamId) {
        self.0.world.lock().kill(stream.0 as usize);
    }

    pub fn mishaps(&self) -> Vec<Mishap> {
        self.0.world.lock().mishaps.clone()
    }

    /// Brings the progress records up to date, for a snapshot.
    pub fn write_records(&self) {
        self.0.world.lock().write_records();
    }

    /// Allocations of any kind that have not been freed.
    pub fn live_blocks(&self) -> usize {
        self.0.world.lock().memory.live_blocks()
    }

    pub fn take_history(&self) -> History {
        std::mem::take(&mut self.0.world.lock().history)
    }
}

impl Gpu {
    fn world(&self) -> parking_lot::MutexGuard<'_, World> {
        self.shared.world.lock()
    }

    fn submit(&self, stream: StreamId, command: Command) -> Result<()> {
        self.world().submit(stream.0 as usize, command);
        Ok(())
    }
}

impl Device for Gpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn memory(&self) -> Result<MemoryInfo> {
        let total = self.shared.fabric.node_type(self.number).gpu.memory;
        Ok(MemoryInfo { free: self.world().memory.free[self.number as usize], total })
    }

    fn allocate(&self, bytes: u64, residence: Residence) -> Result<Address> {
        let mut world = self.world();
        world
            .memory
            .allocate(bytes, (residence == Residence::Device).then_some(self.number))
            .inspect(|_| world.note_memory(self.number))
    }

    fn free(&self, address: Address) {
        let mut world = self.world();
        world.memory.release(address);
        world.note_memory(self.number);
    }

    fn export(&self, address: Address, residence: Residence) -> Result<Handle> {
        Ok(Handle { owner: self.info.location, residence, address, key: Vec::new() })
    }

    fn import(&self, handle: &Handle) -> Result<Address> {
        let is_peers = handle.residence == Residence::Device && handle.owner != self.info.location;
        if is_peers && !self.info.peer_access {
            return Err(Error::Unavailable("the GPUs have no peer access".into()));
        }
        Ok(handle.address)
    }

    fn probe(&self, from: Address, to: Address, _: Residence) -> Result<()> {
        self.store_word(to, self.load_word(from));
        Ok(())
    }

    fn claim(&self, limit: Limit, amount: u64) -> Result<()> {
        self.world().claim(self.number, limit, amount as i64)
    }

    fn unclaim(&self, limit: Limit, amount: u64) {
        let _ = self.world().claim(self.number, limit, -(amount as i64));
    }

    fn is_shareable(&self, _: Address) -> bool {
        true
    }

    fn zero(&self, address: Address, bytes: u64) -> Result<()> {
        self.world().memory.zero(address, bytes)
    }

    fn write(&self, address: Address, data: &[u8]) -> Result<()> {
        let mut world = self.world();
        if world.options.moves_bytes { world.memory.write(address, data) } else { Ok(()) }
    }

    fn read(&self, address: Address, data: &mut [u8]) -> Result<()> {
        self.world().memory.read(address, data)
    }

    fn read_words(&self, address: Address, words: &mut [u64]) -> Result<()> {
        let memory = &self.world().memory;
        words.iter_mut().zip((address..).step_by(8)).for_each(|(word, at)| *word = memory.word(at));
        Ok(())
    }

    fn write_word(&self, address: Address, word: u64) -> Result<()> {
        self.store_word(address, word);
        Ok(())
    }

    fn load_word(&self, address: Address) -> u64 {
        self.world().memory.word(address)
    }

    fn store_word(&self, address: Address, value: u64) {
        self.world().memory.set_word(address, value);
    }

    fn create_stream(&self) -> Result<StreamId> {
        Ok(StreamId(self.world().create_stream(self.number) as u64))
    }

    fn destroy_stream(&self, _: StreamId) {
        self.world().live_streams[self.number as usize] -= 1;
    }

    fn launch(&self, stream: StreamId, launch: &Launch) -> Result<()> {
        self.world().launch(stream.0 as usize, launch);
        Ok(())
    }

    fn instrument(&self, stream: StreamId, instrument: Instrument) -> Result<()> {
        self.submit(stream, Command::Instrument(instrument))
    }

    fn order(&self, earlier: StreamId, later: StreamId) -> Result<()> {
        let count = self.world().streams[earlier.0 as usize].submitted;
        self.submit(later, Command::After(earlier.0 as usize, count))
    }

    fn poll(&self, stream: StreamId) -> Result<bool> {
        let mut world = self.world();
        let is_idle = |world: &World| {
            world.streams[stream.0 as usize].submitted == world.streams[stream.0 as usize].finished
        };
        if let Some(idle_since) = &mut *self.shared.idle_since.lock() {
            while !is_idle(&world) && world.step().is_some() {
                *idle_since = None;
            }
            if !is_idle(&world) {
                let idle = idle_since
                    .replace(Instant::now())
                    .map_or(0.0, |since| since.elapsed().as_secs_f64());
                let later = world.now + idle;
                world.pass_time_to(later);
            }
        }
        world.fault.clone().map_or(Ok(is_idle(&world)), Err)
    }

    fn begin_capture(&self, stream: StreamId) -> Result<()> {
        require!(!self.is_capturing(stream), "the stream is already being captured");
        self.world().streams[stream.0 as usize].capture = Some(Vec::new());
        Ok(())
    }

    fn is_capturing(&self, stream: StreamId) -> bool {
        self.world().streams[stream.0 as usize].capture.is_some()
    }

    fn end_capture(&self, stream: StreamId) -> Result<GraphId> {
        let commands = self.world().streams[stream.0 as usize].capture.take();
        let commands =
            commands.ok_or_else(|| Error::Invalid("the stream is not being captured".into()))?;
        let (last, graphs) = &mut *self.shared.graphs.lock();
        *last += 1;
        graphs.insert(*last, commands);
        Ok(GraphId(*last))
    }

    fn replay(&self, graph: GraphId, stream: StreamId) -> Result<()> {
        let commands = self.shared.graphs.lock().1.get(&graph.0).cloned();
        let commands = commands.ok_or_else(|| Error::Invalid("no such graph".into()))?;
        commands.into_iter().try_for_each(|command| self.submit(stream, command))
    }

    fn destroy_graph(&self, graph: GraphId) {
        self.shared.graphs.lock().1.remove(&graph.0);
    }
}
