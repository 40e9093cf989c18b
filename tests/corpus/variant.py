"""One way to run a program: its precision, its sound rewrites, and at most one fault.

A program is a function that takes a `Variant`, prepares its inputs, and returns the function to
compare. It asks the variant at each point where it could be written in another way:

    if v.alt("fused"): ...              # a rewrite that computes the same thing
    if v.bug("no_mask"): ...            # a fault that changes the exact values
    scale = 0.25 * v.off("scale")       # a number that is wrong by 0.01% to 10%
    if v.loses("half_sum"): ...         # a fault that only loses digits

The right lines of a fault are those of the statement that asks for it. Where the fault acts
elsewhere, as a setting does, `at` is a regular expression for the text of the other right lines.
"""

import ast
import hashlib
import inspect
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

DTYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "autocast": torch.float32,
}


class Unsuitable(Exception):
    """These settings do not go together, so others must be drawn."""


def uniform(*key):
    """Return a number in [0, 1) that depends only on the key, and uses no generator."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=6).digest()) / 2**48


@dataclass
class Variant:
    seed: int  # decides the inputs and each `pick`; both sides of a pair share it
    precision: str
    style: int = 0  # decides the rewrites; 0 takes none
    fault: str | None = None
    is_cut: bool = False  # this side takes the data in pieces, in a program that `in_pieces` made
    exact: bool = False  # widen the inputs to float64, once they are rounded to `precision`
    rewrites: set[str] = field(default_factory=set, init=False)  # those taken so far
    picks: dict[str, object] = field(default_factory=dict, init=False)

    def __post_init__(self):
        # Computed here, so that a trace by line does not find its origin in this file.
        self.factor = 1 + 10 ** (-1 - 3 * uniform(self.seed, "size"))

    def pick(self, name, *options):
        self.picks[name] = options[int(uniform(self.seed, name) * len(options))]
        return self.picks[name]

    def alt(self, name):
        if self.style and uniform(self.style, name) < 0.5:
            self.rewrites.add(name)
        return name in self.rewrites

    def bug(self, name, at=None):
        return name == self.fault

    loses = bug

    def off(self, name, at=None):
        return self.factor if name == self.fault else 1

    @property
    def dtype(self):
        return torch.float64 if self.exact else DTYPES[self.precision]

    def cast(self, tensor):
        if not tensor.is_floating_point():
            return tensor
        return tensor.to(DTYPES[self.precision]).to(self.dtype)

    def randn(self, *shape, scale=1.0, mean=0.0):
        return self.cast(torch.randn(shape) * scale + mean)

    def coarse_randn(self, *shape, scale=1.0, mean=0.0):
        """Return inputs that every precision holds, for a result that their rounding would move."""
        return self.cast((torch.randn(shape) * scale + mean).bfloat16().float())

    def offset_randn(self, *shape):
        """Return inputs that may lie far from zero, so that their squares cancel."""
        mean = self.pick("mean", 0, 0, 30, 300)
        if mean and self.precision != "float32":
            raise Unsuitable("half precision cannot hold these inputs")
        return self.randn(*shape, mean=mean)

    def convert(self, module):
        """Cast a module's state. Buffers that it does not save stay wide, as on loading."""
        for tensor in module.state_dict(keep_vars=True).values():
            tensor.data = self.cast(tensor.data)
        return module.double() if self.exact else module

    def autocast(self):
        device = torch.get_default_device().type
        return torch.autocast(device, torch.bfloat16, enabled=self.precision == "autocast")


class Fault(NamedTuple):
    name: str
    loses_digits: bool
    file: str
    lines: range
    function: range
    at: str | None


class Program(NamedTuple):
    name: str
    prepare: Callable[[Variant], Callable[[], object]]
    faults: list[Fault]
    precisions: tuple[str, ...]
    has_exact_values: bool  # false for NumPy, and for a kernel that refuses float64
    cuts: bool = False  # one side takes the data whole, and the other in pieces
    row_dimensions: int | None = None  # a result's last dimensions that belong to one token


def program(prepare, *sources, precisions=tuple(DTYPES), has_exact_values=True):
    """Describe a program whose faults are in its own source, or else in `sources`."""
    sources = sources or (prepare,)
    faults = [fault for source in sources for fault in _faults(source)]
    return Program(sources[0].__name__.lower(), prepare, faults, precisions, has_exact_values)


def in_pieces(prepare, *sources, row_dimensions=1):
    """Describe a program that asks `is_cut`. Gradients of weights have no `row_dimensions`."""
    described = program(prepare, *sources, precisions=("bfloat16",))
    return described._replace(cuts=True, row_dimensions=row_dimensions)


def _faults(source):
    lines, first = inspect.getsourcelines(source)
    tree = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first - 1)
    found, functions = {}, {}
    for statement in ast.walk(tree):  # outer ones come first, so the innermost is kept
        if not isinstance(statement, ast.stmt):
            continue
        span = range(statement.lineno, statement.end_lineno + 1)
        for call in ast.walk(statement):
            match call:
                case ast.Call(ast.Attribute(attr="bug" | "off" | "loses" as method), [name]):
                    at = call.keywords[0].value.value if call.keywords else None
                    if isinstance(statement, ast.FunctionDef):
                        functions[call] = span
                    place = inspect.getfile(source), span, functions.get(call), at
                    found[name.value] = Fault(name.value, method == "loses", *place)
    return found.values()
