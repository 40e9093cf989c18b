"""Note the values that a loop's variables have before its last iteration replaces them."""

from types import FrameType
from typing import Any

from pytest_gpudet._libraries import problems
from pytest_gpudet._patching.attributes import Undo
from pytest_gpudet._patching.following import follow
from pytest_gpudet._values.recorder import Origin
from pytest_gpudet._values.run import Run
from pytest_gpudet._values.unasked.held import temporaries

_MOST_READ = 10_000  # values of variables


def note_replaced(run: Run, lines: frozenset[str], digests: set[str]) -> Undo:
    """Until undone, digest what a temporary variable holds as one of `lines` is about to set it."""
    count = 0

    def enter(frame: FrameType) -> Any:
        file = frame.f_code.co_filename
        wanted = {x: n for x, n in temporaries(frame.f_code).items() if f"{file}:{n}" in lines}

        def on_event(frame: FrameType, event: str, argument: object) -> Any:
            nonlocal count
            for name in (x for x, line in wanted.items() if line == frame.f_lineno):
                count += 1
                with problems.contained("read a loop's variable"):
                    digests.update(_digests(frame.f_locals.get(name)) if count < _MOST_READ else ())
            return on_event

        return on_event if wanted else None

    return follow(enter, run.is_paused)


def _digests(value: object) -> set[str]:
    (scratch := Run(0, copy=False, everything=True)).take("", value, "", Origin.HELD, "")
    return {leaf.digest for leaf in scratch.values().values()}
