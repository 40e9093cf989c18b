"""Name the library function or kernel that a line of the user's code calls."""

import ast
import re
from types import FrameType, ModuleType

from pytest_gpudet._libraries import registry
from pytest_gpudet._patching.functions import unpatched
from pytest_gpudet._patching.ownership import is_own
from pytest_gpudet._patching.statements import (
    PASSING,
    Statement,
    current_call,
    last_name,
    resolve,
    statements_of,
)

# Where a line calls several library functions, one with such a name is the likely one.
_LIKELY = re.compile(r"\bat\b|scatter|segment|cumsum|bincount|rand|rng|empty|shuffle|sample")
POOLS = re.compile(r"(concurrent\.futures|joblib|multiprocessing|threading)\.")


def library_call(statement: Statement, frame: FrameType) -> tuple[str | None, int]:
    """Name the library function or kernel that a statement calls, with its line."""
    found = [(each, *name) for each in statement.calls if (name := _callee(each.func, frame))]
    likely = [each for each in found if each[2]] or [x for x in found if _LIKELY.search(x[1])]
    likely = likely or [each for each in found if POOLS.match(each[1])]
    if not likely and len({name for _, name, _ in found}) != 1:
        return None, statement.first
    call, chosen, _ = (likely or found)[0]
    return chosen, call.func.end_lineno or statement.first


def call_in_progress(frame: FrameType) -> str | None:
    """Name the library function that a frame is calling now."""
    if call := current_call(frame):
        return (_callee(call.func, frame, passing=True) or [None])[0]
    statement = statements_of(frame.f_code).get(frame.f_lineno)
    return library_call(statement, frame)[0] if statement else None


def _callee(node: ast.expr, frame: FrameType, *, passing: bool = False) -> tuple[str, bool] | None:
    """Return a library function's name and whether it is a kernel, or None for any other."""
    if isinstance(node, ast.Call) and last_name(node.func) == "get_function" and node.args:
        name, known = resolve(node.args[0], frame)
        return (name, True) if known and isinstance(name, str) else None
    if isinstance(node, ast.Subscript):  # as in kernel[grid](...)
        node = node.value if not resolve(node, frame)[1] else node
    if not passing and PASSING.fullmatch(last_name(node)):
        return None
    value, whole = resolve(node, frame)
    for library in registry.loaded() if whole else ():
        if kernel := library.kernel_name(value):
            return kernel, True
    name = _dotted(node, frame)
    return (name, False) if name else None


def _dotted(node: ast.expr, frame: FrameType) -> str | None:
    """Return a library's public name for something, such as `numpy.random.Generator.random`."""
    value, whole = resolve(node, frame)
    value = unpatched(value)
    if whole and isinstance(value, ModuleType):
        return None if is_own(value.__name__) else value.__name__
    if isinstance(node, ast.Subscript) and not whole:
        return _dotted(node.value, frame)
    if isinstance(node, ast.Attribute):
        in_module = isinstance(resolve(node.value, frame)[0], ModuleType)
        if (in_module or not whole) and (outer := _dotted(node.value, frame)):
            return f"{outer}.{node.attr}"
    if not whole:
        return None
    named = value if callable(value) and hasattr(value, "__qualname__") else type(value)
    module = getattr(named, "__module__", None) or type(value).__module__
    if is_own(module) or module == "builtins":
        return None
    public = re.sub(r"\._.*", "", module)
    is_ufunc = type(value).__name__ == "ufunc"
    return f"{public}.{value.__name__ if is_ufunc else named.__qualname__}"
