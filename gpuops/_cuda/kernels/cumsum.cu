// cumsum along the middle axis of (outer, length, inner), in the order that docs/numerics.md fixes.
// A thread sums one group of 32 numbers, first to last. cumsum.py explains the launches.

#include "grid.cuh"
#include "real.cuh"

// These are also in cumsum.py.
constexpr int kGroup = 32;
constexpr int kThreads = 128;

// Where a thread's group is. A thread beyond the last group has a count of 0.
struct Group {
  u64 outer, number, inner;
  u64 start;  // the index of its first element
  int count;
};

struct Shape {
  u64 outer, length, inner;

  __device__ u64 groups() const { return (length + kGroup - 1) / kGroup; }
  __device__ u64 threads() const { return outer * groups() * inner; }

  __device__ Group group(u64 thread) const {
    const u64 line = thread / inner, o = line / groups(), number = line % groups();
    const u64 i = thread % inner, first = number * kGroup;
    const int count = o < outer ? min(length - first, u64(kGroup)) : 0;
    return {o, number, i, (o * length + first) * inner + i, count};
  }
};

// Each thread reads and writes its own group. If `inner` is large, a warp's accesses are adjacent.
template <class R>
struct Direct {
  const Group group;
  const u64 stride;

  __device__ __forceinline__ void load(const R* x, R (&sums)[kGroup]) const {
#pragma unroll
    for (int i = 0; i < kGroup; ++i) sums[i] = i < group.count ? x[group.start + i * stride] : R(0);
  }

  __device__ __forceinline__ void store(R* out, const R (&sums)[kGroup]) const {
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      if (i < group.count) out[group.start + i * stride] = sums[i];
    }
  }
};

// For `inner` of 1, where a group's elements are adjacent. A warp moves each of its threads' groups
// in one access, through shared memory. Every thread of the block must take part.
template <class R>
struct Staged {
  struct Shared {
    R tile[kThreads][kGroup + 1];  // padded, so that a column is spread over the banks
    u64 start[kThreads];
    int count[kThreads];
  };
  Shared& shared;
  const int lane = threadIdx.x % 32, warp_start = threadIdx.x - lane;

  __device__ __forceinline__ static Shared& allocate() {
    __shared__ Shared memory;
    return memory;
  }

  __device__ __forceinline__ Staged(Group group, u64) : shared(allocate()) {
    __syncthreads();  // the block's previous groups are done with
    shared.start[threadIdx.x] = group.start;
    shared.count[threadIdx.x] = group.count;
    __syncthreads();
  }

  __device__ __forceinline__ void load(const R* x, R (&sums)[kGroup]) const {
#pragma unroll 16
    for (int i = 0; i < 32; ++i) {
      const int row = warp_start + i;
      shared.tile[row][lane] = lane < shared.count[row] ? x[shared.start[row] + lane] : R(0);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kGroup; ++i) sums[i] = shared.tile[threadIdx.x][i];
  }

  __device__ __forceinline__ void store(R* out, const R (&sums)[kGroup]) const {
#pragma unroll
    for (int i = 0; i < kGroup; ++i) shared.tile[threadIdx.x][i] = sums[i];
    __syncthreads();
#pragma unroll 8
    for (int i = 0; i < 32; ++i) {
      const int row = warp_start + i;
      if (lane < shared.count[row]) out[shared.start[row] + lane] = shared.tile[row][lane];
    }
  }
};

// Adds to a group's sums what its block gains at each size, the smallest first.
template <class R>
__device__ __forceinline__ void add_gains(R (&sums)[kGroup], const R* level, Shape shape,
                                          Group group) {
  u64 length = (shape.length - 1) / kGroup;
#pragma unroll 1
  for (u64 block = group.number; block; block /= kGroup) {
    if (block % kGroup) {
      const R gain = level[(group.outer * length + block - 1) * shape.inner + group.inner];
#pragma unroll
      for (int i = 0; i < kGroup; ++i) sums[i] = gain + sums[i];
    }
    level += shape.outer * length * shape.inner;
    length /= kGroup;
  }
}

// Sums each group of `x`. Writes the running sums to `out`, which may be `x` or null, after adding
// the gains in `levels`, if given. Writes the total of each of the first `kept` groups to `totals`.
template <template <class> class Access, class R>
__device__ __forceinline__ void sum_groups(const R* x, R* out, const R* levels, R* totals, u64 kept,
                                           Shape shape) {
  for (u64 first = u64(blockIdx.x) * kThreads; first < shape.threads(); first += thread_count()) {
    const Group group = shape.group(first + threadIdx.x);
    const Access<R> access{group, shape.inner};
    R sums[kGroup];
    access.load(x, sums);
#pragma unroll
    for (int i = 1; i < kGroup; ++i) sums[i] = sums[i - 1] + sums[i];
    if (group.count && group.number < kept) {
      totals[(group.outer * kept + group.number) * shape.inner + group.inner] = sums[kGroup - 1];
    }
    if (group.count && levels) add_gains(sums, levels, shape, group);
    if (out) access.store(out, sums);
  }
}

#define KERNEL(name, Access, R)                                                                   \
  extern "C" __global__ __launch_bounds__(kThreads) void name(                                    \
      const R* x, R* out, const R* levels, R* totals, u64 kept, u64 outer, u64 length,            \
      u64 inner) {                                                                                \
    sum_groups<Access>(x, out, levels, totals, kept, {outer, length, inner});                     \
  }

KERNEL(sum_groups_direct_float32, Direct, Real32)
KERNEL(sum_groups_direct_float64, Direct, Real64)
KERNEL(sum_groups_staged_float32, Staged, Real32)
KERNEL(sum_groups_staged_float64, Staged, Real64)
