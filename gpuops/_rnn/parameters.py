"""A network's parameters: their names and shapes, their initial values, and checks of them."""

import math
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from gpuops import _checks
from gpuops._arrays import Array, device_of
from gpuops._generator import Draw
from gpuops._numpy.philox import words

Shapes: TypeAlias = dict[str, tuple[int, ...]]

_OVERHEAD = 2048  # bytes of Python objects for the parameters of one layer and direction


def key(field: str, layer: int, direction: int) -> str:
    return f"{field}_l{layer}{'_reverse' * direction}"


def shapes(
    inputs: int, hidden: int, *, gates: int, layers: int, directions: int, bias: bool
) -> Shapes:
    """Return each parameter's name and shape, in the order of `torch.nn`'s `state_dict`."""
    found: Shapes = {}
    width = gates * hidden
    for layer in range(layers):
        fields: Shapes = {
            "weight_ih": (width, directions * hidden if layer else inputs),
            "weight_hh": (width, hidden),
        }
        if bias:
            fields |= {"bias_ih": (width,), "bias_hh": (width,)}
        for direction in range(directions):
            found |= {key(field, layer, direction): shape for field, shape in fields.items()}
    return found


def require_room(
    inputs: int, hidden: int, layers: int, directions: int, gates: int, itemsize: int
) -> None:
    """Refuse a network that cannot fit in the host's memory, where its weights are drawn.

    A failed allocation is not enough: a system may promise more memory than it has.
    """
    columns = inputs + (layers - 1) * directions * hidden + layers * (hidden + 2)
    if directions * (gates * hidden * columns * itemsize + layers * _OVERHEAD) > _host_memory():
        sizes = {"input_size": inputs, "hidden_size": hidden, "num_layers": layers}
        given = ", ".join(f"{name}={_checks.shown(size)}" for name, size in sizes.items())
        raise ValueError(f"a network with {given} is too large for this machine's memory")


def _host_memory() -> int:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError):  # Windows, where an allocation that is too large fails
        return sys.maxsize


def initial(shapes: Shapes, hidden: int, dtype: str, draw: Callable[[], Draw]) -> dict[str, Array]:
    """Return weights uniform within 1 / sqrt(hidden) of zero, from one random word each."""
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
    values = np.empty(ends[-1], dtype)
    for where, chunk in words(draw(), values.size):
        values[where] = ((chunk.astype(np.float64) + 0.5) / 2**31 - 1) / math.sqrt(hidden)
    parts = zip(shapes.items(), np.split(values, ends[:-1]), strict=True)
    return {name: part.reshape(shape) for (name, shape), part in parts}


def require_names(params: object, shapes: Shapes) -> None:
    if not isinstance(params, Mapping):
        raise TypeError(f"params must be a mapping of names to arrays, got {type(params).__name__}")
    wrong = {
        "missing": [name for name in shapes if name not in params],
        "unknown": [repr(name) for name in params if name not in shapes],
    }
    if found := [f"{fault} {', '.join(names)}" for fault, names in wrong.items() if names]:
        raise ValueError(f"params has {' and '.join(found)}; expected {', '.join(shapes)}")


def on_host(name: str, value: Any) -> Array:
    """Convert an array on any device, or a PyTorch tensor on the CPU, to a NumPy array."""
    if hasattr(value, "numpy"):
        value = value.detach().numpy() if hasattr(value, "detach") else value.numpy()
    return value if device_of(name, value) == "cpu" else value.get()
