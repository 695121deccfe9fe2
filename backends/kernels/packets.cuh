// Runs packet plans: one trip, no fence. Every 8 bytes on the wire are 4 of data and a flag.
// The reader clears what it has read, so no payload and no stale packet can pass for a flag.
//
// Latency here is the length of one thread's path, so a thread carries one word for one peer.
// Row `y` of the block serves rank `y`, and this rank's own row does the greeting.
#pragma once
#include "mailbox.cuh"
#include "moves.cuh"

constexpr u64 PRESENT = 1ull << 32;
constexpr u32 ROW = INBOX_BYTES / 8;

__shared__ u64 pulled[MAX_PACKET_RANKS][ROW];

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

template <class F> INLINE u64 fold_column(u32 ranks, const Reduction& reduction) {
  Totals<F, 1> totals = {};
  u64 word = pulled[0][threadIdx.x];
  totals.fold_in(&word, SUM, true);
#pragma unroll 1
  for (u32 rank = 1; rank < ranks; rank++) totals.fold_in(&pulled[rank][threadIdx.x], reduction.fold, false);
  totals.finish(&word, reduction.divisor);
  return word;
}

INLINE u32 inbox_offset(const Seat& seat, u32 channel, u32 sender, u32 receiver, u64 sequence) {
  return ((channel * (seat.ranks - 1) + sender - (sender > receiver)) * 2 + (u32)sequence % 2) * 2 * INBOX_BYTES + threadIdx.x * 16;
}

// Returns false on failure.
INLINE bool pull(const Seat& seat, u32 channel, u32 peer, u64 sequence, u64& word) {
  u64 inbox = seat.arena + seat.inboxes + inbox_offset(seat, channel, peer, seat.rank, sequence), low, high;
  if (!wait_for(peer, FOR_GREETING, [&] { return load_pair(inbox, low, high), (low & high & PRESENT) != 0; })) return false;
  store_pair(inbox, 0, 0);
  word = high << 32 | (u32)low;
  return true;
}

// Only inboxes have been touched, so a failure needs no retraction and no wait.
OUTLINED void give_up() {
  u64 failure = publish_failure();
  for (u32 peer = 0; peer < trouble.seat.ranks; peer++) pass_failure(peer_field(trouble.seat, peer, PEER_ARENA), failure);
}

// Returns false on failure.
INLINE bool exchange(const Packets& plan, u32 number) {
  const Seat& seat = plan.seat;
  const Channel channel = {seat, number, number};
  const PacketPeer& row = plan.peers[threadIdx.y];
  bool is_own_row = threadIdx.y == seat.rank;
  u32 peer = is_own_row ? least_of(threadIdx.x, seat.ranks - 1) : threadIdx.y;
  u32 at = number * plan.chunk + threadIdx.x * 8, bytes = least_of(8u, plan.bytes - at);
  bool carries = threadIdx.x * 8 < plan.chunk && at < plan.bytes;
  bool pushes = carries && row.push != NOWHERE, pulls = carries && row.pull != NOWHERE;
  bool greets = is_own_row && threadIdx.x < seat.ranks && peer != seat.rank;

  u64 failure = load_relaxed(seat.arena + ARENA_FAILURE), sequence = channel.sequence(peer);
  u64 word = pushes ? load_word(plan.input + row.push + at, bytes) : 0;
  // The own row's last thread has the least to do.
  bool keeps_record = is_own_row && threadIdx.x == blockDim.x - 1;
  if (keeps_record) trouble.failure = 0, trouble.seat = seat, know_record(channel, plan.signature);
  __syncthreads();
  if (plan.reduction.scales) word = scaled_word(word, plan.reduction.data_type, scale_of(plan.reduction));
  bool failed = failure != 0;
  if (failed) {
    atomicCAS(&trouble.failure, 0, failure);
  } else if (!is_own_row) {
    if (pushes) store_pair(row.arena + seat.inboxes + inbox_offset(seat, number, seat.rank, peer, sequence), PRESENT | (u32)word, PRESENT | word >> 32);
    failed = pulls && !pull(seat, number, peer, sequence, word);
  } else if (greets) {
    send_greeting(channel.peer_mailbox(plan.peers[peer].arena), sequence, plan.signature[0], plan.signature[1], 0, 0);
    failed = take_greeting<false>(channel, peer, sequence, plan.signature).kind == 0;
  }
  pulled[threadIdx.y][threadIdx.x] = word;

  failed = __syncthreads_or(failed);
  if (greets) store_relaxed(channel.own_sequence(peer), sequence);
  if (failed) return false;
  if (keeps_record) close_record(plan.chunk);
  if (plan.folds) {
    if (threadIdx.y != 0) return true;
#define FOLD(Format) word = fold_column<Format>(seat.ranks, plan.reduction)
    // The jump table is a cache miss, which the commonest types are spared.
    if (plan.reduction.data_type == F32) FOLD(Native<float>);
    else if (plan.reduction.data_type == BF16) FOLD(Brain);
    else FOR_TYPE(plan.reduction.data_type, FOLD)
#undef FOLD
  }
  if (pulls) store_word(plan.output + row.pull + at, bytes, word);
  return true;
}

INLINE void run_exchanges(const Packets& plan) {
#pragma unroll 1
  for (u32 channel = blockIdx.x; channel < plan.channels; channel += gridDim.x) {
    if (exchange(plan, channel)) continue;
    if (threadIdx.x == 0 && threadIdx.y == 0) give_up();
    return;
  }
}
