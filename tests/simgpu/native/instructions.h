// What PTX instructions mean, where C++ has no operator for it. Every register is a u64.
#pragma once

#include <fenv.h>

#include "launch.h"

using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;
using s128 = __int128;
using u128 = unsigned __int128;
using pred = bool;

#define INLINE [[gnu::always_inline]] static inline

// Memory. Each state space has a function that checks an access and returns its host address.

template <class T>
INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(char* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

INLINE void require(Context* c, bool condition, Error error, u64 address) {
  if (__builtin_expect(condition, true)) return;
  c->fault(c, error, address);
  __builtin_unreachable();
}

// Not inlined: an unrolled kernel has hundreds of accesses, and compiles several times faster so.
[[gnu::noinline]] static char* in_global(Context* c, u64 address, u64 size) {
  require(c, !(address & (size - 1)), misaligned_address, address);
  if (!c->recent.holds(address, size)) c->look_up(c, address, size);
  return (char*)address;
}

[[gnu::noinline]] static char* in_shared(Context* c, u32 offset, u64 size) {
  require(c, !(offset & (size - 1)), misaligned_address, offset);
  require(c, c->shared.holds(c->shared.start + offset, size), illegal_address, offset);
  return (char*)c->shared.start + offset;
}

INLINE char* in_local(Context* c, u64 address, u64 size) {
  require(c, c->frames.holds(address, size), illegal_address, address);
  return (char*)address;
}

static char* in_generic(Context* c, u64 address, u64 size) {
  if (c->shared.holds(address, size)) return in_shared(c, address - c->shared.start, size);
  return c->frames.holds(address, size) ? (char*)address : in_global(c, address, size);
}

INLINE char* in_const(Context* c, u64 address, u64 size) { return in_global(c, address, size); }
INLINE char* in_param(Context*, u64 address, u64) { return (char*)address; }

// Floats. As on a GPU, arithmetic narrower than 64 bits has a single NaN.

INLINE float from_f32(u32 bits) { return load<float>(&bits); }
INLINE double from_f64(u64 bits) { return load<double>(&bits); }
INLINE double from_bf16(u16 bits) { return from_f32(u32(bits) << 16); }
INLINE u32 to_f32(float x) { return x != x ? 0x7fffffff : load<u32>(&x); }
INLINE u64 to_f64(double x) { return load<u64>(&x); }

static double from_f16(u16 bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const double size = exponent == 31 ? (fraction ? __builtin_nan("") : __builtin_inf())
                      : exponent     ? __builtin_ldexp(fraction + 1024, exponent - 25)
                                     : __builtin_ldexp(fraction, -24);
  return bits >> 15 ? -size : size;
}

// Rounds to a 16-bit float with this many bits of fraction.
template <int fraction>
static u16 narrow(double x) {
  constexpr int bias = (1 << (14 - fraction)) - 1, infinity = 0x7fff >> fraction << fraction;
  if (x != x) return 0x7fff;
  const int sign = __builtin_signbit(x) ? 0x8000 : 0;
  int exponent = __builtin_ilogb(x);
  if (exponent > bias) return sign | infinity;
  if (exponent < 1 - bias) exponent = 1 - bias;
  // The leading one, and a carry out of the fraction, both add to the exponent field.
  const int digits = __builtin_nearbyint(__builtin_ldexp(__builtin_fabs(x), fraction - exponent));
  return sign | (((exponent + bias - 1) << fraction) + digits);
}

INLINE u16 to_f16(double x) { return narrow<10>(x); }
INLINE u16 to_bf16(double x) { return narrow<7>(x); }

INLINE float flush(float x) { return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x; }

template <class T>
INLINE T saturate(T x) {
  return x > 1 ? 1 : x > 0 ? x : 0;
}

// A NaN loses, and -0 is less than +0.
template <class T>
INLINE T minimum(T a, T b) {
  return b != b || a < b || (a == b && __builtin_signbit(a)) ? a : b;
}

template <class T>
INLINE T maximum(T a, T b) {
  return -minimum(-a, -b);
}

template <class T>
INLINE T to_integer(double x) {
  constexpr T low = T(-1) < 0 ? T(1) << (8 * sizeof(T) - 1) : 0, high = ~low;
  return x != x ? 0 : x <= double(low) ? low : x >= double(high) ? high : T(x);
}

// Opaque to the optimizer, which would move arithmetic across a change of the rounding mode.
template <class F>
[[gnu::noipa]] static auto evaluate(F f) {
  return f();
}

template <class F>
static auto rounded(int mode, F f) {
  fesetround(mode);
  const auto result = evaluate(f);
  fesetround(FE_TONEAREST);
  return result;
}

// Integers.

template <class T>
INLINE T shift_left(T x, u32 n) {
  return n < 8 * sizeof x ? u64(x) << n : 0;
}

template <class T>
INLINE T shift_right(T x, u32 n) {
  return n < 8 * sizeof x ? x >> n : x < 0 ? -1 : 0;
}

// The host would trap on both of the special cases.
template <class T>
INLINE T quotient(T a, T b) {
  return b == 0 ? -1 : T(-1) < 0 && b == T(-1) ? -a : a / b;
}

template <class T>
INLINE T extract_bits(T x, u8 start, u8 length) {
  constexpr u32 width = 8 * sizeof x;
  const u32 spare = length < width ? width - length : 0;
  return length ? shift_right(shift_left(shift_right(x, start), spare), spare) : 0;
}

INLINE u64 insert_bits(u64 field, u64 into, u8 start, u8 length) {
  const u64 mask = shift_left(~shift_left(~u64(0), length), start);
  return (into & ~mask) | (shift_left(field, start) & mask);
}

template <class T>
INLINE u32 leading_zeros(T x) {
  return x ? __builtin_clzll(x) - (64 - 8 * sizeof x) : 8 * sizeof x;
}

template <class T>
static T reverse_bits(T x) {
  T result = 0;
  for (u32 i = 0; i < 8 * sizeof x; ++i) result = result << 1 | (x >> i & 1);
  return result;
}

static u32 permute_bytes(u32 low, u32 high, u32 selectors) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    const s8 byte = (u64(high) << 32 | low) >> 8 * (selectors & 7);
    result |= u32(u8(selectors & 8 ? byte >> 7 : byte)) << 8 * i;
  }
  return result;
}

// Warps. Each lane offers a value and waits, then reads what the others have offered.

enum class Shuffle { up, down, bfly, idx };

// The lane to read, or -1 if it is out of range.
static int source_lane(Context* c, Shuffle mode, u32 operand, u32 control) {
  const int lane = c->thread % 32, b = operand % 32, segment = control >> 8 & 31;
  const int limit = (lane & segment) | (control & 31 & ~segment);
  if (mode == Shuffle::up) return lane - b >= limit ? lane - b : -1;
  const int source = mode == Shuffle::down   ? lane + b
                     : mode == Shuffle::bfly ? lane ^ b
                                             : (lane & segment) | (b & ~segment);
  return source <= limit ? source : -1;
}

INLINE u64 offered_by(Context* c, int lane) {
  return c->offered[lane < 0 ? c->thread : c->thread / 32 * 32 + lane];
}

// The lanes among `members` that offered `vote`.
static u32 ballot(Context* c, u32 members, bool vote) {
  u32 lanes = 0;
  for (u32 lane = 0, first = c->thread / 32 * 32; lane < 32; ++lane) {
    lanes |= u32(c->stop[first + lane] != exited && c->offered[first + lane] == vote) << lane;
  }
  return lanes & members;
}
