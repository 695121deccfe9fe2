//! Noticing that a rank of an existing communicator will never come to a round that waits for it.
//!
//! A split, shrink, grow, suspend or resume starts with rounds whose hub does not know which
//! process each absent rank is. The ranks do, from the parent's status blocks. They tell the hub,
//! which alone knows whether the rank had posted before it went.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::{Health, Meeting, Rendezvous};
use crate::lane::Cause;
use crate::{Error, Rank};

/// Which management calls a rank may still make on a communicator. Its word only ever grows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Participation {
    /// It has aborted its operations, but may split.
    pub is_revoked: bool,
    pub is_destroyed: bool,
    /// The latest split that it has given up, counted from 1.
    pub last_skipped: u64,
}

impl Participation {
    pub(super) fn word(self) -> u64 {
        self.last_skipped << 2 | u64::from(self.is_destroyed) << 1 | u64::from(self.is_revoked)
    }

    pub(super) fn from_word(word: u64) -> Self {
        Self { is_revoked: word & 1 != 0, is_destroyed: word & 2 != 0, last_skipped: word >> 2 }
    }
}

/// Each kind of call can do without a different set of ranks.
#[derive(Clone, Copy)]
pub(super) enum ParentCall {
    /// With its number. A rank that has failed takes no part, unless it has been revoked.
    Split(u64),
    /// Only a rank that has left or died takes no part.
    Shrink,
    /// A rank that has been revoked takes no part either.
    Grow,
    /// A suspension or a resumption, in which no rank that has failed takes part.
    PoolChange,
}

/// The communicator from which the ranks of a round come.
pub(super) struct Parent {
    pub health: Arc<Health>,
    /// The parent's number for each rank of the round.
    ranks: Vec<Rank>,
    call: ParentCall,
    /// The ranks of the round that the hub has been told of.
    reported: FxHashSet<Rank>,
}

impl Parent {
    pub fn new(health: Arc<Health>, ranks: Vec<Rank>, call: ParentCall) -> Self {
        Self { health, ranks, call, reported: FxHashSet::default() }
    }

    /// For a round of all the communicator's ranks.
    pub fn whole(health: Arc<Health>, call: ParentCall) -> Self {
        let ranks = (0..health.identity.ranks).collect();
        Self::new(health, ranks, call)
    }

    /// Goes on to a round of some of the parent's ranks.
    pub fn narrow(&mut self, ranks: Vec<Rank>) {
        self.ranks = ranks;
        self.reported.clear();
    }

    /// An error of the round, with its ranks numbered as the caller knows them.
    pub fn renumber(&self, error: Error) -> Error {
        error.renumbered(|rank| self.ranks.get(rank as usize).copied().unwrap_or(rank))
    }

    /// Tells the other ranks that this one has given a split up.
    pub fn skip_call(&self) {
        if let ParentCall::Split(call) = self.call {
            self.health.skip(call);
        }
    }

    /// Has `meeting` fail if it waits for a rank that will never come.
    pub fn report_absent(&mut self, rendezvous: &Rendezvous, meeting: Meeting) {
        if self.health.seat.peers.is_empty() {
            return;
        }
        let mut absent = Vec::new();
        for (rank, &parent_rank) in (0..).zip(&self.ranks) {
            if let Some(error) = self.reason_for_absence(rank, parent_rank)
                && self.reported.insert(rank)
            {
                absent.push((rank, error));
            }
        }
        // The hub takes the first report, and a death is the likeliest cause of the others.
        absent.sort_by_key(|(_, error)| !matches!(error, Error::Died { .. }));
        for (rank, error) in absent {
            rendezvous.fail_if_absent(meeting, rank, error);
        }
    }

    fn reason_for_absence(&self, rank: Rank, parent_rank: Rank) -> Option<Error> {
        let health = &self.health;
        let failure = health.failure_of(parent_rank);
        let participation = health.participation_of(parent_rank);
        match health.request_of(parent_rank).map(|request| request.cause) {
            Some(Cause::Died) => return Some(Error::Died { rank }),
            Some(Cause::Left) => return Some(Error::Left { rank }),
            _ if participation.is_destroyed => return Some(Error::Left { rank }),
            _ => {}
        }
        let failed = |failure| Error::PeerFailed { rank, cause: Box::new(health.explain(failure)) };
        match self.call {
            ParentCall::Shrink => None,
            ParentCall::Grow => participation.is_revoked.then_some(Error::Aborted { rank }),
            ParentCall::PoolChange => failure.map(|failure| health.explain(failure)),
            ParentCall::Split(call) => {
                // Ranks revoke one after another, and each revocation fails the calls of the others.
                let may_recover = participation.is_revoked || health.is_revoked();
                let has_skipped = participation.last_skipped >= call;
                let failure = failure.filter(|_| !may_recover).map(failed);
                failure.or(has_skipped.then_some(Error::Aborted { rank }))
            }
        }
    }
}
