// The protocol in CUDA: a block runs a work's channels, one after another.
//
// A resolver finds a channel's peers and each op's operands. `flat.cuh` has one that reads them
// from lists, and `interpreter.cuh` one that works them out from a plan's loops.
#pragma once
#include "abort.cuh"
#include "aligned.cuh"
#include "scratch.cuh"

// The running channel's scratch buffer.
__shared__ u64 own_scratch;

// How far a channel has come. The last two are failures.
enum Outcome { UNOPENED, PROCEEDS, FALLS_BACK, ENDED, FAILED_BEFORE_HANDSHAKE, FAILED };

INLINE bool is_failure(Outcome outcome) { return outcome >= FAILED_BEFORE_HANDSHAKE; }

// The last thread has no operand to resolve, so it keeps the scratch and the progress record.
INLINE bool is_control_thread() { return threadIdx.x == THREADS - 1; }

INLINE u64 shard_offset(const Plan& plan, u32 shard, u64 chunk) {
  return shard * plan.shard_stride + chunk * plan.chunk_stride;
}

// The bytes from a chunk's start to the end of its shard.
INLINE u64 rest_of_shard(const Plan& plan, u32 shard, u64 chunk) {
  u64 start = chunk * plan.chunk_stride;
  u64 offset = shard_offset(plan, shard, chunk);
  if (start >= plan.shard_end || offset >= plan.end) {
    return 0;
  }
  return least_of(plan.shard_end - start, plan.end - offset);
}

// A direct op reaches to the end of its shard, over all of the channel's chunks.
INLINE u64 shard_length(const Plan& plan, u32 shard, u32 span, u64 chunk) {
  u64 rest = rest_of_shard(plan, shard, chunk);
  return plan.is_direct ? rest : least_of(plan.chunk_bytes * span, rest);
}

// Below this, an op takes one pass either way, and looking at its operands would only add latency.
constexpr u32 LEAST_ALIGNED_BYTES = 8192;

// Whether all of the plan's chunks are whole vectors. It is the same for all channels.
INLINE bool has_whole_vectors(const Plan& plan) {
  return (plan.shard_stride | plan.shard_end | plan.end) % sizeof(Vector) == 0;
}

// Whether `move_aligned` knows the op's arithmetic.
INLINE bool is_plain(const Reduction& reduction, const OpHeader& header) {
  if (header.kind == COPY || header.num_sources == 1) {
    return reduction.scaling == UNSCALED && (header.kind == COPY || reduction.divisor == 0);
  }
  return header.num_sources <= MOST_ALIGNED_SOURCES && is_plain_sum(reduction);
}

INLINE bool has_aligned_operands(const OpHeader& header) {
  u32 bits = 0;
#pragma unroll 1
  for (u32 i = 0; i < header.num_sources; i++) {
    bits |= operands.sources[i];
  }
#pragma unroll 1
  for (u32 i = 0; i < header.num_destinations; i++) {
    bits |= operands.destinations[i];
  }
  return bits % sizeof(Vector) == 0;
}

// Moves the bytes of an op whose addresses are in `operands`.
INLINE void execute_op(const Work& work, const Plan& plan, u32 channel, const OpHeader header) {
  const Reduction& reduction = work.reduction;
  // A copy op is several independent copies, each from one source to one destination.
  bool is_copy = header.kind == COPY;
  const Runs runs =
      plan.is_direct ? Runs{plan.chunk_bytes * work.channels, (u32)plan.chunk_bytes, channel == 0}
                     : ONE_RUN;
  u64 longest = plan.is_direct ? plan.shard_end : is_copy ? plan.chunk_bytes : operands.bytes[0];
  if (plan.chunk_bytes * header.num_sources > LEAST_ALIGNED_BYTES && has_whole_vectors(plan) &&
      is_plain(reduction, header) && has_aligned_operands(header)) {
    const Rotation rotation = {threadIdx.x / GROUP, THREADS / GROUP};
    move_aligned(reduction.data_type, aligned_op(reduction, header, 0), runs, longest, rotation);
    return;
  }
  bool is_scaled = reduction.scaling != UNSCALED && header.own_input != NONE;
  u32 own_input = is_copy ? 0 : header.own_input;
  ReduceCopyArgs args = {};
  args.scale = scale_of(reduction);
  args.divisor = header.is_last_reduction ? reduction.divisor : 0;
  args.op = reduction.op;
  args.sources = is_copy ? 1u : header.num_sources;
  args.destinations = is_copy ? 1u : header.num_destinations;
  args.own_input = is_scaled ? own_input : NONE;
  reduce_copy(reduction.data_type, args, is_copy ? header.num_sources : 1, runs, longest);
}

