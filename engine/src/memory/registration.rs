//! Registered buffers, which peers in other processes map so that calls on them go direct.
//!
//! The owner lists an allocation in its [`registry`] and rings its peers' doorbells. At its next
//! call each peer maps the allocation, and acknowledges with the address at which it sees it. Nobody
//! waits: until all have acknowledged, calls are staged.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use ringwright_types::{Address, Rank};
use rustc_hash::FxHashMap;

use super::mapped_peers::MappedPeers;
use crate::hal::{Ipc, IpcHandle, RegisteredMemory};
use crate::protocol::layout::registry::{
    self, ACK_BYTES, ACKS, ADDRESS, DOORBELL, ENTRIES, ID, KEY, KEY_WORDS,
};
use crate::protocol::{MemoryKind, RemoteAddrs};

/// One of this rank's allocations.
struct Registration {
    id: u64,
    entry: usize,
    memory: RegisteredMemory,
    /// How often the program has registered a buffer in it.
    count: u32,
}

/// One of a peer's allocations.
struct Import {
    id: u64,
    /// The mapping, if there is one to close.
    address: Option<Address>,
}

pub(crate) struct RegistrationCache {
    mapped: Arc<MappedPeers>,
    registrations: Vec<Registration>,
    last_id: u64,
    /// The key is the peer and the entry of its registry.
    imports: FxHashMap<(Rank, usize), Import>,
}

fn entry_offset(entry: usize) -> u64 {
    registry::FIRST_ENTRY + registry::ENTRY_BYTES * entry as u64
}

fn ack_offset(entry: usize, peer: Rank) -> u64 {
    entry_offset(entry) + ACKS + ACK_BYTES * u64::from(peer)
}

impl RegistrationCache {
    pub fn new(mapped: Arc<MappedPeers>) -> Self {
        Self { mapped, registrations: Vec::new(), last_id: 0, imports: FxHashMap::default() }
    }

    fn rank(&self) -> Rank {
        self.mapped.own.rank
    }

    fn ipc(&self) -> &dyn Ipc {
        self.mapped.own.device().ipc()
    }

    fn peers(&self) -> impl Iterator<Item = Rank> + use<> {
        let rank = self.rank();
        (0..self.mapped.own.layout.ranks).filter(move |&peer| peer != rank)
    }

    fn publish(&self, entry: usize, id: u64) {
        self.mapped.store_status(self.rank(), entry_offset(entry) + ID, id);
        for peer in self.peers() {
            self.mapped.store_status(peer, DOORBELL, 1);
        }
    }

    /// Whether the allocation is still there, and no other has taken its place.
    fn is_live(&self, memory: &RegisteredMemory) -> bool {
        self.ipc().buffer_id(memory.handle.address) == Some(memory.buffer_id)
    }

    fn remove(&mut self, index: usize) {
        let entry = self.registrations.swap_remove(index).entry;
        self.publish(entry, 0);
    }

    /// The index of the registration that holds the range.
    fn find(&self, address: Address, bytes: u64) -> Option<usize> {
        self.registrations.iter().position(|Registration { memory, .. }| {
            let start = memory.handle.address;
            start <= address && address - start + bytes <= memory.bytes
        })
    }

    /// Registers the allocation that holds `address`, if that can be done. Returns an id above 0.
    pub fn register(&mut self, address: Address) -> Option<u64> {
        while let Some(index) =
            self.registrations.iter().position(|each| !self.is_live(&each.memory))
        {
            self.remove(index);
        }
        if let Some(index) = self.find(address, 1) {
            self.registrations[index].count += 1;
            return Some(self.registrations[index].id);
        }
        let is_free = |entry: &usize| self.registrations.iter().all(|each| each.entry != *entry);
        let entry = (0..ENTRIES).find(is_free)?;
        let memory = self.ipc().register(address)?;
        self.write_handle(entry, &memory.handle);
        self.last_id += 1;
        self.publish(entry, self.last_id);
        self.registrations.push(Registration { id: self.last_id, entry, memory, count: 1 });
        Some(self.last_id)
    }

    fn write_handle(&self, entry: usize, handle: &IpcHandle) {
        let entry = entry_offset(entry);
        self.mapped.store_status(self.rank(), entry + ADDRESS, handle.address);
        for (index, &bytes) in (0..KEY_WORDS).zip(handle.key.as_chunks().0) {
            let word = u64::from_ne_bytes(bytes);
            self.mapped.store_status(self.rank(), entry + KEY + 8 * index, word);
        }
    }

