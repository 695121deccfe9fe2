// What a block does after a failure, so that neither it nor its peers use memory that is freed.
#pragma once
#include "handshake.cuh"

// A failed block gives up on a peer that neither finishes nor fails within this time.
constexpr u64 QUIESCE_DEADLINE_NS = 5000000000;

// The memory of a dead peer on another machine may be gone, and an access would end the context.
INLINE bool has_died(const DevComm& comm, u32 peer) {
  return cause_of(load_relaxed(peer_field(comm, peer, PEER_STATUS) + STATUS_REQUEST)) == DIED;
}

// Remote peers hear of it from the proxy.
INLINE void pass_failure(const DevComm& comm, u32 peer, u64 failure) {
  u64 comm_buffer = peer_field(comm, peer, PEER_COMM_BUFFER);
  if (comm_buffer != 0 && !has_died(comm, peer) && load_relaxed(comm_buffer + COMM_FAILURE) == 0) {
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
  if (comm.net_buffer != 0) {
    push_command(command_header(COMMAND_REVOKE, {comm, 0, 0}, 0), 0, failure, 0, 0, 0);
  }
  return failure;
}

// Ends a failed block whose peers touch only memory that outlasts it, and so need no wait. One
// thread calls this.
OUTLINED void abort_at_once() {
  u64 failure = publish_failure();
  for (u32 peer = 0; peer < block_state.comm.ranks; peer++) {
    pass_failure(block_state.comm, peer, failure);
  }
}

// Waits until a peer that has opened the operation has closed it. For a remote peer, it waits for
// the proxy instead. Returns false at the deadline.
INLINE bool quiesce(const Channel& channel, u32 peer, u64 start) {
  const DevComm& comm = channel.comm;
  u64 comm_buffer = peer_field(comm, peer, PEER_COMM_BUFFER);
  u64 address = comm.net_buffer + NET_QUIESCED;
  u64 busy_word = 0;
  if (comm_buffer != 0) {
    address = comm_buffer + comm.sequences + 8 * channel.peer_pad_index();
    // This rank has closed the operation, and the word of an open one is one less.
    busy_word = load_relaxed(channel.sequence_address(peer)) - 1;
  }
  while (!(comm_buffer != 0 && has_died(comm, peer)) && load_acquire(address) == busy_word) {
    if (nanoseconds() - start > QUIESCE_DEADLINE_NS) {
      return false;
    }
    back_off();
  }
  return true;
}

// Ends a failed channel. Returns whether all peers have stopped using this rank's memory.
//
// It tells each peer of the failure, and then looks whether that peer has opened the operation. A
// peer does the reverse, with a fence between as well, so one of the two sees the other.
OUTLINED bool abort_channel(u32 own_row, u32 peer_row, const PeerSets peers,
                            bool has_sent_handshakes) {
  const DevComm& comm = block_state.comm;
  const Channel channel = {comm, own_row, peer_row};
  if (threadIdx.x == 0) {
    block_state.failure = publish_failure();
  }
  __syncthreads();
  peers.each(comm, [&](u32 peer) {
    pass_failure(comm, peer, block_state.failure);
    store_release(channel.sequence_address(peer), closed_word(channel.sequence(peer)));
    full_fence_system();
  });
  // Without this rank's handshake, no peer can be using its memory.
  if (!has_sent_handshakes) {
    return true;
  }
  u64 start = nanoseconds();
  bool is_peer_running = false;
  peers.each(comm, [&](u32 peer) { is_peer_running |= !quiesce(channel, peer, start); });
  return !__syncthreads_or(is_peer_running);
}
