"""Ports of a PyTorch block to NumPy and to JAX."""

import jax
import numpy as np
from jax import numpy as jnp
from torch.nn import functional as F

from tests.corpus.variant import program


def to_numpy(tensor):
    name = str(tensor.dtype).removeprefix("torch.")
    return tensor.double().numpy().astype(jnp.dtype(name))


def _inputs(v):
    return v.randn(8, 16, scale=0.2), v.randn(16, 16, scale=0.25), v.randn(16, 16, scale=0.25)


def _original(x, first, second):
    hidden = F.layer_norm(x, (16,), eps=1e-6) @ first
    return (x + F.gelu(hidden, approximate="tanh") @ second).softmax(-1)


def numpy_port(v):
    def port(x, first, second):
        centered = x - x.mean(-1, keepdims=True)
        variance = x.var(-1, keepdims=True, ddof=int(v.bug("ddof")))
        normal = centered / np.sqrt(variance + (1e-5 if v.bug("epsilon") else 1e-6))
        h = np.einsum("ti,io->to", normal, first) if v.alt("einsum") else normal @ first
        h = 0.5 * h * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * v.off("gelu") * h**3)))
        scores = x + h @ (second.T if v.bug("transposed") else second)
        if v.alt("shifted"):
            scores = scores - scores.max(-1, keepdims=True)
        weights = np.exp(scores)
        return weights / weights.sum(-1, keepdims=True)

    tensors = _inputs(v)
    arrays = [to_numpy(each) for each in tensors]
    return lambda: port(*arrays) if v.alt("numpy") else _original(*tensors).numpy()


def jax_port(v):
    def port(x, first, second):
        centered = x - x.mean(-1, keepdims=True)
        variance = jnp.square(centered).mean(-1, keepdims=True)
        normal = centered * jax.lax.rsqrt(variance + (1e-5 if v.bug("epsilon") else 1e-6))
        hidden = jax.nn.gelu(normal @ first, approximate=not v.bug("gelu"))
        scores = x + hidden @ (second.T if v.bug("transposed") else second)
        if v.bug("scaled_scores"):
            scores = scores * v.factor
        return jax.nn.softmax(scores)

    tensors = _inputs(v)
    if not v.alt("jax"):
        return lambda: _original(*tensors)
    arrays = [jnp.asarray(to_numpy(each)) for each in tensors]
    function = jax.jit(port) if v.alt("jit") else port
    return lambda: function(*arrays)


PROGRAMS = [
    program(numpy_port, precisions=("float32",), has_exact_values=False),
    program(jax_port, precisions=("float32", "bfloat16", "float16")),
]
