// What flat and interpreted plans share: where a tile's parts are, and a step's flags and moves.
#pragma once
#include "moves.cuh"
#include "slab.cuh"

// The running channel's, as a greeting announces it.
__shared__ u64 own_slab;

enum Outcome { GOES_ON, FALLS_BACK, FAILED_EARLIER, FAILED };

INLINE u64 part_offset(const Plan& plan, u32 part, u64 tile) { return part * plan.part_stride + tile * plan.tile_stride; }

// A direct move reaches to the end of its part, over all of the channel's tiles.
INLINE u64 part_length(const Plan& plan, u32 part, u32 span, u64 tile) {
  u64 start = tile * plan.tile_stride, offset = part_offset(plan, part, tile);
  if (start >= plan.part_end || offset >= plan.end) return 0;
  u64 rest = least_of(plan.part_end - start, plan.end - offset);
  return plan.direct ? rest : least_of(plan.chunk * span, rest);
}

INLINE bool take_flag(const Channel& channel, u32 peer, u32 flag) {
  u64 at = channel.own_mailbox(peer) + MAILBOX_FLAGS + 8 * flag;
  if (!wait_for(peer, FOR_FLAG, [&] { return load_acquire(at) != 0; })) return false;
  store_relaxed(at, 0);
  return true;
}

INLINE u64 peer_flag(const Channel& channel, u64 arena, u32 flag) { return channel.peer_mailbox(arena) + MAILBOX_FLAGS + 8 * flag; }

// Moves the bytes of a step whose operands are listed.
INLINE void move_listed(const Job& job, const Plan& plan, u32 channel, const Listing listing) {
  const Reduction& reduction = job.reduction;
  bool separate = listing.kind == COPY, scales = reduction.scales && listing.own_input != NO_OPERAND;
  const Recipe recipe = {scale_of(reduction), listing.completes ? reduction.divisor : 0, reduction.fold, 0,
                         separate ? 1u : listing.sources, separate ? 1u : listing.destinations,
                         !scales ? NOWHERE : separate ? 0 : listing.own_input};
  const Runs runs = plan.direct ? Runs{plan.chunk * job.channels, (u32)plan.chunk, channel == 0} : ONE_RUN;
  move(reduction.data_type, recipe, separate ? listing.sources : 1, runs, plan.direct ? plan.part_end : separate ? plan.chunk : operands.bytes[0]);
}

// Claims a slab if the channel needs one. Returns false on failure.
INLINE bool begin_channel(const Channel& channel, const Job& job, u32 number, bool needs_slab) {
  know_record(channel, job.signature);
  u64 slab = own_slab = needs_slab ? claim_slab(channel.seat, number, job.is_collective) : 0;
  return !needs_slab || slab != 0;
}

INLINE bool has_failed_earlier(const Seat& seat) {
  u64 failure = load_relaxed(seat.arena + ARENA_FAILURE);
  if (failure != 0) atomicCAS(&trouble.failure, 0, failure);
  return failure != 0;
}

// After the greetings. Only a channel that has the arena's slab need keep higher ones from it
// until its end, and marking the others now takes no time.
INLINE void start_channel(const Seat& seat, const Job& job, const Plan& plan, u32 number) {
  if (!plan.direct && job.is_collective && own_slab != seat.slab) mark_finished(seat, number, job.channels);
}

INLINE void end_channel(const Seat& seat, const Job& job, const Plan& plan, u32 number, Outcome outcome) {
  release_slab(seat, own_slab);
  if (outcome != GOES_ON) return;
  if (seat.arena != 0) close_record(__fdividef(plan.end, job.channels));
  if (!plan.direct && job.is_collective && own_slab == seat.slab) mark_finished(seat, number, job.channels);
}
