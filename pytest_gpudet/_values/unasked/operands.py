"""Collect the operands of a test's numeric checks, for --gpudet-values=all."""

import ast
import re
import sys
from collections.abc import Iterator
from types import FrameType, ModuleType

from pytest_gpudet._patching.callers import frame_owner
from pytest_gpudet._patching.ownership import Owner
from pytest_gpudet._patching.statements import current_call, last_name, resolve, statements
from pytest_gpudet._values.checks import Check, Kind, announce, is_being_compiled

_COMPARES = re.compile(r"(?i)close|equal|equiv|same|match|compare")
_CHECKS = re.compile(r"(?i)test|assert|check|verify|expect|close|equal|same|compare")
_WATCHED = re.compile(r"(np|numpy|cp|cupy)\.(allclose|isclose|array_equal)|torch\.(allclose|equal)")
_LONGEST_NAME = 60
_SHAPE_ONLY = "?"  # marks the text of an array of which only the shape is checked


def operands(statement: ast.Assert) -> dict[ast.AST, str]:
    """Return the parts that an `assert` compares, each with its source text."""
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
    texts: dict[ast.AST, str] = {each: _text(each) for each in wanted}
    return texts | {
        x: f"{_SHAPE_ONLY}{_text(x)}" for x in map(_behind_shape, found) if x is not None
    }


def _behind_shape(node: ast.expr) -> ast.Call | None:
    """Return the `f(x)` of `f(x).shape`, which no variable holds."""
    match node:
        case ast.Subscript(value):
            return _behind_shape(value)
        case ast.Attribute(ast.Call() as call, "shape" | "dtype" | "ndim"):
            return call
        case ast.Call(ast.Attribute(ast.Call() as call, "size" | "dim")):
            return call
    return None


def _is_literal_list(node: ast.expr) -> bool:
    """Return True for a literal list of integers, such as a shape, which is not a result."""
    return isinstance(node, ast.List | ast.Tuple) and all(
        isinstance(each, ast.Constant) and type(each.value) is int for each in node.elts
    )


def _text(node: ast.expr) -> str:
    text = ast.unparse(node)
    return text if len(text) <= _LONGEST_NAME else f"{text[: _LONGEST_NAME - 3]}..."


def announce_operand(value: object, text: str) -> None:
    """A rewritten `assert` calls this for each of its operands."""
    if not is_being_compiled():
        kind: Kind = "shape" if text.startswith(_SHAPE_ONLY) else "statement"
        announce(kind, "assert", {text.removeprefix(_SHAPE_ONLY): value}, sys._getframe(1))


def named_sides(check: Check, name: str, sides: dict[str, object]) -> Iterator[tuple[str, object]]:
    """Yield the sides of a test's own check, each under the text that the source has for it."""
    if check.kind == "statement":
        yield from sides.items()
    elif _is_in_test(frame := check.caller):
        call = current_call(frame, name)
        if check.kind == "builtin" and not _calls_function(call, frame):
            return
        for number, (parameter, value) in enumerate(sides.items()):
            nodes = call.args[number : number + 1] if call else []
            yield _text(nodes[0]) if nodes else f"{name}({parameter})", value


def _calls_function(call: ast.Call | None, frame: FrameType) -> bool:
    """Return True if the source calls the function itself, and not a method of that name."""
    if call is None or not isinstance(call.func, ast.Attribute):
        return call is not None
    holder = resolve(call.func.value, frame)[0]
    return holder is None or issubclass(type(holder), ModuleType)


def _is_in_test(frame: FrameType) -> bool:
    """Return True for a check in a test or its helper, and not in the code under test."""
    if frame_owner(frame) is not Owner.USER:
        return False
    statement = statements(frame.f_code.co_filename).get(frame.f_lineno)
    in_test = "@pytest_ar" in frame.f_globals or _CHECKS.search(frame.f_code.co_qualname)
    return bool(in_test or (statement and statement.asserts))
