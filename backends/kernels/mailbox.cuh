// Greetings, waits and failure: the protocol of the engine's `lane` module.
#pragma once
#include "abi.cuh"

constexpr u64 PAYLOAD = (1ull << TAG_SHIFT) - 1;
// A wait looks at host memory, which is slow to read, once in this many nanoseconds.
constexpr u64 WATCH_INTERVAL = 1000000;
// A failed block gives up on a peer that neither finishes nor fails after this long.
constexpr u64 DEPARTURE_DEADLINE = 5000000000;

struct Trouble {
  u64 failure;        // the block's first, or 0
  u64 signature[2];   // the peer's, after a mismatch
  u64 record;         // the running channel's progress record
  u64 operation[2];   // and its signature
  // For outlined functions. Giving them the address of a kernel's parameter would turn every read
  // of it, everywhere, from a constant into a trip to memory.
  Seat seat;
};
__shared__ Trouble trouble;

INLINE u32 evaluate(const Index& index, u32 round, u32 member, u32 partner) {
  int level = index.start + index.per_round * (int)round + index.per_member * (int)member;
  if (index.modulus != 0) {
    level %= (int)index.modulus;
    if (level < 0) level += index.modulus;
  }
  if (index.form == LINEAR) return index.base + level;
  if (index.form == PARTNER) return partner;
  if (index.form == POWER) return index.base + (1 << level);
  if (index.form == FLIP) return index.base ^ 1 << level;
  return (index.base >> level ^ (index.form == OTHER_HALF)) << level;
}

INLINE u64 failure_word(u64 cause, u64 culprit, u64 reporter) {
  return cause << 2 * RANK_BITS | culprit << RANK_BITS | reporter;
}

enum PeerField { PEER_ARENA = 0, PEER_POOL = 8, PEER_STATUS = 16 };

INLINE u64 peer_field(const Seat& seat, u32 peer, PeerField field) {
  return *(const u64*)(seat.arena + ARENA_PEERS + PEER_BYTES * peer + field);
}

// One channel's mailboxes. Rows count channels over all sets of mailboxes.
struct Channel {
  const Seat& seat;
  u32 own_row, peer_row;

  INLINE u64 own_number(u32 peer) const { return (u64)own_row * seat.ranks + peer; }
  INLINE u64 peer_number() const { return (u64)peer_row * seat.ranks + seat.rank; }
  INLINE u64 own_sequence(u32 peer) const { return seat.arena + seat.sequences + 8 * own_number(peer); }
  INLINE u64 own_mailbox(u32 peer) const { return seat.arena + seat.mailboxes + MAILBOX_BYTES * own_number(peer); }
  INLINE u64 peer_mailbox(u64 arena) const { return arena + seat.mailboxes + MAILBOX_BYTES * peer_number(); }
  // The number of the greeting in progress with `peer`.
  INLINE u64 sequence(u32 peer) const { return load_relaxed(own_sequence(peer)) + 1; }
};

INLINE u64 greeting_in(u64 mailbox, u64 sequence) { return mailbox + sequence % 2 * 32; }
INLINE bool is_current(u64 word, u64 sequence) { return word >> TAG_SHIFT == (sequence & 0xff); }

// The ranks that a channel greets, dealt out to the threads of a block.
struct Contacts {
  const Peers* sets;
  u32 count, partner;

  template <class Visit> INLINE void each(u32 rank, Visit visit) const {
    u32 member = threadIdx.x;
#pragma unroll 1
    for (u32 set = 0; set < count; member -= sets[set++].count) {
#pragma unroll 1
      for (; member < sets[set].count; member += blockDim.x) {
        u32 peer = evaluate(sets[set].rank, 0, member, partner);
        if (peer != rank) visit(peer);
      }
    }
  }
};

