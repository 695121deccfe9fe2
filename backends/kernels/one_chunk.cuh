// Copies and sums of one short chunk of whole, aligned vectors.
//
// Its time is that of one thread's instructions, so every thread takes a vector before any takes a
// second. `aligned.cuh` gives each group of threads a long piece instead.
#pragma once
#include "aligned.cuh"

// A thread spends instructions even on the vectors that it does not have, so more would be slower.
constexpr int CHUNK_VECTORS_IN_FLIGHT = 4;

// The thread takes the vector at `at`, and then one in every `STRIDE` bytes.
template <class F, int SOURCES, u32 STRIDE = THREADS * sizeof(Vector)>
INLINE void move_vectors(const AlignedOp& op, u32 first, u32 at) {
  constexpr int COUNT = (CHUNK_VECTORS_IN_FLIGHT + SOURCES - 1) / SOURCES;
  u32 end = operands.bytes[first];
  u64 first_destination = operands.destinations[first];
  u64 sources[SOURCES];
#pragma unroll
  for (int source = 0; source < SOURCES; source++) {
    sources[source] = operands.sources[first + source];
  }
  if (SOURCES == 1 && op.destinations == 1 && sources[0] == first_destination) {
    return;
  }
#pragma unroll 1
  for (; at < end; at += COUNT * STRIDE) {
    u32 rest = end - at;
    Vector loaded[SOURCES][COUNT] = {};
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
#pragma unroll
      for (int source = 0; source < SOURCES; source++) {
        if ((source <= SOURCES / 2 || source < op.sources) && (i == 0 || i * STRIDE < rest)) {
          loaded[source][i] = load_vector(sources[source] + at + i * STRIDE);
        }
      }
    }
#pragma unroll
    for (int i = 0; SOURCES > 1 && i < COUNT; i++) {
      if (i == 0 || i * STRIDE < rest) {
        loaded[0][i] = sum_of<F>(loaded, i, op);
      }
    }
    u64 destination = first_destination;
#pragma unroll 1
    for (u32 next = 1; next <= op.destinations; next++) {
      u64 to = destination + at;
      destination = operands.destinations[first + next];
#pragma unroll
      for (int i = 0; i < COUNT; i++) {
        if (i == 0 || i * STRIDE < rest) {
          store_vector(to + i * STRIDE, loaded[0][i]);
        }
      }
    }
  }
}

template <class F>
INLINE void sum_chunk(const AlignedOp& op) {
  u32 at = threadIdx.x * sizeof(Vector);
  if (op.sources == 2) {
    move_vectors<F, 2>(op, op.first, at);
  } else if (op.sources <= 4) {
    move_vectors<F, 4>(op, op.first, at);
  } else {
    move_vectors<F, MOST_ALIGNED_SOURCES>(op, op.first, at);
  }
}

// The op has more than half of `COPIES`. Neighbouring groups serve different ones, so that all
// links are busy at once.
template <u32 COPIES>
INLINE void copy_chunks(const AlignedOp& op) {
  constexpr u32 STRIDE = THREADS * sizeof(Vector) / COPIES;
  u32 group = threadIdx.x / GROUP;
  u32 copy = group % COPIES;
  u32 at = (group / COPIES * GROUP + threadIdx.x % GROUP) * sizeof(Vector);
  if (copy < op.copies) {
    move_vectors<Native<float>, 1, STRIDE>(op, op.first + copy, at);
  }
}

INLINE void move_chunk(u32 data_type, const AlignedOp& op) {
  if (op.copies > 4) {
    copy_chunks<MAX_FLAT_RANKS>(op);
  } else if (op.copies > 2) {
    copy_chunks<4>(op);
  } else if (op.copies > 1) {
    copy_chunks<2>(op);
  } else if (op.sources == 1) {
    copy_chunks<1>(op);
  } else if (data_type == F32) {
    sum_chunk<Native<float>>(op);
  } else if (data_type == BF16) {
    sum_chunk<Bfloat16>(op);
  } else {
    sum_chunk<Half>(op);
  }
}
