// What a block does after a failure, so that neither it nor its peers use memory that is freed.
#pragma once
#include "handshake.cuh"

// A failed block gives up on a peer that neither finishes nor fails within this time.
constexpr u64 QUIESCE_DEADLINE_NS = 5000000000;
// Peers send handshakes without a fence. This is how long one is given to become visible.
constexpr u64 HANDSHAKE_LANDING_NS = 1000000;

INLINE void pass_failure(u64 comm_buffer, u64 failure) {
  if (load_relaxed(comm_buffer + COMM_FAILURE) == 0) {
    store_relaxed(comm_buffer + COMM_FAILURE, failure);
  }
}

// Records the communicator's first failure where the host and the peers see it, and returns it.
INLINE u64 publish_failure() {
  const DevComm& comm = block_state.comm;
  u64 earlier = atomicCAS((u64*)(comm.buffer + COMM_FAILURE), 0, block_state.failure);
  u64 failure = earlier != 0 ? earlier : block_state.failure;
  if (earlier == 0 && cause_of(failure) == MISMATCH && reporter_of(failure) == comm.rank) {
    // Only the middle two of the four words are aligned for a pair.
    u64 signatures = comm.status + STATUS_SIGNATURES;
    store_pair(signatures + 8, block_state.signature[1], block_state.peer_signature[0]);
    store_relaxed(signatures, block_state.signature[0]);
    store_relaxed(signatures + 24, block_state.peer_signature[1]);
  }
  if (load_relaxed(comm.status + STATUS_FAILURE) == 0) {
    store_relaxed(comm.status + STATUS_TAG, comm.tag);
    store_release(comm.status + STATUS_FAILURE, failure);
  }
  return failure;
}

// Takes this rank's handshake back, so that a peer which has not read it never starts.
INLINE void revoke_handshake(const Channel& channel, u32 peer) {
  u64 comm_buffer = peer_field(channel.comm, peer, PEER_COMM_BUFFER);
  u64 sequence = channel.sequence(peer);
  pass_failure(comm_buffer, block_state.failure);
  store_relaxed(handshake_in(channel.peer_pad(comm_buffer), sequence),
                (sequence << TAG_SHIFT) | REVOKED);
  store_release(channel.sequence_address(peer), sequence);
}

// Waits until a peer that has entered the operation has left it. Returns false at the deadline.
INLINE bool quiesce(const Channel& channel, u32 peer, u64 start) {
  const DevComm& comm = channel.comm;
  u64 sequence = channel.sequence(peer) - 1;
  if (!is_current(load_relaxed(handshake_in(channel.own_pad(peer), sequence)), sequence)) {
    return true;
  }
  if (cause_of(load_relaxed(peer_field(comm, peer, PEER_STATUS) + STATUS_REQUEST)) == DIED) {
    return true;
  }
  u64 peer_sequence =
      peer_field(comm, peer, PEER_COMM_BUFFER) + comm.sequences + 8 * channel.peer_pad_index();
  while (load_acquire(peer_sequence) < sequence) {
    if (nanoseconds() - start > QUIESCE_DEADLINE_NS) {
      return false;
    }
    back_off();
  }
  return true;
}

// Ends a failed channel. Returns whether all peers have stopped using this rank's memory.
OUTLINED bool abort_channel(u32 own_row, u32 peer_row, const PeerSets peers) {
  const DevComm& comm = block_state.comm;
  const Channel channel = {comm, own_row, peer_row};
  if (threadIdx.x == 0) {
    block_state.failure = publish_failure();
  }
  __syncthreads();
  peers.each(comm.rank, [&](u32 peer) { revoke_handshake(channel, peer); });
  u64 start = nanoseconds();
  while (peers.count != 0 && nanoseconds() - start < HANDSHAKE_LANDING_NS) {
    back_off();
  }
  bool is_peer_running = false;
  peers.each(comm.rank, [&](u32 peer) { is_peer_running |= !quiesce(channel, peer, start); });
  return !__syncthreads_or(is_peer_running);
}
