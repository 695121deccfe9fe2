// Copies and sums of whole, aligned vectors, which nearly all large messages are.
//
// A multiprocessor only reaches its rate with about 100 KiB of loads in flight. So each group of
// threads takes a piece at a time, and loads all of it before it stores any.
#pragma once
#include "reduce_copy.cuh"
#include "wait.cuh"

constexpr int VECTORS_IN_FLIGHT = 16;
constexpr u32 MOST_ALIGNED_SOURCES = 8;

struct AlignedOp {
  // The index in `operands` of the first source and of the first destination.
  u32 first;
  // How many independent copies it is, each from one source.
  u32 copies;
  u32 sources;
  u32 destinations;
  // What a sum is multiplied by.
  float factor;
};

// The groups take pieces in rotation. The rotation goes on from one run or op to the next, so that
// all groups get as many.
struct Rotation {
  u32 next_piece;
  u32 groups;
  // Whether a group instead claims each further piece from the comm buffer's counter. The groups
  // are then those of all channels, and the op is one run.
  bool claims;
};

// The group's first thread gets the number of earlier claims, and the next piece is `groups` after
// that. There is one claim for each piece that is moved, so the last returns the counter to 0.
INLINE u32 claim_piece(u32 pieces) {
  bool is_first_thread = reread_thread_index() % GROUP == 0;
  return is_first_thread ? count_round(block_state.comm.buffer + COMM_FINISHED_COUNT, pieces) : 0;
}

// Whether `move_aligned` can reduce like this. Only a power of two has an exact reciprocal.
INLINE bool is_plain_sum(const Reduction& reduction) {
  u32 type = reduction.data_type;
  return reduction.op == SUM && reduction.scaling == UNSCALED &&
         (type == F32 || type == BF16 || type == F16) && bits_of(reduction.divisor) << 12 == 0;
}

INLINE AlignedOp aligned_op(const Reduction& reduction, const OpHeader& header, u32 first) {
  if (header.kind == COPY) {
    return {first, header.num_sources, 1, 1, 1};
  }
  bool divides = header.is_last_reduction && reduction.divisor != 0;
  float factor = divides ? 1 / (float)reduction.divisor : 1;
  return {first, 1, header.num_sources, header.num_destinations, factor};
}

template <class F, int SOURCES, int COUNT>
INLINE Vector sum_of(const Vector (&loaded)[SOURCES][COUNT], int index, const AlignedOp& op) {
  Totals<F, 2> totals = {};
#pragma unroll
  for (int source = 0; source < SOURCES; source++) {
    const Vector vector = loaded[source][index];
    const u64 words[] = {(u64)vector.y << 32 | vector.x, (u64)vector.w << 32 | vector.z};
    if (source <= SOURCES / 2 || source < op.sources) {
      totals.accumulate(words, SUM, source == 0);
    }
  }
#pragma unroll
  for (float& value : totals.values) {
    value *= op.factor;
  }
  u64 words[2];
  totals.finish(words, 0);
  return {(u32)words[0], (u32)(words[0] >> 32), (u32)words[1], (u32)(words[1] >> 32)};
}

// The op has more than half of `SOURCES`. Returns the group's next piece.
template <class F, int SOURCES>
OUTLINED u32 move_pieces(const AlignedOp op, const Runs runs, u64 longest, Rotation rotation) {
  constexpr int COUNT = VECTORS_IN_FLIGHT / SOURCES;
  constexpr u32 STRIDE = GROUP * sizeof(Vector);
  constexpr u32 PIECE_BYTES = COUNT * STRIDE;
  u32 pieces = (runs.at(0, longest) + PIECE_BYTES - 1) / PIECE_BYTES * op.copies;
  u32 piece = rotation.next_piece;
#pragma unroll 1
  for (u64 run = 0; run < longest; run += runs.stride, piece -= pieces) {
#pragma unroll 1
    for (u32 base = 0; piece < pieces;
         piece = (rotation.claims ? from_first_thread(base) : base) + rotation.groups) {
      base = rotation.claims ? claim_piece(pieces) : piece;
      // Neighbouring groups serve different copies, so that all links are busy at once.
      u32 row = SOURCES == 1 ? piece / op.copies : piece;
      u32 first = op.first + (SOURCES == 1 ? piece - row * op.copies : 0);
      const u64* sources = operands.sources + first;
      const u64* destinations = operands.destinations + first;
      u32 at = row * PIECE_BYTES + threadIdx.x % GROUP * sizeof(Vector);
      // These reads come together, since each takes long while the block stores.
      u32 end = runs.at(run, operands.bytes[first]);
      u64 first_source = *sources;
      u64 destination = *destinations;
      if ((at >= end) | (SOURCES == 1 && op.destinations == 1 && first_source == destination)) {
        continue;
      }
      u32 rest = end - at;
      Vector loaded[SOURCES][COUNT] = {};
#pragma unroll
      for (int source = 0; source < SOURCES; source++) {
        // Around a branch here, the compiler would wait for the earlier sources and add them first.
        u32 bytes = source <= SOURCES / 2 || source < op.sources ? rest : 0;
        u64 from = (source == 0 ? first_source : sources[source]) + run + at;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
          if (i * STRIDE < bytes) {
            loaded[source][i] = load_vector(from + i * STRIDE);
          }
        }
      }
      keep_earlier_loads();
#pragma unroll
      for (int i = 0; SOURCES > 1 && i < COUNT; i++) {
        loaded[0][i] = sum_of<F>(loaded, i, op);
      }
#pragma unroll 1
      for (u32 next = 1; next <= op.destinations; next++) {
        u64 to = destination + run + at;
        if (next < op.destinations) {
          destination = destinations[next];
        }
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
          if (i * STRIDE < rest) {
            store_vector(to + i * STRIDE, loaded[0][i]);
          }
        }
      }
    }
  }
  return piece;
}

template <class F>
INLINE u32 sum_pieces(const AlignedOp& op, const Runs& runs, u64 longest, Rotation rotation) {
  if (op.sources == 2) {
    return move_pieces<F, 2>(op, runs, longest, rotation);
  }
  if (op.sources <= 4) {
    return move_pieces<F, 4>(op, runs, longest, rotation);
  }
  return move_pieces<F, MOST_ALIGNED_SOURCES>(op, runs, longest, rotation);
}

// An op with one source is a copy of any type, and must not divide. Returns the group's next piece.
INLINE u32 move_aligned(u32 data_type, const AlignedOp& op, const Runs& runs, u64 longest,
                        Rotation rotation) {
  if (op.sources == 1) {
    return move_pieces<Native<float>, 1>(op, runs, longest, rotation);
  }
  if (data_type == F32) {
    return sum_pieces<Native<float>>(op, runs, longest, rotation);
  }
  if (data_type == BF16) {
    return sum_pieces<Bfloat16>(op, runs, longest, rotation);
  }
  return sum_pieces<Half>(op, runs, longest, rotation);
}
