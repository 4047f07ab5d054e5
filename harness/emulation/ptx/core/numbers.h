// PTX's types, and how each is read from a register and rounded into one.
// This is plain C with no branches to speak of, so that a loop over a warp's lanes vectorises.
#pragma once
#include <stdint.h>

typedef uint8_t u8, b8;
typedef uint16_t u16, b16;
typedef uint32_t u32, b32, pred;
typedef uint64_t u64, b64;
typedef unsigned __int128 u128;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef __int128 s128;
typedef float f32, f16, bf16;  // The narrow types are computed in float32, and then rounded.
typedef double f64;

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CLAMP(x, low, high) MIN(MAX(x, low), high)

// A register is an array of 32 lanes: of u64 if it has 64 bits, and otherwise of u32.
#define WARP 32
#define ALL_LANES 0xffffffffu
#define FOR_LANES(lane) for (int lane = 0; lane < WARP; lane++)
#define FOR_EACH(bit, mask) \
  for (u32 rest_ = (mask), bit; rest_ && (bit = __builtin_ctz(rest_), 1); rest_ &= rest_ - 1)

// The same for a short statement, which vectorises if every lane is active.
#define FOR_ACTIVE(lane, lanes, ...)                           \
  if ((lanes) == ALL_LANES) FOR_LANES(lane) { __VA_ARGS__; } \
  else FOR_EACH(lane, lanes) { __VA_ARGS__; }

// Write a register's active lanes. This form keeps `values` out of memory.
#define COMMIT(target, values, lanes)                                        \
  if (__builtin_expect((lanes) != ALL_LANES, 0))                             \
    _Pragma("GCC unroll 32") FOR_LANES(l)                                    \
      (values)[l] ^= ((values)[l] ^ (target)[l]) & ((s64)((lanes) >> l & 1) - 1); \
  FOR_LANES(l) (target)[l] = (values)[l]

INLINE u32 mask_of(const pred *lanes) {
  u32 mask = 0;
  FOR_LANES(lane) mask |= (lanes[lane] & 1) << lane;  // An idle lane may hold anything.
  return mask;
}

INLINE f32 read_f32(u32 bits) { f32 x; __builtin_memcpy(&x, &bits, 4); return x; }
INLINE f64 read_f64(u64 bits) { f64 x; __builtin_memcpy(&x, &bits, 8); return x; }
INLINE u32 bits_of(f32 x) { u32 bits; __builtin_memcpy(&bits, &x, 4); return bits; }
INLINE u64 write_f64(f64 x) { u64 bits; __builtin_memcpy(&bits, &x, 8); return bits; }
// The chip's arithmetic has one NaN, which is positive. The host's is negative.
INLINE u32 write_f32(f32 x) { return x == x ? bits_of(x) : 0x7fffffff; }

typedef struct { int exponent_bits, fraction_bits, has_infinity; } Format;
static const Format F16 = {5, 10, 1}, BF16 = {8, 7, 1}, TF32 = {8, 10, 1};
static const Format E5M2 = {5, 2, 1}, E4M3 = {4, 3, 0};

// To nearest with ties to even, or with ties away. Toward zero, minus and plus infinity.
typedef enum { RN, RNA, RZ, RM, RP } Rounding;

INLINE u32 nan_of(Format f) { return (1u << (f.exponent_bits + f.fraction_bits)) - 1; }
INLINE int bias_of(Format f) { return (1 << (f.exponent_bits - 1)) - 1; }
INLINE u32 largest_of(Format f) { return nan_of(f) - (f.has_infinity ? 1u << f.fraction_bits : 1); }

INLINE f32 widen(u32 bits, Format f) {
  u32 magnitude = bits & nan_of(f), sign = bits >> (f.exponent_bits + f.fraction_bits) << 31;
  u32 shifted = magnitude << (23 - f.fraction_bits);
  if (f.exponent_bits == 8) return read_f32(sign | shifted);
  u32 normal = shifted + ((127 - bias_of(f)) << 23);
  u32 subnormal = bits_of((s32)magnitude * read_f32((128 - bias_of(f) - f.fraction_bits) << 23));
  u32 finite = magnitude >> f.fraction_bits ? normal : subnormal;
  return read_f32(sign | (magnitude > largest_of(f) ? shifted | 0x7f800000 : finite));
}

