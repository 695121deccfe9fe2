// Runs flat plans: those of a few ranks that all greet each other and take a few steps for each
// tile. The host has worked out the operands, which halves the time of a small message.
//
// Two threads serve each rank, one what comes from it and one what goes to it.
#pragma once
#include "tiles.cuh"

// What such a thread keeps over a move, which needs all the registers.
struct Server {
  u64 sequence;
  u64 addresses[2];  // of its rank's buffers, or of its slab
  u64 signal;        // the flag to raise after the move, or 0
};
__shared__ Server servers[2 * MAX_FLAT_RANKS];

INLINE u32 served_rank() { return threadIdx.x % MAX_FLAT_RANKS; }
INLINE bool serves_incoming() { return threadIdx.x < MAX_FLAT_RANKS; }
INLINE bool serves_peer(const Seat& seat) { return threadIdx.x < 2 * MAX_FLAT_RANKS && served_rank() < seat.ranks && served_rank() != seat.rank; }

// Waits for the thread's operand and lists it. Returns false on failure.
INLINE bool list_flat(const Channel& channel, const Job& job, const Plan& plan, const FlatPeer& row, u32 step, u32 turn) {
  Server& server = servers[threadIdx.x];
  bool incoming = serves_incoming(), waits = false;
  const FlatOperand operand = row.operands[2 * step + !incoming];
  u32 filled = (operand.storage == OUTWARD_SLOT ? OUTWARD : 0) + turn % WINDOW;
  u64 address, tile = channel.own_row + (u64)turn * job.channels;
  server.signal = 0;
  if (operand.storage == UNUSED) return true;
  if (operand.storage < INWARD_SLOT) {
    u64 own = operand.storage == OWN_INPUT ? job.input : job.output;
    address = (operand.storage < PEER_INPUT ? own : server.addresses[operand.storage - PEER_INPUT]) + part_offset(plan, operand.at, tile);
  } else {
    address = incoming ? slab_address(own_slab, channel.seat.arena, own_pool.address) : server.addresses[0];
    address += (operand.at * WINDOW + turn % WINDOW) * plan.chunk;
    waits = incoming || turn >= WINDOW;
    if (!incoming || tile + WINDOW * job.channels < plan.tiles) server.signal = peer_flag(channel, row.arena, incoming ? filled + WINDOW : filled);
  }
  (incoming ? operands.sources : operands.destinations)[operand.position] = address;
  if (incoming) operands.bytes[operand.position] = part_length(plan, operand.part, 1, tile);
  return !waits || take_flag(channel, served_rank(), incoming ? filled : filled + WINDOW);
}

// Claims a slab and exchanges greetings.
INLINE Outcome open_flat(const Channel& channel, const Job& job, const Flat& flat, bool falls_back) {
  const Seat& seat = channel.seat;
  u32 peer = served_rank();
  const FlatPeer& row = flat.peers[peer];
  bool hears = serves_peer(seat), failed = false, direct = job.plans[falls_back].direct;
  u64 sequence = hears ? channel.sequence(peer) : 0, mailbox = hears ? channel.peer_mailbox(row.arena) : 0;
  u64 pool = hears && !direct ? peer_field(seat, peer, PEER_POOL) : 0;
  if (threadIdx.x == THREADS - 1) {
    trouble.failure = 0, trouble.seat = seat;
    u64 earlier = load_relaxed(seat.arena + ARENA_FAILURE);
    failed = !begin_channel(channel, job, channel.own_row, flat.needs_slab[falls_back]) | (earlier != 0);
    if (earlier != 0) trouble.failure = earlier;
  }
  if (__syncthreads_or(failed)) return FAILED_EARLIER;
  if (threadIdx.x == THREADS - 1) open_record(seat);

  u64 kind = direct ? job.signature[0] : job.signature[0] % EXPOSED;
  if (hears && serves_incoming()) send_greeting(mailbox, sequence, kind, job.signature[1], direct ? row.views[0] : own_slab, row.views[1]);
  // Ranks begin anew, staged, if one has begun direct and one has not exposed its buffers.
  bool objects = direct && !(kind & EXPOSED);
  if (hears) {
    const Greeting greeting = take_greeting<true>(channel, peer, sequence, job.signature);
    failed = greeting.kind == 0, objects |= direct == !(greeting.kind & EXPOSED);
    u64 first = direct ? greeting.addresses[0] : slab_address(greeting.addresses[0], row.arena, pool);
    servers[threadIdx.x] = {sequence, {first, greeting.addresses[1]}};
  }
  if (__syncthreads_or(failed)) return FAILED;
  return job.has_fallback && __syncthreads_or(objects) ? FALLS_BACK : GOES_ON;
}

