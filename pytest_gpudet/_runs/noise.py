"""Drop the unrecorded values that are not results, such as timings and scratch memory."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._libraries import problems
from pytest_gpudet._runs.trials import FreshRunner, Halt, Process, Runner, Trial
from pytest_gpudet._values.recorder import Key, Leaf, Origin, Values
from pytest_gpudet._values.training.steps import first_difference

if TYPE_CHECKING:
    from pytest_gpudet._runs.noise_experiments import NoiseExperiments

_LEFT_OVER = "a loop leaves it from whichever iteration comes last, and nothing reads it afterwards"
_UNPAIRED = "only some runs have it, as with a check in a polling loop or a cached function"


class NoiseFilter:
    """Wraps a test's two runners, and drops timings and scratch memory from their trials.

    It identifies those by experiment, when such a value first differs. It then also removes them
    from the trials that it has already returned.
    """

    def __init__(
        self,
        run: Runner,
        fresh: FreshRunner,
        aside: Callable[[str], AbstractContextManager[object]] = nullcontext,
        *,
        audits: bool = False,
    ) -> None:
        """`aside` gives a context for its experiments, which do not count as planned runs."""
        self._runner, self._fresh, self._aside, self._audits = run, fresh, aside, audits
        self._patience = 0.0  # by the slowest run before any simulated clock
        self._has_simulated = False
        self._not_times: set[Key] = set()
        self._not_leftovers: set[Key] = set()
        self.dropped: dict[Key, str] = {}  # each with the reason
        self._results: set[Key] = set()  # those that were examined and kept, at the present seed
        self._has_failed = False  # other seeds then only give a rate, so `_results` holds for all
        self._experiments: tuple[int, NoiseExperiments] | None = None

    def run(
        self, conditions: Conditions, reference: Trial | None = None, *, last: bool = False
    ) -> Trial:
        return self.filtered(self._run(conditions, reference, last=last), reference)

    def _run(
        self, conditions: Conditions, reference: Trial | None = None, *, last: bool = False
    ) -> Trial:
        """A rate limiter may store a simulated time, and make each later run wait for it."""
        self._has_simulated |= conditions.clock_start is not None
        if self._has_simulated:
            conditions = conditions._replace(longest_sleep=self._patience)
        trial = self._runner(conditions, reference, last=last)
        trial.conditions = trial.conditions._replace(longest_sleep=0)
        if not self._has_simulated:
            self._patience = max(self._patience, trial.patience)
        return trial

    def fresh(
        self, process: Process, runs: Sequence[Conditions], reference: Trial | None = None
    ) -> list[Trial]:
        return [self.filtered(each, reference) for each in self._fresh(process, runs, reference)]

    def filtered(self, trial: Trial, reference: Trial | None) -> Trial:
        if self.dropped:
            trial.drop(self.dropped)
        if reference is None or (trial.error is None) != (reference.error is None):
            return trial
        a, b = reference.values, trial.values
        if a.keys() != b.keys() and not (trial.skipped or reference.skipped):
            for key in _unpaired(a, b):
                self.dropped.setdefault(key, _UNPAIRED)
        differing = {key: x for key, x in b.items() if key in a and a[key].bits != x.bits}
        if differing and first_difference(a, b) is None:  # a step that differs settles it
            self._examine(reference, differing, trial.process)
            self._find_times(reference, trial, [x for x in differing if x not in self.dropped])
            self._find_leftovers(reference, trial, [x for x in differing if x not in self.dropped])
        if self.dropped:
            trial.drop(self.dropped)
            reference.drop(self.dropped)
        return trial

    def _find_times(self, reference: Trial, trial: Trial, keys: list[Key]) -> None:
        """In an audit, drop the values that tell the time in any unit or format."""
        if not trial.conditions.clock_lags_for:
            if not self._audits or self._has_failed or trial.conditions.clock_shift is not None:
                return
            keys = [key for key in keys if key not in self._not_times]
            self._not_times.update(keys)
        if keys := [key for key in keys if reference.values[key].is_doubtful]:
            from pytest_gpudet._runs.lag import find_times

            with self._aside("to identify values that tell the time"):
                self.dropped |= find_times(self._run, reference, trial, keys)

    def _find_leftovers(self, reference: Trial, trial: Trial, keys: list[Key]) -> None:
        """Drop a loop's variables, if the runs differ only in the order of its iterations."""
        leaves = [reference.values[key] for key in keys]
        is_held = all(each.origin is Origin.HELD for each in leaves)
        if not is_held or self._not_leftovers.issuperset(keys):
            return
        self._not_leftovers.update(keys)
        from pytest_gpudet._tracing.temporaries import is_temporary

        names = (re.split(r"[^\w:]", key.name)[0].rpartition(":")[2] for key in keys)
        if not all(map(is_temporary, names, lines := [each.where for each in leaves])):
            return

        def values_taken(like: Trial) -> Counter[str] | None:
            """Pinning entropy shows whether any is read, in which case chance may be at work."""
            given = like.conditions._replace(entropy=0).using(replaced_at=frozenset(lines))
            if like.process is None:
                watched = self._run(given, reference)
            else:
                [watched] = self._fresh(like.process, [given], reference)
            if watched.observed is None or watched.sites.get("entropy"):
                return None
            return watched.observed.replaced

        ends = {each.values[key].digest for key in keys for each in (reference, trial)}
        with self._aside("to identify what a loop leaves in its variables"):
            taken = values_taken(reference)
            if taken and ends <= taken.keys() and values_taken(trial) == taken:
                self.dropped |= dict.fromkeys(keys, _LEFT_OVER)

    def examine_all(self, trial: Trial) -> None:
        """Examine each of a trial's values, though no other run has differed in it."""
        self._has_failed = True
        self._examine(trial, dict.fromkeys(trial.values))
        trial.drop(self.dropped)

    def _examine(
        self, trial: Trial, others: Mapping[Key, Leaf | None], process: Process | None = None
    ) -> None:
        """Drop the values that prove to be noise. `others` has each as `process` gave it."""
        doubtful = [x for x in others if trial.values[x].is_doubtful and x not in self.dropped]
        if not doubtful:
            return
        if self._experiments is None or self._experiments[0] != trial.conditions.seed:
            from pytest_gpudet._runs.noise_experiments import NoiseExperiments

            self._experiments = (
                trial.conditions.seed,
                NoiseExperiments(self._run, self._fresh, trial),
            )
            self._results = self._results if self._has_failed else set()
        try:
            with self._aside("to identify timings and scratch memory"):
                for key in (each for each in doubtful if each not in self._results):
                    if why := self._experiments[1].why_no_result(key, others[key], process):
                        self.dropped[key] = why
                    elif others[key] is not None:
                        self._results.add(key)
        except Halt:
            raise
        except Exception as error:
            problems.note("identify timings and scratch memory", error)


