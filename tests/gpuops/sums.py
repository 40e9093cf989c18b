"""Inputs for the tests of the sums, on the CPU and on GPUs."""

import itertools

import numpy as np


def scattered(shape, pairs, dtype, spread=0):
    """Seeded `(x, index, values)`, over `2 * spread` binades, with some negative indices."""
    rng = np.random.default_rng(4)

    def numbers(*shape):
        scale = 2.0 ** rng.integers(-spread, spread + 1, shape)
        return (rng.standard_normal(shape) * scale).astype(dtype)

    index = rng.integers(-shape[0], shape[0], pairs)
    return numbers(*shape), index, numbers(pairs, *shape[1:])


def as_rows(sums, dtype):
    """`(x, index, values)` that add up each list of terms in a row of its own."""
    index = np.repeat(np.arange(len(sums)), [len(terms) - 1 for terms in sums])
    values = [term for terms in sums for term in terms[1:]]
    return np.array([terms[0] for terms in sums], dtype), index, np.array(values, dtype)


def hard_sums(dtype):
    """Lists of terms with special values, ties, overflow, cancellation and long carries."""
    limits, rng = np.finfo(dtype), np.random.default_rng(5)
    big, tiny, eps = float(limits.max), float(limits.smallest_subnormal), float(limits.eps)
    half_ulp_of_big = 2.0 ** (limits.maxexp - limits.nmant - 2)
    sizes = [0.0, tiny, float(limits.tiny), 1.0, half_ulp_of_big, big, np.inf]
    edges = [*sizes, *(-size for size in sizes), np.nan]
    sums = [list(terms) for terms in itertools.combinations_with_replacement(edges, 3)]
    # Ties, and ties broken by a bit at every distance, at every place within a digit.
    for scale, odd, sign in itertools.product(2.0 ** np.arange(33), (0, eps), (1, -1)):
        tie = [sign * scale * (1 + odd), sign * scale * eps / 2]
        nudges = scale * eps * 2.0 ** -rng.integers(2, 100, 2) * [1, -1]
        sums += [tie, *([*tie, nudge] for nudge in nudges)]
    # Full digits, in as many terms as one thread takes, and in more.
    for count, term in itertools.product((256, 257, 600), (4 - 2 * eps, -big, tiny, -0.0)):
        sums.append([term] * count)
    sums += [[1.0] * 300 + rest for rest in ([np.inf], [np.nan], [-np.inf, np.inf], [-300.0])]
    for count in 1, 20, 200:
        terms = np.frombuffer(rng.bytes(count * limits.bits // 8), dtype)
        terms = terms[np.isfinite(terms)].tolist()
        sums += [[0.0, *terms], [tiny, *terms, *(-term for term in terms)]]
    return sums


def special_columns(dtype, length):
    """Columns of -0, of subnormals, and with an overflow, infinities or a NaN part-way."""
    limits = np.finfo(dtype)
    x = np.random.default_rng(6).standard_normal((length, 5)).astype(dtype)
    x[:, 0] = -0.0
    x[:, 1] *= limits.tiny / 256
    x[length // 3 : length // 2, 2] = limits.max / 40
    x[length // 3, 3], x[-40, 3] = np.inf, -np.inf
    x[length // 2, 4] = np.nan
    return x
