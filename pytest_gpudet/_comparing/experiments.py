"""Settle what one call of two functions leaves open, by calling them again with one thing changed.

The first calls are the user's own, and are only watched. Each experiment is a field of `Plan`.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from pytest_gpudet._comparing.calls import Call, distances, overall
from pytest_gpudet._comparing.comparison import Comparison
from pytest_gpudet._comparing.compiled import of_compiled
from pytest_gpudet._comparing.locating import placing
from pytest_gpudet._comparing.locating.frontier import Finding, lines_of
from pytest_gpudet._comparing.parting import Parting
from pytest_gpudet._comparing.ranks.team import Team
from pytest_gpudet._libraries.nodes import Plan, deepest_line
from pytest_gpudet._patching.callers import Place, call_for_user
from pytest_gpudet._values.limits import CLOSE, MARGIN

_MOST_TRIED = 3  # places, each of which takes two more calls


class Experiments:
    def __init__(self, here: Call, there: Call, rewind: Callable[[], object], team: Team) -> None:
        """`rewind` puts the generators where they were before the first calls."""
        self._here, self._there, self._rewind, self._team = here, there, rewind, team
        # Another rank may decide otherwise, and would then wait for this one.
        self._may_repeat = not (here.plan.has_collectives or there.plan.has_collectives)

    def settled(self, fails: Callable[[Parting], bool]) -> Parting:
        """Returns the verdict. Its explanation is put to the test only if it `fails`."""
        if self._here.plan.has_finer_inputs:
            again = self._again(self._there, other_inputs=self._here.plan.inputs)
            self._there = again or self._there
        comparison = Comparison(self._here.graph, self._there.graph)
        found = comparison.parting or Parting("same")
        if found.verdict == "same" or found.is_incomplete:
            return found
        is_settled = found.exact_distance is not None and found.exact_distance <= CLOSE
        if not is_settled and (self._here.plan.has_escapes or self._there.plan.has_escapes):
            comparison, found = self._steered(found) or (comparison, found)
        if found.verdict == "differs" and not found.loses_digits and comparison.may_be_noise:
            comparison, found = self._nudged(comparison) or (comparison, found)
        if not fails(found):
            return found
        if found.loses_digits or found.verdict == "rounding":
            return self._cured(found, comparison)
        return self._confirmed(found, comparison) if found.verdict == "differs" else found

    def _again(self, call: Call, **changes: Any) -> Call | None:
        """Returns None if the function cannot be repeated, as one that trains a model cannot."""
        if not self._may_repeat:
            return None
        self._rewind()
        plan = Plan(is_at_hand=True, other_inputs=call.plan.other_inputs, steers=call.plan.steers)
        try:
            again = self._team.again(call, replace(plan, **changes))
            self._may_repeat = _begins_alike(again, call)
        except Exception:  # it may have used something up
            self._may_repeat = False
        return again if self._may_repeat else None

    def _steered(self, first: Parting) -> tuple[Comparison, Parting] | None:
        """Lets the exact values make every choice and every Python number, in both functions."""
        there, here = self._again(self._there, steers=True), self._again(self._here, steers=True)
        if here is None or there is None:
            return None
        comparison = Comparison(here.graph, there.graph)
        found = comparison.parting or Parting("same")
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
            result_distance=first.result_distance,
            largest_distance=first.largest_distance,
            errors=(overall(self._here.real, here.exact), overall(self._there.real, there.exact)),
        )
        self._here, self._there = here, there
        return comparison, found

    def _nudged(self, first: Comparison) -> tuple[Comparison, Parting] | None:
        """Measures how far rounding can move results that have no exact value, by perturbing it."""
        spreads: dict[str, float] = {}
        for call in self._here, self._there:
            if (again := self._again(call, nudges=True)) is None:
                return None
            for name, apart in distances(call.exact, again.exact).items():
                spreads[name] = max(spreads.get(name, 0.0), apart if apart < math.inf else 0.0)
        if all(MARGIN**2 * spreads.get(each.pair.name, 0.0) <= each.limit for each in first.judged):
            return None
        comparison = Comparison(self._here.graph, self._there.graph, spreads=spreads)
        return None if comparison.parting is None else (comparison, comparison.parting)

    def _confirmed(self, found: Parting, comparison: Comparison) -> Parting:
        """Tries the likeliest places in turn, by giving each the other run's value."""
        lines = partial(lines_of, here=self._here.graph, there=self._there.graph)
        for number, finding in enumerate(comparison.findings[:_MOST_TRIED]):
            if max(map(len, lines(finding))) > 1:
                return (
                    replace(found, is_confirmed=False) if number else self._opened(found, finding)
                )
            if (is_cured := self._is_cured_by(finding)) is None:
                return replace(found, is_confirmed=False) if number else found
            if is_cured:  # which any wrong input of an op would be, wherever it came from
                first = next(x for x in comparison.findings if lines(x) == lines(finding))
                placed = comparison.placed(found, first)
                return replace(placed, is_confirmed=finding.input is None, remarks=found.remarks)
        return replace(found, is_confirmed=False) if comparison.findings else found

    def _is_cured_by(self, finding: Finding) -> bool | None:
        """The runs must then agree, or next differ on the same line. None if it cannot be tried."""
        if finding.ends is None:
            return None
        sides = list(zip((self._here, self._there), finding.ends, strict=True))
        (taker, node), (giver, source) = sides if finding.here else sides[::-1]
        is_op = taker.graph.site_of(node).role in ("op", "kernel", "copy")
        if not is_op or taker.graph.size[node] != giver.graph.size[source]:
            return None
        given = self._again(giver, wanted={source})
        if given is None or source not in given.plan.values:
            return None
        if (taken := self._again(taker, given={node: given.plan.values[source]})) is None:
            return None
        graphs = (taken.graph, given.graph) if finding.here else (given.graph, taken.graph)
        after = Comparison(*graphs)
        if (
            after.parting is None
            or after.parting.verdict != "differs"
            or after.parting.loses_digits
        ):
            return True
        lines = lines_of(finding, self._here.graph, self._there.graph)
        later = (each for each in after.findings[:_MOST_TRIED] if each.ends != finding.ends)
        return any(lines_of(each, *graphs) == lines for each in later)

    def _opened(self, found: Parting, finding: Finding) -> Parting:
        """Where a formula of several lines stands for a fused op, looks at that op's parts too."""
        graphs = []
        for call, nodes in (self._here, finding.here), (self._there, finding.there):
            places = {call.graph.site_of(each).place for each in nodes}
            again = self._again(call, opens=places.__contains__) if len(places) == 1 else None
            graphs.append((again or call).graph)
        if graphs[0] is self._here.graph and graphs[1] is self._there.graph:
            return found
        opened = Comparison(*graphs).parting
        if opened is None or opened.verdict != "differs":
            return found
        return replace(found, place=opened.place, other=opened.other, why=opened.why, on=opened.on)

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


def _begins_alike(again: Call, first: Call) -> bool:
    """Tells whether a call read what the first did. A steered or nudged one makes other data."""
    roles = ("weight",) if again.plan.steers or again.plan.nudges else ("weight", "given")
    graph = again.graph
    given = (graph.digest[n] for n in range(len(graph)) if graph.site_of(n).role in roles)
    return set(given) <= set(first.graph.digest)


def _is_among(lines: tuple[str, ...], place: Place) -> bool:
    return deepest_line(place) in lines
