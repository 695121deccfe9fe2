//! A failure as one word, which devices can store and pass on.

use ringwright_types::Rank;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
pub enum Cause {
    Mismatch = 1,
    Timeout = 2,
    Aborted = 3,
    Left = 4,
    Died = 5,
    /// The reporter cannot send to the culprit.
    Network = 6,
}

/// From the top, its word holds the cause, the culprit and the reporter. A word of 0 is no failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    pub cause: Cause,
    pub culprit: Rank,
    /// The rank that noticed.
    pub reporter: Rank,
}

impl Failure {
    pub const RANK_BITS: u32 = 28;

    pub fn word(self) -> u64 {
        let cause = (self.cause as u64) << (2 * Self::RANK_BITS);
        let culprit = u64::from(self.culprit) << Self::RANK_BITS;
        cause | culprit | u64::from(self.reporter)
    }

    pub fn from_word(word: u64) -> Option<Self> {
        let rank_mask = (1 << Self::RANK_BITS) - 1;
        Some(Self {
            cause: Cause::from_repr((word >> (2 * Self::RANK_BITS)) as usize)?,
            culprit: (word >> Self::RANK_BITS) as Rank & rank_mask,
            reporter: word as Rank & rank_mask,
        })
    }
}
