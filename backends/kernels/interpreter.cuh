// Runs any direct or staged plan. A block is a lane; in each step a thread serves one operand,
// waiting for its flag and locating it, and then all threads move the bytes.
#pragma once
#include "tiles.cuh"

__shared__ Launch launch;
__shared__ Listing listing;

INLINE Channel channel_of(const Job& job, u32 number) { return {launch.seat, job.own_set + number, job.peer_set + number}; }

// Where a channel is in its loops.
struct Position {
  u64 tile, turn, turns;
  u32 round;
};

// What the channel knows of a peer. The first ranks' are kept at hand; others' are read again.
struct Contact {
  u64 arena, pool, sequence;
  u64 addresses[2];  // from its greeting
};
__shared__ Contact contacts_at_hand[MAX_FAN];

OUTLINED Contact read_contact(const Channel channel, u32 peer) {
  Contact contact = {peer_field(channel.seat, peer, PEER_ARENA), peer_field(channel.seat, peer, PEER_POOL), channel.sequence(peer)};
  if (peer < MAX_FAN) return contact;
  load_pair(greeting_in(channel.own_mailbox(peer), contact.sequence) + 16, contact.addresses[0], contact.addresses[1]);
  contact.addresses[0] &= PAYLOAD, contact.addresses[1] &= PAYLOAD;
  return contact;
}

INLINE Contact contact_of(const Channel& channel, u32 peer) { return peer < MAX_FAN ? contacts_at_hand[peer] : read_contact(channel, peer); }

struct Operand {
  u64 address;  // 0 for a message to oneself
  u64 signal;   // the flag to raise after the move, or 0
  bool is_own_input, failed;
};

INLINE Operand prepare(const Channel& channel, const Job& job, const Plan& plan, const Position& at,
                       const Term& term, u32 member, bool incoming) {
  const Seat& seat = channel.seat;
  u32 peer = evaluate(term.peers.rank, at.round, member, job.partner);
  u32 index = evaluate(term.at, at.round, member, job.partner);
  Operand operand = {};
  const Contact contact = contact_of(channel, peer == seat.rank ? 0 : peer);
  if (term.storage == INPUT || term.storage == OUTPUT) {
    u64 own = term.storage == INPUT ? job.input : job.output;
    u64 theirs = term.storage == INPUT ? contact.addresses[0] : contact.addresses[1];
    operand.address = (peer == seat.rank ? own : theirs) + part_offset(plan, index, at.tile);
    operand.is_own_input = peer == seat.rank && term.storage == INPUT;
    return operand;
  }
  if (peer == seat.rank) return operand;

  u32 filled = term.flag;
  bool waits = incoming, signals = !incoming;
  if (term.storage == WINDOW_SLOT) {
    u64 number = at.turn * term.per_tile + term.first + at.round;
    filled += number % WINDOW, index = index * WINDOW + number % WINDOW;
    waits |= number >= WINDOW, signals |= number + WINDOW < at.turns * term.per_tile;
  }
  u64 slab = slab_address(own_slab, seat.arena, own_pool.address);
  if (!incoming) slab = slab_address(contact.addresses[0], contact.arena, contact.pool);
  operand.address = slab + index * plan.chunk;
  if (signals) operand.signal = peer_flag(channel, contact.arena, incoming ? filled + WINDOW : filled);
  operand.failed = waits && !take_flag(channel, peer, incoming ? filled : filled + WINDOW);
  return operand;
}

INLINE u32 operand_count(const Term* terms, u32 count) {
  u32 total = 0;
#pragma unroll 1
  for (u32 i = 0; i < count; i++) total += terms[i].peers.count;
  return total;
}

