"""Trace the user's code in the threads that a run starts.

An ordinary trace leaves them alone, since it would disturb the very race that it looks for.
"""

import threading
from collections import Counter, defaultdict
from contextlib import ExitStack
from types import FrameType
from typing import Any

from pytest_gpudet._libraries import registry
from pytest_gpudet._patching.following import follow
from pytest_gpudet._recording.digests import DigestRecording, Trace
from pytest_gpudet._recording.variables import VariableRecorder
from pytest_gpudet._tracing.divergence import Divergence
from pytest_gpudet._tracing.watch import Observed
from pytest_gpudet._values.run import Run


def trace_threads(stack: ExitStack, observed: Observed) -> None:
    """Trace the threads that start before `stack` closes, by when `observed` has the trace."""
    recording, own, is_over = DigestRecording(), threading.local(), False

    def is_paused() -> bool:  # a thread may outlive the run
        return is_over or registry.import_depth > 0

    def enter(frame: FrameType) -> Any:
        if not hasattr(own, "lines"):
            own.lines = VariableRecorder(recording, Run(0))
        return own.lines.enter(frame)

    def finish() -> None:
        nonlocal is_over
        is_over = True
        observed.trace = recording.trace()

    stack.callback(finish)
    stack.callback(follow(enter, is_paused, new_threads=True))


class WorkerDivergence(Divergence):
    """Tasks may come in any order, so a line agrees if it saw the same values in both runs."""

    def __init__(self, a: Trace, b: Trace) -> None:
        super().__init__(a, b)
        one, other = _by_line(a), _by_line(b)
        self._agreeing = {line for line, digests in one.items() if digests == other[line]}

    def same(self, mine: int, theirs: int) -> bool:
        return self.site(mine).place.stack in self._agreeing or super().same(mine, theirs)


def _by_line(trace: Trace) -> dict[object, Counter[int]]:
    found: dict[object, Counter[int]] = defaultdict(Counter)
    for node, digest in enumerate(trace.graph.digest):
        if trace.graph.detail_of(node).dtype != "attributes":
            found[trace.graph.site_of(node).place.stack][digest] += 1
    return found
