"""Under --gpudet-values=all: the operands of a test's numeric checks, whatever they look like."""

import ast
import re
import sys
import threading
from contextlib import ExitStack
from types import FrameType, ModuleType

from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.adapter import Library
from pytest_gpudet._patching.attributes import Undo, together
from pytest_gpudet._patching.callers import frame_owner, site_of
from pytest_gpudet._patching.code_swap import observe_all
from pytest_gpudet._patching.ownership import Owner
from pytest_gpudet._patching.statements import current_call, last_name, resolve, statements
from pytest_gpudet._values import active
from pytest_gpudet._values.recorder import Origin
from pytest_gpudet._values.run import Run

_COMPARES = re.compile(r"(?i)close|equal|equiv|same|match|compare")
_CHECKS = re.compile(r"(?i)test|assert|check|verify|expect|close|equal|same|compare")
_WATCHED = re.compile(r"(np|numpy|cp|cupy)\.(allclose|isclose|array_equal)|torch\.(allclose|equal)")
_UNITTEST = (
    *(
        "Equal",
        "NotEqual",
        "AlmostEqual",
        "NotAlmostEqual",
        "Less",
        "LessEqual",
        "Greater",
        "GreaterEqual",
    ),
    *("ListEqual", "TupleEqual", "SequenceEqual", "DictEqual"),
)
_LONGEST_NAME = 60


def operands(statement: ast.Assert) -> dict[ast.AST, str]:
    """The parts of an `assert` that it compares, each with its text."""
    found: list[ast.expr] = []
    for node in ast.walk(statement.test):
        if isinstance(node, ast.Compare):
            if not any(isinstance(op, ast.Is | ast.IsNot | ast.In | ast.NotIn) for op in node.ops):
                found += [node.left, *node.comparators]
        elif isinstance(node, ast.Call) and not _WATCHED.fullmatch(ast.unparse(node.func)):
            name = last_name(node.func)
            receiver = [node.func.value] if isinstance(node.func, ast.Attribute) else []
            if _COMPARES.search(name):
                found += [*receiver, *node.args[:2]]
            elif name in ("isfinite", "isnan", "isinf"):
                found += [*receiver, *node.args[:1]]
    skipped = ast.Constant | ast.Starred | ast.NamedExpr
    wanted = (each for each in found if not (isinstance(each, skipped) or _is_literal_list(each)))
    return {each: _text(each) for each in wanted}


def _is_literal_list(node: ast.expr) -> bool:
    """Whether it spells out integers, as a shape does. They are no result of the test."""
    return isinstance(node, ast.List | ast.Tuple) and all(
        isinstance(each, ast.Constant) and type(each.value) is int for each in node.elts
    )


def _text(node: ast.expr) -> str:
    text = ast.unparse(node)
    return text if len(text) <= _LONGEST_NAME else f"{text[: _LONGEST_NAME - 3]}..."


def take_operand(value: object, text: str) -> None:
    """What a rewritten `assert` calls for each of its operands."""
    if not _is_being_compiled() and (run := _run()) is not None:
        run.take(text, value, site_of(sys._getframe(1)), Origin.CHECKED, text)


def _is_being_compiled() -> bool:
    """By torch.compile, which reads this very code, and must find nothing that it refuses."""
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def _run() -> Run | None:
    """The run in progress, if every run will make this check in the same turn."""
    run = active.run
    if run is None or run.implicit is None or run.asserting or run.thread != threading.get_ident():
        return None
    return None if run.is_paused() else run


def watch(stack: ExitStack) -> None:
    """Until `stack` closes, see the calls of `allclose` and its kin, and of unittest's checks."""

    def watch_library(library: Library) -> Undo:
        return together(observe_all(library.checks(), _check), library.watch_checks(_builtin_check))

    stack.enter_context(registry.overlay("watch the checks of", watch_library))
    if case := getattr(sys.modules.get("unittest"), "TestCase", None):
        stack.callback(observe_all((getattr(case, f"assert{x}") for x in _UNITTEST), _check))


def _check(frame: FrameType) -> None:
    code, caller = frame.f_code, frame.f_back or frame
    is_method = code.co_varnames[0] == "self"
    names = code.co_varnames[is_method : is_method + 2]
    while caller.f_back and caller.f_code.co_name == "wrapper":  # a decorator of the check
        caller = caller.f_back
    if caller.f_code.co_filename != code.co_filename:  # else it is a part of another check
        _take(caller, code.co_name, {name: frame.f_locals.get(name) for name in names})


def _builtin_check(frame: FrameType, function: str, given: dict[str, object]) -> None:
    """The frame may be calling something else that led here, or the method of the same name."""
    if _run() is None or (call := current_call(frame, function)) is None:
        return
    holder = resolve(call.func.value, frame)[0] if isinstance(call.func, ast.Attribute) else None
    if holder is None or issubclass(type(holder), ModuleType):
        _take(frame, function, given)


def _take(frame: FrameType, function: str, given: dict[str, object]) -> None:
    """Only from a test or its helpers. The code under test may make checks of its own."""
    if (run := _run()) is None or frame_owner(frame) is not Owner.USER:
        return
    statement = statements(frame.f_code.co_filename).get(frame.f_lineno)
    in_test = "@pytest_ar" in frame.f_globals or _CHECKS.search(frame.f_code.co_qualname)
    if not (in_test or (statement and statement.asserts)):
        return
    call = current_call(frame, function)
    for number, (parameter, value) in enumerate(given.items()):
        nodes = call.args[number : number + 1] if call else []
        text = _text(nodes[0]) if nodes else f"{function}({parameter})"
        run.take(text, value, site_of(frame), Origin.CHECKED, text)
