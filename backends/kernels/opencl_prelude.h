// What `numbers.cuh` needs in C++ for OpenCL. Some Intel GPUs have no `double`, and OpenCL's
// division need not round correctly, so both are done in integers.
#pragma once

typedef unsigned long u64;
typedef long i64;

#define INLINE inline __attribute__((always_inline))

// IEEE arithmetic on the bits of a format, rounding to nearest even.
template <int EXPONENT, int MANTISSA>
struct Soft {
  enum : u64 {
    SIGN = 1ul << (EXPONENT + MANTISSA),
    INFINITE = ((1ul << EXPONENT) - 1) << MANTISSA,
    INVALID = SIGN - 1
  };
  enum { SPARE = 62 - MANTISSA, BIAS = (1 << (EXPONENT - 1)) - 1 };

  // A magnitude that is finite and not 0, with its leading one in bit 62.
  struct Parts {
    u64 digits;
    int exponent;
  };

  static INLINE Parts unpack(u64 bits) {
    int exponent = (bits & ~SIGN) >> MANTISSA;
    u64 digits = (bits % (1ul << MANTISSA) | (u64)(exponent != 0) << MANTISSA) << SPARE;
    int shift = clz(digits) - 1;
    return {digits << shift, max(exponent, 1) - shift};
  }

  // The lowest bit remembers whether anything has been lost.
  static INLINE u64 shifted_down(u64 digits, int by) {
    return by >= 63 ? digits != 0 : digits >> by | (digits % (1ul << by) != 0);
  }

  static INLINE u64 pack(u64 digits, int exponent) {
    int shift = clz(digits) - 1;
    digits = shift < 0 ? shifted_down(digits, 1) : digits << shift;
    exponent -= shift;
    if (exponent > 2 * BIAS) {
      return INFINITE;
    }
    if (exponent < 1) {
      digits = shifted_down(digits, 1 - exponent);
      exponent = 1;
    }
    return ((u64)(exponent - 1) << MANTISSA) +
           ((digits + (1ul << (SPARE - 1)) - 1 + (digits >> SPARE & 1)) >> SPARE);
  }

  static u64 add(u64 a, u64 b) {
    bool swaps = (a & ~SIGN) < (b & ~SIGN);
    bool subtracts = (a ^ b) & SIGN;
    u64 large = swaps ? b : a;
    u64 small = (swaps ? a : b) & ~SIGN;
    if (subtracts && (large & ~SIGN) == small) {
      return small >= INFINITE ? INVALID : 0;
    }
    if ((large & ~SIGN) >= INFINITE || small == 0) {
      return large;
    }
    Parts x = unpack(large);
    Parts y = unpack(small);
    u64 aligned = shifted_down(y.digits, x.exponent - y.exponent);
    return (large & SIGN) | pack(subtracts ? x.digits - aligned : x.digits + aligned, x.exponent);
  }

  static u64 multiply(u64 a, u64 b) {
    u64 sign = (a ^ b) & SIGN;
    u64 large = max(a & ~SIGN, b & ~SIGN);
    u64 small = min(a & ~SIGN, b & ~SIGN);
    if (large >= INFINITE) {
      return small == 0 ? INVALID : sign | large;
    }
    if (small == 0) {
      return sign;
    }
    Parts x = unpack(a);
    Parts y = unpack(b);
    return sign | pack(mul_hi(x.digits, y.digits) | (x.digits * y.digits != 0),
                       x.exponent + y.exponent - BIAS + 2);
  }

  // `by` is the bits of a double: a count of ranks, which has 21 digits at most, times a power of
  // two.
  static u64 divide(u64 a, u64 by) {
    if ((a & ~SIGN) >= INFINITE || (a & ~SIGN) == 0) {
      return a;
    }
    Parts x = unpack(a);
    u32 divisor = (u32)(by >> 32) % (1 << 20) | 1 << 20;
    u64 whole = x.digits / divisor;
    int shift = clz(whole) - 1;
    u64 rest = x.digits % divisor << shift;
    return (a & SIGN) | pack(whole << shift | rest / divisor | (rest % divisor != 0),
                             x.exponent - shift - (int)(by >> 52) + 1043);
  }
};

struct f64 {
  typedef Soft<11, 52> Format;
  u64 bits;

  INLINE bool is_number() const { return (bits & ~Format::SIGN) <= Format::INFINITE; }
  INLINE i64 order() const { return bits & Format::SIGN ? -(i64)(bits & ~Format::SIGN) : bits; }
  // Only the divisor of integers is converted, and it is a count of ranks.
  template <class Whole>
  INLINE explicit operator Whole() const {
    return (bits << 11 | 1ul << 63) >> (1086 - (bits >> 52));
  }
};

INLINE f64 operator+(f64 a, f64 b) { return {f64::Format::add(a.bits, b.bits)}; }
INLINE f64 operator*(f64 a, f64 b) { return {f64::Format::multiply(a.bits, b.bits)}; }
INLINE bool operator==(f64 a, f64 b) { return a.is_number() && a.order() == b.order(); }
INLINE bool operator!=(f64 a, f64 b) { return !(a == b); }
INLINE bool operator!=(f64 a, int) { return a.bits != 0; }
INLINE bool operator<(f64 a, f64 b) {
  return a.is_number() && b.is_number() && a.order() < b.order();
}
INLINE bool operator>(f64 a, f64 b) { return b < a; }

INLINE float __int_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
INLINE u32 __float_as_int(float value) { return __builtin_bit_cast(u32, value); }
INLINE f64 __longlong_as_double(u64 bits) { return {bits}; }
INLINE u64 __double_as_longlong(f64 value) { return value.bits; }

INLINE f64 quotient(f64 a, f64 divisor) { return {f64::Format::divide(a.bits, divisor.bits)}; }
INLINE float quotient(float a, f64 divisor) {
  // The reciprocal of a power of two is exact.
  if (divisor.bits << 12 == 0) {
    return a * __int_as_float((1150 - (divisor.bits >> 52)) << 23);
  }
  return __int_as_float(Soft<8, 23>::divide(__float_as_int(a), divisor.bits));
}

INLINE float widen_half(u32 code) {
  u16 stored = code;
  return vload_half(0, (const __private half*)&stored);
}
INLINE u32 narrow_half(float value) {
  u16 stored;
  vstore_half_rte(value, 0, (__private half*)&stored);
  return stored;
}

#undef as_float
#define as_float float_with_bits
