//! The rules of one round, which hold within a process and over a network alike.

use std::collections::VecDeque;

use ringwright_types::{Error, Rank, Result, require};
use serde::{Deserialize, Serialize};

/// Names one all-gather.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RoundId {
    /// The communicator's id.
    pub comm: u128,
    pub number: u64,
}

impl RoundId {
    /// The round in which a new communicator's ranks exchange their `PeerInfo`.
    pub fn first(comm: u128) -> Self {
        Self { comm, number: 0 }
    }

    pub fn next(self) -> Self {
        Self { number: self.number + 1, ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RankAndSize {
    pub rank: Rank,
    pub ranks: u32,
}

/// The latest rounds that have failed, so that a rank which comes late gets the same error.
#[derive(Default)]
pub struct FailedRounds(VecDeque<(RoundId, Error)>);

impl FailedRounds {
    const CAPACITY: usize = 1024;

    /// Only a round's first error is kept.
    pub fn insert(&mut self, round: RoundId, error: Error) {
        if self.get(round).is_none() {
            self.0.truncate(Self::CAPACITY - 1);
            self.0.push_front((round, error));
        }
    }

    pub fn get(&self, round: RoundId) -> Option<&Error> {
        self.0.iter().find(|(failed, _)| *failed == round).map(|(_, error)| error)
    }

    /// Forgets every round of a communicator.
    pub fn remove(&mut self, comm: u128) {
        self.0.retain(|(failed, _)| failed.comm != comm);
    }
}

/// Checks a rank's claim against the round that earlier ranks have opened.
pub fn check_claim(rank: Rank, ranks: u32, expected: usize, is_taken: bool) -> Result<()> {
    require!(
        expected == ranks as usize,
        "rank {rank} expects {ranks} ranks, another rank {expected}"
    );
    require!(!is_taken, "two members both claim to be rank {rank}");
    Ok(())
}

/// Turns the ranks' results into one that is the same for all: every value, or the first error.
pub fn agree<T>(results: Vec<Result<T>>) -> Result<Vec<T>> {
    let attribute = |(rank, result): (Rank, Result<T>)| {
        result.map_err(|cause| Error::PeerFailed { rank, cause: Box::new(cause) })
    };
    (0..).zip(results).map(attribute).collect()
}
