"""Prove that GPU tests give the same bits, and find the cause when they don't.

PYTEST_DONT_REWRITE
"""

from pytest_gpudet import _no_rewrite  # noqa: F401
from pytest_gpudet._assertions import (
    assert_batch_invariant,
    assert_equivalent,
    assert_no_draws,
    assert_respects_seed,
    assert_same_bits,
    record,
    seeded,
)
from pytest_gpudet._harness.config.marker import deterministic
from pytest_gpudet._libraries.custom import RandomSource

__all__ = [
    "RandomSource",
    "assert_batch_invariant",
    "assert_equivalent",
    "assert_no_draws",
    "assert_respects_seed",
    "assert_same_bits",
    "deterministic",
    "record",
    "seeded",
]
