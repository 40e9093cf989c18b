"""Choose the results of two runs that are compared, and pair them."""

import re
from collections import Counter, deque
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from pytest_gpudet._libraries.digests import element_type, is_from_device
from pytest_gpudet._libraries.nodes import UNTOUCHED, deepest_line
from pytest_gpudet._libraries.sketches import LENGTH
from pytest_gpudet._recording.graph import NO_DIGEST, Graph, Output
from pytest_gpudet._values.limits import CLOSE

_ON_RANK = re.compile(r" on rank \d+")


class Pair(NamedTuple):
    here: Output
    there: Output

    @property
    def name(self) -> str:
        return self.here.name

    @property
    def has_one_shape(self) -> bool:
        return self.here.shape == self.there.shape

    @property
    def is_same(self) -> bool:
        dtypes = {element_type(each.dtype) for each in self}
        return self.here.digest == self.there.digest and self.has_one_shape and len(dtypes) == 1

    def swapped(self) -> "Pair":
        return Pair(self.there, self.here)


class Chosen(NamedTuple):
    pairs: list[Pair]
    mismatch: str | None  # what differs beside the results' numbers
    remarks: list[str]


def chosen(
    here: Graph, there: Graph, offsets: tuple[int, int], is_training: bool, has_optimizer: bool
) -> Chosen:
    """`offsets` has the number of steps that each run skipped, by resuming."""
    (mine, theirs), mismatch, remarks = offsets, None, []
    counts = len(here.updates) + mine, len(there.updates) + theirs
    has_steps = is_training and bool(here.updates and there.updates)
    pairs, alone = _named(here, there, has_parameters=has_steps and has_optimizer)
    is_cut = here.is_cut_short or there.is_cut_short
    has_failed = "failed" in (here.ending, there.ending)  # so it gave only some of its results
    if mine or theirs:
        remarks.append(f"The resumed run joins the other at step {mine or theirs:,}.")
    if not has_optimizer:
        [name] = here.updates[0].after
        remarks.append(f"With no optimizer to count, each change of {name} is a step.")
    if has_steps and (mine or theirs or is_cut):
        is_whole = counts[0] == counts[1] and not is_cut
        pairs = _of_whole_run(pairs, here, there, offsets) if is_whole else []
    elif is_cut:
        pairs = _last_arrays(here, there)
    elif has_steps and counts[0] != counts[1] and not has_failed:
        mismatch = "this run took {:,} optimizer steps, and the other {:,}".format(*counts)
        pairs = []
    elif alone and not has_failed:
        mismatch = f"only one of the runs gives `{alone[0]}`"
    if has_steps:
        steps = range(max(mine, theirs), min(counts))
        for step in {here.updates[n - mine].optimizer: n for n in steps}.values():
            pairs += _parameters(here, there, step - mine, step - theirs, f" after step {step:,}")
    if here.is_exact and there.is_exact and not (mine or theirs):
        for step in range(min(counts)):
            pairs += _gradients(here, there, step)
    if is_cut:
        remarks.append("A run ended early, so they are compared as far as both go.")
    if any(is_from_device(x.here.digest) != is_from_device(x.there.digest) for x in pairs):
        remarks.append("Only one run digested its parameters on a GPU, so their bits are unknown.")
    return Chosen(list(_distinct(pairs, here, there)), mismatch, remarks)


def on_rank(name: str, rank: int) -> str:
    """Names one rank's copy of a result."""
    return f"{name} on rank {rank}" if rank else name


def _distinct(pairs: Sequence[Pair], here: Graph, there: Graph) -> Iterator[Pair]:
    """Leaves out a rank's copy of a result, if an earlier rank has the same in both runs."""
    seen = set()
    for pair in pairs:
        sides = (here, pair.here), (there, pair.there)
        values = ((x.digest, x.node and graph.exact[x.node].tobytes()) for graph, x in sides)
        if (key := (_ON_RANK.sub("", pair.name), *values)) not in seen:
            seen.add(key)
            yield pair


def _last_arrays(here: Graph, there: Graph) -> list[Pair]:
    """Stands in for the results of a run that was cut short, if both ran the same ops till then."""
    calls = [
        [
            (n, x.site_of(n).place.op, x.size[n])
            for n in range(len(x))
            if x.site_of(n).role in ("op", "line")
        ]
        for x in (here, there)
    ]
    common = takewhile(lambda pair: pair[0][1:] == pair[1][1:], zip(*calls, strict=False))
    pairs = (of_nodes(here, x[0], there, y[0], "the last array") for x, y in common if x[2] > 1)
    return [x for x in deque(pairs, maxlen=1) if x.here.digest != NO_DIGEST]


def output_at(graph: Graph, name: str, node: int) -> Output:
    dtype, shape, _ = graph.detail_of(node)
    return Output(name, dtype, shape, graph.digest[node], None, node=node)


