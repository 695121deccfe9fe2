//! What executors ask of their proxy, the host thread that sends to remote peers for them.
//!
//! A kernel pushes each [`Command`] to a FIFO in host memory, as six words. An executor on the host
//! hands it over directly. The kernels' header is generated from these constants.

use ringwright_types::Rank;
use ringwright_types::units::KIB;
use serde::{Deserialize, Serialize};

use super::failure::Failure;
use super::layout::{HANDSHAKE_WORDS, IN_POOL};

/// A put of up to this size between host memories travels inside the message that announces it,
/// which saves it a round trip.
pub const INLINE_BYTES: u64 = 16 * KIB;

pub const FIFO_ENTRIES: u64 = 512;
pub const FIFO_ENTRY_BYTES: u64 = 64;
pub const COMMAND_WORDS: usize = 6;
/// This bit of each word is set in the FIFO's first lap, and flips in each lap. The proxy thus
/// knows that a command is complete, and a kernel needs no fence between its words.
pub const LAP_BIT: u64 = 1 << 63;
/// A command's first word has its kind, two rows of this many bits each, and the peer.
pub const ROW_BITS: u32 = 12;
/// In a [`NetOffset`], it says that the memory is the net buffer or the host pool.
pub const ON_HOST: u64 = 1 << 49;

/// Where the slots of messages to and from remote peers are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NetworkMemory {
    /// Scratch is host memory, and serves the network too.
    Scratch,
    /// The NIC reaches a GPU's scratch by GPUDirect. Small messages use host scratch, since the
    /// proxy can copy those itself.
    ScratchOrHost,
    /// Each scratch buffer has a counterpart of its size in host memory.
    Host,
}

impl NetworkMemory {
    /// Offsets and sizes in host scratch are those in the device's, shifted right by this.
    pub fn host_shift(self) -> u32 {
        if self == Self::ScratchOrHost { 2 } else { 0 }
    }

    /// The host memory that goes with this much scratch.
    pub fn host_bytes(self, scratch_bytes: u64) -> u64 {
        if self == Self::Scratch { 0 } else { scratch_bytes >> self.host_shift() }
    }
}

/// The pieces of a rank's memory that the network reads and writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Region {
    CommBuffer,
    Pool,
    NetBuffer,
    HostPool,
}

/// An offset into a [`Region`], which the bits [`IN_POOL`] and [`ON_HOST`] name. No address of a
/// rank's crosses the network.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NetOffset(pub u64);

impl NetOffset {
    pub fn in_net_buffer(offset: u64) -> Self {
        Self(ON_HOST | offset)
    }

    pub fn region(self) -> Region {
        match (self.0 & ON_HOST != 0, self.0 & IN_POOL != 0) {
            (false, false) => Region::CommBuffer,
            (false, true) => Region::Pool,
            (true, false) => Region::NetBuffer,
            (true, true) => Region::HostPool,
        }
    }

    pub fn offset(self) -> u64 {
        self.0 % IN_POOL
    }

    pub fn plus(self, bytes: u64) -> Self {
        Self(self.0 + bytes)
    }
}

/// A channel's dealings with one peer in one operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub peer: Rank,
    /// The row of the signal pad in which this rank hears from the peer.
    pub own_row: u32,
    /// The row of the signal pad in which the peer hears from this rank.
    pub peer_row: u32,
    pub sequence: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signal {
    pub semaphore: u8,
    pub count: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Put {
    pub source: NetOffset,
    pub destination: NetOffset,
    pub bytes: u32,
    /// The count for this rank's own `PUT_DONE` semaphore, once the source may be reused.
    pub number: u32,
    /// It follows the bytes. Without one the peer may poll the bytes themselves, so they are
    /// written in whole words.
    pub signal: Option<Signal>,
}

/// The commands of one row for one peer take effect there in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    /// The words are without their tags.
    Handshake(Route, [u64; HANDSHAKE_WORDS as usize]),
    Signal(Route, Signal),
    Put(Route, Put),
    /// The rank has failed. The proxy tells the other ranks, drops what arrives from now on, and
    /// sets `NET_QUIESCED` once no transfer uses the rank's memory.
    Revoke {
        failure: u64,
    },
}

#[derive(Clone, Copy, Debug, strum::FromRepr)]
pub enum CommandKind {
    Handshake = 1,
    Signal = 2,
    Put = 3,
    Revoke = 4,
}

impl Command {
    /// The lap bits must have been cleared.
    pub fn decode(words: [u64; COMMAND_WORDS]) -> Option<Self> {
        let [header, sequence, source, destination, size, signal_word] = words;
        let rows = header >> Failure::RANK_BITS;
        let row_mask = (1 << ROW_BITS) - 1;
        let route = Route {
            peer: (header % (1 << Failure::RANK_BITS)) as Rank,
            peer_row: (rows & row_mask) as u32,
            own_row: (rows >> ROW_BITS & row_mask) as u32,
            sequence,
        };
        let signal = Signal { semaphore: (signal_word >> 32) as u8, count: signal_word as u32 };
        Some(match CommandKind::from_repr((rows >> (2 * ROW_BITS)) as usize)? {
            CommandKind::Handshake => {
                Self::Handshake(route, [source, destination, size, signal_word])
            }
            CommandKind::Signal => Self::Signal(route, signal),
            CommandKind::Put => {
                let put = Put {
                    source: NetOffset(source),
                    destination: NetOffset(destination),
                    bytes: size as u32,
                    number: (size >> 32) as u32,
                    signal: (signal.count != 0).then_some(signal),
                };
                Self::Put(route, put)
            }
            CommandKind::Revoke => Self::Revoke { failure: source },
        })
    }
}
