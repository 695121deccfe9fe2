//! A failure as one word, which devices can store and pass on.

use crate::Rank;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Mismatch = 1,
    Timeout = 2,
    Aborted = 3,
    Left = 4,
    Died = 5,
    /// The reporter cannot send to the culprit.
    Network = 6,
}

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
        let ranks = u64::from(self.culprit) << Self::RANK_BITS | u64::from(self.reporter);
        (self.cause as u64) << (2 * Self::RANK_BITS) | ranks
    }

    pub fn from_word(word: u64) -> Option<Self> {
        use Cause::{Aborted, Died, Left, Mismatch, Network, Timeout};
        let causes = [Mismatch, Timeout, Aborted, Left, Died, Network];
        let rank =
            |field: u32| (word >> (field * Self::RANK_BITS)) as Rank % (1 << Self::RANK_BITS);
        let cause =
            causes.into_iter().find(|&cause| cause as u64 == word >> (2 * Self::RANK_BITS))?;
        Some(Self { cause, culprit: rank(1), reporter: rank(0) })
    }
}
