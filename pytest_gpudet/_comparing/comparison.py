"""Compare two runs: take the verdict from their results, and the place from their graphs."""

import gc
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from pytest_gpudet._comparing import curves, loops, resumes
from pytest_gpudet._comparing.judging import digits
from pytest_gpudet._comparing.judging.index import NONE
from pytest_gpudet._comparing.judging.noise import Side, distance, sides_of, tolerance
from pytest_gpudet._comparing.judging.pairing import Pairing
from pytest_gpudet._comparing.judging.verdict import Judged, judge
from pytest_gpudet._comparing.locating import inputs, losses, placing, tokens, weights
from pytest_gpudet._comparing.locating.candidates import NEAR
from pytest_gpudet._comparing.locating.findings import Finding
from pytest_gpudet._comparing.locating.frontier import Search
from pytest_gpudet._comparing.parting import Parting
from pytest_gpudet._comparing.ranks import searching
from pytest_gpudet._comparing.results.choosing import chosen
from pytest_gpudet._comparing.results.pairs import Pair
from pytest_gpudet._libraries.ops import UNFOLLOWED
from pytest_gpudet._libraries.sketches import LENGTH, gaps
from pytest_gpudet._recording.graph import Graph
from pytest_gpudet._values.limits import BLIND, CLOSE, FAULTY_LOSS, FEW, GROWTH, MARGIN, margin

_BLURRED = "the runs magnify rounding so far that a change of 10% could not be told from it"
_UNMEASURED = (
    "one run loses over half of its digits, and gpudet could not measure whether the other's"
    " formula would keep them in that precision"
)
_COSTLY_SHARE, _MOST_LINES = 0.9, 3  # lines are listed until they make up that much of the error


def parting_of(here: Graph, there: Graph, *, is_training: bool = False) -> Parting | None:
    """Returns None if the runs have no result in common."""
    return Comparison(here, there, is_training=is_training).parting


