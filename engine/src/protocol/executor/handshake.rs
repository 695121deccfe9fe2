//! The exchange that opens a channel.
//!
//! A handshake carries the operation's signature, and the addresses at which the sender may be
//! accessed. Nothing of a rank's but its LL buffers and inboxes is touched before
//! its handshake has arrived.

use super::{ChannelExecutor, PeerConn, SyncMemory, Wait};
use crate::plan::Protocol;
use crate::protocol::failure::{Cause, Failure};
use crate::protocol::layout::{self, HANDSHAKE_WORDS, PEER_ACCESSIBLE, SIGNATURE_MASK, TAG_SHIFT};
use crate::protocol::progress::Awaited;
use crate::protocol::proxy::Command;

/// The bits of a handshake's word that are not its tag.
const PAYLOAD: u64 = (1 << TAG_SHIFT) - 1;

pub(super) struct Handshake {
    signature: [u64; 2],
    peer_accessible: bool,
    addresses: [u64; 2],
}

impl Handshake {
    fn encode(&self) -> [u64; HANDSHAKE_WORDS as usize] {
        let accessible = if self.peer_accessible { PEER_ACCESSIBLE } else { 0 };
        [self.signature[0] | accessible, self.signature[1], self.addresses[0], self.addresses[1]]
    }

    fn decode(words: [u64; HANDSHAKE_WORDS as usize]) -> Self {
        Self {
            signature: [words[0] & SIGNATURE_MASK, words[1]],
            peer_accessible: words[0] & PEER_ACCESSIBLE != 0,
            addresses: [words[2], words[3]],
        }
    }
}

impl PeerConn {
    pub(super) fn tagged(&self, payload: u64) -> u64 {
        layout::handshake_tag(self.sequence) | payload
    }

    /// Whether a word belongs to this operation's handshake.
    pub(super) fn is_current(&self, word: u64) -> bool {
        word & !PAYLOAD == self.tagged(0)
    }
}

impl ChannelExecutor {
    pub(super) fn list_conns(&mut self, memory: &mut impl SyncMemory) {
        let mut conns = std::mem::take(&mut self.conns);
        conns.clear();
        for rank in self.plan().handshake_peers(self.channel, self.work.partner) {
            let sequence = layout::current_sequence(memory.load(self.own_sequence(rank)));
            let is_remote = self.dev_comm.is_remote(rank);
            conns.push(PeerConn { rank, sequence, is_remote, addresses: [0; 2] });
        }
        conns.sort_unstable_by_key(|conn| conn.rank);
        self.conns = conns;
    }

    pub(super) fn send_handshakes(&self, memory: &mut impl SyncMemory) {
        let is_direct = self.plan().protocol == Protocol::Direct;
        for conn in &self.conns {
            let handshake = Handshake {
                signature: self.work.execution_plan.operation.signature(),
                peer_accessible: is_direct && self.work.peer_accessible,
                addresses: if is_direct && !conn.is_remote {
                    self.work.buffers_for(conn.rank)
                } else {
                    [self.scratch_word(), 0]
                },
            };
            if conn.is_remote {
                memory.push(Command::Handshake(self.route(conn), handshake.encode()));
            } else {
                let words = handshake.encode().map(|word| conn.tagged(word));
                memory.send(conn.rank, self.outgoing_handshake(conn), &words);
            }
        }
    }

    /// A receiver sends a handshake for each receive, which shows how far behind it is. One entry
    /// is left for a later send that is not eager, and that does not look.
    pub(super) fn await_inbox(&self, memory: &mut impl SyncMemory) -> Result<(), Wait> {
        let conn = self.conn(self.work.partner);
        let most_ahead = u64::from(self.dev_comm.layout.inbox_entries) - 2;
        if conn.sequence <= most_ahead {
            return Ok(());
        }
        let address = self.own_pad(conn) + layout::handshake_offset(conn.sequence - most_ahead);
        let tag = (memory.load(address) >> TAG_SHIFT) as u8;
        if u64::from((conn.sequence as u8).wrapping_sub(tag)) > most_ahead {
            return Err(Wait { address, peer: conn.rank, awaited: Awaited::Handshake });
        }
        Ok(())
    }

    /// Reads a peer's handshake if all of it has arrived.
    pub(super) fn read_handshake(
        &self,
        memory: &mut impl SyncMemory,
        conn: &PeerConn,
    ) -> Result<Handshake, Wait> {
        let start = self.incoming_handshake(conn);
        let mut words = [0; HANDSHAKE_WORDS as usize];
        for (index, word) in words.iter_mut().enumerate() {
            let address = start + 8 * index as u64;
            let loaded = memory.load(address);
            if !conn.is_current(loaded) {
                return Err(Wait { address, peer: conn.rank, awaited: Awaited::Handshake });
            }
            *word = loaded & PAYLOAD;
        }
        Ok(Handshake::decode(words))
    }

    /// Takes in the handshakes from `self.position` on. A mismatch fails the channel.
    pub(super) fn collect_handshakes(&mut self, memory: &mut impl SyncMemory) -> Result<(), Wait> {
        let expected = self.work.execution_plan.operation.signature();
        let mut first_wait = None;
        // Looking past a missing peer finds a mismatch that would keep that peer away for ever.
        for index in self.position..self.conns.len() {
            let handshake = match self.read_handshake(memory, &self.conns[index]) {
                Ok(handshake) => handshake,
                Err(_) if first_wait.is_some() && !self.checks_all_handshakes => break,
                Err(wait) => {
                    first_wait.get_or_insert(wait);
                    continue;
                }
            };
            if handshake.signature != expected {
                let culprit = self.conns[index].rank;
                let reporter = self.dev_comm.rank;
                let failure = Failure { cause: Cause::Mismatch, culprit, reporter };
                self.fail(memory, failure, Some([expected, handshake.signature]));
                return Ok(());
            }
            self.all_accessible &= handshake.peer_accessible;
            self.any_accessible |= handshake.peer_accessible;
            self.conns[index].addresses = handshake.addresses;
            if first_wait.is_none() {
                self.position += 1;
            }
        }
        first_wait.map_or(Ok(()), Err)
    }

    /// Publishes this operation's sequence numbers. They tell the peers that this rank accesses
    /// their memory no more.
    pub(super) fn commit_sequence(&self, memory: &mut impl SyncMemory) {
        for conn in &self.conns {
            memory.store(self.own_sequence(conn.rank), layout::closed(conn.sequence));
        }
    }
}
