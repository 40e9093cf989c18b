"""What a line of the user's code names and calls, from its source and its frame."""

import ast
import functools
import inspect
import linecache
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from types import CodeType, FrameType, MemberDescriptorType
from typing import Any, NamedTuple

UNKNOWN: Any = object()
# Calls that only convert, look up, check or record what they are given.
PASSING = re.compile(
    r"record|assert.*|approx|(all|is)close|print|len|range|zip|enumerate|isinstance|super"
    r"|int|float|bool|str|list|tuple|dict|items|keys|values|get|setdefault|append|extend"
    r"|(as)?(any)?array|asnumpy|astype|copy|clone|detach|cpu|numpy|item|tolist|block_until_ready"
    r"|state_dict|reshape|ravel|arange|(zeros|ones|full)(_like)?|u?(int|float)(8|16|32|64)"
)
_LOGS = ("debug", "info", "warning")
_FORM = re.compile(r"shape|ndim|size|dim|dtype|device|len|type|isinstance|hasattr")


class Statement(NamedTuple):
    """A simple statement, or the head of a compound one, with whatever shares its lines."""

    first: int
    last: int
    names: tuple[tuple[str, ast.expr, bool], ...]  # each with its text, and whether it is assigned
    updates: frozenset[str]  # the names that it both reads and assigns
    calls: tuple[ast.Call, ...]  # outermost first
    computes: bool  # it does more than hand on, record or check a value that it was given
    makes: bool  # its outermost call is no mere conversion or look-up
    seeds: bool
    returns: bool
    asserts: bool
    raises: bool
    checks_form: bool  # it asserts only on shapes, types and the like
    hides: bool  # what it is given may act other than through its variables and its result
    displays_set: bool  # it has a set in braces
    loops_within: bool  # from Python 3.12 on, a comprehension's line comes again for each item
    stores: bool  # it assigns to an item, or gives a call an `out`
    form: int  # a digest of its syntax and names, but not of its constants
    constants: tuple[float, ...]  # the numbers that it spells out


@functools.lru_cache(maxsize=256)
def statements(file: str) -> dict[int, Statement]:
    """Return a file's statements by each of their lines, or none if its source cannot be had."""
    groups: dict[int, list[tuple[ast.AST, ast.AST]]] = {}
    for node in _nodes(file):
        if isinstance(node, ast.stmt) and (parts := _own_expressions(node)):
            lines = range(node.lineno, max(each.end_lineno or 0 for each in parts) + 1)
            group = next((groups[line] for line in lines if line in groups), [])
            group += [(node, each) for each in parts]
            groups |= dict.fromkeys(lines, group)
    made: dict[int, Statement] = {}
    for group in groups.values():
        if id(group) not in made:
            made[id(group)] = _statement(group)
    return {line: made[id(group)] for line, group in groups.items()}


def statements_of(code: CodeType) -> dict[int, Statement]:
    """As `statements`, but a lambda is a `return` of its own, whatever statement holds it."""
    file = code.co_filename
    return _of_lambda(file, code) if code.co_name == "<lambda>" else statements(file)


@functools.lru_cache(maxsize=256)
def _of_lambda(file: str, code: CodeType) -> dict[int, Statement]:
    def holds(body: Any, span: Any) -> bool:
        begins = (body.lineno, body.col_offset) <= (span[0], span[2])
        return bool(begins and (span[1], span[3]) <= (body.end_lineno, body.end_col_offset))

    spans = [each for each in code.co_positions() if each[3]]
    bodies = [
        x.body
        for x in _nodes(file)
        if isinstance(x, ast.Lambda) and x.lineno == code.co_firstlineno
    ]
    # Of those that hold equally much of its code, the innermost.
    body = max(reversed(bodies), key=lambda x: sum(holds(x, each) for each in spans), default=None)
    if body is None:
        return {}
    statement = _statement([(ast.copy_location(ast.Return(body), body), body)])
    return dict.fromkeys(range(statement.first, statement.last + 1), statement)


def _nodes(file: str) -> Iterable[ast.AST]:
    try:
        return ast.walk(ast.parse("".join(linecache.getlines(file))))
    except (SyntaxError, ValueError, RecursionError):
        return ()


