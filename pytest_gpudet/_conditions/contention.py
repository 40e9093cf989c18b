"""Run other work beside a test: frequent thread switches, and kernels on its GPU."""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack

from pytest_gpudet._libraries import problems, registry
from pytest_gpudet._libraries.cuda import driver

_SWITCH_INTERVAL = 1e-6


def contend(stack: ExitStack, gpu: int | None) -> None:
    """Make Python threads switch often, and keep the GPU busy with work that is not the test's."""
    stack.callback(sys.setswitchinterval, sys.getswitchinterval())
    sys.setswitchinterval(_SWITCH_INTERVAL)
    if gpu is None:
        return
    if work := next(filter(None, (each.busywork(gpu) for each in registry.loaded())), None):
        stop = threading.Event()
        thread = threading.Thread(
            target=_keep_busy, args=(work, stop), name="gpudet contention", daemon=True
        )
        thread.start()
        stack.callback(thread.join)
        stack.callback(stop.set)


def _keep_busy(work: Callable[[], object], stop: threading.Event) -> None:
    try:
        driver.spare_captures()
        while not stop.wait(0.0001):
            work()
    except Exception as error:
        # Otherwise the test broke the device, and will see the error.
        if not problems.is_cuda_error(error):
            problems.note("keep the GPU busy", error)
