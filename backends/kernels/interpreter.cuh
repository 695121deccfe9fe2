// Runs any direct or staged plan. A block runs one channel at a time. In each op, a thread resolves
// one operand's address and waits for its semaphore, and then all threads move the bytes.
#pragma once
#include "channel.cuh"

__shared__ PlanArgs plan_args;
__shared__ OpHeader op_header;

INLINE Channel channel_of(const Work& work, u32 number) {
  return {plan_args.comm, work.own_first_row + number, work.peer_first_row + number};
}

// Where a channel is in its loops.
struct Position {
  u64 chunk;
  u64 iteration;
  u64 iterations;
  u32 round;
};

// What the channel knows of a peer in this operation.
struct PeerConn {
  u64 comm_buffer;
  u64 pool;
  u64 sequence;
  // The addresses from the peer's handshake.
  u64 addresses[2];
};
// Only the first ranks fit in shared memory. The others are read again whenever they are needed.
__shared__ PeerConn cached_conns[MAX_FAN];

OUTLINED PeerConn load_conn(const Channel channel, u32 peer) {
  PeerConn conn = {peer_field(channel.comm, peer, PEER_COMM_BUFFER),
                   peer_field(channel.comm, peer, PEER_POOL), channel.sequence(peer)};
  if (peer < MAX_FAN) {
    return conn;
  }
  u64 handshake = handshake_in(channel.own_pad(peer), conn.sequence);
  load_pair(handshake + HANDSHAKE_ADDRESSES, conn.addresses[0], conn.addresses[1]);
  conn.addresses[0] &= PAYLOAD_MASK;
  conn.addresses[1] &= PAYLOAD_MASK;
  return conn;
}

INLINE PeerConn conn_of(const Channel& channel, u32 peer) {
  return peer < MAX_FAN ? cached_conns[peer] : load_conn(channel, peer);
}

struct ResolvedOperand {
  // It is 0 for a message from a rank to itself.
  u64 address;
  // The semaphore to signal after the op, or 0.
  u64 signal;
  bool is_own_input;
  bool has_failed;
};

INLINE bool is_message(const Operand& operand) { return operand.storage >= CREDIT_SLOT; }

// Finds the address of one member of an operand, and waits until it is ready.
INLINE ResolvedOperand resolve_member(const Channel& channel, const Work& work, const Plan& plan,
                                      const Position& at, const Operand& operand, u32 member,
                                      bool is_source) {
  const DevComm& comm = channel.comm;
  u32 peer = evaluate(operand.peers.rank, at.round, member, work.partner);
  u32 index = evaluate(operand.at, at.round, member, work.partner);
  ResolvedOperand resolved = {};
  const PeerConn conn = conn_of(channel, peer == comm.rank ? 0 : peer);
  if (operand.storage == INPUT || operand.storage == OUTPUT) {
    u64 own = operand.storage == INPUT ? work.input : work.output;
    u64 remote = operand.storage == INPUT ? conn.addresses[0] : conn.addresses[1];
    resolved.address = (peer == comm.rank ? own : remote) + shard_offset(plan, index, at.chunk);
    resolved.is_own_input = peer == comm.rank && operand.storage == INPUT;
    return resolved;
  }
  if (peer == comm.rank) {
    return resolved;
  }
  u32 data_ready = operand.semaphore;
  bool must_wait = is_source;
  bool must_signal = !is_source;
  if (operand.storage == CREDIT_SLOT) {
    u64 message = at.iteration * operand.messages_per_chunk + operand.first_message + at.round;
    data_ready += message % PIPELINE_DEPTH;
    index = index * PIPELINE_DEPTH + message % PIPELINE_DEPTH;
    // A sender needs no credit for a fresh slot, and a receiver gives none for a slot's last use.
    must_wait |= message >= PIPELINE_DEPTH;
    must_signal |= message + PIPELINE_DEPTH < at.iterations * operand.messages_per_chunk;
  }
  u32 credit = data_ready + PIPELINE_DEPTH;
  // Slots are in the receiver's scratch.
  u64 scratch = scratch_address(own_scratch, comm.buffer, own_pool.address);
  if (!is_source) {
    scratch = scratch_address(conn.addresses[0], conn.comm_buffer, conn.pool);
  }
  resolved.address = scratch + index * plan.chunk_bytes;
  if (must_signal) {
    resolved.signal = peer_semaphore(channel, conn.comm_buffer, is_source ? credit : data_ready);
  }
  resolved.has_failed =
      must_wait && !wait_semaphore(channel, peer, is_source ? data_ready : credit);
  return resolved;
}

