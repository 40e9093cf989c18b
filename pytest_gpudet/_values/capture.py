"""Values from tests that record none: what they return, and what they give to assertions."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.adapter import Library, Undo
from pytest_gpudet._patching.code_swap import intercept
from pytest_gpudet._values import active


def record_return(stack: ExitStack, item: Any) -> None:
    """Until `stack` closes, the test records what it would return, and so draws no warning."""
    instance = item.instance  # first, since pytest 8.0 takes it from `obj`
    stack.callback(setattr, item, "obj", test := item.obj)
    item.obj = _recording_function(test) if inspect.isfunction(test) else _recording(test)
    if hasattr(instance, "asyncSetUp"):  # unittest looks an async test up on the instance
        setattr(instance, item.name, item.obj)


def _recording(test: Callable[..., Any]) -> Callable[..., Any]:
    def take(result: object) -> object:
        __tracebackhide__ = True
        if result is None or hasattr(result, "__await__") or hasattr(result, "__aiter__"):
            return result  # for pytest, or an async plugin, to deal with
        if active.run is not None:
            active.run.recorder.add("return", result, registry.loaded(), _last_line(test))
        return None

    def call(*args: Any, **kwargs: Any) -> object:
        __tracebackhide__ = True
        return take(test(*args, **kwargs))

    async def call_async(*args: Any, **kwargs: Any) -> object:
        __tracebackhide__ = True
        return take(await test(*args, **kwargs))

    if inspect.isasyncgenfunction(test):
        return test
    return functools.wraps(test)(call_async if inspect.iscoroutinefunction(test) else call)


_recording_function = functools.lru_cache(maxsize=1)(_recording)  # a method is new in each run


def _last_line(test: Callable[..., Any]) -> str:
    code = getattr(inspect.unwrap(test), "__code__", None)
    return f"{code.co_filename}:{max(line or 0 for *_, line in code.co_lines())}" if code else ""


def offer(name: str, value: object, where: str) -> None:
    """Take a value from an assertion, if it is one that every run will make in the same turn."""
    run = active.run
    if run is None or run.asserting or run.recorder.values:
        return
    if run.thread == threading.get_ident() and not registry.import_depth:
        run.asserted.offer(name, value, registry.loaded(), where)


def watch_assertions(library: Library) -> Undo:
    undos = ExitStack()
    for function in library.assertions():
        if undo := intercept(function, _assertion):
            undos.callback(undo)
    return undos.close


def _assertion(real: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    __tracebackhide__ = True
    run = active.run
    if run is None or run.asserting or run.thread != threading.get_ident():
        return real(*args, **kwargs)
    frame = sys._getframe(3)  # past the interception
    while (
        frame.f_back
        and ".testing" in frame.f_globals.get("__name__", "")
        and (frame.f_code.co_name.startswith("assert_"))
    ):
        frame = frame.f_back
    actual = args[0] if args else kwargs.get(real.__code__.co_varnames[0])
    offer(real.__name__, actual, f"{frame.f_code.co_filename}:{frame.f_lineno}")
    run.asserting = True
    try:
        return real(*args, **kwargs)
    finally:
        run.asserting = False
