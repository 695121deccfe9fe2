//! Ending a channel after a failure: finding it, passing it on, and waiting for peers to let go.

use std::time::Duration;

use ringwright_types::Rank;

use super::{ChannelExecutor, ExecutorState, SyncMemory, Wait};
use crate::plan::{Control, PUT_DONE};
use crate::protocol::failure::{Cause, Failure};
use crate::protocol::layout::{self, status};
use crate::protocol::progress::Awaited;
use crate::protocol::proxy::Command;

/// How long a failed channel waits for a peer in another process to let go of its memory.
const QUIESCE_DEADLINE: Duration = Duration::from_secs(5);

/// This rank's signature and the peer's, after a mismatch.
type Signatures = [[u64; 2]; 2];

impl ChannelExecutor {
    /// Looks for a reason to stop waiting: a failure here or at the peer, or the deadline.
    /// Returns whether the channel has failed, and so should be polled.
    pub fn handle_long_wait(
        &mut self,
        memory: &mut impl SyncMemory,
        wait: Wait,
        waited: Duration,
    ) -> bool {
        if self.state == ExecutorState::Quiesce {
            // A process that is stopped neither leaves nor dies. The scratch then stays claimed.
            let gives_up =
                waited >= QUIESCE_DEADLINE && self.dev_comm.comm_topology.has_bootstrap();
            if gives_up {
                self.state = ExecutorState::Finished;
            }
            return gives_up;
        }
        self.record_long_wait(memory, wait);
        let mut declared = self.own_failure(memory);
        if !self.waits_for_proxy() {
            declared = declared.or_else(|| self.failure_of(memory, wait.peer));
        }
        if declared.is_none()
            && self.state == ExecutorState::Control(Control::AwaitHandshakes)
            && let Some(failure) = self.failure_of_missing_peer(memory)
        {
            self.fail(memory, failure, None);
            return true;
        }
        self.checks_all_handshakes = true;
        let Some(failure) = declared.or_else(|| self.timeout(wait, waited)) else { return false };
        // A peer may have sent what is awaited just before it left.
        if matches!(failure.cause, Cause::Left | Cause::Died)
            && !self.is_still_blocked(memory, wait)
        {
            return false;
        }
        self.fail(memory, failure, None);
        true
    }

    /// The proxy finishes a put even if its peer has left or died, which may be after its arrival.
    fn waits_for_proxy(&self) -> bool {
        self.actions.waits.get(self.position).is_some_and(|wait| wait.index == PUT_DONE)
    }

    fn timeout(&self, wait: Wait, waited: Duration) -> Option<Failure> {
        // A wait for scratch ends when the channel that holds it does, and that one names a rank.
        let is_late = wait.awaited != Awaited::Scratch
            && waited >= wait.awaited.limit(self.dev_comm.timeout?);
        let reporter = self.dev_comm.rank;
        is_late.then_some(Failure { cause: Cause::Timeout, culprit: wait.peer, reporter })
    }

    /// What another channel, a peer or this rank's host has declared.
    fn own_failure(&self, memory: &mut impl SyncMemory) -> Option<Failure> {
        let request = self.dev_comm.own().status + status::REQUEST;
        self.passed_failure(memory).or_else(|| Failure::from_word(memory.load(request)))
    }

    /// What another channel or a peer has passed on.
    pub(super) fn passed_failure(&self, memory: &mut impl SyncMemory) -> Option<Failure> {
        let own = self.dev_comm.own();
        let mut word = memory.load(own.comm_buffer + layout::FAILURE);
        if word == 0 && own.net_buffer != 0 {
            word = memory.load(own.net_buffer + layout::NET_FAILURE);
        }
        Failure::from_word(word)
    }

    /// What a rank's status block says has gone wrong.
    fn failure_of(&self, memory: &mut impl SyncMemory, rank: Rank) -> Option<Failure> {
        let block = self.peer(rank).status;
        let words = [block + status::FAILURE, block + status::REQUEST];
        words.into_iter().find_map(|word| Failure::from_word(memory.load(word)))
    }

    /// The failure of a peer whose handshake is missing, which may not be the first that is late.
    fn failure_of_missing_peer(&self, memory: &mut impl SyncMemory) -> Option<Failure> {
        self.conns[self.position..].iter().find_map(|conn| {
            let failure = self.failure_of(memory, conn.rank)?;
            self.read_handshake(memory, conn).is_err().then_some(failure)
        })
    }