// Waits for this thread's operand, if it has one, and lists it. Returns the flag to raise after
// the move, 0 for none, or `GAVE_UP`. Outlined, so that the moves get the registers.
constexpr u64 GAVE_UP = 1;
OUTLINED u64 list_operand(const Job& job, const Plan& plan, u32 channel_number, const Position at, const Step& step) {
  const Channel channel = channel_of(job, channel_number);
  const Term *from = (const Term*)(&step + 1), *to = from + step.sources;
  u32 sources = operand_count(from, step.sources), destinations = operand_count(to, step.destinations);
  if (step.kind == COPY) sources = destinations = sources < destinations ? destinations : sources;
  if (threadIdx.x == 0) listing.kind = step.kind, listing.completes = step.marks & COMPLETES, listing.sources = sources, listing.destinations = destinations;
  bool incoming = threadIdx.x < MAX_FAN;
  u32 number = threadIdx.x - (incoming ? 0 : MAX_FAN), member = number;
  if (number >= (incoming ? sources : destinations)) return 0;
  const Term* term = incoming ? from : to;
  while (step.kind == REDUCE && member >= term->peers.count) member -= term++->peers.count;
  Operand operand = prepare(channel, job, plan, at, *term, member, incoming);

  u32 part = evaluate(step.part, at.round, step.kind == COPY ? member : 0, job.partner);
  u64 bytes = part_length(plan, part, evaluate(step.span, at.round, 0, job.partner), at.tile);
  if (step.kind == COPY) {
    // A copy leaves out the member whose message would be to itself.
    const Term& message = from->storage >= WINDOW_SLOT ? *from : *to;
    if (message.storage >= WINDOW_SLOT && evaluate(message.peers.rank, at.round, member, job.partner) == channel.seat.rank) bytes = 0;
  } else if (operand.address == 0 && term->storage >= WINDOW_SLOT) {
    operand.address = (incoming ? job.input : job.output) + part_offset(plan, part, at.tile);
    operand.is_own_input = incoming;
  }
  (incoming ? operands.sources : operands.destinations)[number] = operand.address;
  if (incoming) operands.bytes[number] = bytes;
  if (operand.is_own_input) listing.own_input = number;
  return operand.failed ? GAVE_UP : operand.signal;
}

// Returns false on failure.
INLINE bool run_step(const Job& job, const Plan& plan, u32 number, const Position& at, const Step& step) {
  u64 signal = threadIdx.x < 2 * MAX_FAN ? list_operand(job, plan, number, at, step) : 0;
  if (__syncthreads_or(signal == GAVE_UP)) return false;
  if (step.kind != FLAGS) move_listed(job, plan, number, listing);
  __syncthreads();
  if (signal != 0) raise(launch.seat, signal);
  if (job.reduction.scales) {
    if (threadIdx.x == 0) listing.own_input = NO_OPERAND;
    __syncthreads();
  }
  return true;
}

// Runs each phase for all of the channel's tiles. Returns false on failure.
INLINE bool run_steps(const Job& job, const Plan& plan, u32 number, const Program& program) {
  const Step* step = (const Step*)((const Peers*)(&program + 1) + program.greets);
  u32 stripe = number / plan.channels_per_stripe, stripes = job.channels / plan.channels_per_stripe;
  if (threadIdx.x == THREADS - 1) start_channel(launch.seat, job, plan, number);
  if (stripe >= plan.tiles) return true;
  u64 turns = plan.direct || plan.tiles <= stripes ? 1 : (plan.tiles - stripe + stripes - 1) / stripes;
  Position at = {stripe, 0, turns, 0};
  const Step *loop = step, *phase = step;
  u32 index = 0, loop_index = 0, phase_index = 0;
#pragma unroll 1
  while (index < program.steps) {
    if (!run_step(job, plan, number, at, *step)) return false;
    const Step& done = *step;
    step = (const Step*)((const Term*)(step + 1) + done.sources + done.destinations), index++;
    if (!(done.marks & ENDS_LOOP)) continue;
    if (++at.round < done.rounds) {
      step = loop, index = loop_index;
      continue;
    }
    at.round = 0;
    if (done.marks & ENDS_PHASE) {
      if (++at.turn < turns) step = phase, index = phase_index;
      else at.turn = 0, phase = step, phase_index = index;
      at.tile = stripe + at.turn * stripes;
      if (at.turn != 0 && threadIdx.x == THREADS - 1) store_relaxed(trouble.record + RECORD_TILES, at.turn << 32 | turns);
    }
    loop = step, loop_index = index;
  }
  return true;
}

INLINE const Program& program_of(const Plan& plan, u32 number) { return *(const Program*)(launch.words + plan.programs[number % 2]); }

INLINE Contacts contacts_of(const Job& job, const Program& program) { return {(const Peers*)(&program + 1), program.greets, job.partner}; }

