"""The `Check` event for each check that a run makes, and the hooks that emit it."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, Literal, NamedTuple

from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.adapter import Library
from pytest_gpudet._patching.attributes import Undo, together
from pytest_gpudet._patching.code_swap import observe_all
from pytest_gpudet._values import active

Kind = Literal["assertion", "function", "builtin", "statement", "shape", "comparison"]
"""The first three kinds come from a library's `assertions`, `checks` and `watch_checks`.
A statement is one operand of an `assert`, and a shape is an array whose shape that checks. Only a
sweep sees a comparison, such as `error < bound`.
"""
_UNITTEST = ("Equal", "NotEqual", "AlmostEqual", "NotAlmostEqual", "Less", "LessEqual", "Greater")
_UNITTEST_MORE = ("GreaterEqual", "ListEqual", "TupleEqual", "SequenceEqual", "DictEqual")


class Check(NamedTuple):
    """A check that is about to be made. A listener must not keep it, since it holds a frame."""

    kind: Kind
    function: str  # such as "numpy.testing.assert_allclose"
    arguments: dict[str, Any]  # These include defaults, and start with the two compared values.
    caller: FrameType


listeners: list[Callable[[Check], object]] = []
"""Each receives the checks of a run's own thread, except those within an assertion."""


def announce(kind: Kind, function: str, arguments: dict[str, Any], caller: FrameType) -> bool:
    """Pass a check to the listeners, and return whether they received it."""
    __tracebackhide__ = True
    run = active.run
    if run is None or run.asserting or run.thread != threading.get_ident():
        return False
    for listener in dict.fromkeys(listeners):  # a pytest within a test adds ours twice
        listener(Check(kind, function, arguments, caller))
    return True


def is_being_compiled() -> bool:
    """Return True if torch.compile is tracing the caller, since it cannot trace `announce`."""
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def watch(stack: ExitStack, listener: Callable[[Check], object], *, everything: bool) -> None:
    """Pass the libraries' assertions to `listener` until `stack` closes.

    With `everything`, it also gets `allclose` and similar functions, and unittest's checks.
    """

    def watch_library(library: Library) -> Undo:
        return observe_all(library.assertions(), _assertion)

    def watch_more(library: Library) -> Undo:
        return together(observe_all(library.checks(), _function), library.watch_checks(_builtin))

    listeners.append(listener)
    stack.callback(listeners.remove, listener)
    stack.enter_context(registry.overlay("watch the assertions of", watch_library))
    stack.enter_context(registry.overlay("watch the graphs of", lambda x: x.watch_captures()))
    if everything:
        stack.enter_context(registry.overlay("watch the checks of", watch_more))
        if case := getattr(sys.modules.get("unittest"), "TestCase", None):
            methods = (getattr(case, f"assert{name}") for name in (*_UNITTEST, *_UNITTEST_MORE))
            stack.callback(observe_all(methods, _function))


_builtin = functools.partial(announce, "builtin")


@contextmanager
def _assertion(frame: FrameType) -> Iterator[None]:
    __tracebackhide__ = True
    run = active.run
    if run is None or not announce("assertion", *_call(frame), frame.f_back or frame):
        yield
        return
    run.asserting = True
    try:
        # An assertion writes each of its many temporary arrays before it reads them.
        with registry.overlay("stop filling the memory of", lambda x: x.pause_host_fill()):
            yield
    finally:
        run.asserting = False


def _function(frame: FrameType) -> None:
    if active.run is None or active.run.asserting:
        return
    caller = frame.f_back or frame
    while caller.f_back and caller.f_code.co_name == "wrapper":  # a decorator of the check
        caller = caller.f_back
    if caller.f_code.co_filename != frame.f_code.co_filename:  # Skip a check's inner calls.
        announce("function", *_call(frame), caller)


def _call(frame: FrameType) -> tuple[str, dict[str, Any]]:
    """Return the public name and the arguments of the function that has just been entered."""
    package, name = frame.f_globals["__name__"].partition(".")[0], frame.f_code.co_name
    arguments = {key: value for key, value in frame.f_locals.items() if key != "self"}
    return f"{package}{'.testing' if name.startswith('assert_') else ''}.{name}", arguments
