"""Compare two stored traces, and add what their headers tell."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from pytest_gpudet._comparing import store
from pytest_gpudet._comparing.comparison import parting_of
from pytest_gpudet._comparing.parting import Parting

_HIDDEN = {"torch.compile": "Compiled functions ran eagerly, so their kernels were not compared."}


def compare_files(here: Path, there: Path, left_out: Collection[str] = ()) -> Parting | None:
    """Returns None if they have no result in common. Raises `TraceError` for a bad file."""
    with ThreadPoolExecutor(1) as pool:  # unpacking releases the interpreter
        other = pool.submit(store.read, there)
        (mine, a), (theirs, b) = store.read(here), other.result()
    a, b = (
        replace(x, outputs=[y for y in x.outputs if not _is_among(y.name, left_out)])
        for x in (a, b)
    )
    if (found := parting_of(a, b, is_training=True)) is None:
        return None
    remarks = [_HIDDEN[each] for each in a.hidden_by | b.hidden_by if each in _HIDDEN]
    if found.verdict != "same":
        if (mine.seed, mine.base_seed) != (theirs.seed, theirs.base_seed):
            remarks.append("The two runs had other seeds.")
        changes = [
            f"{name} is {value}, and was {theirs.environment[name]}"
            for name, value in mine.environment.items()
            if theirs.environment.get(name, value) != value
        ]
        remarks += [f"{'; '.join(changes)}."] if changes else []
    return replace(found, remarks=(*found.remarks, *remarks))


def _is_among(name: str, names: Collection[str]) -> bool:
    return name in names or name.rpartition("[")[0] in names