def of_nodes(here: Graph, node: int, there: Graph, other: int, name: str) -> Pair:
    """A node's shape is that in which it was first seen, and so only its size counts."""
    mine, theirs = output_at(here, name, node), output_at(there, name, other)
    return Pair(
        mine, theirs._replace(shape=mine.shape) if here.size[node] == there.size[other] else theirs
    )


def _parameters(here: Graph, there: Graph, step: int, other_step: int, when: str) -> Iterator[Pair]:
    mine, theirs = here.updates[step].after, there.updates[other_step].after
    for name, other in _names(mine, theirs).items():
        pair = of_nodes(here, mine[name], there, theirs[other], name + when)
        if all(each.digest != NO_DIGEST for each in pair):
            yield pair


def _names(mine: Mapping[str, int], theirs: Mapping[str, int]) -> dict[str, str]:
    """Pairs two runs' parameters by name, or else by their order."""
    names = {name: name for name in mine if name in theirs}
    return dict(zip(mine, theirs, strict=True)) if len(names) < len(mine) == len(theirs) else names


def _gradients(here: Graph, there: Graph, step: int) -> list[Pair]:
    """Pairs the gradients of an optimizer's first step, whose scale Adam or clipping would hide.

    One that is zero but for rounding, as that of the keys' bias in attention, is left out.
    """
    mine, theirs = here.updates[step], there.updates[step]
    names, pairs = _names(mine.after, theirs.after) if mine.gradients else {}, {}
    for key, node in mine.gradients.items():
        what, _, name = key.partition(" of ")
        other = theirs.gradients.get(f"{what} of {names.get(name)}")
        if other is not None and here.size[node] == there.size[other]:
            pair = of_nodes(here, node, there, other, f"the {key} in step {step:,}")
            pairs[pair] = max(here.exact[node, LENGTH], there.exact[other, LENGTH])
    least = CLOSE * max(pairs.values(), default=0.0)
    return [pair for pair, norm in pairs.items() if norm > least]


def _named(here: Graph, there: Graph, *, has_parameters: bool) -> tuple[list[Pair], list[str]]:
    """Pairs results by name, and also returns the names of those that only one run gave.

    What a variable merely held may be a setting, a time or an intermediate value. So it counts only
    if it was computed from an array, and if no other result stands for it.
    """
    theirs = {each.name: each for each in there.outputs}
    pairs = [Pair(each, theirs[each.name]) for each in here.outputs if each.name in theirs]
    both = {each.name for each in pairs}
    given = (x for graph in (here, there) for x in graph.outputs if x.standing == "given")
    alone = [each.name for each in given if each.name not in both]
    found = {
        standing: [
            x
            for x in pairs
            if x.here.standing == standing and (standing == "given" or _is_computed(x, here, there))
        ]
        for standing in ("given", "checked", "held", "returned")
    }
    asked, held = found["given"] + found["checked"], found["held"]
    if has_parameters:
        late = [x for x in held if is_made_after(here, x.here.node, here.ends[-1])]
        return asked + [each for each in late if each.has_one_shape], alone
    further = [*_summarized(found["checked"], held, here, there)]
    if not found["given"]:
        further += _unchecked([*held, *_renamed(here, there, both)], asked, here, there)
        further += () if asked else held
    return asked + further + list(_discarded(found["returned"], here, there)), alone


def _summarized(
    checked: Sequence[Pair], held: Sequence[Pair], here: Graph, there: Graph
) -> Iterator[Pair]:
    """Yields the arrays of which a test checks only a part or a statistic, as in `y.max() < 1`."""
    mine, theirs = ({x[side].node: x for x in held if x[side].shape} for side in (0, 1))
    for pair in checked:
        sources = _sources(here, pair.here.node, mine), _sources(there, pair.there.node, theirs)
        yield from (mine[node] for node in sources[0] if node in mine)
        unnamed = (
            [x for x in sources[0] if x not in mine],
            [x for x in sources[1] if x not in theirs],
        )
        if [here.size[x] for x in unnamed[0]] == [there.size[x] for x in unnamed[1]]:
            for node, other in zip(*unnamed, strict=True):
                yield of_nodes(here, node, there, other, f"the array behind {pair.name}")


def _sources(graph: Graph, checked: int | None, variables: Container[int | None]) -> list[int]:
    """Returns the larger arrays from which the test's own lines computed a value."""

    def is_source(node: int) -> bool:
        site = graph.site_of(node)
        is_own = site.role in ("view", "number") or site.place.stack[:1] == (
            deepest_line(site.place),
        )
        return node in variables or not is_own

    if checked is None or is_source(checked):
        return []
    given = {x for node in graph.ancestors([checked], is_source) for x in graph.inputs(node)}
    larger = (x for x in sorted(given) if is_source(x) and graph.size[x] > graph.size[checked])
    return [each for each in larger if graph.digest[each] != NO_DIGEST]


