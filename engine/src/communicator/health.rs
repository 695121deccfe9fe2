//! A rank's state, as any thread may read it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::holdings::Tenure;
use super::{Identity, Participation};
use crate::arena::status;
use crate::device::{Device, Residence};
use crate::lane::{Cause, Failure};
use crate::launch::Seat;
use crate::operation::Operation;
use crate::progress::{RECORD_WORDS, Record};
use crate::{Error, Rank, Result};

/// Reads a communicator's state and aborts it, from any thread, without waiting for its owner.
pub struct Health {
    pub identity: Identity,
    pub seat: Arc<Seat>,
    /// Why the set-up settled for less than it first tried.
    pub concessions: Vec<String>,
    is_leaked: AtomicBool,
    pub(super) tenure: Option<Arc<Tenure>>,
    /// What the status block says of it. Several threads may change it.
    participation: Mutex<Participation>,
    /// The request of a one-rank communicator, which has no status block.
    aborted_alone: OnceLock<()>,
}

impl Health {
    pub(super) fn new(
        identity: Identity,
        seat: Seat,
        tenure: Option<Arc<Tenure>>,
        concessions: Vec<String>,
    ) -> Arc<Self> {
        let health = Arc::new(Self {
            identity,
            seat: Arc::new(seat),
            concessions,
            is_leaked: AtomicBool::new(false),
            tenure,
            participation: Mutex::default(),
            aborted_alone: OnceLock::new(),
        });
        health.identity.context.register(&health);
        health
    }

    pub(super) fn device(&self) -> &dyn Device {
        &*self.identity.context.device
    }

    /// Notes that the program has lost its handle, and so can never destroy the communicator.
    pub fn mark_leaked(&self) {
        self.is_leaked.store(true, Ordering::Relaxed);
    }

    pub fn is_leaked(&self) -> bool {
        self.is_leaked.load(Ordering::Relaxed)
    }

    /// Whether the devices failed to reach each other, so that host memory is used unasked.
    pub fn has_fallen_back(&self) -> bool {
        self.seat.layout.residence == Residence::Host && self.seat.members.allows_device_pools()
    }

    /// How large messages travel, in words.
    pub fn transport(&self) -> String {
        let Seat { layout, members, network, .. } = &*self.seat;
        let network = network.as_ref().map_or("", |network| network.name());
        let local = match layout.residence {
            _ if layout.ranks == 1 => "nothing",
            _ if layout.over_network => network,
            Residence::Host => "host memory",
            Residence::Device if members.topology.one_process => "device memory",
            Residence::Device => "shared device memory",
        };
        let is_mixed = members.spans_machines() && !layout.over_network;
        let steps = if layout.desk.is_some() { ", in steps" } else { "" };
        if is_mixed { format!("{local} and {network}{steps}") } else { format!("{local}{steps}") }
    }

    /// A record for each of the arena's rows.
    pub fn progress(&self) -> Result<Vec<Record>> {
        let layout = &self.seat.layout;
        if self.seat.peers.is_empty() {
            return Ok(Vec::new());
        }
        let mut words = vec![0; layout.rows() as usize * RECORD_WORDS];
        self.device().read_words(self.seat.own().arena + layout.record(0), &mut words)?;
        Ok(words.as_chunks().0.iter().map(|&words| Record::decode(words, layout.ranks)).collect())
    }

    /// The communicator's first failure. It never clears.
    pub fn status(&self) -> Result<()> {
        if self.seat.peers.is_empty() {
            return self.aborted_alone.get().map_or(Ok(()), |()| Err(Error::Aborted { rank: 0 }));
        }
        self.failure_of(self.seat.rank).map_or(Ok(()), |failure| Err(self.explain(failure)))
    }

    fn status_word(&self, rank: Rank, offset: u64) -> u64 {
        self.device().load_word(self.seat.peers[rank as usize].status + offset)
    }

    pub(super) fn failure_of(&self, rank: Rank) -> Option<Failure> {
        Failure::from_word(self.status_word(rank, status::FAILURE))
            .or_else(|| self.request_of(rank))
    }

    /// What a rank's host has declared, or what has been declared of it after its death.
    pub(super) fn request_of(&self, rank: Rank) -> Option<Failure> {
        Failure::from_word(self.status_word(rank, status::REQUEST))
    }

    pub(super) fn participation_of(&self, rank: Rank) -> Participation {
        Participation::from_word(self.status_word(rank, status::PARTICIPATION))
    }

