"""Find the step at which a resumed run joins an uninterrupted one, and what it did not restore."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import NamedTuple

from pytest_gpudet._comparing.explaining import Finding
from pytest_gpudet._comparing.graph import Graph
from pytest_gpudet._comparing.sketches import LENGTH, distance
from pytest_gpudet._libraries.nodes import GENERATOR

WEIGHTS, STATE, SCHEDULE = "the weights", "the optimizer's state", "the schedule"
DRAWS, DATA, COUNTER = "a generator", "the data's order", "a counter"
_RESTORED = 1e-5  # the distance that a load on another device may leave


class Join(NamedTuple):
    """The first step after a resume, as each run numbers it."""

    resumed: Graph
    whole: Graph
    step: int
    whole_step: int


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


def not_restored(join: Join) -> Iterator[str]:
    """Names each thing that differs as the first step after the resume is taken."""
    resumed, whole, step, whole_step = join
    mine, theirs = resumed.updates[step], whole.updates[whole_step]
    if _differ(resumed, mine.before, whole, theirs.before):
        yield WEIGHTS
    if _differ(resumed, mine.state, whole, theirs.state):
        yield STATE
    later = zip(resumed.updates[step:], whole.updates[whole_step:], strict=False)
    rates = (pair for x, y in later for pair in zip(x.rates, y.rates, strict=False))
    if not all(math.isclose(x, y, rel_tol=1e-9) for x, y in rates):
        yield SCHEDULE
    own, others = _last_draws(resumed, step), _last_draws(whole, whole_step)
    if any(own.get(key, state) != state for key, state in others.items()):
        yield DRAWS
    batches = [*_batches(resumed, step).values()], [*_batches(whole, whole_step).values()]
    if all(batches) and batches[0][-1] != batches[1][-1]:
        yield DATA


def made_anew(join: Join, finding: Finding) -> list[str]:
    """Names the input that differs, if one run set it up anew and the other's loop carried it."""
    if (position := finding.input) is None:
        return []
    node, resumed, whole = finding.here[-1], join.resumed, join.whole
    mine, theirs = resumed.inputs(node)[position], whole.inputs(finding.there[-1])[position]
    is_set_up = resumed.site.count(resumed.site[mine]) == 1
    is_carried = whole.site.count(whole.site[theirs]) > 1
    return ["that input"] if is_set_up and is_carried else []


def _differ(a: Graph, mine: Mapping[str, int], b: Graph, theirs: Mapping[str, int]) -> bool:
    if len(mine) < len(theirs):
        return any(b.row(each)[LENGTH] for each in theirs.values())
    is_named_alike = mine.keys() == theirs.keys()
    others = [theirs[name] for name in mine] if is_named_alike else theirs.values()
    pairs = zip(mine.values(), others, strict=False)
    return any(distance(a.row(x), b.row(y)) > _RESTORED for x, y in pairs)


def _last_draws(graph: Graph, step: int) -> dict[object, object]:
    """Returns the generator's state at the last turn in a step of each site that draws."""
    found: dict[object, object] = {}
    for node in _nodes(graph, step):
        if state := dict(graph.detail_of(node).arguments).get(GENERATOR):
            site = graph.site_of(node)
            found[site.place.op, site.place.module, graph.size[node], site.form] = state
    return found