// Returns false on failure.
INLINE bool run_flat_steps(const Channel& channel, const Job& job, const Flat& flat, bool falls_back) {
  const Plan& plan = job.plans[falls_back];
  bool serves = threadIdx.x < 2 * MAX_FLAT_RANKS;
  if (threadIdx.x == THREADS - 1) start_channel(channel.seat, job, plan, channel.own_row);
#pragma unroll 1
  for (u32 turn = 0; channel.own_row + (u64)turn * job.channels < plan.tiles; turn++) {
#pragma unroll 1
    for (u32 step = falls_back ? flat.steps[0] : 0; step < flat.steps[0] + (falls_back ? flat.steps[1] : 0); step++) {
      if (__syncthreads_or(serves && !list_flat(channel, job, plan, flat.peers[served_rank()], step, turn))) return false;
      move_listed(job, plan, channel.own_row, flat.listings[step]);
      __syncthreads();
      if (serves && servers[threadIdx.x].signal != 0) raise(channel.seat, servers[threadIdx.x].signal);
    }
    if (plan.direct) break;
    if (threadIdx.x == THREADS - 1) store_relaxed(trouble.record + RECORD_TILES, (turn + 1ull) << 32 | flat.turns);
  }
  return true;
}

// Runs a channel with the job's plan, or with its fallback.
INLINE Outcome run_flat_channel(const Seat& seat, const Job& job, const Flat& flat, u32 number, bool falls_back) {
  const Channel channel = {seat, number, number};
  Outcome outcome = open_flat(channel, job, flat, falls_back);
  if (outcome >= FAILED_EARLIER) return outcome;
  if (outcome == GOES_ON && !run_flat_steps(channel, job, flat, falls_back)) return FAILED;
  bool speaks = serves_peer(seat) && serves_incoming();
  if (outcome == GOES_ON && job.plans[falls_back].direct) {
    if (speaks) raise(seat, peer_flag(channel, flat.peers[served_rank()].arena, FAREWELL));
    if (__syncthreads_or(speaks && !take_flag(channel, served_rank(), FAREWELL))) return FAILED;
  }
  if (speaks) store_relaxed(channel.own_sequence(served_rank()), servers[threadIdx.x].sequence);
  return outcome;
}

OUTLINED bool abandon_flat(u32 number, bool has_greeted) {
  __shared__ Peers everyone;
  if (threadIdx.x == 0) everyone = {{0, 0, 0, 0, 1, LINEAR}, trouble.seat.ranks};
  return abandon(number, number, {&everyone, has_greeted, 0});
}

INLINE void run_flat(const Launch& arguments) {
  const Seat& seat = arguments.seat;
  const Job& job = *(const Job*)arguments.words;
  const Flat& flat = *(const Flat*)(&job + 1);
  bool falls_back = flat.starts_with_fallback;
#pragma unroll 1
  for (u32 number = blockIdx.x; number < job.channels;) {
    Outcome outcome = run_flat_channel(seat, job, flat, number, falls_back);
    bool failed = outcome >= FAILED_EARLIER;
    // A slab that a peer may still write to stays claimed.
    if (failed && !abandon_flat(number, outcome == FAILED)) return;
    if (threadIdx.x == THREADS - 1) end_channel(seat, job, job.plans[falls_back], number, outcome);
    if (failed) return;
    falls_back = outcome == FALLS_BACK || flat.starts_with_fallback;
    if (outcome == GOES_ON) number += gridDim.x;
    // The next channel reads sequences that other threads have written.
    __syncthreads();
  }
}
