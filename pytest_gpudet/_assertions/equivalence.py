"""Call two functions from the same generator states, and compare all that they compute."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from pytest_gpudet._comparing.comparison import parting_of
from pytest_gpudet._comparing.graph import Graph, Output
from pytest_gpudet._comparing.parting import Parting
from pytest_gpudet._comparing.recording import Recording, outputs_of
from pytest_gpudet._libraries import registry
from pytest_gpudet._patching.callers import call_for_user, source_line
from pytest_gpudet._values.recorder import Recorder, Values

_COMPILED = "the ops agree when they run eagerly, so the difference comes from torch.compile"


def compared(a: Callable[[], object], b: Callable[[], object]) -> tuple[Parting, object, object]:
    """Returns how `b` compares with `a`, and the results of each."""
    __tracebackhide__ = True
    start = _positions()
    with _rewound():
        there, first = _traced(a)
    here, second = _traced(b)
    found = _parting(here, there)
    if "torch.compile" in here.hidden_by | there.hidden_by and found.verdict != "differs":
        # A trace runs compiled code eagerly, so only further calls show what that code gives.
        start.close()
        with _rewound():
            theirs = _values(first := call_for_user(a, ()))
        mine = _values(second := call_for_user(b, ()))
        found = _of_compiled(found, here, there, mine, theirs)
    found = found.on_either_side("only the first function")
    return replace(found, text=source_line(found.place.where or "")), first, second


def _positions() -> ExitStack:
    """Returns what puts each generator where it is now."""
    stack = ExitStack()
    for library in registry.loaded():
        if library.source:
            stack.callback(library.source.checkpoint())
    return stack


@contextmanager
def _rewound() -> Iterator[None]:
    """Puts each generator back after the block, and those that load within it to their start."""
    __tracebackhide__ = True
    with registry.overlay("rewind", lambda x: x.source.checkpoint() if x.source else None):
        yield


def _traced(function: Callable[[], object]) -> tuple[Graph, object]:
    __tracebackhide__ = True
    recording, depth = Recording(), registry.import_depth
    with recording.watching(lambda: registry.import_depth > depth):
        values = _values(result := call_for_user(function, ()))
    return recording.graph(outputs_of(values)), result


def _values(result: object) -> Values:
    __tracebackhide__ = True
    if result is None:
        raise TypeError("assert_equivalent compares what its functions return, and one gave None")
    (recorder := Recorder()).add("result", result, registry.loaded())
    return recorder.values


def _parting(here: Graph, there: Graph) -> Parting:
    return parting_of(here, there) or Parting("same")


def _of_compiled(
    eager: Parting, here: Graph, there: Graph, mine: Values, theirs: Values
) -> Parting:
    """Judges the compiled results by the noise that the eager ops are found to have."""

    def with_results(graph: Graph, values: Values) -> Graph:
        traced = {each.name: each.digest for each in graph.outputs}
        outputs: list[Output] = [
            x._replace(stands_for=traced.get(x.name)) for x in outputs_of(values)
        ]
        return replace(graph, outputs=outputs)

    found = _parting(with_results(here, mine), with_results(there, theirs))
    if found.verdict == "same" or found.verdict == eager.verdict:
        return found
    unplaced = Parting(found.verdict, why=_COMPILED, compared=found.compared, result=found.result)
    return replace(unplaced, result_distance=found.result_distance)
