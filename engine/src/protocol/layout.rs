//! The layout of a rank's comm buffer, of its status block and of the scratch pool.
//!
//! A comm buffer is the memory that a rank has for one communicator. In order, it holds a header,
//! a table of peers, progress records, sequence words, signal pads, LL buffers, inboxes and one
//! scratch buffer. With remote peers a rank also has a net buffer in host memory, which holds the
//! FIFO, and the signal pads, LL buffers and inboxes for those peers. The kernels' header is
//! generated from these constants.

use ringwright_types::Rank;
use ringwright_types::units::KIB;
use serde::{Deserialize, Serialize};

use super::progress;
use super::proxy::{FIFO_ENTRIES, FIFO_ENTRY_BYTES};
use super::work_queue::WorkQueueLayout;
use crate::algorithms::Resources;

/// The first failure, or 0. Peers write it too.
pub const FAILURE: u64 = 0;
/// It is set while a channel uses the comm buffer's own scratch.
pub const SCRATCH_LOCK: u64 = 8;
/// Counts a staged operation's finished channels, or on a GPU a direct one's claimed pieces. An
/// operation that succeeds leaves it at 0.
pub const FINISHED_COUNT: u64 = 16;
/// It is set while a send uses the send slots of that scratch, which no receive touches.
pub const SEND_SLOTS_LOCK: u64 = 24;
/// Which channels have finished, with a bit for each.
pub const FINISHED_BITS: u64 = 32;
/// The address of this rank's pool, and then the number of its scratch buffers. Both are 0 without
/// a pool. Kernels read them from here, so that graphs outlast a change of pools.
pub const POOL: u64 = 64;
/// The address of this rank's host pool, or 0.
pub const HOST_POOL: u64 = 80;
/// The bytes of the calls that have been staged, with a word for each [`super::CallKind`].
pub const STAGED_BYTES: u64 = 88;
/// How many entries of the FIFO kernels have taken.
pub const FIFO_HEAD: u64 = 112;
/// What kernels last read of [`NET_FIFO_TAIL`], which is slow to reach.
pub const FIFO_KNOWN_TAIL: u64 = 120;
/// For each rank, the addresses of its comm buffer, its pool and its status block, a probe word, and
/// the rank that has its number as its position. A remote rank's comm buffer is 0.
pub const PEERS: u64 = 128;
pub const PEER_BYTES: u64 = 48;
/// The word of a peer's entry that the peer writes to try the link.
pub const PROBE: u64 = 24;
/// The word of a rank's own entry at which a launch's blocks meet between two collectives.
pub const GRID_BARRIER: u64 = 40;

/// In a net buffer, how many commands the proxy has taken from the FIFO.
pub const NET_FIFO_TAIL: u64 = 0;
/// The proxy sets it after a failure, when the network no longer uses this rank's memory.
pub const NET_QUIESCED: u64 = 64;
/// A failure of a remote rank, which cannot write [`FAILURE`].
pub const NET_FAILURE: u64 = 72;
pub const NET_FIFO: u64 = 128;
pub const NET_SIGNAL_PADS: u64 = NET_FIFO + FIFO_ENTRIES * FIFO_ENTRY_BYTES;

/// A signal pad holds two handshakes, which are used alternately, and then the semaphores.
pub const SIGNAL_PAD_BYTES: u64 = 128;
pub const HANDSHAKE_WORDS: u64 = 4;
pub const SEMAPHORES: u64 = 2 * HANDSHAKE_WORDS * 8;
/// The top byte of each word of a handshake is the low byte of its sequence number.
pub const TAG_SHIFT: u32 = 56;
/// In a handshake's first word, it says that peers may address the sender's buffers.
pub const PEER_ACCESSIBLE: u64 = 1 << 48;

pub const SIGNATURE_MASK: u64 = PEER_ACCESSIBLE - 1;
/// In a handshake's scratch offset, it says that the offset is into the pool.
pub const IN_POOL: u64 = 1 << 48;

/// The low bits of a semaphore are its count, and the rest are the operation's sequence number. So
/// no semaphore is ever reset, and a stale one cannot pass for new within 2³⁶ operations.
pub const COUNT_BITS: u32 = 28;
/// An inbox's entry has the sender's handshake in this many bytes, and then an eager send's data.
pub const INBOX_HEADER_BYTES: u64 = 64;

pub const fn semaphore_word(sequence: u64, count: u32) -> u64 {
    sequence << COUNT_BITS | count as u64
}

