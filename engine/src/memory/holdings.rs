//! The blocks that one communicator of a simulated library has taken.

use std::sync::Arc;

use ringwright_types::Result;
use rustc_hash::FxHashSet;

use super::ledger::Owner;
use super::{Allocation, DeviceMemory, Reservation};
use crate::protocol::MemoryKind;

pub struct Holdings {
    owner: Owner,
    held: Vec<Allocation>,
    seen_keys: FxHashSet<u64>,
}

fn are_alike(a: &Reservation, b: &Reservation) -> bool {
    (a.purpose, a.kind, a.block_bytes, a.claim) == (b.purpose, b.kind, b.block_bytes, b.claim)
}

impl Holdings {
    pub(crate) fn new(owner: Owner) -> Self {
        Self { owner, held: Vec::new(), seen_keys: FxHashSet::default() }
    }

    /// Takes those of `reservations` that are not held yet.
    pub(crate) fn take(
        &mut self,
        memory: &Arc<DeviceMemory>,
        reservations: Vec<Reservation>,
    ) -> Result<()> {
        // Merging keeps the ledger short when thousands of peers each get a buffer.
        let mut merged = Vec::<Reservation>::new();
        for wanted in reservations {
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
            self.held.push(memory.reserve(&self.owner, wanted)?);
        }
        Ok(())
    }

    pub(crate) fn device_bytes(&self) -> u64 {
        let on_device = self.held.iter().filter(|each| each.kind() == MemoryKind::Device);
        on_device.map(Allocation::bytes).sum()
    }
}
