"""Layers and directions joined into a network, with dropout between the layers."""

from collections.abc import Callable, Sequence

from gpuops._arrays import Array, device_of
from gpuops._backend import Backend, Cell
from gpuops._dropout import Masker
from gpuops._generator import Draw
from gpuops._rnn.scan import Scan, Weights

# The reverse direction is the same recurrence on the reversed sequence.
_TIME = (slice(None), slice(None, None, -1))


class Stack:
    """One call of a network. Sequences are (steps, batch, features).

    `weights` is indexed by layer and direction. A state is [h] or [h, c], each of shape
    (layers * directions, batch, hidden). Only with `keep` is anything kept for `backward`.
    """

    def __init__(
        self, backend: Backend, cell: Cell, weights: Sequence[Sequence[Weights]], *, keep: bool
    ) -> None:
        self._backend, self._cell, self._weights, self._keep = backend, cell, weights, keep
        self._directions = range(len(weights[0]))
        self._hidden = weights[0][0].weight_hh.shape[1]
        self._scans: dict[tuple[int, int], Scan] = {}
        self._undo_dropout: dict[int, Callable[[Array], Array]] = {}

    def forward(
        self, x: Array, initial: Sequence[Array], dropout: float, draw: Callable[[], Draw]
    ) -> tuple[Array, list[Array]]:
        """`x` must be C-contiguous, and stay unchanged until the last `backward`."""
        backend = self._backend
        final = [backend.empty(each.shape, x.dtype) for each in initial]
        for layer in range(len(self._weights)):
            if layer and dropout:
                self._undo_dropout[layer] = Masker(
                    dropout, x.shape, x.dtype.name, device_of("x", x), draw
                )
                x = self._undo_dropout[layer](x)
            out = backend.empty((*x.shape[:2], len(self._directions) * self._hidden), x.dtype)
            for direction in self._directions:
                slot = self._slot(layer, direction)
                scan = Scan(
                    backend,
                    self._cell,
                    self._weights[layer][direction],
                    self._in_order(x, direction),
                    [each[slot] for each in initial],
                )
                backend.assign(self._share(out, direction), scan.out)
                self._store(final, slot, scan.final)
                if self._keep:
                    self._scans[layer, direction] = scan
                del scan  # before the next one allocates
            x = out
        return x, final

    def backward(
        self, d_out: Array, d_final: Sequence[Array]
    ) -> tuple[Array, list[Array], dict[tuple[int, int], Weights]]:
        """The gradients of `x`, of the initial state, and of each layer and direction's weights."""
        d_initial = [self._backend.empty(each.shape, each.dtype.name) for each in d_final]
        d_weights = {}
        for layer in reversed(range(len(self._weights))):
            d_x = None
            for direction in reversed(self._directions):
                slot = self._slot(layer, direction)
                d_x, d_state, d_weights[layer, direction] = self._scans[layer, direction].backward(
                    self._backend.copy(self._share(d_out, direction)),
                    [each[slot] for each in d_final],
                    d_x,
                )
                d_x = self._in_order(d_x, direction)
                self._store(d_initial, slot, d_state)
            d_out = self._undo_dropout[layer](d_x) if layer in self._undo_dropout else d_x
        return d_out, d_initial, d_weights

    def _slot(self, layer: int, direction: int) -> int:
        return layer * len(self._directions) + direction

    def _store(self, state: Sequence[Array], slot: int, parts: Sequence[Array]) -> None:
        for whole, part in zip(state, parts, strict=True):
            self._backend.assign(whole[slot], part)

    def _in_order(self, sequence: Array, direction: int) -> Array:
        return self._backend.copy(sequence[_TIME[direction]]) if direction else sequence

    def _share(self, out: Array, direction: int) -> Array:
        """A view of this direction's features, in its order of time."""
        return out[_TIME[direction], :, direction * self._hidden : (direction + 1) * self._hidden]
