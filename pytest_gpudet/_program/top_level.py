"""Record the variables of each function that a program calls from its top level, as it returns.

A frame that is kept keeps its variables, and a profile function can find it. Profiling slows
Python, and nothing says when to switch it on again, so the program's top level is compiled with
`f(x)` as `after(before(f)(x, **ready()))`. No frame of ours comes between it and `f`.
"""

import ast
import copy
import inspect
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

from pytest_gpudet._libraries import registry
from pytest_gpudet._margins import hooks
from pytest_gpudet._margins.instrument import instrument
from pytest_gpudet._patching.callers import frame_owner, nearest
from pytest_gpudet._patching.finder import FrameFinder
from pytest_gpudet._patching.ownership import Owner, owner
from pytest_gpudet._values.run import Run
from pytest_gpudet._values.unasked.held import take_variables

_PLACEHOLDER = "the watcher of the calls at the top level"
_MOST_TURNS = 8  # of one call, in a loop
# The calls and returns for which we wait: for a launcher such as click to reach the user's
# function, and for that one, if it is only a decorator or a group of commands, to reach the next.
_LAUNCHING, _WITHIN = 300_000, 2000
_SCOPES = (
    *(ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda),
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
    getattr(ast, "TypeAlias", ast.Lambda),  # from Python 3.12 on
)


class TopLevel:
    """Watches the calls of one run."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.is_watched: list[bool] = []  # for each outermost call; the compiled code reads it
        self._turns: Counter[int] = Counter()
        self._callees: dict[int, object] = {}
        self._finder: _Finder | None = None

    def compile(self, source: str | bytes, file: str) -> CodeType:
        __tracebackhide__ = True
        if self._run.implicit is not None and not self._run.steps.alone:
            with suppress(RecursionError):
                return self._rewritten(source, file)
        return compile(source, file, "exec", dont_inherit=True)

    def _rewritten(self, source: str | bytes, file: str) -> CodeType:
        __tracebackhide__ = True
        tree = compile(source, file, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
        assert isinstance(tree, ast.Module)
        rewriter = _Rewriter(tree)
        if hooks.is_enabled():
            instrument(tree, lambda: rewriter.visit(tree))
        else:
            rewriter.visit(tree)
        self.is_watched = [True] * rewriter.statements
        code = compile(ast.fix_missing_locations(tree), file, "exec", dont_inherit=True)
        constants = (self if each == _PLACEHOLDER else each for each in code.co_consts)
        return code.replace(co_consts=tuple(constants))

    def before(self, call: int, callee: object) -> object:
        self._callees[call] = callee
        return callee

    def ready(self, call: int, may_launch: bool) -> dict[str, object]:
        """Called when the arguments have been evaluated, just before the call."""
        self.finish()  # the last call may have raised
        is_own = _leads_to_own_code(self._callees.pop(call))
        if is_own or may_launch:
            self._finder = _Finder(sys._getframe(1), is_sure=is_own)
        return {}

    def after(self, statement: int | None, result: object) -> object:
        names = self.finish()
        if statement is not None:
            self._turns[statement] += 1
            if self._turns[statement] > _MOST_TURNS:
                self.is_watched[statement] = False
                why = f"its variables are compared only in the first {_MOST_TURNS + 1} iterations"
                self._run.left_out |= dict.fromkeys(names, why)
        return result

    def finish(self) -> list[str]:
        """Record the variables of the last call. Returns the functions that had any values."""
        finder, self._finder, names = self._finder, None, []
        for frame in finder.stop() if finder else ():
            assert self._run.implicit is not None
            code, before = frame.f_code, len(self._run.implicit.values)
            take_variables(frame.f_locals, code, {}, prefix=f"{code.co_name}:")
            if len(self._run.implicit.values) > before:
                names.append(code.co_name)
        return names


class _Finder(FrameFinder):
    """Keeps the frames of the user's functions that one call enters."""

    def __init__(self, top: FrameType, *, is_sure: bool) -> None:
        """`is_sure`: the call is known to reach the user's code, however long that takes."""
        self._top, self._is_sure = top, is_sure
        super().__init__(sys.maxsize if is_sure else _LAUNCHING)

    def look(self, frame: FrameType, event: str) -> None:
        code = frame.f_code
        if event == "call" and frame_owner(frame) is Owner.USER and self._is_entry(frame):
            self.frames[code] = frame
            may_go_on = frame.f_back is not self._top or code.co_freevars
            self.events_left = _WITHIN if may_go_on else 0
        elif event == "return" and self.frames.get(code) is frame:
            self.events_left = _LAUNCHING
        elif not registry.import_depth:  # which only the first run has
            self.events_left -= 1
            if "_dynamo" in code.co_filename and code.co_name in ("compile_wrapper", "_fn"):
                self.events_left = 0  # `torch.compile` would try to compile us

    def _is_entry(self, frame: FrameType) -> bool:
        code = frame.f_code
        is_function = code.co_flags & inspect.CO_OPTIMIZED and code.co_name.isidentifier()
        if not is_function or code.co_flags & inspect.CO_GENERATOR or code in self.frames:
            return False
        caller = nearest(frame.f_back, Owner.USER)
        if caller is self._top:  # a library calls many methods of a model or a dataset
            return self._is_sure or "." not in code.co_qualname.rpartition("<locals>.")[2]
        if caller is None or self.frames.get(caller.f_code) is not caller:
            return False
        wrapped = (caller.f_locals.get(name) for name in caller.f_code.co_freevars)
        return any(code in _codes(each) for each in wrapped)


