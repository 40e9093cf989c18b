"""What a fresh process applies as it starts, before any run."""

import itertools
from contextlib import ExitStack
from pathlib import Path

from pytest_gpudet._libraries import registry
from pytest_gpudet._patching.callers import Place
from pytest_gpudet._runs.trials import Process


def begin_process(stack: ExitStack, process: Process) -> dict[str, dict[str, Place]]:
    """Apply its settings until `stack` closes. The result gets the lines that read those."""
    sites: dict[str, dict[str, Place]] = {"entropy": {}, "clock": {}}
    if process.start:
        from pytest_gpudet._conditions import clock, entropy
        from pytest_gpudet._tracing.sites import Sites

        entropy.control(stack, process.start, Sites("entropy", sites["entropy"]))
        clock.control(stack, process.start, Sites("clock", sites["clock"]))
    if folder := process.kernels_to:
        numbers = itertools.count()

        def keep(source: str) -> None:
            Path(folder, f"{next(numbers)}.cu").write_text(source, "utf-8", "replace")

        expose = registry.overlay("prepare the kernels of", lambda each: each.expose_kernels(keep))
        stack.enter_context(expose)
    return sites
