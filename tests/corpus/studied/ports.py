"""Ports from PyTorch to JAX and to NumPy, and rewrites within each."""

import jax
import numpy as np
import torch
from jax import numpy as jnp
from torch.nn import functional as F

from tests.corpus.seen.ports import to_numpy
from tests.corpus.variant import program

PLAIN = ("float32", "bfloat16", "float16")


def _in_jax(v, function, tensors):
    arrays = [jnp.asarray(to_numpy(each)) for each in tensors]
    function = jax.jit(function) if v.alt("jit") else function
    return lambda: function(*arrays)


def jax_attention(v):
    def original(q, k, values):
        return F.scaled_dot_product_attention(q, k, values, is_causal=True)

    def port(q, k, values):
        scores = jnp.einsum("hqd,hkd->hqk", q, k) * (8**-0.5 * v.off("scale"))
        allowed = jnp.tri(6, dtype=bool)
        if v.bug("mask_multiplies"):
            scores = scores * allowed
        else:
            scores = jnp.where(allowed, scores, -1e4)
        return jax.nn.softmax(scores) @ values

    tensors = [v.randn(2, 6, 8) for _ in range(3)]
    return _in_jax(v, port, tensors) if v.alt("jax") else lambda: original(*tensors)


def jax_convolution(v):
    def original(x, kernel):
        return F.leaky_relu(F.conv2d(x, kernel, stride=2, padding=1), 0.2).mean((2, 3))

    def port(x, kernel):
        padding = "SAME" if v.bug("same_padding", at=r"lax\.conv") else [(1, 1), (1, 1)]
        maps = jax.lax.conv_general_dilated(x, kernel, (2, 2), padding)
        maps = jax.nn.leaky_relu(maps) if v.bug("default_slope") else jax.nn.leaky_relu(maps, 0.2)
        return maps.mean((2, 3))

    tensors = v.randn(3, 2, 6, 6), v.randn(4, 2, 3, 3, scale=0.3)
    return _in_jax(v, port, tensors) if v.alt("jax") else lambda: original(*tensors)


def jax_recurrence(v):
    def states(gates, inputs):
        keep = jax.nn.sigmoid(gates)
        added = inputs if v.bug("input_not_gated", at=r"\+ (new|x)") else (1 - keep) * inputs
        if v.alt("associative"):
            return jax.lax.associative_scan(combine, (keep, added))[1]
        return jax.lax.scan(step, jnp.zeros_like(inputs[0]), (keep, added))[1]

    def combine(before, after):
        (kept, old), (keep, new) = before, after
        return kept * keep, old * (kept if v.bug("earlier_gate") else keep) + new

    def step(state, pair):
        keep, x = pair
        state = state * keep + x
        return state, state

    def gradients(gates, inputs):
        return jax.grad(lambda *both: jnp.square(states(*both)).sum(), (0, 1))(gates, inputs)

    function = states if v.pick("phase", "forward", "backward") == "forward" else gradients
    return _in_jax(v, function, [v.randn(4, 6), v.randn(4, 6)])


def jax_interest(v):
    def growth(rates):
        wide = rates.astype(jnp.promote_types(rates.dtype, jnp.float32))
        if v.loses("one_plus_small"):
            return jnp.log(1 + rates).sum(-1)
        logarithms = 2 * jnp.arctanh(wide / (2 + wide)) if v.alt("arctanh") else jnp.log1p(wide)
        return logarithms.sum(-1).astype(rates.dtype)

    return _in_jax(v, growth, [v.randn(6, 10, scale=5e-4, mean=2e-3)])


def numpy_backward(v):
    tensors = v.randn(10, 6), v.randn(6, 8, scale=0.5), v.randn(8, 4, scale=0.5)
    labels = torch.randint(4, (10,))

    def original():
        x, *weights = (each.detach().requires_grad_() for each in tensors)
        loss = F.cross_entropy((x @ weights[0]).tanh() @ weights[1], labels)
        return [each.numpy() for each in torch.autograd.grad(loss, weights)]

    def port(x, first, second, labels):
        hidden = np.tanh(x @ first)
        weights = np.exp(hidden @ second)
        error = weights / weights.sum(1, keepdims=True) - np.eye(4, dtype=x.dtype)[labels]
        error = error / (9 if v.bug("count") else 10)
        slope = 1 - (np.abs(hidden) if v.bug("derivative") else hidden**2)
        return [x.T @ (error @ second.T * slope), hidden.T @ error]

    arrays = [*map(to_numpy, tensors), labels.numpy()]
    return (lambda: port(*arrays)) if v.alt("numpy") else original


def numpy_smoothing(v):
    signal = to_numpy(v.randn(50, mean=1))

    def run():
        offsets = np.arange(-3, 4, dtype=signal.dtype)
        taps = np.exp(-(offsets**2) / (4.5 * v.off("width")))
        padded = np.pad(signal, 3, mode="symmetric" if v.bug("edge_repeated") else "reflect")
        if v.alt("windows"):
            return np.lib.stride_tricks.sliding_window_view(padded, 7) @ taps / taps.sum()
        return np.convolve(padded, taps / taps.sum(), "valid")

    return run


PROGRAMS = [
    *(program(each, precisions=PLAIN) for each in (jax_attention, jax_convolution)),
    *(program(each, precisions=PLAIN) for each in (jax_recurrence, jax_interest)),
    *(
        program(each, precisions=("float32",), has_exact_values=False)
        for each in (numpy_backward, numpy_smoothing)
    ),
]
