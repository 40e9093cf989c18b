"""The entry point of every interpreter that the audit starts for a program."""

import atexit
import os
import sys
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

from pytest_gpudet._conditions import enforcing
from pytest_gpudet._processes import protocol
from pytest_gpudet._processes.forking import Forker
from pytest_gpudet._program import script, training
from pytest_gpudet._program.messages import Launch
from pytest_gpudet._program.run import OneRun
from pytest_gpudet._runs.start import begin_process
from pytest_gpudet._values import checks
from pytest_gpudet._values.run import Run

_for_good = ExitStack()


def main(usual_path: list[str]) -> None:
    """The arguments are a folder with the messages and, where processes can fork, a socket."""
    folder, descriptors = Path(sys.argv[1]), sys.argv[2:]
    launch: Launch = protocol.read(folder / "launch")
    one_run = OneRun(folder, launch.program)
    atexit.register(one_run.finish)  # first, so that it is called after all others
    if descriptors:
        forker = Forker(folder, int(descriptors[0]), is_watched=launch.is_watched)
    _import_our_own()
    one_run.sites = begin_process(_for_good, launch.process)
    if enforcing.VARIABLE in os.environ:  # under `python -E`, no sitecustomize has seen to it
        _for_good.callback(enforcing.begin())
    script.prepare(launch.program)
    if descriptors:
        forker.serve(_warm_up)
    one_run.execute(protocol.read(folder / "order"))


def _import_our_own() -> None:
    """Import what every run needs, before a file of the program's can take its name."""
    sys.modules["pytest"] = None  # type: ignore[assignment]  # or time-machine would import it
    import_module("pytest_gpudet._conditions.apply")
    del sys.modules["pytest"]
    import_module("unittest")  # whose checks are watched only if it is loaded


def _warm_up() -> None:
    """Load the libraries' adapters and compile our hooks, which every run would otherwise do."""
    with ExitStack() as stack:
        checks.watch(stack, lambda check: None, everything=True)
        stack.enter_context(training.watching(Run(0, everything=True)))