/// Whether a semaphore has reached the `wanted` word.
pub const fn has_reached(word: u64, wanted: u64) -> bool {
    word.wrapping_sub(wanted) < 1 << COUNT_BITS
}

/// A sequence word while the operation with this number may access the peer's memory.
pub const fn opened(sequence: u64) -> u64 {
    2 * sequence - 1
}

/// A sequence word after the operation with this number.
pub const fn closed(sequence: u64) -> u64 {
    2 * sequence
}

/// The number of the operation that is in progress, or else of the next.
pub const fn current_sequence(sequence_word: u64) -> u64 {
    sequence_word / 2 + 1
}

/// Handshakes alternate between two places in a signal pad, so that a rank that is one operation
/// ahead does not overwrite one that its peer has yet to read.
pub const fn handshake_offset(sequence: u64) -> u64 {
    sequence % 2 * HANDSHAKE_WORDS * 8
}

pub const fn handshake_tag(sequence: u64) -> u64 {
    sequence << TAG_SHIFT
}

/// The words of a rank's status block, which is in host memory.
pub mod status {
    /// The first failure that a channel saw.
    pub const FAILURE: u64 = 0;
    /// A failure that the host declares: the rank has aborted, left or died.
    pub const REQUEST: u64 = 8;
    /// The failed batch's tag.
    pub const TAG: u64 = 16;
    /// After a mismatch, this rank's signature and then the peer's.
    pub const SIGNATURES: u64 = 24;
    /// Which splits, shrinks and grows the rank may still take part in.
    pub const PARTICIPATION: u64 = 56;
    pub const BYTES: u64 = 64;
}

/// The words of one-sided calls and of copy engines' barriers, which follow a status block.
pub mod signals {
    use ringwright_types::Rank;

    /// A stream sets this when it starts a call on the copy engines, and the host clears it.
    pub const HAS_STARTED: u64 = super::status::BYTES;
    /// What the stream waits to find in each peer's barrier word, or 0 outside a barrier.
    pub const AWAITED_VALUE: u64 = HAS_STARTED + 8;
    /// The two words of that call's signature.
    pub const SIGNATURE: u64 = HAS_STARTED + 16;
    pub const FIRST_PEER: u64 = 2 * super::status::BYTES;
    pub const PEER_BYTES: u64 = 32;

    /// For a peer, the words that it writes at the start and at the end of a call.
    pub const ENTRY_BARRIER: u64 = 0;
    pub const EXIT_BARRIER: u64 = 8;
    /// For a peer, how many signals it has sent, and how many this rank has waited for.
    pub const RECEIVED: u64 = 16;
    pub const CONSUMED: u64 = 24;

    pub const fn of_peer(peer: Rank) -> u64 {
        FIRST_PEER + PEER_BYTES * peer as u64
    }

    pub const fn end(ranks: u32) -> u64 {
        of_peer(ranks)
    }
}

/// The list of a rank's registered memory, which follows its [`signals`].
pub mod registry {
    /// The registrations that a rank has at once, which bounds what its peers keep mapped.
    pub const ENTRIES: usize = 128;
    /// A peer sets this word when its own list has changed.
    pub const DOORBELL: u64 = super::signals::FIRST_PEER - 8;

    /// In an entry, the registration's id, or 0 if the entry is free.
    pub const ID: u64 = 0;
    /// In an entry, the memory's address as its owner sees it, and its size.
    pub const ADDRESS: u64 = 8;
    pub const BYTES: u64 = 16;
    /// In an entry, the length of the key with which another process imports the memory.
    pub const KEY_BYTES: u64 = 24;
    pub const KEY: u64 = 32;
    pub const KEY_WORDS: u64 = 10;
    /// In an entry, an acknowledgement for each rank. It has the id and that rank's address, which is
    /// 0 if the rank has failed to map the memory.
    pub const ACKS: u64 = KEY + 8 * KEY_WORDS;
    pub const ACK_BYTES: u64 = 16;

    pub const fn entry(ranks: u32, number: usize) -> u64 {
        super::signals::end(ranks) + (ACKS + ACK_BYTES * ranks as u64) * number as u64
    }

    pub const fn end(ranks: u32) -> u64 {
        entry(ranks, ENTRIES)
    }
}

/// The pool is claimed in units. Its first unit holds a bit for each of the others. With this size,
/// 64 MiB have two for each of up to 136 multiprocessors.
pub const POOL_UNIT: u64 = 240 * KIB;

