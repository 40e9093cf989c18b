"""The primitives that the NumPy and CUDA backends both provide, and the types that they take."""

import enum
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from gpuops._arrays import Array
from gpuops._generator import Draw

BFLOAT16 = "int16"
"""The dtype in which dropout takes the bits of a bfloat16 tensor, since NumPy has no bfloat16."""


class Mask(NamedTuple):
    """The definition of a dropout mask. The mask is computed from it at each use, never stored."""

    draw: Draw
    threshold: int  # an element is kept if its random word is at least this
    scale: float
    shape: tuple[int, ...]  # the array's, with 1 along the axes that share the mask


class Cell(enum.IntEnum):
    """The kinds of recurrent cell, numbered as in _cuda/headers/gates.cuh."""

    TANH = 0
    RELU = 1
    GRU = 2
    LSTM = 3

    @property
    def gates(self) -> int:
        return (1, 1, 3, 4)[self]


class Tape(NamedTuple):
    """The arrays that one layer and direction fills going forward, and reads going backward.

    Step t computes h[t + 1] from h[t]. A gate's argument is the sum of an input term,
    `x @ weight_ih.T + bias_ih`, and a hidden term, `h @ weight_hh.T + bias_hh`.
    """

    gates: Array  # (steps, batch, gates * hidden): the input term, replaced by the gate's value
    h: Array  # (steps + 1, batch, hidden)
    memory: Array  # like h: an LSTM's cell, or the hidden term of a GRU's new gate; else empty


class TapeGradients(NamedTuple):
    """The gradients that the backward steps read and write."""

    out: Array  # of h[1:], through the layer's output
    input: Array  # of the gates' input term
    hidden: Array  # of their hidden term: the same array as `input`, except in a GRU
    h: Array  # (batch, hidden): of the current h, without the part through the next step's weights
    c: Array  # of an LSTM's current cell; else None


class Backend(Protocol):
    """The primitives of one kind of device. The arrays that they return are C-contiguous."""

    def using(self, device: str) -> AbstractContextManager[object]:
        """Select the device. Every other primitive must be called inside this block."""

    def is_capturing(self) -> bool:
        """Tell whether work is being recorded in a CUDA graph, and not run."""

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array: ...

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Array: ...

    def copy(self, x: Array) -> Array: ...

    def plain(self, x: Array) -> Array:
        """Return `x` if the other primitives can read it as it is, and otherwise a copy."""

    def assign(self, target: Array, source: Array) -> None:
        """Copy the bits, between any layouts."""

    def from_host(self, array: Array) -> Array: ...

    def wait(self) -> None:
        """Return when the work asked for so far is done."""

    def apply_mask(self, x: Array, y: Array, mask: Mask) -> None:
        """Write the dropout of `x`, which is not empty, to the C-contiguous `y`."""

    def add_rows(self, out: Array, index: Array, values: Array) -> None:
        """Do `index_add` in place. `out` and `values` are C-contiguous matrices, and not empty."""

    def prefix_sums(self, x: Array, out: Array) -> None:
        """Do `cumsum` along axis 1 of 3. Both arrays are C-contiguous, and not empty."""

    def product(self, a: Array, b: Array, plus: Array | None = None) -> Array:
        """Return `a @ b + plus`. `plus` is a row or a matrix, and `a` or `b` may be a `.T`."""

    def column_sums(self, a: Array) -> Array:
        """Sum each column, in the order in which `product` sums."""

    def put_lengths(self, lengths: Array) -> Array:
        """Copy a NumPy array of int64 to the device, in a way that a CUDA graph can replay."""

    def copy_sequences(self, target: Array, source: Array, lengths: Array, reverse: bool) -> None:
        """Copy each sequence up to its length, perhaps reversed, and write +0 past its end.

        Both arrays are (steps, batch, features), in any layout.
        """

    def forward_steps(
        self, cell: Cell, weight: Array, bias: Array, tape: Tape, lengths: Array | None
    ) -> None:
        """Run every time step, given the gates' input terms and the state before step 0.

        Past its length, a sequence keeps its state.
        """

    def backward_steps(
        self, cell: Cell, weight: Array, tape: Tape, grads: TapeGradients, lengths: Array | None
    ) -> None:
        """Go back over every time step, from the final state's gradient to the initial one's.

        Past its length, a sequence keeps its state's gradient, and those of its gates are +0.
        """


def refuse_draw_in_capture(backend: Backend, what: str) -> None:
    """Raise during a graph capture. A draw is made on the host, so a graph cannot repeat it."""
    if backend.is_capturing():
        raise RuntimeError(
            f"{what} draws random numbers, so it cannot be captured in a CUDA graph: "
            "every replay would use the same ones. Call it outside the capture"
        )
