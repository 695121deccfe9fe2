// Claiming staging memory, as the engine's `lane::slab` does. One thread of a block runs these.
#pragma once
#include "mailbox.cuh"

// It is read from the arena, since a graph's arguments outlive a suspension and the pool does not.
struct alignas(16) Pool {
  u64 address, slabs;
};
__shared__ Pool own_pool;

INLINE u64* claim_word(u64 unit) { return (u64*)own_pool.address + unit / 64; }
INLINE u64 claim_bits(const Seat& seat, u64 unit) { return ~0ull >> (64 - seat.slab_units) << unit % 64; }

// Returns the slab as a greeting announces it, or 0 if it is taken.
INLINE u64 try_slab(const Seat& seat, u32 number) {
  u64 unit = number * seat.slab_units, bits = claim_bits(seat, unit), *word = claim_word(unit);
  u64 held = atomicOr(word, bits) & bits;
  if (held == 0) return IN_POOL | (1 + unit) * POOL_UNIT;
  if (held != bits) atomicAnd(word, ~(bits ^ held));
  return 0;
}

INLINE u64 search_pool(const Seat& seat, u32 first) {
#pragma unroll 1
  for (u32 probe = 0; probe < (u32)own_pool.slabs; probe++) {
    u32 number = (first + probe) % (u32)own_pool.slabs, unit = number * seat.slab_units;
    // After a miss, the cached copy is a cheap hint that spares the atomics.
    if (probe > 0 && (*claim_word(unit) & claim_bits(seat, unit)) != 0) continue;
    if (u64 slab = try_slab(seat, number)) return slab;
  }
  return 0;
}

INLINE bool lower_channels_finished(const Seat& seat, u32 channel) {
  for (u32 first = 0; first < channel; first += 64) {
    u64 wanted = ~0ull >> (64 - least_of(64u, channel - first));
    if (~load_relaxed(seat.arena + ARENA_FINISHED_BITS + first / 8) & wanted) return false;
  }
  return true;
}

OUTLINED u64 await_slab(u32 preferred, u32 channel, bool in_order) {
  const Seat& seat = trouble.seat;
  u64 slab = 0;
  wait_for(seat.rank, FOR_SLAB, [&] {
    if (slab == 0) slab = search_pool(seat, preferred);
    if (slab == 0 && (!in_order || lower_channels_finished(seat, channel)) &&
        atomicExch((u64*)(seat.arena + ARENA_SLAB_LOCK), 1) == 0)
      slab = seat.slab;
    if (slab == 0) back_off();
    return slab != 0;
  });
  return slab;
}

// Returns 0 on failure. It needs no fence: the greeting that lets peers write is made of what the
// atomic has returned.
INLINE u64 claim_slab(const Seat& seat, u32 channel, bool in_order) {
  own_pool = *(const Pool*)(seat.arena + ARENA_POOL);
  u32 preferred = seat.rank * seat.channels + channel;
  u64 slab = preferred < (u32)own_pool.slabs ? try_slab(seat, preferred) : 0;
  return slab != 0 ? slab : await_slab(preferred, channel, in_order);
}

// The block's reads of it have all returned, before its last barrier.
INLINE void release_slab(const Seat& seat, u64 slab) {
  if (slab == 0) return;
  u64 unit = slab % IN_POOL / POOL_UNIT - 1;
  if (slab & IN_POOL) atomicAnd(claim_word(unit), ~claim_bits(seat, unit));
  else atomicExch((u64*)(seat.arena + ARENA_SLAB_LOCK), 0);
}

// The last channel to finish clears the bits. Only the last of each word is counted.
INLINE void mark_finished(const Seat& seat, u32 channel, u32 channels) {
  u64 *bits = (u64*)(seat.arena + ARENA_FINISHED_BITS), *count = (u64*)(seat.arena + ARENA_FINISHED_COUNT);
  u64 own = 1ull << channel % 64, all = ~0ull >> (64 - least_of(64u, channels - channel / 64 * 64));
  if (channels == 1 || (atomicOr(bits + channel / 64, own) | own) != all) return;
  if (channels > 64 && atomicAdd(count, 1) < (channels - 1) / 64) return;
  for (u32 first = 0; first < channels; first += 64) store_relaxed((u64)(bits + first / 64), 0);
  store_relaxed((u64)count, 0);
}

INLINE u64 slab_address(u64 slab, u64 arena, u64 pool) { return (slab & IN_POOL ? pool : arena) + slab % IN_POOL; }
