// All time steps of a narrow layer as one launch. Sequences do not depend on each other, so each
// gets a block of its own, and a barrier within the block is all that separates two steps.

#include "gates.cuh"
#include "tile.cuh"

// Adds `count` terms of a run to four adjacent columns' sums. `load` reads a term's four weights.
template <class R, class Load>
__device__ __forceinline__ Four<R> sum_run(const R* vector, int count, Load load) {
  Four<R> sums = {};
#pragma unroll 16
  for (int term = 0; term < count; ++term) {
    const Four<R> weights = load(term);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums.item[i] = sums.item[i] + vector[term] * weights.item[i];
  }
  return sums;
}

// The product of a vector and a C-contiguous matrix, by a whole block, in tile.cuh's order of
// summation. Dynamic shared memory holds each run's sums and then the vector; cells.py sizes it.
template <class R>
class RowProduct {
 public:
  __device__ __forceinline__ RowProduct(const R* matrix, int terms, int columns)
      : matrix_(matrix), terms_(terms), columns_(columns), fours_((columns + 3) / 4),
        runs_((terms + kRun - 1) / kRun) {}

  // Every thread of the block must call this. `row` may have just been written by any of them.
  __device__ __forceinline__ void compute(const R* row) const {
    R* vector = sums() + runs_ * fours_ * 4;
    __syncthreads();
    for (int i = threadIdx.x; i < terms_; i += kThreads) vector[i] = row[i];
    __syncthreads();
    const bool aligned = columns_ % 4 == 0 && is_aligned(matrix_);
    for (int item = threadIdx.x; item < runs_ * fours_; item += kThreads) {
      const int first = item / fours_ * kRun, column = item % fours_ * 4;
      const int count = min(kRun, terms_ - first), stride = columns_, available = stride - column;
      const R* from = matrix_ + first * stride + column;
      const auto whole = [=](int term) { return four_at(from + term * stride); };
      const auto ragged = [=](int term) { return load_each(from + term * stride, available); };
      four_at(sums() + item * 4) =
          aligned ? sum_run(vector + first, count, whole) : sum_run(vector + first, count, ragged);
    }
    __syncthreads();
  }

  // One column of the last product.
  __device__ __forceinline__ R operator[](int column) const {
    R total = 0;
#pragma unroll 1
    for (int run = 0; run < runs_; ++run) total = total + sums()[run * fours_ * 4 + column];
    return total;
  }

 private:
  __device__ __forceinline__ static R* sums() {
    extern __shared__ uint4 shared[];
    return reinterpret_cast<R*>(shared);
  }

  const R* const matrix_;
  const int terms_, columns_, fours_, runs_;
};

// `transposed` is weight_hh as (units, gates * units), so that a warp reads adjacent weights.
template <class R>
__device__ __forceinline__ void forward(Step step, const R* transposed, const R* bias,
                                        Tape<R> tape) {
  const i64 row = blockIdx.x, length = step.length(row);
  const RowProduct<R> product(transposed, step.units, step.width());
  for (step.t = 0; step.t < step.steps; ++step.t) {
    if (step.t < length) product.compute(tape.h + step.before(row, 0));
    for (int unit = threadIdx.x; unit < step.units; unit += kThreads) {
      if (step.t >= length) {
        keep_state(step, tape, row, unit);
        continue;
      }
      R hidden[4];
#pragma unroll
      for (int gate = 0; gate < 4; ++gate) {
        const int column = min(gate, step.gates() - 1) * step.units + unit;
        hidden[gate] = product[column] + bias[column];
      }
      if (step.gates() > 1) {
        forward_gates(step, tape, row, unit, hidden);
      } else {
        const R sum = tape.gates[step.first_gate(row, unit)] + hidden[0];
        tape.h[step.after(row, unit)] = activate(step, sum);
      }
    }
  }
}

template <class R>
__device__ __forceinline__ void backward(Step step, const R* weight, Tape<R> tape,
                                         TapeGradients<R> grads) {
  const i64 row = blockIdx.x, length = step.length(row);
  const RowProduct<R> product(weight, step.width(), step.units);
  for (step.t = step.steps - 1; step.t >= -1; --step.t) {
    const bool has_later = step.t + 1 < length;
    if (has_later) product.compute(grads.hidden + step.first_gate(step.batch + row, 0));
    for (int unit = threadIdx.x; unit < step.units; unit += kThreads) {
      backward_unit(step, tape, grads, row, unit, has_later ? product[unit] : R(0));
    }
  }
}

#define KERNELS(dtype, R)                                                                        \
  extern "C" __global__ __launch_bounds__(kThreads, 1) void forward_sequence_##dtype(            \
      const R* transposed, const R* bias, R* gates, R* h, R* memory, const i64* lengths,         \
      Cell cell, i64 steps, i64 batch, i64 units) {                                              \
    forward<R>({cell, lengths, steps, batch, units}, transposed, bias, {gates, h, memory});      \
  }                                                                                              \
  extern "C" __global__ __launch_bounds__(kThreads, 1) void backward_sequence_##dtype(           \
      const R* weight, R* gates, R* h, R* memory, R* d_out, R* d_input, R* d_hidden, R* d_h,     \
      R* d_c, const i64* lengths, Cell cell, i64 steps, i64 batch, i64 units) {                  \
    backward<R>({cell, lengths, steps, batch, units}, weight, {gates, h, memory},                \
                {d_out, d_input, d_hidden, d_h, d_c});                                           \
  }

KERNELS(float32, Real32)
KERNELS(float64, Real64)
