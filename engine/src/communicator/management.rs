//! The calls in which ranks' hosts meet again: split, shrink, grow, suspend and resume.

use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::parent::{Parent, ParentCall};
use super::{Communicator, Identity, Options, PoolChange, Rendezvous, Setup};
use crate::device::Residence;
use crate::lane::Cause;
use crate::{Rank, Result, require};

/// How often this rank has made each kind of call. Ranks that make a call together agree on it.
#[derive(Default)]
pub(super) struct Counts {
    splits: u64,
    pool_changes: u64,
    /// By their excluded ranks, which make no call and so keep no count.
    shrinks: FxHashMap<Vec<Rank>, u64>,
    grows: u64,
}

impl Communicator {
    /// Starts a communicator for each colour, ranked by key and then by rank here.
    pub fn split(
        &mut self,
        name: &str,
        colour: Option<u32>,
        key: i64,
        options: Options,
        now: Duration,
    ) -> Result<Setup> {
        self.calls.splits += 1;
        let call = self.calls.splits;
        if !self.health.is_revoked() {
            self.health.status().inspect_err(|_| self.health.skip(call))?;
        }
        let identity = Identity { name: name.into(), options, ..self.health.identity.clone() };
        Setup::split(identity, self.health.clone(), call, (colour, key), now)
    }

    /// Starts a communicator of all ranks but `excluded`, which take no part. It also works after a
    /// failure. All the others call it with the same ranks.
    pub fn shrink(&mut self, excluded: &[Rank], options: Options, now: Duration) -> Result<Setup> {
        let parent = &self.health.identity;
        let Identity { rank, ranks, .. } = *parent;
        let mut excluded = excluded.to_vec();
        excluded.sort_unstable();
        excluded.dedup();
        require!(!excluded.contains(&rank), "rank {rank} cannot shrink itself away");
        if let Some(last) = excluded.last() {
            require!(*last < ranks, "rank {last} is not one of the {ranks} ranks");
        }
        // A peer may be in a call that needs the dead rank, and be waiting for this one.
        let is_dead = |&&gone: &&Rank| {
            self.health.request_of(gone).is_some_and(|request| request.cause == Cause::Died)
        };
        if let Some(&dead) = excluded.iter().find(is_dead) {
            self.health.note_death(dead);
        }
        let count = self.calls.shrinks.entry(excluded.clone()).or_default();
        *count += 1;
        let survivors: Vec<Rank> =
            (0..ranks).filter(|rank| excluded.binary_search(rank).is_err()).collect();
        let child = Identity {
            rendezvous: parent.rendezvous.towards(self.members.address_of(survivors[0]))?,
            id: parent.child_id(("shrink", *count, &excluded)),
            rank: survivors.partition_point(|&survivor| survivor < rank) as Rank,
            ranks: survivors.len() as u32,
            options,
            ..parent.clone()
        };
        Setup::start(
            child,
            Some(Parent::new(self.health.clone(), survivors, ParentCall::Shrink)),
            now,
        )
    }

    /// The id of the communicator that the next [`Self::grow`] makes. It is the same on every rank.
    pub fn grown_id(&self) -> u128 {
        self.health.identity.child_id(("grow", self.calls.grows))
    }

    /// Starts a communicator of `ranks` ranks, in which this one's keep their numbers. The new ranks
    /// join [`Self::grown_id`] at `rendezvous`.
    pub fn grow(
        &mut self,
        rendezvous: Arc<Rendezvous>,
        ranks: u32,
        options: Options,
        now: Duration,
    ) -> Result<Setup> {
        require!(ranks > self.ranks(), "{} ranks cannot grow to {ranks}", self.ranks());
        require!(!self.health.is_revoked(), "a revoked communicator cannot grow");
        let id = self.grown_id();
        self.calls.grows += 1;
        let child = Identity { rendezvous, id, ranks, options, ..self.health.identity.clone() };
        Setup::start(child, Some(Parent::whole(self.health.clone(), ParentCall::Grow)), now)
    }

    fn count_pool_change(&mut self) -> Result<u64> {
        self.health.status()?;
        self.calls.pool_changes += 1;
        Ok(self.calls.pool_changes)
    }

    /// Starts to give the pools back. This rank's launches must have finished.
    pub fn suspend(&mut self, now: Duration) -> Result<PoolChange> {
        let call = self.count_pool_change()?;
        PoolChange::suspend(&self.health, call, now)
    }

    /// Starts to undo [`Self::suspend`].
    pub fn resume(&mut self, now: Duration) -> Result<PoolChange> {
        let call = self.count_pool_change()?;
        PoolChange::resume(&self.health, call, now)
    }

    /// The device memory of this rank's pool, which the device's other communicators may hold too.
    pub fn pool_bytes(&self) -> u64 {
        match &self.health.tenure {
            Some(tenure) if self.seat.layout.residence == Residence::Device => {
                let pool = tenure.pool_range();
                pool.end - pool.start
            }
            _ => 0,
        }
    }
}
