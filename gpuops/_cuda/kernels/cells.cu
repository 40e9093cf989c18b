// One time step of a layer as one launch: the recurrent product, then the gates. The tile sizes are
// also in cells.py.

#include "gates.cuh"
#include "tile.cuh"

// A step has few outputs and cannot overlap with the next. At batch 64 and 512 units, the first two
// tiles spread an LSTM's over 128 blocks. The last loads half as much for each term that it adds.
using ForwardShape = Shape<32, 32, 4, 16>;
using SmallBackward = Shape<16, 16, 4, 8>;
using LargeBackward = Shape<32, 32, 4, 16>;

template <class R>
__device__ __forceinline__ void forward(Step step, const R* weight, const R* bias, Tape<R> tape) {
  using S = ForwardShape;
  // Four adjacent columns are the gates of one unit, or else four units without gates.
  const bool gated = step.gates() > 1;
  const Corner corner(S::rows, S::columns, gated ? 4 * step.units : step.units);
  const auto unit_of = [=](int line) { return (corner.column + line) >> (gated ? 2 : 0); };
  const auto weight_row = [=](int line) {
    return min(line % 4, step.gates() - 1) * step.units + min(unit_of(line), step.units - 1);
  };
  const auto finish = [=](int tile_row, int line, R (&hidden)[4]) {
    const i64 row = corner.row + tile_row, unit = unit_of(line);
    if (row >= step.batch || unit >= step.units) return;
    if (step.t >= step.length(row)) {
      const i64 end = min(unit + (gated ? 1 : 4), step.units);
#pragma unroll 1
      for (i64 each = unit; each < end; ++each) keep_state(step, tape, row, each);
      return;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) hidden[i] = hidden[i] + bias[weight_row(line + i)];
    if (gated) return forward_gates(step, tape, row, unit, hidden);
    Four<R> h = load_each(tape.gates + step.first_gate(row, unit), step.units - unit);
#pragma unroll
    for (int i = 0; i < 4; ++i) h.item[i] = activate(step, h.item[i] + hidden[i]);
    store_four(tape.h + step.after(row, unit), step.units - unit, h);
  };
  sliced_product<R, S, 4>(
      ByLine<R, S, S::rows>(tape.h + step.before(0, 0), step.units, corner.row, step.batch),
      ByLine<R, S, S::columns>(weight, step.units, weight_row), step.units, finish);
}

template <class S, class R>
__device__ __forceinline__ void backward(Step step, const R* weight, Tape<R> tape,
                                         TapeGradients<R> grads) {
  const Corner corner(S::rows, S::columns, step.units);
  const bool is_last = step.t + 1 == step.steps;
  const i64 terms = is_last ? 0 : step.width();
  const R* d_later = grads.hidden + step.first_gate(step.batch, 0);
  const auto finish = [=](int tile_row, int line, R (&through_weights)[1]) {
    const i64 row = corner.row + tile_row, unit = corner.column + line;
    if (row >= step.batch || unit >= step.units) return;
    backward_unit(step, tape, grads, row, unit, through_weights[0]);
  };
  sliced_product<R, S, 1>(ByLine<R, S, S::rows>(d_later, terms, corner.row, step.batch),
                          ByTerm<R, S, S::columns>(weight, terms, corner.column, step.units), terms,
                          finish);
}

// Asking for only one block on a multiprocessor stops the compiler from spilling to fit two.
#define FORWARD(name, R)                                                                          \
  extern "C" __global__ __launch_bounds__(kThreads, 1) void name(                                 \
      const R* weight, const R* bias, R* gates, R* h, R* memory, const i64* lengths, Cell cell,   \
      i64 steps, i64 batch, i64 units, i64 t) {                                                   \
    forward<R>({cell, lengths, steps, batch, units, t}, weight, bias, {gates, h, memory});        \
  }

#define BACKWARD(name, R, S)                                                                      \
  extern "C" __global__ __launch_bounds__(kThreads, 1) void name(                                 \
      const R* weight, R* gates, R* h, R* memory, R* d_out, R* d_input, R* d_hidden, R* d_h,      \
      R* d_c, const i64* lengths, Cell cell, i64 steps, i64 batch, i64 units, i64 t) {            \
    backward<S, R>({cell, lengths, steps, batch, units, t}, weight, {gates, h, memory},           \
                   {d_out, d_input, d_hidden, d_h, d_c});                                         \
  }

FORWARD(forward_step_float32, Real32)
FORWARD(forward_step_float64, Real64)
BACKWARD(backward_step_float32, Real32, SmallBackward)
BACKWARD(backward_step_float64, Real64, SmallBackward)
BACKWARD(large_backward_step_float32, Real32, LargeBackward)
