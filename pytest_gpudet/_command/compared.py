"""List what was compared between a program's runs, so the user can judge what a pass proves."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from pytest_gpudet._values.phrases import counted, some
from pytest_gpudet._values.recorder import Key, Leaf, Origin, Values

_SHOWN = 5


def describe(values: Values, files: Mapping[str, str]) -> str:
    """List the steps, files and variables. `files` maps a saved value's name to its file."""
    steps = {key: leaf for key, leaf in values.items() if leaf.origin is Origin.STEPPED}
    saved: dict[str, None] = {}
    variables: dict[str, list[Leaf]] = {}
    for key, leaf in values.items():
        if leaf.origin is Origin.CHECKED and (file := _file(key.name, files)):
            saved[file] = None
        elif key not in steps:
            name = re.split(r"[.\[{]| \(further", key.name)[0]
            variables.setdefault(name, []).append(leaf)
    names = (some(each, _SHOWN) for each in (list(saved), _names(variables)) if each)
    *parts, last = (*_steps(steps), *names)
    return f"{', in '.join(parts)}, and in {last}" if parts else last


def _names(variables: Mapping[str, Sequence[Leaf]]) -> list[str]:
    """Return the variables' names without their functions' names.

    If there are too many to show, recorded values come first, and then the largest.
    """

    def importance(name: str) -> tuple[object, ...]:
        leaves = variables[name]
        sizes = {each.digest: math.prod(each.shape) for each in leaves}
        return leaves[0].is_doubtful, ":" in name, -sum(sizes.values()), len(name)

    names = sorted(variables, key=importance) if len(variables) > _SHOWN else variables
    short = (x.rpartition(":")[2] if variables[x][0].origin is Origin.HELD else x for x in names)
    return list(dict.fromkeys(short))


def _file(name: str, files: Mapping[str, str]) -> str | None:
    """Return the file that a value was saved in.

    For a child process, the file is not in `files`, and is read from the value's name.
    """
    ends = (each.start() for each in re.finditer(r"[.\[{ ]|$", name))
    found = [files[name[:end]] for end in ends if name[:end] in files]
    if found:
        return found[-1]
    return match[1] if (match := re.match(r"([^\[{]*?\.\w+)( \(step |\[|$)", name)) else None


def _steps(steps: Mapping[Key, Leaf]) -> Iterator[str]:
    """Yield a phrase for each of the first few optimizers."""
    counts: dict[tuple[str, int], Counter[str]] = {}
    model = ""
    for key, leaf in steps.items():
        model = leaf.data.parameters.model if leaf.data else model
        by_rank = counts.setdefault((model, leaf.shape[0]), Counter())
        by_rank[key.name.partition(" of ")[2]] += 1
    for (model, size), by_rank in list(counts.items())[:_SHOWN]:
        what = f"the {counted(size, 'parameter')}" + (f" of {model}" if model else "")
        most = max(by_rank.values())
        ranks = f" on {len(by_rank)} ranks" if len(by_rank) > 1 else ""
        yield f"{what}, at {f'each of {most:,} steps' if most > 1 else '1 step'}{ranks}"
