// Loads and stores of four adjacent numbers, in 128-bit words wherever their address allows.

#include "grid.cuh"
#include "real.cuh"

template <class R>
struct alignas(16) Four {
  R item[4];
};

template <class R>
__device__ __forceinline__ Four<R>& four_at(R* first) {
  return *reinterpret_cast<Four<R>*>(first);
}

template <class R>
__device__ __forceinline__ const Four<R>& four_at(const R* first) {
  return *reinterpret_cast<const Four<R>*>(first);
}

__device__ __forceinline__ bool is_aligned(const void* address) { return i64(address) % 16 == 0; }

// Loads four elements one by one, with zeros in place of those beyond `available`.
template <class R>
__device__ __forceinline__ Four<R> load_each(const R* first, i64 available) {
  Four<R> four;
#pragma unroll
  for (int i = 0; i < 4; ++i) four.item[i] = i < available ? first[i] : R(0);
  return four;
}

template <class R>
__device__ __forceinline__ void store_four(R* first, i64 available, const Four<R>& four) {
  if (available >= 4 && is_aligned(first)) {
    // An intrinsic, because the compiler would split a plain store to share code with those below.
#pragma unroll
    for (int i = 0; i < sizeof(four) / 16; ++i) {
      __stwb(reinterpret_cast<uint4*>(first) + i, reinterpret_cast<const uint4*>(&four)[i]);
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i < available) first[i] = four.item[i];
  }
}

template <class R>
__device__ __forceinline__ Four<R> operator+(Four<R> a, const Four<R>& b) {
#pragma unroll
  for (int i = 0; i < 4; ++i) a.item[i] = a.item[i] + b.item[i];
  return a;
}
