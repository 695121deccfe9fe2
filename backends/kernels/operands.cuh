// Works out the operands of an interpreted op. A thread resolves one, and waits for its semaphore.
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
  u32 iteration;
  u32 iterations;
  u32 round;
  // How many ops have taken a send slot, the current one too.
  u32 puts;
  Scope scope;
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

INLINE u64 incoming_handshake(const Channel& channel, const Peer& peer) {
  if (channel.own_row == channel.comm.inbox_row) {
    return own_inbox_entry(channel.comm, peer);
  }
  return handshake_in(channel.pad_of(peer), peer.sequence);
}

OUTLINED PeerConn load_conn(const Channel channel, u32 peer, bool with_addresses) {
  PeerConn conn = {peer_field(channel.comm, peer, PEER_COMM_BUFFER),
                   peer_field(channel.comm, peer, PEER_POOL), channel.sequence(peer)};
  if (with_addresses) {
    u64 handshake = incoming_handshake(channel, {peer, conn.comm_buffer, conn.sequence});
    load_pair(handshake + HANDSHAKE_ADDRESSES, conn.addresses[0], conn.addresses[1]);
    conn.addresses[0] &= PAYLOAD_MASK;
    conn.addresses[1] &= PAYLOAD_MASK;
  }
  return conn;
}

INLINE PeerConn conn_of(const Channel& channel, u32 peer, bool with_addresses) {
  return peer < MAX_FAN ? cached_conns[peer] : load_conn(channel, peer, with_addresses);
}

// What a thread signals after the op.
struct PendingSignal {
  // A local peer's semaphore, or 0 for a remote peer.
  u64 address;
  u64 sequence;
  RemoteSignal remote;
  u32 peer;
};
__shared__ PendingSignal pending_signals[2 * MAX_FAN];

// For each send slot and each position among an op's destinations, the peer of a put that may not
// have left it, or `NONE`.
__shared__ u32 unfinished_puts[MAX_PIPELINE_DEPTH][MAX_FAN];
__shared__ u64 own_host_pool;

// Where the network's slots of a scratch buffer are, as the proxy names that.
INLINE u64 network_scratch(const Plan& plan, u64 scratch) {
  const DevComm& comm = plan_args.comm;
  if (!plan.sends_on_host) {
    return scratch & ~ONLY_SEND_SLOTS;
  }
  if (!(scratch & IN_POOL)) {
    return ON_HOST | comm.net_scratch;
  }
  return ON_HOST | IN_POOL | (scratch % IN_POOL >> comm.host_shift);
}

// The address of this rank's memory that the proxy knows by this offset.
INLINE u64 own_net_address(u64 offset) {
  const DevComm& comm = plan_args.comm;
  if (offset & ON_HOST) {
    return scratch_address(offset, comm.net_buffer, own_host_pool);
  }
  return scratch_address(offset, comm.buffer, own_pool.address);
}

struct ResolvedOperand {
  // It is 0 for a message from a rank to itself.
  u64 address;
  bool is_own_input;
  bool must_signal;
  bool has_failed;
};

INLINE bool is_message(const Operand& operand) { return operand.storage >= CREDIT_SLOT; }

// Members that name the same peer are adjacent parts of one message.
INLINE bool is_joined(const Operand& operand) {
  return operand.peers.rank.per_member == 0 && is_message(operand);
}

INLINE ResolvedOperand resolve_inbox(const Peer& peer, const Position& at, bool is_source) {
  const DevComm& comm = plan_args.comm;
  ResolvedOperand resolved = {};
  if (is_source) {
    resolved.address = own_inbox_entry(comm, peer) + INBOX_HEADER_BYTES;
  } else if (!peer.is_remote()) {
    u64 entry = inbox_entry(comm, comm.rank, peer.sequence);
    resolved.address = peer.comm_buffer + entry + INBOX_HEADER_BYTES;
  } else {
    u64 source = ON_HOST | net_outbox(comm, peer.rank);
    u64 entry = ON_HOST | net_inbox_entry(comm, comm.rank, peer.sequence);
    const RemoteSignal put = {source, entry + INBOX_HEADER_BYTES, 0, at.puts};
    pending_signals[threadIdx.x] = {0, peer.sequence, put, peer.rank};
    resolved.address = own_net_address(source);
    resolved.must_signal = true;
  }
  return resolved;
}

