"""Watch a run: trace it, replay its ops, or freeze some of them."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from pytest_gpudet._libraries import problems, registry
from pytest_gpudet._libraries.ops import Emulation, OpTask, Replayed, Reproducer
from pytest_gpudet._patching.callers import Place
from pytest_gpudet._patching.following import follow
from pytest_gpudet._values.difference import differences
from pytest_gpudet._values.recorder import Recorder
from pytest_gpudet._values.run import Run

if TYPE_CHECKING:  # they import NumPy, which most runs do without
    from pytest_gpudet._recording.digests import DigestRecording, Trace


class VaryingOp(NamedTuple):
    """An op that gave different bits from identical inputs."""

    place: Place
    replays: int
    results: int
    rounding: bool  # the differences are small enough for the order of a sum to explain
    emulated: str | None = None  # see `Replayed`
    reproducer: Reproducer | None = None


@dataclass
class Observed:
    """What watching a run has shown."""

    # These four are the `OpTask`'s, which cannot itself be sent to another process.
    refused: set[Place]
    lacking: set[str]
    hidden_by: set[str]
    emulation: Emulation | None
    trace: "Trace | None" = None
    varying: list[VaryingOp] = field(default_factory=list)
    returned: set[str] = field(default_factory=set)  # see `note_returns`
    replaced: Counter[str] = field(default_factory=Counter)  # see `note_replaced`


def watch(
    stack: ExitStack,
    run: Run,
    task: OpTask,
    trace: "DigestRecording | None",
    *,
    replay: bool = False,
) -> Observed:
    """Watch the run. The result is filled in when `stack` closes."""
    observed = Observed(task.refused, task.lacking, task.hidden_by, task.emulation)

    def on_varying(found: Replayed) -> None:
        is_rounding = _is_rounding(*found.outputs)
        observed.varying.append(VaryingOp(*found[:3], is_rounding, *found[4:]))

    task.nodes, task.on_varying = trace, on_varying if replay else None
    if trace is not None:
        build = problems.contained("read the trace")(trace.trace)
        stack.callback(lambda: setattr(observed, "trace", build()))
    stack.enter_context(registry.overlay("watch the ops of", lambda each: each.watch_ops(task)))
    if trace is not None:
        from pytest_gpudet._recording.variables import VariableRecorder

        lines = VariableRecorder(trace, run)
        stack.callback(follow(lines.enter, lambda: run.is_paused() or not trace.is_ours()))
    return observed


def _is_rounding(a: Any, b: Any) -> bool:
    first, second = Recorder(), Recorder()
    first.offer("", a, registry.loaded(), "")
    second.offer("", b, registry.loaded(), "")
    found = [each.rounding for each in differences(first.values, second.values)]
    return bool(found) and all(found)
