"""A fault in real SciPy code."""

import scipy.stats

from tests.faults import fault


@fault("unseeded-entropy")
def test_a_halton_sequence_without_a_seed(gpudet, fixed):
    sampler = scipy.stats.qmc.Halton(2, seed=gpudet.seed if fixed else None)  # culprit
    return sampler.random(4)
