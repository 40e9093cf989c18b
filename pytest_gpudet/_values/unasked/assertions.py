"""Values from tests that record none: what they return, and what they give to assertions."""

import functools
import inspect
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any

from pytest_gpudet._libraries import registry
from pytest_gpudet._patching.callers import find_caller, site_of
from pytest_gpudet._values import active
from pytest_gpudet._values.checks import Check
from pytest_gpudet._values.recorder import Origin
from pytest_gpudet._values.unasked.operands import named_sides

_CONSTANTS = (int, bool, str, bytes, type(None))


def recording(test: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `test` to record what it returns, and to return None, as pytest requires."""
    return _recording_function(test) if inspect.isfunction(test) else _recording(test)


def _recording(test: Callable[..., Any]) -> Callable[..., Any]:
    def take(result: object) -> object:
        __tracebackhide__ = True
        if result is None or hasattr(result, "__await__") or hasattr(result, "__aiter__"):
            return result  # for pytest, or an async plugin, to deal with
        if active.run is not None:
            active.run.recorder.add("return", result, registry.loaded(), _last_line(test))
        return None

    return wrapped(test, nullcontext, take)


def wrapped(
    test: Callable[..., Any],
    around: Callable[[], AbstractContextManager[object]],
    take: Callable[[object], object],
) -> Callable[..., Any]:
    """Return a test of the same kind, that runs within `around()` and returns `take(result)`."""

    def call(*args: Any, **kwargs: Any) -> object:
        __tracebackhide__ = True
        with around():
            return take(test(*args, **kwargs))

    async def call_async(*args: Any, **kwargs: Any) -> object:
        __tracebackhide__ = True
        with around():
            return take(await test(*args, **kwargs))

    if inspect.isasyncgenfunction(test):
        return test
    return functools.wraps(test)(call_async if inspect.iscoroutinefunction(test) else call)


_recording_function = functools.lru_cache(maxsize=1)(_recording)  # methods are not cached


def _last_line(test: Callable[..., Any]) -> str:
    code = getattr(inspect.unwrap(test), "__code__", None)
    return f"{code.co_filename}:{max(line or 0 for *_, line in code.co_lines())}" if code else ""


def offer(name: str, operands: dict[str, object], where: str) -> None:
    """Record an assertion's operands, if every run makes its assertions in the same order."""
    run = active.run
    if run is None or run.asserting or run.is_fixture or run.thread != threading.get_ident():
        return
    if (run.has_recorded and run.implicit is None) or run.is_paused():
        return
    (_, first), *others = operands.items()
    asserted, libraries = run.asserted, registry.loaded()
    asserted.skipped += not asserted.offer(name, first, libraries, where)
    for parameter, value in others:
        origin = Origin.CHECKED if _is_a_bound(value, first) else Origin.OPERAND
        if origin is Origin.OPERAND or (run.implicit and type(value) not in _CONSTANTS):
            asserted.offer(f"{name}({parameter})", value, libraries, where, origin)


def _is_a_bound(value: object, first: object) -> bool:
    """Return True if a second operand is a plain constant bound, as in `x > 0`."""
    if type(value) in _CONSTANTS:
        return True
    items = value if isinstance(value, list | tuple) else [value]
    plain = all(type(each) in (int, float, complex, bool) for each in items)
    return plain and bool(getattr(first, "shape", None))


def take_operands(check: Check) -> None:
    """Take the two sides of a check as values of the run."""
    __tracebackhide__ = True
    name, sides = check.function.rpartition(".")[2], dict(islice(check.arguments.items(), 2))
    run = active.run
    if check.kind == "assertion":
        caller = find_caller(check.caller)
        offer(name, sides, caller.site if caller else "")
    elif check.kind not in ("shape", "comparison") and run and run.implicit and not run.is_paused():
        for text, value in named_sides(check, name, sides):
            run.take(text, value, site_of(check.caller), Origin.CHECKED, text)
