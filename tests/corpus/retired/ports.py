"""Rewrites within NumPy and within JAX."""

import jax
import numpy as np
from jax import numpy as jnp

from tests.corpus.seen.ports import to_numpy
from tests.corpus.variant import program


def numpy_ridge(v):
    x, y = to_numpy(v.randn(40, 6, mean=0.5)), to_numpy(v.randn(40))

    def run():
        centered = x - (x.mean() if v.bug("mean_axis") else x.mean(0))
        if v.alt("blocks"):
            gram = sum(block.T @ block for block in np.split(centered, 4))
        else:
            gram = centered.T @ centered
        gram = gram + np.eye(6, dtype=x.dtype) * (2 * v.off("penalty"))
        moment = centered.T @ y
        return np.linalg.inv(gram) @ moment if v.alt("inverse") else np.linalg.solve(gram, moment)

    return run


def jax_training(v):
    shapes = (8, 6), (8, 3), (6, 3)
    x, y, start = (jnp.asarray(to_numpy(v.randn(*shape, scale=0.5))) for shape in shapes)

    def loss(weight, x, y):
        hidden = x @ weight
        gate = jax.nn.sigmoid(hidden * v.factor if v.bug("steeper_gate") else hidden)
        if v.bug("stop_gradient", at=r"hidden \* gate"):
            gate = jax.lax.stop_gradient(gate)
        return jnp.square(hidden * gate - y).mean()

    def step(weight, _=None):
        if v.alt("per_sample"):
            each = jax.vmap(jax.grad(loss), (None, 0, 0))(weight, x, y)
            gradient = each.sum(0) / (7 if v.bug("count") else 8)
        else:
            gradient = jax.grad(loss)(weight, x, y)
        return weight - 0.5 * v.off("learning_rate") * gradient, None

    def train(weight):
        if v.alt("scan"):
            return jax.lax.scan(step, weight, length=3)[0]
        for _ in range(3):
            weight, _ = step(weight)
        return weight

    function = jax.jit(train) if v.alt("jit") else train
    return lambda: function(start)


PROGRAMS = [
    program(numpy_ridge, precisions=("float32",), has_exact_values=False),
    program(jax_training, precisions=("float32", "bfloat16", "float16")),
]
