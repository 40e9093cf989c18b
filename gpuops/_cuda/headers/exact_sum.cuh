// The exact sum of floats, rounded once. gpuops/_numpy/exact_sum.py explains the method. `Bits` is
// u32 for float32 and u64 for float64: no float instruction is used.

#include "grid.cuh"

template <class Bits>
class ExactSum {
  static constexpr bool kWide = sizeof(Bits) == 8;
  static constexpr int kFraction = kWide ? 52 : 23;
  static constexpr Bits kSign = Bits(1) << (8 * sizeof(Bits) - 1);
  static constexpr Bits kInfinity = (kSign - 1) >> kFraction << kFraction;
  enum Seen : u32 { kPlusInfinity = 1, kMinusInfinity = 2, kNan = 3, kNotMinusZero = 4 };

 public:
  // A float32 term is below 2**55 in its digit, so this many fit before a carry.
  static constexpr int kMaxTerms = 256;
  // The digits that such a sum can reach once carried. In global memory, one more word has `seen_`.
  static constexpr int kDigits = kWide ? 66 : 9, kWords = kDigits + 1;
  static constexpr Bits kMinusZero = kSign;  // adding it changes no sum
  static constexpr Bits kQuietNan = kInfinity | Bits(1) << (kFraction - 1);
  // The caller's array, with room for the two carries of `rounded`. As a member, it would draw the
  // other members into local memory with it.
  using Digits = i64[kDigits + 2];

  __device__ __forceinline__ explicit ExactSum(Digits& digits) : digit_(digits) {}

  __device__ __forceinline__ void add(Bits term) {
    const Bits magnitude = term & ~kSign;
    if (term != kMinusZero) seen_ |= kNotMinusZero;
    if (magnitude >= kInfinity) {
      seen_ |= magnitude > kInfinity ? kNan : term & kSign ? kMinusInfinity : kPlusInfinity;
    } else if (magnitude) {
      const int shift = max(int(magnitude >> kFraction) - 1, 0), place = shift / 32;
      const i64 whole = magnitude - (Bits(shift) << kFraction);
      const i64 value = term & kSign ? -whole : whole;
      const u64 shifted = u64(value) << shift % 32;
      cover(place, place + kWide);
      digit_[place] += kWide ? i64(u32(shifted)) : i64(shifted);
      if (kWide) digit_[place + 1] += value >> (32 - shift % 32);
    }
  }

  // Adds this sum to one in global memory, whose words are `stride` apart. That one takes 2**31 of
  // these, which is more terms than a GPU can hold.
  __device__ __forceinline__ void add_to(u64* words, u64 stride) {
    atomicOr(words + kDigits * stride, u64(seen_));
    if (high_ < low_) return;
    carry();
#pragma unroll 1
    for (int k = low_; k <= high_; ++k) {
      if (digit_[k]) atomicAdd(words + k * stride, u64(digit_[k]));
    }
  }

  // Adds a sum that an earlier kernel made with `add_to`.
  __device__ __forceinline__ void add_from(const u64* words, u64 stride) {
    seen_ |= words[kDigits * stride];
#pragma unroll 1
    for (int k = 0; k < kDigits; ++k) {
      if (const i64 word = words[k * stride]) {
        cover(k, k);
        digit_[k] += word;
      }
    }
  }

  // The nearest float, with ties to even. Nothing can be added afterwards.
  __device__ __forceinline__ Bits rounded() {
    if ((seen_ & kNan) == kNan) return kQuietNan;
    if (seen_ & kNan) return kInfinity | (seen_ & kMinusInfinity ? kSign : 0);
    const bool negative = high_ >= low_ && make_positive();
    while (high_ >= low_ && !digit_[high_]) --high_;
    if (high_ < low_) return seen_ & kNotMinusZero ? 0 : kMinusZero;

    // `head` has the 64 leading bits, and `inexact` tells whether any later one is set.
    const int spare = __clz(u32(digit_[high_])), length = 32 * high_ + 32 - spare;
    const u64 third = digit_or_zero(high_ - 2) << spare;
    const u64 head = (u64(digit_[high_]) << 32 | digit_or_zero(high_ - 1)) << spare | third >> 32;
    bool inexact = u32(third);
#pragma unroll 1
    for (int k = low_; k < high_ - 2; ++k) inexact |= digit_[k] != 0;

    const int shift = max(length - kFraction - 1, 0), kept = length - shift;
    const u64 whole = head >> (64 - kept);
    const bool up = (head << kept | inexact | (whole & 1)) > 1ull << 63;
    return min((u64(shift) << kFraction) + whole + up, u64(kInfinity)) | (negative ? kSign : 0);
  }

 private:
  // Only digits `low_` to `high_` are in use, usually a few. This extends that range with zeros.
  __device__ __forceinline__ void cover(int first, int last) {
    if (first >= low_ && last <= high_) return;
    if (high_ < low_) low_ = first, high_ = first - 1;
#pragma unroll 1
    while (low_ > first) digit_[--low_] = 0;
#pragma unroll 1
    while (high_ < last) digit_[++high_] = 0;
  }

  // Brings each digit into [0, 2**32). What is left, with the sum's sign, is a new highest digit.
  __device__ __forceinline__ void carry() {
    i64 carried = 0;
#pragma unroll 1
    for (int k = low_; k <= high_; ++k) {
      carried += digit_[k];
      digit_[k] = u32(carried);
      carried >>= 32;
    }
    digit_[++high_] = carried;
  }

  // Leaves the carried digits of the sum's magnitude, and returns whether it was negative.
  __device__ __forceinline__ bool make_positive() {
    carry();
    if (digit_[high_] >= 0) return false;
#pragma unroll 1
    for (int k = low_; k <= high_; ++k) digit_[k] = -digit_[k];
    carry();
    return true;
  }

  __device__ __forceinline__ u64 digit_or_zero(int k) const { return k >= low_ ? digit_[k] : 0; }

  Digits& digit_;
  int low_ = 0, high_ = -1;
  u32 seen_ = 0;
};
