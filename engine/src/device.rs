//! The trait that real backends and the simulator implement.

use std::time::Duration;

use crate::launch::{Launch, Seat};
use crate::limit::Limit;
use crate::topology::{Links, Location};
use crate::{Address, Result};

#[derive(Clone, Debug)]
pub struct DeviceInfo {
    pub name: String,
    pub location: Location,
    pub links: Links,
    /// The channels that fill the device's links when one rank has it to itself.
    pub channels: u32,
    /// The channels that can wait for each other at once, over all ranks and streams; `None`
    /// where a waiting channel occupies nothing.
    pub resident_channels: Option<u32>,
    /// The streams that can make progress independently, and how to get more.
    pub queues: (u32, &'static str),
    /// Whether the driver claims that devices of a node can reach each other's memory.
    pub peer_access: bool,
    /// Whether peers' memory needs no import, and lanes need no table of it in the arena.
    pub one_address_space: bool,
    pub steps: Steps,
}

/// The channels that fill a GPU's links, and leave most multiprocessors to the program. GPUs of 144
/// multiprocessors or more have more link bandwidth than 32 channels can fill.
pub fn gpu_channels(multiprocessors: u32, has_own_links: bool) -> u32 {
    if has_own_links && multiprocessors >= 144 { 64 } else { (multiprocessors / 4).min(32) }
}

/// When a device runs plans in [steps](crate::desk), and not whole.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub enum Steps {
    Never,
    /// To reach a network, and when processes take turns on the device.
    WhenNeeded,
    Always,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
pub enum Residence {
    Device,
    /// Host memory that devices can address and that the host can read while they are stuck.
    Host,
}

#[derive(Clone, Copy, Debug)]
pub struct MemoryInfo {
    pub free: u64,
    pub total: u64,
}

/// An allocation as another device may import it.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Handle {
    pub owner: Location,
    pub residence: Residence,
    pub address: Address,
    /// What another process needs to map it; empty unless it was allocated to be shared.
    pub key: Vec<u8>,
}

/// One of a program's own allocations, exported.
#[derive(Clone, Debug)]
pub struct Lent {
    pub handle: Handle,
    pub bytes: u64,
    /// Its [`Device::serial_of`].
    pub serial: u64,
}

/// An in-order queue of commands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StreamId(pub u64);

/// Commands recorded from a stream, with their arguments frozen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GraphId(pub u64);

/// Stream commands with which scenarios are played and measured.
#[derive(Clone, Copy, Debug)]
pub enum Instrument {
    /// Keeps the stream busy, as a computation would.
    Delay(Duration),
    /// The driver's own copy within the device, as a yardstick.
    Copy { from: Address, to: Address, bytes: u64 },
    /// Subtracts the time in nanoseconds from a word in host memory.
    StartClock(Address),
    /// Adds the time to that word, which then holds the total between starts and stops.
    StopClock(Address),
    /// Adds to the word at `wrong` the number of elements that differ from the expected ones, then
    /// overwrites each with its complement, so that a result cannot pass twice.
    Verify { actual: Address, expected: Address, elements: u64, element_bytes: u64, wrong: Address },
}

/// [`Instrument::Verify`] on ordinary memory. Returns the number of wrong elements.
pub fn verify(actual: &mut [u8], expected: &[u8], element_bytes: u64) -> u64 {
    let size = element_bytes as usize;
    let differing =
        || actual.chunks(size).zip(expected.chunks(size)).filter(|(a, b)| a != b).count();
    let wrong = if actual == expected { 0 } else { differing() };
    actual.iter_mut().zip(expected).for_each(|(byte, right)| *byte = !right);
    wrong as u64
}

/// Memory, in-order streams, and the execution of plans.
///
/// Addresses are trusted: the caller passes only live ranges, and keeps whatever a command names
/// alive until its stream is idle. `ringwright-runtime` enforces that for programs.
pub trait Device: Send + Sync {
    fn info(&self) -> &DeviceInfo;

