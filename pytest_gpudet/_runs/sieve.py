"""Of the values that nobody asked for, drop those that are no results."""

from collections.abc import Iterator, Sequence

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._libraries import problems
from pytest_gpudet._runs.trials import FreshRunner, Halt, Process, Runner, Trial
from pytest_gpudet._values.recorder import Key, Origin, Values


class Sieve:
    """A test's two runners, less the values that it has found to be no results.

    It finds them by experiment, once, when such a value first differs. Then it takes them out of
    the trials that it has handed out too.
    """

    def __init__(self, run: Runner, fresh: FreshRunner, *, has_assertions: bool = True) -> None:
        self._run, self._fresh, self._has_assertions = run, fresh, has_assertions
        self.dropped: set[Key] = set()
        self._sifted: set[int] = set()  # at these seeds

    def run(
        self, conditions: Conditions, reference: Trial | None = None, *, last: bool = False
    ) -> Trial:
        return self._filtered(self._run(conditions, reference, last=last), reference)

    def fresh(
        self, process: Process, runs: Sequence[Conditions], reference: Trial | None = None
    ) -> list[Trial]:
        return [self._filtered(each, reference) for each in self._fresh(process, runs, reference)]

    def _filtered(self, trial: Trial, reference: Trial | None) -> Trial:
        if self.dropped:
            trial.drop(self.dropped)
        if reference is None or (trial.error is None) != (reference.error is None):
            return trial
        a, b = reference.values, trial.values
        if a.keys() != b.keys():
            self.dropped.update(_unpaired(a, b))
        differing = (key for key in a.keys() & b.keys() if a[key].bits != b[key].bits)
        if any(a[key].is_doubtful and key not in self.dropped for key in differing):
            self.sift(reference)
        if self.dropped:
            trial.drop(self.dropped)
            reference.drop(self.dropped)
        return trial

    def sift(self, trial: Trial) -> None:
        seed = trial.conditions.seed
        if seed not in self._sifted and any(each.is_doubtful for each in trial.values.values()):
            from pytest_gpudet._runs.sifting import no_results

            self._sifted.add(seed)
            try:
                self.dropped.update(
                    no_results(self._run, trial, has_assertions=self._has_assertions)
                )
            except Halt:
                raise
            except Exception as error:
                problems.note("tell results from times and scratch memory", error)
            trial.drop(self.dropped)


def _unpaired(a: Values, b: Values) -> Iterator[Key]:
    """The checks that only one run made, as in a loop that waits or in a cached function.

    Those move the numbers of later checks of the same name, which go too if that is all.
    """
    extra = {key for key in a.keys() ^ b.keys() if (a.get(key) or b[key]).origin >= Origin.CHECKED}
    yield from extra
    alike: dict[str, tuple[list[Key], list[Key]]] = {key.name: ([], []) for key in extra}
    for side, values in enumerate((a, b)):
        for key in values:
            if key.name in alike:
                alike[key.name][side].append(key)
    for in_a, in_b in alike.values():
        fewer, more = sorted(([a[x].bits for x in in_a], [b[x].bits for x in in_b]), key=len)
        rest = iter(more)
        if fewer != more[: len(fewer)] and all(each in rest for each in fewer):
            yield from (*in_a, *in_b)
