// Element formats and reductions. They match the engine's `arithmetic` module bit for bit.
#pragma once
#include "abi.h"

// It follows the engine's `RedOp`.
enum RedOp { SUM, PROD, MIN, MAX };

INLINE float as_float(u32 bits) { return __int_as_float(bits); }
INLINE u32 bits_of(float value) { return __float_as_int(value); }
INLINE u64 bits_of(f64 value) { return __double_as_longlong(value); }
INLINE float with_bits(float, u64 bits) { return as_float((u32)bits); }
INLINE f64 with_bits(f64, u64 bits) { return __longlong_as_double(bits); }

template <class Stored, class Wide, class Unsigned>
struct Integer {
  typedef Wide Total;
  static constexpr int BYTES = sizeof(Stored);
  static INLINE Total load(u64 bits) { return (Stored)bits; }
  static INLINE u64 store(Total value) { return (Unsigned)value & (~(u64)0 >> (64 - 8 * BYTES)); }
  static INLINE Total factor(u64 bits) { return load(bits); }
  static INLINE Total add(Total a, Total b) { return (Unsigned)a + (Unsigned)b; }
  static INLINE Total multiply(Total a, Total b) { return (Unsigned)a * (Unsigned)b; }
  static INLINE Total least(Total a, Total b) { return a < b ? a : b; }
  static INLINE Total greatest(Total a, Total b) { return a < b ? b : a; }
  // The sum wraps in the stored type before it is divided.
  static INLINE Total divide(Total a, f64 divisor) { return (Total)(Stored)a / (Total)divisor; }
};

template <class Real, int STORED_BYTES>
struct Float {
  typedef Real Total;
  static constexpr int BYTES = STORED_BYTES;
  static INLINE Total factor(u64 bits) { return with_bits(Real(), bits); }
  static INLINE Total add(Total a, Total b) { return a + b; }
  static INLINE Total multiply(Total a, Total b) { return a * b; }
  // NaN wins, and -0 is less than +0.
  static INLINE Total least(Total a, Total b) {
    if (a == b) {
      return with_bits(a, bits_of(a) | bits_of(b));
    }
    return a < b || a != a ? a : b;
  }
  static INLINE Total greatest(Total a, Total b) {
    if (a == b) {
      return with_bits(a, bits_of(a) & bits_of(b));
    }
    return a > b || a != a ? a : b;
  }
  static INLINE Total divide(Total a, f64 divisor) { return quotient(a, divisor); }
};

template <class Real>
struct Native : Float<Real, sizeof(Real)> {
  static INLINE Real load(u64 bits) { return with_bits(Real(), bits); }
  static INLINE u64 store(Real value) {
    return value != value ? ~(u64)0 >> (65 - 8 * sizeof(Real)) : bits_of(value);
  }
};

struct Half : Float<float, 2> {
  static INLINE float load(u64 bits) { return widen_half((u32)bits); }
  static INLINE u64 store(float value) { return value != value ? 0x7fff : narrow_half(value); }
};

