//! Where a rank runs: on a GPU with the program's streams, or on the host, where calls end before
//! they return.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use parking_lot::Mutex;
use ringwright_runtime::{Backend, Device, Error, Launcher, Result, config_from_env, raw};

pub struct DeviceContext {
    pub ordinal: usize,
    pub device: Device,
    largest: Mutex<Largest>,
}

/// The largest communicator that has had a rank on the device.
#[derive(Default)]
struct Largest {
    rank: u32,
    ranks: u32,
}

/// It is cached when the first device opens, since finding it searches the loader's path.
static BACKEND: OnceLock<Backend> = OnceLock::new();

fn backend() -> Result<Backend> {
    if let Some(&backend) = BACKEND.get() {
        return Ok(backend);
    }
    match Backend::from_env()? {
        None => Ok(raw::backend_of_program()),
        Some(backend @ (Backend::Host | Backend::Cuda | Backend::Hip)) => Ok(backend),
        Some(other) => Err(Error::Invalid(format!(
            "RINGWRIGHT_BACKEND: NCCL's interface has no streams of {other}"
        ))),
    }
}

impl DeviceContext {
    /// The calling thread's device.
    pub fn current() -> Result<&'static Self> {
        Self::numbered(raw::current_device(backend()?)?)
    }

    pub fn numbered(ordinal: usize) -> Result<&'static Self> {
        static OPEN: Mutex<BTreeMap<usize, &'static DeviceContext>> = Mutex::new(BTreeMap::new());
        let mut open = OPEN.lock();
        if let Some(known) = open.get(&ordinal).filter(|known| !known.device.is_inherited()) {
            return Ok(known);
        }
        let mut config = config_from_env()?;
        // The framework has a deadline of its own, and aborts.
        if std::env::var_os("RINGWRIGHT_TIMEOUT").is_none_or(|value| value.is_empty()) {
            config.timeout = None;
        }
        let backend = backend()?;
        let index = if backend == Backend::Host { 0 } else { ordinal };
        let device = Device::open(backend, index, config)?;
        BACKEND.get_or_init(|| backend);
        let context = Box::leak(Box::new(Self { ordinal, device, largest: Mutex::default() }));
        open.insert(ordinal, context);
        Ok(context)
    }

    /// The number by which people know a rank that joins here, and whether it joins the job's world.
    pub fn world_rank(&self, rank: u32, ranks: u32) -> (u32, bool) {
        let mut largest = self.largest.lock();
        let is_largest = ranks > largest.ranks;
        if ranks >= largest.ranks {
            *largest = Largest { rank, ranks };
        }
        match Launcher::rank_and_size() {
            Some((process, processes)) if processes >= largest.ranks => {
                (process, is_largest && ranks == processes)
            }
            _ => (largest.rank, is_largest),
        }
    }
}
