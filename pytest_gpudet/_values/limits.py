"""Every number that the verdict depends on, and how they combine into a tolerance."""

from pytest_gpudet._libraries.sketches import significand_bits

CLOSE = 1e-6
"""Exact results agree within this. Constants that were written or made in float32 leave 1e-7."""

FLOAT64 = 2.0**-48
"""The noise of an exact value: float64's rounding, with five bits to spare for long sums."""

MARGIN = 4
"""A distance may exceed a measured error this many times, which chance alone hardly ever does."""

FEW = 16
"""The error of an array with fewer elements varies by chance, so it gets the margin twice."""

UNSEEN_LOSS = 0.25
"""The share of its digits that code with no exact value may lose inside a line or a kernel."""

FAULTY_LOSS = 0.5
"""The share of its digits that one op, or one running sum, must lose for that to be a fault."""

GROWTH = 100
"""The most that one and the same op is expected to magnify a difference in its inputs."""

MASK = 1000
"""An array this much larger than one that went into it hides that one, as a mask of -1e9 does."""

BLIND = 0.1
"""A comparison that could not have seen a change of this size is undecided."""


def unit(dtype: str) -> float:
    """Returns the largest relative error of one rounding, or 0 for a type that does not round."""
    return 2.0**-bits if (bits := significand_bits(dtype)) else 0.0


def margin(size: int) -> int:
    return MARGIN if size >= FEW else MARGIN**2


def tolerance(noise: float, error: float, size: int) -> float:
    """Returns the relative distance that rounding explains between two arrays' exact values.

    `noise` is the unit of the coarsest rounding that is left in them, and `error` is how far that
    was measured to move them.
    """
    return max(float(noise ** (1 - UNSEEN_LOSS)), margin(size) * max(noise, error))
