"""The primitives that the ops are written against."""

import enum
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from gpuops._arrays import Array
from gpuops._generator import Stream


class Mask(NamedTuple):
    """All that it takes to compute a dropout mask, as often as needed."""

    stream: Stream
    threshold: int  # an element is kept if its word is at least this
    scale: float
    shape: tuple[int, ...]  # the array's, with 1 along the axes that share the mask


class Cell(enum.IntEnum):
    """The kinds of recurrent cell, numbered as in _cuda/cells.cu."""

    TANH = 0
    RELU = 1
    GRU = 2
    LSTM = 3

    @property
    def gates(self) -> int:
        return {Cell.GRU: 3, Cell.LSTM: 4}.get(self, 1)


class Tape(NamedTuple):
    """What the steps of one layer and direction write. Step t goes from h[t] to h[t + 1]."""

    gates: Array  # (steps, batch, gates * hidden): the input's share, then each gate's value
    h: Array  # (steps + 1, batch, hidden)
    memory: Array  # like h: an LSTM's cell, or the hidden share of a GRU's new gate; else empty


class Adjoint(NamedTuple):
    """The gradients that the backward steps read and write."""

    out: Array  # of h[1:], from above
    input: Array  # of the input's share of the gates
    hidden: Array  # of the hidden state's share: the same array, except in a GRU
    h: Array  # (batch, hidden): carried from step to step, less what passes through the weights
    c: Array  # likewise, of an LSTM's cell; else empty


class Backend(Protocol):
    """Each primitive that returns an array returns a new, C-contiguous one."""

    # These work on their argument's device.

    def copy(self, x: Array) -> Array: ...

    def zeros_like(self, x: Array) -> Array: ...

    def apply_mask(self, x: Array, mask: Mask) -> Array: ...

    def using(self, device: str) -> AbstractContextManager[object]:
        """The block in which the primitives below are called."""

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array: ...

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Array: ...

    def assign(self, target: Array, source: Array) -> None:
        """Copy the bits, between any layouts."""

    def from_host(self, array: Array) -> Array: ...

    def wait(self) -> None:
        """Return when the work asked for so far is done."""

    def product(self, a: Array, b: Array, plus: Array | None = None) -> Array:
        """`a @ b + plus`, where `plus` is a row or a matrix, and `a` or `b` may be a `.T`."""

    def column_sums(self, a: Array) -> Array:
        """The product of a row of ones and `a`."""

    def forward_step(
        self, cell: Cell, weight: Array, bias: Array, tape: Tape
    ) -> Callable[[int], None]:
        """A function that takes step t."""

    def backward_step(
        self, cell: Cell, weight: Array, tape: Tape, adjoint: Adjoint
    ) -> Callable[[int], None]:
        """A function that takes step t back, to be called for t from the last step down to -1.

        It completes `adjoint.h` with what comes through the weights from step t + 1, then goes
        back through the gates of step t. So -1 leaves the gradient of the initial state.
        """
