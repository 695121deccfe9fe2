// Runs packet plans: one trip, no fence. Every 8 bytes on the wire are 4 of data and a flag.
// The reader clears what it has read, so no payload and no stale packet can pass for a flag.
#pragma once
#include "mailbox.cuh"
#include "moves.cuh"

constexpr u64 PRESENT = 1ull << 32;

INLINE u64 load_word(u64 at, u32 bytes) { return bytes == 8 && at % 8 == 0 ? *(const u64*)at : load_ragged(at, bytes); }

INLINE void store_word(u64 at, u32 bytes, u64 word) {
  if (bytes == 8 && at % 8 == 0) *(u64*)at = word;
  else store_ragged(at, bytes, word);
}

template <class F> INLINE u64 scaled_as(u64 word, u64 scale) {
  Totals<F, 1> totals = {};
  totals.fold_in(&word, SUM, true, true, scale);
  totals.finish(&word, 0);
  return word;
}

OUTLINED u64 scaled_word(u64 word, u32 data_type, u64 scale) {
#define SCALE(Format) word = scaled_as<Format>(word, scale)
  FOR_TYPE(data_type, SCALE)
#undef SCALE
  return word;
}

template <class F> INLINE u64 fold_words(u64 (&words)[MAX_PACKET_RANKS], u32 ranks, const Reduction& reduction) {
  Totals<F, 1> totals = {};
#pragma unroll 1
  for (u32 rank = 0; rank < ranks; rank++) {
    totals.fold_in(words, reduction.fold, rank == 0);
#pragma unroll
    for (u32 i = 1; i < MAX_PACKET_RANKS; i++) words[i - 1] = words[i];
  }
  totals.finish(words, reduction.divisor);
  return words[0];
}

INLINE u64 inbox(const Seat& seat, u64 arena, u32 sender, u32 parity) {
  u32 number = (blockIdx.x * seat.ranks + sender) * 2 + parity;
  return arena + seat.inboxes + (number * 2 * INBOX_BYTES + (threadIdx.x - GREETERS) * 16);
}

#define EACH_RANK(rank) _Pragma("unroll") for (u32 rank = 0; rank < MAX_PACKET_RANKS; rank++)

// A thread sends and receives the same 8 bytes of every block, which makes in-place calls safe.
INLINE void trade_words(const Packets& plan, u64 (&words)[MAX_PACKET_RANKS], const u32* parities, u32 at, u32 bytes) {
  const Seat& seat = plan.seat;
  u32 missing = 0;
  EACH_RANK(peer) {
    if (peer == seat.rank) continue;
    if (plan.pushes[peer] != NOWHERE)
      store_pair(inbox(seat, plan.arenas[peer], seat.rank, parities[peer]), PRESENT | (u32)words[peer], PRESENT | words[peer] >> 32);
    if (plan.pulls[peer] != NOWHERE) missing |= 1 << peer;
  }
#pragma unroll 1
  while (missing != 0) {
    u32 awaited = missing & -missing;
    bool arrived = wait_for(seat, __ffs(missing) - 1, [&] {
      u64 low[MAX_PACKET_RANKS] = {}, high[MAX_PACKET_RANKS] = {};
      EACH_RANK(peer) if (missing >> peer & 1) load_pair(inbox(seat, seat.arena, peer, parities[peer]), low[peer], high[peer]);
      EACH_RANK(peer) if (missing >> peer & 1 && low[peer] & high[peer] & PRESENT) {
        words[peer] = high[peer] << 32 | (u32)low[peer];
        missing ^= 1 << peer;
        store_pair(inbox(seat, seat.arena, peer, parities[peer]), 0, 0);
      }
      return !(missing & awaited);
    });
    if (!arrived) return;
  }
  if (plan.folds_to == NOWHERE) {
    EACH_RANK(peer) if (plan.pulls[peer] != NOWHERE) store_word(plan.output + plan.pulls[peer] + at, bytes, words[peer]);
    return;
  }
  u64 total;
#define FOLD(Format) total = fold_words<Format>(words, seat.ranks, plan.reduction)
  FOR_TYPE(plan.reduction.data_type, FOLD)
#undef FOLD
  store_word(plan.output + plan.folds_to + at, bytes, total);
}

// The first threads of the block greet a peer each while the others carry the data.
INLINE void exchange(const Packets& plan) {
  __shared__ u32 parities[MAX_PACKET_RANKS];
  __shared__ Peers everyone;
  const Seat& seat = plan.seat;
  const Channel channel = {seat, blockIdx.x, blockIdx.x};
  u32 peer = threadIdx.x, offset = (threadIdx.x - GREETERS) * 8, at = blockIdx.x * plan.chunk + offset;
  bool greets = peer < seat.ranks && peer != seat.rank;
  bool carries = threadIdx.x >= GREETERS && offset < plan.chunk && at < plan.bytes;
  u32 bytes = least_of(8u, plan.bytes - at);
  u64 words[MAX_PACKET_RANKS] = {}, sequence = 0, failure = 0;

  if (peer < seat.ranks) {
    failure = load_relaxed(seat.arena + ARENA_FAILURE);
    sequence = channel.sequence(peer);
    parities[peer] = sequence % 2;
    if (!greets) trouble.failure = failure;
  }
  if (carries) {
    EACH_RANK(to) if (plan.pushes[to] != NOWHERE) words[to] = load_word(plan.input + plan.pushes[to] + at, bytes);
    if (plan.reduction.scales) EACH_RANK(to) words[to] = scaled_word(words[to], plan.reduction.data_type, plan.reduction.scale);
  }
  bool failed_earlier = __syncthreads_or(!greets && failure != 0);
  if (!failed_earlier && carries) trade_words(plan, words, parities, at, bytes);
  if (!failed_earlier && greets) {
    send_greeting(channel.peer_mailbox(plan.arenas[peer]), sequence, plan.signature[0], plan.signature[1], 0, 0);
    take_greeting(channel, peer, sequence, plan.signature);
  }
  __syncthreads();
  if (trouble.failure == 0) {
    if (greets) store_relaxed(channel.own_sequence(peer), sequence);
    return;
  }
  if (threadIdx.x == 0) everyone = {{0, 0, 0, 0, 1, LINEAR}, seat.ranks};
  __syncthreads();
  abandon(channel, {&everyone, failed_earlier ? 0u : 1u, 0}, plan.signature);
}
