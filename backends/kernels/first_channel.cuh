// Opens a block's first channel of a flat plan. If one aligned chunk is all that the launch has for
// the block, it also moves that and closes the channel. All else is left to `flat.cuh`.
//
// The protocol is that of `channel.cuh`. But a short call takes as long as one thread's
// instructions, so here groups of threads share the preparations, and make them before they wait.
#pragma once
#include "flat.cuh"
#include "one_chunk.cuh"

// Group `r` serves rank `r`, with a thread for each operand. After those comes a group for each op.
constexpr u32 FIRST_OP_GROUP = MAX_FLAT_RANKS;
constexpr u32 STATE_THREAD = (FIRST_OP_GROUP + MAX_FLAT_OPS) * GROUP;
static_assert(STATE_THREAD < THREADS - GROUP, "the control thread has a group of its own");

// One load instead of one for each field, which matters since each thread's is made separately.
INLINE FlatOperand load_operand(const FlatOperand& operand) {
  u32 word = *(const u32*)&operand;
  return {(u8)word, (u8)(word >> 8), (u8)(word >> 16), (u8)(word >> 24)};
}

struct FirstChannel {
  const DevComm& comm;
  const Work& work;
  u32 number;
  // Whether this thread knows of nothing that needs `flat.cuh`.
  bool is_short;
  // The rest is of a thread that serves a rank.
  FlatOperand operand;
  // The operand's distance from the start of its buffer or scratch.
  u64 offset;
  u64 peer_buffer;
  u64 peer_pool;
  u64 own_pad;
  u64 peer_pad;
  u64 sequence_address;
  u64 sequence;

  INLINE const FlatPlans& flat() const { return *(const FlatPlans*)(&work + 1); }
  INLINE const Plan& plan() const { return work.plans[work.starts_with_fallback]; }
  INLINE bool has(ProgramFlag flag) const { return flat().flags[work.starts_with_fallback] & flag; }
  INLINE u32 ops() const { return flat().num_ops[work.starts_with_fallback]; }
  INLINE u32 first_op() const { return work.starts_with_fallback ? flat().num_ops[0] : 0; }
  INLINE Channel channel() const { return {comm, number, number}; }

  static INLINE u32 group() { return threadIdx.x / GROUP; }
  static INLINE u32 lane() { return threadIdx.x % GROUP; }
  static INLINE u32 served_op() { return lane() / 2; }
  static INLINE bool serves_source() { return lane() % 2 == 0; }
  INLINE bool serves_a_rank() const { return group() < comm.ranks && served_op() < MAX_FLAT_OPS; }
  INLINE bool serves_a_peer() const { return serves_a_rank() && group() != comm.rank; }
  // One of a peer's threads writes for all.
  INLINE bool is_leader() const { return serves_a_peer() && lane() == 0; }

  INLINE void prepare_rank() {
    peer_pool = peer_field(comm, group(), PEER_POOL);
    peer_buffer = flat().peers[group()].comm_buffer;
    own_pad = computed_here(channel().own_pad(group()));
    peer_pad = computed_here(channel().peer_pad(peer_buffer));
    sequence_address = computed_here(channel().sequence_address(group()));
  }

  INLINE void prepare_operand() {
    const FlatPeer& row = flat().peers[group()];
    operand = load_operand(row.operands[first_op() + served_op()][!serves_source()]);
    bool is_slot = operand.storage >= REDUCE_SLOT;
    u64 stride = is_slot ? plan().pipeline_depth * plan().chunk_bytes : plan().shard_stride;
    offset = computed_here(operand.at * stride + (is_slot ? 0 : number * plan().chunk_stride));
  }