def _unpaired(a: Values, b: Values) -> Iterator[Key]:
    """Find the checks that only one run made, as in a polling loop or a cached function.

    They renumber later checks of the same name, which are dropped too if nothing else differs.
    """
    unasked = Origin.CHECKED, Origin.HELD
    extra = {key for key in a.keys() ^ b.keys() if (a.get(key) or b[key]).origin in unasked}
    in_a, in_b = _lengths(a), _lengths(b)
    resized = {name for name in in_a.keys() & in_b.keys() if in_a[name] != in_b[name]}
    extra = {key for key in extra if _without_indices(key) not in resized}
    yield from sorted(extra)
    alike: dict[str, tuple[list[Key], list[Key]]] = {key.name: ([], []) for key in sorted(extra)}
    for side, values in enumerate((a, b)):
        for key in values:
            if key.name in alike:
                alike[key.name][side].append(key)
    for one, other in alike.values():
        fewer, more = sorted(([a[x].bits for x in one], [b[x].bits for x in other]), key=len)
        rest = iter(more)
        if fewer != more[: len(fewer)] and all(each in rest for each in fewer):
            yield from (*one, *other)


def _lengths(values: Values) -> Counter[str]:
    """Count the entries of each list that the test holds. Another length is another result."""
    return Counter(_without_indices(key) for key, x in values.items() if x.origin is Origin.HELD)


def _without_indices(key: Key) -> str:
    return re.sub(r"\[\d+\]", "[]", key.name)
