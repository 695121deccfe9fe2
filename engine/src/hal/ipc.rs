//! Sharing memory with other devices and processes.

use ringwright_types::{Address, Result};
use serde::{Deserialize, Serialize};

use crate::protocol::MemoryKind;
use crate::topology::Location;

/// An allocation as another device may import it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct IpcHandle {
    pub owner: Location,
    pub kind: MemoryKind,
    /// Where the owner sees it.
    pub address: Address,
    /// What another process needs to map it. It is empty unless other processes may.
    pub key: Vec<u8>,
}

/// One of a program's own allocations, exported.
#[derive(Clone, Debug)]
pub struct RegisteredMemory {
    pub handle: IpcHandle,
    pub bytes: u64,
    /// Its [`Ipc::buffer_id`].
    pub buffer_id: u64,
}

/// Access to other devices' memory.
///
/// The owner exports an allocation, each peer imports it, and the owner closes the export. Peers
/// close their imports before the owner frees the memory. A driver may report success at each of
/// these and still drop writes, so the engine tries every link with [`Self::probe`].
pub trait Ipc: Send + Sync {
    /// `address` is the start of one of this device's allocations.
    fn export(&self, address: Address, kind: MemoryKind) -> Result<IpcHandle>;

    /// Says that nobody else will import this allocation, so that its key can go.
    fn close_export(&self, address: Address);

    /// Returns the address at which this device sees the allocation.
    fn import(&self, handle: &IpcHandle) -> Result<Address>;

    /// Undoes one import from another process. Imports within a process need no closing.
    ///
    /// # Safety
    /// Nothing may use the mapping any more.
    unsafe fn close_import(&self, address: Address);

    /// Exports the allocation that holds a caller's buffer, if other processes can map it.
    fn register(&self, address: Address) -> Option<RegisteredMemory>;

    /// A number that tells the allocation at `address` from all that have been there before.
    fn buffer_id(&self, address: Address) -> Option<u64>;

    /// Whether other devices of this process can address a caller's buffer.
    fn is_peer_accessible(&self, address: Address) -> bool;

    /// Copies a word from this device's memory to imported memory, over the link that kernels would
    /// use. It ends by a deadline, and success does not mean that the word has arrived.
    ///
    /// # Safety
    /// Both words must be live and aligned, and no command may be using them.
    unsafe fn probe(&self, from: Address, to: Address, kind: MemoryKind) -> Result<()>;
}
