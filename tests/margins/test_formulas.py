"""Each kind of check has a margin of 1 just where the real function begins to fail."""

import cmath
import math
import unittest
import warnings

import numpy as np
import pytest

from pytest_gpudet._margins.margin import BEYOND
from tests.margins.bench import compiled, search

NAMES = {"np": np, "T": np.testing, "math": math, "cmath": cmath, "pytest": pytest}
NAMES |= {"approx": pytest.approx, "case": unittest.TestCase(), "v": np.array([1.0, -4.0])}
# In each, `s` is the share of the tolerance that is used.
CHECKS = {
    "numpy": """
        T.assert_allclose(v * (1 + s * 1e-7), v)
        T.assert_allclose([4 + s * 3], [4], rtol=0.5, atol=1)
        T.assert_allclose(np.float32(2 + s), 2, 0.5)
        T.assert_allclose([1j + s * 1e-3], [1j], 0, 1e-3)
        T.assert_allclose(np.ma.array([s, 9], mask=[0, 1]), 0, atol=1)
        T.assert_allclose([np.nan, np.inf, s], [np.nan, np.inf, 0], atol=1)
        T.assert_allclose(np.r_[np.zeros(99_999), s], 0, atol=1)
        T.assert_almost_equal(s * 1.5e-7, 0)
        T.assert_array_almost_equal([v + s * 1.5e-6], [v])
        T.assert_approx_equal(300 + s, 300, significant=3)
        T.assert_array_almost_equal_nulp(v * (1 + s * 1000 * 2.0**-52), v, 1000)
        T.assert_array_max_ulp(np.float32(1 + s * 1000 * 2.0**-23), np.float32(1), 1000)
        T.assert_array_less(abs(v) * s, 4)
        assert np.allclose(s * 1e-8, 0)
        assert np.isclose(v * (1 + s * 1e-5), v, atol=0).all()
        assert np.allclose(v + s * abs(v), v, rtol=0, atol=abs(v))
        assert (abs(v) * s < 4).all()
        T.assert_(np.all(s * v >= -4))
        assert not np.any(abs(v) * s > 4)
    """,
    "pytest": """
        assert 2 + s * 2e-6 == approx(2)
        assert approx(0) == s * 1e-12
        assert 1e9 + s == approx(1e9, abs=1)
        assert 4 + 2 * s == approx(4, rel=0.5, abs=1)
        assert v * (1 + s * 1e-6) == approx(v)
        assert [1, 2 + s] == approx([1, 2], abs=1)
        assert {"b": s, "a": 5} == approx({"a": 5, "b": 0}, abs=1)
        assert ["a", s] == ["a", approx(0, abs=1)]
        case.assertEqual(s, approx(0, abs=1))
    """,
    "math": """
        assert math.isclose(1 - s * 0.5, 1, rel_tol=0.5)
        assert math.isclose(1, 1 - s * 0.5, rel_tol=0.5, abs_tol=0.25)
        assert cmath.isclose(1j, 1j + s * 1e-9)
        from math import isclose as near; assert near(s, 0, abs_tol=1)
        case.assertAlmostEqual(s * 5e-8, 0)
        case.assertAlmostEqual(s * 5e-3, 0, 2)
        case.assertAlmostEqual(s, 0, delta=1)
        case.assertLess(s, 1)
        case.assertGreaterEqual(2, 2 * s)
        case.assertTrue(s < 1)
        case.assertFalse(s > 1)
        assert 3 * s < 3
        assert 1 >= s, "too large"
        assert 2 / s > 2
        assert -s > -1
        assert -1 / s < -1
        assert 0 <= s < 1
        assert all(x * s < 2 for x in (1, 2))
        if s > 1: raise AssertionError
    """,
    "pandas": """
        P.assert_series_equal(lib.Series(v * (1 + s * 1e-5)), lib.Series(v))
        P.assert_series_equal(lib.Series([1.0]), lib.Series([1 - s / 2]), rtol=0.5, atol=0.3)
        P.assert_frame_equal(*(lib.DataFrame({"a": ["x"], "b": [x * 1e-8]}) for x in (s, 0)))
        P.assert_extension_array_equal(lib.array([s, None]), lib.array([1e-9, None]), atol=1)
        P.assert_series_equal(lib.Series([1j + s]), lib.Series([1j]), atol=1)
        P.assert_frame_equal(*(lib.DataFrame([x * 1e-8j]) for x in (s, 0)), check_exact=False)
        assert (lib.Series(abs(v) * s) < 4).all()
    """,
    "torch": """
        P.assert_close(lib.tensor([s * 1e-5]), lib.zeros(1))
        P.assert_close(*({"a": [lib.tensor(x * 1e-7).double()]} for x in (s, 0)))
        P.assert_close(lib.tensor([s * 1e-5]).bfloat16(), lib.zeros(1).bfloat16())
        P.assert_close(4 + 3 * s, 4.0, rtol=0.5, atol=1)
        P.assert_close(np.float32(s * 1e-7), np.float32(0))
        P.assert_close([np.complex64(s * 1e-7j)], [0j])
        P.assert_close(np.float32([s * 1e-5]), np.float32([0]))
        P.assert_close(np.array(s * 1e-5, "float32"), np.array(0, "float32"))
        assert lib.allclose(lib.tensor(s * 1e-8), lib.tensor(0.0))
        assert lib.tensor(4 + 3 * s, requires_grad=True).allclose(lib.tensor(4.0), 0.5, atol=1)
        assert lib.isclose(lib.tensor([s]), lib.zeros(1), atol=1).all()
        assert lib.tensor([s]).isclose(lib.zeros(1), atol=1).all()
        assert ((lib.tensor([s]) - 0).abs() > 1).sum() == 0
        wrong = (lib.tensor([s]) - 0).abs() > 1; assert not wrong.any()
        assert lib.tensor([s], requires_grad=True).max() < 1
    """,
    "jax.numpy": """
        assert lib.allclose(lib.array([s]), 0, atol=1)
        T.assert_array_max_ulp(lib.float32(1 + s * 1000 * 2.0**-23), lib.float32(1), 1000)
        T.assert_array_max_ulp(*(lib.array([1 + x * 100 / 1024], "float16") for x in (s, 0)), 100)
        T.assert_array_almost_equal_nulp(lib.float16(1 + s * 100 / 1024), lib.float16(1), 100)
    """,
}


