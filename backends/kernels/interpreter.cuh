// The resolver for any direct or staged plan, and for eager sends. It follows the plan's loops.
#pragma once
#include "operands.cuh"

// Returns false on failure.
INLINE bool run_op(const Work& work, const Plan& plan, u32 number, const Position& at,
                   const Op& op) {
  Resolution resolution = READY;
  if (threadIdx.x < 2 * MAX_FAN) {
    resolution = resolve_operand(work, plan, number, at, op);
  } else if (op.flags & MAY_PUT && finishes_puts()) {
    resolution = finish_puts(work, plan, number, at.puts - plan.send_depth);
  }
  if (__syncthreads_or(resolution == WAIT_FAILED)) {
    return false;
  }
  if (op.kind != WAIT_OR_SIGNAL) {
    execute_op(work, plan, number, op_header);
  }
  __syncthreads();
  if (resolution == READY_TO_SIGNAL) {
    const PendingSignal& signal = pending_signals[threadIdx.x];
    if (signal.address != 0) {
      signal_semaphore(plan_args.comm, signal.address,
                       semaphore_word(signal.sequence, signal.remote.count));
    } else {
      signal_remote_peer(work, plan, number);
    }
  }
  if (work.reduction.scaling != UNSCALED) {
    if (threadIdx.x == 0) {
      op_header.own_input = NONE;
    }
    __syncthreads();
  }
  return true;
}

// Waits until the proxy has finished with the channel's send slots. Returns false on failure.
INLINE bool flush_puts(const Work& work, const Plan& plan, u32 number, u32 puts) {
  __syncthreads();
  bool has_failed = false;
#pragma unroll 1
  for (u32 age = 0; finishes_puts() && age < plan.send_depth; age++) {
    has_failed |= finish_puts(work, plan, number, puts - age) == WAIT_FAILED;
  }
  return !__syncthreads_or(has_failed);
}

INLINE const Op* op_after(const Op* op) {
  return (const Op*)((const Operand*)(op + 1) + op->num_sources + op->num_destinations);
}

INLINE Scope scope_of(const Work& work, const Plan& plan, u32 number) {
  return {plan.channels_per_group == 1 ? 0 : number % plan.channels_per_group, work.partner};
}

// Runs each stage for all of the channel's chunks. Returns false on failure.
INLINE bool run_program(const Work& work, const Plan& plan, u32 number, const Program& program) {
  const Op* op = (const Op*)((const Peers*)(&program + 1) + program.num_peer_sets);
  u32 group = number / plan.channels_per_group;
  u32 groups = work.channels / plan.channels_per_group;
  if (group >= plan.chunks) {
    return true;
  }
  u32 iterations =
      plan.is_direct || plan.chunks <= groups ? 1 : (plan.chunks - group + groups - 1) / groups;
  Position at = {group, 0, iterations, 0, 0, scope_of(work, plan, number)};
  // Ops differ in size, so a place in the program is both a pointer and an index. They are not in
  // one structure, because the compiler would then forget that the pointer is to shared memory.
  u32 index = 0;
  const Op* loop_start = op;
  u32 loop_index = 0;
  const Op* stage_start = op;
  u32 stage_index = 0;
#pragma unroll 1
  while (index < program.num_ops) {
    if (op->flags & MAY_PUT) {
      at.puts++;
    }
    if (!run_op(work, plan, number, at, *op)) {
      return false;
    }
    const Op& done = *op;
    op = op_after(op);
    index++;
    if (!(done.flags & ENDS_LOOP)) {
      continue;
    }
    if (++at.round < done.rounds) {
      op = loop_start;
      index = loop_index;
      continue;
    }
    at.round = 0;
    if (done.flags & ENDS_STAGE) {
      if (++at.iteration < iterations) {
        op = stage_start;
        index = stage_index;
      } else {
        at.iteration = 0;
        stage_start = op;
        stage_index = index;
      }
      at.chunk = group + (u64)at.iteration * groups;
      if (at.iteration != 0 && is_control_thread()) {
        record_iterations(at.iteration, iterations);
      }
    }
    loop_start = op;
    loop_index = index;
  }
  return at.puts == 0 || flush_puts(work, plan, number, at.puts);
}

// These are outlined, so that the reduce-copy gets the registers.
OUTLINED Outcome open_interpreted(const Work& work, u32 number, bool is_fallback);
OUTLINED bool close_interpreted(const Work& work, u32 number, bool is_fallback, Outcome outcome);

struct LoopResolver {
  const DevComm& comm;
  const Work& work;
  u32 number;
  bool is_fallback;

  INLINE Channel channel() const { return channel_of(work, number); }
  INLINE const Plan& plan() const { return work.plans[is_fallback]; }
  INLINE const Program& program() const {
    return *(const Program*)(plan_args.words + plan().programs[number % 2]);
  }
  INLINE bool is_eager() const { return work.is_eager; }
  INLINE bool has(ProgramFlag flag) const { return program().flags & flag; }

  INLINE PeerSets peer_sets() const {
    return {(const Peers*)(&program() + 1), program().num_peer_sets,
            scope_of(work, plan(), number)};
  }

