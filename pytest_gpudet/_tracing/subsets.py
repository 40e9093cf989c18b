"""Compare the traces of two calls on different batches, whose arrays have different shapes.

All the rows of the first batch are in the second. So wherever the code treats rows apart, each
number of the first call is among those of the second, however it has laid them out.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from pytest_gpudet._libraries import registry
from pytest_gpudet._patching.callers import Place
from pytest_gpudet._tracing.parting import Comparison
from pytest_gpudet._tracing.trace import Trace, is_array, keys
from pytest_gpudet._tracing.watch import watch
from pytest_gpudet._values import active
from pytest_gpudet._values.flatten import flatten
from pytest_gpudet._values.run import Run

_MOST_BYTES = 512 * 2**20  # for one trace


@dataclass(frozen=True)
class _Numbers:
    digest: str
    distinct: Any = field(compare=False)  # their bit patterns, sorted


class _NumbersTrace(Trace):
    def __init__(self) -> None:
        super().__init__()
        self._known: dict[str, _Numbers] = {}
        self._bytes = 0

    def measure(self, array: Any) -> Any:
        if not is_array(array):
            return ""
        try:
            [(_, raw, *_)] = flatten("", array, registry.loaded())
            digest = f"{raw.dtype} {xxhash.xxh3_64_hexdigest(raw.data)}"
            if digest not in self._known and self._bytes < _MOST_BYTES:
                width = min(len(raw.data) // int(np.prod(raw.shape)), 8)
                distinct = np.unique(np.frombuffer(raw.data, f"u{width}"))
                self._known[digest] = _Numbers(digest, distinct)
                self._bytes += distinct.nbytes
            return self._known[digest]
        except Exception:
            return ""


class _Subsets(Comparison):
    def same(self, one: object, other: object) -> bool:
        """Plain numbers are left out, since the size of the batch is often one."""
        if not (isinstance(one, _Numbers) and isinstance(other, _Numbers)):
            return True
        return one == other or bool(np.isin(one.distinct, other.distinct, assume_unique=True).all())


def where_they_part(part: Callable[[], object], whole: Callable[[], object]) -> Place | None:
    traces = []
    for call in (part, whole, part):  # from one line, so that their stacks are alike
        run, trace = Run(0), _NumbersTrace()
        run.imports_anew = True  # the caller may be a module's own code
        with active.As(run), ExitStack() as stack:
            watch(stack, run, trace=trace)
            call()
        traces.append(trace)
    _forget_state(traces[0], traces[2])
    return next((each.place for each in _Subsets(*traces[:2]).partings()), None)


def _forget_state(trace: Trace, again: Trace) -> None:
    """What differs between two calls on one batch is a state, such as a running mean."""
    twins = dict(zip(keys(again), again.steps, strict=True))
    for number, key in enumerate(keys(trace)):
        step = trace.steps[number]
        if twin := twins.get(key):
            seen = (x if x in twin.seen else x._replace(digest="") for x in step.seen)
            inputs = (x if x in twin.inputs else "" for x in step.inputs)
            trace.steps[number] = step._replace(seen=tuple(seen), inputs=tuple(inputs))
