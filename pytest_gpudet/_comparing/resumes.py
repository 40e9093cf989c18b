"""Find the step at which a resumed run joins an uninterrupted one, and what it did not restore."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from pytest_gpudet._comparing.judging.pairing import Pairing
from pytest_gpudet._comparing.locating import placing
from pytest_gpudet._comparing.locating.findings import Finding
from pytest_gpudet._comparing.parting import Parting
from pytest_gpudet._libraries.nodes import GENERATOR
from pytest_gpudet._libraries.sketches import LENGTH, gaps
from pytest_gpudet._recording.graph import Graph
from pytest_gpudet._values.limits import CLOSE

WEIGHTS, STATE, SCHEDULE = "the weights", "the optimizer's state", "the schedule"
DRAWS, DATA, COUNTER = "a generator", "the data's order", "a counter"
_KEPT = ("compared", "result", "result_distance", "largest_distance", "remarks", "curve", "axis")


class Join(NamedTuple):
    """The first step after a resume, as each run numbers it."""

    resumed: Graph
    whole: Graph
    step: int
    whole_step: int

    def offsets(self, here: Graph) -> tuple[int, int]:
        """Returns the number of steps that this run and the other have skipped."""
        skipped = self.whole_step - self.step
        return (skipped, 0) if self.resumed is here else (0, skipped)


def join_of(here: Graph, there: Graph) -> Join | None:
    for resumed, whole in (here, there), (there, here):
        if len(resumed.updates) > 0 and (offset := _offset(resumed, whole)):
            return Join(resumed, whole, 0, offset)
    for resumed, whole in (here, there), (there, here):  # one run may train, save, load and go on
        for step in sorted(_new_optimizers(resumed) - _new_optimizers(whole)):
            if 0 < step < len(whole.updates):
                return Join(resumed, whole, step, step)
    return None


def _new_optimizers(graph: Graph) -> set[int]:
    return set({x.optimizer: n for n, x in reversed(list(enumerate(graph.updates)))}.values())


def _offset(resumed: Graph, whole: Graph) -> int:
    """Returns the step of `whole` that had what `resumed` begins with: weights, state or data."""
    first = resumed.updates[0]
    for part in attrgetter("before"), attrgetter("state"):
        wanted = {resumed.digest[x] for x in part(first).values() if resumed.size[x] > 1}
        counts = [len(wanted & {whole.digest[x] for x in part(y).values()}) for y in whole.updates]
        if counts and max(counts) > counts[0]:
            return counts.index(max(counts))
    if (offset := len(whole.updates) - len(resumed.updates)) <= 0 or whole.is_cut_short:
        return 0
    steps: dict[object, set[int]] = defaultdict(set)
    for step in range(len(whole.updates)):
        for batch in _batches(whole, step).values():
            steps[batch].add(step)
    own = _batches(resumed, 0).values()
    votes = Counter(step for batch in own if len(steps[batch]) == 1 for step in steps[batch])
    return offset if votes[offset] and not votes[0] else 0


def _nodes(graph: Graph, step: int) -> range:
    return range(graph.ends[step - 1] if step else 0, graph.ends[step])


def _batches(graph: Graph, step: int) -> dict[int, object]:
    """Returns what each call of the model's first layer was given in a step, by its node."""
    found: dict[int, object] = {}
    entry = None
    for node in _nodes(graph, step):
        site = graph.site_of(node)
        if site.role == "op" and site.on and site.place.module and site.place.phase == "forward":
            given = zip(graph.inputs(node), graph.views_of(node), site.names, strict=False)
            weights = ("weight", "bias", site.on.rpartition(".")[2])
            data = tuple((graph.digest[x], view) for x, view, name in given if name not in weights)
            if data and (entry := entry or site.place.module) == site.place.module:
                found[node] = data
    return found


def explained(
    found: Parting, join: Join, findings: Sequence[Finding], pairing: Pairing, has_optimizer: bool
) -> Parting:
    """Names what a resume did not restore. That is a difference, however little it has moved."""
    if found.verdict == "differs" and found.step is not None and found.step < join.whole_step:
        return found
    missing, is_here = list(_not_restored(join)), join.resumed is pairing.a.graph
    finding = findings[0] if findings and is_here else findings[0].swapped() if findings else None
    if not missing and finding:
        missing = _shown_by(finding, join, has_optimizer)
    if not missing:
        return found
    if found.verdict != "differs":
        found = Parting("differs", **{x: getattr(found, x) for x in _KEPT})
    if has_optimizer and WEIGHTS in missing and (rebuilt := _rebuilt_weight(join)):
        finding = rebuilt if is_here else rebuilt.swapped()
        found = placing.placed(found, finding, pairing, join.offsets(pairing.a.graph))
        found = replace(found, why="the optimizer's weights are made here, with other values")
    *first, last = missing
    names = f"{', '.join(first)} and {last}" if first else last
    clause = f"{names} {'were' if first or last == WEIGHTS else 'was'} not restored"
    remarks = [f"The generator is {name}." for name in _moved_generators(join)[:1] if name]
    return replace(
        found,
        why=f"{found.why}: {clause}" if found.why else clause,
        step=join.whole_step if found.step is None else found.step,
        is_explained=True,
        remarks=tuple(dict.fromkeys([*found.remarks, *remarks])),
    )


