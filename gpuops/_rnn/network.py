"""RNN, LSTM and GRU: their options and parameters."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

import numpy as np

from gpuops import _checks
from gpuops._arrays import Array, require
from gpuops._backend import Cell, refuse_draw_in_capture
from gpuops._dispatch import backend_for
from gpuops._generator import Generator, draws_from
from gpuops._rnn import parameters
from gpuops._rnn.call import Call, Gradients, Options, State


# Users' pickles name these classes by this module, and hold their attributes.
@dataclass(eq=False)
class _Network:
    input_size: int
    hidden_size: int
    num_layers: int = 1
    _: KW_ONLY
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
        self,
        x: Array,
        state: State = None,
        *,
        training: bool = False,
        lengths: Sequence[int] | Array | None = None,
    ) -> tuple[Array, State]:
        """Return the last layer's output at every step, and the final state.

        With `lengths`, each sequence stops at its own length, and its later outputs are +0.
        """
        return self._call(x, state, training, lengths).forward(self.params, x, state)

    def vjp(
        self,
        x: Array,
        state: State = None,
        *,
        training: bool = False,
        lengths: Sequence[int] | Array | None = None,
    ) -> tuple[tuple[Array, State], Callable[..., Gradients]]:
        """Return `self(x, state)` and `backward(d_out, d_state=None)`.

        `backward` draws nothing, may be called many times, and is not affected by later changes
        to `x`, the results or the parameters.
        """
        call = self._call(x, state, training, lengths)
        params, x = call.copies(self.params, x)
        saved: list[Array] = []

        def backward(d_out: Array, d_state: State = None) -> Gradients:
            return call.backward(params, x, saved, d_out, d_state)

        return call.forward(params, x, state, saved), backward

    def _call(self, x: Array, state: State, training: bool, lengths: object) -> Call:
        options = Options(
            self._cell,
            self.input_size,
            self.hidden_size,
            self.num_layers,
            self._directions,
            self.batch_first,
            _checks.probability("dropout", self.dropout) * _checks.flag("training", training),
            self.dtype,
            self.device,
            self._shapes,
        )
        draw = draws_from(self.generator, self.device)
        return Call(options, self.params, x, state, lengths, draw)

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
