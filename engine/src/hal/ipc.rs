//! Sharing memory with other devices and processes.

use std::any::Any;
use std::ops::Range;

use ringwright_types::{Address, Error, Result};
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

/// A plain allocation, or one of the pieces of physical memory that are mapped side by side.
#[derive(Clone, Debug)]
pub struct Piece {
    pub range: Range<Address>,
    /// Its [`Ipc::buffer_id`].
    pub buffer_id: u64,
}

impl Piece {
    pub fn bytes(&self) -> u64 {
        self.range.end - self.range.start
    }
}

/// Some of a program's own memory, exported.
pub struct RegisteredMemory {
    pub handle: IpcHandle,
    /// They are adjacent, and the first starts at the handle's address.
    pub pieces: Vec<Piece>,
    /// What keeps the handle's key valid. It can go once all peers have imported the memory.
    pub export: Option<Box<dyn Any + Send>>,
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

    /// Undoes one import. One within a process needs no closing if it has kept its address.
    ///
    /// # Safety
    /// Nothing may use the mapping any more.
    unsafe fn close_import(&self, address: Address);

    /// The same for a thread that must not wait. The device may leave it to [`Self::finish_closing`].
    ///
    /// # Safety
    /// As for [`Self::close_import`].
    unsafe fn start_closing(&self, address: Address) {
        // SAFETY: as the caller promises.
        unsafe { self.close_import(address) }
    }

    /// Carries out the closing of imports that has been put off, if that would not wait now. Returns
    /// whether none is left.
    fn finish_closing(&self) -> bool {
        true
    }

    /// Exports the pieces that hold a caller's buffer, which is not empty.
    fn register(&self, _buffer: Range<Address>) -> Result<RegisteredMemory> {
        Err(Error::Unavailable("other processes cannot map this device's buffers".into()))
    }

    /// A number that tells the piece at `address` from all that have been there before.
    fn buffer_id(&self, _address: Address) -> Option<u64> {
        None
    }

    /// Whether other devices of this process can address a caller's buffer.
    fn is_peer_accessible(&self, address: Address) -> bool;

    /// Copies a word from this device's memory to imported memory, over the link that kernels would
    /// use. It ends by a deadline, and success does not mean that the word has arrived.
    ///
    /// # Safety
    /// Both words must be live and aligned, and no command may be using them.
    unsafe fn probe(&self, from: Address, to: Address, kind: MemoryKind) -> Result<()>;
}
