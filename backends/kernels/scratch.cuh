// Claims and releases a channel's scratch buffer. One thread of a block runs these.
//
// A scratch buffer is named as a handshake announces it: by its offset into the comm buffer, or by
// its offset into the pool with `IN_POOL` set. The name 0 stands for none.
#pragma once
#include "wait.cuh"

// In a name, it says that only the send slots of the comm buffer's scratch are held.
constexpr u64 ONLY_SEND_SLOTS = IN_POOL << 2;

// It is read from the comm buffer, since a graph's arguments outlive a suspension and the pool
// does not.
struct alignas(16) Pool {
  u64 address;
  u64 buffers;
};
__shared__ Pool own_pool;

INLINE void load_own_pool(const DevComm& comm) {
  load_pair(comm.buffer + COMM_POOL, own_pool.address, own_pool.buffers);
}

// The pool's first unit has a bit for each of the others, which is set while it is claimed.
INLINE u64 claim_word(u64 unit) { return own_pool.address + unit / 64 * 8; }
INLINE u64 claim_bits(const DevComm& comm, u64 unit) {
  return (~0ull >> (64 - comm.scratch_units)) << (unit % 64);
}

INLINE u64 try_pool_buffer(const DevComm& comm, u32 number) {
  u64 unit = number * comm.scratch_units;
  u64 bits = claim_bits(comm, unit);
  u64 word = claim_word(unit);
  u64 held_by_others = set_bits(word, bits) & bits;
  if (held_by_others == 0) {
    return IN_POOL | (1 + unit) * POOL_UNIT;
  }
  if (held_by_others != bits) {
    clear_bits(word, bits ^ held_by_others);
  }
  return 0;
}

INLINE u64 search_pool(const DevComm& comm, u32 first) {
#pragma unroll 1
  for (u32 probe = 0; probe < (u32)own_pool.buffers; probe++) {
    u32 number = first + probe;
    // A division takes a tenth of a microsecond.
    if (number >= (u32)own_pool.buffers) {
      number %= (u32)own_pool.buffers;
    }
    u32 unit = number * comm.scratch_units;
    // After a miss, the cached copy is a cheap hint that spares the atomics.
    if (probe > 0 && (*(const u64*)claim_word(unit) & claim_bits(comm, unit)) != 0) {
      continue;
    }
    if (u64 scratch = try_pool_buffer(comm, number)) {
      return scratch;
    }
  }
  return 0;
}

INLINE bool lower_channels_finished(const DevComm& comm, u32 channel) {
  for (u32 first = 0; first < channel; first += 64) {
    u64 wanted = ~0ull >> (64 - least_of(64u, channel - first));
    if (~load_relaxed(comm.buffer + COMM_FINISHED_BITS + first / 8) & wanted) {
      return false;
    }
  }
  return true;
}

// With `in_order`, channels take the comm buffer's own scratch from the lowest up. All ranks then
// run the same channel, even if the pool is full.
OUTLINED u64 wait_for_scratch(u32 preferred, u32 channel, bool in_order) {
  const DevComm& comm = block_state.comm;
  u64 scratch = 0;
  wait_for(comm.rank, FOR_SCRATCH, [&] {
    if (scratch == 0) {
      scratch = search_pool(comm, preferred);
    }
    if (scratch == 0 && (!in_order || lower_channels_finished(comm, channel)) &&
        atomicExch((u64*)(comm.buffer + COMM_SCRATCH_LOCK), 1) == 0) {
      scratch = comm.scratch;
    }
    if (scratch == 0) {
      back_off();
    }
    return scratch != 0;
  });
  return scratch;
}

// Channels that run at once prefer different buffers, even if their ranks share a pool.
INLINE u32 preferred_buffer(const DevComm& comm, u32 channel) {
  return comm.rank * comm.channels + channel;
}

// Returns 0 on failure. It needs no fence, because the handshake that lets peers write depends on
// the atomic's result.
INLINE u64 claim_scratch(const DevComm& comm, u32 channel, bool in_order) {
  load_own_pool(comm);
  u32 preferred = preferred_buffer(comm, channel);
  u64 scratch = search_pool(comm, preferred);
  return scratch != 0 ? scratch : wait_for_scratch(preferred, channel, in_order);
}

// A send that finds the pool full takes the comm buffer's send slots, which no receive touches.
// Their holder has its receiver's handshake, and so will finish. Returns 0 on failure.
OUTLINED u64 claim_send_slots() {
  const DevComm& comm = block_state.comm;
  load_own_pool(comm);
  u64 scratch = search_pool(comm, blockIdx.x);
  wait_for(comm.rank, FOR_SCRATCH, [&] {
    if (scratch == 0 && atomicExch((u64*)(comm.buffer + COMM_SEND_SLOTS_LOCK), 1) == 0) {
      scratch = ONLY_SEND_SLOTS | comm.scratch;
    }
    return scratch != 0;
  });
  return scratch;
}

// It needs no fence, because the block's reads have returned before its last barrier.
INLINE void release_scratch(const DevComm& comm, u64 scratch) {
  if (scratch == 0) {
    return;
  }
  u64 unit = scratch % IN_POOL / POOL_UNIT - 1;
  if (scratch & IN_POOL) {
    clear_bits(claim_word(unit), claim_bits(comm, unit));
  } else {
    u64 lock = scratch & ONLY_SEND_SLOTS ? COMM_SEND_SLOTS_LOCK : COMM_SCRATCH_LOCK;
    atomicExch((u64*)(comm.buffer + lock), 0);
  }
}

// The last channel to finish clears the bits. Only the last channel of each word is counted.
INLINE void mark_finished(const DevComm& comm, u32 channel, u32 channels) {
  u64 bits = comm.buffer + COMM_FINISHED_BITS;
  u64* count = (u64*)(comm.buffer + COMM_FINISHED_COUNT);
  u64 own = 1ull << (channel % 64);
  u64 all = ~0ull >> (64 - least_of(64u, channels - channel / 64 * 64));
  if (channels == 1 || (set_bits(bits + channel / 64 * 8, own) | own) != all) {
    return;
  }
  if (channels > 64 && atomicAdd(count, 1) < (channels - 1) / 64) {
    return;
  }
  for (u32 first = 0; first < channels; first += 64) {
    store_relaxed(bits + first / 8, 0);
  }
  store_relaxed((u64)count, 0);
}

INLINE u64 scratch_address(u64 scratch, u64 comm_buffer, u64 pool) {
  return (scratch & IN_POOL ? pool : comm_buffer) + scratch % IN_POOL;
}
