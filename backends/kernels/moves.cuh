// A block's copies and reductions over operands listed in shared memory.
#pragma once
#include "numbers.cuh"

// Loads that a thread of a reduction keeps in flight: so many vectors from so many sources.
constexpr int VECTORS = 2, SOURCES_AT_ONCE = 2;

struct Operands {
  u64 sources[MAX_FAN], destinations[MAX_FAN];
  u64 bytes[MAX_FAN];  // from the start of each independent move to its end
  u32 source_count, destination_count;
  u32 own_input;       // the source to scale, or NOWHERE
};
__shared__ Operands operands;

// Of a move's bytes, a block handles the first `length` of every `stride`.
struct Runs {
  u64 stride;
  u32 length;

  INLINE u32 at(u64 start, u64 bytes) const { return start < bytes ? least_of<u64>(length, bytes - start) : 0; }
};

// Up to 8 bytes at any alignment.
OUTLINED u64 load_ragged(u64 at, u32 bytes) {
  u64 word = 0;
  if (bytes == 8 && at % 4 == 0) return *(const u32*)at | (u64) * (const u32*)(at + 4) << 32;
#pragma unroll
  for (u32 i = 0; i < 8; i++)
    if (i < bytes) word |= (u64) * (const u8*)(at + i) << 8 * i;
  return word;
}

OUTLINED void store_ragged(u64 at, u32 bytes, u64 word) {
  if (bytes == 8 && at % 4 == 0) {
    *(u32*)at = (u32)word, *(u32*)(at + 4) = word >> 32;
    return;
  }
#pragma unroll 1
  for (u32 i = 0; i < bytes; i++) *(u8*)(at + i) = word >> 8 * i;
}

template <class Unit> INLINE Unit load_unit(u64 at) { return *(const Unit*)at; }
template <class Unit> INLINE void store_unit(u64 at, Unit value) { *(Unit*)at = value; }
template <> INLINE Vector load_unit(u64 at) { return load_vector(at); }
template <> INLINE void store_unit(u64 at, Vector value) { store_vector(at, value); }

// Arrays that are filled conditionally start as zeros throughout: otherwise their registers stay
// reserved across the whole kernel.

// Threads copy in groups, each taking a piece at a time with several loads in flight.
constexpr int GROUP = 32, LOADS = 4, PIECE = GROUP * LOADS * sizeof(Vector);

// Copies the whole units of `[from, to)` and returns where they end.
template <class Unit> INLINE u32 copy_units(u64 source, const u64* destinations, u32 count, u64 run, u32 from, u32 to) {
  constexpr u32 STRIDE = GROUP * sizeof(Unit);
  u32 end = to - (to - from) % sizeof(Unit);
#pragma unroll 1
  for (u32 at = from + threadIdx.x % GROUP * sizeof(Unit); at < end; at += LOADS * STRIDE) {
    Unit units[LOADS] = {};
#pragma unroll
    for (int i = 0; i < LOADS; i++)
      if (at + i * STRIDE < end) units[i] = load_unit<Unit>(source + run + at + i * STRIDE);
#pragma unroll 1
    for (u32 destination = 0; destination < count; destination++) {
      u64 target = destinations[destination] + run + at;
#pragma unroll
      for (int i = 0; i < LOADS; i++)
        if (at + i * STRIDE < end) store_unit(target + i * STRIDE, units[i]);
    }
  }
  return end;
}

// Makes `copies` copies, each to `fan` destinations. Neighbouring groups serve
// different copies, so that all links are busy at once.
OUTLINED void copy(u32 copies, u32 fan, const Runs runs, u64 longest) {
  u32 pieces = (runs.at(0, longest) + PIECE - 1) / PIECE * copies;
  u64 fan_alignment = 0;
  for (u32 i = 1; i < fan; i++) fan_alignment |= operands.destinations[i];
#pragma unroll 1
  for (u64 run = 0; run < longest; run += runs.stride) {
#pragma unroll 1
    for (u32 piece = threadIdx.x / GROUP; piece < pieces; piece += THREADS / GROUP) {
      u32 number = piece % copies, from = piece / copies * PIECE;
      u32 to = least_of<u32>(from + PIECE, runs.at(run, operands.bytes[number]));
      u64 source = operands.sources[number];
      const u64* destinations = operands.destinations + number;
      if (from >= to || (fan == 1 && source == *destinations)) continue;
      u64 alignment = source | *destinations | fan_alignment;
      if (alignment % 16 == 0) from = copy_units<Vector>(source, destinations, fan, run, from, to);
      else if (alignment % 4 == 0) from = copy_units<u32>(source, destinations, fan, run, from, to);
      if (from < to) copy_units<u8>(source, destinations, fan, run, from, to);
    }
  }
}

