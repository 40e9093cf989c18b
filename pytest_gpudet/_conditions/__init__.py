"""Put a run's conditions into effect: one module for each thing that can be varied or pinned."""

from contextlib import ExitStack

from pytest_gpudet._conditions import clock, entropy, listing, memory, threads
from pytest_gpudet._libraries.loading import Registry
from pytest_gpudet._runs.trials import Conditions


def apply(
    stack: ExitStack,
    conditions: Conditions,
    registry: Registry,
    gpu: int | None,
    sites: dict[str, list[str]],
) -> None:
    """Until `stack` closes. The lines that use entropy, a clock or threads are added to `sites`."""
    if (byte := conditions.gpu_fill) is not None:
        stack.enter_context(registry.overlay(lambda library: library.fill_gpu_memory(byte)))
    if conditions.host_fill is not None:
        memory.fill(stack, registry, conditions.host_fill)
    if conditions.threads is not None:
        threads.limit(stack, registry, conditions.threads)
    if conditions.contention:
        threads.contend(stack, registry, gpu)
    if conditions.serial:
        threads.serialize(stack, sites.setdefault("threads", []))
    if conditions.listing is not None:
        listing.reorder(stack, conditions.listing)
    if conditions.entropy is not None:
        entropy.control(stack, registry, conditions, sites.setdefault("entropy", []))
    if conditions.clock_shift is not None or conditions.clock_start is not None:
        clock.control(stack, conditions, sites.setdefault("clock", []))
