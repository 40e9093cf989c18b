// One block's tile of a matrix product, in the order of summation that docs/gpuops.md fixes:
// each run of 64 terms is summed from +0, first to last, and then so are the runs. Neither sum can
// be -0, so padding with zeros changes nothing, and no tile shape can change a bit.

#include "four.cuh"

constexpr int kRun = 64;
constexpr int kThreads = 256;

// How a block shares out its work. Its threads form slices, which sum consecutive runs at the same
// time: that keeps a GPU busy on a product with few outputs. A thread sums `thread_rows` by 4
// outputs in registers, and `depth` terms of each run are in shared memory at a time.
template <int rows_, int columns_, int thread_rows_, int depth_>
struct Shape {
  static constexpr int rows = rows_, columns = columns_, thread_rows = thread_rows_, depth = depth_;
  static constexpr int slice_threads = rows / thread_rows * (columns / 4);
  static constexpr int slices = kThreads / slice_threads;

  __device__ static int slice() { return threadIdx.x / slice_threads; }
  __device__ static int row() { return threadIdx.x % slice_threads / (columns / 4) * thread_rows; }
  __device__ static int column() { return threadIdx.x % (columns / 4) * 4; }

  // Returns which term is at this place in shared memory, counting from slice 0's first.
  __device__ static constexpr int term(int place) { return place / depth * kRun + place % depth; }
};

// An operand in shared memory, as [term][line], a line being a row or a column of the product. The
// padding spreads transposing stores over the banks.
template <class R, class S, int lines>
using Staged = R[S::slices * S::depth][lines + 4];

// The two layouts of an operand. Each reads into registers first, so that the next terms are on
// their way while those in shared memory are summed. That takes `count` passes of the block, in
// each of which a thread reads four elements.

// An operand stored line by line. `index_of` gives a line's row in the matrix. For a line beyond
// the product's edge any row will do, because its sums are never stored.
template <class R, class S, int lines>
struct ByLine {
  static constexpr int per_run = S::depth / 4, pass = kThreads / (S::slices * per_run);
  static constexpr int count = lines / pass;
  const R* starts[count];
  i64 terms;
  bool aligned;
  Four<R> held[count];

  template <class IndexOf>
  __device__ __forceinline__ ByLine(const R* matrix, i64 terms, IndexOf index_of)
      : terms(terms), aligned(is_aligned(matrix) && is_aligned(matrix + terms)) {
#pragma unroll
    for (int i = 0; i < count; ++i) starts[i] = matrix + index_of(line(i)) * terms;
  }

  __device__ __forceinline__ ByLine(const R* matrix, i64 terms, i64 first, i64 total)
      : ByLine(matrix, terms, [=](int line) { return min(first + line, total - 1); }) {}

  // A warp takes adjacent terms of at least 8 lines: whole sectors to load, many banks to store to.
  __device__ static int line(int i) { return i * pass + threadIdx.x / per_run % pass; }
  __device__ static int staged() {
    return threadIdx.x / (per_run * pass) * S::depth + threadIdx.x % per_run * 4;
  }

  __device__ __forceinline__ void fetch(i64 first_term) {
    const i64 term = first_term + S::term(staged());
    if (aligned && term + 4 <= terms) {
#pragma unroll
      for (int i = 0; i < count; ++i) held[i] = four_at(starts[i] + term);
    } else {
#pragma unroll
      for (int i = 0; i < count; ++i) held[i] = load_each(starts[i] + term, terms - term);
    }
  }

  __device__ __forceinline__ void stage(Staged<R, S, lines>& to) const {
#pragma unroll
    for (int i = 0; i < count; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) to[staged() + j][line(i)] = held[i].item[j];
    }
  }
};

// An operand stored term by term.
template <class R, class S, int lines>
struct ByTerm {
  static constexpr int per_term = lines / 4, pass = kThreads / per_term;
  static constexpr int count = S::slices * S::depth / pass;
  static constexpr int hop = S::term(pass);  // from one of a thread's terms to its next
  const R* start;
  i64 terms, stride;
  int available;  // of this thread's four lines
  bool aligned;
  Four<R> held[count];

  __device__ __forceinline__ ByTerm(const R* matrix, i64 terms, i64 first, i64 total)
      : start(matrix + first + line()), terms(terms), stride(total),
        available(min(total - first - line(), 4ll)),
        aligned(available == 4 && is_aligned(start) && is_aligned(start + stride)) {}

  __device__ static int line() { return threadIdx.x % per_term * 4; }
  __device__ static int staged(int i) { return i * pass + threadIdx.x / per_term; }

