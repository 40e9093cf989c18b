"""RNN, LSTM and GRU: the options, the checks of a call, and the caller's layout."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self, TypeAlias

import numpy as np

from gpuops import _checks
from gpuops._arrays import Array, device_of, require
from gpuops._backend import Backend, Cell, refuse_draw_in_capture
from gpuops._dispatch import backend_for
from gpuops._generator import Generator, draws_from
from gpuops._rnn import parameters
from gpuops._rnn.scan import Weights
from gpuops._rnn.stack import Stack

State: TypeAlias = Any
"""An array `h`, or for an LSTM the pair `(h, c)`."""


@dataclass(frozen=True, eq=False)
class Gradients:
    """The gradients of a call's input, initial state and parameters, in their shapes."""

    x: Array
    state: State
    params: dict[str, Array]


@dataclass(eq=False)
class _Network:
    input_size: int
    hidden_size: int
    _: KW_ONLY
    num_layers: int = 1
    bias: bool = True
    batch_first: bool = False
    dropout: float = 0.0
    bidirectional: bool = False
    dtype: Any = "float32"
    device: Any = "cpu"
    generator: Generator | None = field(default=None, repr=False)
    params: dict[str, Array] = field(init=False, repr=False)

    @property
    def _cell(self) -> Cell:
        raise NotImplementedError

    def __post_init__(self) -> None:
        self.input_size = _checks.positive("input_size", self.input_size)
        self.hidden_size = _checks.positive("hidden_size", self.hidden_size)
        self.num_layers = _checks.positive("num_layers", self.num_layers)
        self.bias = _checks.flag("bias", self.bias)
        self.batch_first = _checks.flag("batch_first", self.batch_first)
        self.dropout = _checks.probability("dropout", self.dropout)
        self.bidirectional = _checks.flag("bidirectional", self.bidirectional)
        self.dtype = _checks.dtype_name(self.dtype, ("float32", "float64"))
        self.device = _checks.device_name(self.device)
        self._directions = 1 + self.bidirectional
        parameters.require_room(
            self.input_size,
            self.hidden_size,
            self.num_layers,
            self._directions,
            self._cell.gates,
            np.dtype(self.dtype).itemsize,
        )
        self._shapes = parameters.shapes(
            self.input_size,
            self.hidden_size,
            gates=self._cell.gates,
            layers=self.num_layers,
            directions=self._directions,
            bias=self.bias,
        )
        draw = draws_from(self.generator, self.device)
        backend = backend_for(self.device)
        with backend.using(self.device):
            refuse_draw_in_capture(backend, "building a network")
            # Allocated before the draw, so that a lack of memory leaves the generator as it was.
            reserved = [backend.empty(shape, self.dtype) for shape in self._shapes.values()]
            values = parameters.initial(self._shapes, self.hidden_size, self.dtype, draw)
            del reserved
            self.params = {name: backend.from_host(array) for name, array in values.items()}

    def load_params(self, mapping: Mapping[str, Any]) -> None:
        """Replace every parameter by a copy of the array of that name, from whichever device."""
        loaded = self._copies(mapping, self.device)
        self.params.clear()
        self.params.update(loaded)

    def to(self, device: object) -> Self:
        """Return a copy on `device`. It draws nothing, and shares a generator that was given."""
        moved = copy.copy(self)
        moved.device = _checks.device_name(device)
        moved.params = self._copies(self.params, moved.device)
        return moved

    def __call__(
        self, x: Array, state: State = None, *, training: bool = False
    ) -> tuple[Array, State]:
        """Return the last layer's output at every step, and the final state."""
        return self._forward(x, state, training, keep=False)[0]

    def vjp(
        self, x: Array, state: State = None, *, training: bool = False
    ) -> tuple[tuple[Array, State], Callable[..., Gradients]]:
        """Return `self(x, state)` and `backward(d_out, d_state=None)`.

        `backward` draws nothing, may be called many times, and is not affected by later changes
        to `x`, the results or the parameters.
        """
        (out, final), stack = self._forward(x, state, training, keep=True)
        shape, backend = out.shape, backend_for(self.device)

        def backward(d_out: Array, d_state: State = None) -> Gradients:
            require("d_out", d_out, shape, self.dtype, self.device)
            with backend.using(self.device):
                d_final = self._state_in(backend, "d_state", d_state, shape)
                d_x, d_initial, d_weights = stack.backward(self._sequence_in(d_out), d_final)
                d_params = {
                    parameters.key(name, *where): gradient
                    for where, weights in d_weights.items()
                    for name, gradient in weights._asdict().items()
                }
                return Gradients(
                    self._sequence_out(backend, d_x, shape),
                    self._state_out(d_initial, shape),
                    {name: d_params[name] for name in self._shapes},
                )

        return (out, final), backward

    def _forward(
        self, x: Array, state: State, training: bool, *, keep: bool
    ) -> tuple[tuple[Array, State], Stack]:
        self._check_input(x)
        dropout = _checks.probability("dropout", self.dropout) * _checks.flag("training", training)
        draw = draws_from(self.generator, self.device)
        backend = backend_for(self.device)

        def own(array: Array) -> Array:
            """What `backward` reads must be our own, and kernels read only plain arrays."""
            plain = array.flags.c_contiguous and self.device != "cpu"
            return array if plain and not keep else backend.copy(array)

        with backend.using(self.device):
            if self.num_layers > 1 and 0 < dropout < 1:
                refuse_draw_in_capture(backend, "a network with dropout in training")
            initial = self._state_in(backend, "state", state, x.shape)
            stack = Stack(backend, self._cell, self._weights(backend, own), keep=keep)
            out, final = stack.forward(own(self._sequence_in(x)), initial, dropout, draw)
            out = self._sequence_out(backend, out, x.shape)
        return (out, self._state_out(final, x.shape)), stack

    def _check_input(self, x: Array) -> None:
        device_of("x", x)
        if x.ndim not in (2, 3) or x.shape[-1] != self.input_size:
            leading = "batch, steps" if self.batch_first else "steps, batch"
            raise ValueError(
                f"x must have shape ({leading}, {self.input_size}), or (steps, {self.input_size}) "
                f"for one sequence, got {x.shape}"
            )
        require("x", x, x.shape, self.dtype, self.device)

    def _weights(self, backend: Backend, own: Callable[[Array], Array]) -> list[list[Weights]]:
        """Checked on every call, because `params` is the caller's to change."""
        parameters.require_names(self.params, self._shapes)
        for name, shape in self._shapes.items():
            require(name, self.params[name], shape, self.dtype, self.device)

        def find(name: str) -> Array:
            if name in self.params:
                return own(self.params[name])
            return backend.zeros((self._cell.gates * self.hidden_size,), self.dtype)  # no bias

        return [
            [
                Weights(*(find(parameters.key(name, layer, direction)) for name in Weights._fields))
                for direction in range(self._directions)
            ]
            for layer in range(self.num_layers)
        ]

    def _copies(self, params: Mapping[str, Any], device: str) -> dict[str, Array]:
        parameters.require_names(params, self._shapes)
        host = {name: parameters.on_host(name, params[name]) for name in self._shapes}
        for name, shape in self._shapes.items():
            require(name, host[name], shape, self.dtype, "cpu")
        backend = backend_for(device)
        with backend.using(device):
            copies = {name: backend.from_host(array) for name, array in host.items()}
            backend.wait()  # so that any stream may use them
        return copies

    # Between the caller's layout and the stack's. `shape` is that of the caller's sequence.

    def _sequence_in(self, sequence: Array) -> Array:
        if sequence.ndim == 2:
            return sequence[:, None]
        return sequence.swapaxes(0, 1) if self.batch_first else sequence

    def _sequence_out(self, backend: Backend, sequence: Array, shape: tuple[int, ...]) -> Array:
        if len(shape) == 2:
            return sequence[:, 0]
        return backend.copy(sequence.swapaxes(0, 1)) if self.batch_first else sequence

    def _state_in(
        self, backend: Backend, name: str, state: State, shape: tuple[int, ...]
    ) -> list[Array]:
        batch = () if len(shape) == 2 else (shape[0 if self.batch_first else 1],)
        expected = (self.num_layers * self._directions, *batch, self.hidden_size)
        names = [f"{name}'s h", f"{name}'s c"] if self._cell is Cell.LSTM else [name]
        if state is None:
            parts = [backend.zeros(expected, self.dtype)] * len(names)
        else:
            parts = _checks.pair(name, state, "(h, c)") if self._cell is Cell.LSTM else [state]
            for label, part in zip(names, parts, strict=True):
                require(label, part, expected, self.dtype, self.device)
        return parts if batch else [part[:, None] for part in parts]

    def _state_out(self, parts: Sequence[Array], shape: tuple[int, ...]) -> State:
        shaped = tuple(part[:, 0] if len(shape) == 2 else part for part in parts)
        return shaped if self._cell is Cell.LSTM else shaped[0]


@dataclass(eq=False)
class RNN(_Network):
    """An Elman network with the equations, shapes and parameters of `torch.nn.RNN`."""

    _: KW_ONLY
    nonlinearity: str = "tanh"

    @property
    def _cell(self) -> Cell:
        if self.nonlinearity not in ("tanh", "relu"):
            raise ValueError(f'nonlinearity must be "tanh" or "relu", got {self.nonlinearity!r}')
        return Cell[self.nonlinearity.upper()]


@dataclass(eq=False)
class LSTM(_Network):
    """A long short-term memory network, as `torch.nn.LSTM`. Its state is the pair `(h, c)`."""

    _cell = Cell.LSTM


@dataclass(eq=False)
class GRU(_Network):
    """A network of gated recurrent units, as `torch.nn.GRU`."""

    _cell = Cell.GRU