INLINE u32 count_members(const Operand* first, u32 count) {
  u32 total = 0;
#pragma unroll 1
  for (u32 i = 0; i < count; i++) {
    total += first[i].peers.count;
  }
  return total;
}

// No semaphore has this address.
constexpr u64 WAIT_FAILED = 1;

// Puts this thread's operand, if it has one, in `operands`. Returns the semaphore to signal after
// the op, 0 for none, or `WAIT_FAILED`. It is outlined so that the reduce-copy gets the registers.
OUTLINED u64 resolve_operand(const Work& work, const Plan& plan, u32 channel_number,
                             const Position at, const Op& op) {
  const Channel channel = channel_of(work, channel_number);
  const Operand* first_source = (const Operand*)(&op + 1);
  const Operand* first_destination = first_source + op.num_sources;
  u32 num_sources = count_members(first_source, op.num_sources);
  u32 num_destinations = count_members(first_destination, op.num_destinations);
  if (op.kind == COPY) {
    num_sources = num_sources < num_destinations ? num_destinations : num_sources;
    num_destinations = num_sources;
  }
  if (threadIdx.x == 0) {
    op_header.kind = op.kind;
    op_header.is_last_reduction = op.flags & LAST_REDUCTION;
    op_header.num_sources = num_sources;
    op_header.num_destinations = num_destinations;
  }

  bool is_source = threadIdx.x < MAX_FAN;
  u32 position = threadIdx.x - (is_source ? 0 : MAX_FAN);
  if (position >= (is_source ? num_sources : num_destinations)) {
    return 0;
  }
  const Operand* operand = is_source ? first_source : first_destination;
  u32 member = position;
  while (op.kind == REDUCE && member >= operand->peers.count) {
    member -= operand->peers.count;
    operand++;
  }
  ResolvedOperand resolved = resolve_member(channel, work, plan, at, *operand, member, is_source);
  u32 shard = evaluate(op.shard, at.round, op.kind == COPY ? member : 0, work.partner);
  u64 bytes = shard_length(plan, shard, evaluate(op.span, at.round, 0, work.partner), at.chunk);
  if (op.kind == COPY) {
    // A copy leaves out the member whose message would be to itself.
    const Operand& message = is_message(*first_source) ? *first_source : *first_destination;
    if (is_message(message) &&
        evaluate(message.peers.rank, at.round, member, work.partner) == channel.comm.rank) {
      bytes = 0;
    }
  } else if (resolved.address == 0 && is_message(*operand)) {
    // In a reduction, a rank's message to itself is its own input or output.
    resolved.address = (is_source ? work.input : work.output) + shard_offset(plan, shard, at.chunk);
    resolved.is_own_input = is_source;
  }
  u64* addresses = is_source ? operands.sources : operands.destinations;
  addresses[position] = resolved.address;
  if (is_source) {
    operands.bytes[position] = bytes;
  }
  if (resolved.is_own_input) {
    op_header.own_input = position;
  }
  return resolved.has_failed ? WAIT_FAILED : resolved.signal;
}