// It follows the handshakes. Only a channel that has the comm buffer's own scratch must keep higher
// channels from it until its end. Marking the others now hides the atomic's latency.
INLINE void start_channel(const DevComm& comm, const Work& work, const Plan& plan, u32 number) {
  if (!plan.is_direct && work.is_collective && own_scratch != comm.scratch) {
    mark_finished(comm, number, work.channels);
  }
}

INLINE void release_channel(const DevComm& comm, const Work& work, const Plan& plan, u32 number,
                            Outcome outcome) {
  release_scratch(comm, own_scratch);
  if (outcome == PROCEEDS && !plan.is_direct && work.is_collective && own_scratch == comm.scratch) {
    mark_finished(comm, number, work.channels);
  }
}

// Shows observers that the channel has done its work.
INLINE void record_channel(const DevComm& comm, const Work& work, const Plan& plan, u32 number) {
  if (comm.buffer != 0) {
    close_record(__fdividef(plan.end, work.channels));
  }
  if (number == 0 && !plan.is_direct && !work.is_eager) {
    add_to_word(comm.buffer + COMM_STAGED_BYTES + 8 * work.call_kind, plan.end);
  }
}

// If any rank has started direct and any cannot, all restart through scratch. The kinds are those
// of two ranks' handshakes.
INLINE bool must_restart(bool is_direct, u64 own_kind, u64 peer_kind) {
  return is_direct ? !(own_kind & peer_kind & PEER_ACCESSIBLE) : peer_kind & PEER_ACCESSIBLE;
}

// Looks for a failure after the block has marked the operation as open. `abort_channel` relies on
// that order. Returns whether there is one.
INLINE bool sees_failure_once_open(const DevComm& comm) {
  if (comm.one_device) {
    full_fence_device();
  } else {
    full_fence_system();
  }
  u64 failure = load_relaxed(comm.buffer + COMM_FAILURE);
  if (failure == 0) {
    failure = remote_failure(comm);
  }
  if (failure != 0) {
    note_failure(failure);
  }
  return failure != 0;
}

// Claims scratch and exchanges handshakes.
template <class Resolver>
INLINE Outcome open_channel(Resolver& resolver) {
  const Channel channel = resolver.channel();
  const DevComm& comm = channel.comm;
  const Work& work = resolver.work;
  bool is_direct = resolver.plan().is_direct;
  bool has_failed = false;
  // These loads come first, so that they overlap with the control thread's.
  resolver.load_peers();
  if (is_control_thread()) {
    reset_block_state(comm);
    select_record(channel, work.signature);
    u64 earlier_failure = comm.buffer != 0 ? load_relaxed(comm.buffer + COMM_FAILURE) : 0;
    bool needs_scratch = resolver.has(ACQUIRES_SCRATCH);
    u64 scratch = needs_scratch ? claim_scratch(comm, resolver.number, work.is_collective) : 0;
    own_scratch = scratch;
    has_failed = earlier_failure != 0 || (needs_scratch && scratch == 0);
    if (earlier_failure != 0) {
      block_state.failure = earlier_failure;
    }
  }
  // An inbox outlasts every operation, so nobody waits for an eager send or its receive.
  if (!resolver.is_eager()) {
    resolver.each_peer([&](const Peer& peer) { channel.open_sequence(peer.rank, peer.sequence); });
  }
  if (__syncthreads_or(has_failed)) {
    return FAILED_BEFORE_HANDSHAKE;
  }
  // This runs while the handshakes travel.
  if (is_control_thread() && comm.buffer != 0) {
    has_failed = !resolver.is_eager() && sees_failure_once_open(comm);
    open_record(comm);
  }
  if (resolver.has(SENDS_EAGERLY)) {
    resolver.each_peer([&](const Peer& peer) { has_failed |= !wait_for_inbox(channel, peer); });
    return __syncthreads_or(has_failed) ? FAILED_BEFORE_HANDSHAKE : PROCEEDS;
  }

  u64 kind = is_direct ? work.signature[0] : work.signature[0] & SIGNATURE_MASK;
  resolver.each_peer([&](const Peer& peer) { resolver.send_handshake(peer, kind); });
  bool restarts = must_restart(is_direct, kind, kind);
  resolver.each_peer([&](const Peer& peer) {
    const Handshake handshake = receive_handshake<true>(comm, resolver.incoming_handshake(peer),
                                                        peer.rank, peer.sequence, work.signature);
    has_failed |= handshake.kind == 0;
    restarts |= must_restart(is_direct, kind, handshake.kind);
    resolver.keep_addresses(peer, handshake);
  });
  if (__syncthreads_or(has_failed)) {
    return FAILED;
  }
  return work.has_fallback && __syncthreads_or(restarts) ? FALLS_BACK : PROCEEDS;
}

