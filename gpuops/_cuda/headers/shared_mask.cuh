// Reads a dropout mask that is shared along some axes, for runs of consecutive elements.

#include "philox.cuh"

// Adjacent axes of the array, merged because all of them share the mask or none does.
struct Axis {
  u64 size;
  u64 stride;             // in the mask: 0 if the axis shares it
  u64 multiplier, shift;  // i / size is the high word of i * multiplier, shifted right
};

// Innermost first. Each has at least two elements, so no array that fits in memory has more.
struct Axes {
  u64 count;
  Axis axis[48];
};

// One thread's reader. It remembers its last answers, so a stretch of elements that share a mask
// element costs one search and one Philox block. Ask for elements in rising order.
class SharedMask {
 public:
  __device__ __forceinline__ SharedMask(const Axes& axes, Draw draw, u32 threshold)
      : axes_(axes), draw_(draw), threshold_(threshold) {}

  // Bit i of the result tells whether element `first + i` is kept, for i below `count`.
  __device__ __forceinline__ u32 kept(u64 first, u32 count) {
    const bool innermost_shares = axes_.axis[0].stride == 0;
    u32 bits = 0;
#pragma unroll 1
    for (u32 done = 0, taken; done < count; done += taken) {
      const u64 element = first + done;
      if (element >= row_end_) find_row(element);
      const u64 index = innermost_shares ? row_mask_ : row_mask_ + element;
      if (index / 4 != block_) draw_block(index / 4);
      const u32 word = index % 4;
      taken = min(row_end_ - element, u64(count - done));
      if (!innermost_shares) taken = min(taken, 4 - word);
      const u32 from_word = block_kept_ >> word;
      bits |= ((innermost_shares ? -(from_word & 1) : from_word) & ((1u << taken) - 1)) << done;
    }
    return bits;
  }

 private:
  // A row is the elements that differ only along the innermost axis.
  __device__ __forceinline__ void find_row(u64 element) {
    u64 rest = divide(element, axes_.axis[0]);
    const u64 row_start = rest * axes_.axis[0].size;
    row_end_ = row_start + axes_.axis[0].size;
    row_mask_ = axes_.axis[0].stride ? -row_start : 0;
#pragma unroll 1
    for (u32 i = 1; i < u32(axes_.count); ++i) {
      const u64 outer = divide(rest, axes_.axis[i]);
      row_mask_ += (rest - outer * axes_.axis[i].size) * axes_.axis[i].stride;
      rest = outer;
    }
  }

  __device__ __forceinline__ void draw_block(u64 number) {
    const Block block = philox(draw_, number);
    block_ = number;
    block_kept_ = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) block_kept_ |= u32(block.word[i] >= threshold_) << i;
  }

  __device__ __forceinline__ static u64 divide(u64 i, const Axis& by) {
    return __umul64hi(i, by.multiplier) >> u32(by.shift);
  }

  const Axes& axes_;
  const Draw draw_;
  const u32 threshold_;
  u64 row_end_ = 0;
  u64 row_mask_ = 0;  // the row's mask index, or what turns an element's index into its mask index
  u64 block_ = ~0ull;
  u32 block_kept_ = 0;  // a bit for each of the block's words
};