// Returns false on failure.
INLINE bool run_op(const Work& work, const Plan& plan, u32 number, const Position& at,
                   const Op& op) {
  u64 signal = threadIdx.x < 2 * MAX_FAN ? resolve_operand(work, plan, number, at, op) : 0;
  if (__syncthreads_or(signal == WAIT_FAILED)) {
    return false;
  }
  if (op.kind != WAIT_OR_SIGNAL) {
    execute_op(work, plan, number, op_header);
  }
  __syncthreads();
  if (signal != 0) {
    signal_semaphore(plan_args.comm, signal);
  }
  if (work.reduction.scaling != UNSCALED) {
    if (threadIdx.x == 0) {
      op_header.own_input = NONE;
    }
    __syncthreads();
  }
  return true;
}

INLINE const Op* op_after(const Op* op) {
  return (const Op*)((const Operand*)(op + 1) + op->num_sources + op->num_destinations);
}

// Runs each stage for all of the channel's chunks. Returns false on failure.
INLINE bool run_program(const Work& work, const Plan& plan, u32 number, const Program& program) {
  const Op* op = (const Op*)((const Peers*)(&program + 1) + program.num_peer_sets);
  u32 group = number / plan.channels_per_group;
  u32 groups = work.channels / plan.channels_per_group;
  if (is_control_thread()) {
    start_channel(plan_args.comm, work, plan, number);
  }
  if (group >= plan.chunks) {
    return true;
  }
  u64 iterations =
      plan.is_direct || plan.chunks <= groups ? 1 : (plan.chunks - group + groups - 1) / groups;
  Position at = {group, 0, iterations, 0};
  // Ops differ in size, so a place in the program is both a pointer and an index. They are not in
  // one structure, because the compiler would then forget that the pointer is to shared memory.
  u32 index = 0;
  const Op* loop_start = op;
  u32 loop_index = 0;
  const Op* stage_start = op;
  u32 stage_index = 0;
#pragma unroll 1
  while (index < program.num_ops) {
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
      at.chunk = group + at.iteration * groups;
      if (at.iteration != 0 && is_control_thread()) {
        record_iterations(at.iteration, iterations);
      }
    }
    loop_start = op;
    loop_index = index;
  }
  return true;
}

INLINE const Program& program_of(const Plan& plan, u32 number) {
  return *(const Program*)(plan_args.words + plan.programs[number % 2]);
}

INLINE PeerSets peers_of(const Work& work, const Program& program) {
  return {(const Peers*)(&program + 1), program.num_peer_sets, work.partner};
}

INLINE bool has_failed_earlier(const DevComm& comm) {
  u64 failure = load_relaxed(comm.buffer + COMM_FAILURE);
  if (failure != 0) {
    note_failure(failure);
  }
  return failure != 0;
}

// Claims scratch and exchanges handshakes.
OUTLINED Outcome open_channel(const Work& work, const Plan& plan, u32 number) {
  const DevComm& comm = plan_args.comm;
  const Channel channel = channel_of(work, number);
  const Program& program = program_of(plan, number);
  const PeerSets peers = peers_of(work, program);
  bool has_failed = false;
  // These three tasks are on different warps, so that their loads overlap.
  if (is_control_thread()) {
    has_failed = !acquire_scratch(channel, work, number, program.needs_scratch);
  }
  if (threadIdx.x == THREADS / 2 && comm.buffer != 0) {
    has_failed = has_failed_earlier(comm);
  }
  peers.each(comm.rank, [&](u32 peer) {
    if (peer < MAX_FAN) {
      cached_conns[peer] = load_conn(channel, peer);
    }
  });
  if (__syncthreads_or(has_failed)) {
    return FAILED_BEFORE_HANDSHAKE;
  }
  if (is_control_thread() && comm.buffer != 0) {
    open_record(comm);
  }

  peers.each(comm.rank, [&](u32 peer) {
    const PeerConn conn = conn_of(channel, peer);
    u64 kind = plan.is_direct ? work.signature[0] : work.signature[0] & SIGNATURE_MASK;
    u64 first_address = plan.is_direct ? work.input : own_scratch;
    send_handshake(channel.peer_pad(conn.comm_buffer), conn.sequence, kind, work.signature[1],
                   first_address, work.output);
  });
  bool is_any_inaccessible = !(work.signature[0] & PEER_ACCESSIBLE);
  peers.each(comm.rank, [&](u32 peer) {
    const Handshake handshake =
        receive_handshake<true>(channel, peer, conn_of(channel, peer).sequence, work.signature);
    has_failed |= handshake.kind == 0;
    is_any_inaccessible |= !(handshake.kind & PEER_ACCESSIBLE);
    if (peer < MAX_FAN) {
      cached_conns[peer].addresses[0] = handshake.addresses[0];
      cached_conns[peer].addresses[1] = handshake.addresses[1];
    }
  });
  if (__syncthreads_or(has_failed)) {
    return FAILED;
  }
  return __syncthreads_or(is_any_inaccessible) && plan.is_direct && work.has_fallback ? FALLS_BACK
                                                                                      : PROCEEDS;
}

