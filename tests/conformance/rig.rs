//! Devices for each target, and a thread for each rank.

use std::sync::{Condvar, Mutex, OnceLock};
use std::time::Duration;

use ringwright_engine::context::Context;
use ringwright_engine::topology::Location;
use ringwright_runtime::{Backend, Communicator, Config, Device, Stream};
use ringwright_sim::catalogue::Catalogue;
use ringwright_sim::cluster::{Cluster, NodeType};
use ringwright_sim::library::Library;
use ringwright_sim::quirks::{self, Quirk};
use ringwright_sim::{Options, Simulation};

const DEADLINE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, PartialEq)]
pub enum Target {
    Sim,
    Real(Backend),
}

impl Target {
    pub const ALL: [Self; 3] = [Self::Sim, Self::Real(Backend::Host), Self::Real(Backend::Cuda)];

    pub fn name(self) -> &'static str {
        match self {
            Self::Sim => "sim",
            Self::Real(backend) => backend.name(),
        }
    }

    pub fn is_present(self) -> bool {
        !matches!(self, Self::Real(backend) if backend.device_count().is_err())
    }

    pub fn rank_counts(self) -> &'static [u32] {
        match self {
            Self::Sim => &[1, 2, 3, 4, 8],
            Self::Real(_) => &[1, 2, 3, 4, 8, 12],
        }
    }
}

pub struct Rig {
    pub ranks: u32,
    /// Ranks take these in turn.
    devices: Vec<Device>,
}

/// Unlike the standard one, it gives up on a thread that has panicked.
pub struct Barrier {
    threads: u32,
    arrivals: Mutex<u32>,
    changed: Condvar,
}

impl Barrier {
    pub fn wait(&self) {
        let mut arrivals = self.arrivals.lock().unwrap();
        *arrivals += 1;
        let full = arrivals.next_multiple_of(self.threads);
        self.changed.notify_all();
        let waited =
            self.changed.wait_timeout_while(arrivals, DEADLINE, |arrivals| *arrivals < full);
        assert!(!waited.unwrap().1.timed_out(), "another rank's thread never came");
    }
}

/// One rank's things.
pub struct Member<'a> {
    pub rank: u32,
    pub ranks: u32,
    pub device: Device,
    pub communicator: Communicator,
    pub stream: Stream,
    pub threads: &'a Barrier,
}

impl Member<'_> {
    /// Call between allocating and enqueuing. compute-sanitizer knows only the buffers that existed
    /// when a kernel was launched, so with `SANITIZING` set, all ranks allocate before any launches.
    pub fn settle(&self) {
        if std::env::var_os("SANITIZING").is_some() {
            self.threads.wait();
        }
    }
}

/// The default settings, with a deadline that ends a broken test.
pub fn config(change: impl FnOnce(&mut Config)) -> Config {
    let mut config = Config::default();
    config.timeout = Some(DEADLINE);
    change(&mut config);
    config
}

impl Rig {
    pub fn new(target: Target, ranks: u32) -> Self {
        static GPUS: OnceLock<Vec<Device>> = OnceLock::new();
        let open = |backend: Backend| {
            let open = |index| Device::open(backend, index, Config::default()).unwrap();
            (0..backend.device_count().unwrap()).map(open).collect::<Vec<_>>()
        };
        let devices = match target {
            Target::Real(Backend::Cuda) => GPUS.get_or_init(|| open(Backend::Cuda)).clone(),
            Target::Real(backend) => open(backend),
            Target::Sim => {
                let catalogue = Catalogue::built_in();
                let node = NodeType::new(catalogue.gpu("h100-sxm").unwrap(), ranks);
                let cluster = Cluster::uniform(node, 1, catalogue.network("infiniband").unwrap());
                let options = Options { moves_bytes: true, ..Options::default() };
                let simulation =
                    Simulation::new(&cluster, &Library::default(), options).unwrap().for_threads();
                simulation
                    .devices()
                    .into_iter()
                    .map(|gpu| Device::from_context(Context::new(gpu, Config::default())))
                    .collect()
            }
        };
        Self { ranks, devices }
    }

    /// The same devices, with each run of `size` ranks claiming to be a node of its own.
    pub fn in_nodes_of(&self, size: u32) -> Self {
        let moved = |(device, rank): (Device, u32)| {
            let context = device.context();
            let location = Location { node: (rank / size).into(), ..context.location };
            Device::from_context(Context::with(
                context.device.clone(),
                Config::default(),
                context.policy.clone(),
                location,
            ))
        };
        Self {
            ranks: self.ranks,
            devices: self.devices(&Config::default()).into_iter().zip(0..).map(moved).collect(),
        }
    }

    pub fn with_quirk_on_last_rank(&self, quirk: Quirk) -> Self {
        let mut devices = self.devices(&Config::default());
        let last = devices.last_mut().unwrap();
        let quirky = quirks::wrap(last.context().device.clone(), &[quirk]);
        *last = Device::from_context(Context::new(quirky, Config::default()));
        Self { ranks: self.ranks, devices }
    }

    /// How many ranks share the first device's ledger.
    pub fn sharing(&self) -> u32 {
        self.ranks.div_ceil(self.devices.len() as u32)
    }

    /// Each rank's device, with a fresh ledger and pool.
    pub fn devices(&self, config: &Config) -> Vec<Device> {
        let devices: Vec<_> =
            self.devices.iter().map(|device| device.with_config(config.clone())).collect();
        devices.iter().cycle().take(self.ranks as usize).cloned().collect()
    }

    /// Runs `body` on every rank of a new communicator, and returns the results in rank order.
    pub fn run<T: Send>(&self, config: &Config, body: impl Fn(Member) -> T + Sync) -> Vec<T> {
        let (devices, threads) = (
            self.devices(config),
            Barrier { threads: self.ranks, arrivals: Mutex::new(0), changed: Condvar::new() },
        );
        let member = |(communicator, device): (Communicator, Device)| {
            let (rank, stream) = (communicator.rank(), device.stream().unwrap());
            Member { rank, ranks: self.ranks, device, communicator, stream, threads: &threads }
        };
        let members: Vec<_> = Communicator::create_all(&devices)
            .unwrap()
            .into_iter()
            .zip(devices)
            .map(member)
            .collect();
        std::thread::scope(|scope| {
            let running: Vec<_> =
                members.into_iter().map(|member| scope.spawn(|| body(member))).collect();
            let results: Vec<_> = running.into_iter().map(|thread| thread.join()).collect();
            results
                .into_iter()
                .map(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect()
        })
    }
}
