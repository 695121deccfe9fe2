//! A rank's mappings of what its peers have registered.

use std::sync::atomic::{Ordering, fence};

use ringwright_types::{Address, Rank};
use rustc_hash::FxHashMap;

use super::Tables;
use crate::memory::ledger::Owner;
use crate::protocol::layout::registry::{BYTES, DOORBELL, ENTRIES, ID};

struct Import {
    id: u64,
    /// It is `None` if there is nothing to close.
    mapping: Option<Mapping>,
}

struct Mapping {
    address: Address,
    ledger_number: u64,
}

pub(crate) struct Imports {
    tables: Tables,
    owner: Owner,
    /// The key is the peer and the entry of its registry.
    imports: FxHashMap<(Rank, usize), Import>,
    /// Whether the device may have put off the closing of a mapping.
    is_closing: bool,
}

impl Imports {
    pub(super) fn new(tables: Tables, owner: Owner) -> Self {
        Self { tables, owner, imports: FxHashMap::default(), is_closing: false }
    }

    /// Maps what peers have registered since the last time, and unmaps what they have deregistered.
    /// Returns whether any has rung the doorbell.
    pub fn update(&mut self) -> bool {
        let rank = self.tables.rank();
        if self.tables.0.load_status(rank, DOORBELL) == 0 {
            return false;
        }
        self.tables.0.store_status(rank, DOORBELL, 0);
        // A change after the reads below must find the doorbell cleared, and ring it again.
        fence(Ordering::SeqCst);
        let mut listed = FxHashMap::default();
        for peer in self.tables.peers() {
            let ids = (0..ENTRIES).map(|entry| ((peer, entry), self.tables.load(peer, entry, ID)));
            listed.extend(ids.filter(|&(_, id)| id != 0));
        }
        // Stale mappings go first, since a new allocation may have taken an old one's place.
        let stale = self.imports.extract_if(|key, each| listed.get(key) != Some(&each.id));
        for (_, import) in stale.collect::<Vec<_>>() {
            self.close(import);
        }
        self.finish_closing();
        for ((peer, entry), id) in listed {
            if !self.imports.contains_key(&(peer, entry)) {
                let mapping = self.import(peer, entry, id);
                self.imports.insert((peer, entry), Import { id, mapping });
            }
        }
        true
    }

    /// A mapping keeps the owner's memory allocated, so its closing is not left to a later call.
    pub fn finish_closing(&mut self) {
        self.is_closing = self.is_closing && !self.tables.ipc().finish_closing();
    }

    fn import(&self, owner: Rank, entry: usize, id: u64) -> Option<Mapping> {
        let handle = self.tables.read_handle(owner, entry);
        let bytes = self.tables.load(owner, entry, BYTES);
        // The owner may have been rewriting the entry, and has then rung the doorbell again.
        if self.tables.load(owner, entry, ID) != id {
            return None;
        }
        let Ok(address) = self.tables.ipc().import(&handle) else {
            self.tables.acknowledge(owner, entry, id, 0);
            return None;
        };
        let own = &self.tables.0.own;
        let is_own_process = handle.owner.process == own.device().capabilities().location.process;
        let mapping = (!is_own_process || address != handle.address).then(|| Mapping {
            address,
            ledger_number: own.memory.list_mapping(self.owner.clone(), bytes),
        });
        self.tables.acknowledge(owner, entry, id, address);
        mapping
    }

    fn close(&mut self, import: Import) {
        let Some(Mapping { address, ledger_number }) = import.mapping else { return };
        // SAFETY: the owner's calls on the memory have finished, and so have this rank's accesses,
        // which end before the owner's exit barrier does.
        unsafe { self.tables.ipc().start_closing(address) };
        self.tables.0.own.memory.unlist_mapping(ledger_number);
        self.is_closing = true;
    }
}

impl Drop for Imports {
    fn drop(&mut self) {
        for import in std::mem::take(&mut self.imports).into_values() {
            self.close(import);
        }
    }
}
