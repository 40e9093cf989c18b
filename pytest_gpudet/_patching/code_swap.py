"""See the calls of a Python function, under whatever names it has been imported.

The function gets a copy of its own code with the body inside a `with` statement. No frame of ours
comes between it and its caller, so its warnings and its tracebacks point where they always did.
"""

import __future__

import ast
import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from types import CodeType, FrameType, FunctionType
from typing import Any, TypeAlias

from pytest_gpudet._patching.attributes import Undo, lock, replace, together

Observer: TypeAlias = Callable[[FrameType], AbstractContextManager[object] | None]
"""Receives the function's frame when a call begins, with the arguments in `f_locals`.

If it returns a context manager, the call runs inside it.
"""

_PLACEHOLDER = "the observers of this function"


def observe(function: Callable[..., Any], observer: Observer) -> Undo | None:
    """Tell `observer` of each call, until undone. Only a plain Python function can be observed."""
    target = inspect.unwrap(function)
    if not isinstance(target, FunctionType) or target.__closure__:
        return None
    with lock:
        if (watch := _watches.get(target.__code__)) is None:
            watch = _Watch(target.__code__)
            _watches.update({target.__code__: watch, watch.code: watch})
        if not watch.observers:
            watch.unswap = replace(target, "__code__", watch.code)
        watch.observers.append(observer)

    def undo() -> None:
        with lock:
            watch.observers.remove(observer)
            if not watch.observers:
                watch.unswap()

    return undo


def observe_all(functions: Iterable[Callable[..., Any]], observer: Observer) -> Undo:
    """Observe each of the functions, or none if one of them cannot be observed."""
    with ExitStack() as stack:
        for undo in filter(None, (observe(each, observer) for each in functions)):
            stack.callback(undo)
        return stack.pop_all().close


class _Watch:
    """The context manager that a function's new code holds among its constants."""

    def __init__(self, original: CodeType) -> None:
        code = _with_body_in_context(original)
        constants = (self if each == _PLACEHOLDER else each for each in code.co_consts)
        self.code = code.replace(co_consts=tuple(constants), co_qualname=original.co_qualname)
        self.observers: list[Observer] = []
        self.unswap = together()
        self._calls: dict[int, ExitStack] = {}  # by the id of the frame

    def __enter__(self) -> None:
        __tracebackhide__ = True
        frame = sys._getframe(1)
        with ExitStack() as stack:
            for observer in dict.fromkeys(self.observers):  # a pytest within a test adds ours twice
                if (context := observer(frame)) is not None:
                    stack.enter_context(context)
            self._calls[id(frame)] = stack.pop_all()

    def __exit__(self, *exception: Any) -> None:
        __tracebackhide__ = True
        self._calls.pop(id(sys._getframe(1))).__exit__(*exception)


_watches: dict[CodeType, _Watch] = {}  # by a function's own code, and by its new code


def _with_body_in_context(original: CodeType) -> CodeType:
    lines, first = inspect.getsourcelines(original)
    is_indented = lines[0][0].isspace()
    tree: Any = ast.parse("".join(["if True:\n", *lines] if is_indented else lines))
    ast.increment_lineno(tree, first - 1 - is_indented)
    definition = tree.body[0].body[0] if is_indented else tree.body[0]
    start = int(ast.get_docstring(definition) is not None)
    block = ast.With([ast.withitem(ast.Constant(_PLACEHOLDER))], definition.body[start:])
    definition.body[start:] = [ast.copy_location(block, block.body[0])]
    future = original.co_flags & __future__.annotations.compiler_flag
    module = compile(ast.fix_missing_locations(tree), original.co_filename, "exec", future, True)
    codes = (each for each in module.co_consts if isinstance(each, CodeType))
    code = next((each for each in codes if each.co_name == original.co_name), None)
    if code is None or _names(code) != _names(original):
        raise OSError(f"the source of {original.co_qualname} is not the one that is running")
    return code


def _names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    return frozenset(code.co_names), frozenset(code.co_varnames)
