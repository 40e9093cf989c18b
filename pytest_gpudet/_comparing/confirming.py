"""Put the place of a difference to the test, by calling a function again with one array changed."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from pytest_gpudet._comparing import attention
from pytest_gpudet._comparing.calls import Call, overall
from pytest_gpudet._comparing.comparison import Comparison
from pytest_gpudet._comparing.locating import inputs, rows, weights
from pytest_gpudet._comparing.locating.findings import Finding, lines_of
from pytest_gpudet._comparing.locating.frontier import Search
from pytest_gpudet._comparing.locating.placing import is_lone_gradient
from pytest_gpudet._comparing.parting import Parting
from pytest_gpudet._comparing.repairs import Repairs
from pytest_gpudet._comparing.skipping import cured_by_skipping
from pytest_gpudet._libraries.sketches import NO_KEY
from pytest_gpudet._recording.graph import Graph
from pytest_gpudet._values.limits import CLOSE

_MOST_TRIED = 3  # places
_CURED = "The results agree once this run is given the other run's values."


class Confirming:
    def __init__(self, here: Call, there: Call, again: Callable[..., Call | None]) -> None:
        self._calls, self._again = [here, there], again

    def placed(self, found: Parting, comparison: Comparison) -> Parting:
        if (search := comparison.search) is None or not comparison.findings:
            return found
        if placed := self._by_weights(found, comparison, search):
            return placed
        if comparison.findings[0].reason:  # so it is not one op's, which an experiment could alter
            return found
        calls, placed = self._calls, self._by_values(found, comparison, search)
        if placed.is_confirmed or not (finding := cured_by_skipping(calls, self._again, search)):
            return placed
        applies_input = any(comparison.here.site_of(x).place == placed.shows for x in finding.here)
        if applies_input and placed.place.stack and not finding.there:
            return placed  # where a wrong mask is made says more than where it is applied
        placed = comparison.placed(found, finding)
        return replace(placed, is_confirmed=not placed.lines)

    def _by_weights(self, found: Parting, comparison: Comparison, search: Search) -> Parting | None:
        """Blames the weights that differ under one name, if they are the whole difference."""
        unequal = weights.differing(search)
        groups = filter(None, dict.fromkeys([weights.altered(unequal), unequal]))
        if not (blamed := next(filter(self._is_cured_with, groups), None)):
            return None
        first = blamed[0]
        return replace(
            comparison.placed(found, Finding(first.readers[:1], first.readers[1:])),
            on=first.name,
            why=weights.why(search, first),
            is_confirmed=True,
            remarks=(*weights.remarks(blamed), _CURED),
        )

    def _is_cured_with(self, chosen: Sequence[weights.Weight]) -> bool:
        """Both calls are steered, since a router must choose by the weights that it is given."""
        (here, there), names = self._calls, {each.name for each in chosen}
        if (given := self._again(there, wanted_weights=names, steers=True)) is None:
            return False
        taken = self._again(here, given_weights=given.plan.weights, steers=True)
        if taken is None or taken.exact.keys() != given.exact.keys():
            return False
        return overall(taken.exact, given.exact) < CLOSE * overall(here.exact, there.exact)

    def _by_values(self, found: Parting, comparison: Comparison, search: Search) -> Parting:
        for side, node in islice(search.detaches(), _MOST_TRIED):
            if self._is_cured_without(side, node):
                finding = Finding((node,), ())
                placed = comparison.placed(found, finding.swapped() if side else finding)
                return replace(placed, is_confirmed=True)
        for _ in range(_MOST_TRIED):
            if not self._is_padding(search, search.findings[0]):
                break
            search.excuse(search.findings[0])
        if explanation := attention.explained(self._calls, self._again, search):
            found = replace(found, remarks=(*found.remarks, explanation.sentence))
            if explanation.finding:
                return comparison.placed(found, explanation.finding)
        return self._by_repairs(found, comparison, search)

    def _by_repairs(self, found: Parting, comparison: Comparison, search: Search) -> Parting:
        finding = search.findings[0]
        if inputs.is_same_code(search, finding):
            return comparison.placed(found, self._of_either_input(search))
        if search.has_several_lines(finding):
            comparison = self._opened(search) or comparison
            search = comparison.search or search
            finding = search.findings[0]
        if search.has_several_lines(finding):
            with np.errstate(all="ignore"):
                repaired = Repairs(self._calls, self._again, search).narrowed(finding)
            if repaired:
                placed = comparison.placed(found, repaired)
                is_open = placed.lines or finding.is_cut or repaired.input is not None
                is_open = is_open or is_lone_gradient(repaired, comparison.here, comparison.there)
                return replace(placed, is_confirmed=not is_open)
            return comparison.placed(found, inputs.guessed(search, search.likeliest(finding)))
        for finding in (
            x for x in search.findings[:_MOST_TRIED] if not search.has_several_lines(x)
        ):
            is_first = finding is search.findings[0]
            if (is_cured := self._is_cured_by(finding, is_first=is_first)) is None and is_first:
                return comparison.placed(found, inputs.guessed(search, finding))
            if is_cured:
                return comparison.placed(found, finding)
        return replace(comparison.placed(found, search.findings[0]), is_confirmed=False)

    def _opened(self, search: Search) -> Comparison | None:
        """Compares again, with the values that the stretch's fused ops compute on their way."""
        calls = []
        for call, nodes in zip(self._calls, search.fused(search.findings[0]), strict=True):
            places = {call.graph.site_of(each).place for each in nodes}
            calls.append(self._again(call, opens=places.__contains__) if places else call)
        here, there = calls
        if here is None or there is None:
            return None
        if not (found := Comparison(here.graph, there.graph)).findings:
            return None
        self._calls = [here, there]
        return found

    def _is_cured_by(self, finding: Finding, *, is_first: bool) -> bool | None:
        """Gives one run the other's value. They must then agree, or next differ on the same line.

        Returns None if that cannot be tried.
        """
        if finding.ends is None or finding.is_cut:
            return None
        sides = list(zip(self._calls, finding.ends, strict=True))
        (taker, node), (giver, source) = sides if finding.here else sides[::-1]
        is_op = taker.graph.site_of(node).role in ("op", "kernel", "copy")
        if not is_op or taker.graph.size[node] != giver.graph.size[source]:
            return None
        if len({"complex" in call.graph.detail_of(x).dtype for call, x in sides}) > 1:
            return None
        given = self._again(giver, wanted={source})
        if given is None or source not in given.plan.values:
            return None
        if (taken := self._again(taker, given={node: given.plan.values[source]})) is None:
            return None
        graphs = (taken.graph, given.graph) if finding.here else (given.graph, taken.graph)
        after = Comparison(*graphs)
        if not after.findings:
            return None if after.parting is None or after.parting.is_incomplete else True
        lines = lines_of(finding, self._calls[0].graph, self._calls[1].graph)
        count = _MOST_TRIED if is_first else 1  # or an earlier change on another line remains
        later = (each for each in after.findings[:count] if each.ends != finding.ends)
        return any(lines_of(each, *graphs) == lines for each in later)

    def _is_cured_without(self, side: int, node: int) -> bool:
        """Tells whether the runs agree once a `detach` does nothing."""
        call = self._calls[side]
        if (again := self._again(call, attaches=call.graph.site_of(node).place.where)) is None:
            return False
        after = Comparison(again.graph, self._calls[not side].graph)
        return after.parting is not None and after.parting.verdict in ("same", "rounding")

    def _is_padding(self, search: Search, finding: Finding) -> bool:
        """Tells whether the rows that differ after a change can be altered without any effect."""
        ends = finding.shows or finding.ends
        if ends is None or not finding.is_cut or search.is_certain(finding):
            return False
        side = min((0, 1), key=lambda each: len(self._calls[each].graph))
        call, node, table = self._calls[side], ends[side], (search.a, search.b)[side].rows
        if not table.shared[node] or not table.missing[node]:
            return False
        graph = next(self._scrambled(call, {node: table.is_missing(node)}), None)
        results = [each.node for each in call.graph.outputs if each.node is not None]
        return graph is not None and np.array_equal(graph.exact[results], call.graph.exact[results])

    def _of_either_input(self, search: Search) -> Finding:
        """Prefers an input that the user's own code makes, in whichever run that is."""
        found = self._of_input(search, self._calls[1])
        if found.input is None and not (found.shows and inputs.is_own(search.a, found.here[-1])):
            other = self._of_input(search.swapped(), self._calls[0])
            if other.shows and inputs.is_own(search.b, other.here[-1]):
                return other.swapped()._replace(here=())
        return found

    def _of_input(self, search: Search, other_call: Call) -> Finding:
        """Blames an input that lacks rows which each wrong row needs, or else the mask.

        It alters those rows in the other run, and sees which rows of the output move there.
        """
        finding = search.findings[0]
        if (guess := inputs.guessed(search, finding)) != finding or finding.ends is None:
            return guess
        here, there = search.a.graph, search.b.graph
        (node, end), lacking = finding.ends, {}
        pairs = inputs.data(search, finding) if here.size[node] < there.size[end] else []
        tried = {x[1]: x for x in pairs if inputs.may_lack_rows(search, finding, x[0])}
        for other, pair in tried.items():
            own = np.concatenate([here.rows_of(x) for x, y in pairs if y == other])
            keys = there.rows_of(other)
            if (is_absent := ~np.isin(keys, own) & (keys != NO_KEY)).any():
                lacking[pair] = is_absent
        altered = self._scrambled(other_call, {y: x for (_, y), x in lacking.items()}, last=end)
        is_wrong = search.b.rows.is_missing(end)
        for pair in lacking:
            if (after := next(altered, None)) is None:
                return finding
            if is_wrong.any() and (after.rows_of(end) != there.rows_of(end))[is_wrong].all():
                return inputs.blamed(search, finding, pair)
        return inputs.blamed(search, finding, inputs.selector(search, finding))

    def _scrambled(
        self, call: Call, flags: Mapping[int, Any], last: float = math.inf
    ) -> Iterator[Graph]:
        """Yields the run with some rows of each node in turn replaced, for as long as it can."""
        first = self._again(call, wanted=set(flags), last=max(flags)) if flags else None
        for node, is_chosen in flags.items():
            if (
                first is None
                or node not in first.plan.values
                or not rows.is_complete(call.graph, node)
            ):
                return
            value = first.plan.values[node].reshape(rows.count(call.graph, node), -1).copy()
            value[is_chosen] *= np.random.default_rng(0).uniform(0.5, 1.5, value[is_chosen].shape)
            if (again := self._again(call, given={node: value}, last=last)) is None:
                return
            yield again.graph