@pytest.mark.parametrize("library", CHECKS)
def test_a_margin_is_the_share_of_the_functions_own_tolerance(library):
    module = pytest.importorskip(library)
    names = NAMES | {"lib": module, "P": getattr(module, "testing", None)}
    for line in map(str.strip, CHECKS[library].strip().splitlines()):
        for share in (0.9, 1.1):
            findings, margins = search(compiled(line, s=share, **names), most=1)
            assert findings.failed == (share > 1), line
            assert margins.checks[0].worst == pytest.approx(share, rel=0.01), line


@pytest.mark.parametrize(
    "body",
    [
        "assert not np.allclose(v, -v)",
        "assert 1.0 != approx(2.0)",
        "assert not 1.0 == approx(2.0)",
        "case.assertNotAlmostEqual(1, 2)",
        "with pytest.raises(AssertionError): T.assert_allclose(v, -v)",
        "with pytest.raises(AssertionError): T.assert_allclose(np.ones((3, 1)), np.zeros(3))",
        "assert 3.0 < 2.0 or True",
        "assert len(v[v < 2]) == 2",
        "assert v[0] > 0",
        "if v.shape[0] < 2: raise AssertionError",
        "assert 1 <= v.ndim <= 3 and np.int64(2) < 3",
        "case.assertLessEqual(len(v), 2)",
        "assert (1, 'b') < (2, 'a') and 'a' < 'b'",
        "T.assert_allclose([], [])",
        "T.assert_allclose([np.nan, -np.inf], [np.nan, -np.inf])",
        "assert 1.0 < math.inf",
        "assert math.isclose(1, 2, abs_tol=math.inf)",
    ],
)
def test_what_cannot_fail_by_a_tolerance_has_no_margin(body):
    findings, margins = search(compiled(body, **NAMES), most=2)
    assert not findings.failed
    assert margins.checks == ()


def test_pandas_compares_complex_numbers_exactly_by_default():
    pandas = pytest.importorskip("pandas")
    test = compiled("P.assert_frame_equal(x, x + 1e-9)", P=pandas.testing, x=pandas.DataFrame([1j]))
    findings, margins = search(test, most=1)
    assert findings.failed
    assert margins.checks == ()


def test_a_count_that_follows_the_seed_has_a_margin():
    test = compiled("assert (np.random.random(100) < 0.5).sum() < 100", **NAMES)
    assert 0.5 < search(test, most=20)[1].checks[0].worst < 0.8


def test_a_tolerance_of_zero_gives_a_number_that_json_can_hold():
    for body, worst in (
        ("T.assert_allclose([0.0, 2.0], [0.0, 2.0], 0, 0)", 0),
        ("T.assert_allclose([0.0, 3.0], [0.0, 2.0], rtol=1)", 0.5),
        ("T.assert_allclose([1e-20], [0.0])", BEYOND),
        ("T.assert_allclose(1e-20, 0.0)", BEYOND),
    ):
        assert search(compiled(body, **NAMES), most=1)[1].checks[0].worst == worst


def test_a_helper_that_also_serves_an_expected_failure_keeps_its_margin():
    test = compiled(
        """
        def check(x): T.assert_allclose(x, 0, atol=1)
        check(0.5)
        with pytest.raises(AssertionError):
            check(7)
        """,
        **NAMES,
    )
    assert [(x.where, x.worst) for x in search(test, most=1)[1].checks] == [
        ("/project/lib.py:2", 0.5)
    ]


def test_measuring_warns_of_nothing_and_runs_none_of_the_users_code():
    class Counted:
        calls = 0

        def __array__(self, dtype=None, copy=None):
            Counted.calls += 1
            return np.zeros(2)

    body = """
        with np.errstate(all="raise"):
            assert (np.array([1e-300, 0, 1]) <= np.array([1e300, 0, 2])).all()
            assert np.allclose([0.0, 1.0], [0.0, 1.5], rtol=1, atol=0)
        assert np.allclose(given, 0)
    """
    with warnings.catch_warnings(action="error"):
        findings, margins = search(compiled(body, given=Counted(), **NAMES), most=1)
    assert not findings.failed
    assert Counted.calls == 1
    assert len(margins.checks) == 2
    assert margins.unread == ("/project/lib.py:5",)