// The progress records of the engine's `progress` module. One thread opens and closes each.
INLINE void know_record(const Channel& channel, const u64* signature) {
  trouble.record = channel.seat.arena + ARENA_PEERS + PEER_BYTES * channel.seat.ranks + RECORD_BYTES * channel.own_row;
  trouble.operation[0] = signature[0] % EXPOSED, trouble.operation[1] = signature[1];
}

INLINE void open_record(const Seat& seat) {
  store_pair(trouble.record + RECORD_TAG, seat.tag, 0);
  store_pair(trouble.record, trouble.operation[0], trouble.operation[1]);
}

INLINE void close_record(u64 moved) {
  store_relaxed(trouble.record, 0);
  atomicAdd((u64*)(trouble.record + RECORD_MOVED), moved + (moved == 0));
}

// Notes a long wait. Returns a failure that has been declared here or at `peer`, or the deadline's.
OUTLINED u64 find_failure(u32 peer, u64 awaited, u64 waited) {
  const Seat& seat = trouble.seat;
  store_relaxed(trouble.record + RECORD_TAG, seat.tag);
  store_pair(trouble.record, trouble.operation[0], trouble.operation[1]);
  store_relaxed(trouble.record + RECORD_WAIT, awaited << 32 | peer);
  u64 status = peer_field(seat, peer, PEER_STATUS);
  if (u64 word = load_relaxed(seat.arena + ARENA_FAILURE)) return word;
  if (u64 word = load_relaxed(seat.status + STATUS_REQUEST)) return word;
  if (u64 word = load_acquire(status + STATUS_FAILURE)) return word;
  if (u64 word = load_acquire(status + STATUS_REQUEST)) return word;
  // A wait for a slab names this rank; the channel that holds the slab names a better culprit.
  return waited >= seat.timeout && peer != seat.rank ? failure_word(TIMEOUT, peer, seat.rank) : 0;
}

// Spins until `ready()`, or records a failure in `trouble` and returns false.
template <class Ready> INLINE bool wait_for(u32 peer, Awaited awaited, Ready ready) {
  // Most waits end within this tight loop.
#pragma unroll 1
  for (u32 spins = 0; spins < 32; spins++)
    if (ready()) return true;
  u64 since = 0, looked = 0, failure = 0;
#pragma unroll 1
  for (u32 spins = 1; !ready(); spins++) {
    // A peer may have sent what is awaited just before it left, hence one more look.
    if (failure != 0) break;
    if (spins % 64 != 0) continue;
    if (*(volatile u64*)&trouble.failure != 0) return false;
    u64 now = nanoseconds();
    if (since == 0) since = looked = now;
    if (now - looked < WATCH_INTERVAL) continue;
    looked = now;
    failure = find_failure(peer, awaited, now - since);
  }
  if (failure == 0 || (failure >> 2 * RANK_BITS >= LEFT && ready())) {
    if (looked != since) store_relaxed(trouble.record + RECORD_WAIT, 0);
    return true;
  }
  atomicCAS(&trouble.failure, 0, failure);
  return false;
}

INLINE void send_greeting(u64 mailbox, u64 sequence, u64 kind, u64 count, u64 first, u64 second) {
  u64 place = greeting_in(mailbox, sequence), tag = sequence << TAG_SHIFT;
  store_pair(place, tag | kind, tag | count);
  store_pair(place + 16, tag | first, tag | second);
}

struct Greeting {
  u64 kind;  // 0 on failure
  u64 addresses[2];
};

// Waits for a peer's greeting and compares signatures. Only its addresses need an acquire.
template <bool WITH_ADDRESSES> INLINE Greeting take_greeting(const Channel& channel, u32 peer, u64 sequence, const u64* signature) {
  u64 place = greeting_in(channel.own_mailbox(peer), sequence), kind, count, first = 0, second = 0;
  bool arrived = wait_for(peer, FOR_GREETING, [&] {
    load_pair(place, kind, count);
    if (WITH_ADDRESSES) first = load_relaxed(place + 16), second = load_acquire(place + 24);
    return is_current(kind, sequence) & is_current(count, sequence) & !(kind & RETRACTED) &
           (!WITH_ADDRESSES | (is_current(first, sequence) & is_current(second, sequence)));
  });
  if (!arrived) return {};
  if ((kind ^ signature[0]) % EXPOSED == 0 && (count & PAYLOAD) == signature[1]) return {kind, {first & PAYLOAD, second & PAYLOAD}};
  if (atomicCAS(&trouble.failure, 0, failure_word(MISMATCH, peer, channel.seat.rank)) == 0)
    trouble.signature[0] = kind % EXPOSED, trouble.signature[1] = count & PAYLOAD;
  return {};
}

