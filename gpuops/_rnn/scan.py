"""The recurrence: one layer in one direction, forward and backward."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuops._arrays import Array
from gpuops._backend import Backend, Cell, Tape, TapeGradients
from gpuops._rnn.lengths import in_order


class Weights(NamedTuple):
    weight_ih: Array
    weight_hh: Array
    bias_ih: Array
    bias_hh: Array


class Scan(NamedTuple):
    """Runs a cell from the first step of a sequence to the last, and back.

    A sequence is a C-contiguous (steps, batch, features), with +0 past each length. A state is [h],
    or [h, c] for an LSTM.
    """

    backend: Backend
    cell: Cell
    weights: Weights
    lengths: Array | None

    def forward(self, x: Array, initial: Sequence[Array]) -> Tape:
        backend, cell, weights, lengths = self
        (steps, batch, _), (width, hidden) = x.shape, weights.weight_hh.shape
        gates = backend.product(_rows(x), weights.weight_ih.T, weights.bias_ih)
        # No step writes a GRU's memory[0], and a tool that compares saved arrays would read it.
        allocate = backend.zeros if cell is Cell.GRU else backend.empty
        tape = Tape(
            gates.reshape(steps, batch, width),
            backend.empty((steps + 1, batch, hidden), x.dtype),
            allocate((steps + 1 if cell.gates > 1 else 0, batch, hidden), x.dtype),
        )
        for history, start in zip((tape.h, tape.memory), initial, strict=False):
            backend.assign(history[0], start)
        if x.size:
            backend.forward_steps(cell, weights.weight_hh, weights.bias_hh, tape, lengths)
        return tape

    def backward(
        self, x: Array, tape: Tape, d_out: Array, d_state: Sequence[Array], d_x_plus: Array | None
    ) -> tuple[Array, Weights]:
        """Return the gradients of `x`, with `d_x_plus` added, and of the weights.

        `d_state` is changed in place, from the final state's gradient to the initial state's.
        """
        backend, cell, weights, lengths = self
        d_input = backend.empty(tape.gates.shape, x.dtype)
        d_hidden = backend.empty(tape.gates.shape, x.dtype) if cell is Cell.GRU else d_input
        d_c = d_state[1] if cell is Cell.LSTM else None
        if x.size:
            grads = TapeGradients(d_out, d_input, d_hidden, d_state[0], d_c)
            backend.backward_steps(cell, weights.weight_hh, tape, grads, lengths)

        # Past a length h must be zero too, since zero times an infinite h is NaN.
        h = in_order(backend, tape.h[:-1], lengths, reverse=False)
        d_input, d_hidden = _rows(d_input), _rows(d_hidden)
        d_bias = backend.column_sums(d_input)
        d_weights = Weights(
            backend.product(d_input.T, _rows(x)),
            backend.product(d_hidden.T, _rows(h)),
            d_bias,
            backend.column_sums(d_hidden) if cell is Cell.GRU else backend.copy(d_bias),
        )
        plus = None if d_x_plus is None else _rows(d_x_plus)
        return backend.product(d_input, weights.weight_ih, plus).reshape(x.shape), d_weights


def _rows(sequence: Array) -> Array:
    steps, batch, features = sequence.shape
    return sequence.reshape(steps * batch, features)