struct Bfloat16 : Float<float, 2> {
  static INLINE float load(u64 bits) { return as_float((u32)bits << 16); }
  static INLINE u64 store(float value) {
    u32 bits = bits_of(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

template <int EXPONENT, int MANTISSA, u32 LARGEST, bool HAS_INFINITY>
struct Float8 : Float<float, 1> {
  static constexpr u32 REBIAS = (128 - (1 << (EXPONENT - 1))) << 23;
  // The float whose last place is worth the smallest subnormal.
  static constexpr u32 ANCHOR = REBIAS + ((24 - MANTISSA) << 23);

  static INLINE float load(u64 bits) {
    u32 code = (u32)bits;
    // Both formats widen into a half: one as it is, the other 256 times too small.
    if (HAS_INFINITY) {
      return widen_half(code << 8);
    }
    return (code & 0x7f) > LARGEST ? as_float(0x7fffffff)
                                   : widen_half((code & 0x80) << 8 | (code & 0x7f) << 7) * 256.0f;
  }
  static INLINE u64 store(float value) {
    constexpr int DROPPED = 23 - MANTISSA;
    u32 magnitude = bits_of(value) & 0x7fffffff;
    u32 subnormal = bits_of(as_float(magnitude) + as_float(ANCHOR)) - ANCHOR;
    u32 normal =
        (magnitude + (1 << (DROPPED - 1)) - 1 + (magnitude >> DROPPED & 1) - REBIAS) >> DROPPED;
    u32 code = magnitude < REBIAS + (1 << 23) ? subnormal : normal;
    code = least_of(code, LARGEST + (HAS_INFINITY && magnitude == 0x7f800000));
    return magnitude > 0x7f800000 ? 0x7f : code | bits_of(value) >> 31 << 7;
  }
};

// Runs `BODY(Format)` for a data type.
// clang-format off
#define FOR_TYPE(data_type, BODY)                                             \
  switch (data_type) {                                                        \
    case I8: { typedef Integer<signed char, int, u32> F; BODY(F); break; }    \
    case U8: { typedef Integer<u8, u32, u32> F; BODY(F); break; }             \
    case I32: { typedef Integer<int, int, u32> F; BODY(F); break; }           \
    case U32: { typedef Integer<u32, u32, u32> F; BODY(F); break; }           \
    case I64: { typedef Integer<i64, i64, u64> F; BODY(F); break; }           \
    case U64: { typedef Integer<u64, u64, u64> F; BODY(F); break; }           \
    case F16: { BODY(Half); break; }                                          \
    case BF16: { BODY(Bfloat16); break; }                                        \
    case F32: { BODY(Native<float>); break; }                                 \
    case F64: { BODY(Native<f64>); break; }                                   \
    case F8E4M3: { typedef Float8<4, 3, 0x7e, false> F; BODY(F); break; }      \
    default: { typedef Float8<5, 2, 0x7b, true> F; BODY(F); break; }           \
  }

// clang-format on

// The running totals for the elements in `WORDS` words of 8 bytes.
template <class F, int WORDS>
struct Totals {
  static constexpr int PER_WORD = 8 / F::BYTES;
  static constexpr int COUNT = WORDS * PER_WORD;
  typename F::Total values[COUNT];

  static INLINE typename F::Total element(const u64* words, int index) {
    u64 word = words[index / PER_WORD];
    int bit = index % PER_WORD * 8 * F::BYTES;
    return F::load(F::BYTES == 8 ? word : (u32)(word >> (bit & 32)) >> (bit & 31));
  }

  // A rank's own input may first be multiplied by `scale`, and is then rounded as if stored.
  INLINE void accumulate(const u64* words, int op, bool first, bool scales = false, u64 scale = 0) {
    typename F::Total next[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      next[i] = element(words, i);
    }
    if (scales) {
#pragma unroll
      for (int i = 0; i < COUNT; i++) {
        next[i] = F::load(F::store(F::multiply(next[i], F::factor(scale))));
      }
    }
#define EACH(value) _Pragma("unroll") for (int i = 0; i < COUNT; i++) values[i] = value
    if (first) {
      EACH(next[i]);
    } else if (op == SUM) {
      EACH(F::add(values[i], next[i]));
    } else if (op == PROD) {
      EACH(F::multiply(values[i], next[i]));
    } else if (op == MIN) {
      EACH(F::least(values[i], next[i]));
    } else {
      EACH(F::greatest(values[i], next[i]));
    }
  }

  INLINE void finish(u64* words, f64 divisor) {
    if (divisor != 0) {
      EACH(F::divide(values[i], divisor));
    }
#undef EACH
#pragma unroll
    for (int word = 0; word < WORDS; word++) {
      u32 halves[2] = {0, 0};
#pragma unroll
      for (int i = 0; i < PER_WORD; i++) {
        int bit = i * 8 * F::BYTES;
        halves[bit / 32] |= (u32)F::store(values[word * PER_WORD + i]) << (bit & 31);
      }
      words[word] = F::BYTES == 8 ? F::store(values[word]) : (u64)halves[1] << 32 | halves[0];
    }
  }
};
