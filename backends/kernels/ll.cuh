// The low-latency (LL) protocol: data and flags travel together, so it takes one trip and no fence.
//
// Latency here is the length of one thread's path, so a thread carries one word for one peer. Row
// `y` of the block serves rank `y`, and this rank's own row does the handshakes. A
// communicator with few channels has wider LL buffers, for which a thread carries several words.
#pragma once
#include "grid_barrier.cuh"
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

  INLINE void load(u64 at) { load_pair(at, low, high); }
  INLINE bool has_arrived() const { return (low & high & FLAG) != 0; }
  INLINE u64 data() const { return (high << 32) | (u32)low; }
};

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
INLINE u64 reduce_column(const u64* column, u32 row_words, u32 ranks, const Reduction& reduction) {
  Totals<F, 1> totals = {};
  u64 word = column[0];
  totals.accumulate(&word, SUM, true);
#pragma unroll 1
  for (u32 rank = 1; rank < ranks; rank++) {
    totals.accumulate(&column[rank * row_words], reduction.op, false);
  }
  totals.finish(&word, reduction.divisor);
  return word;
}

template <class F>
INLINE u64 sum_column(const u64* column, u32 row_words, u32 ranks, f64 divisor) {
  u64 words[MAX_LL_RANKS] = {};
#pragma unroll
  for (u32 rank = 0; rank < MAX_LL_RANKS; rank++) {
    if (rank < ranks) {
      words[rank] = column[rank * row_words];
    }
  }
  Totals<F, 1> totals = {};
#pragma unroll
  for (u32 rank = 0; rank < MAX_LL_RANKS; rank++) {
    if (rank == 0 || rank < ranks) {
      totals.accumulate(&words[rank], SUM, rank == 0);
    }
  }
  totals.finish(words, divisor);
  return words[0];
}

INLINE u64 reduced_word(const LlArgs& args, const u64* column, u32 row_words) {
  const Reduction& reduction = args.reduction;
  // The switch's jump table is a cache miss, which the commonest reductions are spared.
  if (reduction.op == SUM && reduction.data_type == F32) {
    return sum_column<Native<float>>(column, row_words, args.comm.ranks, reduction.divisor);
  }
  if (reduction.op == SUM && reduction.data_type == BF16) {
    return sum_column<Bfloat16>(column, row_words, args.comm.ranks, reduction.divisor);
  }
  u64 word;
#define REDUCE_COLUMN(F) word = reduce_column<F>(column, row_words, args.comm.ranks, reduction)
  FOR_TYPE(reduction.data_type, REDUCE_COLUMN);
#undef REDUCE_COLUMN
  return word;
}

// The offset of an LL buffer of `owner`'s. Each channel has two for each other rank, which are
// used alternately. In a net buffer a third follows, in which packets wait for the proxy.
template <bool IS_REMOTE>
INLINE u64 ll_buffer(const LlArgs& args, u32 channel, u32 other, u32 owner, u32 index) {
  const DevComm& comm = args.comm;
  u32 pair = channel * (comm.ranks - 1) + other - (other > owner);
  u32 buffer = pair * (IS_REMOTE ? 3 : 2) + index;
  u64 first = IS_REMOTE ? comm.net_ll_buffers : comm.ll_buffers;
  return first + buffer * args.buffer_words * LlPacket::BYTES;
}
constexpr u32 LL_OUTBOX = 2;

// The place of a thread's word in its row.
INLINE u32 column_of(int word) { return word * blockDim.x + threadIdx.x; }

// Visits the thread's words of a chunk that has `length` bytes, with their offsets and lengths.
template <int WORDS, class Visit>
INLINE void each_word(u32 length, Visit visit) {
#pragma unroll
  for (int i = 0; i < WORDS; i++) {
    u32 offset = column_of(i) * 8;
    if (i == 0 || offset < length) {
      visit(i, offset, least_of(8u, length - offset));
    }
  }
}