    fn is_still_blocked(&mut self, memory: &mut impl SyncMemory, wait: Wait) -> bool {
        match self.state {
            ExecutorState::Control(Control::AwaitHandshakes) => {
                self.collect_handshakes(memory) == Err(wait)
            }
            ExecutorState::Control(Control::AwaitInbox) => self.await_inbox(memory).is_err(),
            ExecutorState::AwaitSemaphores | ExecutorState::Flush => {
                self.await_semaphores(memory) == Err(wait)
            }
            // A scratch wait is local, so a peer's exit cannot satisfy it.
            _ => true,
        }
    }

    /// Ends a channel whose reduce-copies the device could not carry out. Poll it until it has
    /// finished.
    pub fn abort(&mut self, memory: &mut impl SyncMemory) {
        if self.dev_comm.peers.is_empty() {
            return self.enter(ExecutorState::Finished);
        }
        let rank = self.dev_comm.rank;
        self.fail(memory, Failure { cause: Cause::Aborted, culprit: rank, reporter: rank }, None);
    }

    pub(super) fn fail(
        &mut self,
        memory: &mut impl SyncMemory,
        failure: Failure,
        signatures: Option<Signatures>,
    ) {
        let first_failure = self.record_failure(memory, failure, signatures);
        self.pass_failure(memory, first_failure);
        self.commit_sequence(memory);
        memory.fence();
        self.enter(ExecutorState::Quiesce);
    }

    /// Keeps the failure unless the communicator has an earlier one. Returns the first one's word.
    fn record_failure(
        &self,
        memory: &mut impl SyncMemory,
        failure: Failure,
        signatures: Option<Signatures>,
    ) -> u64 {
        let own = self.dev_comm.own();
        let earlier = memory.update(own.comm_buffer + layout::FAILURE, set_if_zero(failure.word()));
        let first_failure = if earlier == 0 { failure.word() } else { earlier };
        if memory.load(own.status + status::FAILURE) != 0 {
            return first_failure;
        }
        if let Some(signatures) = signatures
            && earlier == 0
        {
            for (index, &word) in (0..).zip(signatures.as_flattened()) {
                memory.store(own.status + status::SIGNATURES + 8 * index, word);
            }
        }
        memory.store(own.status + status::TAG, self.tag);
        memory.store(own.status + status::FAILURE, first_failure);

        first_failure
    }

    /// Tells each local peer of the call, and has the proxy tell all remote ranks.
    fn pass_failure(&self, memory: &mut impl SyncMemory, failure_word: u64) {
        for conn in self.conns.iter().filter(|conn| !conn.is_remote) {
            let their_failure = self.peer(conn.rank).comm_buffer + layout::FAILURE;
            memory.update(their_failure, set_if_zero(failure_word));
        }
        if self.dev_comm.layout.resources.network.is_some() {
            memory.push(Command::Revoke { failure: failure_word });
        }
    }

    /// Waits for the peers that opened the operation before they could see the failure, and for
    /// the proxy. Without this rank's handshake, none of them can be using its memory.
    pub(super) fn quiesce(&mut self, memory: &mut impl SyncMemory) -> Result<(), Wait> {
        if !self.has_sent_handshakes {
            return Ok(());
        }
        while let Some(conn) = self.conns.get(self.position) {
            let (address, is_busy) = if conn.is_remote {
                let address = self.dev_comm.own().net_buffer + layout::NET_QUIESCED;
                (address, memory.load(address) == 0)
            } else {
                let address = self.peer_sequence(conn.rank);
                let request = memory.load(self.peer(conn.rank).status + status::REQUEST);
                let is_dead = Failure::from_word(request).is_some_and(|f| f.cause == Cause::Died);
                (address, !is_dead && memory.load(address) == layout::opened(conn.sequence))
            };
            if is_busy {
                return Err(Wait { address, peer: conn.rank, awaited: Awaited::Quiesce });
            }
            self.position += 1;
        }
        Ok(())
    }
}

fn set_if_zero(value: u64) -> impl Fn(u64) -> u64 {
    move |old| if old == 0 { value } else { old }
}
