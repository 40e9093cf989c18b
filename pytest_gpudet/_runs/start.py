"""What a fresh process applies outside its runs: as it starts, and to its shared fixtures."""

import itertools
from contextlib import ExitStack
from pathlib import Path

from pytest_gpudet._conditions.conditions import SHARED_LISTING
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


def begin_fixture(stack: ExitStack, process: Process, sites: dict[str, dict[str, Place]]) -> None:
    """Reorder a shared fixture's listings until `stack` closes.

    An import's are left alone, since the ids of parametrized tests may follow their order.
    """
    if process.listing:
        from pytest_gpudet._conditions import listing
        from pytest_gpudet._tracing.sites import Sites

        places = sites.setdefault(SHARED_LISTING, {})
        listing.reorder(stack, process.listing, Sites(SHARED_LISTING, places))
