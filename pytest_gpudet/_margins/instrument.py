"""Instrument the user's modules at import, to expose the operands of bare comparisons.

`assert error < bound` is compiled as `assert see(error, ",") < see(bound, "<")`. The comparison
itself stays in the user's frame, with its warnings and errors. No file is changed.
"""

import ast
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from types import CodeType

from pytest_gpudet._libraries import registry
from pytest_gpudet._margins import hooks
from pytest_gpudet._patching.attributes import Undo, replace, together
from pytest_gpudet._patching.ownership import Owner, owner
from pytest_gpudet._patching.statements import last_name

_SEE = "_@gpudet"  # no source can spell it, and `import *` leaves it out
_MAY_CHECK = rb"(?m)assert[^\n]*([<>]|[(\\]\s*$)|isclose|allclose|raise AssertionError|\bfail\("
_MAY_CHECK += rb"|abs\b.*-.*<"
_ORDERS = {ast.Lt: "<", ast.LtE: "<", ast.Gt: ">", ast.GtE: ">"}
_PASS_ON = ("all", "any", "bool", "item", "logical_and")  # calls that keep a comparison's sense
_Span = tuple[int | None, ...]


def instrument_imports() -> Undo:
    """Until undone, instrument each of the user's modules that Python's own loader imports."""
    real = SourceFileLoader.get_code

    def get_code(self: SourceFileLoader, name: str) -> CodeType | None:
        __tracebackhide__ = True
        code = real(self, name)
        if type(self) is SourceFileLoader and owner(self.path) is Owner.USER:
            with suppress(OSError, SyntaxError, ValueError, RecursionError):
                return _instrumented(self.get_data(self.path), self.path) or code
        return code

    compilers = registry.overlay("prepare", lambda library: library.allow_identity(hooks.see))
    return together(replace(SourceFileLoader, "get_code", get_code), compilers.close)


def _instrumented(source: bytes, path: str) -> CodeType | None:
    if not re.search(_MAY_CHECK, source):
        return None
    with warnings.catch_warnings(action="ignore"):  # the real loader has given them
        tree = ast.parse(source, path)
        return compile(tree, path, "exec", dont_inherit=True) if instrument(tree) else None


def instrument(tree: ast.Module, rewrite: Callable[[], object] = lambda: None) -> bool:
    """Instrument a module, and return whether it has any checks.

    `rewrite` is pytest's assertion rewriting. That must come first, or its messages would quote our
    code, so the nodes to instrument are recorded before it, by position.
    """
    comparisons, calls = _find(tree)
    rewrite()
    if not (comparisons or calls):
        return False
    for node in list(ast.walk(tree)):
        if isinstance(node, ast.Compare) and _span(node) in comparisons:
            _show_operands(node, negated=comparisons[_span(node)])
        elif isinstance(node, ast.Call) and _span(node) in calls:
            node.func = _seen(node.func, "call")
    first = next(n for n, each in enumerate(tree.body) if not _must_lead(each))
    statement = ast.ImportFrom(hooks.__name__, [ast.alias("see", _SEE)], 0)
    statement.lineno = statement.end_lineno = tree.body[first].lineno
    tree.body.insert(first, ast.fix_missing_locations(statement))
    return True


def _find(tree: ast.Module) -> tuple[dict[_Span, bool], set[_Span]]:
    """Return the comparisons that are checks, each with whether it is negated, and the calls."""
    comparisons: dict[_Span, bool] = {}
    nodes = list(_outside_kernels(tree))
    names = {"isclose", "allclose"}
    names |= {x.asname for x in nodes if isinstance(x, ast.alias) and x.name in names and x.asname}
    calls = {_span(x) for x in nodes if isinstance(x, ast.Call) and _may_be_unwatched(x, names)}
    for node in nodes:
        found = dict(_checked_by(node))
        comparisons |= found
        if isinstance(node, ast.Assert):  # pytest 8 gives each part the place of the whole
            if len(senses := set(found.values())) == 1:
                comparisons[_span(node)] = senses.pop()
            if any(_span(each) in calls for each in ast.walk(node.test)):
                calls.add(_span(node))
    return comparisons, calls


def _outside_kernels(tree: ast.AST) -> Iterator[ast.AST]:
    """Walk a tree, but not the functions that a compiler may read as bytecode."""
    pending = [tree]
    while pending:
        yield (node := pending.pop())
        decorators = " ".join(map(ast.unparse, getattr(node, "decorator_list", ())))
        if not re.search(r"(jit|vectorize|cfunc|stencil)\b(?![\"'])", decorators):
            pending += ast.iter_child_nodes(node)