def _not_restored(join: Join) -> Iterator[str]:
    """Names each thing that differs as the first step after the resume is taken."""
    resumed, whole, step, whole_step = join
    mine, theirs = resumed.updates[step], whole.updates[whole_step]
    if _unlike(resumed, mine.before, whole, theirs.before):
        yield WEIGHTS
    has_lost_state = len(mine.state) < len(theirs.state) and any(
        whole.sketch[each, LENGTH] for each in theirs.state.values()
    )
    if has_lost_state or _unlike(resumed, mine.state, whole, theirs.state):
        yield STATE
    if _has_other_schedule(join, has_lost_state):
        yield SCHEDULE
    if _moved_generators(join):
        yield DRAWS
    batches = [*_batches(resumed, step).values()], [*_batches(whole, whole_step).values()]
    if all(batches) and batches[0][-1] != batches[1][-1]:
        yield DATA


def _has_other_schedule(join: Join, has_lost_state: bool) -> bool:
    """The rate is saved with the optimizer. Without that, a schedule goes on from another."""
    later = zip(
        join.resumed.updates[join.step :], join.whole.updates[join.whole_step :], strict=False
    )
    steps = [
        [x / y if y else float(not x) for x, y in zip(a.rates, b.rates, strict=False)]
        for a, b in later
    ]
    for ratios in zip(*steps, strict=False):
        allowed = (1.0, ratios[0]) if has_lost_state else (1.0,)
        if not all(any(math.isclose(each, x, rel_tol=1e-9) for x in allowed) for each in ratios):
            return True
    return False


def _shown_by(finding: Finding, join: Join, has_optimizer: bool) -> list[str]:
    """Names what the first change shows to be missing, where the saved state is all there."""
    if len(finding.here) != 1 or len(finding.there) != 1:
        return []
    [node], [other], resumed, whole = finding.here, finding.there, join.resumed, join.whole
    mine, theirs = dict(resumed.detail_of(node).arguments), dict(whole.detail_of(other).arguments)
    if mine.get(GENERATOR) != theirs.get(GENERATOR):
        return [DRAWS]
    if finding.input is None:
        return [COUNTER] if mine != theirs and mine.keys() == theirs.keys() else []
    own, others = resumed.inputs(node)[finding.input], whole.inputs(other)[finding.input]
    is_set_up = resumed.call_site.count(resumed.call_site[own]) == 1
    is_carried = whole.call_site.count(whole.call_site[others]) > 1
    return ["that input"] if is_set_up and is_carried and not has_optimizer else []


def _rebuilt_weight(join: Join) -> Finding | None:
    """Finds the op that gave a parameter other values, if it did not merely make the model anew."""
    resumed, whole = join.resumed, join.whole
    mine, theirs = resumed.updates[join.step].before, whole.updates[join.whole_step].before
    for node, other in _unlike(resumed, mine, whole, theirs):
        if resumed.site_of(node).role == "copy" and resumed.site_of(node).place.where:
            return Finding((node,), (other,), ends=(node, other))
    return None


def _unlike(
    a: Graph, mine: Mapping[str, int], b: Graph, theirs: Mapping[str, int]
) -> list[tuple[int, int]]:
    """Returns the pairs of arrays that differ. Loading one changes no bit, on any device."""
    others = [theirs[name] for name in mine] if mine.keys() == theirs.keys() else theirs.values()
    pairs = zip(mine.values(), others, strict=False) if len(mine) >= len(theirs) else ()
    return [
        (x, y)
        for x, y in pairs
        if a.digest[x] != b.digest[y]
        and gaps(a.sketch[x], b.sketch[y]) > CLOSE * b.sketch[y, LENGTH]
    ]


def _moved_generators(join: Join) -> list[str]:
    """Names the generators that are in another state in the first step after the resume."""
    own, others = _last_draws(join.resumed, join.step), _last_draws(join.whole, join.whole_step)
    return [
        own[key][1] for key, (state, _) in others.items() if key in own and own[key][0] != state
    ]


def _last_draws(graph: Graph, step: int) -> dict[object, tuple[object, str]]:
    """Returns the state and the name of the generator, at each site's last draw in a step."""
    found: dict[object, tuple[object, str]] = {}
    for node in _nodes(graph, step):
        if state := dict(graph.detail_of(node).arguments).get(GENERATOR):
            site = graph.site_of(node)
            found[site.place.op, site.place.module, graph.size[node], site.form] = (
                state,
                site.generator,
            )
    return found