    /// A rank that has aborted, left or died, whether or not any call has noticed.
    pub fn first_to_go(&self) -> Option<Rank> {
        let mut ranks = 0..self.seat.peers.len() as Rank;
        ranks.find_map(|rank| self.request_of(rank)).map(|failure| failure.culprit)
    }

    /// The tag of the launch in which the failure showed.
    pub fn failed_tag(&self) -> u64 {
        self.seat
            .peers
            .first()
            .map_or(0, |_| self.device().load_word(self.seat.own().status + status::TAG))
    }

    pub(super) fn explain(&self, Failure { cause, culprit, reporter }: Failure) -> Error {
        let call = |index: u64| {
            let words = self.seat.peers[reporter as usize].status + status::SIGNATURES + 16 * index;
            let operation =
                Operation::from_signature([words, words + 8].map(|at| self.device().load_word(at)));
            operation.map_or_else(|| "another operation".into(), |operation| operation.to_string())
        };
        match cause {
            Cause::Mismatch => Error::Mismatch {
                rank: reporter,
                called: call(0),
                peer: culprit,
                peer_called: call(1),
            },
            Cause::Timeout => Error::Timeout {
                rank: culprit,
                waiter: reporter,
                after: self.seat.timeout.unwrap_or_default(),
            },
            Cause::Aborted => Error::Aborted { rank: culprit },
            Cause::Left => Error::Left { rank: culprit },
            Cause::Died => Error::Died { rank: culprit },
            Cause::Network => {
                let cause = self.seat.network.as_ref().and_then(|network| network.error());
                let cause = cause.unwrap_or_else(|| "the network has failed".into());
                Error::Network { rank: reporter, peer: culprit, cause }
            }
        }
    }

    /// Ends this rank's waits, and those of every rank that waits for it.
    pub fn abort(&self) {
        self.declare(Some(Cause::Aborted), |_| {});
    }

    /// Like [`Self::abort`], for a rank that may still split the communicator.
    pub fn revoke(&self) {
        self.declare(Some(Cause::Aborted), |own| own.is_revoked = true);
    }

    pub fn is_revoked(&self) -> bool {
        self.participation.lock().is_revoked
    }

    /// Tells peers that this rank will make no more calls. Its streams are idle, or it has aborted.
    pub fn leave(&self) {
        self.declare(Some(Cause::Left), |own| own.is_destroyed = true);
    }

    /// Tells peers that this rank takes no part in the split with this number.
    pub(super) fn skip(&self, call: u64) {
        self.declare(None, |own| own.last_skipped = own.last_skipped.max(call));
    }

    /// Fails this rank's later calls, and the waits of peers for them, because `culprit` has died.
    pub(super) fn note_death(&self, culprit: Rank) {
        let rank = self.seat.rank;
        if self.failure_of(rank).is_none() {
            let death = Failure { cause: Cause::Died, culprit, reporter: rank };
            self.device().store_word(self.seat.own().status + status::FAILURE, death.word());
            self.announce();
        }
    }

    /// Tells peers, as a closed connection would, that this rank and its lanes are gone.
    pub fn declare_dead(&self) {
        let rank = self.seat.rank;
        if !self.seat.peers.is_empty() {
            let death = Failure { cause: Cause::Died, culprit: rank, reporter: rank };
            self.device().store_word(self.seat.own().status + status::REQUEST, death.word());
            self.announce();
        }
    }

    /// Changes the status block. Only the first cause is kept.
    fn declare(&self, cause: Option<Cause>, change: impl FnOnce(&mut Participation)) {
        let mut participation = self.participation.lock();
        let earlier = *participation;
        change(&mut participation);
        if self.seat.peers.is_empty() {
            if cause.is_some() {
                self.aborted_alone.get_or_init(|| ());
            }
            return;
        }
        let rank = self.seat.rank;
        let block = self.seat.own().status;
        let cause = cause.filter(|_| self.request_of(rank).is_none());
        if cause.is_none() && *participation == earlier {
            return;
        }
        // A peer that sees the abort must already see that it is a revocation.
        self.device().store_word(block + status::PARTICIPATION, participation.word());
        if let Some(cause) = cause {
            let declared = Failure { cause, culprit: rank, reporter: rank };
            self.device().store_word(block + status::REQUEST, declared.word());
        }
        self.announce();
    }

    fn announce(&self) {
        if let Some(network) = &self.seat.network {
            network.announce();
        }
    }
}
