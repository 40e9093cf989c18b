"""Draw pairs, and establish the truth about each in float64, without the plugin."""

import importlib
import math
import random
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from itertools import cycle, islice
from typing import NamedTuple

import jax
import numpy as np
import torch
from torch._dynamo.utils import same
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.corpus.variant import DTYPES, Fault, Program, Unsuitable, Variant

PAIRS = 1000  # in each half
SOUND = 1e-9  # exact results that are closer than this are equal
LOST = 20  # a fault that loses digits has at least this many times the error of sound code
_DRAWS = 500
_ROUNDS_TO = {**DTYPES, "autocast": torch.bfloat16}


class Case(NamedTuple):
    id: str
    program: Program
    fault: Fault | None
    seed: str

    @property
    def kind(self):
        return f"{self.program.name}.{self.fault.name if self.fault else 'sound'}"


class Pair(NamedTuple):
    a: Callable[[], object]
    b: Callable[[], object]  # has the fault, if there is one
    variants: tuple[Variant, Variant]
    size: float  # the relative L2 distance between the exact results
    errors: tuple[float, float]  # of each side, against its exact results
    peer_passes: bool  # the verdict of PyTorch's `same()`, given a's exact results
    description: str
    index: list[int] | None  # of the first row that differs, in the first result that differs

    @property
    def precisions(self):
        return [each.precision for each in self.variants]


def cases(half):
    """List a half's cases. Each fault takes its turn, after a sound pair of the same program.

    Where the data is cut, each fault comes once, and half as many sound pairs follow.
    """
    module = importlib.import_module(f"tests.corpus.{half}")
    programs, seed = module.PROGRAMS, getattr(module, "SEED", half)
    faults = [(program, fault) for program in programs for fault in program.faults]
    if programs[0].cuts:
        sound = [(programs[n % len(programs)], None) for n in range(len(faults) // 2)]
        turns = faults + sound
    else:
        random.Random(seed).shuffle(faults)
        chosen = islice(cycle(faults), PAIRS // 2)
        turns = [(program, each) for program, fault in chosen for each in (None, fault)]
    return [Case(f"{half}-{n}", *each, f"{seed}-{n}") for n, each in enumerate(turns)]


def draw(case):
    """Draw settings until the fault takes effect or, in a sound pair, the two sides differ."""
    rng = random.Random(case.seed)
    for _ in range(_DRAWS):
        with suppress(Unsuitable):
            return _checked(case, *_variants(case, rng))
    raise ValueError(f"No settings make {case.kind} take effect")


def _variants(case, rng):
    seed, style, other_style = (rng.randrange(1, 2**31) for _ in range(3))
    precision = other_precision = rng.choice(case.program.precisions)
    if rng.random() < 0.2 and not case.program.cuts:
        other_precision = rng.choice(["float32", *case.program.precisions])
    a = Variant(seed, other_precision, rng.choice([0, other_style, style]))
    return a, Variant(seed, precision, style, case.fault and case.fault.name, case.program.cuts)


def _checked(case, a, b):
    program, fault = case.program, case.fault
    # Inputs in two precisions are roundings of the same float32 ones, which count as exact.
    inputs = a.precision if a.precision == b.precision else "float32"
    exact_a, exact_b = (replace(v, precision=inputs, exact=True) for v in (a, b))
    truth_a, truth_b = results(program, exact_a), results(program, exact_b)
    size = distance(truth_a, truth_b)
    same_rewrites = (a.precision, exact_a.rewrites) == (b.precision, exact_b.rewrites)
    if same_rewrites and not fault and not program.cuts:
        raise Unsuitable("both sides are the same code")
    changes_values = fault and not fault.loses_digits
    if changes_values and size < SOUND:
        raise Unsuitable("the fault has no effect")
    cured = results(program, replace(exact_b, fault=None)) if changes_values else truth_b
    if (apart := distance(truth_a, cured)) >= SOUND:
        raise ValueError(f"The rewrites of {case.id} are {apart:.1e} apart: {exact_a}, {exact_b}")
    real_a, real_b = results(program, a), results(program, b)
    errors = distance(truth_a, real_a), distance(truth_b, real_b)
    if math.isinf(errors[0]) or (not fault and math.isinf(errors[1])):
        raise Unsuitable("sound code overflowed")
    if (fault or program.cuts) and a.precision == b.precision and not distance(real_a, real_b):
        raise Unsuitable("the results have the same bits, and that passes by definition")
    if fault and fault.loses_digits:
        cured_error = distance(truth_b, results(program, replace(b, fault=None)))
        unit = max(torch.finfo(_ROUNDS_TO[v.precision]).eps for v in (a, b)) / 4
        if errors[1] <= LOST * max(errors[0], cured_error, unit):
            raise Unsuitable("the fault loses too few digits")
    peer_passes = same(real_a, real_b, truth_a, exact_dtype=False, log_error=lambda *_: None)
    sides = (" ".join([v.precision, *sorted(v.rewrites)]) for v in (a, b))
    description = "{}\na: {}\nb: {}".format(b.picks, *sides)
    functions = _prepared(program, a), _prepared(program, b)
    index = _first_row(truth_a, truth_b, program.row_dimensions)
    return Pair(*functions, (a, b), size, errors, peer_passes, description, index)


def _first_row(a, b, row_dimensions):
    if row_dimensions is None:
        return None
    for one, other in zip(a, b, strict=True):
        if len(differing := ((one - other).abs() > SOUND * one.abs().max()).nonzero()):
            return differing[0, : one.ndim - row_dimensions].tolist()
    return None


def _prepared(program, variant):
    torch.manual_seed(variant.seed)
    return program.prepare(variant)


def results(program, variant):
    with jax.enable_x64(variant.exact):
        function = _prepared(program, variant)
        with _Float64() if variant.exact else nullcontext():
            values = function()
    return [_tensor(each) for each in tree_leaves(values)]


def _tensor(value):
    if isinstance(value, torch.Tensor):
        return value.detach()
    array = np.array(value)
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.astype("float32")).bfloat16()
    return torch.from_numpy(array)


def distance(a, b):
    """Return the relative L2 distance between two lists of tensors, taken as two vectors."""
    a, b = (torch.cat([each.double().flatten() for each in side]) for side in (a, b))
    apart = ((a - b).norm() / max(a.norm(), b.norm())).item()
    return math.inf if math.isnan(apart) else apart


class _Float64(TorchDispatchMode):
    """Gives float64 to each op that asks for another floating-point type, casts included."""

    def __enter__(self):
        torch.set_default_dtype(torch.float64)
        return super().__enter__()

    def __exit__(self, *error):
        torch.set_default_dtype(torch.float32)
        return super().__exit__(*error)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        def widened(value):
            is_float = isinstance(value, torch.dtype) and value.is_floating_point
            return torch.float64 if is_float else value

        return op(*map(widened, args), **{k: widened(x) for k, x in (kwargs or {}).items()})
