"""Collect the arrays and models that a test holds when it ends, for --gpudet-values=all."""

import dis
import functools
import inspect
import linecache
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from pytest_gpudet._libraries import problems
from pytest_gpudet._patching.finder import FrameFinder
from pytest_gpudet._values import active
from pytest_gpudet._values.recorder import Origin
from pytest_gpudet._values.unasked.assertions import wrapped

_MOST_EVENTS = 5000  # the most calls that decorators may make before the test's own function


def holding(
    test: Callable[..., Any], name: str, shared: Mapping[str, object]
) -> Callable[..., Any]:
    """Wrap `test` to record its variables as it ends. `shared` has its shared fixtures."""
    code = getattr(inspect.unwrap(test), "__code__", None)
    return wrapped(test, lambda: _taking_variables(code, name, shared), lambda result: result)


class _TestFinder(FrameFinder):
    """Finds the frame with the test's name, or failing that, the innermost wrapped function's."""

    def __init__(self, code: CodeType | None, name: str) -> None:
        self._code, self._name = code, name
        super().__init__(_MOST_EVENTS)

    def look(self, frame: FrameType, event: str) -> None:
        self.events_left -= 1
        if event == "call" and (frame.f_code is self._code or frame.f_code.co_name == self._name):
            self.frames = {frame.f_code: frame}
            self.events_left = 0 if frame.f_code.co_name == self._name else self.events_left


@contextmanager
def _taking_variables(
    code: CodeType | None, name: str, shared: Mapping[str, object]
) -> Iterator[None]:
    __tracebackhide__ = True
    if (finder := _TestFinder(code, name)).is_blocked:
        problems.listener("gpudet cannot see a test's variables while a profiler is running.")
    try:
        yield
    finally:
        for frame in finder.stop():
            take_variables(frame.f_locals, frame.f_code, shared)


def take_variables(
    variables: Mapping[str, object], code: CodeType, shared: Mapping[str, object], prefix: str = ""
) -> None:
    if (run := active.run) is None:
        return
    file, lines = code.co_filename, last_assignments(code)
    for name, value in list(variables.items()):
        is_given = name in shared and shared[name] is value
        is_literal = type(value) in (float, tuple) and any(value is x for x in code.co_consts)
        if name.isidentifier() and not (name.startswith("__") or is_given or is_literal):
            line = lines.get(name, code.co_firstlineno)
            text = linecache.getline(file, line)
            run.take(prefix + name, value, f"{file}:{line}", Origin.HELD, text)


@functools.lru_cache(maxsize=16)
def last_assignments(code: CodeType) -> dict[str, int]:
    lines = {}
    for each in dis.get_instructions(code):
        stores = each.opname.startswith("STORE_") and each.opname not in ("STORE_ATTR",)
        if stores and each.positions and each.positions.lineno:
            names = each.argval if isinstance(each.argval, tuple) else [each.argval]
            # From Python 3.13 on, one instruction may store two names, or store one and load one.
            for name in names[: each.opname.count("STORE")]:
                lines[name] = each.positions.lineno
    return lines
