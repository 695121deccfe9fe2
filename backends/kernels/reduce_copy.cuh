// A block's copies and reductions over operands listed in shared memory.
#pragma once
#include "numbers.cuh"

struct Operands {
  u64 sources[MAX_FAN];
  u64 destinations[MAX_FAN];
  // The length of each independent reduce-copy.
  u64 bytes[MAX_FAN];
};
__shared__ Operands operands;

// Of a reduce-copy's bytes, a block handles the first `length` of every `stride`. Runs are counted
// from the first aligned destination, and what comes before it is left to the first block.
struct Runs {
  u64 stride;
  u32 length;
  u32 is_first_block;

  INLINE u32 at(u64 start, u64 bytes) const {
    return start < bytes ? least_of<u64>(length, bytes - start) : 0;
  }
};
#define ONE_RUN \
  Runs { NONE, NONE, true }

// The bytes up to a vector's boundary, if all destinations have as many. Long runs gain from
// starting at a cache line's.
INLINE u32 head_of(const Runs& runs, const u64* destinations, u32 count) {
  u32 head = -destinations[0] & (runs.length < 16384 ? 15 : 127);
#pragma unroll 1
  for (u32 i = 1; i < count && head != 0; i++) {
    if ((destinations[i] ^ destinations[0]) % 16 != 0) {
      head = 0;
    }
  }
  return head;
}

// Where a run's whole vectors end. Those from an odd source read a little further.
INLINE u32 end_of_vectors(const Runs& runs, u64 start, u64 bytes, u32 alignment) {
  return runs.at(start + (alignment % 4 != 0 ? 3 : 0), bytes) / 16 * 16;
}

// A vector as the aligned words that hold it. Nothing waits for them before `align`.
struct UnalignedVector {
  Vector words;
  u32 last;

  INLINE void load(u64 at) {
    const u32* first = (const u32*)(at - at % 4);
    words = Vector{first[0], first[1], first[2], first[3]};
    if (at % 4 != 0) {
      last = first[4];
    }
  }

  INLINE void align(u32 at) {
    auto join = [&](u32 low, u32 high) { return (u32)(((u64)high << 32 | low) >> at % 4 * 8); };
    words = Vector{join(words.x, words.y), join(words.y, words.z), join(words.z, words.w),
                   join(words.w, last)};
  }
};

// Up to 8 bytes at any alignment.
OUTLINED u64 load_unaligned(u64 at, u32 bytes) {
  u64 word = 0;
  if (bytes == 8 && at % 4 == 0) {
    return *(const u32*)at | (u64) * (const u32*)(at + 4) << 32;
  }
#pragma unroll
  for (u32 i = 0; i < 8; i++) {
    if (i < bytes) {
      word |= (u64) * (const u8*)(at + i) << 8 * i;
    }
  }
  return word;
}

OUTLINED void store_unaligned(u64 at, u32 bytes, u64 word) {
  if (bytes == 8 && at % 4 == 0) {
    *(u32*)at = (u32)word;
    *(u32*)(at + 4) = word >> 32;
  } else if (bytes == 8 && at % 2 == 0) {
    *(u16*)at = (u16)word;
    *(u32*)(at + 2) = (u32)(word >> 16);
    *(u16*)(at + 6) = word >> 48;
  } else {
#pragma unroll 1
    for (u32 i = 0; i < bytes; i++) {
      *(u8*)(at + i) = word >> 8 * i;
    }
  }
}

// Stores those of a thread's vectors, `STRIDE` apart, that start before `rest`.
template <int COUNT, u32 STRIDE>
INLINE void store_vectors(u64 at, u32 rest, const Vector* vectors) {
  if (at % 16 == 0) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      if (i == 0 || i * STRIDE < rest) {
        store_vector(at + i * STRIDE, vectors[i]);
      }
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    if (i * STRIDE >= rest) {
      break;
    }
    store_unaligned(at + i * STRIDE, 8, (u64)vectors[i].y << 32 | vectors[i].x);
    store_unaligned(at + i * STRIDE + 8, 8, (u64)vectors[i].w << 32 | vectors[i].z);
  }
}

template <int COUNT, u32 STRIDE>
INLINE void load_vectors(u64 at, u32 rest, UnalignedVector* loaded) {
  if (at % 16 == 0) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      if (i == 0 || i * STRIDE < rest) {
        loaded[i].words = load_vector(at + i * STRIDE);
      }
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    if (i == 0 || i * STRIDE < rest) {
      loaded[i].load(at + i * STRIDE);
    }
  }
}

// Arrays that are filled conditionally start as zeros throughout: otherwise their registers stay
// reserved across the whole kernel.

// Threads copy in groups, each taking a piece at a time with several loads in flight.
constexpr int GROUP = 32;
constexpr int LOADS = 4;
constexpr int PIECE = GROUP * LOADS * sizeof(Vector);

