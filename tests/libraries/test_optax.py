"""A call of `optax.apply_updates` is one step, under any of JAX's transformations."""

from contextlib import ExitStack

import pytest

from pytest_gpudet._libraries.ecosystem.optax import Optax

jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")


@pytest.fixture
def steps():
    """The digests of each step."""
    seen = []
    with ExitStack() as stack:
        stack.callback(Optax(optax).watch_steps(lambda step: seen.append(step.digests), True))
        yield seen
    jax.clear_caches()


def update(w):
    return optax.apply_updates({"w": w, "b": 1.0 * w[0]}, {"w": w * w, "b": 1.0})["w"]


def through_checkpoint(function):
    return jax.grad(lambda w: jax.numpy.sin(jax.checkpoint(function)(w)).sum())


def twice(function):
    return lambda w: jax.lax.scan(lambda w, _: (function(w), None), w, length=2)[0]


@pytest.mark.parametrize(
    ("transformed", "count"),
    [
        (jax.vmap(update), 1),
        (jax.jit(jax.vmap(jax.vmap(update), in_axes=1)), 1),
        (jax.vmap(jax.jit(twice(update))), 2),
        (through_checkpoint(update), 1),
        (jax.jit(through_checkpoint(twice(jax.vmap(update)))), 2),
    ],
)
def test_each_update_is_one_step_that_covers_every_member(steps, transformed, count):
    w = jax.numpy.ones((3, 2, 2))
    for given in w, w, w.at[-1, -1, -1].set(2):
        transformed(given)
    jax.effects_barrier()
    assert len(steps) == 3 * count
    assert steps[0] == steps[count] != steps[2 * count]
    assert len(steps[0]) == 2


def test_a_step_can_be_exported_and_still_counts_afterwards(steps):
    step, w = jax.jit(update), jax.numpy.ones(2)
    step(w)
    exported = jax.export.export(step)(w)
    assert not exported.ordered_effects
    assert exported.call(w).tolist() == step(w).tolist()
    jax.effects_barrier()
    assert len(steps) == 2
