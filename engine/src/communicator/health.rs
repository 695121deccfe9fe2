//! A rank's state, as any thread may read it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use super::Identity;
use super::holdings::Tenure;
use crate::arena::status;
use crate::config::Transport;
use crate::device::{Device, Residence};
use crate::lane::{Cause, Failure};
use crate::launch::Seat;
use crate::operation::Operation;
use crate::progress::{RECORD_WORDS, Record};
use crate::{Error, Result};

/// Reads a communicator's state and aborts it, from any thread, without waiting for its owner.
pub struct Health {
    pub identity: Identity,
    pub seat: Arc<Seat>,
    /// Why the set-up settled for less than it first tried.
    pub concessions: Vec<String>,
    is_leaked: AtomicBool,
    _tenure: Option<Arc<Tenure>>,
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
        let (seat, is_leaked, aborted_alone) = (seat.into(), false.into(), OnceLock::new());
        let health =
            Self { identity, seat, concessions, is_leaked, _tenure: tenure, aborted_alone };
        let health = Arc::new(health);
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
        self.seat.layout.residence == Residence::Host
            && !self.seat.members.needs_host_pools()
            && matches!(self.seat.members.settings.transport, Transport::Auto | Transport::Staged)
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
        let word = |offset| self.device().load_word(self.seat.own().status + offset);
        let failure = [status::FAILURE, status::REQUEST]
            .into_iter()
            .find_map(|at| Failure::from_word(word(at)));
        failure.map_or(Ok(()), |failure| Err(self.explain(failure)))
    }

    /// A rank that has aborted, left or died, whether or not any call has noticed.
    pub fn first_to_go(&self) -> Option<crate::Rank> {
        let mut words = self.seat.peers.iter().map(|peer| peer.status + status::REQUEST);
        words.find_map(|at| Some(Failure::from_word(self.device().load_word(at))?.culprit))
    }

    /// The tag of the launch in which the failure showed.
    pub fn failed_tag(&self) -> u64 {
        self.seat
            .peers
            .first()
            .map_or(0, |_| self.device().load_word(self.seat.own().status + status::TAG))
    }

    fn explain(&self, Failure { cause, culprit, reporter }: Failure) -> Error {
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
        }
    }

    /// Ends this rank's waits, and those of every rank that waits for it.
    pub fn abort(&self) {
        self.declare(Cause::Aborted);
    }

    /// Tells peers that this rank, whose streams are idle, will make no more calls.
    pub fn leave(&self) {
        self.declare(Cause::Left);
    }

    /// Tells peers, as a closed connection would, that this rank and its lanes are gone.
    pub fn declare_dead(&self) {
        let rank = self.seat.rank;
        if !self.seat.peers.is_empty() {
            let death = Failure { cause: Cause::Died, culprit: rank, reporter: rank };
            self.device().store_word(self.seat.own().status + status::REQUEST, death.word());
            self.seat.network.iter().for_each(|network| network.announce(death));
        }
    }

    fn declare(&self, cause: Cause) {
        let (rank, request) = (self.seat.rank, self.seat.own().status + status::REQUEST);
        if self.seat.peers.is_empty() {
            self.aborted_alone.get_or_init(|| ());
        } else if self.device().load_word(request) == 0 {
            let declared = Failure { cause, culprit: rank, reporter: rank };
            self.device().store_word(request, declared.word());
            self.seat.network.iter().for_each(|network| network.announce(declared));
        }
    }
}