// With `saturates`, infinity and whatever overflows become the largest finite number.
INLINE u32 narrow(f32 x, Format f, Rounding rounding, int saturates) {
  u32 sign = bits_of(x) >> 31, magnitude = bits_of(x) & 0x7fffffff;
  s32 exponent = MAX((s32)(magnitude >> 23), 1), least_normal = 128 - bias_of(f);
  u32 significand = magnitude - ((exponent - 1) << 23);
  u32 dropped = MIN(23 - f.fraction_bits + MAX(least_normal - exponent, 0), 30);
  u32 half = 1u << (dropped - 1), goes_up = rounding == RP ? !sign : rounding == RM ? sign : 0;
  u32 carry = rounding == RN    ? half - 1 + (significand >> dropped & 1)
              : rounding == RNA ? half
                                : (2 * half - 1) & -goes_up;
  u32 bits = (significand + carry) >> dropped;
  bits += MAX(exponent - least_normal, 0) << f.fraction_bits;
  u32 overflows = (rounding <= RNA) | goes_up | (magnitude == 0x7f800000);
  bits = MIN(bits, largest_of(f) + (saturates ? 0 : overflows));
  return x == x ? bits | sign << (f.exponent_bits + f.fraction_bits) : nan_of(f);
}

INLINE f16 read_f16(u32 bits) { return widen(bits & 0xffff, F16); }
INLINE bf16 read_bf16(u32 bits) { return widen(bits & 0xffff, BF16); }
INLINE u32 write_f16(f16 x) { return narrow(x, F16, RN, 0); }
INLINE u32 write_bf16(bf16 x) { return narrow(x, BF16, RN, 0); }

// `.ftz` turns a subnormal number into a zero of the same sign.
INLINE u64 flush_f64(u64 bits) { return bits & 0x7ff0000000000000 ? bits : bits >> 63 << 63; }
INLINE u32 flush_f32(u32 bits) { return bits & 0x7f800000 ? bits : bits & 0x80000000; }
INLINE u32 flush_bf16(u32 bits) { return bits & 0x7f80 ? bits : bits & 0x8000; }
INLINE u32 flush_f16(u32 bits) { return bits & 0x7c00 ? bits : bits & 0x8000; }

// If a result is inexact, make its last bit odd. A second rounding to fewer bits is then right.
INLINE f32 to_odd(f64 x, f64 remainder) {
  f32 near = (f32)x;
  f64 error = (x - near) + remainder;
  u32 is_inexact = (error < 0) | (error > 0), overshoots = (error < 0) != (x < 0);
  return read_f32((bits_of(near) - (is_inexact & overshoots)) | is_inexact);
}

INLINE f32 integer_to_odd(s128 x) { return to_odd((f64)x, (f64)(x - (s128)(f64)x)); }

// For 16-bit operands, whose product is exact in float64.
INLINE f32 fma_to_odd(f64 a, f64 b, f64 c) {
  f64 product = a * b, sum = product + c, from_c = sum - product;
  return to_odd(sum, (product - (sum - from_c)) + (c - from_c));
}

// Softmax spends its time here, and the C library's does not vectorise. It is within 1.5 ulp.
INLINE f32 power_of_two(f32 x) {
  f32 bounded = x > -152 ? MIN(x, 129) : -152, whole = __builtin_rintf(bounded);
  f32 part = bounded - whole, sum = 1.5252734e-5f;
  const f32 taylor[] = {1.5403530e-4f, 1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f,
                        2.4022651e-1f, 6.9314718e-1f, 1};
#pragma GCC unroll 7
  for (int term = 0; term < 7; term++) sum = __builtin_fmaf(sum, part, taylor[term]);
  s32 half = (s32)whole >> 1;  // The scale goes in two steps, since it may not be a float32.
  f32 scaled = sum * read_f32((127 + half) << 23) * read_f32((127 + (s32)whole - half) << 23);
  return x == x ? scaled : x;
}
