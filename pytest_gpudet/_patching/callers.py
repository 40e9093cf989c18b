"""Find the line on whose behalf a patched function was called."""

import functools
import inspect
import linecache
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from types import FrameType
from typing import NamedTuple

from pytest_gpudet._patching.ownership import Owner, owner

_LONGEST_QUOTE = 160
COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
"""Frames that are only part of a line of the function around them."""
RESUMES = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
"""The flags of code whose frame may be suspended, and go on under other callers."""


class Place(NamedTuple):
    """Where something happened. Unknown fields are None."""

    where: str | None  # the deepest file:line of the user's own code
    stack: tuple[str, ...] = ()  # the user's lines down to that one, and then the library's
    op: str | None = None  # the op, kernel or library function
    phase: str | None = None  # "forward" or "backward"
    module: str | None = None  # a PyTorch module's path and class

    @property
    def key(self) -> tuple[str | None, str | None, str | None]:
        """Identifies one op on one line, regardless of the call stack."""
        return self.op, self.where, self.phase

    @property
    def origin(self) -> tuple[str | None, str | None]:
        """The op and the deepest line, even a library's, which all callers share."""
        return self.op, self.stack[-1] if self.where in self.stack else self.where

    def shortened(self, shorten: Callable[[str], str]) -> "Place":
        where = self.where and shorten(self.where)
        return self._replace(where=where, stack=tuple(map(shorten, self.stack)))


class Caller(NamedTuple):
    site: str  # file:line, in the user's code if any is on the stack
    route: str  # the functions from there to the call; stable when a file is edited
    importing: bool  # a library made the call while it was being imported
    frame: FrameType  # that of the site


def frame_owner(frame: FrameType) -> Owner:
    return owner(frame.f_code.co_filename)


def walk_stack(frame: FrameType | None) -> Iterator[tuple[FrameType, Owner]]:
    """Yield this frame and then its callers, each with the owner of its code."""
    while frame is not None:
        yield frame, owner(frame.f_code.co_filename)
        frame = frame.f_back


def nearest(frame: FrameType | None, *owners: Owner) -> FrameType | None:
    """Return this frame or its closest caller whose code belongs to one of `owners`."""
    return next((each for each, kind in walk_stack(frame) if kind in owners), None)


def caller_of_ours(frame: FrameType | None) -> FrameType | None:
    """Return the frame that called into our own code, or into the test runner's."""
    return next((each for each, kind in walk_stack(frame) if kind is not Owner.RUNNER), None)


def find_caller(start: FrameType | None) -> Caller | None:
    """Return the caller, or None if the call comes from the test runner or the standard library."""
    route: list[str] = []
    library, importing, route_is_whole = None, False, False
    for frame, kind in walk_stack(start):
        if kind is Owner.RUNNER:
            break
        if kind is Owner.IMPORTER:
            importing = True
        elif not route_is_whole:
            route.append(frame.f_code.co_name)
        if kind is Owner.USER:
            return Caller(site_of(frame), " ".join(route), importing, frame)
        if kind is Owner.LIBRARY:
            library = library or frame
        elif kind is Owner.GENERATED:  # pinned entropy follows the route, which must not change
            route_is_whole |= owner(frame.f_globals.get("__file__") or "") is Owner.USER
    return Caller(site_of(library), " ".join(route), importing, library) if library else None


def call_for_user(function: Callable[..., object], arguments: Iterable[object]) -> object:
    """Call a function, and attribute its ops to the user even if it belongs to a library."""
    __tracebackhide__ = True
    return function(*arguments)


def site_of(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def source_line(site: str) -> str:
    """Return the source at file:line as one printable line, or "" if it is unavailable."""
    file, _, number = site.rpartition(":")
    text = linecache.getline(file, int(number)).strip() if number.isdecimal() else ""
    text = "".join(each if each.isprintable() else " " for each in text)
    return text if len(text) <= _LONGEST_QUOTE else f"{text[: _LONGEST_QUOTE - 3]}..."


@functools.cache
def is_pytests(file: str) -> bool:
    """Whether a frame is pytest calling a hook. The test's own stack begins below that."""
    return f"{os.sep}pluggy{os.sep}" in file


def own_stack(frame: FrameType | None) -> tuple[str, ...]:
    """The user's lines that led to this frame, outermost first."""
    sites = []
    for each, kind in walk_stack(frame):
        if kind is Owner.USER and each.f_code.co_name not in COMPREHENSIONS:
            sites.append(site_of(each))
        elif is_pytests(each.f_code.co_filename):
            break
    return tuple(reversed(sites))


def library_stack(frame: FrameType | None) -> tuple[str, ...]:
    """The libraries' lines between the user's deepest one and this frame."""
    below = takewhile(lambda pair: pair[1] is not Owner.USER, walk_stack(frame))
    return tuple(site_of(each) for each, kind in below if kind is Owner.LIBRARY)[::-1]
