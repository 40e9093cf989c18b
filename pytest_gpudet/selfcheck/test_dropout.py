"""Check that dropout follows its seed, in each way that other libraries' dropout has failed to."""

from typing import Any

import gpuops
from pytest_gpudet import assert_no_draws, assert_respects_seed, assert_same_bits, deterministic
from pytest_gpudet.selfcheck._support import array_module, digest


def _mask(gpudet: Any, **options: Any) -> Any:
    return gpuops.dropout(array_module(gpudet).ones((100, 100), "float32"), 0.5, **options)


@deterministic
def test_the_same_seed_gives_the_same_mask(gpudet: Any) -> None:
    first = gpudet.record("mask", _mask(gpudet))
    gpuops.seed(gpudet.seed)
    assert_same_bits(first, _mask(gpudet))


@deterministic
def test_another_seed_gives_another_mask(gpudet: Any) -> None:
    first = gpudet.record("mask", _mask(gpudet))
    gpuops.seed(gpudet.seed + 1)
    assert digest(first) != digest(_mask(gpudet))


@deterministic
def test_two_dropouts_in_a_row_differ(gpudet: Any) -> None:
    first, second = gpudet.record("masks", [_mask(gpudet), _mask(gpudet)])
    assert digest(first) != digest(second)


@deterministic
def test_dropout_respects_many_seeds(gpudet: Any) -> None:
    assert_respects_seed(lambda: _mask(gpudet))


@deterministic
def test_inference_draws_nothing(gpudet: Any) -> None:
    with assert_no_draws():
        _mask(gpudet, training=False)
    after_inference = gpudet.record("mask", _mask(gpudet))
    gpuops.seed(gpudet.seed)
    assert_same_bits(after_inference, _mask(gpudet))


@deterministic(devices=2)
def test_devices_seeded_alike_give_one_mask(gpudet: Any) -> None:
    gpudet.record("mask", _mask(gpudet))


@deterministic(devices=2, across_devices=False)
def test_devices_seeded_apart_give_their_own_masks(gpudet: Any) -> None:
    # Named explicitly, because CPU devices all share one default generator.
    generators = [gpuops.default_generator(f"cuda:{index}") for index in range(2)]
    gpuops.seed(gpudet.seed + 1, device="cuda:1")
    masks = []
    for offset, device in enumerate(gpudet.devices):
        with device:
            masks.append(_mask(gpudet, generator=generators[offset]))
            expected = _mask(gpudet, generator=gpuops.Generator(gpudet.seed + offset))
        assert_same_bits(masks[-1], expected)
    gpudet.record("masks", masks)
    assert digest(masks[0]) != digest(masks[1])
