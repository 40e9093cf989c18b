// One time step of each cell, as one launch: the recurrent product, then the gates. These are the
// operations of gpuops/_numpy/cells.py in the same order. The tile sizes are also in cells.py.

#include "activations.cuh"
#include "tile.cuh"

enum Cell : int { kTanh, kRelu, kGru, kLstm };

// A step has few outputs and cannot overlap with the next. At batch 64 and 512 units, these tiles
// spread an LSTM's over 128 blocks.
using ForwardShape = Shape<32, 32, 4, 16>;
using BackwardShape = Shape<16, 16, 4, 8>;

// `Tape` and `TapeGradients` are explained in gpuops/_backend.py.
template <class R>
struct Tape {
  R *gates, *h, *memory;
};

template <class R>
struct TapeGradients {
  R *out, *input, *hidden, *h, *c;
};

// Step t of a layer. Its methods give the index of one unit of one sequence in the tape's arrays.
struct Step {
  Cell cell;
  i64 steps, batch, units, t;

  __device__ int gates() const { return cell == kLstm ? 4 : cell == kGru ? 3 : 1; }
  __device__ i64 width() const { return gates() * units; }
  __device__ i64 before(i64 row, i64 unit) const { return (t * batch + row) * units + unit; }
  __device__ i64 after(i64 row, i64 unit) const { return before(row + batch, unit); }
  __device__ i64 first_gate(i64 row, i64 unit) const { return (t * batch + row) * width() + unit; }
};

// Computes one unit's gates and new state. `hidden` has the hidden term of each gate.
template <class R>
__device__ __forceinline__ void forward_gates(Step step, Tape<R> tape, i64 row, i64 unit,
                                              const R (&hidden)[4]) {
  const i64 before = step.before(row, unit), after = step.after(row, unit), next = step.units;
  R* gate = tape.gates + step.first_gate(row, unit);
  if (step.cell == kLstm) {
    const R i = sigmoid(gate[0] + hidden[0]);
    const R f = sigmoid(gate[next] + hidden[1]);
    const R g = tanh(gate[2 * next] + hidden[2]);
    const R o = sigmoid(gate[3 * next] + hidden[3]);
    const R c = f * tape.memory[before] + i * g;
    gate[0] = i, gate[next] = f, gate[2 * next] = g, gate[3 * next] = o;
    tape.memory[after] = c;
    tape.h[after] = o * tanh(c);
  } else {
    const R r = sigmoid(gate[0] + hidden[0]);
    const R z = sigmoid(gate[next] + hidden[1]);
    const R n = tanh(gate[2 * next] + r * hidden[2]);
    tape.h[after] = (1 - z) * n + z * tape.h[before];
    gate[0] = r, gate[next] = z, gate[2 * next] = n;
    tape.memory[after] = hidden[2];
  }
}

template <class R>
__device__ __forceinline__ void forward(Step step, const R* weight, const R* bias, Tape<R> tape) {
  using S = ForwardShape;
  // A thread ends with four columns: the gates of one unit, or else four units without gates.
  const bool gated = step.gates() > 1;
  const Corner corner(S::rows, S::columns, gated ? 4 * step.units : step.units);
  const auto unit_of = [=](int line) { return (corner.column + line) >> (gated ? 2 : 0); };
  const auto weight_row = [=](int line) {
    return min(line % 4, step.gates() - 1) * step.units + min(unit_of(line), step.units - 1);
  };
  R hidden[4];
  sliced_product<S>(
      hidden, ByLine<R, S, S::rows>(tape.h + step.before(0, 0), step.units, corner.row, step.batch),
      ByLine<R, S, S::columns>(weight, step.units, weight_row), step.units);

  const i64 row = corner.row + threadIdx.x * 4 / S::columns;
  const int line = threadIdx.x * 4 % S::columns;
  const i64 unit = unit_of(line);
  if (row >= step.batch || unit >= step.units) return;
#pragma unroll
  for (int i = 0; i < 4; ++i) hidden[i] = hidden[i] + bias[weight_row(line + i)];
  if (gated) return forward_gates(step, tape, row, unit, hidden);
  Four<R> h = load_each(tape.gates + step.first_gate(row, unit), step.units - unit);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const R sum = h.item[i] + hidden[i];
    h.item[i] = step.cell == kTanh ? tanh(sum) : relu(sum);
  }
  store_four(tape.h + step.after(row, unit), step.units - unit, h);
}

template <class R>
__device__ __forceinline__ R sigmoid_slope(R y) {
  return y * (1 - y);
}

