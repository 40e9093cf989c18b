"""The causes that a failure can be given, each with its remedy."""

import enum
from typing import Self


class Cause(enum.StrEnum):
    """A cause of failure. Its value is its public name."""

    remedy: str

    def __new__(cls, name: str, remedy: str = "") -> Self:
        member = str.__new__(cls, name)
        member._value_, member.remedy = name, remedy
        return member

    ALWAYS_FAILS = "always-fails", "Its seed plays no part. Debug it as any other failure."
    SEED_DEPENDENT = (
        "seed-dependent",
        "Some inputs break it: they reach a bug, or a tolerance is too tight.",
    )
    NONDETERMINISTIC = "nondeterministic", "Something other than the seed reaches the result."
    ORDER_DEPENDENT = (
        "order-dependent",
        "Have the earlier test put back what it changes, best with a fixture.",
    )
    UNSEEDED_ENTROPY = (
        "unseeded-entropy",
        "Give that generator a seed. In a test, gpudet.seed is one.",
    )
    CLOCK = "clock", "Pass the time in, or keep it out of seeds and results."
    HIDDEN_STATE = (
        "hidden-state",
        "A generator or cache outlives the seeding. Reset it, or use a seeded one.",
    )
    FIRST_RUN = (
        "first-run",
        "Something is set up on first use. Do that before seeding, or draw nothing in it.",
    )
    HASH_ORDER = "hash-order", "Sort the set before using its order, and keep hash() out of seeds."
    PROCESS_DEPENDENT = (
        "process-dependent",
        "Usually autotuning or addresses. Fix the choice, or sort by a real key.",
    )
    UNINITIALIZED_MEMORY = (
        "uninitialized-memory",
        "It reads memory that it never wrote. Write all of it, or use zeros.",
    )
    UNORDERED_SUM = (
        "unordered-sum",
        "Usually float atomics. Sum in a fixed order: sort, then reduce by segment.",
    )
    RACE = "race", "Add the missing wait, barrier or lock."
    OUT_OF_BOUNDS = "out-of-bounds", "Check the index against the array's size, in the kernel."
    CUBLAS_WORKSPACE = "cublas-workspace", "Set CUBLAS_WORKSPACE_CONFIG=:4096:8 before CUDA starts."
    DEVICE_DEPENDENT = (
        "device-dependent",
        "Seed every device alike, and look for state that is kept for each device.",
    )
    THREAD_COUNT = "thread-count", "Reduce in chunks of a fixed size, or fix the number of threads."
    LISTING_ORDER = "listing-order", "Sort the folder's listing."
    INCONCLUSIVE = "inconclusive", "Allow more reruns, or more time with --gpudet-budget."
