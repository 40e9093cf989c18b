"""Networks and inputs for the tests of the recurrent layers, on the CPU and on GPUs."""

from functools import partial

import numpy as np

import gpuops

KINDS = {
    "tanh": gpuops.RNN,
    "relu": partial(gpuops.RNN, nonlinearity="relu"),
    "gru": gpuops.GRU,
    "lstm": gpuops.LSTM,
}
DTYPES = ("float32", "float64")


def build(kind, *sizes, **options):
    return KINDS[kind](*sizes, **{"generator": gpuops.Generator(1), **options})


def parts(state):
    return list(state) if isinstance(state, tuple) else [state]


def each(function, value):
    """`function` of an array, or of each array in a tuple or dict."""
    if isinstance(value, dict):
        return {name: each(function, item) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(each(function, item) for item in value)
    return function(value)


def one_nan(array):
    """On the host, with every NaN the same: which one comes out may differ between devices."""
    array = array if isinstance(array, np.ndarray) else array.get()
    return np.where(np.isnan(array), array.dtype.type("nan"), array)


def arguments(net, steps, batch):
    """Seeded `(x, state, d_out, d_state)`."""
    rng, directions = np.random.default_rng(2), 1 + net.bidirectional
    leading = (batch, steps) if net.batch_first else (steps, batch)

    def normal(*shape):
        return rng.standard_normal(shape).astype(net.dtype)

    def state():
        h, c = normal(2, net.num_layers * directions, batch, net.hidden_size)
        return (h, c) if isinstance(net, gpuops.LSTM) else h

    x, d_out = normal(*leading, net.input_size), normal(*leading, directions * net.hidden_size)
    return x, state(), d_out, state()


def spoil_padding(given, lengths):
    """`arguments` with NaN in `x` and `d_out` past each length, where nothing may read them."""
    x, _, d_out, _ = given
    for row, length in enumerate(lengths):
        x[length:, row] = d_out[length:, row] = np.nan
    return given


def results(net, x, state, d_out, d_state, **options):
    """All that a forward and a backward pass give, by name."""
    (out, final), backward = net.vjp(x, state, **options)
    gradients = backward(d_out, d_state)
    return {
        "out": out,
        **dict(zip(["h", "c"], parts(final), strict=False)),
        "d_x": gradients.x,
        **dict(zip(["d_h", "d_c"], parts(gradients.state), strict=False)),
        **gradients.params,
    }


def activation_inputs(dtype, count):
    """Every magnitude with either sign, more where the functions bend, and the special values."""
    rng, limits = np.random.default_rng(3), np.finfo(dtype)
    any_bits = np.frombuffer(rng.bytes(count * limits.bits // 8), dtype)
    spans = (0.5, 2, 20, 1.2 * np.log(limits.max))
    edges = [0, limits.smallest_subnormal, limits.smallest_normal, limits.max, np.inf]
    return np.concatenate(
        [
            any_bits[~np.isnan(any_bits)],
            *(rng.uniform(-span, span, count) for span in spans),
            edges,
            np.negative(edges),
        ],
        dtype=dtype,
    )