def _may_be_unwatched(call: ast.Call, names: set[str]) -> bool:
    return last_name(call.func) in names and not ast.unparse(call.func).startswith(
        ("np.", "numpy.")
    )


def _checked_by(node: ast.AST) -> Iterator[tuple[_Span, bool]]:
    match node:
        case ast.Assert(test):
            yield from _comparisons(test, negated=False)
        case ast.Call(func, [test, *_]) if last_name(func) in ("assert_", "assertTrue"):
            yield from _comparisons(test, negated=False)
        case ast.Call(func, [test, *_]) if last_name(func) == "assertFalse":
            yield from _comparisons(test, negated=True)
        case ast.Return(ast.expr() as test) | ast.Assign(_, test) if order := _order_of_error(test):
            # The runs show whether it is a check.
            yield from _comparisons(test, negated=order == ">")
        case ast.If(test, [*_, ast.Raise(ast.Call(func) | func) | ast.Expr(ast.Call(func))]):
            if func is not None and last_name(func) in ("AssertionError", "fail"):
                yield from _comparisons(test, negated=True)


def _order_of_error(node: ast.expr) -> str | None:
    """Return "<" or ">" if an expression holds a comparison like `abs(a - b) < bound`."""
    compared = (
        x for x in ast.walk(node) if isinstance(x, ast.Compare) and type(x.ops[0]) in _ORDERS
    )
    errors = (x for x in compared if re.search(r"abs\(.* - | - .*\.abs\(", ast.unparse(x.left)))
    return next((_ORDERS[type(each.ops[0])] for each in errors), None)


def _comparisons(node: ast.expr, *, negated: bool) -> Iterator[tuple[_Span, bool]]:
    """Yield the comparisons that decide a condition, and not those that build masks."""
    parts: list[ast.expr] = []
    match node:
        case ast.Compare(left, ops, others) if all(type(op) in _ORDERS for op in ops):
            zeros = [x for x in (left, *others) if isinstance(x, ast.Constant) and x.value == 0]
            if len(zeros) < len(ops):  # else it only asks for a sign
                yield _span(node), negated
        case ast.Compare(ast.Call(func, args), [ast.Eq()], [ast.Constant(0)]):
            if last_name(func) in ("sum", "count_nonzero"):  # so no element may meet its condition
                parts, negated = _operands(func, args), not negated
        case ast.UnaryOp(ast.Not(), operand):
            yield from _comparisons(operand, negated=not negated)
        case ast.BoolOp(_, values):
            parts = values
        case ast.BinOp(left, ast.BitAnd() | ast.BitOr(), right):
            parts = [left, right]
        case ast.GeneratorExp(element) | ast.ListComp(element):
            parts = [element]
        case ast.Call(func, args) if last_name(func) in _PASS_ON:
            parts = _operands(func, args)
    for part in parts:
        yield from _comparisons(part, negated=negated)


def _operands(function: ast.expr, args: list[ast.expr]) -> list[ast.expr]:
    return [*args, function.value] if isinstance(function, ast.Attribute) else args


def _show_operands(node: ast.Compare, *, negated: bool) -> None:
    if not all(type(op) in _ORDERS for op in node.ops):
        return
    signs = [_ORDERS[type(op)] for op in node.ops]
    if negated:
        signs = ["<" if sign == ">" else ">" for sign in signs]
    roles = [*(f"{sign}," for sign in signs[:-1]), signs[-1]]
    node.left = _seen(node.left, ",")
    node.comparators = list(map(_seen, node.comparators, roles))


def _seen(node: ast.expr, role: str) -> ast.expr:
    name, text = ast.Name(_SEE, ast.Load()), ast.Constant(role)
    call = ast.Call(name, [node, text], [])
    for each in (name, text, call):
        ast.copy_location(each, node)
    return call


def _span(node: ast.AST) -> _Span:
    names = ("lineno", "col_offset", "end_lineno", "end_col_offset")
    return tuple(getattr(node, name, None) for name in names)


def _must_lead(statement: ast.stmt) -> bool:
    """Tell whether a statement is a docstring, or an import from `__future__`."""
    if isinstance(statement, ast.Expr):
        return isinstance(statement.value, ast.Constant)
    return isinstance(statement, ast.ImportFrom) and statement.module == "__future__"