    fn read_handle(&self, owner: Rank, entry: usize) -> IpcHandle {
        let load = |offset| self.mapped.load_status(owner, entry_offset(entry) + offset);
        IpcHandle {
            owner: self.mapped.own.comm_topology.locations[owner as usize],
            kind: MemoryKind::Device,
            address: load(ADDRESS),
            key: (0..KEY_WORDS).flat_map(|index| load(KEY + 8 * index).to_ne_bytes()).collect(),
        }
    }

    pub fn contains(&self, id: u64) -> bool {
        self.registrations.iter().any(|each| each.id == id)
    }

    /// Undoes one [`Self::register`]. The calls that use the allocation must have finished.
    pub fn deregister(&mut self, id: u64) {
        let Some(index) = self.registrations.iter().position(|each| each.id == id) else { return };
        self.registrations[index].count -= 1;
        if self.registrations[index].count == 0 {
            self.remove(index);
        }
    }

    /// Maps what peers have registered since the last time, and unmaps what they have deregistered.
    pub fn update_imports(&mut self) {
        if self.mapped.load_status(self.rank(), DOORBELL) == 0 {
            return;
        }
        self.mapped.store_status(self.rank(), DOORBELL, 0);
        // A change after the reads below must find the doorbell cleared, and ring it again.
        fence(Ordering::SeqCst);
        let mut listed = FxHashMap::default();
        for peer in self.peers() {
            for entry in 0..ENTRIES {
                let id = self.mapped.load_status(peer, entry_offset(entry) + ID);
                listed.insert((peer, entry), id);
            }
        }
        // Stale mappings go first, since a new allocation may have taken an old one's place.
        let stale: Vec<_> = self.imports.extract_if(|key, each| listed[key] != each.id).collect();
        for (_, import) in &stale {
            self.close(import);
        }
        for ((peer, entry), id) in listed {
            if id != 0 && !self.imports.contains_key(&(peer, entry)) {
                let address = self.import(peer, entry, id);
                self.imports.insert((peer, entry), Import { id, address });
            }
        }
    }

    /// Returns the mapping, if there is one to close.
    fn import(&self, owner: Rank, entry: usize, id: u64) -> Option<Address> {
        let handle = self.read_handle(owner, entry);
        // The owner may have been rewriting the entry, and has then written the doorbell again.
        if self.mapped.load_status(owner, entry_offset(entry) + ID) != id {
            return None;
        }
        let address = self.ipc().import(&handle).ok()?;
        let ack = ack_offset(entry, self.rank());
        self.mapped.store_status(owner, ack + ADDRESS, address);
        self.mapped.store_status(owner, ack + ID, id);
        let own_process = self.mapped.own.device().capabilities().location.process;
        (handle.owner.process != own_process).then_some(address)
    }

    fn close(&self, import: &Import) {
        if let Some(address) = import.address {
            // SAFETY: the owner's calls on the allocation have finished, and so have this rank's
            // accesses, which end before the owner's exit barrier does.
            unsafe { self.ipc().close_import(address) };
        }
    }

    /// Where each rank sees a call's input and output, if all ranks have mapped both. The buffers
    /// are given by address and size.
    pub fn remote_addrs(&mut self, buffers: [(Address, u64); 2]) -> Option<RemoteAddrs> {
        if self.registrations.is_empty() {
            return None;
        }
        let own_addresses = buffers.map(|(address, _)| address);
        let mut remote_addrs = vec![own_addresses; self.mapped.own.layout.ranks as usize];
        for (side, (address, bytes)) in buffers.into_iter().enumerate() {
            if bytes == 0 {
                continue;
            }
            let index = self.find(address, bytes)?;
            let Registration { id, entry, memory, .. } = &self.registrations[index];
            if !self.is_live(memory) {
                self.remove(index);
                return None;
            }
            for peer in self.peers() {
                let ack = ack_offset(*entry, peer);
                if self.mapped.load_status(self.rank(), ack + ID) != *id {
                    return None;
                }
                let start = self.mapped.load_status(self.rank(), ack + ADDRESS);
                remote_addrs[peer as usize][side] = start + (address - memory.handle.address);
            }
        }
        Some(remote_addrs.into())
    }
}

impl Drop for RegistrationCache {
    fn drop(&mut self) {
        for import in self.imports.values() {
            self.close(import);
        }
    }
}
