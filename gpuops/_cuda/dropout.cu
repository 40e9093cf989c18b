// Dropout. Whether an element is kept depends only on its index, so any launch geometry gives the
// same bits. `x` and `y` may be the same array.

#include "exact.cuh"
#include "philox.cuh"

// What one thread takes at a time: whole Philox blocks, and whole 128-bit words.
template <class T>
struct alignas(16) Pack {
  static constexpr int size = sizeof(T) == 2 ? 8 : 4;
  T item[size];
};

// The runs of adjacent axes that share the mask, outermost first.
struct SharedAxes {
  u64 count;
  u64 outer[32];  // elements in the run and all that follows it
  u64 inner[32];  // elements in what follows it
};

__device__ __forceinline__ u64 thread_index() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ __forceinline__ u64 thread_count() { return u64(gridDim.x) * blockDim.x; }

template <class T, class Scale>
__device__ __forceinline__ T drop(T x, u32 word, u32 threshold, Scale scale) {
  return word >= threshold ? mul(x, scale) : T{};
}

// Copies a pack in 128-bit words, which the compiler does not do for a struct of halves.
template <class T>
__device__ __forceinline__ void move(Pack<T>* to, const Pack<T>* from) {
#pragma unroll
  for (int i = 0; i < sizeof(Pack<T>) / 16; ++i) {
    reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(from)[i];
  }
}

template <class T, class Scale>
__device__ void dropout(const T* x, T* y, u64 n, Draw draw, u32 threshold, Scale scale) {
  constexpr int size = Pack<T>::size;
  const bool aligned = (u64(x) | u64(y)) % 16 == 0;
  for (u64 first = thread_index() * size; first < n; first += thread_count() * size) {
    const bool whole = aligned && first + size <= n;
    Pack<T> pack;
    if (whole) {
      move(&pack, reinterpret_cast<const Pack<T>*>(x + first));
    } else {
#pragma unroll
      for (int i = 0; i < size; ++i) pack.item[i] = first + i < n ? x[first + i] : T{};
    }
#pragma unroll
    for (int start = 0; start < size; start += 4) {
      const Block block = philox(draw, (first + start) / 4);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pack.item[start + i] = drop(pack.item[start + i], block.word[i], threshold, scale);
      }
    }
    if (whole) {
      move(reinterpret_cast<Pack<T>*>(y + first), &pack);
    } else {
#pragma unroll
      for (int i = 0; i < size; ++i) {
        if (first + i < n) y[first + i] = pack.item[i];
      }
    }
  }
}

template <class T, class Scale>
__device__ void dropout_shared(const T* x, T* y, u64 n, Draw draw, u32 threshold, Scale scale,
                               const SharedAxes& axes) {
  for (u64 i = thread_index(); i < n; i += thread_count()) {
    u64 at = i;
    for (u64 run = 0; run < axes.count; ++run) {
      at = at / axes.outer[run] * axes.inner[run] + at % axes.inner[run];
    }
    const Block block = philox(draw, at / 4);
    // Selected rather than indexed, which would move the block to local memory.
    const u32 word = at & 2 ? (at & 1 ? block.word[3] : block.word[2])
                            : (at & 1 ? block.word[1] : block.word[0]);
    y[i] = drop(x[i], word, threshold, scale);
  }
}

#define KERNELS(dtype, T, Scale)                                                            \
  extern "C" __global__ void dropout_##dtype(const T* x, T* y, u64 n, u64 seed, u64 call,   \
                                             u32 threshold, Scale scale) {                  \
    dropout(x, y, n, {seed, call}, threshold, scale);                                       \
  }                                                                                         \
  extern "C" __global__ void dropout_shared_##dtype(const T* x, T* y, u64 n, u64 seed,      \
                                                    u64 call, u32 threshold, Scale scale,   \
                                                    const SharedAxes axes) {                \
    dropout_shared(x, y, n, {seed, call}, threshold, scale, axes);                          \
  }

KERNELS(float16, Half, float)
KERNELS(float32, float, float)
KERNELS(float64, double, double)
