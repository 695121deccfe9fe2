// Waits that end on a failure or a deadline, semaphores, and the progress records that show both.
#pragma once
#include "peers.cuh"

// These follow the engine's `protocol::Cause` and `protocol::progress`.
enum Cause { MISMATCH = 1, TIMEOUT, ABORTED, LEFT, DIED, NETWORK };
// A wait for the proxy is recorded as one for a semaphore.
enum Awaited { FOR_HANDSHAKE = 1, FOR_SEMAPHORE, FOR_SCRATCH, FOR_PROXY };

// Host memory is slow to read, so a wait looks for failures only this often.
constexpr u64 FAILURE_CHECK_INTERVAL_NS = 1000000;
// This follows the engine's `Awaited::limit`.
constexpr u64 MOST_GRACE_NS = 1000000000;

// What a block needs to report a long wait or a failure.
struct BlockState {
  // The block's first failure, or 0.
  u64 failure;
  // After a mismatch, what the peer has called.
  u64 peer_signature[2];
  // The address of the running channel's progress record.
  u64 record;
  u64 signature[2];
  // A copy for outlined functions. Giving them the address of a kernel's parameter would turn
  // every read of it, everywhere, from a constant into a load from memory.
  DevComm comm;
};
__shared__ BlockState block_state;

// One thread calls this before any other uses the state.
INLINE void reset_block_state(const DevComm& comm) {
  block_state.failure = 0;
  block_state.comm = comm;
}

// Returns whether it is the block's first failure.
INLINE bool note_failure(u64 failure) { return atomicCAS(&block_state.failure, 0, failure) == 0; }

INLINE u64 failure_word(u64 cause, u64 culprit, u64 reporter) {
  return (cause << (2 * RANK_BITS)) | (culprit << RANK_BITS) | reporter;
}
INLINE u64 cause_of(u64 failure) { return failure >> (2 * RANK_BITS); }
INLINE u64 reporter_of(u64 failure) { return failure % (1 << RANK_BITS); }

// One thread selects, opens and closes a channel's progress record.
INLINE void select_record(const Channel& channel, const u64* signature) {
  const DevComm& comm = channel.comm;
  block_state.record =
      comm.buffer + COMM_PEERS + PEER_BYTES * comm.ranks + RECORD_BYTES * channel.own_row;
  block_state.signature[0] = signature[0] & SIGNATURE_MASK;
  block_state.signature[1] = signature[1];
}

INLINE void open_record(const DevComm& comm) {
  store_pair(block_state.record + RECORD_TAG, comm.tag, 0);
  store_pair(block_state.record, block_state.signature[0], block_state.signature[1]);
}

INLINE void record_iterations(u64 done, u64 total) {
  store_relaxed(block_state.record + RECORD_CHUNKS, (done << 32) | total);
}

INLINE void close_record(u64 moved_bytes) {
  store_relaxed(block_state.record, 0);
  // An empty operation must show as progress too.
  add_to_word(block_state.record + RECORD_MOVED, moved_bytes + (moved_bytes == 0));
}

// A failure that a remote rank has passed on, or 0. It is a read over PCIe.
INLINE u64 remote_failure(const DevComm& comm) {
  return comm.net_buffer != 0 ? load_relaxed(comm.net_buffer + NET_FAILURE) : 0;
}

// Records the wait for observers. Returns a failure that has been declared here or at `peer`, or a
// timeout, or 0.
OUTLINED u64 handle_long_wait(u32 peer, u64 awaited, u64 waited_ns) {
  const DevComm& comm = block_state.comm;
  store_relaxed(block_state.record + RECORD_TAG, comm.tag);
  store_pair(block_state.record, block_state.signature[0], block_state.signature[1]);
  u64 recorded = awaited == FOR_PROXY ? FOR_SEMAPHORE : awaited;
  store_relaxed(block_state.record + RECORD_WAIT, (recorded << 32) | peer);
  // The proxy finishes a put even if its peer has left or died, which may be after its arrival.
  u64 peer_status = awaited == FOR_PROXY ? comm.status : peer_field(comm, peer, PEER_STATUS);
  if (u64 word = load_relaxed(comm.buffer + COMM_FAILURE)) {
    return word;
  }
  if (u64 word = remote_failure(comm)) {
    return word;
  }
  if (u64 word = load_relaxed(comm.status + STATUS_REQUEST)) {
    return word;
  }
  if (u64 word = load_acquire(peer_status + STATUS_FAILURE)) {
    return word;
  }
  if (u64 word = load_acquire(peer_status + STATUS_REQUEST)) {
    return word;
  }
  // A wait for scratch never times out: the channel that holds it can name the real culprit.
  bool has_timed_out = waited_ns >= comm.timeout_ns && peer != comm.rank;
  if (has_timed_out && recorded == FOR_SEMAPHORE) {
    u64 overdue_ns = waited_ns - comm.timeout_ns;
    has_timed_out = overdue_ns >= comm.timeout_ns / 2 || overdue_ns >= MOST_GRACE_NS;
  }
  return has_timed_out ? failure_word(TIMEOUT, peer, comm.rank) : 0;
}

// Spins until `ready()`, or notes a failure and returns false.
template <class Ready>
INLINE bool wait_for(u32 peer, Awaited awaited, Ready ready) {
  // Most waits end within this tight loop.
#pragma unroll 1
  for (u32 spins = 0; spins < 32; spins++) {
    if (ready()) {
      return true;
    }
  }
  u64 start = 0;
  u64 last_check = 0;
  u64 failure = 0;
#pragma unroll 1
  for (u32 spins = 1; !ready(); spins++) {
    if (failure != 0) {
      break;
    }
    if (spins % 64 != 0) {
      continue;
    }
    if (*(volatile u64*)&block_state.failure != 0) {
      return false;
    }
    u64 now = nanoseconds();
    if (start == 0) {
      start = now;
      last_check = now;
    }
    if (now - last_check < FAILURE_CHECK_INTERVAL_NS) {
      continue;
    }
    last_check = now;
    failure = handle_long_wait(peer, awaited, now - start);
  }
  // A peer may have sent what is awaited just before it left, so that case gets one more look.
  if (failure == 0 || (cause_of(failure) >= LEFT && ready())) {
    if (last_check != start) {
      store_relaxed(block_state.record + RECORD_WAIT, 0);
    }
    return true;
  }
  note_failure(failure);
  return false;
}

INLINE u64 semaphore_in(u64 pad, u32 semaphore) {
  return pad + SIGNAL_PAD_SEMAPHORES + 8 * semaphore;
}

// A semaphore's count has the operation's number above it, so no semaphore is ever reset.
INLINE u64 semaphore_word(u64 sequence, u32 count) { return (sequence << COUNT_BITS) | count; }

// Makes the block's earlier writes visible to its peers before its later ones.
INLINE void fence_for_peers(const DevComm& comm) {
  // Among the ranks of one GPU, a fence of device scope is enough, and is much faster.
  if (comm.one_device) {
    fence_device();
  } else {
    fence_system();
  }
}

INLINE void signal_semaphore(const DevComm& comm, u64 address, u64 word) {
  fence_for_peers(comm);
  store_relaxed(address, word);
}

// Waits until the semaphore has reached `word`. Returns false on failure.
INLINE bool wait_semaphore(u64 address, u32 peer, u64 word, Awaited awaited = FOR_SEMAPHORE) {
  return wait_for(peer, awaited, [&] { return load_acquire(address) - word < 1 << COUNT_BITS; });
}