  // A thread finds the length of one of the op's sources.
  INLINE void prepare_op(u32 op) {
    const FlatOperand source = load_operand(flat().peers[lane()].operands[first_op() + op][0]);
    const OpHeader header = flat().headers[first_op() + op];
    u64 bytes = least_of(rest_of_shard(plan(), source.shard, number), plan().chunk_bytes);
    if (source.storage != UNUSED) {
      operands.bytes[op * MAX_FLAT_RANKS + source.position] = bytes;
    }
    if (lane() == 0) {
      pipeline_ops[op] = aligned_op(work.reduction, header, op * MAX_FLAT_RANKS);
      is_short = is_plain(work.reduction, header);
    }
  }

  INLINE void prepare_state() {
    reset_block_state(comm);
    select_record(channel(), work.signature);
    is_short = (number < plan().chunks) & (plan().chunks <= work.channels) &
               (work.channels <= gridDim.x) & !work.is_followed & has_whole_vectors(plan());
  }

  // Returns false if the communicator has failed, or the pool is full.
  INLINE bool claim_from_pool() const {
    u64 earlier_failure = load_relaxed(comm.buffer + COMM_FAILURE);
    u64 scratch = has(ACQUIRES_SCRATCH) ? search_pool(comm, preferred_buffer(comm, number)) : 0;
    own_scratch = scratch;
    if (earlier_failure != 0) {
      release_scratch(comm, scratch);
      return false;
    }
    return scratch != 0 || !has(ACQUIRES_SCRATCH);
  }

  // Before its wait for the previous kernel, a thread reads only what no kernel writes. Returns
  // false if the channel cannot open at once.
  INLINE bool prepare() {
    if (serves_a_rank()) {
      prepare_rank();
      await_previous_kernel();
      sequence = current_sequence(load_relaxed(sequence_address));
    } else if (is_control_thread()) {
      await_previous_kernel();
      return claim_from_pool();
    } else if (threadIdx.x == STATE_THREAD) {
      prepare_state();
    }
    return true;
  }

  // The peer's addresses are its input and its output, or its scratch.
  INLINE void place_operand(u64 own_start, const u64* peer_addresses) {
    u64 peer_start = operand.storage == PEER_OUTPUT ? peer_addresses[1] : peer_addresses[0];
    u64 start = is_own() ? own_start : peer_start;
    u64* addresses = serves_source() ? operands.sources : operands.destinations;
    addresses[served_op() * MAX_FLAT_RANKS + operand.position] = start + offset;
    is_short = start % sizeof(Vector) == 0;
  }

  INLINE bool is_own() const {
    bool is_own_slot = serves_source() != (operand.storage == SHARED_SLOT);
    return operand.storage >= REDUCE_SLOT ? is_own_slot : operand.storage < PEER_INPUT;
  }

  INLINE u64 own_start() const {
    u64 scratch = scratch_address(own_scratch, comm.buffer, own_pool.address);
    u64 buffer = operand.storage == OWN_INPUT ? work.input : work.output;
    return operand.storage >= REDUCE_SLOT ? scratch : buffer;
  }

  // The operands are prepared while the handshakes travel. Returns this thread's view of the
  // outcome.
  INLINE Outcome shake_hands() {
    if (is_control_thread()) {
      bool has_failed = sees_failure_once_open(comm);
      open_record(comm);
      return has_failed ? FAILED : PROCEEDS;
    }
    if (!serves_a_rank()) {
      if (group() - FIRST_OP_GROUP < ops() && lane() < MAX_FLAT_RANKS) {
        prepare_op(group() - FIRST_OP_GROUP);
      }
      return PROCEEDS;
    }
    bool is_direct = plan().is_direct;
    u64 kind = is_direct ? work.signature[0] : work.signature[0] & SIGNATURE_MASK;
    if (is_leader()) {
      const u64* addresses = flat().peers[group()].remote_addrs;
      store_handshake(handshake_in(peer_pad, sequence), sequence, kind, work.signature[1],
                      is_direct ? addresses[0] : own_scratch, addresses[1]);
    }
    if (served_op() < ops()) {
      prepare_operand();
    }
    u64 start = computed_here(own_start());
    Outcome outcome = PROCEEDS;
    Handshake handshake = {};
    if (serves_a_peer()) {
      u64 at = handshake_in(own_pad, sequence);
      handshake = receive_handshake<true>(comm, at, group(), sequence, work.signature);
      if (!is_direct) {
        handshake.addresses[0] = scratch_address(handshake.addresses[0], peer_buffer, peer_pool);
      }
      if (lane() == 0) {
        peer_slots[group()] = {sequence, {handshake.addresses[0], handshake.addresses[1]}};
      }
      outcome = handshake.kind == 0                             ? FAILED
                : must_restart(is_direct, kind, handshake.kind) ? FALLS_BACK
                                                                : PROCEEDS;
    }
    if (operand.storage != UNUSED) {
      place_operand(start, handshake.addresses);
    }
    return outcome;
  }