// Claims a slab and exchanges greetings.
OUTLINED Outcome open_channel(const Job& job, const Plan& plan, u32 number) {
  const Seat& seat = launch.seat;
  const Channel channel = channel_of(job, number);
  const Program& program = program_of(plan, number);
  const Contacts contacts = contacts_of(job, program);
  bool failed = false;
  // Three warps, so that their trips to memory overlap.
  if (threadIdx.x == THREADS - 1) failed = !begin_channel(channel, job, number, program.needs_slab);
  if (threadIdx.x == THREADS / 2 && seat.arena != 0) failed = has_failed_earlier(seat);
  contacts.each(seat.rank, [&](u32 peer) {
    if (peer < MAX_FAN) contacts_at_hand[peer] = read_contact(channel, peer);
  });
  if (__syncthreads_or(failed)) return FAILED_EARLIER;
  if (threadIdx.x == THREADS - 1 && seat.arena != 0) open_record(seat);

  contacts.each(seat.rank, [&](u32 peer) {
    const Contact contact = contact_of(channel, peer);
    u64 kind = plan.direct ? job.signature[0] : job.signature[0] % EXPOSED, address = plan.direct ? job.input : own_slab;
    send_greeting(channel.peer_mailbox(contact.arena), contact.sequence, kind, job.signature[1], address, job.output);
  });
  bool hidden = !(job.signature[0] & EXPOSED);
  contacts.each(seat.rank, [&](u32 peer) {
    const Greeting greeting = take_greeting<true>(channel, peer, contact_of(channel, peer).sequence, job.signature);
    failed |= greeting.kind == 0, hidden |= !(greeting.kind & EXPOSED);
    if (peer < MAX_FAN) contacts_at_hand[peer].addresses[0] = greeting.addresses[0], contacts_at_hand[peer].addresses[1] = greeting.addresses[1];
  });
  if (__syncthreads_or(failed)) return FAILED;
  return __syncthreads_or(hidden) && plan.direct && job.has_fallback ? FALLS_BACK : GOES_ON;
}

// Exchanges farewells and lets go of the slab. Returns false on failure.
OUTLINED bool close_channel(const Job& job, const Plan& plan, u32 number, Outcome outcome) {
  const Seat& seat = launch.seat;
  const Channel channel = channel_of(job, number);
  Contacts contacts = contacts_of(job, program_of(plan, number));
  bool failed = outcome >= FAILED_EARLIER;
  if (outcome == GOES_ON && plan.direct) {
    contacts.each(seat.rank, [&](u32 peer) { raise(seat, peer_flag(channel, contact_of(channel, peer).arena, FAREWELL)); });
    contacts.each(seat.rank, [&](u32 peer) { failed |= !take_flag(channel, peer, FAREWELL); });
    failed = __syncthreads_or(failed);
  }
  if (outcome == FAILED_EARLIER) contacts.count = 0;
  // A slab that a peer may still write to stays claimed.
  if (failed && !abandon(channel.own_row, channel.peer_row, contacts)) return false;
  if (!failed) contacts.each(seat.rank, [&](u32 peer) { store_relaxed(channel.own_sequence(peer), contact_of(channel, peer).sequence); });
  if (threadIdx.x == THREADS - 1) end_channel(seat, job, plan, number, failed ? FAILED : outcome);
  return !failed;
}

INLINE void run_lane() {
  const Job* job = (const Job*)launch.words;
  while (blockIdx.x >= job->first_block + job->blocks) job++;
  u32 number = blockIdx.x - job->first_block, attempt = 0;
#pragma unroll 1
  while (number < job->channels) {
    const Plan& plan = job->plans[attempt];
    Outcome outcome = open_channel(*job, plan, number);
    if (outcome == GOES_ON && !run_steps(*job, plan, number, program_of(plan, number))) outcome = FAILED;
    if (!close_channel(*job, plan, number, outcome)) return;
    attempt = outcome == FALLS_BACK;
    if (outcome == GOES_ON) number += job->blocks;
    __syncthreads();
  }
}

INLINE void interpret(const Launch& arguments) {
  static_assert(sizeof(arguments) / 8 <= THREADS, "a thread copies one word");
  if (threadIdx.x < sizeof(Seat) / 8 + arguments.seat.words) ((u64*)&launch)[threadIdx.x] = ((const u64*)&arguments)[threadIdx.x];
  if (threadIdx.x == THREADS - 1) trouble.failure = 0, trouble.seat = arguments.seat, listing.own_input = NO_OPERAND;
  __syncthreads();
  run_lane();
}
