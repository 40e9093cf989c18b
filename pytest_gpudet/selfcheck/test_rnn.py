"""Recurrent networks follow their seed, and the fused one equals its parts."""

from typing import Any

import pytest

import gpuops
from pytest_gpudet import assert_no_draws, assert_respects_seed, assert_same_bits, deterministic
from pytest_gpudet.selfcheck._references import NETWORKS
from pytest_gpudet.selfcheck._support import array_module, device_of, digest


@deterministic
@pytest.mark.parametrize("kind", NETWORKS)
def test_two_models_built_after_one_seed_have_equal_weights(gpudet: Any, kind: str) -> None:
    def weights() -> Any:
        return NETWORKS[kind](8, 16, num_layers=2, device=device_of(array_module(gpudet))).params

    first = gpudet.record("weights", weights())
    assert digest(list(first.values())) != digest(list(weights().values()))
    gpuops.seed(gpudet.seed)
    assert_same_bits(first, weights())


@deterministic
def test_dropout_between_layers_respects_the_seed(gpudet: Any) -> None:
    xp = array_module(gpudet)
    net = gpuops.LSTM(4, 16, num_layers=2, dropout=0.5, device=device_of(xp))
    x = xp.ones((1, 8, 4), "float32")
    gpudet.record("out", net(x, training=True))
    assert_respects_seed(lambda: net(x, training=True))
    with assert_no_draws():
        net(x)


@deterministic
def test_the_fused_bidirectional_rnn_equals_its_unfused_stack(gpudet: Any) -> None:
    """For a long trial, add `-k fused --gpudet-repeat=1000 --gpudet-test-seed=42`."""
    xp, steps, batch, hidden = array_module(gpudet), 3, 4, 10
    fused = gpuops.RNN(2 * hidden, hidden, num_layers=2, bidirectional=True, device=device_of(xp))
    cell = gpuops.RNN(2 * hidden, hidden, device=device_of(xp))
    x = xp.asarray(gpudet.rng.standard_normal((steps, batch, 2 * hidden), "float32"))
    expected = gpudet.record("fused", fused(x))

    finals = []
    for layer in ("l0", "l1"):
        halves = []
        for suffix, times in (("", range(steps)), ("_reverse", reversed(range(steps)))):
            # Assigned, not loaded: loading waits for the device, which could hide a race.
            cell.params = {
                name: fused.params[name.replace("l0", layer + suffix)] for name in cell.params
            }
            half, h = xp.empty((steps, batch, hidden), "float32"), None
            for t in times:
                half[t : t + 1], h = cell(x[t : t + 1], h)
            halves.append(half)
            finals.append(h)
        x = xp.concatenate(halves, axis=2)
    assert_same_bits((x, xp.concatenate(finals)), expected)
