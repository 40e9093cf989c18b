"""Find the variables that serve one iteration of a loop, and note the values that they take."""

import ast
import linecache
from collections import Counter
from collections.abc import Iterator
from types import FrameType
from typing import Any

from pytest_gpudet._libraries import problems
from pytest_gpudet._patching.attributes import Undo
from pytest_gpudet._patching.following import follow
from pytest_gpudet._values.recorder import Origin
from pytest_gpudet._values.run import Run
from pytest_gpudet._values.unasked.held import last_assignments

_MOST_READ = 10_000  # values of variables
_LOOPS = ast.For, ast.AsyncFor, ast.While


def is_temporary(name: str, where: str) -> bool:
    """Whether a variable that this line sets is only computed with, in a loop that sets it."""
    file, _, line = where.rpartition(":")
    try:
        scope: ast.AST = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return False
    for each in ast.walk(scope):  # the innermost comes last
        is_function = isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef)
        if is_function and each.lineno <= int(line) <= each.end_lineno:  # type: ignore[attr-defined]
            scope = each
    effects = (each for each in ast.walk(scope) if _may_have_effects(each))
    if any(next(_uses(each, name, ()), None) for each in effects):
        return False
    uses = list(_uses(scope, name, ()))
    setting = {loops[-1:] for is_store, loops in uses if is_store}
    is_within = (any((loop,) in setting for loop in loops) for _, loops in uses)
    return bool(uses) and all(is_within)


def _may_have_effects(node: ast.AST) -> bool:
    """A call or an attribute may keep a value where no comparison sees it, as in a file."""
    targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
    return isinstance(node, ast.Expr) or any(isinstance(x, ast.Attribute) for x in targets)


def _uses(
    node: ast.AST, name: str, loops: tuple[ast.AST, ...]
) -> Iterator[tuple[bool, tuple[ast.AST, ...]]]:
    """Yield whether each use is an assignment, and the loops around it."""
    if isinstance(node, ast.Name) and node.id == name:
        yield isinstance(node.ctx, ast.Store), loops
    for child in ast.iter_child_nodes(node):
        is_repeated = isinstance(node, _LOOPS) and child not in node.orelse
        yield from _uses(child, name, (*loops, node) if is_repeated else loops)


def note_replaced(run: Run, lines: frozenset[str], digests: Counter[str]) -> Undo:
    """Until undone, digest what a variable holds as one of `lines` is about to set it anew."""
    count = 0

    def enter(frame: FrameType) -> Any:
        file, assigned = frame.f_code.co_filename, last_assignments(frame.f_code)
        wanted = {name: line for name, line in assigned.items() if f"{file}:{line}" in lines}
        latest: dict[str, list[str]] = {}

        def on_event(frame: FrameType, event: str, argument: object) -> Any:
            nonlocal count
            for name in (x for x, n in wanted.items() if event == "return" or n == frame.f_lineno):
                count += 1
                with problems.contained("read a loop's variable"):
                    found = _digests(frame.f_locals.get(name)) if count < _MOST_READ else []
                    # A line of several parts is entered more than once for each assignment.
                    digests.update(found if found != latest.get(name) else ())
                    latest[name] = found
            return on_event

        return on_event if wanted else None

    return follow(enter, run.is_paused)


def _digests(value: object) -> list[str]:
    (scratch := Run(0, copy=False, everything=True)).take("", value, "", Origin.HELD, "")
    return [leaf.digest for leaf in scratch.values().values()]
