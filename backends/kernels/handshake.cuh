// The handshake that opens each operation. It is a barrier between two ranks that carries the
// operation's signature and the addresses that the peer may use.
#pragma once
#include "wait.cuh"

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

INLINE void send_handshake(u64 pad, u64 sequence, u64 kind, u64 count, u64 first_address,
                           u64 second_address) {
  u64 at = handshake_in(pad, sequence);
  u64 tag = sequence << TAG_SHIFT;
  store_pair(at, tag | kind, tag | count);
  store_pair(at + HANDSHAKE_ADDRESSES, tag | first_address, tag | second_address);
}

// Waits for a peer's handshake and compares signatures. Only its addresses need an acquire.
template <bool WITH_ADDRESSES>
INLINE Handshake receive_handshake(const Channel& channel, u32 peer, u64 sequence,
                                   const u64* signature) {
  u64 at = handshake_in(channel.own_pad(peer), sequence);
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
    return is_current(kind, sequence) & is_current(count, sequence) & !(kind & REVOKED) &
           (!WITH_ADDRESSES | (is_current(first, sequence) & is_current(second, sequence)));
  });
  if (!has_arrived) {
    return {};
  }
  if (((kind ^ signature[0]) & SIGNATURE_MASK) == 0 && (count & PAYLOAD_MASK) == signature[1]) {
    return {kind, {first & PAYLOAD_MASK, second & PAYLOAD_MASK}};
  }
  if (note_failure(failure_word(MISMATCH, peer, channel.comm.rank))) {
    block_state.peer_signature[0] = kind & SIGNATURE_MASK;
    block_state.peer_signature[1] = count & PAYLOAD_MASK;
  }
  return {};
}
