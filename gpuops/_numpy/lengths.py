"""Sequences of different lengths in NumPy."""

import numpy as np

from gpuops._arrays import Array


def put_lengths(lengths: Array) -> Array:
    return lengths


def copy_sequences(target: Array, source: Array, lengths: Array, reverse: bool) -> None:
    target[...] = 0
    step, row = np.nonzero(np.arange(len(source))[:, None] < lengths)
    target[step, row] = source[lengths[row] - 1 - step if reverse else step, row]
