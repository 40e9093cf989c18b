"""Find the source line of a primitive, from the traceback that JAX keeps with it."""

import functools
from collections.abc import Callable
from types import FrameType
from typing import Any

from pytest_gpudet._patching.callers import COMPREHENSIONS, Place, is_pytests, walk_stack
from pytest_gpudet._patching.ownership import Owner, owner

_TRACES = ("trace_to_jaxpr", "trace_to_jaxpr_dynamic")  # JAX's functions that make a jaxpr


def place_of(source: Any, primitive: Any, caller: Place | None = None) -> Place:
    """`caller` is the place of the primitive that holds this one's jaxpr.

    A jaxpr is cached, so the frames outside it are those of whoever called it first.
    """
    own, below = _lines(source.traceback, is_inner=caller is not None)
    is_backward = "transpose(" in str(source.name_stack)
    if caller is not None:
        is_backward |= caller.phase == "backward"
        depth = sum(owner(x.rpartition(":")[0]) is Owner.USER for x in caller.stack)
        below = below if own else (*caller.stack[depth:], *below)
        own = (*caller.stack[:depth], *own)
    phase = "backward" if is_backward else "forward"
    return Place(own[-1] if own else None, (*own, *below), f"jax.{primitive.name}", phase)


def current_source(frame: FrameType, real: Callable[[], Any]) -> Any:
    """Gives the ops of a custom backward their own lines. JAX gives them the forward call's."""
    source, has_passed_user = real(), False
    for each, kind in walk_stack(frame):
        has_passed_user |= kind is Owner.USER
        if kind is Owner.LIBRARY and each.f_code.co_name.startswith("backward_pass"):
            own = type(source.traceback).get_traceback() if has_passed_user else None
            return source.replace(traceback=own)
    return source


@functools.lru_cache(maxsize=2**14)
def _lines(traceback: Any, *, is_inner: bool) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the user's lines, and those of other libraries below them, outermost first."""
    own: list[str] = []
    below: list[str] = []
    for code, offset in zip(*traceback.raw_frames(), strict=True) if traceback else ():
        file = code.co_filename
        if is_pytests(file) or (is_inner and code.co_name in _TRACES):
            break
        line = f"{file}:{traceback.code_addr2line(code, offset)}"
        if owner(file) is Owner.USER and code.co_name not in COMPREHENSIONS:
            own.append(line)
        elif owner(file) is Owner.LIBRARY and not own and not _is_jax(file):
            below.append(line)
    return tuple(own[::-1]), tuple(below[::-1])


def _is_jax(file: str) -> bool:
    return "/jax/" in file.replace("\\", "/")
