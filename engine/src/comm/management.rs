//! The calls in which ranks' hosts take rounds again: split, shrink, grow, suspend and resume.

use std::sync::Arc;
use std::time::Duration;

use ringwright_types::{Rank, Result, require};

use super::communicator::Communicator;
use super::init::CommInit;
use super::init_args::{Derivation, InitArgs};
use super::parent::{Parent, ParentCall};
use super::split::SplitChoice;
use super::suspension::PoolChange;
use crate::bootstrap::Rendezvous;
use crate::config::CommOptions;
use crate::protocol::Cause;

impl Communicator {
    /// Starts a communicator for each colour, ranked by key and then by rank here.
    pub fn split(
        &mut self,
        name: &str,
        colour: Option<u32>,
        key: i64,
        options: CommOptions,
        now: Duration,
    ) -> Result<CommInit> {
        self.calls.splits += 1;
        let call = self.calls.splits;
        if !self.status.is_revoked() {
            self.status.check().inspect_err(|_| self.status.skip(call))?;
        }
        let args = InitArgs { name: name.into(), options, ..self.init_args.clone() };
        CommInit::split(args, self.status.clone(), call, SplitChoice { colour, key }, now)
    }

    /// Starts a communicator of all ranks but `excluded`, which take no part. It also works after a
    /// failure. All the others call it with the same ranks.
    pub fn shrink(
        &mut self,
        excluded: &[Rank],
        options: CommOptions,
        now: Duration,
    ) -> Result<CommInit> {
        let InitArgs { rank, ranks, .. } = self.init_args;
        let mut excluded = excluded.to_vec();
        excluded.sort_unstable();
        excluded.dedup();
        require!(!excluded.contains(&rank), "rank {rank} cannot shrink itself away");
        if let Some(&last) = excluded.last() {
            require!(last < ranks, "rank {last} is not one of the {ranks} ranks");
        }
        // A peer may be in a call that needs the dead rank, and be waiting for this one.
        let is_dead = |rank: &Rank| {
            self.status.request_of(*rank).is_some_and(|request| request.cause == Cause::Died)
        };
        if let Some(dead) = excluded.iter().copied().find(is_dead) {
            self.status.note_death(dead);
        }
        let count = self.calls.shrinks.entry(excluded.clone()).or_default();
        *count += 1;
        let survivors: Vec<Rank> =
            (0..ranks).filter(|rank| excluded.binary_search(rank).is_err()).collect();
        let root = self.status.dev_comm.comm_topology.address_of(survivors[0]);
        let args = InitArgs {
            rendezvous: self.init_args.rendezvous.rooted_at(root)?,
            id: self.init_args.child_id(Derivation::Shrink { call: *count, excluded: &excluded }),
            rank: survivors.partition_point(|&survivor| survivor < rank) as Rank,
            ranks: survivors.len() as u32,
            options,
            ..self.init_args.clone()
        };
        let parent = Parent::new(self.status.clone(), survivors, ParentCall::Shrink);
        CommInit::start(args, Some(parent), now)
    }

    /// The id of the communicator that the next [`Self::grow`] makes. It is the same on every rank.
    pub fn grown_id(&self) -> u128 {
        self.init_args.child_id(Derivation::Grow { call: self.calls.grows })
    }

    /// Starts a communicator of `ranks` ranks, in which this one's keep their numbers. The new ranks
    /// join [`Self::grown_id`] at `rendezvous`.
    pub fn grow(
        &mut self,
        rendezvous: Arc<Rendezvous>,
        ranks: u32,
        options: CommOptions,
        now: Duration,
    ) -> Result<CommInit> {
        require!(ranks > self.ranks(), "{} ranks cannot grow to {ranks}", self.ranks());
        require!(!self.status.is_revoked(), "a revoked communicator cannot grow");
        let id = self.grown_id();
        self.calls.grows += 1;
        let args = InitArgs { rendezvous, id, ranks, options, ..self.init_args.clone() };
        let parent = Parent::whole(self.status.clone(), ParentCall::Grow);
        CommInit::start(args, Some(parent), now)
    }

    fn new_pool_change(&mut self, now: Duration) -> Result<PoolChange> {
        self.status.check()?;
        self.calls.pool_changes += 1;
        let rendezvous = self.init_args.rendezvous.clone();
        Ok(PoolChange::new(self.status.clone(), rendezvous, self.calls.pool_changes, now))
    }

    /// Starts to give the pools back. This rank's calls must have finished.
    pub fn suspend(&mut self, now: Duration) -> Result<PoolChange> {
        self.new_pool_change(now)?.suspend()
    }

    /// Starts to undo [`Self::suspend`].
    pub fn resume(&mut self, now: Duration) -> Result<PoolChange> {
        self.new_pool_change(now)?.resume()
    }
}
