"""Where the seeds go, and what is advised."""

import itertools
import random
import unittest

import numpy as np
import pytest

from pytest_gpudet._seeding.generators import Seeding
from tests.margins.bench import compiled, search

NAMES = {"np": np, "T": np.testing, "random": random, "approx": pytest.approx}
SUM = """
    x = np.random.normal(size=100).astype("float32")
    T.assert_allclose(x.sum() * scale, x.astype("float64").sum(), **given)
"""
# Each with arguments at which it fails now and then, and those of them that should change.
FLAKY = {
    "near zero": (SUM, {"rtol": 1e-5, "atol": 0}, {"atol"}),
    "relative": (
        """
        x = np.random.lognormal(size=4, sigma=3)
        T.assert_allclose(x * (scale + 1e-6 * np.random.randn(4)), x, **given)
        """,
        {"rtol": 3e-6, "atol": 0},
        {"rtol"},
    ),
    "approx": ("assert random.gauss(scale, 1e-6) == approx(1, **given)", {"abs": 2.5e-6}, {"abs"}),
    "digits": (
        "T.assert_almost_equal(random.gauss(scale, 6e-6), 1, **given)",
        {"decimal": 5},
        {"decimal"},
    ),
    "upper": (
        "assert abs(random.gauss(scale, 1e-4) - 1) < given['bound']",
        {"bound": 2.5e-4},
        {"bound"},
    ),
    "lower": (
        "assert random.gauss(0.95 / scale, 5e-4) > given['bound']",
        {"bound": 0.9488},
        {"bound"},
    ),
}


def passes(test):
    try:
        test()
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize("name", FLAKY)
def test_advice_passes_fresh_seeds_and_still_catches_an_error_of_one_percent(name):
    body, given, changes = FLAKY[name]
    findings, margins = search(compiled(body, given=given, scale=1, **NAMES))
    [check] = margins.checks
    assert findings.failed
    assert check.worst > 1
    assert "further seeds" in check.note
    assert {key for key in check.advice if check.advice[key] != given[key]} == changes

    sound, wrong = (compiled(body, given=check.advice, scale=x, **NAMES) for x in (1, 1.01))
    seeding = Seeding(check.seed)
    assert not passes(compiled(body, given=given, scale=1, **NAMES))
    assert all(passes(sound) for _ in range(3000))
    assert not any(passes(wrong) for _ in range(10))
    seeding.close()


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("assert abs(random.gauss(0, 1) / random.gauss(0, 1)) < 50", "No reasonable"),
        (
            "assert random.gauss(0, 1e-9) + 0.3 * (random.random() < 0.3) == approx(0, abs=1e-6)",
            "rare",
        ),
        ("assert 1 + (random.random() < 0.2) == approx(1)", "rare inputs"),
        ("assert random.gauss(1.01, 1e-6) == approx(1)", "most seeds"),
    ],
)
def test_where_no_modest_tolerance_would_do_none_is_advised(body, reason):
    findings, margins = search(compiled(body, **NAMES))
    [check] = margins.checks
    assert findings.failed
    assert check.advice is None
    assert reason in check.note


@pytest.mark.parametrize(
    ("body", "seeds", "data"),
    [
        ("x = np.random.rand(3); T.assert_allclose(x, x)", 20, "seeded"),
        ("assert abs(random.gauss(0, 1)) < 1000", 20, "seeded"),
        ("assert random.random() != 2", 20, "seeded"),
        ("np.random.seed(0); T.assert_allclose(np.random.rand(), 0, atol=0.6)", 8, "fixed"),
        ("assert np.random.default_rng().uniform(1, 2) < 1e9", 20, "unseeded"),
    ],
)
def test_a_test_that_is_far_from_failing_gets_few_seeds(body, seeds, data):
    findings, margins = search(compiled(body, **NAMES))
    assert (findings.failed, margins.seeds, margins.data) == (False, seeds, data)
    assert not any(each.at_risk or each.advice for each in margins.checks)


def test_a_forecast_fails_nothing_and_a_hard_limit_gets_no_advice():
    findings, margins = search(compiled("assert abs(random.gauss(0, 1)) < 3.9", **NAMES), most=400)
    assert not findings.failed
    assert margins.seeds == 400
    assert 5 <= margins.checks[0].advice["bound"] <= 10

    findings, margins = search(compiled("assert np.random.rand(20).max() < 1", **NAMES), most=100)
    assert not findings.failed
    assert not margins.checks[0].at_risk


@pytest.mark.parametrize("bound", [1, 1 + 1e-6])
def test_a_probability_gets_no_bound_above_one(bound):
    body = f"x = np.exp(np.random.randn(5)); assert (x / x.sum()).max() <= {bound}"
    assert not search(compiled(body, **NAMES))[1].checks[0].at_risk


def test_a_comparison_that_a_helper_returns_is_measured():
    body = """
        def is_near(a, b): return abs(a - b) < 2.5
        assert is_near(random.gauss(0, 1), 0)
    """
    [check] = search(compiled(body, **NAMES))[1].checks
    assert (check.where, 5 <= check.advice["bound"] <= 10) == ("/project/lib.py:2", True)


def test_a_delta_is_advised_where_a_place_less_would_check_nothing():
    body = "case.assertAlmostEqual(random.gauss(0.5, 0.02), 0.5, places=1)"
    [check] = search(compiled(body, case=unittest.TestCase(), **NAMES))[1].checks
    assert 0.1 <= check.advice["delta"] <= 0.3


def test_each_end_of_a_range_gets_its_own_bound():
    _, margins = search(compiled("assert 38 < np.random.binomial(100, 0.5) < 62", **NAMES))
    low, high = sorted(each.advice["bound"] for each in margins.checks)
    assert 15 <= low <= 30
    assert 70 <= high <= 100


def test_a_band_around_zero_gets_a_bound_and_is_not_called_a_bug():
    _, margins = search(compiled("assert -2.5 < random.gauss(0, 1) < 2.5", **NAMES))
    low, high = sorted(each.advice["bound"] for each in margins.checks)
    assert -15 <= low <= -4
    assert 4 <= high <= 15


def test_a_share_that_takes_few_values_is_not_taken_for_the_bound():
    [check] = search(compiled("assert (np.random.rand(5) < 0.95).mean() >= 0.8", **NAMES))[1].checks
    assert 0 < check.advice["bound"] < 0.6


def test_a_condition_that_ends_a_loop_is_no_check():
    body = """
        x = random.random()
        while not np.allclose(x, 0, atol=0.01):
            x /= 2
    """
    assert search(compiled(body, **NAMES))[1][:2] == ((), 20)


def test_repeats_show_how_much_of_a_tolerance_varies_at_one_seed():
    errors = itertools.cycle([0.1, 0.4, 0.2])
    test = compiled("assert next(errors) == approx(0, abs=1)", errors=errors, **NAMES)
    [check] = search(test, most=1, repeats=3)[1].checks
    assert (check.worst, check.seeds, check.spread) == (0.4, 1, pytest.approx(0.3))
