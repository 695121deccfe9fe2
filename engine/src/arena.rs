//! The layout of a communicator's arena, of its status block and of the staging pool.
//! The GPU kernels repeat these constants, and a test of the backends compares them.

use crate::algorithms::Resources;
use crate::desk::Desk;
use crate::device::Residence;
use crate::progress;
use crate::units::KIB;
use crate::{Address, Rank};

pub const MAX_CHANNELS: u32 = 256;

/// The first failure, or 0. Peers write it too.
pub const FAILURE: u64 = 0;
/// Set while a channel uses the arena's own slab.
pub const SLAB_LOCK: u64 = 8;
/// How many channels of the running operation have finished.
pub const FINISHED_COUNT: u64 = 16;
/// Which ones, a bit each.
pub const FINISHED_BITS: u64 = 32;
/// The address of this rank's pool, and then the number of its slabs. Both are 0 without a pool.
/// Kernels read pools' addresses from the arena, so that graphs outlast a change of pools.
pub const POOL: u64 = 64;
/// For each rank, the addresses of its arena, its pool and its status block.
pub const PEERS: u64 = 128;
pub const PEER_BYTES: u64 = 32;
/// The last word of a peer's entry, which that peer writes to try the link.
pub const PROBE: u64 = 24;

/// A mailbox holds two greetings, used in turn, and then eight flags.
pub const MAILBOX_BYTES: u64 = 128;
pub const GREETING_WORDS: u64 = 4;
pub const MAILBOX_FLAGS: u64 = 2 * GREETING_WORDS * 8;
/// The top byte of each word of a greeting is the low byte of its sequence number.
pub const TAG_SHIFT: u32 = 56;
/// In the first word: peers may address the sender's buffers.
pub const EXPOSED: u64 = 1 << 48;
/// In the first word: the sender has failed and takes the greeting back.
pub const RETRACTED: u64 = 1 << 49;
pub const SIGNATURE_MASK: u64 = EXPOSED - 1;
/// In an announced slab: the offset is into the pool, not the arena.
pub const IN_POOL: u64 = 1 << 48;

/// Greetings alternate between two places in a mailbox, so that a rank that is one operation ahead
/// does not overwrite a greeting that its peer has yet to read.
pub const fn greeting_place(sequence: u64) -> u64 {
    sequence % 2 * GREETING_WORDS * 8
}

pub const fn greeting_tag(sequence: u64) -> u64 {
    sequence << TAG_SHIFT
}

/// Words of the status block, which is in host memory.
pub mod status {
    /// The first failure that a channel saw.
    pub const FAILURE: u64 = 0;
    /// A failure that the host declares: an abort or a departure.
    pub const REQUEST: u64 = 8;
    /// The failed launch's tag.
    pub const TAG: u64 = 16;
    /// After a mismatch, this rank's signature and then the peer's.
    pub const SIGNATURES: u64 = 24;
    /// A [`crate::communicator::Participation`].
    pub const PARTICIPATION: u64 = 56;
    pub const BYTES: u64 = 64;
}

/// The pool is claimed in units. Its first unit holds a bit for each of the others. With this size,
/// 64 MiB have two for each of up to 136 multiprocessors.
pub const POOL_UNIT: u64 = 240 * KIB;

/// A rank's memory as this rank addresses it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Peer {
    pub arena: Address,
    pub status: Address,
}

/// Collectives, sends and receives count their greetings separately.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mailboxes {
    Collective,
    Send,
    Receive,
}

impl Mailboxes {
    /// The set in which the peer hears from this one.
    pub fn opposite(self) -> Self {
        match self {
            Self::Collective => Self::Collective,
            Self::Send => Self::Receive,
            Self::Receive => Self::Send,
        }
    }
}

/// Offsets into an arena. All ranks of a communicator have the same layout.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub ranks: u32,
    pub resources: Resources,
    /// Channels for one send or receive.
    pub transfer_channels: u32,
    /// Sends and receives in one launch.
    pub transfers: u32,
    /// [`MAILBOX_BYTES`], or more for plans with a wider window.
    pub mailbox_bytes: u64,
    /// Where arenas and pools are: the transport that the ranks have agreed on.
    pub residence: Residence,
    /// Whether even the ranks of one node reach each other through the network.
    pub over_network: bool,
    /// Set if plans run in steps. Arenas are then in host memory, wherever the pools are.
    pub desk: Option<Desk>,
}

impl Layout {
    pub fn arena_residence(&self) -> Residence {
        if self.desk.is_some() { Residence::Host } else { self.residence }
    }

    /// Mailboxes form a table with a column for each peer and a row for each channel of each set.
    pub fn first_row(&self, set: Mailboxes) -> u32 {
        match set {
            Mailboxes::Collective => 0,
            Mailboxes::Send => self.resources.channels,
            Mailboxes::Receive => self.resources.channels + self.transfer_channels,
        }
    }

    /// The number of the mailbox in which this rank hears from `peer`.
    pub fn mailbox_number(&self, set: Mailboxes, channel: u32, peer: Rank) -> u64 {
        u64::from(self.first_row(set) + channel) * u64::from(self.ranks) + u64::from(peer)
    }

    fn mailbox_count(&self) -> u64 {
        self.mailbox_number(Mailboxes::Receive, self.transfer_channels, 0)
    }

    pub fn rows(&self) -> u32 {
        self.first_row(Mailboxes::Receive) + self.transfer_channels
    }

    /// The [`progress`] record of a row's channel.
    pub fn record(&self, row: u32) -> u64 {
        PEERS + PEER_BYTES * u64::from(self.ranks) + progress::RECORD_BYTES * u64::from(row)
    }

    /// The word that counts the greetings that this rank has finished with in a mailbox.
    #[inline]
    pub fn sequence(&self, number: u64) -> u64 {
        self.record(self.rows()) + 8 * number
    }

    #[inline]
    pub fn mailbox(&self, number: u64) -> u64 {
        self.sequence(self.mailbox_count()).next_multiple_of(MAILBOX_BYTES)
            + self.mailbox_bytes * number
    }

    /// Each other rank has two inboxes, used in turn, with room for a flag beside each word of data.
    #[inline]
    pub fn inbox(&self, channel: u32, [sender, receiver]: [Rank; 2], sequence: u64) -> u64 {
        let other = u64::from(sender - u32::from(sender > receiver));
        let number = (u64::from(channel) * u64::from(self.ranks - 1) + other) * 2 + sequence % 2;
        self.mailbox(self.mailbox_count()) + number * 2 * self.resources.inbox_bytes
    }

    /// The slab of last resort. Everything before it starts as zeros.
    pub fn slab(&self) -> u64 {
        self.inbox(self.resources.inbox_channels, [0, 0], 0)
    }

    pub fn bytes(&self) -> u64 {
        self.slab() + self.resources.slab_bytes
    }

    /// Pool units in a slab: a power of two up to 64.
    pub fn slab_units(&self) -> u32 {
        self.resources.slab_bytes.div_ceil(POOL_UNIT) as u32
    }
}
