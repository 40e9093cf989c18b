"""The time steps of each cell. gates.cuh has the same operations in the same order."""

import numpy as np

from gpuops._arrays import Array
from gpuops._backend import Cell, Tape, TapeGradients
from gpuops._numpy.activations import relu, sigmoid, tanh
from gpuops._numpy.products import product


def forward_steps(
    cell: Cell, weight: Array, bias: Array, tape: Tape, lengths: Array | None
) -> None:
    transposed = np.ascontiguousarray(weight.T)
    for t in range(len(tape.gates)):
        _forward_gates(cell, tape, t, product(tape.h[t], transposed, bias))
        if lengths is not None:
            ended = lengths <= t
            for history in (tape.h, tape.memory) if cell.gates > 1 else (tape.h,):
                history[t + 1, ended] = history[t, ended]


def backward_steps(
    cell: Cell, weight: Array, tape: Tape, grads: TapeGradients, lengths: Array | None
) -> None:
    carried = (grads.h, grads.c) if cell is Cell.LSTM else (grads.h,)
    for t in reversed(range(len(tape.gates))):
        ended = np.flatnonzero(() if lengths is None else lengths <= t)
        before = [each[ended] for each in carried]
        _backward_gates(cell, tape, grads, t)
        grads.input[t, ended] = grads.hidden[t, ended] = 0
        grads.h[...] = product(grads.hidden[t], weight, grads.h)
        for each, kept in zip(carried, before, strict=True):
            each[ended] = kept


def _forward_gates(cell: Cell, tape: Tape, t: int, hidden: Array) -> None:
    """Compute the gates and the new state of step t. `hidden` is the gates' hidden term."""
    gates, h, memory = tape
    if cell is Cell.LSTM:
        i, f, g, o = _split(gates[t], 4)
        gates[t] += hidden
        for gate, activation in ((i, sigmoid), (f, sigmoid), (g, tanh), (o, sigmoid)):
            gate[...] = activation(gate)
        memory[t + 1] = f * memory[t] + i * g
        h[t + 1] = o * tanh(memory[t + 1])
    elif cell is Cell.GRU:
        r, z, n = _split(gates[t], 3)
        hidden_r, hidden_z, memory[t + 1] = _split(hidden, 3)
        r[...] = sigmoid(r + hidden_r)
        z[...] = sigmoid(z + hidden_z)
        n[...] = tanh(n + r * memory[t + 1])
        h[t + 1] = (1 - z) * n + z * h[t]
    else:
        h[t + 1] = (tanh if cell is Cell.TANH else relu)(gates[t] + hidden)


def _backward_gates(cell: Cell, tape: Tape, grads: TapeGradients, t: int) -> None:
    """Compute the gradients of step t's gates, and carry the state's gradient back past them."""
    gates, h, memory = tape
    d_out, d_input, d_hidden, d_h, d_c = grads
    d = d_h + d_out[t]
    d_h[...] = 0
    if cell is Cell.LSTM:
        i, f, g, o = _split(gates[t], 4)
        d_i, d_f, d_g, d_o = _split(d_input[t], 4)
        squashed = tanh(memory[t + 1])
        d_cell = d_c + d * o * _tanh_slope(squashed)
        d_i[...] = d_cell * g * _sigmoid_slope(i)
        d_f[...] = d_cell * memory[t] * _sigmoid_slope(f)
        d_g[...] = d_cell * i * _tanh_slope(g)
        d_o[...] = d * squashed * _sigmoid_slope(o)
        d_c[...] = d_cell * f
    elif cell is Cell.GRU:
        r, z, n = _split(gates[t], 3)
        d_r, d_z, d_n = _split(d_input[t], 3)
        d_n[...] = d * (1 - z) * _tanh_slope(n)
        d_z[...] = d * (h[t] - n) * _sigmoid_slope(z)
        d_r[...] = d_n * memory[t + 1] * _sigmoid_slope(r)
        d_hidden[t] = np.hstack([d_r, d_z, d_n * r])
        d_h[...] = d * z
    elif cell is Cell.TANH:
        d_input[t] = d * _tanh_slope(h[t + 1])
    else:
        d_input[t] = np.where(h[t + 1] <= 0, 0, d)


def _split(gates: Array, count: int) -> Array:
    """Return a view of each gate's columns."""
    return gates.reshape(len(gates), count, gates.shape[1] // count).swapaxes(0, 1)


def _sigmoid_slope(y: Array) -> Array:
    return y * (1 - y)


def _tanh_slope(y: Array) -> Array:
    return 1 - y * y
