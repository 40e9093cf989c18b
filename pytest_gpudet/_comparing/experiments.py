"""Settle what one call of two functions leaves open, by calling them again with one thing changed.

The first calls are the user's own, and are only watched. Each experiment is a field of `Plan`.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import compress

from pytest_gpudet._comparing.calls import Call, Reruns, distances, overall
from pytest_gpudet._comparing.comparison import Comparison
from pytest_gpudet._comparing.compiled import of_compiled
from pytest_gpudet._comparing.confirming import Confirming
from pytest_gpudet._comparing.judging.casts import rearranged
from pytest_gpudet._comparing.locating import placing
from pytest_gpudet._comparing.locating.findings import lines_of
from pytest_gpudet._comparing.parting import Parting
from pytest_gpudet._comparing.prepared import has_given_rows
from pytest_gpudet._comparing.ranks.team import Team
from pytest_gpudet._libraries.nodes import deepest_line
from pytest_gpudet._libraries.problems import contained
from pytest_gpudet._patching.callers import Place, call_for_user
from pytest_gpudet._recording.graph import ERROR, Graph
from pytest_gpudet._values.limits import CLOSE, MARGIN

_PREPARED = (
    "one function is given rows that the other computes, as in a cache that was filled beforehand, "
    "and their rounding could explain the difference. Compute them within that function"
)


class Experiments:
    def __init__(self, here: Call, there: Call, rewind: Callable[[], object], team: Team) -> None:
        """`rewind` puts the generators where they were before the first calls."""
        self._here, self._there, self._rewind, self._team = here, there, rewind, team
        self._reruns = Reruns(here, there, rewind, team.again)
        self._again = self._reruns.again

    def settled(self, fails: Callable[[Parting], bool]) -> Parting:
        """Returns the verdict. Its explanation is put to the test only if it `fails`."""
        if self._here.plan.has_finer_inputs:
            again = self._again(self._there, other_inputs=self._here.plan.inputs)
            self._there = again or self._there
        comparison = Comparison(self._here.graph, self._there.graph)
        found = comparison.parting or Parting("same")
        if found.verdict == "same" or found.is_incomplete:
            return found
        if found.exact_distance is None:
            comparison, found = self._rounded_alike() or (comparison, found)
        if not (_agree_exactly(found) or found.loses_digits):
            comparison, found = self._cast_alike(found) or (comparison, found)
        if self._reads_prepared_rows(found):
            return replace(found, verdict="undecided", doubt=_PREPARED, is_confirmed=False)
        has_escapes = self._here.plan.has_escapes or self._there.plan.has_escapes
        if has_escapes and not (_agree_exactly(found) or comparison.was_misled):
            comparison, found = self._steered(found) or (comparison, found)
        if found.verdict == "differs" and not found.loses_digits and comparison.may_be_noise:
            comparison, found = self._nudged(comparison) or (comparison, found)
        if found.verdict == "undecided" and comparison.unmeasured:
            comparison, found = self._narrowed(comparison) or (comparison, found)
        if not fails(found):
            return found
        if found.loses_digits or found.verdict == "rounding":
            return self._cured(found, comparison)
        if found.verdict == "differs":
            with contained("confirm the place of the difference"):
                return self._confirmed(found, comparison)
        return found

    def _confirmed(self, found: Parting, comparison: Comparison) -> Parting:
        """If a first call ran other ops than later ones, the experiments start from a second."""
        first = Confirming(self._here, self._there, self._again).placed(found, comparison)
        if not (shifted := self._reruns.shifted):
            return first
        calls = self._there, self._here
        there, here = (self._again(x) if x.function in shifted else x for x in calls)
        if here is None or there is None:
            return first
        second = Comparison(here.graph, there.graph)
        if _first_lines(second) != _first_lines(comparison):  # the change is in what was cached
            return first
        return Confirming(here, there, self._again).placed(found, second)

    def _rounded_alike(self) -> tuple[Comparison, Parting] | None:
        """Takes the weights that one function casts as its inputs, if the other is given them."""
        calls = []
        for call, other in (self._here, self._there), (self._there, self._here):
            digests = _cast_beforehand(call.graph, other.graph)
            calls.append(self._again(call, rounds=digests) if digests else call)
        here, there = calls
        if here is None or there is None or (here is self._here and there is self._there):
            return None
        comparison = Comparison(here.graph, there.graph)
        if comparison.parting is None or comparison.parting.verdict == "same":
            return None
        self._here, self._there = here, there
        return comparison, comparison.parting

    def _cast_alike(self, first: Parting) -> tuple[Comparison, Parting] | None:
        """Rounds the weights of one function, if the other has them cast and rearranged."""
        calls = [self._here, self._there]
        casts = [rearranged(x.plan.inputs, y.plan.inputs) for x, y in (calls, calls[::-1])]
        side = not casts[0]
        if not casts[side] or (again := self._again(calls[side], casts=casts[side])) is None:
            return None
        calls[side] = again
        comparison = Comparison(calls[0].graph, calls[1].graph)
        if (found := comparison.parting) is None or found.exact_distance is None:
            return None
        self._here, self._there = calls
        return comparison, replace(found, errors=first.errors)

    def _reads_prepared_rows(self, found: Parting) -> bool:
        """Tells whether a difference may be only the rounding of what was computed beforehand."""
        if found.verdict != "differs" or found.loses_digits or not found.exact_distance:
            return False
        if found.exact_distance > MARGIN * max(x or 0.0 for x in found.errors or (0.0,)):
            return False
        calls = self._here, self._there
        return has_given_rows(*calls, self._again) or has_given_rows(*calls[::-1], self._again)

    def _steered(self, first: Parting) -> tuple[Comparison, Parting] | None:
        """Lets the exact values make every choice and every Python number, in both functions."""
        there, here = self._again(self._there, steers=True), self._again(self._here, steers=True)
        if here is None or there is None:
            return None
        comparison = Comparison(here.graph, there.graph)
        found = comparison.parting or Parting("same")
        if first.has_same_bits and found.verdict != "differs":
            return comparison, Parting("same", resolution=0.0, compared=first.compared)
        if found.verdict == "same":
            found = replace(found, verdict="rounding", exact_distance=0.0, resolution=CLOSE)
        if found.verdict == "rounding" and first.loses_digits:
            return None
        if found.verdict == "rounding" and (
            tie := placing.tie(self._here.graph, self._there.graph)
        ):
            found = replace(found, remarks=(*found.remarks, f"Rounding decided a near tie {tie}."))
        found = replace(
            found,
            result=first.result,
            has_same_bits=first.has_same_bits,
            result_distance=first.result_distance,
            largest_distance=first.largest_distance,
            errors=(overall(self._here.real, here.exact), overall(self._there.real, there.exact)),
        )
        self._here, self._there = here, there
        return comparison, found

    def _nudged(self, first: Comparison) -> tuple[Comparison, Parting] | None:
        """Measures how far rounding can move results that have no exact value, by perturbing it."""
        spreads: dict[str, list[float]] = {}
        for call in self._here, self._there:
            if (again := self._again(call, nudges=True)) is None:
                return None
            for name, apart in distances(call.exact, again.exact).items():
                spreads.setdefault(name, []).append(apart if apart < math.inf else 0.0)
        if all(MARGIN**2 * max(spreads.get(x.pair.name, [0.0])) <= x.limit for x in first.judged):
            return None
        comparison = Comparison(self._here.graph, self._there.graph, spreads=spreads)
        return None if comparison.parting is None else (comparison, comparison.parting)

    def _narrowed(self, first: Comparison) -> tuple[Comparison, Parting] | None:
        """Measures what the more precise function would lose in the other's precision.

        Code whose ops are not seen cannot be rounded, so it is perturbed in its own precision.
        """

        @cache
        def errors(is_here: bool, **changes: object) -> dict[str, float]:
            call = self._there if is_here else self._here
            # A result that moves anyway, as when an input was changed, would excuse any loss.
            control = self._again(call, steers=False)
            if control is None or overall(call.exact, control.exact) > CLOSE:
                return {}
            again = self._again(call, steers=False, **changes)
            return {} if again is None else distances(call.exact, again.exact)

        gains = {}
        for each in first.unmeasured:
            if each.shows_formula:
                moved, unit = errors(each.is_here, narrowed=each.unit), each.unit
            else:
                last_place = 2 * each.other_unit  # a rounding errs by half of that
                moved, unit = errors(each.is_here, nudges=True), last_place
            if each.name in moved:
                gains[each.name] = moved[each.name] / unit
        if not gains:
            return None
        graphs = self._here.graph, self._there.graph
        comparison = Comparison(*graphs, spreads=first.spreads, gains=gains)
        return None if comparison.parting is None else (comparison, comparison.parting)

    def _cured(self, found: Parting, comparison: Comparison) -> Parting:
        """Reruns the less accurate function as if its costliest lines had a wider dtype."""
        call = self._here if comparison.lossier is self._here.graph else self._there
        lines, own = found.costly_lines or (), overall(call.real, call.exact)
        errors: list[float] = []
        while len(errors) < len(lines) and not (errors and errors[-1] < own / MARGIN**2):
            again = self._again(call, widened=partial(_is_among, lines[: len(errors) + 1]))
            if again is None:
                return found
            errors.append(overall(again.exact, call.exact))
        if not errors or not errors[-1] < own / 2:
            return found
        which = "that line" if len(lines) == 1 else "these lines"
        if len(errors) < len(lines):
            which = "the first line" if len(errors) == 1 else f"the first {len(errors)} lines"
        cure = f"With {which} in a wider dtype, the error falls from {own:.2g} to {errors[-1]:.2g}."
        return replace(found, cure=cure)

    def compiled(self, eager: Parting) -> tuple[Parting, object, object]:
        """A trace runs compiled code eagerly, so only further calls show what that code gives.

        Each result must then be about as near its exact value as the eager result is.
        """
        calls, results = (self._there, self._here), []
        for call in calls:
            self._rewind()
            results.append(call_for_user(call.function, ()))
        theirs, mine = map(self._team.outputs_of, results)
        found = Parting("same", resolution=0.0, compared=len(mine))
        if [each[:4] for each in mine] != [each[:4] for each in theirs]:
            found = of_compiled(eager, (mine, self._here.graph), (theirs, self._there.graph))
        return found, results[0], results[1]


def _agree_exactly(found: Parting) -> bool:
    return found.exact_distance is not None and found.exact_distance <= CLOSE


def _cast_beforehand(graph: Graph, other: Graph) -> set[int]:
    """Returns the digests of the casts whose results the other run has as exact values.

    The casts beside those count too, since the other run may have their results in shards.
    """
    has_error = other.measures.any(1)
    rounded = set(compress(other.digest, has_error))
    given = set(compress(other.digest, ~has_error))
    is_cast = graph.has_role("copy") & (graph.measures[:, ERROR] > 0)
    casts = [x for x in compress(range(len(graph)), is_cast) if graph.digest[x] not in rounded]
    shared = (x for x in casts if graph.digest[x] in given and graph.size[x] > 1)
    places = {graph.site_of(each).place for each in shared}
    return {graph.digest[each] for each in casts if graph.site_of(each).place in places}


def _first_lines(comparison: Comparison) -> object:
    return [lines_of(each, comparison.here, comparison.there) for each in comparison.findings[:1]]


def _is_among(lines: tuple[str, ...], place: Place) -> bool:
    return deepest_line(place) in lines
