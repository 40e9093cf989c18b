"""Run us and each peer in turn, and print the ratios: `python -m tests.benchmarks`."""

import argparse
import importlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tests.benchmarks import (
    atomics,
    comparing,
    corpus,
    diagnosis,
    enforce,
    locating,
    margins,
    pieces,
    plugin,
    scripts,
)
from tests.benchmarks.row import Row

_SUITES = {
    **plugin.GROUPS,
    "diagnosis": diagnosis.of_tests,
    "passing": diagnosis.of_passing_tests,
    "command": diagnosis.of_scripts,
    "suites": diagnosis.of_suites,
    "locating": locating.rows,
    "scripts": scripts.rows,
    "comparing": comparing.rows,
    "atomics": atomics.rows,
    "margins": margins.rows,
    "corpus": corpus.rows,
    "pieces": pieces.rows,
    "enforce": enforce.rows,
}
GROUPS = (*_SUITES, "gpuops", "gpu")
_LINE = "{:<44} {:<26} {:>6} {:>8}  {:<5} {}"


def _rows(group: str) -> Iterator[Row]:
    if group in _SUITES:
        with tempfile.TemporaryDirectory() as root:
            yield from _SUITES[group](Path(root))
    else:
        name = "gpuops_cpu" if group == "gpuops" else "gpuops_gpu"
        yield from importlib.import_module(f"tests.benchmarks.{name}").rows()
    if group == "gpu":
        yield from comparing.on_a_gpu()


def format_row(row: Row) -> str:
    target = f"{'>=' if row.at_least else '<='} {row.target:g}"
    if row.ratio is None:
        return _LINE.format(row.work, row.beside, "-", target, "", row.detail)
    holds = row.ratio >= row.target if row.at_least else row.ratio <= row.target
    verdict = "ok" if holds else "MISS"
    return _LINE.format(row.work, row.beside, f"{row.ratio:.2f}", target, verdict, row.detail)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of {', '.join(GROUPS)}")
    parser.add_argument("--gpu", action="store_true", help="only the rows that need a GPU")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(sorted(unknown))}")
    print(_LINE.format("work", "beside", "ratio", "target", "", "ours, theirs"))
    wanted = ["gpu"] if arguments.gpu else arguments.groups or GROUPS
    # In this order: a child's peak memory starts at ours, and the last groups import PyTorch.
    for group in sorted(wanted, key=GROUPS.index):
        for row in _rows(group):
            print(format_row(row).rstrip(), flush=True)


if __name__ == "__main__":
    main()
