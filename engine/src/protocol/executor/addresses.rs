//! Where the running channel's buffers and signalling words are.

use ringwright_types::{Address, Rank};

use super::{ChannelExecutor, PeerConn};
use crate::plan::{BufferKind, BufferRef, Semaphore};
use crate::protocol::dev_comm::PeerAddrs;
use crate::protocol::layout::{IN_POOL, PadSet, SEMAPHORES};

impl ChannelExecutor {
    /// Where this rank sees an operand of the current op.
    pub fn address(&self, buffer: &BufferRef) -> Address {
        let is_own = buffer.rank == self.dev_comm.rank;
        let start = match buffer.kind {
            BufferKind::Input if is_own => self.work.input,
            BufferKind::Output if is_own => self.work.output,
            BufferKind::Scratch if is_own => self.scratch_of(buffer.rank, self.scratch_word()),
            BufferKind::Input => self.conn(buffer.rank).addresses[0],
            BufferKind::Output => self.conn(buffer.rank).addresses[1],
            BufferKind::Scratch => {
                self.scratch_of(buffer.rank, self.conn(buffer.rank).addresses[0])
            }
            BufferKind::LlBuffer { sender } => {
                let sequence = self.conn(if is_own { sender } else { buffer.rank }).sequence;
                let layout = &self.dev_comm.layout;
                let offset = layout.ll_buffer(self.channel, sender, buffer.rank, sequence);
                self.peer(buffer.rank).comm_buffer + offset
            }
        };
        start + buffer.offset
    }

    /// `word` names the scratch buffer as a handshake does.
    fn scratch_of(&self, rank: Rank, word: u64) -> Address {
        if word & IN_POOL != 0 {
            self.pools.addresses[rank as usize] + (word & !IN_POOL)
        } else {
            self.peer(rank).comm_buffer + word
        }
    }

    fn conn(&self, rank: Rank) -> &PeerConn {
        let index = self.conns.binary_search_by_key(&rank, |conn| conn.rank);
        &self.conns[index.expect("a plan shakes hands with every rank that it accesses")]
    }

    pub(super) fn peer(&self, rank: Rank) -> PeerAddrs {
        self.dev_comm.peers[rank as usize]
    }

    pub(super) fn own_buffer(&self) -> Address {
        self.dev_comm.own().comm_buffer
    }

    pub(super) fn pad_set(&self) -> PadSet {
        self.work.execution_plan.pad_set
    }

    /// The index of the signal pad in which this rank hears from `peer`.
    fn own_pad_index(&self, peer: Rank) -> u64 {
        self.dev_comm.layout.signal_pad_index(self.pad_set(), self.channel, peer)
    }

    /// The index of the signal pad in which each peer hears from this rank.
    fn peer_pad_index(&self) -> u64 {
        let set = self.pad_set().opposite();
        self.dev_comm.layout.signal_pad_index(set, self.channel, self.dev_comm.rank)
    }

    pub(super) fn own_sequence(&self, peer: Rank) -> Address {
        self.own_buffer() + self.dev_comm.layout.sequence(self.own_pad_index(peer))
    }

    pub(super) fn peer_sequence(&self, peer: Rank) -> Address {
        self.peer(peer).comm_buffer + self.dev_comm.layout.sequence(self.peer_pad_index())
    }

    pub(super) fn own_pad(&self, peer: Rank) -> Address {
        self.own_buffer() + self.dev_comm.layout.signal_pad(self.own_pad_index(peer))
    }

    pub(super) fn peer_pad(&self, peer: Rank) -> Address {
        self.peer(peer).comm_buffer + self.dev_comm.layout.signal_pad(self.peer_pad_index())
    }

    pub(super) fn own_semaphore(&self, Semaphore { peer, index }: Semaphore) -> Address {
        self.own_pad(peer) + SEMAPHORES + 8 * u64::from(index)
    }

    pub(super) fn peer_semaphore(&self, Semaphore { peer, index }: Semaphore) -> Address {
        self.peer_pad(peer) + SEMAPHORES + 8 * u64::from(index)
    }
}