// Raises a flag once the block's earlier writes are visible. Among ranks of one GPU, a fence that
// reaches no further is much the quicker.
INLINE void raise(const Seat& seat, u64 flag) {
  if (!seat.one_device) return store_release(flag, 1);
  fence_device();
  store_relaxed(flag, 1);
}

INLINE void pass_failure(u64 arena, u64 failure) {
  if (load_relaxed(arena + ARENA_FAILURE) == 0) store_relaxed(arena + ARENA_FAILURE, failure);
}

// Records the communicator's first failure where the host and the peers see it.
INLINE u64 publish_failure() {
  const Seat& seat = trouble.seat;
  const u64* signature = trouble.operation;
  u64 earlier = atomicCAS((u64*)(seat.arena + ARENA_FAILURE), 0, trouble.failure);
  u64 failure = earlier != 0 ? earlier : trouble.failure;
  if (earlier == 0 && failure >> 2 * RANK_BITS == MISMATCH && failure % (1 << RANK_BITS) == seat.rank) {
    store_pair(seat.status + STATUS_SIGNATURES + 8, signature[1], trouble.signature[0]);
    store_relaxed(seat.status + STATUS_SIGNATURES, signature[0]);
    store_relaxed(seat.status + STATUS_SIGNATURES + 24, trouble.signature[1]);
  }
  if (load_relaxed(seat.status + STATUS_FAILURE) == 0) {
    store_relaxed(seat.status + STATUS_TAG, seat.tag);
    store_release(seat.status + STATUS_FAILURE, failure);
  }
  return failure;
}

// Ends a failed channel: retracts its greetings and outwaits the peers that may have acted on
// them. Returns whether they have all let go of this rank's memory.
OUTLINED bool abandon(u32 own_row, u32 peer_row, const Contacts contacts) {
  const Seat& seat = trouble.seat;
  const Channel channel = {seat, own_row, peer_row};
  if (threadIdx.x == 0) trouble.failure = publish_failure();
  __syncthreads();
  contacts.each(seat.rank, [&](u32 peer) {
    u64 arena = peer_field(seat, peer, PEER_ARENA), sequence = channel.sequence(peer);
    pass_failure(arena, trouble.failure);
    store_relaxed(greeting_in(channel.peer_mailbox(arena), sequence), sequence << TAG_SHIFT | RETRACTED);
    store_release(channel.own_sequence(peer), sequence);
  });
  // A peer greets before it reads, but without a fence; this pause lets its greeting land.
  u64 since = nanoseconds();
  while (contacts.count != 0 && nanoseconds() - since < WATCH_INTERVAL) back_off();
  bool lingers = false;
  contacts.each(seat.rank, [&](u32 peer) {
    u64 sequence = channel.sequence(peer) - 1;
    if (!is_current(load_relaxed(greeting_in(channel.own_mailbox(peer), sequence)), sequence)) return;
    if (load_relaxed(peer_field(seat, peer, PEER_STATUS) + STATUS_REQUEST) >> 2 * RANK_BITS == DIED) return;
    u64 theirs = peer_field(seat, peer, PEER_ARENA) + seat.sequences + 8 * channel.peer_number();
    while (load_acquire(theirs) < sequence && !(lingers |= nanoseconds() - since > DEPARTURE_DEADLINE)) back_off();
  });
  return !__syncthreads_or(lingers);
}
