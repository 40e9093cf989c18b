"""The computations whose digests are stored. Each takes `numpy` or `cupy`, and returns arrays.

`python -m pytest_gpudet.selfcheck._references` writes digests.json from the NumPy path.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import gpuops
from pytest_gpudet.selfcheck._support import DIGESTS, device_of, digest, pattern

STATE = (0x0123456789ABCDEF, 2**32 + 5)  # every word of Philox's key and counter counts
NETWORKS: dict[str, Any] = {
    "rnn-tanh": gpuops.RNN,
    "rnn-relu": partial(gpuops.RNN, nonlinearity="relu"),
    "lstm": gpuops.LSTM,
    "gru": gpuops.GRU,
}


def dropout_inputs(dtype: str) -> tuple[Any, Any]:
    x, dy = (pattern((7, 33, 19), dtype, salt) for salt in range(2))
    limits = np.finfo(dtype)
    x[0, 0, :16] = [limits.smallest_subnormal, -limits.max, np.inf, -0.0] * 4
    return x, dy


def index_add_inputs(dtype: str) -> tuple[Any, Any, Any]:
    x, values = pattern((40, 5), dtype), pattern((900, 5), dtype, 1)
    # Some indices are negative, and row 3 has more pairs than one thread sums.
    index = (pattern((900,), "float64", 2) * 42).astype("int64")
    index[:600] = 3
    # The columns have many magnitudes, subnormals, an overflow, and terms that cancel.
    limits = np.finfo(dtype)
    values[:, 1] = np.ldexp(values[:, 1], np.arange(900) % 200 - 100)
    x[:, 2], values[:, 2] = -0.0, values[:, 2] * limits.smallest_normal
    values[:, 3] *= limits.max
    values[:2, 4], values[-1, 4] = (limits.max, -limits.max), -np.inf
    in_range = (index >= -len(x)) & (index < len(x))
    return x, index[in_range], values[in_range]


def cumsum_input(dtype: str) -> Any:
    """Its rows take two sizes of block, and all of it together takes four."""
    x = pattern((37, 901), dtype)
    x[0] *= np.finfo(dtype).smallest_normal
    x[0, 0], x[-1, -9] = -0.0, np.inf
    return x


def _generator() -> gpuops.Generator:
    generator = gpuops.Generator(0)
    generator.state = STATE
    return generator


def _dropout(dtype: str, axes: tuple[int, ...], xp: Any) -> dict[str, Any]:
    x, dy = map(xp.asarray, dropout_inputs(dtype))
    y, backward = gpuops.dropout_vjp(x, 0.3, axes=axes, generator=_generator())
    return {"y": y, "dx": backward(dy)}


def _index_add(dtype: str, xp: Any) -> dict[str, Any]:
    return {"y": gpuops.index_add(*map(xp.asarray, index_add_inputs(dtype)))}


def _cumsum(dtype: str, xp: Any) -> dict[str, Any]:
    x = xp.asarray(cumsum_input(dtype))
    return {name: gpuops.cumsum(x, axis) for name, axis in [("flat", None), ("0", 0), ("1", 1)]}


def _network(kind: str, dtype: str, lengths: list[int] | None, xp: Any) -> dict[str, Any]:
    # Sums over the inputs, and over steps and batch, are longer than one run of 64 terms. With
    # lengths, a GPU runs all the steps in one launch, and an LSTM's backward sums are as long.
    steps, batch, inputs, hidden = (
        (max(lengths), len(lengths), 3, 17) if lengths else (2, 33, 67, 5)
    )
    x, d_out = pattern((steps, batch, inputs), dtype), pattern((steps, batch, 2 * hidden), dtype, 1)
    # One sequence saturates the gates, and one has subnormal gradients.
    x[:, 0] *= 512
    d_out[:, 1] = np.finfo(dtype).smallest_subnormal * 1000
    options = {"num_layers": 2, "bidirectional": True, "dropout": 0.25, "dtype": dtype}
    net = NETWORKS[kind](inputs, hidden, **options, device=device_of(xp), generator=_generator())
    (out, state), backward = net.vjp(xp.asarray(x), training=True, lengths=lengths)
    gradients = backward(xp.asarray(d_out))
    return {
        "params": list(net.params.values()),
        "out": out,
        "state": state,
        "dx": gradients.x,
        "dstate": gradients.state,
        "dparams": list(gradients.params.values()),
    }


CASES: dict[str, Callable[[Any], dict[str, Any]]] = {
    **{
        f"dropout-{dtype}{'-shared' * bool(axes)}": partial(_dropout, dtype, axes)
        for dtype in ("float16", "float32", "float64")
        for axes in ((), (1,))
    },
    **{
        f"{kind}-{dtype}": partial(_network, kind, dtype, None)
        for kind in NETWORKS
        for dtype in ("float32", "float64")
    },
    **{
        f"{name}-{dtype}": partial(compute, dtype)
        for name, compute in [("index-add", _index_add), ("cumsum", _cumsum)]
        for dtype in ("float32", "float64")
    },
    "lstm-float32-lengths": partial(_network, "lstm", "float32", [3, 4, 0, 1]),
    "gru-float64-lengths": partial(_network, "gru", "float64", [3, 4, 0, 1]),
    "dropout-float32-channels": partial(_dropout, "float32", (1, 2)),
}

if __name__ == "__main__":
    digests = {
        case: {name: digest(array) for name, array in compute(np).items()}
        for case, compute in CASES.items()
    }
    DIGESTS.write_text(json.dumps(digests, indent=2, sort_keys=True) + "\n", "ascii")
