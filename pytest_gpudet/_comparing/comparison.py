"""Compare two runs: take the verdict from their results, and the place from their graphs."""

import gc
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import compress

from pytest_gpudet._comparing import curves, loops, pieces, results, resumes
from pytest_gpudet._comparing.changes import SURE, Change, Way
from pytest_gpudet._comparing.explaining import Finding, explained, place_of, traced_back
from pytest_gpudet._comparing.extras import Extras
from pytest_gpudet._comparing.graph import NO_DIGEST, Graph
from pytest_gpudet._comparing.index import NONE
from pytest_gpudet._comparing.matching import Matching
from pytest_gpudet._comparing.parting import Parting
from pytest_gpudet._comparing.reasons import why
from pytest_gpudet._comparing.results import Pair
from pytest_gpudet._comparing.rounding import BLURRED, Rounding


def parting_of(here: Graph, there: Graph, *, is_training: bool = False) -> Parting | None:
    """Returns None if the runs have no result in common.

    `is_training`: the runs are whole tests or programs, whose parameters count among the results.
    """
    was_collecting = gc.isenabled()
    gc.disable()  # it would go through millions of numbers again and again, and free none
    try:
        return _Runs(here, there, is_training).parting()
    finally:
        if was_collecting:
            gc.enable()


class _Runs:
    def __init__(self, here: Graph, there: Graph, is_training: bool) -> None:
        looped = loops.with_turns_as_steps(here, there) if is_training else None
        here, there = looped or (here, there)
        self.here, self.there, self._is_training = here, there, is_training
        self._has_optimizer = looped is None  # or else the steps are the turns of a line
        self._join = join = resumes.join_of(here, there)
        # The steps that each run's trace lacks at its start.
        skipped = join.whole_step - join.step if join else 0
        self._offsets = (skipped, 0) if join and join.resumed is here else (0, skipped)
        self._remarks: list[str] = []
        self._mismatch: str | None = None  # what differs beside the results' numbers

    @cached_property
    def _roundings(self) -> tuple[Rounding, Rounding]:
        return Rounding(self.here), Rounding(self.there)

    @cached_property
    def _forward(self) -> Matching:
        return Matching(*self._roundings, skew=self._offsets[0] - self._offsets[1])

    @cached_property
    def _reversed(self) -> Matching:
        return Matching(*self._roundings[::-1], skew=self._offsets[1] - self._offsets[0])

    @cached_property
    def _backward(self) -> Matching | None:
        """The matching from the other side, if that has nodes which this one lacks."""
        forward = self._forward
        if not self._offsets[1] and all(forward.claimed[each] for each in forward.index.kin):
            return None
        return None if self._offsets[0] else self._reversed  # its first steps have no twins

    def parting(self) -> Parting | None:
        pairs = self._results()
        if not pairs and not self._mismatch:
            return None
        unequal = [each for each in pairs if not each.is_same]
        if not unequal and not self._mismatch:
            return Parting("same", compared=len(pairs), remarks=tuple(self._remarks))
        changed = [each for each in unequal if not self._is_rounding(each)]
        extra = None
        if unequal and not changed:
            changed, extra = self._hidden_extra(unequal)
        found = Parting("differs" if changed or self._mismatch else "rounding", compared=len(pairs))
        if shown := changed or unequal:
            worst = max(shown, key=lambda x: x.distance if x.distance == x.distance else math.inf)
            apart = worst.distance if math.isfinite(worst.distance) else None
            found = replace(found, result=worst.name, result_distance=apart)
            if not worst.has_one_shape:
                shapes = (list(side.output.shape) for side in worst)
                self._mismatch = "{} has the shape {}, and had {}".format(worst.name, *shapes)
            found = replace(found, curve=curves.curve(self._forward, self._offsets[0]))
            found = replace(found, axis="step" if curves.is_by_step(self._forward) else "op")
        if found.verdict == "rounding":
            finding = self._first_bit(unequal)
            self._remarks += filter(None, [curves.growth(found.curve, found.axis), self._blur()])
        else:
            finding = extra or self._change(changed)
        if finding is not None:
            found = self._placed(found, finding)
        elif changed and pieces.is_in_pieces(self._forward):
            self._remarks.append(
                "One run works in other pieces, so few of their arrays have twins."
            )
            found = replace(found, is_explained=True)
        if self._join and found.verdict == "differs":
            found = self._with_resume(found, finding, self._join)
        if not self._has_optimizer:
            found = replace(found, step=None)
        if self._mismatch and found.why:
            self._remarks.insert(0, f"{self._mismatch[0].upper()}{self._mismatch[1:]}.")
        return replace(found, why=found.why or self._mismatch, remarks=tuple(self._remarks))

    def _results(self) -> list[Pair]:
        here, there, (mine, theirs) = self.here, self.there, self._offsets
        counts = len(here.updates) + mine, len(there.updates) + theirs
        has_steps = self._is_training and bool(here.updates and there.updates)
        pairs, alone = results.named(here, there, has_parameters=has_steps and self._has_optimizer)
        is_cut = here.is_cut_short or there.is_cut_short
        if mine or theirs:
            self._remarks.append(f"The resumed run joins the other at step {mine or theirs:,}.")
        if not self._has_optimizer:
            [name] = here.updates[0].after
            self._remarks.append(f"With no optimizer to count, each change of {name} is a step.")
        if has_steps and (mine or theirs or is_cut):
            is_whole = counts[0] == counts[1] and not is_cut
            pairs = results.of_whole_run(pairs, here, there, self._offsets) if is_whole else []
        elif is_cut:
            pairs = self._frontier()
        elif has_steps and counts[0] != counts[1]:
            self._mismatch = "this run took {:,} optimizer steps, and the other {:,}".format(
                *counts
            )
            pairs = []
        elif alone:
            self._mismatch = f"only one of the runs has the result {alone[0]}"
        if has_steps:
            last = min(counts)
            latest = {here.updates[n - mine].optimizer: n for n in range(max(mine, theirs), last)}
            for step in latest.values():
                when = f" after step {step:,}"
                pairs += results.parameters(here, there, step - mine, step - theirs, when)
        if is_cut:
            self._remarks.append("A run ended early, so they are compared as far as both go.")
        return pairs

    def _frontier(self) -> list[Pair]:
        """Stands in for the results of a run that was cut short: its last nodes that have twins."""
        is_here = len(self.here) <= len(self.there)
        matching = self._forward if is_here else self._reversed
        a, b, pairs = matching.a.graph, matching.b.graph, []
        for node in range(len(a) - 1, -1, -1):
            if matching.twin[node] != NONE and a.size[node] > 1 and a.digest[node] != NO_DIGEST:
                twin = node if matching.is_exact[node] else matching.twin[node]
                other = results.side_at(a if matching.is_exact[node] else b, "", twin)
                pair = Pair(results.side_at(a, "the last array", node), other)
                pairs.append(pair if is_here or pair.is_same else pair.swapped())
                if len(pairs) == 8:
                    break
        return pairs

    def _is_rounding(self, pair: Pair) -> bool:
        if self._offsets[1]:
            return pair.swapped().is_rounding(self._reversed)
        if not pair.is_rounding(self._forward):
            return False
        return self._backward is None or pair.swapped().is_rounding(self._backward)

    def _hidden_extra(self, unequal: list[Pair]) -> tuple[list[Pair], Finding | None]:
        """Finds an op of one run alone, and the results in which its effect passes for rounding."""
        for matching in filter(None, (None if self._offsets[1] else self._forward, self._backward)):
            extras, is_forward = Extras(matching), matching.a.graph is self.here
            sides = (each if is_forward else each.swapped() for each in unequal)
            changes = [extras.change_of(each.here.node, each.there.node) for each in sides]
            if any(changes):
                found = traced_back(matching, min(filter(None, changes)))
                return list(compress(unequal, changes)), found if is_forward else found.swapped()
        return [], None

    def _change(self, changed: list[Pair]) -> Finding | None:
        """Finds the earliest change that reaches a result, from whichever side shows it best."""
        if not changed:
            return None
        found = [] if self._offsets[1] else _findings(self._forward, changed)
        if self._backward is not None:
            swapped = [each.swapped() for each in changed]
            found += [each.swapped() for each in _findings(self._backward, swapped)]
        found = [each for each in found if each.here or each.there]
        reached = self._ancestors(changed)
        found += [Finding((x,), (y,), Way.ARGUMENT, math.nan) for x, y in self._spread(reached)]
        if pieces.is_in_pieces(self._forward):
            changes = (x for x in self._forward.changes.values() if x.node in reached)
            sure = [traced_back(self._forward, x) for x in changes if x.way is Way.WEIGHT]
            sure += [each for each in found if each.way in SURE or self._is_between_twins(each)]
            sure += pieces.sure_changes(self.here, self.there)
            return min(sure, key=self._rank, default=None)
        found = [each for each in found if not self._is_closed(each)] or found
        best = min(found, key=self._rank, default=None)
        return best and (self._escaped_draw(best) or best)

    def _is_closed(self, finding: Finding) -> bool:
        """Tells whether the runs met again after a change."""
        sides = (self._forward, finding.here), (self._backward, finding.there)
        return any(x is not None and nodes and x.is_closed[nodes[-1]] for x, nodes in sides)

    def _is_between_twins(self, finding: Finding) -> bool:
        """Tells whether a change is one step, on arrays that neither run has in pieces."""
        sides = (self._forward, finding.here), (self._backward or self._reversed, finding.there)
        return not self._is_closed(finding) and all(
            len(nodes) == 1 and pieces.is_whole(matching, *nodes)
            for matching, nodes in sides
            if nodes
        )

    def _rank(self, finding: Finding) -> tuple[object, ...]:
        if finding.here:
            position = finding.here[-1]
        else:  # what this run has of the inputs of the other's op
            twins = self._backward.twin if self._backward else [NONE] * len(self.there)
            position = max((twins[x] for x in self.there.inputs(finding.there[0])), default=0)
        return position, finding.way is Way.DISTANCE, len(finding.here) + len(finding.there)

    def _escaped_draw(self, finding: Finding) -> Finding | None:
        """Finds a draw that chose the data, whose numbers went through Python to get there."""
        if finding.way is not Way.DISTANCE or not finding.here:
            return None
        node, graph = finding.here[-1], self.here
        if finding.input is None and graph.site_of(finding.here[0]).role != "given":
            return None
        step = graph.step_of(node)
        used = set(graph.edges)
        draws = [
            each
            for each in self._forward.changes.values()
            if each.way is Way.DRAW and each.node < node and each.node not in used
            if graph.step_of(each.node) == step
        ]
        return traced_back(self._forward, draws[-1]) if draws else None

    def _spread(self, reached: set[int]) -> Iterator[tuple[int, int]]:
        """Yields the ops that make another size of the same arrays, as a wrong broadcast does."""
        matching, kin = self._forward, self._forward.index.kin

        def call(side: Rounding, node: int, inputs: Iterable[int]) -> object:
            return side.call(node), *inputs, *side.graph.views_of(node)

        theirs = {
            call(matching.b, node, (kin[each] for each in inputs)): node
            for node in range(len(self.there))
            if not matching.has_near_twin(node) and len(inputs := self.there.inputs(node)) > 1
        }
        for node in reached:
            inputs = self.here.inputs(node)
            if not matching.is_constant[node] and all(matching.is_met[each] for each in inputs):
                twin = theirs.get(call(matching.a, node, (kin[matching.twin[x]] for x in inputs)))
                if twin is not None and self.here.size[node] != self.there.size[twin]:
                    yield node, twin

    def _ancestors(self, pairs: list[Pair]) -> set[int]:
        """Returns the nodes that some results were made from, back to those with equal bits."""
        reached = {each.here.node for each in pairs if each.here.node is not None}
        starts, edges, is_exact = self.here.starts, self.here.edges, self._forward.is_exact
        for node in range(max(reached, default=0), 0, -1):
            if node in reached:
                for each in edges[starts[node] : starts[node + 1]]:
                    if not is_exact[each]:
                        reached.add(each)
        return reached

    def _first_bit(self, unequal: list[Pair]) -> Finding | None:
        """Finds the first node that differs at all, among those that the results were made from."""
        matching, graph, reached = self._forward, self.here, self._ancestors(unequal)
        unequal_nodes = [x for x in sorted(reached) if not matching.is_exact[x]]
        node = None
        for each in unequal_nodes:
            cause = matching.cause[each]
            if cause not in (NONE, each) and not matching.is_constant[cause]:  # it fades later on
                return traced_back(matching, matching.changes[cause])
            is_paired = matching.twin[each] != NONE and graph.digest[each] != NO_DIGEST
            if not is_paired or not (matching.is_met[each] or matching.distance[each] < 0.01):
                continue
            # A mask, or a constant that merely has another dtype, is named for want of any other.
            if not matching.is_constant[each] or 0 < matching.distance[each] < 0.01:
                node = each
                break
            node = each if node is None else node
        if node is None:
            return None
        apart = matching.distance[node] or matching.noise[node]
        if matching.a.source[node] != node:  # a cast
            return Finding((node,), (), Way.EXTRA, apart)
        if node in matching.changes:
            return traced_back(matching, matching.changes[node])
        return Finding((node,), (matching.twin[node],), Way.KERNEL, apart)

    def _blur(self) -> str | None:
        """Says from where on the runs are so far apart that a further change would not show."""
        matching, graph = self._forward, self.here
        last = [n for n in range(len(graph)) if graph.size[n] > 1][-64:]
        if sum(matching.noise[n] >= BLURRED for n in last) <= len(last) / 2:
            return None
        return "By the end, rounding has grown so large that it could hide a change of the ops."

    def _placed(self, found: Parting, finding: Finding) -> Parting:
        here, there, matching = self.here, self.there, self._forward
        place, other = place_of(here, finding.here), place_of(there, finding.there)
        graph, nodes = (here, finding.here) if finding.here else (there, finding.there)
        if not finding.here:
            place = other._replace(where=None, stack=())
        site = graph.site_of(nodes[-1])
        if place.module is None and place.phase == "forward" and len(nodes) <= 2:
            place = place._replace(module=_module_that_holds(graph, nodes[-1]))
        position = max(self._rank(finding)[0], 0)  # type: ignore[call-overload]
        step = graph.step_of(nodes[-1]) + self._offsets[graph is not here]
        earlier = [n for n in range(position) if here.site_of(n).role in ("op", "line")]
        same = sum(matching.is_exact[n] for n in earlier)
        return replace(
            found,
            place=place,
            other=other,
            on=site.on if len(nodes) == 1 else "",
            step=step if graph.updates or site.place.phase else None,
            distance=finding.distance if math.isfinite(finding.distance) else None,
            why=why(here, there, finding, is_rounding=found.verdict == "rounding"),
            is_explained=found.verdict == "differs" and _is_explained(here, there, finding),
            same_ops=same,
            rounded_ops=sum(matching.is_met[n] for n in earlier) - same,
            position=step if found.axis == "step" else position,
        )

    def _with_resume(self, found: Parting, finding: Finding | None, join: resumes.Join) -> Parting:
        missing = list(resumes.not_restored(join))
        if not missing and finding and finding.way is Way.DRAW:
            missing = [resumes.DRAWS]
        elif not missing and finding and finding.way is Way.ARGUMENT:
            missing = [resumes.COUNTER]
        elif not missing and finding and not self._has_optimizer:
            missing = resumes.made_anew(
                join, finding if join.resumed is self.here else finding.swapped()
            )
        if not missing or (found.step is not None and found.step < join.whole_step):
            return found
        *first, last = missing
        names = f"{', '.join(first)} and {last}" if first else last
        clause = f"{names} {'were' if first or last == resumes.WEIGHTS else 'was'} not restored"
        step = join.whole_step if found.step is None else found.step
        words = f"{found.why}: {clause}" if found.why else clause
        return replace(found, why=words, step=step, is_explained=True)


