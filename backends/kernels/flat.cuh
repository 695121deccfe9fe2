// Runs flat plans, in which a few ranks all talk to each other and each chunk takes a few ops. The
// host has worked out the operands, which halves the time of a small message.
//
// Two threads serve each peer: one for what comes from it, and one for what goes to it.
#pragma once
#include "channel.cuh"

// Such a thread's state is in shared memory, because a reduce-copy needs all the registers.
struct PeerSlot {
  u64 sequence;
  // The peer's input and output, or its scratch.
  u64 addresses[2];
  // The semaphore to signal after the op, or 0.
  u64 signal;
};
__shared__ PeerSlot peer_slots[2 * MAX_FLAT_RANKS];

INLINE bool has_peer_slot() { return threadIdx.x < 2 * MAX_FLAT_RANKS; }
INLINE u32 served_rank() { return threadIdx.x % MAX_FLAT_RANKS; }
INLINE bool serves_sources() { return threadIdx.x < MAX_FLAT_RANKS; }
INLINE bool serves_peer(const DevComm& comm) {
  return has_peer_slot() && served_rank() < comm.ranks && served_rank() != comm.rank;
}

// Puts the thread's operand in `operands`, and waits until it is ready. Returns false on failure.
INLINE bool resolve_flat(const Channel& channel, const Work& work, const Plan& plan,
                         const FlatPeer& peer, u32 op, u32 iteration) {
  PeerSlot& own = peer_slots[threadIdx.x];
  bool is_source = serves_sources();
  const FlatOperand operand = peer.operands[op][!is_source];
  u32 slot = iteration % PIPELINE_DEPTH;
  u32 data_ready = (operand.storage == BROADCAST_SLOT ? BROADCAST_SEMAPHORES : 0) + slot;
  u32 credit = data_ready + PIPELINE_DEPTH;
  u64 chunk = channel.own_row + (u64)iteration * work.channels;
  own.signal = 0;
  if (operand.storage == UNUSED) {
    return true;
  }
  u64 address;
  bool must_wait = false;
  if (operand.storage < REDUCE_SLOT) {
    u64 own_buffer = operand.storage == OWN_INPUT ? work.input : work.output;
    address =
        operand.storage < PEER_INPUT ? own_buffer : own.addresses[operand.storage - PEER_INPUT];
    address += shard_offset(plan, operand.at, chunk);
  } else {
    address = is_source ? scratch_address(own_scratch, channel.comm.buffer, own_pool.address)
                        : own.addresses[0];
    address += (operand.at * PIPELINE_DEPTH + slot) * plan.chunk_bytes;
    // A sender needs no credit for a fresh slot, and a receiver gives none for a slot's last use.
    bool is_slot_fresh = iteration < PIPELINE_DEPTH;
    must_wait = is_source || !is_slot_fresh;
    if (!is_source || chunk + PIPELINE_DEPTH * work.channels < plan.chunks) {
      own.signal = peer_semaphore(channel, peer.comm_buffer, is_source ? credit : data_ready);
    }
  }
  u64* addresses = is_source ? operands.sources : operands.destinations;
  addresses[operand.position] = address;
  if (is_source) {
    operands.bytes[operand.position] = shard_length(plan, operand.shard, 1, chunk);
  }
  return !must_wait || wait_semaphore(channel, served_rank(), is_source ? data_ready : credit);
}

// Claims scratch and exchanges handshakes.
INLINE Outcome open_flat(const Channel& channel, const Work& work, const FlatPlans& flat,
                         bool is_fallback) {
  const DevComm& comm = channel.comm;
  u32 peer = served_rank();
  const FlatPeer& flat_peer = flat.peers[peer];
  bool has_peer = serves_peer(comm);
  bool is_direct = work.plans[is_fallback].is_direct;
  bool has_failed = false;
  // These loads come first, so that they overlap with the control thread's.
  u64 sequence = has_peer ? channel.sequence(peer) : 0;
  u64 pad = has_peer ? channel.peer_pad(flat_peer.comm_buffer) : 0;
  u64 pool = has_peer && !is_direct ? peer_field(comm, peer, PEER_POOL) : 0;
  if (is_control_thread()) {
    reset_block_state(comm);
    u64 earlier_failure = load_relaxed(comm.buffer + COMM_FAILURE);
    has_failed = !acquire_scratch(channel, work, channel.own_row, flat.needs_scratch[is_fallback]);
    has_failed |= earlier_failure != 0;
    if (earlier_failure != 0) {
      block_state.failure = earlier_failure;
    }
  }
  if (__syncthreads_or(has_failed)) {
    return FAILED_BEFORE_HANDSHAKE;
  }
  if (is_control_thread()) {
    open_record(comm);
  }

  u64 kind = is_direct ? work.signature[0] : work.signature[0] & SIGNATURE_MASK;
  if (has_peer && serves_sources()) {
    u64 first_address = is_direct ? flat_peer.remote_addrs[0] : own_scratch;
    send_handshake(pad, sequence, kind, work.signature[1], first_address,
                   flat_peer.remote_addrs[1]);
  }
  // If any rank started zero-copy and any cannot, all restart through scratch.
  bool must_restart = is_direct && !(kind & PEER_ACCESSIBLE);
  if (has_peer) {
    const Handshake handshake = receive_handshake<true>(channel, peer, sequence, work.signature);
    has_failed = handshake.kind == 0;
    bool is_peer_staged = !(handshake.kind & PEER_ACCESSIBLE);
    must_restart |= is_direct == is_peer_staged;
    u64 first_address = is_direct
                            ? handshake.addresses[0]
                            : scratch_address(handshake.addresses[0], flat_peer.comm_buffer, pool);
    peer_slots[threadIdx.x] = {sequence, {first_address, handshake.addresses[1]}};
  }
  if (__syncthreads_or(has_failed)) {
    return FAILED;
  }
  return work.has_fallback && __syncthreads_or(must_restart) ? FALLS_BACK : PROCEEDS;
}