INLINE void copy_vectors(u64 source, const u64* destinations, u32 fan, u64 start, u32 from,
                         u32 to) {
  constexpr u32 STRIDE = GROUP * sizeof(Vector);
  u32 at = from + threadIdx.x % GROUP * sizeof(Vector);
  if (at >= to) {
    return;
  }
  UnalignedVector loaded[LOADS] = {};
  Vector vectors[LOADS];
  load_vectors<LOADS, STRIDE>(source + start + at, to - at, loaded);
#pragma unroll
  for (int i = 0; i < LOADS; i++) {
    loaded[i].align(source + start);
    vectors[i] = loaded[i].words;
  }
#pragma unroll 1
  for (u32 i = 0; i < fan; i++) {
    store_vectors<LOADS, STRIDE>(destinations[i] + start + at, to - at, vectors);
  }
}

INLINE void copy_bytes(u64 source, const u64* destinations, u32 fan, u64 start, u32 count) {
#pragma unroll 1
  for (u32 at = threadIdx.x % GROUP; at < count; at += GROUP) {
    u8 byte = *(const u8*)(source + start + at);
#pragma unroll 1
    for (u32 i = 0; i < fan; i++) {
      *(u8*)(destinations[i] + start + at) = byte;
    }
  }
}

// Makes `copies` copies, each to `fan` destinations. Neighbouring groups serve
// different copies, so that all links are busy at once.
OUTLINED void copy(u32 copies, u32 fan, const Runs runs, u64 longest) {
  u32 pieces = (runs.at(0, longest) + PIECE - 1) / PIECE * copies;
  if (threadIdx.x / GROUP >= pieces) {
    return;
  }
#pragma unroll 1
  for (u64 run = 0; run < longest; run += runs.stride) {
#pragma unroll 1
    for (u32 piece = threadIdx.x / GROUP; piece < pieces; piece += THREADS / GROUP) {
      u32 row = copies == 1 ? piece : piece / copies;
      u32 number = piece - row * copies;
      u32 from = row * PIECE;
      u64 source = operands.sources[number];
      u64 bytes = operands.bytes[number];
      const u64* destinations = operands.destinations + number;
      if (fan == 1 && source == *destinations) {
        continue;
      }
      u32 head = head_of(runs, destinations, fan);
      u64 start = run + head;
      u32 to = least_of<u32>(from + PIECE, runs.at(start, bytes));
      u32 whole = least_of(to, end_of_vectors(runs, start, bytes, source + head));
      copy_vectors(source, destinations, fan, start, from, whole);
      whole = whole < from ? from : whole;
      if (whole < to) {
        copy_bytes(source, destinations, fan, start + whole, to - whole);
      }
      if (head != 0 && run + from == 0 && runs.is_first_block) {
        copy_bytes(source, destinations, fan, 0, least_of<u64>(head, bytes));
      }
    }
  }
}

INLINE u64 scale_bits(float value) { return bits_of(value); }
INLINE u64 scale_bits(f64 value) { return bits_of(value); }
template <class Whole>
INLINE u64 scale_bits(Whole value) {
  return (u64)value;
}

// Reads a factor that the program keeps in memory, and widens it as the host would have.
OUTLINED u64 load_scale(u64 at, u32 data_type) {
  u64 scale = 0;
#define LOAD(Format) scale = scale_bits(Format::load(load_unaligned(at, Format::BYTES)))
  FOR_TYPE(data_type, LOAD)
#undef LOAD
  return scale;
}

INLINE u64 scale_of(const Reduction& reduction) {
  return reduction.scaling == SCALE_IN_MEMORY ? load_scale(reduction.scale, reduction.data_type)
                                              : reduction.scale;
}

struct ReduceCopyArgs {
  u64 scale;
  f64 divisor;
  u32 op;
  // The index in `operands` of the first source and of the first destination.
  u32 first;
  u32 sources;
  u32 destinations;
  // The source that is scaled, or `NONE`.
  u32 own_input;
};

