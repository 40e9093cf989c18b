"""Recover the number that a scalar stood for, before JAX rounded it to an array's dtype.

Tracing `x * 0.1` for an array of bfloat16 leaves only 0.10009765625 in the jaxpr.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from types import FrameType
from typing import Any

import jax
import numpy as np
from jax._src.interpreters import partial_eval
from jax._src.lax import lax

from pytest_gpudet._libraries.jax.arrays import ById, holds_floats
from pytest_gpudet._patching.attributes import Undo, replace, together
from pytest_gpudet._patching.functions import patch

# JAX's own functions, such as `gelu`, have NumPy round these, where we cannot see it.
_IRRATIONALS = (*map(math.sqrt, (2, 1 / 2, 2 / math.pi, 4 / math.pi)), math.log(2))

_originals: ById[Any] = ById()  # they outlive a run, as the jaxprs in JAX's caches do


def watch() -> Undo:
    """Notes the original of each scalar that JAX casts, or folds a cast into."""
    rules = partial_eval.const_fold_rules
    fold = rules[lax.convert_element_type_p]

    def folded(given: list[Any], *arguments: Any) -> Any:
        if found := fold(given, *arguments):
            _note(found[0], given[0])
        return found

    noting = {**rules, lax.convert_element_type_p: folded}
    return together(replace(partial_eval, "const_fold_rules", noting), patch(lax, "stage", _stage))


def tracing_anew() -> AbstractContextManager[object]:
    """Within it, JAX uses no jaxpr that it has cached outside it, whose scalars we may not know."""
    context = _own_context()
    return nullcontext() if context is None else context(True)


@cache
def _own_context() -> Any:
    return jax.make_user_context(False) if hasattr(jax, "make_user_context") else None


def _stage(frame: FrameType, real: Any, value: Any) -> Any:
    __tracebackhide__ = True
    if frame.f_code.co_name == "_convert_element_type":
        _note(value, frame.f_locals["operand"])
    return real(value)


def _note(rounded: Any, given: Any) -> None:
    if isinstance(rounded, np.ndarray) and holds_floats(rounded):
        number, is_known = original(given)
        if is_known:
            _originals.set(rounded, number * 1.0)


def original(scalar: Any) -> tuple[Any, bool]:
    """Returns a scalar as a Python number, and whether that has at least float32's precision."""
    if (known := _originals.get(scalar)) is not None:
        return known, True
    number = np.asarray(scalar).item()
    if not isinstance(scalar, np.ndarray | np.generic) or not holds_floats(scalar):
        return number, True
    if scalar.itemsize >= 4 or not math.isfinite(number) or float(f"{number:.3g}") == number:
        return number, True
    matches = (x for x in _IRRATIONALS if np.asarray(x, scalar.dtype).item() == number)
    return next(((each, True) for each in matches), (number, False))
