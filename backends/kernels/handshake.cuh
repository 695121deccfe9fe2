// The handshake that opens each operation. It is a barrier between two ranks that carries the
// operation's signature and the addresses that the peer may use.
#pragma once
#include "proxy.cuh"

// Each word has the low byte of the sequence number on top of its payload.
constexpr u64 PAYLOAD_MASK = (1ull << TAG_SHIFT) - 1;
constexpr u64 HANDSHAKE_BYTES = 32;
// Two words of signature come first, and then two addresses.
constexpr u64 HANDSHAKE_ADDRESSES = 16;

struct Handshake {
  // The signature's first word, with its flags. It is 0 on failure.
  u64 kind;
  // A direct plan gives the input and the output. A staged plan gives its scratch.
  u64 addresses[2];
};

// Handshakes alternate between two places, so that a rank may be one operation ahead of its peer.
INLINE u64 handshake_in(u64 pad, u64 sequence) { return pad + sequence % 2 * HANDSHAKE_BYTES; }

INLINE bool is_current(u64 word, u64 sequence) { return word >> TAG_SHIFT == (sequence & 0xff); }

// An inbox's entry has a send's handshake, and then an eager send's data. These are offsets into
// the receiver's comm buffer and into its net buffer.
INLINE u64 inbox_entry(const DevComm& comm, u32 sender, u64 sequence) {
  u32 entry = sender % comm.inbox_count * comm.inbox_entries + (u32)sequence % comm.inbox_entries;
  return comm.inboxes + (u64)entry * comm.inbox_entry_bytes;
}

INLINE u64 net_inbox_entry(const DevComm& comm, u32 sender, u64 sequence) {
  u32 entry = sender * (comm.inbox_entries + 1) + (u32)sequence % comm.inbox_entries;
  return comm.net_inboxes + (u64)entry * comm.inbox_entry_bytes;
}

// Where an eager send leaves its data for the proxy.
INLINE u64 net_outbox(const DevComm& comm, u32 receiver) {
  return net_inbox_entry(comm, receiver, 0) + comm.inbox_entries * comm.inbox_entry_bytes;
}

// The address of the entry in which this rank gets a peer's send.
INLINE u64 own_inbox_entry(const DevComm& comm, const Peer& peer) {
  if (peer.is_remote()) {
    return comm.net_buffer + net_inbox_entry(comm, peer.rank, peer.sequence);
  }
  return comm.buffer + inbox_entry(comm, peer.rank, peer.sequence);
}

INLINE void store_handshake(u64 at, u64 sequence, u64 kind, u64 count, u64 first_address,
                            u64 second_address) {
  u64 tag = sequence << TAG_SHIFT;
  store_pair(at, tag | kind, tag | count);
  store_pair(at + HANDSHAKE_ADDRESSES, tag | first_address, tag | second_address);
}

// A remote peer may use no address but that of scratch.
INLINE void push_handshake(const Channel& channel, u32 peer, u64 sequence, u64 kind, u64 count,
                           u64 scratch) {
  push_command(command_header(COMMAND_HANDSHAKE, channel, peer), sequence, kind, count, scratch, 0);
}

// Waits until an eager send has room. A receiver sends a handshake for each receive, which shows
// how far behind it is. One entry is left for a later send that is not eager, and does not look.
INLINE bool wait_for_inbox(const Channel& channel, const Peer& peer) {
  u32 most_ahead = channel.comm.inbox_entries - 2;
  u64 at = handshake_in(channel.pad_of(peer), peer.sequence - most_ahead);
  return peer.sequence <= most_ahead || wait_for(peer.rank, FOR_HANDSHAKE, [&] {
           return (u8)(peer.sequence - (load_acquire(at) >> TAG_SHIFT)) <= most_ahead;
         });
}

// Waits for a peer's handshake and compares signatures. Only its addresses need an acquire.
template <bool WITH_ADDRESSES>
INLINE Handshake receive_handshake(const DevComm& comm, u64 at, u32 peer, u64 sequence,
                                   const u64* signature) {
  u64 kind;
  u64 count;
  u64 first = 0;
  u64 second = 0;
  bool has_arrived = wait_for(peer, FOR_HANDSHAKE, [&] {
    load_pair(at, kind, count);
    if (WITH_ADDRESSES) {
      first = load_relaxed(at + HANDSHAKE_ADDRESSES);
      second = load_acquire(at + HANDSHAKE_ADDRESSES + 8);
    }
    // The operators are bitwise so that the loop has one branch.
    return is_current(kind, sequence) & is_current(count, sequence) &
           (!WITH_ADDRESSES | (is_current(first, sequence) & is_current(second, sequence)));
  });
  if (!has_arrived) {
    return {};
  }
  if (((kind ^ signature[0]) & SIGNATURE_MASK) == 0 && (count & PAYLOAD_MASK) == signature[1]) {
    return {kind, {first & PAYLOAD_MASK, second & PAYLOAD_MASK}};
  }
  if (note_failure(failure_word(MISMATCH, peer, comm.rank))) {
    block_state.peer_signature[0] = kind & SIGNATURE_MASK;
    block_state.peer_signature[1] = count & PAYLOAD_MASK;
  }
  return {};
}
