// The low-latency (LL) protocol: data and flags travel together, so it takes one trip and no fence.
//
// Latency here is the length of one thread's path, so a thread carries one word for one peer. Row
// `y` of the block serves rank `y`, and this rank's own row does the handshakes.
#pragma once
#include "abort.cuh"
#include "reduce_copy.cuh"

constexpr u32 LL_ROW_THREADS = LL_BUFFER_BYTES / 8;

// A word of data in an LL buffer. Only 8 bytes are written atomically, so each half has a flag. The
// receiver clears what it has read, so that no stale data can pass for new.
struct LlPacket {
  static constexpr u64 FLAG = 1ull << 32;
  static constexpr u32 BYTES = 16;
  u64 low;
  u64 high;

  static INLINE void write(u64 at, u64 word) {
    store_pair(at, FLAG | (u32)word, FLAG | (word >> 32));
  }
  static INLINE void clear(u64 at) { store_pair(at, 0, 0); }

  // Returns whether both halves have arrived.
  INLINE bool try_read(u64 at) {
    load_pair(at, low, high);
    return (low & high & FLAG) != 0;
  }

  INLINE u64 data() const { return (high << 32) | (u32)low; }
};

__shared__ u64 received[MAX_LL_RANKS][LL_ROW_THREADS];

INLINE u64 load_word(u64 at, u32 bytes) {
  return bytes == 8 && at % 8 == 0 ? *(const u64*)at : load_unaligned(at, bytes);
}

INLINE void store_word(u64 at, u32 bytes, u64 word) {
  if (bytes == 8 && at % 8 == 0) {
    *(u64*)at = word;
  } else {
    store_unaligned(at, bytes, word);
  }
}

template <class F>
INLINE u64 scaled_as(u64 word, u64 scale) {
  Totals<F, 1> totals = {};
  totals.accumulate(&word, SUM, true, true, scale);
  totals.finish(&word, 0);
  return word;
}

OUTLINED u64 scaled_word(u64 word, u32 data_type, u64 scale) {
#define SCALE(Format) word = scaled_as<Format>(word, scale)
  FOR_TYPE(data_type, SCALE)
#undef SCALE
  return word;
}

template <class F>
INLINE u64 reduce_column(u32 ranks, const Reduction& reduction) {
  Totals<F, 1> totals = {};
  u64 word = received[0][threadIdx.x];
  totals.accumulate(&word, SUM, true);
#pragma unroll 1
  for (u32 rank = 1; rank < ranks; rank++) {
    totals.accumulate(&received[rank][threadIdx.x], reduction.op, false);
  }
  totals.finish(&word, reduction.divisor);
  return word;
}

// The offset of an LL buffer of `owner`'s. Each channel has two for each other rank, which are
// used alternately. In a net buffer a third follows, in which packets wait for the proxy.
template <bool IS_REMOTE>
INLINE u64 ll_buffer(const DevComm& comm, u32 channel, u32 other, u32 owner, u32 index) {
  u32 pair = channel * (comm.ranks - 1) + other - (other > owner);
  u32 buffer = pair * (IS_REMOTE ? 3 : 2) + index;
  u64 first = IS_REMOTE ? comm.net_ll_buffers : comm.ll_buffers;
  return first + buffer * LL_ROW_THREADS * LlPacket::BYTES;
}
constexpr u32 LL_OUTBOX = 2;

// Takes this thread's packet from an LL buffer. Returns false on failure.
INLINE bool receive_word(u64 buffer, u32 peer, u64& word) {
  u64 at = buffer + threadIdx.x * LlPacket::BYTES;
  LlPacket packet;
  if (!wait_for(peer, FOR_HANDSHAKE, [&] { return packet.try_read(at); })) {
    return false;
  }
  LlPacket::clear(at);
  word = packet.data();
  return true;
}

// Peers touch only the LL buffers, so a failure needs no wait.
OUTLINED void abort_ll() {
  u64 failure = publish_failure();
  for (u32 peer = 0; peer < block_state.comm.ranks; peer++) {
    pass_failure(peer_field(block_state.comm, peer, PEER_COMM_BUFFER), failure);
  }
}

