"""Record one call of a function, and measure its results against another call's."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from pytest_gpudet._comparing.judging import elements
from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.nodes import Plan
from pytest_gpudet._patching.attributes import together
from pytest_gpudet._patching.callers import call_for_user
from pytest_gpudet._recording.graph import Graph, Output
from pytest_gpudet._recording.recording import Recording
from pytest_gpudet._values.recorder import Recorder, Values

Arrays: TypeAlias = dict[str, tuple[Any, str]]
"""The elements and the dtype of each result, by its name."""

_BUDGET = 100_000  # ops in all the further calls of one experiment
_ELEMENTS_PER_OP = 2_000  # that take as long as recording one op does
_FEWEST_CALLS = 4


class Call(NamedTuple):
    function: Callable[[], object]
    plan: Plan
    graph: Graph
    result: object

    @property
    def real(self) -> Arrays:
        return real_arrays(self.graph.outputs)

    @property
    def exact(self) -> Arrays:
        return exact_arrays(self.graph.outputs)


def affordable(calls: Sequence[Call]) -> int:
    """Returns how many further calls an experiment may make."""
    work = max(len(x.graph) + sum(x.graph.size) // _ELEMENTS_PER_OP for x in calls)
    return max(_BUDGET // work, _FEWEST_CALLS)


def positions() -> Callable[[], object]:
    """Returns what puts each generator where it is now, as often as it is called."""
    states = [(each.source, each.source.get_state()) for each in registry.loaded() if each.source]
    return together(*(partial(source.set_state, state) for source, state in states))


@contextmanager
def rewound() -> Iterator[None]:
    """Puts each generator back after the block, and those that load within it to their start."""
    __tracebackhide__ = True
    with registry.overlay("rewind", lambda x: x.source.checkpoint() if x.source else None):
        yield


def traced(function: Callable[[], object], plan: Plan) -> Call:
    __tracebackhide__ = True
    recording, depth = Recording(plan), registry.import_depth
    with recording.watching(lambda: registry.import_depth > depth):
        values = _values(result := call_for_user(function, ()))
    return Call(function, plan, recording.graph(recording.outputs.of(values)), result)


class Reruns:
    """Calls either function again, from the same generator states, with one thing changed."""

    def __init__(
        self,
        here: Call,
        there: Call,
        rewind: Callable[[], object],
        trace: Callable[[Call, Plan], Call],
    ) -> None:
        self._rewind, self._trace = rewind, trace
        self.shifted: list[Callable[[], object]] = []
        """The functions whose reruns make other nodes, as after a call that has filled a cache."""
        # Another rank may decide otherwise, and would then wait for this one.
        self._may_repeat = not (here.plan.has_collectives or there.plan.has_collectives)

    def again(self, call: Call, **changes: Any) -> Call | None:
        """Returns None if the function cannot be repeated, as one that trains a model cannot."""
        if not self._may_repeat or call.plan.changes_inputs:
            return None
        self._rewind()
        names = "other_inputs", "on_host", "rounds", "casts", "steers", "opens"
        kept = {name: getattr(call.plan, name) for name in names}
        if any(each.place.phase == "backward" for each in call.graph.sites):
            changes.pop("last", None)  # a gradient that it adds to is put back only if that is seen
        try:
            again = self._trace(call, Plan(is_at_hand=True, restores=True, **kept | changes))
            self._may_repeat = not again.plan.changes_inputs and _begins_alike(again, call)
        except Exception:  # it may have used something up
            self._may_repeat = False
        if not self._may_repeat:
            return None
        if not _is_aligned(again, call):
            self.shifted.append(call.function)
            return None
        return again


def _is_aligned(again: Call, first: Call) -> bool:
    """Tells whether the nodes that an experiment names are the same ones in its own run."""
    graph, named = again.graph, (*again.plan.wanted, *again.plan.given)
    # A value that was given may have sent the run another way.
    end = min(again.plan.given, default=len(first.graph))
    return all(
        node < len(graph) and graph.site_of(node)[:3] == first.graph.site_of(node)[:3]
        for node in named
        if node <= end
    )


def _begins_alike(again: Call, first: Call) -> bool:
    """Tells whether a call read what the first did. A steered or nudged one makes other data."""
    roles = ("weight",) if again.plan.steers or again.plan.nudges else ("weight", "given")
    graph = again.graph
    given = (graph.digest[n] for n in range(len(graph)) if graph.site_of(n).role in roles)
    return set(given) <= set(first.graph.digest)


def outputs_of(result: object) -> list[Output]:
    """Returns the results of a call that was not recorded."""
    return Recording(Plan(is_at_hand=True)).outputs.of(_values(result))


def _values(result: object) -> Values:
    __tracebackhide__ = True
    if result is None:
        raise TypeError("assert_equivalent compares what its functions return, and one gave None")
    (recorder := Recorder()).add("result", result, registry.loaded())
    return recorder.values


def real_arrays(outputs: Sequence[Output]) -> Arrays:
    return {each.name: (each.real, each.dtype) for each in outputs if each.real is not None}


def exact_arrays(outputs: Sequence[Output]) -> Arrays:
    known = (each for each in outputs if each.exact is not None)
    return real_arrays(outputs) | {each.name: (each.exact, each.dtype) for each in known}


def distances(one: Arrays, other: Arrays) -> dict[str, float]:
    """Returns the relative distance between the results of each name."""
    return {name: gap / (norm or 1.0) for name, (gap, norm) in _gaps(one, other).items()}


def overall(one: Arrays, other: Arrays) -> float:
    """Returns the relative distance between all the results, taken as one array."""
    found = _gaps(one, other).values()
    apart = math.hypot(*(gap for gap, _ in found)) / (math.hypot(*(x for _, x in found)) or 1.0)
    return min(apart, 2.0)


def _gaps(one: Arrays, other: Arrays) -> dict[str, tuple[float, float]]:
    return {
        name: elements.gap_and_norm(*x, *other[name]) for name, x in one.items() if name in other
    }