// Finds the address of one member of an operand, and waits until it is ready. A put's data goes to
// this chunk of the op's send slot.
INLINE ResolvedOperand resolve_member(const Channel& channel, const Work& work, const Plan& plan,
                                      const Position& at, const Operand& operand, u32 member,
                                      bool is_source, u32 sent_chunk) {
  const DevComm& comm = channel.comm;
  u32 rank = evaluate(comm, operand.peers.rank, at.round, member, at.scope);
  u32 index = evaluate(comm, operand.at, at.round, member, at.scope);
  ResolvedOperand resolved = {};
  bool is_buffer = !is_message(operand);
  const PeerConn conn = conn_of(channel, rank == comm.rank ? 0 : rank, is_buffer || !is_source);
  if (is_buffer) {
    u64 own = operand.storage == INPUT ? work.input : work.output;
    u64 remote = operand.storage == INPUT ? conn.addresses[0] : conn.addresses[1];
    resolved.address = (rank == comm.rank ? own : remote) + shard_offset(plan, index, at.chunk);
    resolved.is_own_input = rank == comm.rank && operand.storage == INPUT;
    return resolved;
  }
  if (rank == comm.rank) {
    return resolved;
  }
  const Peer peer = {rank, conn.comm_buffer, conn.sequence};
  if (operand.storage == INBOX) {
    return resolve_inbox(peer, at, is_source);
  }
  u32 depth = operand.storage == CREDIT_SLOT ? plan.pipeline_depth : 1;
  u32 message = at.iteration;
  bool must_wait = is_source;
  resolved.must_signal = !is_source;
  if (operand.storage <= UNPIPELINED_SLOT) {
    u32 earlier = at.iterations * operand.earlier_messages;
    u32 rest = at.iterations * (operand.messages_per_chunk + operand.later_messages);
    message =
        earlier + at.iteration * operand.messages_per_chunk + operand.first_message + at.round;
    index = index * depth + (message & (depth - 1));
    // A sender needs no credit for a fresh slot, and a receiver gives none for a slot's last use.
    must_wait |= message >= depth;
    resolved.must_signal |= message + depth < earlier + rest;
  }
  resolved.must_signal &= member == 0 || !is_joined(operand);
  u32 data_ready = operand.semaphore;
  u32 credit = data_ready + CREDITS;
  PendingSignal signal = {0, peer.sequence, {}, rank};
  signal.remote.semaphore = is_source ? credit : data_ready;
  signal.remote.count = message + 1;
  // Slots are in the receiver's scratch.
  u64 slot = index * plan.chunk_bytes;
  if (!peer.is_remote()) {
    resolved.address =
        slot + (is_source ? scratch_address(own_scratch, comm.buffer, own_pool.address)
                          : scratch_address(conn.addresses[0], conn.comm_buffer, conn.pool));
    signal.address = semaphore_in(channel.peer_pad(peer.comm_buffer), signal.remote.semaphore);
  } else if (is_source) {
    resolved.address = own_net_address(network_scratch(plan, own_scratch)) + slot;
  } else if (operand.storage != SEMAPHORE) {
    u32 send_slot =
        plan.send_slots_offset + (at.puts & (plan.send_depth - 1)) * plan.send_slot_bytes;
    u64 source = network_scratch(plan, own_scratch) + send_slot + sent_chunk * plan.chunk_bytes;
    signal.remote.source = source;
    signal.remote.destination = network_scratch(plan, conn.addresses[0]) + slot;
    signal.remote.put_number = at.puts;
    resolved.address = own_net_address(source);
  }
  pending_signals[threadIdx.x] = signal;
  u64 awaited = semaphore_in(channel.pad_of(peer), is_source ? data_ready : credit);
  u64 word = semaphore_word(peer.sequence, message + 1 - (is_source ? 0 : depth));
  resolved.has_failed = must_wait && !wait_semaphore(awaited, rank, word);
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

enum Resolution { READY, READY_TO_SIGNAL, WAIT_FAILED };

// Puts this thread's operand, if it has one, in `operands`. It is outlined so that the reduce-copy
// gets the registers.
OUTLINED Resolution resolve_operand(const Work& work, const Plan& plan, u32 channel_number,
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
    return READY;
  }
  const Operand* operand = is_source ? first_source : first_destination;
  u32 member = position;
  while (op.kind == REDUCE && member >= operand->peers.count) {
    member -= operand->peers.count;
    operand++;
  }
  // A reduction has one result, whoever gets it.
  u32 own_member = op.kind == COPY ? member : 0;
  ResolvedOperand resolved =
      resolve_member(channel, work, plan, at, *operand, member, is_source, own_member);
  u32 shard = evaluate(channel.comm, op.shard, at.round, own_member, at.scope);
  u64 bytes =
      shard_length(plan, shard, evaluate(channel.comm, op.span, at.round, 0, at.scope), at.chunk);
  u64 earlier_parts = is_joined(*operand) ? (operand->peers.count - 1) * plan.chunk_bytes : 0;
  pending_signals[threadIdx.x].remote.bytes = earlier_parts + bytes;
  if (op.kind == COPY && is_message(*first_source) != is_message(*first_destination)) {
    // A copy leaves out the member whose message would be to itself.
    const Operand& message = is_message(*first_source) ? *first_source : *first_destination;
    if (evaluate(channel.comm, message.peers.rank, at.round, member, at.scope) ==
        channel.comm.rank) {
      bytes = 0;
    }
  } else if (resolved.address == 0 && is_message(*operand)) {
    // In a reduction or between two messages, a rank's message to itself is its own input or
    // output.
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
  return resolved.has_failed ? WAIT_FAILED : resolved.must_signal ? READY_TO_SIGNAL : READY;
}

// Threads after those that resolve operands wait for the puts of the op that had this number.
OUTLINED Resolution finish_puts(const Work& work, const Plan& plan, u32 channel_number,
                                u32 number) {
  u32& entry = unfinished_puts[number & (plan.send_depth - 1)][threadIdx.x % MAX_FAN];
  u32 peer = entry;
  if (peer == NONE) {
    return READY;
  }
  entry = NONE;
  const Channel channel = channel_of(work, channel_number);
  u64 sequence = conn_of(channel, peer, false).sequence;
  return wait_for_put(channel, peer, sequence, number) ? READY : WAIT_FAILED;
}

INLINE bool finishes_puts() { return threadIdx.x / MAX_FAN == 2; }

OUTLINED void signal_remote_peer(const Work& work, const Plan& plan, u32 channel_number) {
  const PendingSignal& signal = pending_signals[threadIdx.x];
  u32 number = signal.remote.put_number;
  if (number != 0) {
    unfinished_puts[number & (plan.send_depth - 1)][threadIdx.x % MAX_FAN] = signal.peer;
  }
  push_signal(channel_of(work, channel_number), signal.peer, signal.sequence, signal.remote);
}
