//! The blocks that one communicator of a simulated library has taken.

use std::sync::Arc;

use ringwright_types::Result;

use super::ledger::Owner;
use super::{Allocation, DeviceMemory, Reservation};
use crate::protocol::MemoryKind;

/// Up to this many blocks, the list has no spare room.
const FEW: usize = 16;

pub struct Holdings {
    owner: Owner,
    held: Vec<Allocation>,
    /// They are sorted. A set would take twice the memory, for each of a cluster's ranks.
    seen_keys: Vec<u64>,
}

fn are_alike(a: &Reservation, b: &Reservation) -> bool {
    (a.purpose, a.kind, a.block_bytes, a.claim) == (b.purpose, b.kind, b.block_bytes, b.claim)
}

impl Holdings {
    pub(crate) fn new(owner: Owner) -> Self {
        Self { owner, held: Vec::new(), seen_keys: Vec::new() }
    }

    fn is_new(&mut self, key: u64) -> bool {
        let Err(place) = self.seen_keys.binary_search(&key) else { return false };
        self.seen_keys.insert(place, key);
        true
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
            let is_new = wanted.key.is_none_or(|key| self.is_new(key));
            if !is_new || wanted.blocks == 0 {
                continue;
            }
            match merged.iter_mut().find(|known| are_alike(known, &wanted)) {
                Some(known) => known.blocks += wanted.blocks,
                None => merged.push(wanted),
            }
        }
        self.held.reserve_exact(if self.held.len() < FEW { merged.len() } else { 0 });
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
