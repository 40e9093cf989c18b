"""Verify gpuops and the plugin on this machine's GPUs: `python -m tests.hardware`.

It needs no network, stops within ten minutes, and ends with a table to paste into a report.
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from pytest_gpudet._devices.discovery import Discovery, discover
from tests import simgpu

ROOT = Path(__file__).absolute().parents[1]
SECONDS = 590
UNCHECKED = (
    "The table of unordered ops was not checked, nor enforce(): they need PyTorch on a real GPU.\n"
)


class Step(NamedTuple):
    name: str
    passed: bool
    detail: str
    seconds: float


class Steps:
    """Runs commands within one limit of time for them all."""

    def __init__(self, folder: Path, seconds: float) -> None:
        self._folder = folder
        self._deadline = time.monotonic() + seconds

    def tests(self, name: str, *arguments: str) -> Step:
        results = self._folder / f"{name}.xml"
        options = ["-q", "-rfEs", "--gpudet-devices=cuda", f"--junitxml={results}"]
        step = self._python(name, ["-m", "pytest", *options, *arguments])
        if not results.exists():
            return step._replace(passed=False)
        [suite] = ElementTree.parse(results).iter("testsuite")
        total, *others = (
            int(suite.attrib[key]) for key in ("tests", "failures", "errors", "skipped")
        )
        (failures, errors, skipped), passed = others, total - sum(others)
        detail = f"{passed} passed, {failures + errors} failed, {skipped} skipped"
        return step._replace(passed=step.passed and passed > 0, detail=detail)

    def table(self, name: str, *arguments: str) -> tuple[Step, str]:
        """Run a module, and also return what it prints."""
        table = self._folder / name
        with table.open("w") as file:
            step = self._python(name, ["-m", *arguments], file.fileno())
        return step._replace(detail="see below") if step.passed else step, table.read_text()

    def _python(self, name: str, arguments: list[str], output: int | None = None) -> Step:
        print(f"== {name}", flush=True)
        started = time.monotonic()
        command = [sys.executable, *arguments]
        with subprocess.Popen(command, cwd=ROOT, stdout=output, start_new_session=True) as process:
            try:
                detail = f"exit status {process.wait(self._deadline - started)}"
            except subprocess.TimeoutExpired:
                detail = "out of time"
            finally:
                if process.returncode is None:  # with the pytests that its tests have started
                    os.killpg(process.pid, signal.SIGKILL)
        return Step(name, process.returncode == 0, detail, time.monotonic() - started)


def objection(found: Discovery, simulated: bool, rehearse: bool) -> str | None:
    if not found.gpus:
        return f"there is no GPU to verify: {found.problem}"
    if simulated and not rehearse:
        return "these GPUs are simulated; --rehearse tries the command on them"
    if not importlib.util.find_spec("cupy"):
        return "CuPy is not installed; the extras cuda12 and cuda13 bring it"
    return None


def has_pytorch_for_cuda() -> bool:
    return bool(importlib.util.find_spec("torch")) and "+cpu" not in metadata.version("torch")


def summary(found: Discovery, simulated: bool, selection: str | None, steps: list[Step]) -> str:
    import cupy

    verdict = "PASSED" if all(step.passed for step in steps) else "FAILED"
    where = "in a rehearsal on the simulator, NOT on hardware" if simulated else "on hardware"
    lines = [
        f"{verdict} {where}" + (f", for -k {selection!r} only" if selection else ""),
        f"GPUs: {', '.join(gpu.name for gpu in found.gpus)}",
        f"Driver for CUDA {found.cuda}, CuPy {cupy.__version__}, Python {sys.version.split()[0]}",
        "",
    ]
    for name, passed, detail, seconds in steps:
        lines.append(f"{name:<12}{'ok' if passed else 'FAILED':<8}{seconds:>4.0f} s   {detail}")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.hardware", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="accept simulated GPUs")
    parser.add_argument("--seconds", type=float, default=SECONDS, help=f"default: {SECONDS}")
    parser.add_argument("-k", dest="selection", metavar="EXPRESSION", help="as pytest's")
    options = parser.parse_args()
    found = discover()
    simulated = simgpu.simulated() or any(gpu.name == simgpu.NAME for gpu in found.gpus)
    if problem := objection(found, simulated, options.rehearse):
        parser.error(problem)

    selection = ["-k", options.selection] if options.selection else []
    with tempfile.TemporaryDirectory() as folder:
        run = Steps(Path(folder), options.seconds)
        # The longest comes last, so that a slow machine still gets the others.
        selfcheck = run.tests("selfcheck", "--pyargs", "pytest_gpudet.selfcheck", *selection)
        benchmarks, table = run.table("benchmarks", "tests.benchmarks", "--gpu")
        atomics, enforce, rows = None, None, UNCHECKED
        if has_pytorch_for_cuda() and not simulated:
            atomics, rows = run.table("atomics", "tests.atomics.check")
            enforce, replacements = run.table("enforce", "tests.enforce.check")
            rows += f"\n{replacements}"
        folders = ["tests/gpu", "--ignore=tests/gpu/simulator"]
        workers = [] if simulated else ["-nauto", "--maxprocesses=8", "--dist=worksteal"]
        tests = run.tests("GPU tests", *folders, *workers, *selection)
    steps = [each for each in (selfcheck, tests, atomics, enforce, benchmarks) if each]
    print(f"\n{summary(found, simulated, options.selection, steps)}\n\n{rows}\n{table}", end="")
    return 0 if all(step.passed for step in steps) else 1


if __name__ == "__main__":
    sys.exit(main())