// Returns false on failure.
INLINE bool run_flat_ops(const Channel& channel, const Work& work, const FlatPlans& flat,
                         bool is_fallback) {
  const Plan& plan = work.plans[is_fallback];
  bool resolves = has_peer_slot();
  if (is_control_thread()) {
    start_channel(channel.comm, work, plan, channel.own_row);
  }
#pragma unroll 1
  for (u32 iteration = 0; channel.own_row + (u64)iteration * work.channels < plan.chunks;
       iteration++) {
    // The fallback's ops follow those of the first plan.
#pragma unroll 1
    for (u32 op = is_fallback ? flat.num_ops[0] : 0;
         op < flat.num_ops[0] + (is_fallback ? flat.num_ops[1] : 0); op++) {
      bool has_failed =
          resolves && !resolve_flat(channel, work, plan, flat.peers[served_rank()], op, iteration);
      if (__syncthreads_or(has_failed)) {
        return false;
      }
      execute_op(work, plan, channel.own_row, flat.headers[op]);
      __syncthreads();
      if (resolves && peer_slots[threadIdx.x].signal != 0) {
        signal_semaphore(channel.comm, peer_slots[threadIdx.x].signal);
      }
    }
    // A direct op has covered all of the channel's chunks.
    if (plan.is_direct) {
      break;
    }
    if (is_control_thread()) {
      record_iterations(iteration + 1ull, flat.iterations);
    }
  }
  return true;
}

INLINE Outcome run_flat_channel(const DevComm& comm, const Work& work, const FlatPlans& flat,
                                u32 number, bool is_fallback) {
  const Channel channel = {comm, number, number};
  Outcome outcome = open_flat(channel, work, flat, is_fallback);
  if (is_failure(outcome)) {
    return outcome;
  }
  if (outcome == PROCEEDS && !run_flat_ops(channel, work, flat, is_fallback)) {
    return FAILED;
  }
  bool has_peer = serves_peer(comm) && serves_sources();
  // The exit barrier keeps the program from reusing its buffers while peers still read them.
  if (outcome == PROCEEDS && work.plans[is_fallback].is_direct) {
    if (has_peer) {
      signal_semaphore(
          comm, peer_semaphore(channel, flat.peers[served_rank()].comm_buffer, EXIT_BARRIER));
    }
    if (__syncthreads_or(has_peer && !wait_semaphore(channel, served_rank(), EXIT_BARRIER))) {
      return FAILED;
    }
  }
  if (has_peer) {
    channel.commit_sequence(served_rank(), peer_slots[threadIdx.x].sequence);
  }
  return outcome;
}

OUTLINED bool abort_flat(u32 number, bool has_sent_handshakes) {
  __shared__ Peers all_ranks;
  if (threadIdx.x == 0) {
    Index member = {};
    member.per_member = 1;
    member.form = LINEAR;
    all_ranks = {member, block_state.comm.ranks};
  }
  u32 num_sets = has_sent_handshakes ? 1 : 0;
  return abort_channel(number, number, {&all_ranks, num_sets, 0});
}

INLINE void run_flat(const PlanArgs& args) {
  const DevComm& comm = args.comm;
  const Work& work = *(const Work*)args.words;
  const FlatPlans& flat = *(const FlatPlans*)(&work + 1);
  bool is_fallback = flat.starts_with_fallback;
#pragma unroll 1
  for (u32 number = blockIdx.x; number < work.channels;) {
    Outcome outcome = run_flat_channel(comm, work, flat, number, is_fallback);
    bool has_failed = is_failure(outcome);
    // Scratch that a peer may still write to stays claimed.
    if (has_failed && !abort_flat(number, outcome == FAILED)) {
      return;
    }
    if (is_control_thread()) {
      end_channel(comm, work, work.plans[is_fallback], number, outcome);
    }
    if (has_failed) {
      return;
    }
    is_fallback = outcome == FALLS_BACK || flat.starts_with_fallback;
    if (outcome == PROCEEDS) {
      number += gridDim.x;
    }
    // The next channel reads sequence numbers that other threads have written.
    __syncthreads();
  }
}