    /// What the driver says of the device's memory.
    fn memory(&self) -> Result<MemoryInfo>;
    /// Returns at least 256-byte aligned memory with unspecified contents.
    fn allocate(&self, bytes: u64, residence: Residence) -> Result<Address>;
    /// Like [`Self::allocate`], for memory that other devices write while lanes read it.
    fn allocate_for_lanes(&self, bytes: u64, residence: Residence) -> Result<Address> {
        self.allocate(bytes, residence)
    }
    /// Like [`Self::allocate_for_lanes`], for memory that other processes will import.
    fn allocate_shared(&self, bytes: u64, residence: Residence) -> Result<Address> {
        self.allocate_for_lanes(bytes, residence)
    }
    /// Says that nobody else will import this memory, so that its key can go.
    fn seal(&self, _address: Address) {}
    /// Never blocks behind a running command; the memory may go back to the driver later.
    fn free(&self, address: Address);
    fn export(&self, address: Address, residence: Residence) -> Result<Handle>;
    fn import(&self, handle: &Handle) -> Result<Address>;
    /// Undoes an import from another process.
    fn close(&self, _address: Address) {}
    /// Exports the allocation that holds a caller's buffer, if other processes can map it.
    fn lend(&self, _address: Address) -> Option<Lent> {
        None
    }
    /// A number that tells the allocation at `address` from all that have been there before.
    fn serial_of(&self, _address: Address) -> Option<u64> {
        None
    }
    /// Copies a word from this device's memory to imported memory, over the link that lanes would
    /// use. It ends by a deadline, and success does not mean that the word has arrived.
    fn probe(&self, from: Address, to: Address, residence: Residence) -> Result<()>;
    /// Takes some of a limited resource. A real machine enforces its own limits.
    fn claim(&self, _limit: Limit, _amount: u64) -> Result<()> {
        Ok(())
    }
    fn unclaim(&self, _limit: Limit, _amount: u64) {}
    /// Whether other devices of this process can address a caller's buffer.
    fn is_shareable(&self, address: Address) -> bool;

    /// Like `write` and `read`, this is complete on return and not ordered with any stream.
    fn zero(&self, address: Address, bytes: u64) -> Result<()>;
    fn write(&self, address: Address, data: &[u8]) -> Result<()>;
    fn read(&self, address: Address, data: &mut [u8]) -> Result<()>;
    /// Reads words of an arena or a pool, also while lanes are running or stuck.
    fn read_words(&self, address: Address, words: &mut [u64]) -> Result<()>;
    fn write_word(&self, address: Address, word: u64) -> Result<()> {
        self.write(address, &word.to_ne_bytes())
    }
    /// Atomically reads a word of [`Residence::Host`] memory.
    fn load_word(&self, address: Address) -> u64;
    fn store_word(&self, address: Address, value: u64);

    fn create_stream(&self) -> Result<StreamId>;
    fn destroy_stream(&self, stream: StreamId);
    /// Enqueues whole plans as one command. Never allocates device memory or synchronises.
    fn launch(&self, stream: StreamId, launch: &Launch) -> Result<()>;
    /// Says that the seat's launches have finished, and that no more will come.
    fn retire(&self, _seat: &Seat) {}
    fn instrument(&self, stream: StreamId, instrument: Instrument) -> Result<()>;
    /// Makes what `later` is given from now on wait for what `earlier` has been given.
    fn order(&self, earlier: StreamId, later: StreamId) -> Result<()>;
    /// Gives the device a chance to progress, and says whether the stream is idle.
    fn poll(&self, stream: StreamId) -> Result<bool>;
    /// Lends the calling thread, which waits for something else, to a device that has no other.
    fn help(&self) {}

    fn begin_capture(&self, stream: StreamId) -> Result<()>;
    fn is_capturing(&self, stream: StreamId) -> bool;
    fn end_capture(&self, stream: StreamId) -> Result<GraphId>;
    fn replay(&self, graph: GraphId, stream: StreamId) -> Result<()>;
    fn destroy_graph(&self, graph: GraphId);
}
