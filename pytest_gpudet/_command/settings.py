"""Distinguish a program's settings and constants from its results, by their numbers alone."""

import ast
import linecache
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from pytest_gpudet._values.distance import is_numeric, numbers
from pytest_gpudet._values.flatten import LIST_OF
from pytest_gpudet._values.recorder import Key, Leaf, Origin, Values

_NUMBER = r"-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_MOST_WRITTEN, _MOST_SET = 4096, 16  # the most elements in an array literal, and in one setting
_DIGITS = 6  # A number with more significant digits was computed, and not typed.


def settings(values: Values, files: Iterable[str], arguments: Sequence[str]) -> set[Key]:
    """Return the variables that hold text, or numbers from the source, arguments or a config."""
    held = {
        key: np.concatenate(list(numbers(leaf)))
        for key, leaf in values.items()
        if leaf.origin is Origin.HELD and _is_small(leaf)
    }
    configured = {key for key in held if _is_configured(key, values[key], held[key])}
    written = [
        *(each for file in files for each in _literals(file)),
        *map(float, re.findall(_NUMBER, " ".join(arguments))),
        *(each for key in configured for each in held[key]),
    ]
    text = _spelled(written)
    labels = {key for key, leaf in values.items() if leaf.is_incidental}
    return configured | labels | {key for key, found in held.items() if _spelled(found) in text}


def _is_small(leaf: Leaf) -> bool:
    has_numbers = leaf.data is not None and is_numeric(leaf.dtype)
    return has_numbers and 0 < math.prod(leaf.shape) <= _MOST_WRITTEN


def _is_configured(key: Key, leaf: Leaf, found: Any) -> bool:
    """Return True for a few short Python numbers in a mapping or object, as in a config file."""
    is_pythons = leaf.dtype.startswith(LIST_OF) or (leaf.dtype == "float64" and not leaf.shape)
    is_within = re.search(r"[.\[]", key.name) is not None
    is_short = len(found) <= _MOST_SET and all(float(f"{x:.{_DIGITS}g}") == x for x in found)
    return is_pythons and is_within and is_short


def _spelled(found: Iterable[float]) -> str:
    """Format numbers in float32, since an array may have rounded the literal."""
    with np.errstate(over="ignore"):
        return f",{','.join(map(str, np.array(list(found), 'float32').tolist()))},"


def _literals(file: str) -> Iterator[float]:
    """Return the number literals in a Python file, in order."""
    found: dict[tuple[int, int], float] = {}
    with suppress(SyntaxError, ValueError, OverflowError, RecursionError):
        negated = set()
        for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
            if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
                negated.add(node.operand)
            elif isinstance(node, ast.Constant) and isinstance(node.value, int | float):
                sign = -1 if node in negated else 1
                found[node.lineno, node.col_offset] = sign * float(node.value)
    return (found[place] for place in sorted(found))
