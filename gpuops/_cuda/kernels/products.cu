// Matrix products and column sums. The tile sizes are also in products.py.

#include "tile.cuh"

// 128 by 64 outputs in float32 and 64 by 64 in float64: as many bytes either way.
template <class R>
using ProductShape = Shape<512 / sizeof(R), 64, 32 / sizeof(R), 16>;

// out = a @ b + plus. `plus` may be null, and a `plus_stride` of 0 repeats its one row.
template <template <class, class, int> class Left, template <class, class, int> class Right,
          class R>
__device__ __forceinline__ void product(const R* a, const R* b, const R* plus, R* out, i64 rows,
                                        i64 columns, i64 terms, i64 plus_stride) {
  using S = ProductShape<R>;
  __shared__ Stage<R, S> stage;
  const Corner corner(S::rows, S::columns, columns);
  Left<R, S, S::rows> left(a, terms, corner.row, rows);
  Right<R, S, S::columns> right(b, terms, corner.column, columns);
  Patch<R, S> total;
  sum_runs(stage, left, right, terms, [&](const Patch<R, S>& run) {
#pragma unroll
    for (int i = 0; i < S::thread_rows; ++i) total.row[i] = total.row[i] + run.row[i];
  });

  const i64 column = corner.column + S::column();
#pragma unroll
  for (int i = 0; i < S::thread_rows; ++i) {
    const i64 row = corner.row + S::row() + i;
    const i64 available = row < rows ? columns - column : 0;
    Four<R> sums = total.row[i];
    if (plus) sums = sums + load_each(plus + row * plus_stride + column, available);
    store_four(out + row * columns + column, available, sums);
  }
}

// A block takes 32 columns, and each of its warps sums another run of rows.
template <class R>
__device__ __forceinline__ void column_sums(const R* a, R* out, i64 rows, i64 columns) {
  constexpr int warps = kThreads / 32;
  __shared__ R runs[warps][32];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const i64 column = i64(blockIdx.x) * 32 + lane;
  R total = 0;
  for (i64 first = 0; first < rows; first += warps * kRun) {
    R run = 0;
#pragma unroll 16
    for (int i = 0; i < kRun; ++i) {
      const i64 row = first + warp * kRun + i;
      run = run + (row < rows && column < columns ? a[row * columns + column] : R(0));
    }
    runs[warp][lane] = run;
    __syncthreads();
    for (int i = 0; i < warps; ++i) total = total + runs[i][lane];
    __syncthreads();
  }
  if (warp == 0 && column < columns) out[column] = total;
}

// As in BLAS, "n" is an operand stored as it is and "t" one stored transposed. Two blocks fit on
// a multiprocessor in float32; in float64 the compiler would have to spill for that.
#define PRODUCT(name, R, Left, Right)                                                       \
  extern "C" __global__ __launch_bounds__(kThreads, 8 / sizeof(R)) void name(               \
      const R* a, const R* b, const R* plus, R* out, i64 rows, i64 columns, i64 terms,      \
      i64 plus_stride) {                                                                    \
    product<Left, Right>(a, b, plus, out, rows, columns, terms, plus_stride);               \
  }

#define KERNELS(dtype, R)                                                                   \
  PRODUCT(product_nn_##dtype, R, ByLine, ByTerm)                                            \
  PRODUCT(product_nt_##dtype, R, ByLine, ByLine)                                            \
  PRODUCT(product_tn_##dtype, R, ByTerm, ByTerm)                                            \
  extern "C" __global__ __launch_bounds__(kThreads, 1) void column_sums_##dtype(            \
      const R* a, R* out, i64 rows, i64 columns) {                                          \
    column_sums(a, out, rows, columns);                                                     \
  }

KERNELS(float32, Real32)
KERNELS(float64, Real64)
