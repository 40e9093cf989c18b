"""Fill fresh host memory, so that a read of what was never written shows."""

import ctypes
import functools
import os
import sys
from contextlib import ExitStack
from typing import Any

from pytest_gpudet._libraries import registry

_M_PERTURB = -6
NO_SMALL_BLOCK_CACHE = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
"""glibc does not fill the blocks in this cache, which can only be turned off at start-up."""


def fill(stack: ExitStack, byte: int) -> None:
    fill = registry.overlay("fill the memory of", lambda library: library.fill_host_memory(byte))
    stack.callback(fill.close)
    if mallopt := _mallopt():
        given = os.environ.get("MALLOC_PERTURB_", "")
        stack.callback(mallopt, _M_PERTURB, int(given) if given.isdecimal() else 0)
        # glibc fills with the complement of the low byte, and takes 0 to mean off.
        mallopt(_M_PERTURB, 0x100 | byte ^ 0xFF)


@functools.cache
def _mallopt() -> Any:
    return getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
