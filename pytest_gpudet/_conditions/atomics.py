"""Choose the order that ops on the CPU take, where a GPU would leave it open."""

from collections import Counter

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._libraries.ops import Emulation
from pytest_gpudet._values.run import Run


def emulation(given: Conditions, run: Run) -> Emulation | None:
    """Return this run's order, if it is to have one.

    As on a GPU, the same conditions give another order each time, so that the experiments see a
    test that varies. Unlike there, a new process goes through the same orders again.
    """
    if given.atomics is None:
        return None
    made = run.memo.setdefault(Emulation, Counter())
    made[given.seed, given.atomics] += 1
    return Emulation((given.seed, given.atomics, made[given.seed, given.atomics] - 1))
