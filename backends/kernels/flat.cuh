// The resolver for flat plans, in which a few local ranks all talk to each other and each chunk
// takes a few ops. The host has worked out the operands, which halves the time of a small message.
#pragma once
#include "grid_barrier.cuh"
#include "overlapped.cuh"

// What is known of a peer is in shared memory, because a reduce-copy needs all the registers.
struct PeerSlot {
  u64 sequence;
  // The peer's input and output, or its scratch.
  u64 addresses[2];
};
__shared__ PeerSlot peer_slots[MAX_FLAT_RANKS];

// An offset within a run has 32 bits.
constexpr u64 MOST_SHARED_BYTES = 1ull << 31;

struct FlatResolver {
  const DevComm& comm;
  const Work& work;
  u32 number;
  bool is_fallback;
  // The served peer's, while the channel opens.
  u64 sequence;
  u64 pool;

  INLINE const FlatPlans& flat() const { return *(const FlatPlans*)(&work + 1); }
  INLINE const FlatPeer& flat_peer() const { return flat().peers[served_rank()]; }
  INLINE Channel channel() const { return {comm, number, number}; }
  INLINE const Plan& plan() const { return work.plans[is_fallback]; }
  INLINE bool is_eager() const { return false; }

  INLINE bool has(ProgramFlag flag) const {
    return flag & (ACQUIRES_SCRATCH | HAS_EXIT_BARRIER) & flat().flags[is_fallback];
  }

  INLINE bool has_peer() const { return threadIdx.x < comm.ranks && threadIdx.x != comm.rank; }

  INLINE void load_peers() {
    sequence = has_peer() ? channel().sequence(threadIdx.x) : 0;
    pool = has_peer() && !plan().is_direct ? peer_field(comm, threadIdx.x, PEER_POOL) : 0;
  }

  template <class Visit>
  INLINE void each_peer(Visit visit) const {
    if (has_peer()) {
      visit(Peer{threadIdx.x, flat_peer().comm_buffer, sequence});
    }
  }

  INLINE PeerSets peer_sets() const { return every_rank(comm); }

  INLINE void send_handshake(const Peer& peer, u64 kind) const {
    const u64* addresses = flat_peer().remote_addrs;
    u64 at = handshake_in(channel().peer_pad(peer.comm_buffer), peer.sequence);
    u64 first_address = plan().is_direct ? addresses[0] : own_scratch;
    store_handshake(at, peer.sequence, kind, work.signature[1], first_address, addresses[1]);
  }

  INLINE u64 incoming_handshake(const Peer& peer) const {
    return handshake_in(channel().own_pad(peer.rank), peer.sequence);
  }

  INLINE void keep_addresses(const Peer& peer, const Handshake& handshake) const {
    u64 first_address = plan().is_direct
                            ? handshake.addresses[0]
                            : scratch_address(handshake.addresses[0], peer.comm_buffer, pool);
    peer_slots[peer.rank] = {peer.sequence, {first_address, handshake.addresses[1]}};
  }

  INLINE Outcome open() { return open_channel(*this); }

  INLINE bool close(Outcome outcome) {
    sequence = peer_slots[served_rank()].sequence;
    return close_channel(*this, outcome);
  }

  // The fallback's ops follow those of the first plan.
  INLINE u32 first_op() const { return is_fallback ? flat().num_ops[0] : 0; }
  INLINE u32 end_op() const { return first_op() + flat().num_ops[is_fallback]; }

  INLINE ChannelChunks chunks() const {
    return {plan().is_direct ? plan().end : plan().chunk_bytes,
            work.channels * plan().chunk_stride};
  }

  // The thread's operand of an op, in a channel that has this many iterations.
  INLINE ServedOperand served_operand(u32 op, u32 iterations) const {
    const PeerSlot& own = peer_slots[served_rank()];
    bool is_source = serves_sources();
    const FlatOperand operand = flat_peer().operands[op][!is_source];
    ServedOperand served = {};
    served.position = operand.storage == UNUSED ? NONE : operand.position;
    served.rest = rest_of_shard(plan(), operand.shard, number);
    if (operand.storage < REDUCE_SLOT) {
      u64 own_buffer = operand.storage == OWN_INPUT ? work.input : work.output;
      u64 buffer =
          operand.storage < PEER_INPUT ? own_buffer : own.addresses[operand.storage - PEER_INPUT];
      served.start = buffer + shard_offset(plan(), operand.at, number);
      served.stride = chunks().stride;
      served.iteration_mask = ~0u;
      return served;
    }
    u32 depth = plan().pipeline_depth;
    bool is_own_slot = is_source != (operand.storage == SHARED_SLOT);
    u64 scratch = is_own_slot ? scratch_address(own_scratch, comm.buffer, own_pool.address)
                              : own.addresses[0];
    served.start = scratch + operand.at * depth * plan().chunk_bytes;
    served.stride = plan().chunk_bytes;
    served.iteration_mask = depth - 1;
    u32 data_ready = operand.storage >= BROADCAST_SLOT ? BROADCAST_SEMAPHORES : 0;
    u32 credit = data_ready + CREDITS;
    served.zero_word = semaphore_word(own.sequence, 0);
    served.awaited =
        semaphore_in(channel().own_pad(served_rank()), is_source ? data_ready : credit);
    served.signalled =
        semaphore_in(channel().peer_pad(flat_peer().comm_buffer), is_source ? credit : data_ready);
    // A sender needs no credit for a fresh slot, and a receiver gives none for a slot's last use.
    served.free_iterations = is_source ? 0 : depth;
    served.signalled_iterations = is_source ? iterations - least_of(iterations, depth) : iterations;
    return served;
  }

