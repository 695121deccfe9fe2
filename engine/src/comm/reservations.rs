//! The memory that a communicator holds because a simulated library's memory model says so.

use std::sync::Arc;

use parking_lot::Mutex;
use ringwright_types::Result;

use crate::memory::ledger::Owner;
use crate::memory::{AllocPoint, DeviceMemory, Holdings, MemoryModel};
use crate::protocol::DevComm;

pub(super) struct Reservations {
    model: Arc<dyn MemoryModel>,
    memory: Arc<DeviceMemory>,
    own: Arc<Mutex<Holdings>>,
    /// Those of the device's oldest communicator, which may be its own.
    parent: Arc<Mutex<Holdings>>,
}

impl Reservations {
    /// Returns `None` without a memory model, as on every real device.
    pub fn new(memory: &Arc<DeviceMemory>, owner: Owner) -> Option<Self> {
        let hooks = memory.hooks();
        let model = hooks.memory_model.clone()?;
        let own = Arc::new(Mutex::new(Holdings::new(owner)));
        let mut oldest = hooks.oldest_holdings.lock();
        let parent = oldest.upgrade().unwrap_or_else(|| own.clone());
        *oldest = Arc::downgrade(&parent);
        Some(Self { model, memory: memory.clone(), own, parent })
    }

    /// Takes what the model wants held from this point on, and is not held yet.
    pub fn reserve(&mut self, dev_comm: &DevComm, point: AllocPoint) -> Result<()> {
        let wanted = self.model.reservations(dev_comm, point);
        let (shared, own) = wanted.into_iter().partition(|wanted| wanted.is_shared);
        self.own.lock().take(&self.memory, own)?;
        self.parent.lock().take(&self.memory, shared)
    }

    pub fn device_bytes(&self) -> u64 {
        self.own.lock().device_bytes()
    }
}