// Reduces whole vectors. A thread keeps `COUNT` from each of several sources in flight. A plain
// sum is short enough to unroll, and has registers left for more sources.
template <class F, bool IS_SUM>
INLINE void reduce_vectors(const ReduceCopyArgs& args, u64 run, u32 end, bool has_odd_source) {
  constexpr int COUNT = least_of(F::BYTES, 2);
  constexpr int AT_ONCE = IS_SUM ? 4 : 2;
  constexpr int UNROLLED = IS_SUM ? AT_ONCE : 1;
  constexpr u32 STRIDE = THREADS * sizeof(Vector);
  const u64* sources = operands.sources + args.first;
#pragma unroll 1
  for (u32 at = threadIdx.x * sizeof(Vector); at < end; at += COUNT * STRIDE) {
    Totals<F, 2> totals[COUNT] = {};
#pragma unroll 1
    for (u32 first = 0; first < args.sources; first += AT_ONCE) {
      UnalignedVector loaded[AT_ONCE][COUNT] = {};
#pragma unroll
      for (int ahead = 0; ahead < AT_ONCE; ahead++) {
        if (ahead == 0 || first + ahead < args.sources) {
          load_vectors<COUNT, STRIDE>(sources[first + ahead] + run + at, end - at, loaded[ahead]);
        }
      }
#pragma unroll UNROLLED
      for (int slot = 0; slot < AT_ONCE; slot++) {
        u32 source = first + slot;
        if (source >= args.sources) {
          break;
        }
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
          if (F::BYTES < 4 && has_odd_source) {
            loaded[0][i].align(sources[source] + run);
          }
          const Vector vector = loaded[0][i].words;
          const u64 words[] = {(u64)vector.y << 32 | vector.x, (u64)vector.w << 32 | vector.z};
          totals[i].accumulate(words, IS_SUM ? SUM : args.op, source == 0,
                               !IS_SUM && source == args.own_input, args.scale);
          // Shifting the loaded vectors along keeps them in registers with one copy of the
          // arithmetic.
#pragma unroll
          for (int ahead = 1; ahead < AT_ONCE; ahead++) {
            loaded[ahead - 1][i] = loaded[ahead][i];
          }
        }
      }
    }
    Vector vectors[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      u64 words[2];
      totals[i].finish(words, args.divisor);
      vectors[i] =
          Vector{(u32)words[0], (u32)(words[0] >> 32), (u32)words[1], (u32)(words[1] >> 32)};
    }
#pragma unroll 1
    for (u32 i = 0; i < args.destinations; i++) {
      store_vectors<COUNT, STRIDE>(operands.destinations[args.first + i] + run + at, end - at,
                                   vectors);
    }
  }
}

// Reduces words of any alignment and length.
template <class F>
INLINE void reduce_unaligned(const ReduceCopyArgs& args, u64 run, u32 from, u32 end) {
#pragma unroll 1
  for (u32 at = from + threadIdx.x * 8; at < end; at += THREADS * 8) {
    u32 length = least_of(8u, end - at);
    Totals<F, 1> totals = {};
    u64 word;
#pragma unroll 1
    for (u32 source = 0; source < args.sources; source++) {
      word = load_unaligned(operands.sources[args.first + source] + run + at, length);
      totals.accumulate(&word, args.op, source == 0, source == args.own_input, args.scale);
    }
    totals.finish(&word, args.divisor);
#pragma unroll 1
    for (u32 i = 0; i < args.destinations; i++) {
      store_unaligned(operands.destinations[args.first + i] + run + at, length, word);
    }
  }
}

template <class F, bool IS_SUM = false>
OUTLINED void reduce_as(const ReduceCopyArgs args, const Runs runs) {
  u64 bytes = operands.bytes[args.first];
  // Idle threads would only compete with the others for the multiprocessor.
  if (threadIdx.x * sizeof(Vector) >= runs.at(0, bytes) + 256ull) {
    return;
  }
  u32 head = head_of(runs, operands.destinations + args.first, args.destinations);
  u32 alignment = 0;
  if (F::BYTES < 4) {
#pragma unroll 1
    for (u32 i = 0; i < args.sources; i++) {
      alignment |= operands.sources[args.first + i] + head;
    }
  }
  // The head is a run of its own, before the others.
  bool is_head = head != 0 && runs.is_first_block;
#pragma unroll 1
  for (u64 run = is_head ? 0 : head; run < bytes;) {
    u32 end = is_head ? least_of<u64>(head, bytes) : runs.at(run, bytes);
    u32 whole = is_head ? 0 : end_of_vectors(runs, run, bytes, alignment);
    reduce_vectors<F, IS_SUM>(args, run, whole, alignment % 4 != 0);
    if (whole != end) {
      reduce_unaligned<F>(args, run, whole, end);
    }
    run += is_head ? head : runs.stride;
    is_head = false;
  }
}

// Executes `count` independent reduce-copies, the longest of which has `longest` bytes.
INLINE void reduce_copy(u32 data_type, ReduceCopyArgs args, u32 count, const Runs& runs,
                        u64 longest) {
  if (args.sources == 1 && args.own_input == NONE && args.divisor == 0) {
    return copy(count, args.destinations, runs, longest);
  }
  if (args.op == SUM && args.own_input == NONE && count == 1) {
    const ReduceCopyArgs sum = {0, args.divisor, SUM, 0, args.sources, args.destinations, NONE};
    if (data_type == F32) {
      return reduce_as<Native<float>, true>(sum, runs);
    }
    if (data_type == BF16) {
      return reduce_as<Bfloat16, true>(sum, runs);
    }
    if (data_type == F16) {
      return reduce_as<Half, true>(sum, runs);
    }
  }
#define REDUCE_AS(Format) reduce_as<Format>(args, runs)
#pragma unroll 1
  for (; args.first < count; args.first++) {
    FOR_TYPE(data_type, REDUCE_AS);
  }
#undef REDUCE_AS
}