/// Each channel's share of a multicast buffer. It has a slot for one chunk of each shard.
pub const MULTICAST_CHANNEL_BYTES: u64 = 512 * KIB;
/// Drivers allocate and bind multicast memory in pages of this size.
const MULTICAST_PAGE: u64 = 2048 * KIB;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum MemoryKind {
    Device,
    /// Host memory that devices can address, and that the host can read while they are stuck.
    Host,
}

/// Collectives, sends and receives have separate signal pads, and count handshakes separately.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PadSet {
    Collective,
    Send,
    Receive,
}

impl PadSet {
    /// The set in which the peer hears from this one.
    pub fn opposite(self) -> Self {
        match self {
            Self::Collective => Self::Collective,
            Self::Send => Self::Receive,
            Self::Receive => Self::Send,
        }
    }
}

/// Offsets into a comm buffer. All ranks of a communicator have the same layout.
#[derive(Clone, Copy, Debug)]
pub struct CommLayout {
    pub ranks: u32,
    pub resources: Resources,
    /// The channels of one send or receive.
    pub p2p_channels: u32,
    /// The most sends and receives in one batch.
    pub p2p_batch_size: u32,
    /// The inboxes in a comm buffer. A peer that shares memory has the one of its rank modulo this.
    pub inboxes: u32,
    /// The entries of an inbox, which a sender uses in rotation. Up to two fewer eager sends can
    /// wait there.
    pub inbox_entries: u32,
    /// Where the ranks have agreed to have their pools.
    pub memory_kind: MemoryKind,
    /// Whether even the ranks of one node reach each other through the network.
    pub over_network: bool,
    /// It is set if execution is host-driven.
    pub work_queue: Option<WorkQueueLayout>,
    /// Whether each rank has a multicast buffer.
    pub has_multicast: bool,
}

impl CommLayout {
    /// Executors on the host need the comm buffer in host memory, wherever the pools are.
    pub fn comm_buffer_kind(&self) -> MemoryKind {
        if self.work_queue.is_some() { MemoryKind::Host } else { self.memory_kind }
    }

    /// Signal pads form a table, with a column for each peer and a row for each channel of each set.
    pub fn first_row(&self, set: PadSet) -> u32 {
        match set {
            PadSet::Collective => 0,
            PadSet::Send => self.resources.channels,
            PadSet::Receive => self.resources.channels + self.p2p_channels,
        }
    }

    pub fn rows(&self) -> u32 {
        self.first_row(PadSet::Receive) + self.p2p_channels
    }

    /// The bits of a local peer's rank that give its column of the signal pads. Remote peers have
    /// theirs in the net buffer, so a comm buffer's pads do not grow with the nodes.
    pub fn pad_column_mask(&self) -> u32 {
        self.inboxes.next_power_of_two() - 1
    }

    pub fn pad_columns(&self) -> u32 {
        self.ranks.min(self.pad_column_mask() + 1)
    }

    /// The [`progress`] record of a row's channel.
    pub fn record(&self, row: u32) -> u64 {
        PEERS + PEER_BYTES * u64::from(self.ranks) + progress::RECORD_BYTES * u64::from(row)
    }

    /// The word that says which operation a row's channel has opened or closed with `peer`.
    #[inline]
    pub fn sequence(&self, row: u32, peer: Rank) -> u64 {
        self.record(self.rows()) + 8 * (u64::from(row) * u64::from(self.ranks) + u64::from(peer))
    }

    /// The signal pad in which a row's channel hears from a local peer.
    #[inline]
    pub fn signal_pad(&self, row: u32, peer: Rank) -> u64 {
        let first = self.sequence(self.rows(), 0).next_multiple_of(SIGNAL_PAD_BYTES);
        first
            + SIGNAL_PAD_BYTES
                * u64::from(row * self.pad_columns() + (peer & self.pad_column_mask()))
    }

    /// Half of an LL buffer is flags.
    fn ll_buffer_bytes(&self) -> u64 {
        2 * self.resources.ll_bytes
    }

    /// Numbers the pairs of a channel and another rank than `owner`.
    #[inline]
    fn ll_pair(&self, channel: u32, other: Rank, owner: Rank) -> u64 {
        u64::from(channel) * u64::from(self.ranks - 1) + u64::from(other - u32::from(other > owner))
    }

    /// Each channel has two LL buffers for each other rank, which are used alternately.
    #[inline]
    pub fn ll_buffer(&self, channel: u32, sender: Rank, receiver: Rank, sequence: u64) -> u64 {
        let number = 2 * self.ll_pair(channel, sender, receiver) + sequence % 2;
        self.signal_pad(self.rows(), 0) + number * self.ll_buffer_bytes()
    }

