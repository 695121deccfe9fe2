// Claiming staging memory, as the engine's `lane::slab` does. One thread of a block runs these.
#pragma once
#include "mailbox.cuh"

INLINE u64* claim_word(const Seat& seat, u64 unit) { return (u64*)seat.pool + unit / 64; }
INLINE u64 claim_bits(const Seat& seat, u64 unit) { return ~0ull >> (64 - seat.slab_units) << unit % 64; }

INLINE u64 try_pool(const Seat& seat, u32 channel) {
#pragma unroll 1
  for (u32 probe = 0; probe < seat.pool_slabs; probe++) {
    u64 unit = (seat.rank * seat.channels + channel + probe) % seat.pool_slabs * seat.slab_units;
    u64 bits = claim_bits(seat, unit), *word = claim_word(seat, unit);
    // After a miss, the cached copy is a cheap hint that spares the atomics.
    if (probe > 0 && (*word & bits) != 0) continue;
    u64 held = atomicOr(word, bits) & bits;
    if (held == 0) return IN_POOL | (1 + unit) * POOL_UNIT;
    if (held != bits) atomicAnd(word, ~(bits ^ held));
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

// Returns the slab as a greeting announces it, or 0 on failure.
OUTLINED u64 claim_slab(const Seat& seat, u32 channel, bool in_order) {
  u64 slab = 0;
  wait_for(seat, seat.rank, FOR_SLAB, [&] {
    if (slab == 0) slab = try_pool(seat, channel);
    if (slab == 0 && (!in_order || lower_channels_finished(seat, channel)) &&
        atomicExch((u64*)(seat.arena + ARENA_SLAB_LOCK), 1) == 0)
      slab = seat.slab;
    fence_device();
    return slab != 0;
  });
  return slab;
}

INLINE void release_slab(const Seat& seat, u64 slab) {
  if (slab == 0) return;
  fence_device();
  u64 unit = slab % IN_POOL / POOL_UNIT - 1;
  if (slab & IN_POOL) atomicAnd(claim_word(seat, unit), ~claim_bits(seat, unit));
  else atomicExch((u64*)(seat.arena + ARENA_SLAB_LOCK), 0);
}

INLINE void mark_finished(const Seat& seat, u32 channel, u32 channels) {
  u64 *bits = (u64*)(seat.arena + ARENA_FINISHED_BITS), *count = (u64*)(seat.arena + ARENA_FINISHED_COUNT);
  if (channels == 1) return;
  atomicOr(bits + channel / 64, 1ull << channel % 64);
  fence_device();
  if (atomicAdd(count, 1) + 1 < channels) return;
  fence_device();
  for (u32 first = 0; first < channels; first += 64) atomicExch(bits + first / 64, 0);
  atomicExch(count, 0);
}

INLINE u64 slab_address(u64 slab, u64 arena, u64 pool) { return (slab & IN_POOL ? pool : arena) + slab % IN_POOL; }
