"""Put a run's conditions into effect."""

from contextlib import ExitStack

from pytest_gpudet._conditions import clock, contention, entropy, listing, memory, threads
from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.problems import contained


def apply(
    stack: ExitStack, conditions: Conditions, gpu: int | None, sites: dict[str, list[str]]
) -> None:
    """Until `stack` closes. The lines that use entropy, a clock or threads are added to `sites`."""
    if (byte := conditions.gpu_fill) is not None:
        fill = registry.overlay("fill the GPU memory of", lambda each: each.fill_gpu_memory(byte))
        stack.callback(fill.close)
    if conditions.host_fill is not None:
        with contained("fill host memory"):
            memory.fill(stack, conditions.host_fill)
    if conditions.threads is not None:
        with contained("size the thread pools"):
            threads.limit(stack, conditions.threads)
    if conditions.contention:
        with contained("make contention"):
            contention.contend(stack, gpu)
    if conditions.serial:
        with contained("run threads one at a time"):
            threads.serialize(stack, sites.setdefault("threads", []))
    if conditions.listing is not None:
        with contained("reorder folder listings"):
            listing.reorder(stack, conditions.listing)
    if conditions.entropy is not None:
        with contained("pin entropy"):
            entropy.control(stack, conditions, sites.setdefault("entropy", []))
    if conditions.clock_shift is not None or conditions.clock_start is not None:
        with contained("set the clock"):
            clock.control(stack, conditions, sites.setdefault("clock", []))
