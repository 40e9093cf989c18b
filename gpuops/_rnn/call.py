"""One call of a network: the checks of its arguments, and the caller's layout of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from gpuops import _checks
from gpuops._arrays import Array, device_of, require
from gpuops._backend import Cell, refuse_draw_in_capture
from gpuops._dispatch import backend_for
from gpuops._dropout import Masker
from gpuops._generator import Draw
from gpuops._rnn import lengths as sequence_lengths
from gpuops._rnn import parameters
from gpuops._rnn.scan import Weights
from gpuops._rnn.stack import Stack

State: TypeAlias = Any
"""An array `h`, or for an LSTM the pair `(h, c)`."""

Params: TypeAlias = Mapping[str, Array]


@dataclass(frozen=True, eq=False)
class Gradients:
    """The gradients of a call's input, initial state and parameters, in their shapes."""

    x: Array
    state: State
    params: dict[str, Array]


class Options(NamedTuple):
    """A network's options at the time of a call."""

    cell: Cell
    input_size: int
    hidden_size: int
    num_layers: int
    directions: int
    batch_first: bool
    dropout: float  # 0 outside training
    dtype: str
    device: str
    shapes: parameters.Shapes


class Call:
    """Checks a call's arguments when it is made, and then runs it forward and backward.

    It holds no array of the device. The caller keeps those between the two passes, so that
    PyTorch can free, offload or recompute them.
    """

    def __init__(
        self,
        options: Options,
        params: Params,
        x: Array,
        state: State,
        lengths: object,
        draw: Callable[[], Draw],
    ) -> None:
        self._options = options
        self._check_input(x)
        self._batched = x.ndim == 3
        self._out_shape = (*x.shape[:-1], options.directions * options.hidden_size)
        steps, self._batch, _ = self._time_first(x).shape
        self._state_parts("state", state)
        parameters.require_names(params, options.shapes)
        for name, shape in options.shapes.items():  # each time, since the caller may change them
            require(name, params[name], shape, options.dtype, options.device)

        self._backend = backend = backend_for(options.device)
        with backend.using(options.device):
            if options.num_layers > 1 and 0 < options.dropout < 1:
                refuse_draw_in_capture(backend, "a network with dropout in training")
            if lengths is not None:
                lengths = sequence_lengths.checked(
                    backend, lengths, steps, self._batch, options.device
                )
        self._lengths = lengths
        between = (steps, self._batch, self._out_shape[-1])
        self._maskers = {
            layer: Masker(options.dropout, between, options.dtype, options.device, draw)
            for layer in range(1, options.num_layers)
            if options.dropout
        }

    def copies(self, params: Params, x: Array) -> tuple[Params, Array]:
        """Copy the arguments that `backward` reads again."""
        backend = self._backend
        with backend.using(self._options.device):
            x = self._callers_view(backend.copy(self._time_first(x)))
            return {name: backend.copy(array) for name, array in params.items()}, x

    def forward(
        self, params: Params, x: Array, state: State, saved: list[Array] | None = None
    ) -> tuple[Array, State]:
        """Return the output and the final state, and append to `saved` what `backward` needs."""
        backend = self._backend
        with backend.using(self._options.device):
            initial = self._state_parts("state", state) or self._zero_state()
            out, final = self._stack(params).forward(self._time_first(x), initial, saved)
            return backend.plain(self._callers_view(out)), self._callers_state(final)

    def backward(
        self, params: Params, x: Array, saved: Sequence[Array], d_out: Array, d_state: State
    ) -> Gradients:
        backend, options = self._backend, self._options
        require("d_out", d_out, self._out_shape, options.dtype, options.device)
        given = self._state_parts("d_state", d_state)
        with backend.using(options.device):
            d_parts = [backend.copy(part) for part in given] or self._zero_state()
            d_x, d_weights = self._stack(params).backward(
                self._time_first(x), saved, self._time_first(d_out), d_parts
            )
            d_x = backend.plain(self._callers_view(d_x))
        d_params = {
            parameters.key(name, *where): gradient
            for where, weights in d_weights.items()
            for name, gradient in zip(Weights._fields, weights, strict=True)
        }
        ordered = {name: d_params[name] for name in options.shapes}
        return Gradients(d_x, self._callers_state(d_parts), ordered)

    def _check_input(self, x: Array) -> None:
        options, size = self._options, self._options.input_size
        device_of("x", x)
        if x.ndim not in (2, 3) or x.shape[-1] != size:
            leading = "batch, steps" if options.batch_first else "steps, batch"
            raise ValueError(
                f"x must have shape ({leading}, {size}), or (steps, {size}) "
                f"for one sequence, got {x.shape}"
            )
        require("x", x, x.shape, options.dtype, options.device)

    def _stack(self, params: Params) -> Stack:
        backend, options = self._backend, self._options

        def find(name: str) -> Array:
            if name in params:
                return backend.plain(params[name])
            no_bias = (options.cell.gates * options.hidden_size,)
            return backend.zeros(no_bias, options.dtype)

        weights = [
            [
                Weights(*[find(parameters.key(name, layer, direction)) for name in Weights._fields])
                for direction in range(options.directions)
            ]
            for layer in range(options.num_layers)
        ]
        lengths = None if self._lengths is None else backend.put_lengths(self._lengths)
        return Stack(backend, options.cell, weights, self._maskers, lengths)

    def _time_first(self, sequence: Array) -> Array:
        """View a sequence in the caller's layout as (steps, batch, features)."""
        if not self._batched:
            return sequence[:, None]
        return sequence.swapaxes(0, 1) if self._options.batch_first else sequence

    def _callers_view(self, sequence: Array) -> Array:
        """Undo `_time_first`."""
        return self._time_first(sequence) if self._batched else sequence[:, 0]

    def _state_parts(self, name: str, state: State) -> list[Array]:
        """Check a state, and return [h] or [h, c] with a batch axis. None gives no parts."""
        if state is None:
            return []
        options, parts = self._options, {name: state}
        if options.cell is Cell.LSTM:
            h, c = _checks.pair(name, state, "(h, c)")
            parts = {f"{name}'s h": h, f"{name}'s c": c}
        shape = self._state_shape()[:: 1 if self._batched else 2]
        for label, part in parts.items():
            require(label, part, shape, options.dtype, options.device)
        return [part if self._batched else part[:, None] for part in parts.values()]

    def _callers_state(self, parts: Sequence[Array]) -> State:
        """Undo `_state_parts`."""
        shaped = tuple(part if self._batched else part[:, 0] for part in parts)
        return shaped if self._options.cell is Cell.LSTM else shaped[0]

    def _zero_state(self) -> list[Array]:
        count = 2 if self._options.cell is Cell.LSTM else 1
        return [self._backend.zeros(self._state_shape(), self._options.dtype) for _ in range(count)]

    def _state_shape(self) -> tuple[int, ...]:
        options = self._options
        return options.num_layers * options.directions, self._batch, options.hidden_size
