"""Choose the results: the values of two runs, and the parameters and gradients of their steps."""

import re
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from pytest_gpudet._comparing.results import values
from pytest_gpudet._comparing.results.pairs import Pair, of_nodes
from pytest_gpudet._libraries.digests import is_from_device
from pytest_gpudet._libraries.sketches import LENGTH
from pytest_gpudet._recording.graph import NO_DIGEST, Graph
from pytest_gpudet._recording.outputs import UNNAMED
from pytest_gpudet._values.limits import CLOSE

_ON_RANK = re.compile(r" on rank \d+")
_SAVED_AT = re.compile(r" \(step (\d+)\)")
_ENDS_LATER = (
    "the resumed run ends after {:,} steps in all, and the other after {:,}. Check the counter "
    "that the resume restores, or pass --steps to compare only as far as both go"
)
_ENDS_EARLIER = (
    "The resumed run ends after {:,} steps in all and the other after {:,}, so they are compared "
    "as far as both go. If both should end at one step, check the counter that the resume restores."
)


class Chosen(NamedTuple):
    pairs: list[Pair]
    mismatch: str | None  # what differs beside the results' numbers
    remarks: list[str]
    gap: str | None  # why some of a resumed run's steps could not be compared


def chosen(
    here: Graph, there: Graph, offsets: tuple[int, int], is_training: bool, has_optimizer: bool
) -> Chosen:
    """`offsets` has the number of steps that each run skipped, by resuming."""
    (mine, theirs), mismatch, remarks, gap = offsets, None, [], None
    counts = len(here.updates) + mine, len(there.updates) + theirs
    has_steps = is_training and bool(here.updates and there.updates)
    here, there = _renumbered(here, mine), _renumbered(there, theirs)
    pairs, alone = values.named(here, there, has_parameters=has_steps and has_optimizer)
    is_cut = here.is_cut_short or there.is_cut_short
    has_failed = "failed" in (here.ending, there.ending)  # so it gave only some of its results
    if mine or theirs:
        remarks.append(f"The resumed run joins the other at step {mine or theirs:,}.")
    if not has_optimizer:
        [name] = here.updates[0].after
        remarks.append(f"With no optimizer to count, each change of {name} is a step.")
    if is_cut:
        pairs = [] if has_steps else _last_arrays(here, there)
    elif has_steps and (mine or theirs):
        pairs = _of_whole_run(pairs, here, there, offsets)
        resumed, whole = counts if mine else counts[::-1]
        if resumed != whole:
            pairs = [each for each in pairs if _SAVED_AT.search(each.name)]
        if resumed < whole:
            remarks.append(_ENDS_EARLIER.format(resumed, whole))
        elif resumed > whole:
            gap = _ENDS_LATER.format(resumed, whole)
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
    return Chosen(list(_distinct(pairs, here, there)), mismatch, remarks, gap)


def _renumbered(graph: Graph, skipped: int) -> Graph:
    """Names what a resumed run saves by the step of the whole run."""

    def step(match: re.Match[str]) -> str:
        return f" (step {int(match[1]) + skipped})"

    outputs = [each._replace(name=_SAVED_AT.sub(step, each.name)) for each in graph.outputs]
    return replace(graph, outputs=outputs) if skipped else graph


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
        return re.sub(r" #\d+|\[\d+\]", "", name)

    mine, theirs = (Counter(stem(each.name) for each in x.outputs) for x in (here, there))
    return [
        each
        for each in pairs
        if each.has_one_shape and mine[stem(each.name)] == theirs[stem(each.name)]
        if each.here.node is not None and each.here.shape
        if not is_passing(each) and not each.name.startswith(UNNAMED)  # that hides its step
    ]