    pub fn inbox_entry_bytes(&self) -> u64 {
        INBOX_HEADER_BYTES + self.resources.eager_bytes
    }

    fn first_inbox(&self) -> u64 {
        self.ll_buffer(self.resources.ll_channels, 0, 0, 0)
    }

    /// Where a send's first channel has its handshake, and an eager send its data too.
    pub fn inbox_entry(&self, sender: Rank, sequence: u64) -> u64 {
        let entries = u64::from(self.inbox_entries);
        let number = u64::from(sender % self.inboxes) * entries + sequence % entries;
        self.first_inbox() + number * self.inbox_entry_bytes()
    }

    /// The scratch buffer that serves when the pool has none. Everything before it starts as zeros.
    pub fn scratch(&self) -> u64 {
        let entries = u64::from(self.inboxes) * u64::from(self.inbox_entries);
        (self.first_inbox() + entries * self.inbox_entry_bytes()).next_multiple_of(SIGNAL_PAD_BYTES)
    }

    pub fn bytes(&self) -> u64 {
        self.scratch() + self.resources.scratch_bytes
    }

    /// The size of a rank's multicast buffer, or 0.
    pub fn multicast_bytes(&self) -> u64 {
        let channels = if self.has_multicast { self.resources.channels } else { 0 };
        (u64::from(channels) * MULTICAST_CHANNEL_BYTES).next_multiple_of(MULTICAST_PAGE)
    }

    /// The pool units in a scratch buffer, which are a power of two up to 64.
    pub fn scratch_units(&self) -> u32 {
        self.resources.scratch_bytes.div_ceil(POOL_UNIT).next_power_of_two() as u32
    }
}

/// Offsets into a net buffer.
impl CommLayout {
    /// The signal pad in which a rank hears from a remote peer.
    pub fn net_signal_pad(&self, row: u32, peer: Rank) -> u64 {
        let index = u64::from(row) * u64::from(self.ranks) + u64::from(peer);
        NET_SIGNAL_PADS + SIGNAL_PAD_BYTES * index
    }

    pub fn net_semaphore(&self, row: u32, peer: Rank, semaphore: u8) -> u64 {
        self.net_signal_pad(row, peer) + SEMAPHORES + 8 * u64::from(semaphore)
    }

    pub fn net_handshake(&self, row: u32, peer: Rank, sequence: u64) -> u64 {
        if row == self.first_row(PadSet::Receive) {
            return self.net_inbox_entry(peer, sequence);
        }
        self.net_signal_pad(row, peer) + handshake_offset(sequence)
    }

    /// Each pair's two LL buffers are followed by a third, which is its [`Self::net_ll_outbox`].
    pub fn net_ll_buffer(&self, channel: u32, sender: Rank, receiver: Rank, sequence: u64) -> u64 {
        let number = 3 * self.ll_pair(channel, sender, receiver) + sequence % 2;
        self.net_signal_pad(self.rows(), 0) + number * self.ll_buffer_bytes()
    }

    /// Where a sender leaves LL data for its proxy.
    pub fn net_ll_outbox(&self, channel: u32, sender: Rank, receiver: Rank) -> u64 {
        self.net_ll_buffer(channel, receiver, sender, 0) + 2 * self.ll_buffer_bytes()
    }

    /// Each inbox's entries are followed by one more, which is its [`Self::net_outbox`].
    pub fn net_inbox_entry(&self, sender: Rank, sequence: u64) -> u64 {
        let entries = u64::from(self.inbox_entries);
        let number = u64::from(sender) * (entries + 1) + sequence % entries;
        self.net_ll_buffer(self.resources.ll_channels, 0, 0, 0) + number * self.inbox_entry_bytes()
    }

    /// Where an eager send leaves its data for the proxy.
    pub fn net_outbox(&self, receiver: Rank) -> u64 {
        self.net_inbox_entry(receiver, 0) + u64::from(self.inbox_entries) * self.inbox_entry_bytes()
    }

    /// The host scratch that goes with the comm buffer's own. Everything before it starts as zeros.
    pub fn net_scratch(&self) -> u64 {
        self.net_inbox_entry(self.ranks, 0).next_multiple_of(SIGNAL_PAD_BYTES)
    }

    /// It is 0 without remote peers.
    pub fn net_bytes(&self) -> u64 {
        let Some(memory) = self.resources.network else { return 0 };
        self.net_scratch() + memory.host_bytes(self.resources.scratch_bytes)
    }
}
