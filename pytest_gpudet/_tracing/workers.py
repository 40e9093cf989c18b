"""Trace the user's code in the threads that a run starts.

An ordinary trace leaves them alone, since it would disturb the very race that it looks for.
"""

from collections import Counter, defaultdict
from contextlib import ExitStack

from pytest_gpudet._libraries import registry
from pytest_gpudet._tracing.builder import TraceBuilder
from pytest_gpudet._tracing.divergence import Divergence
from pytest_gpudet._tracing.lines import LineTracer, follow
from pytest_gpudet._tracing.trace import Trace
from pytest_gpudet._tracing.watch import Observed
from pytest_gpudet._values.run import Run


def trace_threads(stack: ExitStack, observed: Observed) -> None:
    """Trace the threads that start before `stack` closes, by when `observed` has the trace."""
    builder, is_over = TraceBuilder(), False

    def is_paused() -> bool:  # a thread may outlive the run
        return is_over or registry.import_depth > 0

    def finish() -> None:
        nonlocal is_over
        is_over = True
        observed.trace = builder.build()

    stack.callback(finish)
    stack.callback(follow(LineTracer(builder, Run(0)).enter, is_paused, new_threads=True))


def compare_workers(*traces: Trace) -> Divergence:
    """Compare two such traces. Tasks may come in any order, so lines that saw the same agree."""
    one, other = map(_by_line, traces)
    unlike = ([x for x in t.steps if one[x.place.stack] != other[x.place.stack]] for t in traces)
    return Divergence(*(Trace(tuple(steps)) for steps in unlike))


def _by_line(trace: Trace) -> dict[object, Counter[object]]:
    found: dict[object, Counter[object]] = defaultdict(Counter)
    for step in trace.steps:
        found[step.place.stack].update(each.summary for each in step.readings)
    return found
