"""Note the arrays that the user's functions return, which are results even if nobody reads them."""

import functools
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any

from pytest_gpudet._libraries import problems, registry
from pytest_gpudet._patching.attributes import Undo
from pytest_gpudet._patching.callers import COMPREHENSIONS, walk_stack
from pytest_gpudet._patching.following import follow
from pytest_gpudet._patching.ownership import Owner
from pytest_gpudet._values.recorder import Recorder
from pytest_gpudet._values.run import Run
from pytest_gpudet._values.walk import is_array, walk

_DEEPEST, _MOST_ITEMS = 4, 256


def note_returns(run: Run, lines: frozenset[str], digests: set[str]) -> Undo:
    """Until undone, digest the arrays that are returned to a function which has one of `lines`.

    An array that the callee was given, as an `out` is, still belongs to the caller.
    """

    @functools.cache
    def has_line(code: CodeType) -> bool:
        return any(f"{code.co_filename}:{line}" in lines for *_, line in code.co_lines())

    def enter(frame: FrameType) -> Any:
        callers = (x.f_code for x, owner in walk_stack(frame.f_back) if owner is Owner.USER)
        caller = next((each for each in callers if each.co_name not in COMPREHENSIONS), None)
        if caller is None or not has_line(caller):
            return None
        frame.f_trace_lines, given = False, _arrays(list(frame.f_locals.values()))

        def on_event(frame: FrameType, event: str, result: object) -> Any:
            if event == "return":
                with problems.contained("read what a function returned"):
                    new = (x for key, x in _arrays(result).items() if key not in given)
                    digests.update(_digests(new))
            return on_event

        return on_event

    return follow(enter, run.is_paused)


def _arrays(value: object) -> dict[int, object]:
    """Find the arrays in containers and dataclasses, by id. Other objects may keep spare room."""

    def is_record(each: object) -> bool:
        return hasattr(type(each), "__dataclass_fields__")

    found = walk("", value, is_record, depth=_DEEPEST, most=_MOST_ITEMS)
    return {id(each.value): each.value for each in found if is_array(each.value)}


def _digests(arrays: Iterable[object]) -> set[str]:
    recorder = Recorder(copy=False)
    for array in arrays:
        recorder.offer("", array, registry.loaded(), "")
    return {leaf.digest for leaf in recorder.values.values()}
