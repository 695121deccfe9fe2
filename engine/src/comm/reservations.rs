//! The memory that a communicator holds because a simulated library's memory model says so.

use std::sync::Arc;

use ringwright_types::Result;
use rustc_hash::FxHashSet;

use crate::memory::ledger::Owner;
use crate::memory::{AllocPoint, Allocation, DeviceMemory, MemoryModel, Reservation};
use crate::protocol::{DevComm, MemoryKind};

pub(super) struct Reservations {
    model: Arc<dyn MemoryModel>,
    memory: Arc<DeviceMemory>,
    owner: Owner,
    held: Vec<Allocation>,
    seen_keys: FxHashSet<u64>,
}

fn are_alike(a: &Reservation, b: &Reservation) -> bool {
    (a.purpose, a.kind, a.block_bytes, a.claim) == (b.purpose, b.kind, b.block_bytes, b.claim)
}

impl Reservations {
    /// Returns `None` without a memory model, as on every real device.
    pub fn new(memory: &Arc<DeviceMemory>, owner: Owner) -> Option<Self> {
        Some(Self {
            model: memory.hooks().memory_model.clone()?,
            memory: memory.clone(),
            owner,
            held: Vec::new(),
            seen_keys: FxHashSet::default(),
        })
    }

    /// Takes what the model wants held from this point on, and is not held yet.
    pub fn reserve(&mut self, dev_comm: &DevComm, point: AllocPoint) -> Result<()> {
        // Merging keeps the ledger short when thousands of peers each get a buffer.
        let mut merged = Vec::<Reservation>::new();
        for wanted in self.model.reservations(dev_comm, point) {
            let is_new = wanted.key.is_none_or(|key| self.seen_keys.insert(key));
            if !is_new || wanted.blocks == 0 {
                continue;
            }
            match merged.iter_mut().find(|known| are_alike(known, &wanted)) {
                Some(known) => known.blocks += wanted.blocks,
                None => merged.push(wanted),
            }
        }
        for wanted in &merged {
            self.held.push(self.memory.reserve(&self.owner, wanted)?);
        }
        Ok(())
    }

    pub fn device_bytes(&self) -> u64 {
        let on_device = self.held.iter().filter(|each| each.kind() == MemoryKind::Device);
        on_device.map(Allocation::bytes).sum()
    }
}
