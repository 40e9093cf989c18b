"""Make one small edit to a function that is already loaded, and keep its file and its lines."""

import ast
import gc
import inspect
import sys
from collections import defaultdict
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import NamedTuple

_OF_OPERATORS = {
    ast.Add: ("flip", "left", "scale"),
    ast.Sub: ("flip", "left"),
    ast.Mult: ("left", "right", "scale"),
    ast.Div: ("left", "scale"),
    ast.MatMult: ("scale",),
}


class Edit(NamedTuple):
    code: CodeType
    number: int  # of the expression, in the order of `ast.walk`
    kind: str

    def target(self):
        return list(ast.walk(_parsed(self.code)))[self.number]

    def __str__(self):
        return f"{self.kind} `{ast.unparse(self.target())}` at {self.sites()[0]}"

    def sites(self):
        """Return each line of the statement that is edited."""
        line, tree = self.target().lineno, _parsed(self.code)
        statements = (x for x in ast.walk(tree) if isinstance(x, ast.stmt))
        spans = (range(x.lineno, x.end_lineno + 1) for x in statements)
        lines = min((each for each in spans if line in each), key=len)
        return [f"{self.code.co_filename}:{each}" for each in lines]

    def applied(self):
        """Return a context manager that can be entered many times."""
        tree = _parsed(self.code)
        tree = _Editor(list(ast.walk(tree))[self.number], self.kind).visit(tree)
        module = compile(ast.fix_missing_locations(tree), self.code.co_filename, "exec")
        edited = next(x for x in _codes_in(module) if x.co_name == self.code.co_name)
        functions = [x for x in gc.get_referrers(self.code) if isinstance(x, FunctionType)]

        @contextmanager
        def swapped():
            try:
                for function in functions:
                    function.__code__ = edited.replace(co_qualname=self.code.co_qualname)
                yield
            finally:
                for function in functions:
                    function.__code__ = self.code

        return swapped


def edits_for(function):
    """Return each edit that can be made to the lines of a model that a function runs."""
    lines = defaultdict(set)

    def trace(frame, event, argument):
        if "/transformers/models/" not in (file := frame.f_code.co_filename):
            return None
        if "modeling_" not in file or frame.f_code.co_name.startswith("<"):
            return None
        lines[frame.f_code].add(frame.f_lineno)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
    return [
        Edit(code, number, kind)
        for code in lines
        for number, node in enumerate(ast.walk(_parsed(code)))
        if getattr(node, "lineno", None) in lines[code]
        for kind in _kinds(node)
    ]


def _kinds(node):
    match node:
        case ast.BinOp():
            return _OF_OPERATORS.get(type(node.op), ())
        case ast.UnaryOp(ast.USub(), operand) if not isinstance(operand, ast.Constant):
            return ("operand",)
        case ast.Call(ast.Attribute(ast.Name("self" | "torch" | "F")), [_], []):
            return "argument", "scale"
        case ast.Constant(float()):
            return ("constant",)
    return ()


class _Editor(ast.NodeTransformer):
    def __init__(self, target, kind):
        self._target, self._kind = target, kind

    def visit(self, node):
        if node is not self._target:
            return self.generic_visit(node)
        match self._kind:
            case "flip":
                operator = ast.Sub() if isinstance(node.op, ast.Add) else ast.Add()
                edited = ast.BinOp(node.left, operator, node.right)
            case "scale":
                edited = ast.BinOp(node, ast.Mult(), ast.Constant(1.02))
            case "constant":
                edited = ast.Constant(node.value * 1.05)
            case "argument":
                return node.args[0]
            case _:
                return getattr(node, self._kind)
        return ast.copy_location(edited, node)


def _parsed(code):
    lines, first = inspect.getsourcelines(code)
    is_method = lines[0][0].isspace()  # it needs a class around it, for `super()`
    tree = ast.parse("".join(["class Holder:\n", *lines] if is_method else lines))
    return ast.increment_lineno(tree, first - 1 - is_method)


def _codes_in(code):
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield each
            yield from _codes_in(each)
