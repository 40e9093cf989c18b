"""The recurrence: one layer in one direction, forward and backward."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuops._arrays import Array
from gpuops._backend import Backend, Cell, Tape, TapeGradients


class Weights(NamedTuple):
    weight_ih: Array
    weight_hh: Array
    bias_ih: Array
    bias_hh: Array


class Scan:
    """Runs a cell over `x`, a C-contiguous (steps, batch, features), and can go back over it.

    A state is [h], or [h, c] for an LSTM. `out` and `final` are views of what `backward` reads.
    """

    def __init__(
        self, backend: Backend, cell: Cell, weights: Weights, x: Array, initial: Sequence[Array]
    ) -> None:
        steps, batch, _ = x.shape
        width, hidden = weights.weight_hh.shape
        gates = backend.product(_rows(x), weights.weight_ih.T, weights.bias_ih)
        tape = Tape(
            gates.reshape(steps, batch, width),
            backend.empty((steps + 1, batch, hidden), x.dtype),
            backend.empty((steps + 1 if cell.gates > 1 else 0, batch, hidden), x.dtype),
        )
        histories = (tape.h, tape.memory)[: len(initial)]
        for history, start in zip(histories, initial, strict=True):
            backend.assign(history[0], start)
        if batch:
            backend.forward_steps(cell, weights.weight_hh, weights.bias_hh, tape)

        self.out = tape.h[1:]
        self.final = [history[-1] for history in histories]
        self._saved = backend, cell, weights, x, tape

    def backward(
        self, d_out: Array, d_final: Sequence[Array], d_x_plus: Array | None
    ) -> tuple[Array, list[Array], Weights]:
        """The gradients of `x` (with `d_x_plus` added), of the initial state and of the weights."""
        backend, cell, weights, x, tape = self._saved
        d_state = [backend.copy(each) for each in d_final]
        d_input = backend.empty(tape.gates.shape, x.dtype)
        d_hidden = backend.empty(tape.gates.shape, x.dtype) if cell is Cell.GRU else d_input
        d_c = d_state[1] if cell is Cell.LSTM else backend.empty((0,), x.dtype)
        grads = TapeGradients(d_out, d_input, d_hidden, d_state[0], d_c)
        if x.shape[1]:
            backend.backward_steps(cell, weights.weight_hh, tape, grads)

        d_bias = backend.column_sums(_rows(d_input))
        d_weights = Weights(
            backend.product(_rows(d_input).T, _rows(x)),
            backend.product(_rows(d_hidden).T, _rows(tape.h[:-1])),
            d_bias,
            backend.copy(d_bias) if d_hidden is d_input else backend.column_sums(_rows(d_hidden)),
        )
        plus = None if d_x_plus is None else _rows(d_x_plus)
        d_x = backend.product(_rows(d_input), weights.weight_ih, plus)
        return d_x.reshape(x.shape), d_state, d_weights


def _rows(sequence: Array) -> Array:
    steps, batch, features = sequence.shape
    return sequence.reshape(steps * batch, features)
