"""Seeds derived from seeds. The numbers are part of the public interface: never change them."""

import os

import xxhash

MAX_SEED = 2**32 - 1


def fresh_seed() -> int:
    return int.from_bytes(os.urandom(4), "little")


def derive(seed: int, name: str) -> int:
    """Return the seed for `name`: the low 32 bits of its XXH3-64, keyed with `seed`."""
    return xxhash.xxh3_64_intdigest(name.encode("utf-8", "surrogatepass"), seed) & MAX_SEED


def nth_seed(seed: int, n: int) -> int:
    """Return the nth seed after `seed`. The step is odd, so the sequence visits every seed once."""
    return (seed + n * (derive(seed, "step") | 1)) & MAX_SEED


def hash_seed(seed: int, n: int) -> int:
    """Return PYTHONHASHSEED for the nth fresh process. It is never 0, which turns the salt off."""
    return derive(seed, f"hash seed {n}") or 1


def check_seed(seed: object) -> int:
    if isinstance(seed, bool) or not hasattr(seed, "__index__"):
        raise TypeError(f"seed must be an integer from 0 to 2**32 - 1, got {seed!r}")
    number: int = seed.__index__()
    if not 0 <= number <= MAX_SEED:
        raise ValueError(f"seed must be from 0 to 2**32 - 1, got {number}")
    return number
