"""Judge the files that a program writes by other means than the functions that save arrays.

A log has times, ids and memory readings in it, so a file that differs is no failure by itself.
"""

from pytest_gpudet._command.runner import ProgramRunner
from pytest_gpudet._harness.runners.case import Case
from pytest_gpudet._runs.noise import NoiseFilter
from pytest_gpudet._values import secrets
from pytest_gpudet._values.recorder import Origin

_CONTROLS = 3  # runs at the first seed, since a rounded duration may repeat by chance
_VARIES = "its bytes differ between runs. If it holds results, pass them to pytest_gpudet.record"


def follow_seed(case: Case, program: ProgramRunner, noise: NoiseFilter) -> list[str]:
    """Return the files that each seed has changed, and that one seed gives again.

    If the program also trains, saves or records, those are its results, and a file may be a plot.
    """
    first, runs = program.first, dict(program.written).values()
    if first is None or not first.unseeded:
        return []
    if any(leaf.origin is not Origin.HELD for leaf in first.trial.values.values()):
        return []
    names = [x for x in first.written if len({each.get(x) for each in runs}) == len(runs) > 1]
    with case.aside("to see whether its files follow the seed"):
        for _ in range(_CONTROLS):
            if names:
                noise.run(first.trial.conditions, first.trial)
                names = [x for x in names if program.written[-1][1].get(x) == first.written[x]]
    return names


def varying(program: ProgramRunner) -> dict[str, str]:
    """Return the files that differ between runs, each with why it is left out.

    In a program that takes steps, only the first run closes the files that it leaves open.
    """
    first, *later = (files for _, files in program.written)
    runs = later if program.first and program.first.steps else [first, *later]
    common = (x for x in first if all(x in each for each in later))
    names = (x for x in common if len({each[x] for each in runs}) > 1)
    return {secrets.redact(name, secrets.hidden()): _VARIES for name in names}
