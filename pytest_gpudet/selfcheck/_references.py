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


def _generator() -> gpuops.Generator:
    generator = gpuops.Generator(0)
    generator.state = STATE
    return generator


def _dropout(dtype: str, axes: tuple[int, ...], xp: Any) -> dict[str, Any]:
    x, dy = map(xp.asarray, dropout_inputs(dtype))
    y, backward = gpuops.dropout_vjp(x, 0.3, axes=axes, generator=_generator())
    return {"y": y, "dx": backward(dy)}


def _network(kind: str, dtype: str, xp: Any) -> dict[str, Any]:
    # Sums over the inputs, and over steps and batch, are longer than one run of 64 terms.
    steps, batch, inputs, hidden = 2, 33, 67, 5
    x, d_out = pattern((steps, batch, inputs), dtype), pattern((steps, batch, 2 * hidden), dtype, 1)
    # One sequence saturates the gates, and one has subnormal gradients.
    x[:, 0] *= 512
    d_out[:, 1] = np.finfo(dtype).smallest_subnormal * 1000
    options = {"num_layers": 2, "bidirectional": True, "dropout": 0.25, "dtype": dtype}
    net = NETWORKS[kind](inputs, hidden, **options, device=device_of(xp), generator=_generator())
    (out, state), backward = net.vjp(xp.asarray(x), training=True)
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
        f"{kind}-{dtype}": partial(_network, kind, dtype)
        for kind in NETWORKS
        for dtype in ("float32", "float64")
    },
}

if __name__ == "__main__":
    digests = {
        case: {name: digest(array) for name, array in compute(np).items()}
        for case, compute in CASES.items()
    }
    DIGESTS.write_text(json.dumps(digests, indent=2, sort_keys=True) + "\n", "ascii")