def _renamed(here: Graph, there: Graph, known: Container[str]) -> Iterator[Pair]:
    """Pairs the arrays in variables that only one run has, if as many of them have one shape."""
    groups: dict[object, tuple[list[Output], list[Output]]] = {}
    for side, graph in enumerate((here, there)):
        held = [x for x in graph.outputs if x.standing == "held" and x.node is not None and x.shape]
        used = graph.ancestors(x for each in held for x in graph.inputs(each.node or 0))
        for each in held:
            if each.name not in known and each.node not in used:
                groups.setdefault(each.shape, ([], []))[side].append(each)
    for mine, theirs in groups.values():
        if len(mine) == len(theirs):
            yield from (x for x in map(Pair, mine, theirs) if _is_computed(x, here, there))


def _unchecked(
    held: Sequence[Pair], asked: Sequence[Pair], here: Graph, there: Graph
) -> Iterator[Pair]:
    """Yields the arrays that a test computed and then did not use, except to check a shape.

    An array of times is left out, since it does not come from data that both runs have.
    """
    checked = here.ancestors(x.here.node for x in asked if x.here.node is not None)
    arrays = {x.here.node: x for x in held if x.here.node is not None and x.here.shape}
    used = here.ancestors(x for node in arrays for x in here.inputs(node))
    is_from_data: list[bool] = []
    for node in range(max(arrays, default=-1) + 1):
        is_shared = here.size[node] > 1 and here.digest[node] in there.latest
        is_from_data.append(is_shared or any(is_from_data[x] for x in here.inputs(node)))
    for node, pair in arrays.items():
        if is_from_data[node] and node not in checked and node not in used:
            yield pair


def is_made_after(graph: Graph, node: int | None, end: int) -> bool:
    """A view gets its node only when it is taken as a value, so its base decides."""
    while node is not None and graph.site_of(node).role == "view" and graph.inputs(node):
        node = max(graph.inputs(node))
    return node is not None and node >= end


def _discarded(pairs: Sequence[Pair], here: Graph, there: Graph) -> Iterator[Pair]:
    """Yields what models returned that no other result was made from, if both runs called alike."""
    calls = [[x.name for x in graph.outputs if x.standing == "returned"] for graph in (here, there)]
    if not pairs or Counter(calls[0]) != Counter(calls[1]):
        return
    used = here.ancestors(
        x.node for x in here.outputs if x.node is not None and x.standing in ("given", "checked")
    )
    for mine, theirs in pairs:
        if mine.node is not None and theirs.node is not None and mine.node not in used:
            digests = here.digest[mine.node], there.digest[theirs.node]
            yield Pair(mine._replace(digest=digests[0]), theirs._replace(digest=digests[1]))


def _is_computed(pair: Pair, here: Graph, there: Graph) -> bool:
    """Tells an array, or a number that comes from one, from a setting, a time or garbage."""
    sides = (here, pair.here.node), (there, pair.there.node)
    if all(node is not None and x.site_of(node).names == UNTOUCHED for x, node in sides):
        return False
    if pair.here.shape:
        return True
    return _comes_from_array(here, pair.here.node) or _comes_from_array(there, pair.there.node)


def _comes_from_array(graph: Graph, node: int | None) -> bool:
    waiting, visited = [] if node is None else [node], set()
    while waiting:
        if (node := waiting.pop()) not in visited:
            if graph.size[node] > 1 or graph.site_of(node).role in ("op", "number"):
                return True
            visited.add(node)
            waiting += graph.inputs(node)
    return False


def _of_whole_run(
    pairs: Sequence[Pair], here: Graph, there: Graph, skipped: tuple[int, int]
) -> list[Pair]:
    """Leaves out the results of single steps, since a resumed run has `skipped` some of those."""

    def is_passing(pair: Pair) -> bool:
        """Tells whether a variable was held in a loop, or since before the resume."""
        output, graph = (pair.there, there) if skipped[0] else (pair.here, here)
        is_early = output.node is not None and output.node < graph.ends[max(skipped) - 1]
        return output.standing == "held" and (is_early or mine[stem(pair.name)] > 1)

    def stem(name: str) -> str:
        return re.sub(r" #\d+|\[\d+\]| \(step \d+\)", "", name)

    mine, theirs = (Counter(stem(each.name) for each in x.outputs) for x in (here, there))
    return [
        each
        for each in pairs
        if each.has_one_shape and mine[stem(each.name)] == theirs[stem(each.name)]
        if " (step " not in each.name and each.here.node is not None and each.here.shape
        if not is_passing(each)
    ]
