// Which peers a channel has, and where their words are in the comm buffers.
#pragma once
#include "abi.h"

// The words in a rank's entry of the comm buffer's table of peers.
enum PeerField { PEER_COMM_BUFFER = 0, PEER_POOL = 8, PEER_STATUS = 16, RANK_AT_POSITION = 32 };

INLINE u64 peer_field(const DevComm& comm, u32 peer, PeerField field) {
  return *(const u64*)(comm.buffer + COMM_PEERS + PEER_BYTES * peer + field);
}

// What a channel's indices depend on, besides its loops.
struct Scope {
  // Its number within its group.
  u32 channel;
  u32 partner;
};

INLINE u32 evaluate(const DevComm& comm, const Index& index, u32 round, u32 member, Scope scope) {
  int level = index.start + index.per_round * (int)round + index.per_member * (int)member +
              index.per_channel * scope.channel;
  if (index.modulus != 0) {
    level %= (int)index.modulus;
    if (level < 0) {
      level += index.modulus;
    }
  }
  if (index.form == LINEAR) {
    return index.base + level;
  }
  if (index.form == PARTNER) {
    return scope.partner;
  }
  if (index.form == ORDERED) {
    return peer_field(comm, index.base + level, RANK_AT_POSITION);
  }
  if (index.form == POWER) {
    return index.base + (1 << level);
  }
  if (index.form == FLIP) {
    return index.base ^ (1 << level);
  }
  return ((index.base >> level) ^ (index.form == OTHER_HALF)) << level;
}

// A peer of the running channel.
struct Peer {
  u32 rank;
  // It is 0 for a remote peer, which is reached only through the proxy.
  u64 comm_buffer;
  // The number of this operation between the two ranks.
  u64 sequence;

  INLINE bool is_remote() const { return comm_buffer == 0; }
};

// A sequence word says which operation a rank has opened or closed with a peer. These follow the
// engine's `protocol::layout`.
INLINE u64 opened_word(u64 sequence) { return 2 * sequence - 1; }
INLINE u64 closed_word(u64 sequence) { return 2 * sequence; }
INLINE u64 current_sequence(u64 sequence_word) { return sequence_word / 2 + 1; }

// One channel's signal pads. The pads form a table, with a row for each channel and a column for
// each peer. A send and its receive are in different rows.
struct Channel {
  const DevComm& comm;
  u32 own_row;
  u32 peer_row;

  INLINE u64 own_pad_index(u32 peer) const { return (u64)own_row * comm.ranks + peer; }
  INLINE u64 peer_pad_index() const { return (u64)peer_row * comm.ranks + comm.rank; }

  // A comm buffer has columns only for local peers.
  INLINE u64 local_pad(u32 row, u32 sender) const {
    return comm.signal_pads +
           SIGNAL_PAD_BYTES * (row * comm.pad_columns + (sender & comm.pad_column_mask));
  }

  // The pad in which this rank hears from `peer`.
  INLINE u64 own_pad(u32 peer) const { return comm.buffer + local_pad(own_row, peer); }

  // The same for a remote peer. It is in host memory, where the proxy can write.
  INLINE u64 net_pad(u32 peer) const {
    return comm.net_buffer + NET_SIGNAL_PADS + SIGNAL_PAD_BYTES * own_pad_index(peer);
  }

  INLINE u64 pad_of(const Peer& peer) const {
    return peer.is_remote() ? net_pad(peer.rank) : own_pad(peer.rank);
  }

  // The pad in which the owner of `comm_buffer` hears from this rank.
  INLINE u64 peer_pad(u64 comm_buffer) const {
    return comm_buffer + local_pad(peer_row, comm.rank);
  }

  // The word that says which operation this rank has opened or closed with `peer`.
  INLINE u64 sequence_address(u32 peer) const {
    return comm.buffer + comm.sequences + 8 * own_pad_index(peer);
  }

  // The number of the operation in progress with `peer`.
  INLINE u64 sequence(u32 peer) const {
    return current_sequence(load_relaxed(sequence_address(peer)));
  }

  INLINE void open_sequence(u32 peer, u64 sequence) const {
    store_relaxed(sequence_address(peer), opened_word(sequence));
  }

  INLINE void commit_sequence(u32 peer, u64 sequence) const {
    store_relaxed(sequence_address(peer), closed_word(sequence));
  }
};

// The ranks with which a channel exchanges handshakes.
struct PeerSets {
  const Peers* sets;
  u32 count;
  Scope scope;

  // Visits each peer on one thread of the block.
  template <class Visit>
  INLINE void each(const DevComm& comm, Visit visit) const {
    u32 member = threadIdx.x;
#pragma unroll 1
    for (u32 set = 0; set < count; set++) {
#pragma unroll 1
      for (; member < sets[set].count; member += blockDim.x) {
        u32 peer = evaluate(comm, sets[set].rank, 0, member, scope);
        if (peer != comm.rank) {
          visit(peer);
        }
      }
      member -= sets[set].count;
    }
  }
};

__shared__ Peers all_ranks;

// The sets of a channel that talks to every rank. They can be read after the block's next barrier.
INLINE PeerSets every_rank(const DevComm& comm) {
  if (threadIdx.x == 0) {
    Index member = {};
    member.per_member = 1;
    member.form = LINEAR;
    all_ranks = {member, comm.ranks};
  }
  return {&all_ranks, 1, 0};
}