// Passes the exit barrier and releases the scratch. Returns false on failure.
OUTLINED bool close_channel(const Work& work, const Plan& plan, u32 number, Outcome outcome) {
  const DevComm& comm = plan_args.comm;
  const Channel channel = channel_of(work, number);
  PeerSets peers = peers_of(work, program_of(plan, number));
  bool has_failed = is_failure(outcome);
  if (outcome == PROCEEDS && plan.is_direct) {
    peers.each(comm.rank, [&](u32 peer) {
      signal_semaphore(comm,
                       peer_semaphore(channel, conn_of(channel, peer).comm_buffer, EXIT_BARRIER));
    });
    peers.each(comm.rank,
               [&](u32 peer) { has_failed |= !wait_semaphore(channel, peer, EXIT_BARRIER); });
    has_failed = __syncthreads_or(has_failed);
  }
  if (outcome == FAILED_BEFORE_HANDSHAKE) {
    peers.count = 0;
  }
  // Scratch that a peer may still write to stays claimed.
  if (has_failed && !abort_channel(channel.own_row, channel.peer_row, peers)) {
    return false;
  }
  if (!has_failed) {
    peers.each(comm.rank,
               [&](u32 peer) { channel.commit_sequence(peer, conn_of(channel, peer).sequence); });
  }
  if (is_control_thread()) {
    end_channel(comm, work, plan, number, has_failed ? FAILED : outcome);
  }
  return !has_failed;
}

INLINE void run_own_channels() {
  const Work* work = (const Work*)plan_args.words;
  while (blockIdx.x >= work->first_block + work->blocks) {
    work++;
  }
  u32 number = blockIdx.x - work->first_block;
  u32 plan_index = 0;
#pragma unroll 1
  while (number < work->channels) {
    const Plan& plan = work->plans[plan_index];
    Outcome outcome = open_channel(*work, plan, number);
    if (outcome == PROCEEDS && !run_program(*work, plan, number, program_of(plan, number))) {
      outcome = FAILED;
    }
    if (!close_channel(*work, plan, number, outcome)) {
      return;
    }
    plan_index = outcome == FALLS_BACK;
    if (outcome == PROCEEDS) {
      number += work->blocks;
    }
    __syncthreads();
  }
}

INLINE void interpret(const PlanArgs& args) {
  static_assert(sizeof(args) / 8 <= THREADS, "a thread copies one word");
  if (threadIdx.x < sizeof(DevComm) / 8 + args.comm.interpreted_words) {
    ((u64*)&plan_args)[threadIdx.x] = ((const u64*)&args)[threadIdx.x];
  }
  if (is_control_thread()) {
    reset_block_state(args.comm);
    op_header.own_input = NONE;
  }
  __syncthreads();
  run_own_channels();
}
