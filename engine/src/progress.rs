//! The record that each channel keeps of itself in its arena. The host can read it at any time,
//! and after a failure it stays as the failure left it.

use serde::{Deserialize, Serialize};

use crate::Rank;
use crate::operation::Operation;

/// The running operation's two words; the first is 0 when the channel is idle.
pub const SIGNATURE: u64 = 0;
pub const TAG: u64 = 16;
/// Tiles done in the upper half, out of those in the lower.
pub const TILES: u64 = 24;
/// What is [`Awaited`] in the upper half and from whom in the lower, or 0.
pub const WAIT: u64 = 32;
/// The channel's share of the bytes of all operations that it has finished.
pub const MOVED: u64 = 40;
pub const RECORD_BYTES: u64 = 48;
pub const RECORD_WORDS: usize = RECORD_BYTES as usize / 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Awaited {
    /// The peer's arrival at this operation.
    Greeting = 1,
    /// Data, room for data, or a farewell.
    Flag = 2,
    /// A slab, which this rank's other channels hold.
    Slab = 3,
    /// After a failure, the peer's last access to this rank's memory.
    Departure = 4,
}

pub fn wait_word(awaited: Awaited, peer: Rank) -> u64 {
    (awaited as u64) << 32 | u64::from(peer)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Record {
    pub operation: Option<Operation>,
    pub tag: u64,
    /// From 0 to 1, within the present phase.
    pub share_done: f32,
    pub wait: Option<(Awaited, Rank)>,
    pub moved: u64,
}

impl Record {
    /// The words are read one by one while the channel runs, so any of them may be nonsense.
    pub fn decode([kind, count, tag, tiles, wait, moved]: [u64; RECORD_WORDS], ranks: u32) -> Self {
        let kinds = [Awaited::Greeting, Awaited::Flag, Awaited::Slab, Awaited::Departure];
        let awaited = kinds.into_iter().find(|&awaited| awaited as u64 == wait >> 32);
        let operation = Operation::from_signature([kind, count]);
        Self {
            operation: operation.filter(|operation| operation.validate(ranks).is_ok()),
            tag,
            share_done: ((tiles >> 32) as f32 / (tiles as u32).max(1) as f32).min(1.0),
            wait: awaited.zip(Some(wait as Rank).filter(|&peer| peer < ranks)),
            moved,
        }
    }
}
