//! A device together with what its communicators share: the settings, the ledger and the pool.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::status::CommStatus;
use crate::bootstrap::NetworkFaults;
use crate::config::Config;
use crate::hal::Device;
use crate::memory::{DeviceMemory, ScratchPools, SimHooks};
use crate::topology::Location;
use crate::tuner::{DefaultTuner, Tuner};

/// What a context is made from. Only the simulator and tests change [`Self::new`]'s choices.
#[derive(Clone)]
pub struct ContextDesc {
    pub device: Arc<dyn Device>,
    pub config: Config,
    pub tuner: Arc<dyn Tuner>,
    /// Where the context's ranks say that they are.
    pub location: Location,
    /// Whether links are tried with real bytes, and a slower transport is used if they fail.
    /// Otherwise the driver's word is trusted.
    pub probes_links: bool,
    pub hooks: SimHooks,
}

impl ContextDesc {
    pub fn new(device: Arc<dyn Device>, config: Config) -> Self {
        Self {
            location: device.capabilities().location,
            device,
            config,
            tuner: Arc::new(DefaultTuner),
            probes_links: true,
            hooks: SimHooks::default(),
        }
    }

    /// Each context has a ledger and pools of its own.
    pub fn build(self) -> Arc<Context> {
        let Self { device, config, tuner, location, probes_links, hooks } = self;
        let memory = DeviceMemory::new(device.clone(), config.budget, hooks);
        Arc::new(Context {
            pools: ScratchPools::new(memory.clone(), config.pool_bytes),
            memory,
            device,
            config,
            tuner,
            location,
            probes_links,
            network_faults: NetworkFaults::default(),
            communicators: Mutex::default(),
        })
    }
}

pub struct Context {
    pub device: Arc<dyn Device>,
    pub config: Config,
    pub tuner: Arc<dyn Tuner>,
    pub location: Location,
    pub(super) probes_links: bool,
    pub memory: Arc<DeviceMemory>,
    pub pools: Arc<ScratchPools>,
    pub(super) network_faults: NetworkFaults,
    communicators: Mutex<Vec<Weak<CommStatus>>>,
}

impl Context {
    pub fn new(device: Arc<dyn Device>, config: Config) -> Arc<Self> {
        ContextDesc::new(device, config).build()
    }

    /// What makes another context like this one.
    pub fn desc(&self) -> ContextDesc {
        ContextDesc {
            device: self.device.clone(),
            config: self.config.clone(),
            tuner: self.tuner.clone(),
            location: self.location,
            probes_links: self.probes_links,
            hooks: self.memory.hooks().clone(),
        }
    }

    pub(super) fn add_communicator(&self, status: &Arc<CommStatus>) {
        let mut all = self.communicators.lock();
        // Pruning only before the list grows keeps the cost constant for each communicator.
        if all.len() == all.capacity() {
            all.retain(|each| each.strong_count() > 0);
        }
        all.push(Arc::downgrade(status));
    }

    /// The ranks on this context that have not been destroyed, oldest first.
    pub fn communicators(&self) -> Vec<Arc<CommStatus>> {
        self.communicators.lock().iter().filter_map(Weak::upgrade).collect()
    }
}
