"""A test that fails in every run varies only if what it failed over does."""

import unittest

import numpy as np
import pytest

from pytest_gpudet._values.frames import digest_of_operands

RNG = np.random.default_rng(0)


def same(a, b):
    if (a != b).any():
        raise ValueError(a - b)


def fail(way):
    x = RNG.random(8)
    match way:
        case "shape":
            assert RNG.random(8).shape == (3,)
        case "rows":
            assert x.shape[0] > 9
        case "length":
            assert len(x.tolist()) == 3
        case "dtype":
            assert x.dtype == np.float32
        case "kind":
            assert isinstance(x, list)
        case "unittest":
            unittest.TestCase().assertEqual(x.shape, (3,))  # noqa: PT009
        case "typo":
            x.reshap(2, 4)
        case "broadcast":
            x + np.ones(3)
        case "equal":
            assert np.array_equal(RNG.random(8), RNG.random(8))
        case "either":
            assert x.shape == (3,) or x.sum() == RNG.random(8).sum()
        case "sizes":
            assert len(range(RNG.integers(2**30))) == -1
        case "raised":
            same(x, RNG.random(8))


def varies(way):
    digests = set()
    for _ in range(2):
        with pytest.raises((AssertionError, AttributeError, ValueError)) as raised:
            fail(way)
        digests.add(digest_of_operands(raised.value))
    return len(digests) > 1


def test_only_the_numbers_that_were_checked_count():
    plain = ["shape", "rows", "length", "dtype", "kind", "unittest", "typo", "broadcast"]
    varying = ["equal", "either", "sizes", "raised"]
    assert list(filter(varies, plain + varying)) == varying


def test_a_plain_bug_on_unseeded_data_always_fails(project):
    project.write("""
        import numpy as np
        def sample(): return np.random.default_rng().normal(size=8)
        def test_plain(): assert sample().shape == (3,)
        def test_varies(): assert np.array_equal(sample(), sample())
    """)
    tests = project.run("--gpudet-diagnose").expect(1).tests
    assert [(each["cause"], each["culprit"]) for each in tests.values()] == [
        ("always-fails", None),
        ("unseeded-entropy", "test_it.py:2"),
    ]