struct Recipe {
  u64 scale;
  f64 divisor;
  u32 fold, first, sources, destinations, own_input;
};

// Reduces whole aligned vectors: `COUNT` of them a thread, from several sources at once.
template <class F, int COUNT> INLINE void reduce_vectors(const Recipe& recipe, u64 run, u32 end) {
  constexpr u32 STRIDE = THREADS * sizeof(Vector);
#pragma unroll 1
  for (u32 at = threadIdx.x * sizeof(Vector); at < end; at += COUNT * STRIDE) {
    Totals<F, 2 * COUNT> totals = {};
    Vector loaded[SOURCES_AT_ONCE][COUNT] = {};
    u64 words[2 * COUNT];
#pragma unroll 1
    for (u32 source = 0; source < recipe.sources; source++) {
      if (source % SOURCES_AT_ONCE == 0) {
#pragma unroll
        for (int ahead = 0; ahead < SOURCES_AT_ONCE; ahead++) {
          if (source + ahead >= recipe.sources) break;
          u64 start = operands.sources[recipe.first + source + ahead] + run + at;
#pragma unroll
          for (int i = 0; i < COUNT; i++)
            if (at + i * STRIDE < end) loaded[ahead][i] = load_vector(start + i * STRIDE);
        }
      }
      // Shifting the loaded vectors along keeps them in registers with one copy of the fold.
#pragma unroll
      for (int i = 0; i < COUNT; i++) {
        words[2 * i] = (u64)loaded[0][i].y << 32 | loaded[0][i].x;
        words[2 * i + 1] = (u64)loaded[0][i].w << 32 | loaded[0][i].z;
#pragma unroll
        for (int ahead = 1; ahead < SOURCES_AT_ONCE; ahead++) loaded[ahead - 1][i] = loaded[ahead][i];
      }
      totals.fold_in(words, recipe.fold, source == 0, source == recipe.own_input, recipe.scale);
    }
    totals.finish(words, recipe.divisor);
#pragma unroll 1
    for (u32 destination = 0; destination < recipe.destinations; destination++) {
      u64 start = operands.destinations[recipe.first + destination] + run + at;
#pragma unroll
      for (int i = 0; i < COUNT; i++) {
        u64 low = words[2 * i], high = words[2 * i + 1];
        Vector vector = {(u32)low, (u32)(low >> 32), (u32)high, (u32)(high >> 32)};
        if (at + i * STRIDE < end) store_vector(start + i * STRIDE, vector);
      }
    }
  }
}

// Reduces words of any alignment and length.
template <class F> INLINE void reduce_ragged(const Recipe& recipe, u64 run, u32 from, u32 end) {
#pragma unroll 1
  for (u32 at = from + threadIdx.x * 8; at < end; at += THREADS * 8) {
    u32 length = least_of(8u, end - at);
    Totals<F, 1> totals = {};
    u64 word;
#pragma unroll 1
    for (u32 source = 0; source < recipe.sources; source++) {
      word = load_ragged(operands.sources[recipe.first + source] + run + at, length);
      totals.fold_in(&word, recipe.fold, source == 0, source == recipe.own_input, recipe.scale);
    }
    totals.finish(&word, recipe.divisor);
#pragma unroll 1
    for (u32 i = 0; i < recipe.destinations; i++) store_ragged(operands.destinations[recipe.first + i] + run + at, length, word);
  }
}

template <class F> OUTLINED void reduce_as(const Recipe recipe, const Runs runs) {
  u64 alignment = 0, bytes = operands.bytes[recipe.first];
  for (u32 i = 0; i < recipe.sources; i++) alignment |= operands.sources[recipe.first + i];
  for (u32 i = 0; i < recipe.destinations; i++) alignment |= operands.destinations[recipe.first + i];
#pragma unroll 1
  for (u64 run = 0; run < bytes; run += runs.stride) {
    u32 end = runs.at(run, bytes), whole = alignment % 16 == 0 ? end - end % 16 : 0;
    reduce_vectors<F, least_of(F::BYTES, VECTORS)>(recipe, run, whole);
    if (whole != end) reduce_ragged<F>(recipe, run, whole, end);
  }
}

INLINE void reduce(u32 data_type, const Recipe& recipe, const Runs& runs) {
#define REDUCE_AS(Format) reduce_as<Format>(recipe, runs)
  FOR_TYPE(data_type, REDUCE_AS)
#undef REDUCE_AS
}