  INLINE void load_peers() const {
    peer_sets().each(comm, [&](u32 peer) {
      if (peer < MAX_FAN) {
        cached_conns[peer] = load_conn(channel(), peer, false);
      }
    });
  }

  template <class Visit>
  INLINE void each_peer(Visit visit) const {
    peer_sets().each(comm, [&](u32 peer) {
      const PeerConn conn = conn_of(channel(), peer, false);
      visit(Peer{peer, conn.comm_buffer, conn.sequence});
    });
  }

  INLINE void send_handshake(const Peer& peer, u64 kind) const {
    u64 count = work.signature[1];
    u64 scratch = own_scratch & ~ONLY_SEND_SLOTS;
    if (peer.is_remote()) {
      return push_handshake(channel(), peer.rank, peer.sequence, kind, count, scratch);
    }
    u64 at = channel().peer_row == comm.inbox_row
                 ? peer.comm_buffer + inbox_entry(comm, comm.rank, peer.sequence)
                 : handshake_in(channel().peer_pad(peer.comm_buffer), peer.sequence);
    const u64* buffers = &work.input;
    if (work.remote_addrs != 0) {
      buffers = plan_args.words + work.remote_addrs + (work.is_collective ? 2 * peer.rank : 0);
    }
    u64 first_address = plan().is_direct ? buffers[0] : scratch;
    store_handshake(at, peer.sequence, kind, count, first_address, buffers[1]);
  }

  INLINE u64 incoming_handshake(const Peer& peer) const {
    return ::incoming_handshake(channel(), peer);
  }

  INLINE void keep_addresses(const Peer& peer, const Handshake& handshake) const {
    if (peer.rank < MAX_FAN) {
      cached_conns[peer.rank].addresses[0] = handshake.addresses[0];
      cached_conns[peer.rank].addresses[1] = handshake.addresses[1];
    }
  }

  INLINE Outcome open() const { return open_interpreted(work, number, is_fallback); }
  INLINE bool run_ops() const { return run_program(work, plan(), number, program()); }
  INLINE bool close(Outcome outcome) const {
    return close_interpreted(work, number, is_fallback, outcome);
  }
};

OUTLINED Outcome open_interpreted(const Work& work, u32 number, bool is_fallback) {
  LoopResolver resolver = {plan_args.comm, work, number, is_fallback};
  Outcome outcome = open_channel(resolver);
  if (outcome != PROCEEDS || !resolver.has(ACQUIRES_SEND_SLOTS)) {
    return outcome;
  }
  bool has_failed = false;
  if (is_control_thread() && conn_of(resolver.channel(), work.partner, false).comm_buffer == 0) {
    own_scratch = claim_send_slots();
    has_failed = own_scratch == 0;
  }
  return __syncthreads_or(has_failed) ? FAILED : PROCEEDS;
}

OUTLINED bool close_interpreted(const Work& work, u32 number, bool is_fallback, Outcome outcome) {
  LoopResolver resolver = {plan_args.comm, work, number, is_fallback};
  return close_channel(resolver, outcome);
}

// The block's work, and its number among that work's blocks.
__shared__ Work own_work;
__shared__ u32 block_in_work;

// Each thread finds one field of the block's work.
INLINE void unpack_work(const u64* packed) {
  constexpr u64 FIELD_BITS = (1ull << PACKED_BLOCKS_SHIFT) - 1;
  u32 field = 0;
  u32 block = blockIdx.x;
#pragma unroll 1
  while (true) {
    u64 header = *packed++;
    if (header >> threadIdx.x & 1) {
      field = ((const u32*)packed)[__popcll(header & ((1ull << threadIdx.x) - 1))];
    }
    u32 blocks = (header >> PACKED_BLOCKS_SHIFT) + 1;
    if (block < blocks) {
      break;
    }
    block -= blocks;
    packed += (__popcll(header & FIELD_BITS) + 1) / 2;
  }
  ((u32*)&own_work)[threadIdx.x] = field;
  if (threadIdx.x == 0) {
    block_in_work = block;
  }
}

INLINE void interpret(const PlanArgs& args) {
  static_assert(sizeof(Work) / 4 <= PACKED_BLOCKS_SHIFT, "a packed work has a bit for each field");
  static_assert(sizeof(args) / 8 <= THREADS, "a thread copies one word");
  static_assert(MAX_PIPELINE_DEPTH * MAX_FAN == THREADS, "a thread clears one entry");
  if (threadIdx.x < sizeof(DevComm) / 8 + args.comm.interpreted_words) {
    ((u64*)&plan_args)[threadIdx.x] = ((const u64*)&args)[threadIdx.x];
  }
  unfinished_puts[threadIdx.x / MAX_FAN][threadIdx.x % MAX_FAN] = NONE;
  if (is_control_thread()) {
    op_header.own_input = NONE;
  }
  await_previous_kernel();
  __syncthreads();
  if (threadIdx.x == THREADS / 2 && plan_args.comm.net_buffer != 0) {
    own_host_pool = *(const u64*)(plan_args.comm.buffer + COMM_HOST_POOL);
  }
  if (threadIdx.x < sizeof(Work) / 4) {
    unpack_work(plan_args.words + plan_args.words[0]);
  }
  __syncthreads();
  run_channels<LoopResolver>(plan_args.comm, own_work, block_in_work, own_work.blocks);
}