template <class R>
__device__ __forceinline__ R tanh_slope(R y) {
  return 1 - y * y;
}

// Computes the gradients of one unit's gates from `d`, that of its new h. Returns the part of the
// gradient of its old h that does not pass through the weights.
template <class R>
__device__ __forceinline__ R backward_gates(Step step, Tape<R> tape, TapeGradients<R> grads, i64 row,
                                            i64 unit, R d) {
  const i64 before = step.before(row, unit), after = step.after(row, unit), next = step.units;
  const R* gate = tape.gates + step.first_gate(row, unit);
  R* d_input = grads.input + step.first_gate(row, unit);
  if (step.cell == kLstm) {
    const R i = gate[0], f = gate[next], g = gate[2 * next], o = gate[3 * next];
    const R old_c = tape.memory[before], squashed = tanh(tape.memory[after]);
    R& d_c = grads.c[row * step.units + unit];
    const R d_cell = d_c + d * o * tanh_slope(squashed);
    d_input[0] = d_cell * g * sigmoid_slope(i);
    d_input[next] = d_cell * old_c * sigmoid_slope(f);
    d_input[2 * next] = d_cell * i * tanh_slope(g);
    d_input[3 * next] = d * squashed * sigmoid_slope(o);
    d_c = d_cell * f;
    return 0;
  }
  if (step.cell == kGru) {
    const R r = gate[0], z = gate[next], n = gate[2 * next];
    const R d_n = d * (1 - z) * tanh_slope(n);
    const R d_z = d * (tape.h[before] - n) * sigmoid_slope(z);
    const R d_r = d_n * tape.memory[after] * sigmoid_slope(r);
    R* d_hidden = grads.hidden + step.first_gate(row, unit);
    d_input[0] = d_r, d_input[next] = d_z, d_input[2 * next] = d_n;
    d_hidden[0] = d_r, d_hidden[next] = d_z, d_hidden[2 * next] = d_n * r;
    return d * z;
  }
  const R h = tape.h[after];
  d_input[0] = step.cell == kTanh ? d * tanh_slope(h) : if_at_most(h, 0, 0, d);
  return 0;
}

// Adds to the gradient of h what comes through the weights from step t + 1, then goes back through
// the gates of step t. A last launch with t = -1 completes the gradient of the initial state.
template <class R>
__device__ __forceinline__ void backward(Step step, const R* weight, Tape<R> tape,
                                         TapeGradients<R> grads) {
  using S = BackwardShape;
  const Corner corner(S::rows, S::columns, step.units);
  const bool is_last = step.t + 1 == step.steps;
  const i64 terms = is_last ? 0 : step.width();
  const R* d_later = grads.hidden + step.first_gate(step.batch, 0);
  R through_weights[1];
  sliced_product<S>(through_weights, ByLine<R, S, S::rows>(d_later, terms, corner.row, step.batch),
                    ByTerm<R, S, S::columns>(weight, terms, corner.column, step.units), terms);

  const i64 row = corner.row + threadIdx.x / S::columns;
  const i64 unit = corner.column + threadIdx.x % S::columns;
  if (row >= step.batch || unit >= step.units) return;
  R d_h = grads.h[row * step.units + unit];
  if (!is_last) d_h = through_weights[0] + d_h;
  if (step.t >= 0) {
    d_h = backward_gates(step, tape, grads, row, unit, d_h + grads.out[step.before(row, unit)]);
  }
  grads.h[row * step.units + unit] = d_h;
}

// Asking for only one block on a multiprocessor stops the compiler from spilling to fit two.
#define KERNELS(dtype, R)                                                                        \
  extern "C" __global__ __launch_bounds__(kThreads, 1) void forward_step_##dtype(                \
      const R* weight, const R* bias, R* gates, R* h, R* memory, Cell cell, i64 steps,           \
      i64 batch, i64 units, i64 t) {                                                             \
    forward<R>({cell, steps, batch, units, t}, weight, bias, {gates, h, memory});                \
  }                                                                                              \
  extern "C" __global__ __launch_bounds__(kThreads, 1) void backward_step_##dtype(               \
      const R* weight, R* gates, R* h, R* memory, R* d_out, R* d_input, R* d_hidden, R* d_h,     \
      R* d_c, Cell cell, i64 steps, i64 batch, i64 units, i64 t) {                               \
    backward<R>({cell, steps, batch, units, t}, weight, {gates, h, memory},                      \
                {d_out, d_input, d_hidden, d_h, d_c});                                           \
  }

KERNELS(float32, Real32)
KERNELS(float64, Real64)