// Returns false on failure.
template <bool HAS_NETWORK>
INLINE bool run_ll_channel(const LlArgs& args, u32 number) {
  const DevComm& comm = args.comm;
  const Channel channel = {comm, number, number};
  const LlPeer& row = args.peers[threadIdx.y];
  bool is_own_row = threadIdx.y == comm.rank;
  u32 peer = is_own_row ? least_of(threadIdx.x, comm.ranks - 1) : threadIdx.y;
  u32 offset_of_channel = number * args.chunk_bytes;
  u32 offset = offset_of_channel + threadIdx.x * 8;
  u32 bytes = least_of(8u, args.bytes - offset);
  bool has_word = threadIdx.x * 8 < args.chunk_bytes && offset < args.bytes;
  bool sends = has_word && row.send_offset != NONE;
  bool receives = has_word && row.receive_offset != NONE;
  bool does_handshake = is_own_row && threadIdx.x < comm.ranks && peer != comm.rank;

  u64 earlier_failure = load_relaxed(comm.buffer + COMM_FAILURE);
  u64 sequence = channel.sequence(peer);
  u64 word = sends ? load_word(args.input + row.send_offset + offset, bytes) : 0;
  // The own row's last thread has the least to do.
  bool keeps_record = is_own_row && threadIdx.x == blockDim.x - 1;
  if (keeps_record) {
    reset_block_state(comm);
    select_record(channel, args.signature);
  }
  __syncthreads();
  if (args.reduction.scaling != UNSCALED) {
    word = scaled_word(word, args.reduction.data_type, scale_of(args.reduction));
  }

  bool has_failed = earlier_failure != 0;
  u64 peer_buffer = args.peers[peer].comm_buffer;
  bool is_remote = HAS_NETWORK && peer_buffer == 0;
  u32 index = (u32)sequence % 2;
  u64 outbox = ll_buffer<true>(comm, number, peer, comm.rank, LL_OUTBOX);
  if (has_failed) {
    note_failure(earlier_failure);
  } else if (!is_own_row && sends) {
    u64 buffer = is_remote ? comm.net_buffer + outbox
                           : peer_buffer + ll_buffer<false>(comm, number, comm.rank, peer, index);
    LlPacket::write(buffer + threadIdx.x * LlPacket::BYTES, word);
  }
  // A row's first thread has the proxy send all of the row's packets.
  bool puts = is_remote && !is_own_row && sends && threadIdx.x == 0;
  if (HAS_NETWORK) {
    has_failed = __syncthreads_or(has_failed);
  }
  if (u64 failure = HAS_NETWORK && keeps_record ? remote_failure(comm) : 0) {
    note_failure(failure);
    has_failed = true;
  }
  if (puts && !has_failed) {
    u32 packets = (least_of(args.chunk_bytes, args.bytes - offset) + 7) / 8;
    u64 destination = ll_buffer<true>(comm, number, comm.rank, peer, index);
    const RemoteSignal put = {ON_HOST | outbox, ON_HOST | destination, packets * LlPacket::BYTES,
                              1};
    push_signal(channel, peer, sequence, put);
  }
  if (!has_failed && !is_own_row && receives) {
    u64 buffer = is_remote ? comm.net_buffer + ll_buffer<true>(comm, number, peer, comm.rank, index)
                           : comm.buffer + ll_buffer<false>(comm, number, peer, comm.rank, index);
    has_failed = !receive_word(buffer, peer, word);
  } else if (!has_failed && does_handshake) {
    const u64* signature = args.signature;
    if (is_remote) {
      push_handshake(channel, peer, sequence, signature[0], signature[1], 0);
    } else {
      u64 outgoing = handshake_in(channel.peer_pad(peer_buffer), sequence);
      store_handshake(outgoing, sequence, signature[0], signature[1], 0, 0);
    }
    u64 incoming =
        handshake_in(is_remote ? channel.net_pad(peer) : channel.own_pad(peer), sequence);
    has_failed = receive_handshake<false>(comm, incoming, peer, sequence, signature).kind == 0;
    if (is_remote && !has_failed && args.peers[peer].send_offset != NONE &&
        offset_of_channel < args.bytes) {
      has_failed = !wait_for_put(channel, peer, sequence, 1);
    }
  }
  received[threadIdx.y][threadIdx.x] = word;
  has_failed = __syncthreads_or(has_failed);
  if (does_handshake) {
    channel.commit_sequence(peer, sequence);
  }
  if (has_failed) {
    return false;
  }
  if (keeps_record) {
    close_record(args.chunk_bytes);
  }

  if (args.reduces) {
    if (threadIdx.y != 0) {
      return true;
    }
#define REDUCE_COLUMN(Format) word = reduce_column<Format>(comm.ranks, args.reduction)
    // The switch's jump table is a cache miss, which the commonest types are spared.
    if (args.reduction.data_type == F32) {
      REDUCE_COLUMN(Native<float>);
    } else if (args.reduction.data_type == BF16) {
      REDUCE_COLUMN(Bfloat16);
    } else {
      FOR_TYPE(args.reduction.data_type, REDUCE_COLUMN);
    }
#undef REDUCE_COLUMN
  }
  if (receives) {
    store_word(args.output + row.receive_offset + offset, bytes, word);
  }
  return true;
}

template <bool HAS_NETWORK>
INLINE void run_ll_channels(const LlArgs& args) {
#pragma unroll 1
  for (u32 channel = blockIdx.x; channel < args.channels; channel += gridDim.x) {
    if (run_ll_channel<HAS_NETWORK>(args, channel)) {
      continue;
    }
    if (threadIdx.x == 0 && threadIdx.y == 0) {
      abort_ll();
    }
    return;
  }
}
