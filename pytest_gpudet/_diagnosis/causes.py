"""The causes that a failure can be given, each with what it means and how to fix it."""

import enum
from typing import Self


class Cause(enum.StrEnum):
    """A cause of failure. Its value is its public name."""

    meaning: str
    remedy: str

    def __new__(cls, name: str, meaning: str = "", remedy: str = "") -> Self:
        member = str.__new__(cls, name)
        member._value_, member.meaning, member.remedy = name, meaning, remedy
        return member

    ALWAYS_FAILS = (
        "always-fails",
        "It failed at every seed that was tried, so it is not flaky.",
        "Debug it as an ordinary failure.",
    )
    SEED_DEPENDENT = (
        "seed-dependent",
        "It always fails at this seed, and passes at some others.",
        "Look for a bug that only some inputs reach. If a tolerance is too tight instead, "
        "--gpudet-margins suggests a new one.",
    )
    NONDETERMINISTIC = (
        "nondeterministic",
        "The result varies between runs at the same seed.",
        "Look for state or randomness that the seed does not control, such as native code that "
        "reads the clock.",
    )
    ORDER_DEPENDENT = (
        "order-dependent",
        "The test passes alone, and fails after other tests have run.",
        "Make the earlier test restore what it changes, for example with a fixture.",
    )
    UNSEEDED_ENTROPY = (
        "unseeded-entropy",
        "The result depends on random numbers that are not seeded.",
        "Pass a seed to that random number generator.",
    )
    CLOCK = (
        "clock",
        "The result depends on the current time.",
        "Pass the time in as an argument, or keep it out of seeds and results.",
    )
    HIDDEN_STATE = (
        "hidden-state",
        "State such as a generator or a cache carries over from one run to the next.",
        "Reset that state, or create and seed it anew in each run.",
    )
    FIRST_RUN = (
        "first-run",
        "Only the first run in a process differs, so something is initialized on first use.",
        "Initialize it before seeding, for example in a session-scoped fixture, or make sure that "
        "it draws no random numbers.",
    )
    HASH_ORDER = (
        "hash-order",
        "The result depends on hash values, as the iteration order of a set does.",
        "Sort a set before you iterate over it, and do not derive seeds from hash().",
    )
    PROCESS_DEPENDENT = (
        "process-dependent",
        "The result repeats within a process, but differs between processes.",
        "Turn off autotuning such as cudnn.benchmark, and do not depend on process ids or object "
        "addresses.",
    )
    UNINITIALIZED_MEMORY = (
        "uninitialized-memory",
        "The result depends on memory that was allocated but never written.",
        "Write every element before it is read, or allocate with zeros() instead of empty().",
    )
    UNORDERED_SUM = (
        "unordered-sum",
        "Values are accumulated in an order that varies between runs, as with atomic adds.",
        "Accumulate in a fixed order: sort by index, and then reduce each segment.",
    )
    RACE = (
        "race",
        "The result depends on the timing of threads or GPU streams.",
        "Add the missing synchronization, or collect the results in a fixed order.",
    )
    OUT_OF_BOUNDS = (
        "out-of-bounds",
        "A kernel reads or writes outside its allocation.",
        "Check the index against the array's size in the kernel.",
    )
    CUBLAS_WORKSPACE = (
        "cublas-workspace",
        "cuBLAS is not deterministic with its default workspace setting.",
        "Set CUBLAS_WORKSPACE_CONFIG=:4096:8 in the environment before CUDA starts.",
    )
    DEVICE_DEPENDENT = (
        "device-dependent",
        "The result repeats on each device, but differs between devices.",
        "Use the same seed on every device, and look for state that is kept per device.",
    )
    THREAD_COUNT = (
        "thread-count",
        "The result depends on the number of CPU threads.",
        "Reduce in chunks of a fixed size, or set the number of threads explicitly.",
    )
    LISTING_ORDER = (
        "listing-order",
        "The result depends on the order in which the file system lists a directory.",
        "Sort the listing, as in sorted(os.listdir(path)).",
    )
    INCONCLUSIVE = (
        "inconclusive",
        "No cause could be established.",
        "Allow more reruns with --gpudet-rerun, or more time with --gpudet-budget.",
    )
