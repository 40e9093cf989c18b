// What one time step does for one unit of one sequence, given the recurrent product. These are the
// operations of gpuops/_numpy/cells.py in the same order.

#include "activations.cuh"
#include "grid.cuh"

enum Cell : int { kTanh, kRelu, kGru, kLstm };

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
  const i64* lengths;  // null if every sequence has all the steps
  i64 steps, batch, units, t;

  __device__ i64 length(i64 row) const { return lengths ? lengths[row] : steps; }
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

// The new h of a cell without gates.
template <class R>
__device__ __forceinline__ R activate(Step step, R sum) {
  return step.cell == kTanh ? tanh(sum) : relu(sum);
}

// Past its length, a sequence keeps its state.
template <class R>
__device__ __forceinline__ void keep_state(Step step, Tape<R> tape, i64 row, i64 unit) {
  const i64 before = step.before(row, unit), after = step.after(row, unit);
  tape.h[after] = tape.h[before];
  if (step.gates() > 1) tape.memory[after] = tape.memory[before];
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
__device__ __forceinline__ R backward_gates(Step step, Tape<R> tape, TapeGradients<R> grads,
                                            i64 row, i64 unit, R d) {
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
// the gates of step t. A last call with t = -1 completes the gradient of the initial state.
template <class R>
__device__ __forceinline__ void backward_unit(Step step, Tape<R> tape, TapeGradients<R> grads,
                                              i64 row, i64 unit, R through_weights) {
  const i64 length = step.length(row);
  if (step.t >= length) {
#pragma unroll 1
    for (int gate = 0; gate < step.gates(); ++gate) {
      const i64 at = step.first_gate(row, unit) + gate * step.units;
      grads.input[at] = grads.hidden[at] = 0;
    }
    return;
  }
  R d_h = grads.h[row * step.units + unit];
  if (step.t + 1 < length) d_h = through_weights + d_h;
  if (step.t >= 0) {
    d_h = backward_gates(step, tape, grads, row, unit, d_h + grads.out[step.before(row, unit)]);
  }
  grads.h[row * step.units + unit] = d_h;
}