  __device__ __forceinline__ void fetch(i64 first_term) {
    const i64 term = first_term + S::term(staged(0));
    const R* from = start + term * stride;
    if (aligned && term + (count - 1) * hop < terms) {
#pragma unroll
      for (int i = 0; i < count; ++i) held[i] = four_at(from + i * hop * stride);
    } else {
#pragma unroll
      for (int i = 0; i < count; ++i) {
        held[i] = load_each(from + i * hop * stride, term + i * hop < terms ? available : 0);
      }
    }
  }

  __device__ __forceinline__ void stage(Staged<R, S, lines>& to) const {
#pragma unroll
    for (int i = 0; i < count; ++i) four_at(&to[staged(i)][line()]) = held[i];
  }
};

template <class R, class S>
struct alignas(16) Stage {
  Staged<R, S, S::rows> left;
  Staged<R, S, S::columns> right;
};

// The outputs that one thread sums.
template <class R, class S>
struct Patch {
  Four<R> row[S::thread_rows] = {};

  __device__ __forceinline__ void add_terms(Stage<R, S>& stage) {
#pragma unroll 8
    for (int i = 0; i < S::depth; ++i) {
      const int term = S::slice() * S::depth + i;
      const Four<R> right = four_at(&stage.right[term][S::column()]);
#pragma unroll
      for (int first = 0; first < S::thread_rows; first += 4) {
        const Four<R> left = four_at(&stage.left[term][S::row() + first]);
#pragma unroll
        for (int j = 0; j < 16; ++j) {
          R& sum = row[first + j / 4].item[j % 4];
          sum = sum + left.item[j / 4] * right.item[j % 4];
        }
      }
    }
  }
};

// Calls `fold(patch)` with each run's sums: in all threads together, one run for each slice.
template <class R, class S, class Left, class Right, class Fold>
__device__ __forceinline__ void sum_runs(Stage<R, S>& stage, Left& left, Right& right, i64 terms,
                                         Fold fold) {
  Patch<R, S> run;
  left.fetch(0);
  right.fetch(0);
  for (i64 first = 0, next; first < terms; first = next) {
    left.stage(stage.left);
    right.stage(stage.right);
    __syncthreads();
    const bool ends_run = (first + S::depth) % kRun == 0;
    next = first + S::depth + (ends_run ? (S::slices - 1) * kRun : 0);
    left.fetch(next);
    right.fetch(next);
    if (first + S::slice() * kRun < terms) run.add_terms(stage);
    __syncthreads();
    if (ends_run || next >= terms) {
      fold(run);
      run = {};
    }
  }
}

// Computes a block's tile with several slices, and adds their sums up. The threads then share out
// the calls of `finish(row, column, outputs)`, each for `width` adjacent outputs of the tile.
template <class R, class S, int width, class Left, class Right, class Finish>
__device__ __forceinline__ void sliced_product(Left left, Right right, i64 terms, Finish finish) {
  constexpr int groups = S::rows * S::columns / (kThreads * width);
  static_assert(groups * kThreads * width == S::rows * S::columns);
  __shared__ union {
    Stage<R, S> stage;
    R runs[S::slices][S::rows * S::columns];
  } shared;
  const auto first = [](int group) { return (group * kThreads + threadIdx.x) * width; };
  R total[groups][width] = {};
  sum_runs(shared.stage, left, right, terms, [&](const Patch<R, S>& run) {
#pragma unroll
    for (int i = 0; i < S::thread_rows; ++i) {
      four_at(&shared.runs[S::slice()][(S::row() + i) * S::columns + S::column()]) = run.row[i];
    }
    __syncthreads();
#pragma unroll
    for (int slice = 0; slice < S::slices; ++slice) {
#pragma unroll
      for (int i = 0; i < groups * width; ++i) {
        R& sum = total[i / width][i % width];
        sum = sum + shared.runs[slice][first(i / width) + i % width];
      }
    }
    __syncthreads();
  });
#pragma unroll
  for (int i = 0; i < groups; ++i) finish(first(i) / S::columns, first(i) % S::columns, total[i]);
}

// The first row and column of this block's tile. The grid has only x, since y ends at 65,535.
struct Corner {
  i64 row, column;

  __device__ __forceinline__ Corner(int tile_rows, int tile_columns, i64 columns) {
    const unsigned across = (columns + tile_columns - 1) / tile_columns;
    row = i64(blockIdx.x / across) * tile_rows;
    column = i64(blockIdx.x % across) * tile_columns;
  }
};