def _own_expressions(node: ast.stmt) -> list[ast.expr]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return []
    children = [*ast.iter_child_nodes(node)]
    children += [x for each in getattr(node, "items", ()) for x in ast.iter_child_nodes(each)]
    return [each for each in children if isinstance(each, ast.expr)]


def _statement(group: list[Any]) -> Statement:
    nodes = [node for _, part in group for node in ast.walk(part)]
    calls = tuple(node for node in nodes if isinstance(node, ast.Call))
    called = [last_name(call.func) for call in calls]
    makes = any(not PASSING.fullmatch(name) for name in called)
    hands_on = all(isinstance(each, ast.Return | ast.Assert | ast.Expr) for each, _ in group)
    operators = ast.BinOp | ast.IfExp | ast.comprehension | ast.Yield
    operates = any(isinstance(node, operators) for node in nodes)
    targets = (node.target for node in nodes if isinstance(node, ast.comprehension))
    bound = {x.id for each in targets for x in ast.walk(each) if isinstance(x, ast.Name)}
    uses = [
        (ast.unparse(node), node, isinstance(getattr(node, "ctx", 0), ast.Store))
        for _, part in reversed(group)
        for node in _references(part, bound)
    ]
    read = {text for text, _, assigned in uses if not assigned}
    read |= {ast.unparse(each.target) for each, _ in group if isinstance(each, ast.AugAssign)}
    syntax = [*nodes, *(getattr(each, "op", each) for each, _ in group)]
    constants = [node.value for node in nodes if isinstance(node, ast.Constant)]
    return Statement(
        min(each.lineno for each, _ in group),
        max(part.end_lineno for _, part in group),
        tuple({each[0]: each for each in uses}.values()),
        frozenset(text for text, _, assigned in uses if assigned and text in read),
        calls,
        computes=makes or operates or not hands_on,
        makes=bool(called) and not PASSING.fullmatch(called[0]),
        seeds=any("seed" in name.lower() for name in called),
        returns=any(isinstance(each, ast.Return) for each, _ in group),
        asserts=any(isinstance(each, ast.Assert) for each, _ in group),
        raises=any(isinstance(each, ast.Raise) for each, _ in group),
        checks_form=all(_is_form(each) for each, _ in group),
        hides=any(_hides(each) for each, _ in group),
        displays_set=any(isinstance(node, ast.Set | ast.SetComp) for node in nodes),
        loops_within=bool(bound) and not any(isinstance(x, ast.For | ast.While) for x, _ in group),
        stores=any(map(_stores, nodes)),
        form=zlib.crc32(" ".join(type(x).__name__ + last_name(x) for x in syntax).encode()),
        constants=tuple(x for x in constants if isinstance(x, int | float)),
    )


def _stores(node: ast.AST) -> bool:
    if isinstance(node, ast.Subscript):
        return isinstance(node.ctx, ast.Store)
    return isinstance(node, ast.keyword) and node.arg == "out"


def _is_form(node: ast.AST) -> bool:
    """Whether a check, or an operand of one, is the same whatever numbers an array holds."""
    match node:
        case ast.Assert(test=x) | ast.Expr(value=x) | ast.UnaryOp(operand=x) | ast.Subscript(x):
            return _is_form(x)
        case ast.BoolOp(values=parts) | ast.Tuple(elts=parts):
            return bool(parts) and all(map(_is_form, parts))
        case ast.Compare(left, [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
            return True
        case ast.Compare(left, [ast.Eq() | ast.NotEq()], [right]):
            return _is_form(left) or _is_form(right)
        case ast.Compare(left, _, [ast.Constant() | ast.Tuple()]):
            return _is_form(left)
        case ast.Call(func, args) if re.fullmatch("assert.*|tuple|list", last_name(func)):
            return any(map(_is_form, args[:2]))
        case ast.Call(func):
            return bool(_FORM.fullmatch(last_name(func)))
    return isinstance(node, ast.Attribute) and bool(_FORM.fullmatch(node.attr))


def _hides(node: ast.AST) -> bool:
    """Whether a statement may act out of our sight, as a branch or a method call may."""
    match node:
        case ast.Expr(ast.Call(func)):
            return not (isinstance(func, ast.Name) or last_name(func) in _LOGS)
    return not isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Return)


def _references(node: ast.AST, bound: set[str]) -> Iterator[ast.expr]:
    """The longest chains of names, such as `self.layer.weight` or `params["w"]`.

    None goes through the `bound` variables of a comprehension, which the frame does not have.
    """
    is_free = not bound or not any(getattr(each, "id", None) in bound for each in ast.walk(node))
    if isinstance(node, ast.expr) and _is_chain(node) and is_free:
        yield node
        children: Any = [node.slice] if isinstance(node, ast.Subscript) else []
    else:
        children = ast.iter_child_nodes(node)
    for child in children:
        yield from _references(child, bound)


def _is_chain(node: ast.expr) -> bool:
    while isinstance(node, ast.Attribute | ast.Subscript):
        if isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Constant | ast.Name):
            return False
        node = node.value
    return isinstance(node, ast.Name)