def _findings(matching: Matching, changed: list[Pair]) -> list[Finding]:
    linked = [(x.here.node, x.there.node) for x in changed if x.here.node is not None]
    if causes := {matching.cause[node] for node, _ in linked} - {NONE}:
        return [explained(matching, matching.changes[matching.first_of(causes)])]
    if both := [(node, other) for node, other in linked if other is not None]:
        return [explained(matching, Change(*min(both), Way.DISTANCE, math.nan, 0.0))]
    graph = matching.a.graph  # Python made the results, perhaps of numbers that a change reached
    numbers = (n for n, site in enumerate(graph.site) if graph.sites[site].role == "number")
    causes = {matching.cause[node] for node in numbers} - {NONE}
    return [traced_back(matching, matching.changes[min(causes)])] if causes else []


def _is_explained(here: Graph, there: Graph, finding: Finding) -> bool:
    """Tells a change in the code from one that a set's order or a kernel's state may have made."""
    if finding.way is not Way.DISTANCE:
        return finding.way in (Way.ARGUMENT, Way.DRAW, Way.ACTIVATION, Way.EXTRA, Way.MAGNIFIED)
    mine, theirs = here.site_of(finding.here[-1]), there.site_of(finding.there[-1])
    arguments = (
        here.detail_of(finding.here[-1]).arguments,
        there.detail_of(finding.there[-1]).arguments,
    )
    return (mine.place.op, mine.form, arguments[0]) != (theirs.place.op, theirs.form, arguments[1])


def _module_that_holds(graph: Graph, node: int) -> str | None:
    """Returns the module that has as a weight what an op outside any module has made."""
    reached = {node}
    for later in range(node + 1, min(node + 100_000, len(graph))):
        if not reached.isdisjoint(graph.inputs(later)):
            if (site := graph.site_of(later)).place.module:
                positions = (n for n, each in enumerate(graph.inputs(later)) if each in reached)
                names = {site.names[n] for n in positions if n < len(site.names)}
                return site.place.module if names & {"weight", site.on.rpartition(".")[2]} else None
            reached.add(later)
    return None
