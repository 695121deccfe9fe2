//! The record that each channel keeps of itself in its comm buffer. The host can read it at any
//! time, and after a failure it stays as the failure left it.

use std::time::Duration;

use ringwright_types::Rank;
use ringwright_types::operation::Operation;

/// The running operation's two words. The first is 0 when the channel is idle.
pub const SIGNATURE: u64 = 0;
pub const TAG: u64 = 16;
/// The upper half counts the chunks that are done, and the lower half all of them.
pub const CHUNKS: u64 = 24;
/// The upper half says what is [`Awaited`] and the lower half from whom. It is 0 without a wait.
pub const WAIT: u64 = 32;
/// The channel's share of the bytes of all operations that it has finished.
pub const MOVED: u64 = 40;
pub const RECORD_BYTES: u64 = 48;
pub const RECORD_WORDS: usize = RECORD_BYTES as usize / 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
pub enum Awaited {
    /// The peer has not arrived at this operation.
    Handshake = 1,
    /// The peer has yet to signal data, a credit, or its exit barrier.
    Semaphore = 2,
    /// This rank's other channels hold all scratch buffers.
    Scratch = 3,
    /// After a failure, the peer may still be accessing this rank's memory.
    Quiesce = 4,
}

impl Awaited {
    /// How long such a wait may last. A peer that has arrived may itself wait for one that has not,
    /// so it gets a little longer to name that one.
    pub fn limit(self, timeout: Duration) -> Duration {
        const MOST_GRACE: Duration = Duration::from_secs(1);
        match self {
            Self::Semaphore => timeout.saturating_add((timeout / 2).min(MOST_GRACE)),
            _ => timeout,
        }
    }
}

pub fn wait_word(awaited: Awaited, peer: Rank) -> u64 {
    (awaited as u64) << 32 | u64::from(peer)
}

pub fn chunks_word(done: u64, all: u64) -> u64 {
    done << 32 | all
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ProgressRecord {
    pub operation: Option<Operation>,
    pub tag: u64,
    /// From 0 to 1, within the present stage.
    pub share_done: f32,
    pub wait: Option<(Awaited, Rank)>,
    pub moved: u64,
}

impl ProgressRecord {
    /// The words are read one by one while the channel runs, so any of them may be nonsense.
    pub fn decode(words: [u64; RECORD_WORDS], ranks: u32) -> Self {
        let [kind, count, tag, chunks, wait, moved] = words;
        let operation = Operation::from_signature([kind, count]);
        let chunks_done = (chunks >> 32) as f32;
        let all_chunks = (chunks as u32).max(1) as f32;
        let peer = wait as Rank;
        let wait = match Awaited::from_repr((wait >> 32) as usize) {
            Some(awaited) if peer < ranks => Some((awaited, peer)),
            _ => None,
        };
        Self {
            operation: operation.filter(|operation| operation.validate(ranks).is_ok()),
            tag,
            share_done: (chunks_done / all_chunks).min(1.0),
            wait,
            moved,
        }
    }
}