def last_name(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "?")


def current_call(frame: FrameType, name: str | None = None) -> ast.Call | None:
    """The call that a frame is making now. In a rewritten `assert`, only its name may tell."""
    code = frame.f_code
    *_, last_line, _, last_column = next(islice(code.co_positions(), frame.f_lasti // 2, None))
    statement = statements(code.co_filename).get(frame.f_lineno)
    calls = [x for x in (statement.calls if statement else ()) if name in (None, last_name(x.func))]
    exact = (x for x in calls if (x.end_lineno, x.end_col_offset) == (last_line, last_column))
    return next(exact, calls[0] if name and len(calls) == 1 else None)


def resolve(node: ast.expr, frame: FrameType) -> tuple[Any, bool]:
    """The value of a chain, as far as it can be followed without running anyone's code, and
    whether that was to its end."""
    if isinstance(node, ast.Constant):
        return node.value, True
    if isinstance(node, ast.Name):
        scopes = frame.f_locals, frame.f_globals, frame.f_builtins
        value = next((scope[node.id] for scope in scopes if node.id in scope), UNKNOWN)
        return value, value is not UNKNOWN
    if not isinstance(node, ast.Attribute | ast.Subscript):
        return UNKNOWN, False
    holder, whole = resolve(node.value, frame)
    if not whole:
        return holder, False
    if isinstance(node, ast.Attribute):
        value = _attribute(holder, node.attr)
    else:
        value = _item(holder, *resolve(node.slice, frame))
    return (holder, False) if value is UNKNOWN else (value, True)


def _attribute(holder: Any, name: str) -> Any:
    own = attributes(holder)
    if name in own:
        return own[name]
    for registry_name in ("_parameters", "_buffers", "_modules"):  # of a PyTorch module
        if isinstance(registered := own.get(registry_name), dict) and name in registered:
            return registered[name]
    found = inspect.getattr_static(holder, name, UNKNOWN)
    return UNKNOWN if hasattr(type(found), "__get__") else found


def attributes(value: Any) -> Mapping[str, Any]:
    """Return the attributes that the object itself holds, in its dict or its slots."""
    try:
        own: Mapping[str, Any] = object.__getattribute__(value, "__dict__")
        return own
    except AttributeError:
        classes = (vars(each) for each in type(value).__mro__ if "__slots__" in vars(each))
        slots = (each for own in classes for each in own.items())
        members = ((name, each) for name, each in slots if isinstance(each, MemberDescriptorType))
        return {name: getattr(value, name, None) for name, _ in members}


def _is_sequence(value: Any) -> bool:
    kind = type(value)
    is_array = (kind.__module__, kind.__name__) == ("numpy", "ndarray") and value.ndim > 0
    return kind in (list, tuple) or is_array


def _item(holder: Any, key: Any, known: bool) -> Any:
    if known and type(key) in (int, str) and issubclass(type(holder), dict):
        return dict.get(holder, key, UNKNOWN)
    if known and type(key) is int and _is_sequence(holder):
        return holder[key] if -len(holder) <= key < len(holder) else UNKNOWN
    return UNKNOWN
