"""Find the earlier tests, or the imports of other test modules, that a failure depends on."""

import functools

from pytest_gpudet._devices import environment
from pytest_gpudet._diagnosis.causes import Cause
from pytest_gpudet._diagnosis.diagnosis import Recipe
from pytest_gpudet._diagnosis.evidence import Fact
from pytest_gpudet._diagnosis.lab import Conclusion, Lab
from pytest_gpudet._diagnosis.probes import After
from pytest_gpudet._diagnosis.subsets import Numbers, smallest
from pytest_gpudet._runs.trials import Trial


def order_dependent(lab: Lab) -> Conclusion | None:
    """Test whether it passes alone in a fresh process, and fails after some earlier tests."""
    findings, modules = lab.findings, lab.subject.modules
    history = [*modules, *lab.subject.history]
    if not history:
        return None
    runs = [trial.conditions for trial in lab.alone()]
    latest: dict[Numbers, Trial] = {}  # by the earlier tests' places in the history

    def is_as_here(trials: list[Trial]) -> bool:
        if findings.last.process:
            return trials[0].result == findings.first.result
        return any(trial.fails(trials[0]) for trial in trials)

    def as_here(tests: Numbers) -> bool:
        """Whether, after these tests, a fresh process behaves as this one did."""
        process = lab.process(before=[history[index] for index in tests])
        trials = lab.fresh(process, runs) if tests or latest else lab.alone()
        latest[tests] = trials[0]
        return is_as_here(trials)

    remembered, everything = functools.cache(as_here), tuple(range(len(history)))
    if remembered(()):
        return None
    groups = everything[len(modules) :], everything[: len(modules)], everything
    if (suspects := next(filter(remembered, groups), None)) is None:
        # A polluting test may depend on importing a library, which a fork has already done.
        started = lab.process(before=history, parent=None)
        if not (lab.forks and is_as_here(lab.fresh(started, runs))):
            return None
        lab.stop_forking()
        return order_dependent(lab)
    needed = smallest(suspects, remembered)
    times = 2 if len(suspects) >= 16 else 4  # a long search has been its own control
    if any(as_here(()) or not as_here(needed) for _ in range(times - 1)):
        return None

    before, alone, after = [history[index] for index in needed], latest[()], latest[needed]
    shared = alone.settings.keys() & after.settings
    changes = environment.changes(alone.settings, after.settings, shared)
    evidence = [
        Fact.PASSES_ALONE(times=times),
        *((Fact.EARLIER_IMPORT if x in modules else Fact.EARLIER_TEST)(name=x) for x in before),
        *(Fact.LEFT_CHANGED(change=change) for change in changes),
    ]
    recipe = Recipe(repeats=len(runs), process=lab.process(before=before))
    found = Conclusion(Cause.ORDER_DEPENDENT, evidence, recipe=recipe, earlier_test=before[-1])
    return found._replace(probe=After(tuple(before)))


def only_here(lab: Lab) -> Conclusion | None:
    """Test whether a consistent failure shows only in this process, unlike `always-fails`."""
    if lab.varies or any(each.error for trials in lab.fresh_controls() for each in trials):
        return None
    return Conclusion(Cause.NONDETERMINISTIC, [Fact.ONLY_HERE()])