// Takes this thread's packets from an LL buffer that has `bytes` of data. Returns false on failure.
template <int WORDS>
INLINE bool receive_words(u64 buffer, u32 peer, u32 bytes, u64* words) {
  auto exists = [&](int word) { return word == 0 || column_of(word) * 8 < bytes; };
  auto address = [&](int word) { return buffer + column_of(word) * LlPacket::BYTES; };
  LlPacket packets[WORDS] = {};
  bool has_arrived = wait_for(peer, FOR_HANDSHAKE, [&] {
    bool has_all = true;
#pragma unroll
    for (int i = 0; i < WORDS; i++) {
      if (exists(i)) {
        packets[i].load(address(i));
      }
    }
#pragma unroll
    for (int i = 0; i < WORDS; i++) {
      has_all &= !exists(i) | packets[i].has_arrived();
    }
    return has_all;
  });
#pragma unroll
  for (int i = 0; i < WORDS; i++) {
    if (has_arrived && exists(i)) {
      LlPacket::clear(address(i));
      words[i] = packets[i].data();
    }
  }
  return has_arrived;
}

// Returns false on failure.
template <bool HAS_NETWORK, int WORDS>
INLINE bool run_ll_channel(const LlArgs& args, u32 number) {
  __shared__ u64 received[MAX_LL_RANKS * LL_ROW_THREADS * WORDS];
  u32 row_words = WORDS == 1 ? LL_ROW_THREADS : WORDS * blockDim.x;
  const DevComm& comm = args.comm;
  const Channel channel = {comm, number, number};
  const LlPeer& row = args.peers[threadIdx.y];
  bool is_own_row = threadIdx.y == comm.rank;
  u32 peer = is_own_row ? least_of(threadIdx.x, comm.ranks - 1) : threadIdx.y;
  u32 offset_of_channel = number * args.chunk_bytes;
  u32 length = least_of(args.chunk_bytes, args.bytes - least_of(args.bytes, offset_of_channel));
  bool has_word = threadIdx.x * 8 < length;
  bool sends = has_word && row.send_offset != NONE;
  bool receives = has_word && row.receive_offset != NONE;
  bool does_handshake = is_own_row && threadIdx.x < comm.ranks && peer != comm.rank;

  // These loads come first, so that they overlap with all that is worked out before the sends.
  u64 sequence_address = channel.sequence_address(peer);
  u64 sequence_word = load_relaxed(sequence_address);
  u64 earlier_failure = load_relaxed(comm.buffer + COMM_FAILURE);
  u64 words[WORDS] = {};
  if (sends) {
    each_word<WORDS>(length, [&](int i, u32 offset, u32 bytes) {
      words[i] = load_word(args.input + row.send_offset + offset_of_channel + offset, bytes);
    });
  }
  // The own row's last thread has the least to do.
  bool keeps_record = is_own_row && threadIdx.x == blockDim.x - 1;
  if (keeps_record) {
    reset_block_state(comm);
    select_record(channel, args.signature);
  }
  u64 peer_buffer = args.peers[peer].comm_buffer;
  bool is_remote = HAS_NETWORK && peer_buffer == 0;
  u64 outbox = ll_buffer<true>(args, number, peer, comm.rank, LL_OUTBOX);
  // It is the first of two places, which are used alternately.
  u64 outgoing =
      computed_here(is_own_row ? channel.peer_pad(peer_buffer)
                               : peer_buffer + ll_buffer<false>(args, number, comm.rank, peer, 0));
  u64 sequence = current_sequence(computed_here(sequence_word));
  if (args.reduction.scaling != UNSCALED) {
    each_word<WORDS>(length, [&](int i, u32, u32) {
      words[i] = scaled_word(words[i], args.reduction.data_type, scale_of(args.reduction));
    });
  }

  bool has_failed = earlier_failure != 0;
  u32 index = (u32)sequence % 2;
  u32 buffer_offset = index * (u32)args.buffer_words * LlPacket::BYTES;
  const u64* signature = args.signature;
  if (!has_failed && !is_own_row && sends) {
    u64 buffer = is_remote ? comm.net_buffer + outbox : outgoing + buffer_offset;
    each_word<WORDS>(length, [&](int i, u32, u32) {
      LlPacket::write(buffer + column_of(i) * LlPacket::BYTES, words[i]);
    });
  } else if (!has_failed && does_handshake && !is_remote) {
    store_handshake(handshake_in(outgoing, sequence), sequence, signature[0], signature[1], 0, 0);
  }
  u64 output = computed_here(args.output + row.receive_offset + offset_of_channel);
  // A wait needs the block's state, and a put needs all of its row's packets.
  if (HAS_NETWORK) {
    has_failed = __syncthreads_or(has_failed);
  } else {
    __syncthreads();
  }
  if (earlier_failure != 0) {
    note_failure(earlier_failure);
  }
  // A row's first thread has the proxy send all of the row's packets.
  bool puts = is_remote && !is_own_row && sends && threadIdx.x == 0;
  if (u64 failure = HAS_NETWORK && keeps_record ? remote_failure(comm) : 0) {
    note_failure(failure);
    has_failed = true;
  }
  if (puts && !has_failed) {
    u32 packets = (length + 7) / 8;
    u64 destination = ll_buffer<true>(args, number, comm.rank, peer, index);
    const RemoteSignal put = {ON_HOST | outbox, ON_HOST | destination, packets * LlPacket::BYTES,
                              1};
    push_signal(channel, peer, sequence, put);
  }
  if (!has_failed && !is_own_row && receives) {
    u64 buffer = is_remote ? comm.net_buffer + ll_buffer<true>(args, number, peer, comm.rank, index)
                           : comm.buffer + ll_buffer<false>(args, number, peer, comm.rank, index);
    has_failed = !receive_words<WORDS>(buffer, peer, length, words);
  } else if (!has_failed && does_handshake) {
    if (is_remote) {
      push_handshake(channel, peer, sequence, signature[0], signature[1], 0);
    }
    u64 at = handshake_in(is_remote ? channel.net_pad(peer) : channel.own_pad(peer), sequence);
    has_failed = receive_handshake<false>(comm, at, peer, sequence, signature).kind == 0;
    if (is_remote && !has_failed && args.peers[peer].send_offset != NONE && length != 0) {
      has_failed = !wait_for_put(channel, peer, sequence, 1);
    }
  }
  each_word<WORDS>(length, [&](int i, u32, u32) {
    received[threadIdx.y * row_words + column_of(i)] = words[i];
  });
  has_failed = __syncthreads_or(has_failed);
  if (does_handshake) {
    store_relaxed(sequence_address, closed_word(sequence));
  }
  if (has_failed) {
    return false;
  }
  if (keeps_record) {
    close_record(args.chunk_bytes);
  }

  if (!receives || (args.reduces && threadIdx.y != 0)) {
    return true;
  }
  each_word<WORDS>(length, [&](int i, u32 offset, u32 bytes) {
    u64 word = args.reduces ? reduced_word(args, received + column_of(i), row_words) : words[i];
    store_word(output + offset, bytes, word);
  });
  return true;
}

// Returns false on failure.
template <bool HAS_NETWORK, int WORDS>
INLINE bool run_ll_channels(const LlArgs& args) {
#pragma unroll 1
  for (u32 channel = blockIdx.x; channel < args.channels; channel += gridDim.x) {
    if (run_ll_channel<HAS_NETWORK, WORDS>(args, channel)) {
      continue;
    }
    if (threadIdx.x == 0 && threadIdx.y == 0) {
      abort_at_once();
    }
    return false;
  }
  return true;
}

INLINE void run_ll_members(const LlGroupArgs& args) {
#pragma unroll 1
  for (u32 member = 0; member < args.count; member++) {
    if ((member > 0 && !pass_grid_barrier(args.members[0].comm)) ||
        !run_ll_channels<false, WIDE_LL_WORDS>(args.members[member])) {
      return;
    }
  }
}