  // A direct op covers all of the channel's chunks.
  INLINE u32 iterations() const {
    if (number >= plan().chunks) {
      return 0;
    }
    if (plan().is_direct || number + work.channels >= plan().chunks) {
      return 1;
    }
    return (u32)(plan().chunks - number - 1) / work.channels + 1;
  }

  INLINE bool can_overlap() const {
    bool can = has_whole_vectors(plan()) && (work.input | work.output) % sizeof(Vector) == 0;
#pragma unroll 1
    for (u32 op = first_op(); can && op < end_op(); op++) {
      can = is_plain(work.reduction, flat().headers[op]);
    }
    return can;
  }

  // Whether all channels can take the pieces of a direct op as they become free. Multiprocessors
  // differ in speed, and with equal shares the slowest would set the time.
  INLINE bool can_share_op() const {
    bool can = plan().is_direct && end_op() == 1 && plan().chunks > work.channels &&
               plan().shard_end < MOST_SHARED_BYTES && can_overlap();
#pragma unroll 1
    for (u32 peer = 0; can && peer < comm.ranks; peer++) {
      const u64* addresses = peer_slots[peer].addresses;
      can = peer == comm.rank || (addresses[0] | addresses[1]) % sizeof(Vector) == 0;
    }
    return can;
  }

  // Any channel's handshake shows that a peer's buffers are ready, and the peer's launch ends only
  // after the exit barriers of all.
  INLINE void share_op() const {
    const FlatResolver from_start = {comm, work, 0, false};
    if (has_peer_slot()) {
      from_start.served_operand(0, 1).resolve(chunks(), 0, 0, step_signals[0][threadIdx.x]);
    }
    __syncthreads();
    constexpr u32 GROUPS = THREADS / GROUP;
    const Rotation rotation = {number * GROUPS + threadIdx.x / GROUP, work.channels * GROUPS, true};
    const AlignedOp op = aligned_op(work.reduction, flat().headers[0], 0);
    move_aligned(work.reduction.data_type, op, ONE_RUN, plan().shard_end, rotation);
    __syncthreads();
  }

  // Returns false on failure.
  INLINE bool run_ops() const {
    if (can_share_op()) {
      share_op();
      return true;
    }
    u32 iterations = this->iterations();
    if (iterations > 1 && can_overlap()) {
      return run_overlapped(*this, iterations);
    }
#pragma unroll 1
    for (u32 iteration = 0; iteration < iterations; iteration++) {
#pragma unroll 1
      for (u32 op = first_op(); op < end_op(); op++) {
        StepSignal& signal = step_signals[0][threadIdx.x % PEER_THREADS];
        if (__syncthreads_or(
                has_peer_slot() &&
                !served_operand(op, iterations).resolve(chunks(), iteration, 0, signal))) {
          return false;
        }
        execute_op(work, plan(), number, flat().headers[op]);
        __syncthreads();
        if (has_peer_slot() && signal.address != 0) {
          signal_semaphore(comm, signal.address, signal.word);
        }
      }
      if (!plan().is_direct && is_control_thread()) {
        record_iterations(iteration + 1ull, flat().iterations);
      }
    }
    return true;
  }
};

// The block's first channel has been opened with this outcome, or not at all.
INLINE void run_flat(const PlanArgs& args, Outcome opened) {
#pragma unroll 1
  for (u32 first = 0;; first += (sizeof(Work) + sizeof(FlatPlans)) / 8, opened = UNOPENED) {
    const Work& work = *(const Work*)(args.words + first);
    if (!run_channels<FlatResolver>(args.comm, work, blockIdx.x, gridDim.x, opened) ||
        !work.is_followed || !pass_grid_barrier(args.comm)) {
      return;
    }
  }
}
