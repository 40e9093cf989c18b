// Dropout. Whether an element is kept depends only on its index, so any launch geometry gives the
// same bits. `x` and `y` may be the same array.

#include "exact.cuh"
#include "shared_mask.cuh"

// What one thread takes at a time: whole Philox blocks, and whole 128-bit words.
template <class T>
struct alignas(16) Pack {
  static constexpr int size = sizeof(T) == 2 ? 8 : 4;
  T item[size];
};

// Copies a pack in 128-bit words, which the compiler does not do for a struct of halves.
template <class T>
__device__ __forceinline__ void move(Pack<T>* to, const Pack<T>* from) {
#pragma unroll
  for (int i = 0; i < sizeof(Pack<T>) / 16; ++i) {
    reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(from)[i];
  }
}

// Reads the pack at element `first` of `x`, lets `change` alter it, and writes it to `y`.
template <class T, class Change>
__device__ __forceinline__ void change_pack(const T* x, T* y, u64 n, u64 first, Change change) {
  constexpr int size = Pack<T>::size;
  const bool whole = (u64(x) | u64(y)) % 16 == 0 && first + size <= n;
  Pack<T> pack;
  if (whole) {
    move(&pack, reinterpret_cast<const Pack<T>*>(x + first));
  } else {
#pragma unroll
    for (int i = 0; i < size; ++i) pack.item[i] = first + i < n ? x[first + i] : T{};
  }
  change(pack.item);
  if (whole) {
    move(reinterpret_cast<Pack<T>*>(y + first), &pack);
  } else {
#pragma unroll
    for (int i = 0; i < size; ++i) {
      if (first + i < n) y[first + i] = pack.item[i];
    }
  }
}

template <class T, class Scale>
__device__ __forceinline__ T drop(T x, bool kept, Scale scale) {
  return kept ? mul(x, scale) : T{};
}

template <class T, class Scale>
__device__ void dropout(const T* x, T* y, u64 n, Draw draw, u32 threshold, Scale scale) {
  constexpr int size = Pack<T>::size;
  for (u64 first = thread_index() * size; first < n; first += thread_count() * size) {
    change_pack(x, y, n, first, [&](T(&item)[size]) {
#pragma unroll
      for (int start = 0; start < size; start += 4) {
        const Block block = philox(draw, (first + start) / 4);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          item[start + i] = drop(item[start + i], block.word[i] >= threshold, scale);
        }
      }
    });
  }
}

// A block takes this many packs for each thread from one stretch of the array, so that a thread's
// packs are near each other and often share a mask element. The number is also in dropout.py.
constexpr int kPacks = 8;

template <class T, class Scale>
__device__ __forceinline__ void dropout_shared(const T* x, T* y, u64 n, SharedMask mask,
                                               Scale scale) {
  constexpr int size = Pack<T>::size;
  const u32 step = blockDim.x * size, stretch = step * kPacks;
  for (u64 start = u64(blockIdx.x) * stretch; start < n; start += u64(gridDim.x) * stretch) {
    const u64 end = min(start + stretch, n);
#pragma unroll 1
    for (u64 first = start + threadIdx.x * size; first < end; first += step) {
      change_pack(x, y, n, first, [&](T(&item)[size]) {
        const u32 kept = mask.kept(first, size);
#pragma unroll
        for (int i = 0; i < size; ++i) item[i] = drop(item[i], kept >> i & 1, scale);
      });
    }
  }
}

#define KERNELS(dtype, T, Scale)                                                            \
  extern "C" __global__ void dropout_##dtype(const T* x, T* y, u64 n, u64 seed, u64 call,   \
                                             u32 threshold, Scale scale) {                  \
    dropout(x, y, n, {seed, call}, threshold, scale);                                       \
  }                                                                                         \
  extern "C" __global__ void dropout_shared_##dtype(const T* x, T* y, u64 n, u64 seed,      \
                                                    u64 call, u32 threshold, Scale scale,   \
                                                    const Axes axes) {                      \
    dropout_shared(x, y, n, {axes, {seed, call}, threshold}, scale);                        \
  }

KERNELS(bfloat16, BFloat, float)
KERNELS(float16, Half, float)
KERNELS(float32, float, float)
KERNELS(float64, double, double)