class Comparison:
    """Compares two runs as it is made. What it keeps beside `parting` is for experiments."""

    def __init__(
        self,
        here: Graph,
        there: Graph,
        *,
        is_training: bool = False,
        spreads: Mapping[str, Sequence[float]] | None = None,
        gains: Mapping[str, float] | None = None,
    ) -> None:
        """`is_training`: the runs are whole tests or programs, whose parameters are results.

        `spreads` has how far each result moved in each run, when its rounding was perturbed.
        `gains` has how many times the more precise run magnifies a rounding, in each result that
        is `unmeasured`.
        """
        looped = loops.with_iterations_as_steps(here, there) if is_training else None
        here, there = looped or (here, there)
        self.spreads, self._gains, self._is_training = spreads or {}, gains or {}, is_training
        self._has_optimizer = looped is None  # or else the steps are the iterations of a line
        self._join = resumes.join_of(here, there)
        # A checkpoint holds only real values, so a resumed run's exact ones start from those.
        self._compare(here, there, is_exact=here.is_exact and there.is_exact and not self._join)
        self.was_misled = self._is_misled()
        if self.was_misled:
            self._compare(here, there, is_exact=False)

    def _compare(self, here: Graph, there: Graph, *, is_exact: bool) -> None:
        if not is_exact:
            here, there = here.without_exact_values(), there.without_exact_values()
            self._join = resumes.join_of(here, there)
        self.here, self.there = here, there
        self._offsets = offsets = self._join.offsets(here) if self._join else (0, 0)
        self._chosen = chosen(here, there, offsets, self._is_training, self._has_optimizer)
        self.judged: list[Judged] = []
        self.search: Search | None = None
        self.findings: list[Finding] = []
        self.unmeasured: list[digits.Unmeasured] = []
        self.lossier: Graph = here  # the run with the larger own error
        with _no_collection():
            self.parting = self._parting()

    def _is_misled(self) -> bool:
        """Tells whether the real results agree, and the exact values took another way.

        They do if they are compared with a rounded number that has been through Python.
        """
        changed = [each for each in self.judged if not each.agrees]
        has_escapes = any(x.has_role("number").any() for x in (self.here, self.there))
        return bool(changed and has_escapes) and all(each.has_strayed for each in changed)

    def _parting(self) -> Parting | None:
        pairs, mismatch, remarks, _ = self._chosen
        if not pairs and not mismatch:
            return self._incomplete(Parting("same")) if self._gaps() else None
        found = Parting("same", resolution=0.0, compared=len(pairs), remarks=tuple(remarks))
        if unequal := [each for each in pairs if not each.is_same or self._is_by_chance(each)]:
            found = self._of_unequal(found, unequal)
        if mismatch:
            sentence = f"{mismatch[0].upper()}{mismatch[1:]}."
            has_reason = found.verdict == "differs" and found.why
            found = (
                found if found.verdict == "differs" else Parting("differs", remarks=found.remarks)
            )
            found = (
                replace(found, remarks=(sentence, *found.remarks))
                if has_reason
                else replace(found, why=mismatch)
            )
            found = replace(found, largest_distance=None, compared=len(pairs))
        return self._incomplete(found) if self._gaps() else found

    def _is_by_chance(self, pair: Pair) -> bool:
        """A few numbers, such as a loss, may round to the same bits from other exact values."""
        node, other = pair.here.node, pair.there.node
        if node is None or other is None or math.prod(pair.here.shape) >= FEW:
            return False
        mine, theirs = self.here.exact[node], self.there.exact[other]
        return bool(gaps(mine, theirs) > CLOSE * max(mine[LENGTH], theirs[LENGTH]))

    def _gaps(self) -> list[str]:
        """Says what a trace lacks, if it does."""
        runs = ("this run", self.here), ("the other run", self.there)
        crashed = [
            f"{name} crashed, or its trace is cut short"
            for name, x in runs
            if x.ending == "crashed"
        ]
        unfollowed = [
            f"gpudet could not follow all of {name}"
            for name, x in runs
            if UNFOLLOWED in x.hidden_by
        ]
        return [*crashed, *unfollowed, *filter(None, [self._chosen.gap])]

    def _incomplete(self, found: Parting) -> Parting:
        if found.verdict != "differs":
            found = replace(found, verdict="undecided", doubt=self._gaps()[0], resolution=None)
        return replace(found, is_incomplete=True)

    def _of_unequal(self, found: Parting, unequal: list[Pair]) -> Parting:
        self._pairing = pairing = Pairing(*sides_of(self.here, self.there))
        judged = (judge(x, pairing, self.spreads.get(x.name, [0.0])) for x in unequal)
        self.judged = [each for each in judged if not each.pair.is_same or each.belies_bits]
        if not self.judged:
            return found
        found = replace(found, has_same_bits=all(each.pair.is_same for each in self.judged))
        changed = [each for each in self.judged if not each.agrees] or self._diluted()
        found = _with_figures(found, self.judged, changed)
        points, axis = curves.curve(pairing, self._offsets)
        found = replace(found, curve=points, axis=axis)
        found = self._of_change(found, changed) if changed else self._of_rounding(found)
        if self._join:
            found = resumes.explained(
                found, self._join, self.findings, pairing, self._has_optimizer
            )
            self.findings = []  # what was not restored says more than any experiment would
        return found if self._has_optimizer else replace(found, step=None)

    def _diluted(self) -> list[Judged]:
        """Returns the results that a plain change reaches, though it leaves little of it there."""
        moved = [
            x
            for x in self.judged
            if x.has_exact_values and x.least < x.exact_distance <= x.limit
            if x.exact_distance > MARGIN**2 * max(self.spreads.get(x.pair.name, [0.0]))
        ]
        a, b = self._pairing.a, self._pairing.b
        if (search := self._search(moved)) and (nodes := search.findings[0].ends):
            ends = a, nodes[0], b, nodes[1]
            # Unrelated arrays, or the ends of two formulas, need not stand for each other.
            are_formulas = min(map(len, search.findings[0][:2])) > 1
            least = MARGIN**2 * max(CLOSE, tolerance(*ends))
            if not are_formulas and least < distance(*ends) < NEAR:
                return moved
        return []

    @property
    def may_be_noise(self) -> bool:
        """Whether a result differs whose sensitivity to rounding no own error has measured."""
        return any(not x.agrees and not (x.has_exact_values and any(x.errors)) for x in self.judged)

    def placed(self, found: Parting, finding: Finding) -> Parting:
        found = placing.placed(found, finding, self._pairing, self._offsets)
        # An op that only one run has may merely serve its way of batching, as `pad` does.
        is_open = self.search is not None and self.search.a.is_cut and not all(finding[:2])
        return replace(found, is_confirmed=False) if is_open else found

    def _of_change(self, found: Parting, changed: list[Judged]) -> Parting:
        if all(each.is_blurred for each in changed):
            return replace(found, verdict="undecided", doubt=_BLURRED, resolution=None)
        found = replace(found, verdict="differs")
        name = changed[0].pair.name if found.compared > 1 else ""
        index = tokens.first_row(changed[0], self.here, self.there)
        found = replace(found, index=index, first_result=name)
        nodes = placing.nodes_of([each.pair for each in changed], self._pairing)
        if cause := searching.cause(self._pairing.a, self._pairing.b, nodes):
            here, there = ((node,) if node != NONE else () for node in (cause.here, cause.there))
            found = self.placed(found, Finding(here, there))
            found = replace(found, why=cause.why or found.why, is_confirmed=cause.is_certain)
        elif search := self._search(changed):
            self.search, self.findings = search, search.findings
            if finding := losses.of_loss(search):
                self.findings = [finding]
            else:
                finding = inputs.guessed(search, search.likeliest(search.findings[0]))
            found = replace(self.placed(found, finding), rows=tokens.by_module(search))
            if not found.is_confirmed and not self._join:
                remarks = weights.remarks(weights.altered(weights.differing(search)))
                found = replace(found, remarks=(*found.remarks, *remarks))
        if remark := placing.of_result(changed):
            found = replace(found, remarks=(remark, *found.remarks))
        first = self.findings[0] if self.findings else None
        tie = placing.tie(self.here, self.there, first and first.ends)
        if tie and not (first and placing.is_certain(first, self._pairing)):
            doubt = f"rounding decided a near tie {tie}, and the exact values could not follow it"
            return replace(found, verdict="undecided", doubt=doubt)
        return found

    def _search(self, changed: list[Judged]) -> Search | None:
        """A first change that is tiny, as in a constant's last digits, gives way to a later one."""
        nodes = placing.nodes_of([each.pair for each in changed], self._pairing)
        if not nodes:
            return None
        used = nodes + placing.nodes_of(self._chosen.pairs, self._pairing)
        # Work that a run throws away proves nothing, so only the results' ancestors are paired.
        live = self.here.ancestors(x for x, _ in used), self.there.ancestors(y for _, y in used)
        a, b = sides_of(self.here, self.there, live)

        def search(floor: float) -> tuple[Search, float]:
            found = Search(Pairing(a, b, floor), Pairing(b, a, floor), nodes, self._offsets[::-1])
            ends = found.findings[0].ends
            return found, math.nan if ends is None else distance(a, ends[0], b, ends[1])

        first, apart = search(0.0)
        if apart < CLOSE or first.has_tiny_change(first.findings[0]):
            later, apart = search(CLOSE)
            if apart > GROWTH * CLOSE and placing.is_explained(later.findings[0], self._pairing):
                return later
        # Where a formula stands for a fused op, it may agree with the values inside that.
        if any(parts := first.fused_parts(first.findings[0])):
            a, b = sides_of(self.here, self.there, (live[0] | parts[0], live[1] | parts[1]))
            return search(0.0)[0]
        return first

    def _of_rounding(self, found: Parting) -> Parting:
        pairing, errors = self._pairing, _overall_errors(self.judged)
        is_here = errors[0] >= errors[1]
        worse, self.lossier = (pairing.a, self.here) if is_here else (pairing.b, self.there)
        shares = {
            node: (min(each.errors[not is_here], 2) * each.norm) ** 2
            for each in self.judged
            if (node := each.pair[not is_here].node) is not None
        }
        budget = digits.Budget(worse, shares)
        found = replace(found, verdict="rounding", costly_lines=_costly(budget.lines()))
        if (lost := self._with_lost_digits(found)) is not None:
            return lost
        if finding := placing.first_bit(pairing, [each.pair for each in self.judged]):
            found = self.placed(found, finding)
        remarks = curves.growth(found.curve, found.axis), placing.near_tie(pairing, self.judged)
        found = replace(found, remarks=(*found.remarks, *filter(None, remarks)))
        if found.resolution is not None and found.resolution > BLIND:
            doubt = f"rounding could hide a change of {min(found.resolution, 1):.0%} in the results"
            return replace(found, verdict="undecided", doubt=doubt)
        return found

    def _with_lost_digits(self, found: Parting) -> Parting | None:
        """One run's results must be far less accurate than the other's, through its own fault."""
        a, b = self._pairing.a, self._pairing.b
        precision, undecided = max([0.0, *a.precision, *b.precision]), None
        for is_here, side in (True, a), (False, b):
            if not (suspects := self._suspects(side, is_here, precision)):
                continue
            pairing, nodes = self._pairing if is_here else Pairing(b, a), list(suspects)
            loss = digits.loss(pairing, nodes, precision) or digits.overflow(side, nodes)
            if loss := loss or self._gradual_loss(pairing, suspects, is_here):
                self.lossier = side.graph
                lines = _costly(digits.Budget(side, {loss.shows: 1.0}).lines())
                lost = placing.of_loss(replace(found, costly_lines=lines), loss, side, is_here)
                if loss.is_fault:
                    return replace(lost, verdict="differs", loses_digits=True, is_confirmed=True)
                undecided = replace(lost, verdict="undecided", doubt=_UNMEASURED)
        return undecided

    def _suspects(self, side: Side, is_here: bool, precision: float) -> dict[int, Pair]:
        """Returns by node the results of one run that are far less accurate than the other's."""
        least = precision**FAULTY_LOSS / MARGIN**2  # a loss that leaves less has done no harm
        found = {}
        for each in self.judged:
            node, size = each.pair[not is_here].node, math.prod(each.pair.here.shape)
            if node is None or not side.graph.exact[node, LENGTH] > CLOSE * side.norm[node]:
                continue
            error, other_error = each.errors[not is_here], each.errors[is_here]
            if error > max(least, margin(size) * max(2 * other_error, precision)):
                found[node] = each.pair
        return found

    def _gradual_loss(
        self, pairing: Pairing, suspects: Mapping[int, Pair], is_here: bool
    ) -> digits.Loss | None:
        """A loss is a fault only if the other run's formula is known to lose far less."""
        side, other, found = pairing.a, pairing.b, None
        for node, pair in suspects.items():
            theirs = pair[is_here].node
            gain = digits.known_gain(other, theirs)
            worst = digits.gradual_loss(side, node, gain or self._gains.get(pair.name, 0.0))
            if worst is None:
                continue
            is_fault = gain is not None
            if not is_fault and theirs is not None:
                if other.noise[theirs] >= CLOSE or digits.is_same_formula(pairing, node, theirs):
                    continue
                is_seen = digits.shows_formula(pairing, node, theirs)
                is_fault = is_seen and pair.name in self._gains
                units = side.precision[node], max(other.precision[theirs], other.unit[theirs])
                self.unmeasured.append(digits.Unmeasured(pair.name, is_here, *units, is_seen))
            found = digits.Loss(worst, digits.cause(pairing, worst), is_fault)
            if is_fault:
                break
        return found


