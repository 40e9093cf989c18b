"""Compare two runs: take the verdict from their results, and the place from their graphs."""

import gc
import math
from dataclasses import replace

from pytest_gpudet._comparing import blaming, curves, loops, pieces, results, resumes
from pytest_gpudet._comparing.changes import Way
from pytest_gpudet._comparing.explaining import Finding, place_of
from pytest_gpudet._comparing.graph import NO_DIGEST, Graph
from pytest_gpudet._comparing.index import NONE
from pytest_gpudet._comparing.parting import Parting
from pytest_gpudet._comparing.reasons import why
from pytest_gpudet._comparing.results import Pair
from pytest_gpudet._comparing.rounding import BLURRED
from pytest_gpudet._comparing.runs import Runs


def parting_of(here: Graph, there: Graph, *, is_training: bool = False) -> Parting | None:
    """Returns None if the runs have no result in common.

    `is_training`: the runs are whole tests or programs, whose parameters count among the results.
    """
    was_collecting = gc.isenabled()
    gc.disable()  # it would go through millions of numbers again and again, and free none
    try:
        return _Comparison(here, there, is_training).parting()
    finally:
        if was_collecting:
            gc.enable()


class _Comparison:
    def __init__(self, here: Graph, there: Graph, is_training: bool) -> None:
        looped = loops.with_turns_as_steps(here, there) if is_training else None
        here, there = looped or (here, there)
        self.here, self.there, self._is_training = here, there, is_training
        self._has_optimizer = looped is None  # or else the steps are the turns of a line
        self._join = join = resumes.join_of(here, there)
        skipped = join.whole_step - join.step if join else 0
        offsets = (skipped, 0) if join and join.resumed is here else (0, skipped)
        self._runs = Runs(here, there, offsets)
        self._remarks: list[str] = []
        self._mismatch: str | None = None  # what differs beside the results' numbers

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
            changed, extra = blaming.hidden_extra(self._runs, unequal)
        found = Parting("differs" if changed or self._mismatch else "rounding", compared=len(pairs))
        if shown := changed or unequal:
            worst = max(shown, key=lambda x: x.distance if x.distance == x.distance else math.inf)
            apart = worst.distance if math.isfinite(worst.distance) else None
            found = replace(found, result=worst.name, result_distance=apart)
            if not worst.has_one_shape:
                shapes = (list(side.output.shape) for side in worst)
                self._mismatch = "{} has the shape {}, and had {}".format(worst.name, *shapes)
            found = replace(found, curve=curves.curve(self._runs.forward, self._runs.offsets[0]))
            found = replace(found, axis="step" if curves.is_by_step(self._runs.forward) else "op")
        if found.verdict == "rounding":
            finding = blaming.first_bit(self._runs, unequal)
            self._remarks += filter(None, [curves.growth(found.curve, found.axis), self._blur()])
        else:
            finding = extra or blaming.earliest_change(self._runs, changed)
        if finding is not None:
            found = self._placed(found, finding)
        elif changed and pieces.is_in_pieces(self._runs.forward):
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
        here, there, (mine, theirs) = self.here, self.there, self._runs.offsets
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
            pairs = results.of_whole_run(pairs, here, there, self._runs.offsets) if is_whole else []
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
        matching = self._runs.forward if is_here else self._runs.reversed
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
        if self._runs.offsets[1]:
            return pair.swapped().is_rounding(self._runs.reversed)
        if not pair.is_rounding(self._runs.forward):
            return False
        return self._runs.backward is None or pair.swapped().is_rounding(self._runs.backward)

    def _blur(self) -> str | None:
        """Says from where on the runs are so far apart that a further change would not show."""
        matching, graph = self._runs.forward, self.here
        last = [n for n in range(len(graph)) if graph.size[n] > 1][-64:]
        if sum(matching.noise[n] >= BLURRED for n in last) <= len(last) / 2:
            return None
        return "By the end, rounding has grown so large that it could hide a change of the ops."

    def _placed(self, found: Parting, finding: Finding) -> Parting:
        here, there, matching = self.here, self.there, self._runs.forward
        place, other = place_of(here, finding.here), place_of(there, finding.there)
        graph, nodes = (here, finding.here) if finding.here else (there, finding.there)
        if not finding.here:
            place = other._replace(where=None, stack=())
        site = graph.site_of(nodes[-1])
        if place.module is None and place.phase == "forward" and len(nodes) <= 2:
            place = place._replace(module=_module_that_holds(graph, nodes[-1]))
        position = max(blaming.rank(self._runs, finding)[0], 0)
        step = graph.step_of(nodes[-1]) + self._runs.offsets[graph is not here]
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
