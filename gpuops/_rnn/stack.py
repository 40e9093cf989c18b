"""Layers and directions joined into a network, with dropout between the layers."""

from collections.abc import Mapping, Sequence

from gpuops._arrays import Array, name_of
from gpuops._backend import Backend, Cell, Tape
from gpuops._dropout import Masker
from gpuops._rnn.lengths import in_order, write_in_order
from gpuops._rnn.scan import Scan, Weights


class Stack:
    """Runs all layers. Sequences are (steps, batch, features), in any layout.

    `weights` is indexed by layer and direction, and `maskers` has the dropout of a layer's input.
    A state is [h] or [h, c], each of shape (layers * directions, batch, hidden). The reverse
    direction is the same recurrence on the reversed sequence.
    """

    def __init__(
        self,
        backend: Backend,
        cell: Cell,
        weights: Sequence[Sequence[Weights]],
        maskers: Mapping[int, Masker],
        lengths: Array | None,
    ) -> None:
        self._backend, self._maskers, self._lengths = backend, maskers, lengths
        self._scans = [[Scan(backend, cell, each, lengths) for each in layer] for layer in weights]
        self._directions = len(weights[0])
        self._hidden = weights[0][0].weight_hh.shape[1]

    def forward(
        self, x: Array, initial: Sequence[Array], saved: list[Array] | None
    ) -> tuple[Array, list[Array]]:
        """Return the output and the final state, and append to `saved` what `backward` needs."""
        backend, dtype = self._backend, name_of(x.dtype)
        final = [backend.empty(each.shape, dtype) for each in initial]
        for layer, scans in enumerate(self._scans):
            if layer in self._maskers:
                x = self._maskers[layer](x)
            out = backend.empty((*x.shape[:2], self._directions * self._hidden), dtype)
            for direction, scan in enumerate(scans):
                slot, features = (
                    layer * self._directions + direction,
                    self._features(out, direction),
                )
                tape = scan.forward(self._in_order(x, direction), [each[slot] for each in initial])
                write_in_order(backend, features, tape.h[1:], self._lengths, bool(direction))
                for each, history in zip(final, (tape.h, tape.memory), strict=False):
                    backend.assign(each[slot], history[-1])
                if saved is not None:
                    saved += tape
                del tape, history  # before the next one allocates
            if saved is not None and layer:
                saved.append(x)
            x = out
        return x, final

    def backward(
        self, x: Array, saved: Sequence[Array], d_out: Array, d_state: Sequence[Array]
    ) -> tuple[Array, dict[tuple[int, int], Weights]]:
        """Return the gradients of `x`, and of the weights of each layer and direction.

        `d_state` is changed in place, from the final state's gradient to the initial state's.
        """
        remaining, d_weights = list(saved), {}
        for layer in reversed(range(len(self._scans))):
            layer_input, d_x = remaining.pop() if layer else x, None
            for direction in reversed(range(self._directions)):
                memory, h, gates = remaining.pop(), remaining.pop(), remaining.pop()
                d_x, d_weights[layer, direction] = self._scans[layer][direction].backward(
                    self._in_order(layer_input, direction),
                    Tape(gates, h, memory),
                    self._in_order(self._features(d_out, direction), direction),
                    [each[layer * self._directions + direction] for each in d_state],
                    d_x,
                )
                d_x = self._in_order(d_x, direction)
            d_out = self._maskers[layer](d_x) if layer in self._maskers else d_x
        return d_out, d_weights

    def _in_order(self, sequence: Array, direction: int) -> Array:
        return in_order(self._backend, sequence, self._lengths, bool(direction))

    def _features(self, out: Array, direction: int) -> Array:
        """Return a view of the output features that belong to this direction."""
        if self._directions == 1:
            return out
        return out[:, :, direction * self._hidden : (direction + 1) * self._hidden]