  // No slot is used twice, so there are no credits. Returns false on failure.
  INLINE bool run_ops() const {
    u64 word = semaphore_word(sequence, 1);
    u32 op_with_slot = operand.storage >= REDUCE_SLOT ? served_op() : NONE;
    u32 data_ready = operand.storage >= BROADCAST_SLOT ? BROADCAST_SEMAPHORES : 0;
    u64 semaphore = semaphore_in(serves_source() ? own_pad : peer_pad, data_ready);
#pragma unroll 1
    for (u32 op = 0; op < ops(); op++) {
      const AlignedOp aligned = pipeline_ops[op];
      // Here the atomic's latency hides behind a wait.
      if (is_control_thread() && op + 1 == ops()) {
        start_channel(comm, work, plan(), number);
      }
      bool waits = op == op_with_slot && serves_source();
      if (__syncthreads_or(waits && !wait_semaphore(semaphore, group(), word))) {
        return false;
      }
      move_chunk(work.reduction.data_type, aligned);
      __syncthreads();
      if (op == op_with_slot && !serves_source()) {
        signal_semaphore(comm, semaphore, word);
      }
    }
    return true;
  }

  // Returns false on failure.
  INLINE bool pass_exit_barrier() const {
    u64 word = semaphore_word(sequence, 1);
    if (is_leader()) {
      signal_semaphore(comm, semaphore_in(peer_pad, EXIT_BARRIER), word);
    }
    u64 awaited = semaphore_in(own_pad, EXIT_BARRIER);
    return !__syncthreads_or(is_leader() && !wait_semaphore(awaited, group(), word));
  }

  // Returns `ENDED`, or the outcome with which `run_flat` goes on.
  INLINE Outcome run() {
    // The claim is the longest chain of loads, so it starts first.
    if (is_control_thread()) {
      load_own_pool(comm);
    }
    bool can_open = number < work.channels && prepare();
    await_previous_kernel();
    if (can_open && is_leader()) {
      store_relaxed(sequence_address, opened_word(sequence));
    }
    if (__syncthreads_or(!can_open)) {
      return UNOPENED;
    }
    Outcome outcome = shake_hands();
    if (__syncthreads_or(outcome != PROCEEDS || !is_short)) {
      if (__syncthreads_or(outcome == FAILED)) {
        return FAILED;
      }
      return work.has_fallback && __syncthreads_or(outcome == FALLS_BACK) ? FALLS_BACK : PROCEEDS;
    }
    if (!run_ops() || (has(HAS_EXIT_BARRIER) && !pass_exit_barrier())) {
      return FAILED;
    }
    let_next_kernel_start();
    if (is_leader()) {
      store_relaxed(sequence_address, closed_word(sequence));
    } else if (is_control_thread()) {
      release_channel(comm, work, plan(), number, PROCEEDS);
    } else if (threadIdx.x == STATE_THREAD) {
      record_channel(comm, work, plan(), number);
    }
    return ENDED;
  }
};

INLINE Outcome run_first_channel(const PlanArgs& args) {
  FirstChannel first = {args.comm, *(const Work*)args.words, reread_block_index(), true};
  return first.run();
}
