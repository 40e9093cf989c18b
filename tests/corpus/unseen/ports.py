"""Programs in JAX and NumPy, some of them ported from PyTorch."""

import jax
import numpy as np
import torch
from jax import numpy as jnp
from torch.nn import functional as F

from tests.corpus.seen.ports import to_numpy
from tests.corpus.variant import program

PLAIN = ("float32", "bfloat16", "float16")


def _called(v, function, *tensors):
    arrays = [jnp.asarray(to_numpy(each)) for each in tensors]
    function = jax.jit(function) if v.alt("jit") else function
    return lambda: function(*arrays)


def jax_patches(v):
    def original(image, kernel, places):
        return F.mish(F.conv2d(image, kernel, stride=2).flatten(2).mT + places)

    def port(image, kernel, places):
        blocks = image.reshape(2, 3, 2, 2, 2, 2)
        blocks = blocks.transpose(
            (0, 2, 4, 3, 5, 1) if v.bug("pixels_first") else (0, 2, 4, 1, 3, 5)
        )
        tokens = blocks.reshape(2, 4, 12) @ kernel.reshape(8, 12).T
        tokens = tokens + places * v.off("position_scale")
        return jax.nn.silu(tokens) if v.bug("silu_for_mish") else jax.nn.mish(tokens)

    tensors = v.randn(2, 3, 4, 4), v.randn(8, 3, 2, 2, scale=0.3), v.randn(4, 8, scale=0.5)
    return _called(v, port, *tensors) if v.alt("jax") else lambda: original(*tensors)


def jax_next_token(v):
    labels = torch.randint(1, 10, (12,)).masked_fill(torch.rand(12) < 0.25, 0)
    ids = labels.numpy()

    def original(hidden, table):
        logits = (hidden @ table.T).float()
        losses = F.cross_entropy(logits, labels, reduction="none")
        return (losses + 1e-2 * logits.logsumexp(-1).square()) * (labels > 0)

    def port(hidden, table):
        logits = (hidden @ table.T).astype(jnp.promote_types(hidden.dtype, jnp.float32))
        total = jax.nn.logsumexp(logits, -1)
        losses = total - jnp.take_along_axis(logits, ids[:, None], -1)[:, 0]
        penalty = 1e-2 * (total if v.bug("penalty_not_squared") else jnp.square(total))
        if v.bug("penalty_on_padding"):
            return losses * (ids > 0) + penalty
        return (losses + penalty) * (ids > 0)

    tensors = v.randn(12, 8), v.randn(10, 8, scale=0.5)
    return _called(v, port, *tensors) if v.alt("jax") else lambda: original(*tensors)


def jax_leapfrog(v):
    def energy(x, coupling):
        return jnp.square(x @ coupling).sum() / 2 - jnp.cos(x).sum()

    def force(x, coupling):
        if v.alt("by_hand"):
            pull = (x @ coupling) @ (coupling if v.bug("not_transposed") else coupling.T)
            return -pull - jnp.sin(x)
        return -jax.grad(energy)(x, coupling)

    def simulate(x, speed, coupling):
        for _ in range(2):
            speed = speed + 0.125 * force(x, coupling)
            moved = x + 0.25 * speed
            speed = speed + 0.125 * force(
                x if v.bug("stale_force", at=r"x @ coupling|jnp\.sin\(x") else moved, coupling
            )
            x = moved
        return x, speed

    return _called(v, simulate, v.randn(5, 4), v.randn(5, 4), v.randn(4, 4, scale=0.5))


def jax_gate_input(v):
    """The scale of a gated recurrence's input, sqrt(1 - a^2), where a is close to one."""

    def scaled(rates, x):
        if v.loses("one_minus_square"):
            return jnp.sqrt(1 - jnp.square(jnp.exp(-rates))) * x
        if v.alt("hyperbolic"):
            return jnp.sqrt(2 * jnp.sinh(rates) * jnp.exp(-rates)) * x
        return jnp.sqrt(-jnp.expm1(-2 * rates)) * x

    return _called(v, scaled, v.randn(6, 8, scale=4e-4, mean=3e-3), v.randn(6, 8))


def numpy_mixture(v):
    points, centers = to_numpy(v.randn(30, 3)), to_numpy(v.randn(4, 3))

    def run():
        gaps = points[:, None] - centers
        squares = np.einsum("nkd,nkd->nk", gaps, gaps) if v.alt("einsum") else (gaps**2).sum(-1)
        shares = np.exp(-squares / (2 * v.off("variance")))
        shares = shares / shares.sum(1, keepdims=True)
        counts = shares.sum(0)
        means = shares.T @ points / counts[:, None]
        gaps = points[:, None] - (centers if v.bug("old_means") else means)
        return means, (shares[..., None] * gaps**2).sum(0) / counts[:, None]

    return run


def numpy_term_weights(v):
    counts = v.cast(torch.poisson(torch.full((8, 12), 0.8)) + torch.eye(8, 12))

    def original():
        rarity = (9 / (1 + (counts > 0).sum(0))).log() + 1
        return F.normalize(counts * rarity).numpy()

    def port(counts):
        documents = (counts > 0).sum(0).astype(counts.dtype)
        ratio = 8 / (1 + documents) if v.bug("half_smoothed") else 9 / (1 + documents)
        rarity = (np.log2(ratio) if v.bug("base_two") else np.log(ratio)) + 1
        weights = counts * rarity
        return weights / np.linalg.norm(weights, axis=1, keepdims=True)

    array = to_numpy(counts)
    return (lambda: port(array)) if v.alt("numpy") else original


_JAX = jax_patches, jax_next_token, jax_leapfrog, jax_gate_input
PROGRAMS = [
    *(program(each, precisions=PLAIN) for each in _JAX),
    *(
        program(each, precisions=("float32",), has_exact_values=False)
        for each in (numpy_mixture, numpy_term_weights)
    ),
]