@contextmanager
def _no_collection() -> Iterator[None]:
    """The collector would go through millions of numbers again and again, and free none."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def _known(number: float) -> float | None:
    return number if math.isfinite(number) else None


def _with_figures(found: Parting, judged: list[Judged], changed: list[Judged]) -> Parting:
    def by_size(number: float) -> float:
        return number if number == number else math.inf

    # The result that is named is the worst that is more than noise.
    solid = [each for each in judged if max(each.errors) < 1 / MARGIN] or judged
    worst = max(
        changed or solid, key=lambda x: by_size(x.exact_distance if changed else x.distance)
    )
    is_exact = all(each.has_exact_values for each in changed or judged)
    apart = max(by_size(each.exact_distance) for each in changed or judged)
    errors = _overall_errors(judged)
    knows = [any(x.knows_errors[n] for x in judged) for n in (0, 1)]
    return replace(
        found,
        result=worst.pair.name,
        result_distance=_known(worst.distance),
        largest_distance=_known(max(by_size(each.distance) for each in judged)),
        exact_distance=_known(apart) if is_exact else None,
        allowance=worst.limit or None,
        errors=tuple(x if known else None for x, known in zip(errors, knows, strict=True))
        if any(knows)
        else None,  # type: ignore[arg-type]
        resolution=max(each.resolution for each in judged),
    )


def _overall_errors(judged: list[Judged]) -> tuple[float, float]:
    """Returns each run's own error, with all its results taken as one array."""
    norm = math.hypot(*(each.norm for each in judged)) or 1.0
    mine, theirs = (math.hypot(*(min(x.errors[n], 2) * x.norm for x in judged)) for n in (0, 1))
    return mine / norm, theirs / norm


def _costly(lines: list[tuple[str, float]]) -> tuple[str, ...] | None:
    shares = [share for _, share in lines]
    wanted = (n for n in range(_MOST_LINES) if sum(shares[:n]) < _COSTLY_SHARE * sum(shares))
    return tuple(lines[n][0] for n in wanted) or None
