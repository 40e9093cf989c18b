"""Seed derivation, whose numbers are part of the interface, and failure rates."""

import math

import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpudet._runs.rates import interval, runs_to_see
from pytest_gpudet._seeding.seeds import derive, hash_seed, nth_seed

seeds = st.integers(0, 2**32 - 1)


def test_the_released_numbers_never_change():
    assert derive(1207, "test_a.py::test_b") == 1794860486
    assert [nth_seed(42, n) for n in range(3)] == [42, 1415875049, 2831750056]
    assert hash_seed(42, 0) == 1781214864


@given(seeds, st.text())
def test_a_seed_is_the_documented_hash(seed, name):
    assert derive(seed, name) == int(xxhash.xxh3_64(name.encode(), seed).hexdigest()[8:], 16)


@given(seeds)
def test_a_sweep_starts_at_its_seed_and_repeats_none(seed):
    swept = [nth_seed(seed, n) for n in range(300)]
    assert swept[0] == seed
    assert len(set(swept)) == 300
    assert all(0 <= each < 2**32 for each in swept)


@pytest.mark.parametrize(("failures", "runs"), [(1, 2), (3, 500), (412, 500)])
def test_the_interval_ends_where_the_score_test_rejects(failures, runs):
    for rate in interval(failures, runs):
        score = abs(failures - runs * rate) / math.sqrt(runs * rate * (1 - rate))
        assert score == pytest.approx(1.96, abs=1e-3)


def test_enough_runs_for_a_rare_fault():
    assert (interval(0, 10)[0], interval(10, 10)[1]) == (0, 1)
    assert (1 - 3 / 500) ** runs_to_see(3, 500) < 0.01
