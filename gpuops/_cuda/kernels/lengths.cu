// Sequences of different lengths.

#include "grid.cuh"

// As many lengths as fit in a kernel's 4 KB of arguments. The number is also in lengths.py.
struct Lengths {
  i64 item[480];
};

extern "C" __global__ void put_lengths(i64* target, const Lengths lengths, u64 count) {
  if (thread_index() < count) target[thread_index()] = lengths.item[thread_index()];
}

// An array of shape (steps, batch, features) in any layout. Strides are in bytes.
struct Strided {
  char* first;
  i64 step, row, feature;

  template <class Bits>
  __device__ Bits& at(i64 t, i64 r, i64 f) const {
    return *reinterpret_cast<Bits*>(first + t * step + r * row + f * feature);
  }
};

// Elements move as integers, so that no float instruction gets the chance to flush a subnormal.
template <class Bits>
__device__ __forceinline__ void copy_sequences(Strided target, Strided source, const i64* lengths,
                                               bool reverse, u64 steps, u64 batch, u64 features) {
  for (u64 i = thread_index(); i < steps * batch * features; i += thread_count()) {
    const u64 line = i / features;
    const i64 feature = i % features, t = line / batch, row = line % batch, length = lengths[row];
    target.at<Bits>(t, row, feature) =
        t < length ? source.at<Bits>(reverse ? length - 1 - t : t, row, feature) : 0;
  }
}

#define KERNEL(dtype, Bits)                                                                   \
  extern "C" __global__ void copy_sequences_##dtype(Strided target, Strided source,           \
                                                    const i64* lengths, int reverse,          \
                                                    u64 steps, u64 batch, u64 features) {     \
    copy_sequences<Bits>(target, source, lengths, reverse, steps, batch, features);           \
  }

KERNEL(float32, u32)
KERNEL(float64, u64)
