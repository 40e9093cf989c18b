"""Compare two stored traces, and add what their headers tell."""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from pytest_gpudet._comparing.comparison import parting_of
from pytest_gpudet._comparing.parting import Parting
from pytest_gpudet._comparing.ranks.aligning import aligned
from pytest_gpudet._comparing.ranks.joining import joined
from pytest_gpudet._libraries.ops import COMPILED
from pytest_gpudet._recording import store
from pytest_gpudet._recording.tracer import UNTRACED_RANKS

_HIDDEN = {
    COMPILED: "Compiled functions ran eagerly, so their kernels were not compared.",
    UNTRACED_RANKS: (
        "Ranks that a program starts itself are not traced. Start gpudet under the launcher "
        "instead: torchrun --nproc-per-node=N -m pytest_gpudet ..."
    ),
}


def compare_files(
    here: Sequence[Path], there: Sequence[Path], left_out: Collection[str] = ()
) -> Parting | None:
    """Compares two runs, each with a file for every rank. None if they have no result in common.

    Raises `TraceError` for a bad file.
    """
    with ThreadPoolExecutor(2) as pool:  # unpacking releases the interpreter
        headers, graphs = zip(*pool.map(store.read, [*here, *there]), strict=True)
    kept = [
        replace(x, outputs=[y for y in x.outputs if not _is_among(y.name, left_out)])
        for x in graphs
    ]
    mine, theirs = headers[0], headers[-1]
    if len(here) == len(there) == 1 and mine.ranks > 1:  # one rank, without its peers
        (a, b), remarks = kept, list[str]()
    else:
        a, b, remarks = aligned(joined(kept[: len(here)]), joined(kept[len(here) :]))
    if (found := parting_of(a, b, is_training=True)) is None:
        return None
    remarks += [_HIDDEN[each] for each in a.hidden_by | b.hidden_by if each in _HIDDEN]
    if found.verdict != "same":
        if not (a.is_exact and b.is_exact):
            remarks.append("A trace has no exact values, so a tiny change looks like rounding.")
        if (mine.seed, mine.base_seed) != (theirs.seed, theirs.base_seed):
            remarks.append("The two runs had other seeds.")
        new, old = {**a.versions, **mine.environment}, {**b.versions, **theirs.environment}
        changes = [
            f"{x} is {new[x]}, and was {old[x]}" for x in new if old.get(x, new[x]) != new[x]
        ]
        remarks += [f"{'; '.join(changes)}."] if changes else []
    return replace(found, remarks=(*found.remarks, *remarks))


def _is_among(name: str, names: Collection[str]) -> bool:
    return name in names or name.rpartition("[")[0] in names
