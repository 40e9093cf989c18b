"""Fill new memory with a chosen byte, to expose reads of uninitialized memory."""

import sys
from collections.abc import Callable
from contextlib import ExitStack

from pytest_gpudet._conditions.conditions import UNFILLED, Conditions
from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.adapter import Byte
from pytest_gpudet._patching import malloc
from pytest_gpudet._patching.callers import caller_of_ours, find_caller
from pytest_gpudet._tracing.sites import Sites

NO_SMALL_BLOCK_CACHE = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
"""glibc does not fill the blocks in this cache, which can only be turned off at start-up."""


def fill_gpus(stack: ExitStack, byte: Byte) -> None:
    fill = registry.overlay("fill the GPU memory of", lambda each: each.fill_gpu_memory(byte))
    stack.callback(fill.close)


def by_site(conditions: Conditions, sites: Sites) -> Callable[[], int]:
    """Choose each allocation's fill byte by the line that allocates, and record that line."""

    def choose() -> int:
        frame = caller_of_ours(sys._getframe())
        if frame is not None and (caller := find_caller(frame)):
            sites.note(caller, frame)
            if caller.site in conditions.instruments.perturbed_lines:
                return conditions.instruments.perturbed_fill or 0
        return conditions.host_fill or 0

    return choose


def fill_host(stack: ExitStack, arrays: Byte, byte: int) -> None:
    """Fill new host memory until `stack` closes. `byte` is for what comes straight from malloc."""
    fill = registry.overlay("fill the memory of", lambda library: library.fill_host_memory(arrays))
    stack.callback(fill.close)
    if byte != UNFILLED:
        stack.callback(malloc.fill(byte))
