// What flat and interpreted plans share: where a chunk's shards are, and a channel's start and end.
#pragma once
#include "abort.cuh"
#include "reduce_copy.cuh"
#include "scratch.cuh"

// The running channel's scratch buffer.
__shared__ u64 own_scratch;

enum Outcome { PROCEEDS, FALLS_BACK, FAILED_BEFORE_HANDSHAKE, FAILED };

INLINE bool is_failure(Outcome outcome) { return outcome >= FAILED_BEFORE_HANDSHAKE; }

// The last thread has no operand to resolve, so it keeps the scratch and the progress record.
INLINE bool is_control_thread() { return threadIdx.x == THREADS - 1; }

INLINE u64 shard_offset(const Plan& plan, u32 shard, u64 chunk) {
  return shard * plan.shard_stride + chunk * plan.chunk_stride;
}

// A direct op reaches to the end of its shard, over all of the channel's chunks.
INLINE u64 shard_length(const Plan& plan, u32 shard, u32 span, u64 chunk) {
  u64 start = chunk * plan.chunk_stride;
  u64 offset = shard_offset(plan, shard, chunk);
  if (start >= plan.shard_end || offset >= plan.end) {
    return 0;
  }
  u64 rest = least_of(plan.shard_end - start, plan.end - offset);
  return plan.is_direct ? rest : least_of(plan.chunk_bytes * span, rest);
}

// Moves the bytes of an op whose addresses are in `operands`.
INLINE void execute_op(const Work& work, const Plan& plan, u32 channel, const OpHeader header) {
  const Reduction& reduction = work.reduction;
  // A copy op is several independent copies, each from one source to one destination.
  bool is_copy = header.kind == COPY;
  bool is_scaled = reduction.scaling != UNSCALED && header.own_input != NONE;
  u32 own_input = is_copy ? 0 : header.own_input;
  ReduceCopyArgs args = {};
  args.scale = scale_of(reduction);
  args.divisor = header.is_last_reduction ? reduction.divisor : 0;
  args.op = reduction.op;
  args.sources = is_copy ? 1u : header.num_sources;
  args.destinations = is_copy ? 1u : header.num_destinations;
  args.own_input = is_scaled ? own_input : NONE;
  const Runs runs =
      plan.is_direct ? Runs{plan.chunk_bytes * work.channels, (u32)plan.chunk_bytes, channel == 0}
                     : ONE_RUN;
  u64 longest = plan.is_direct ? plan.shard_end : is_copy ? plan.chunk_bytes : operands.bytes[0];
  reduce_copy(reduction.data_type, args, is_copy ? header.num_sources : 1, runs, longest);
}

// Claims scratch if the channel needs it. Returns false on failure.
INLINE bool acquire_scratch(const Channel& channel, const Work& work, u32 number,
                            bool needs_scratch) {
  select_record(channel, work.signature);
  u64 scratch = needs_scratch ? claim_scratch(channel.comm, number, work.is_collective) : 0;
  own_scratch = scratch;
  return !needs_scratch || scratch != 0;
}

// It follows the handshakes. Only a channel that has the comm buffer's own scratch must keep higher
// channels from it until its end. Marking the others now hides the atomic's latency.
INLINE void start_channel(const DevComm& comm, const Work& work, const Plan& plan, u32 number) {
  if (!plan.is_direct && work.is_collective && own_scratch != comm.scratch) {
    mark_finished(comm, number, work.channels);
  }
}

INLINE void end_channel(const DevComm& comm, const Work& work, const Plan& plan, u32 number,
                        Outcome outcome) {
  release_scratch(comm, own_scratch);
  if (outcome != PROCEEDS) {
    return;
  }
  if (comm.buffer != 0) {
    close_record(__fdividef(plan.end, work.channels));
  }
  if (!plan.is_direct && work.is_collective && own_scratch == comm.scratch) {
    mark_finished(comm, number, work.channels);
  }
}
