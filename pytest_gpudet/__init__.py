"""Find out why GPU and numerical code does not give the same bits twice.

PYTEST_DONT_REWRITE
"""

from typing import TYPE_CHECKING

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
from pytest_gpudet._libraries.custom import RandomSource

if TYPE_CHECKING:
    from pytest_gpudet._harness.config.marker import deterministic
else:

    def __getattr__(name: str) -> object:
        """Import the marker on first use, so that a program's processes do not load pytest."""
        if name != "deterministic":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from pytest_gpudet._harness.config.marker import deterministic

        return deterministic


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
