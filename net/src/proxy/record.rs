//! What proxies tell each other. A message is a sequence of records, each of which may be followed
//! by the bytes of a small put.

use bytemuck::{Pod, Zeroable};
use ringwright_engine::protocol::proxy::INLINE_BYTES;
use ringwright_types::Rank;

/// A message has room for the largest inline put, and for many records beside it.
pub const MESSAGE_BYTES: usize = INLINE_BYTES as usize + (4 << 10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum Kind {
    Handshake,
    Signal,
    /// A put whose bytes follow the record, in whole words.
    InlinePut,
    /// A put whose bytes are the link's next bulk transfer.
    BulkPut,
    /// It asks for word that all earlier records have taken effect. Its number is the sequence.
    Drain,
    /// The sender has failed. The first word is its failure.
    Failure,
}

/// Tells a communicator's ranks from all others. Only those who have its id know it.
pub type EndpointId = (u64, Rank);

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Record {
    pub communicator: u64,
    pub receiver: Rank,
    pub sender: Rank,
    pub sequence: u64,
    /// A [`Kind`].
    pub kind: u8,
    pub semaphore: u8,
    /// The row of the receiver's signal pad.
    pub row: u16,
    /// The semaphore's count, or 0 if none is signalled.
    pub count: u32,
    /// A handshake's words. A put has its destination and its size in the first two.
    pub words: [u64; 4],
}

impl Record {
    pub fn of(kind: Kind) -> Self {
        Self { kind: kind as u8, ..Self::zeroed() }
    }

    pub fn endpoint(&self) -> EndpointId {
        (self.communicator, self.receiver)
    }

    pub fn destination(&self) -> u64 {
        self.words[0]
    }

    pub fn bytes(&self) -> u64 {
        self.words[1]
    }

    /// The bytes that follow the record in its message.
    pub fn inline_bytes(&self) -> usize {
        if self.kind == Kind::InlinePut as u8 {
            self.bytes().min(INLINE_BYTES).next_multiple_of(8) as usize
        } else {
            0
        }
    }

    /// Takes the first record and its bytes off a message. Returns `None` if it is damaged.
    pub fn take<'a>(message: &mut &'a [u8]) -> Option<(Kind, Self, &'a [u8])> {
        let record: Self = bytemuck::pod_read_unaligned(message.split_off(..size_of::<Self>())?);
        Some((Kind::from_repr(record.kind)?, record, message.split_off(..record.inline_bytes())?))
    }
}