// Passes the exit barrier, or ends after a failure, and releases the scratch. Returns false on
// failure.
template <class Resolver>
INLINE bool close_channel(Resolver& resolver, Outcome outcome) {
  const Channel channel = resolver.channel();
  const DevComm& comm = channel.comm;
  const Work& work = resolver.work;
  if (outcome == PROCEEDS && resolver.has(SENDS_EAGERLY)) {
    resolver.each_peer([&](const Peer& peer) {
      fence_for_peers(comm);
      resolver.send_handshake(peer, work.signature[0] & SIGNATURE_MASK);
    });
  }
  // The exit barrier keeps the program from reusing memory while peers still access it.
  if (outcome == PROCEEDS && resolver.has(HAS_EXIT_BARRIER)) {
    bool has_failed = false;
    resolver.each_peer([&](const Peer& peer) {
      u64 address = semaphore_in(channel.peer_pad(peer.comm_buffer), EXIT_BARRIER);
      signal_semaphore(comm, address, semaphore_word(peer.sequence, 1));
    });
    resolver.each_peer([&](const Peer& peer) {
      u64 address = semaphore_in(channel.own_pad(peer.rank), EXIT_BARRIER);
      has_failed |= !wait_semaphore(address, peer.rank, semaphore_word(peer.sequence, 1));
    });
    outcome = __syncthreads_or(has_failed) ? FAILED : PROCEEDS;
  }
  if (!is_failure(outcome)) {
    resolver.each_peer(
        [&](const Peer& peer) { channel.commit_sequence(peer.rank, peer.sequence); });
  } else if (!abort_channel(channel.own_row, channel.peer_row, resolver.peer_sets(),
                            outcome == FAILED)) {
    // Scratch that a peer may still write to stays claimed.
    return false;
  }
  if (is_control_thread()) {
    release_channel(comm, work, resolver.plan(), resolver.number, outcome);
  }
  if (is_control_thread() && outcome == PROCEEDS) {
    record_channel(comm, work, resolver.plan(), resolver.number);
  }
  return !is_failure(outcome);
}

// Runs every `stride`th channel of a work, from `first` on. The caller may have opened that one
// itself, with this outcome. Returns false on failure.
template <class Resolver>
INLINE bool run_channels(const DevComm& comm, const Work& work, u32 first, u32 stride,
                         Outcome opened = UNOPENED) {
  bool is_fallback = work.starts_with_fallback;
#pragma unroll 1
  for (u32 number = first; number < work.channels; opened = UNOPENED) {
    Resolver resolver = {comm, work, number, is_fallback};
    Outcome outcome = opened == UNOPENED ? resolver.open() : opened;
    if (outcome == PROCEEDS) {
      if (is_control_thread()) {
        start_channel(comm, work, resolver.plan(), number);
      }
      outcome = resolver.run_ops() ? PROCEEDS : FAILED;
    }
    if (!resolver.close(outcome)) {
      return false;
    }
    is_fallback = outcome == FALLS_BACK || work.starts_with_fallback;
    if (outcome == PROCEEDS) {
      number += stride;
    }
    // The next channel reads sequence numbers that other threads have written.
    __syncthreads();
  }
  return true;
}