def _leads_to_own_code(callee: object) -> bool:
    return any(owner(code.co_filename) is Owner.USER for code in _codes(callee))


def _codes(callee: Any) -> Iterator[CodeType]:
    """The code of a Python function, and of those that it wraps."""
    for _ in range(20):
        if type(callee) in (MethodType, partial):
            callee = callee.func if type(callee) is partial else callee.__func__
        elif type(callee) is FunctionType:
            yield callee.__code__
            callee = vars(callee).get("__wrapped__")


class _Rewriter(ast.NodeTransformer):
    def __init__(self, tree: ast.Module) -> None:
        self.statements = self._calls = 0
        self._is_within_call = False
        self._last = {id(node) for each in _last_statements(tree.body) for node in ast.walk(each)}
        functions = (x for x in ast.walk(tree) if isinstance(x, ast.FunctionDef))
        self._functions = {each.name for each in functions}

    def visit(self, node: ast.AST) -> Any:
        return node if isinstance(node, _SCOPES) else super().visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        """Its annotation may be kept as text."""
        node.value = node.value and self.visit(node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        names = {each.id for each in (node.func, *node.args) if isinstance(each, ast.Name)}
        may_launch = id(node) in self._last or bool(names & self._functions)
        statement, plain = None, None
        if not self._is_within_call:
            plain = copy.deepcopy(node)
            statement, self.statements = self.statements, self.statements + 1
        self._is_within_call = True
        self.generic_visit(node)
        self._is_within_call, self._calls = plain is None, self._calls + 1
        node.func = _hook(node, "before", ast.Constant(self._calls), node.func)
        ready = _hook(node, "ready", ast.Constant(self._calls), ast.Constant(may_launch))
        node.keywords.append(ast.keyword(None, ready))
        watched = _hook(node, "after", ast.Constant(statement), node)
        if plain is None:
            return watched
        # After a few iterations, a loop continues with the call as it was written.
        test = ast.Subscript(_attribute("is_watched"), ast.Constant(statement), ast.Load())
        return ast.copy_location(ast.IfExp(test, watched, plain), node)


def _attribute(name: str) -> ast.expr:
    return ast.Attribute(ast.Constant(_PLACEHOLDER), name, ast.Load())


def _hook(place: ast.AST, name: str, *arguments: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Call(_attribute(name), list(arguments), []), place)


def _last_statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Find the statements with which a program may end, where it may call a launcher."""
    for last in body[-1:]:
        if isinstance(last, ast.If | ast.Try | ast.With):
            yield from _last_statements(last.body)
            yield from _last_statements(getattr(last, "orelse", []))
        else:
            yield last
