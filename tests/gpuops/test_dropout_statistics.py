"""Masks behave like independent coins. The seeds are fixed, so no test here fails by chance."""

import math

import numpy as np
import pytest

import gpuops

SIZE = 2**20
SIGMAS = 4.5  # a fair coin strays further once in 150,000 tests


def kept(p, seed=42, calls=0, size=SIZE):
    generator = gpuops.Generator(0)
    generator.state = (seed, calls)
    return gpuops.dropout(np.ones(size, "float32"), p, generator=generator) != 0


def assert_rate(events, rate):
    deviation = math.sqrt(events.size * rate * (1 - rate))
    assert abs(events.sum() - events.size * rate) < SIGMAS * deviation


def assert_chi_squared(statistic, freedom):
    # Wilson and Hilferty: the cube root of a chi-squared variable is close to normal.
    variance = 2 / (9 * freedom)
    assert abs(np.cbrt(statistic / freedom) - (1 - variance)) < SIGMAS * math.sqrt(variance)


@pytest.mark.parametrize("p", [0.001, 0.1, 0.3, 0.5, 0.9, 0.999])
def test_each_word_of_a_block_keeps_at_the_rate_asked_for(p):
    mask = kept(p)
    for events in (mask, *mask.reshape(-1, 4).T):
        assert_rate(events, 1 - p)


@pytest.mark.parametrize("lag", [1, 2, 3, 4, 32, 1024, 65536])
def test_elements_at_a_distance_are_independent(lag):
    mask = kept(0.5)
    assert_rate(mask[lag:] == mask[:-lag], 0.5)


@pytest.mark.parametrize(
    "other", [{"seed": 43}, {"seed": 42 + 2**32}, {"calls": 1}, {"calls": 2**32}], ids=str
)
def test_neighbouring_seeds_and_calls_are_independent(other):
    assert_rate(kept(0.5) == kept(0.5, **other), 0.5)


def test_every_pattern_of_eight_elements_is_as_common_as_it_should_be():
    counts = np.bincount(np.packbits(kept(0.4)), minlength=256)
    ones = np.array([pattern.bit_count() for pattern in range(256)])
    expected = SIZE / 8 * 0.6**ones * 0.4 ** (8 - ones)
    assert_chi_squared(((counts - expected) ** 2 / expected).sum(), 255)


@pytest.mark.parametrize("varied", ["seed", "calls"])
def test_no_position_is_favoured_over_many_masks(varied):
    counts = sum(kept(0.5, size=256, **{varied: number}).astype(int) for number in range(400))
    assert_chi_squared(((counts - 200) ** 2 / 100).sum(), 256)
