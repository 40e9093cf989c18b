"""The experiments, in the order in which they are made. A new cause is a new row.

Earlier tests come first, because what they leave behind can pass for any other cause. Then the
cheap ones, in this process; then those that need fresh processes; then what is left.
"""

import time
from collections.abc import Callable, Sequence

from pytest_gpudet._diagnosis import fresh_process as apart
from pytest_gpudet._diagnosis import in_process as here
from pytest_gpudet._diagnosis import order
from pytest_gpudet._diagnosis.fresh_process import CuredBy, ReadOnce
from pytest_gpudet._diagnosis.in_process import Cures, Follows
from pytest_gpudet._diagnosis.lab import Lab, Verdict
from pytest_gpudet._diagnosis.screen import Screened
from pytest_gpudet._runs.schedule import CLOCK_STEP, FILLS, THREADS

EXPERIMENTS: Sequence[Callable[[Lab], Verdict | None]] = (
    order.order_dependent,
    Follows(
        "uninitialized-memory",
        "the byte that new memory is filled with",
        lambda lab: [{"gpu_fill": byte, "host_fill": byte} for byte in FILLS[:6]],
        shake="memory",
    ),
    Follows(
        "clock",
        "the time on a simulated clock",
        lambda lab: [{"clock_start": time.time() + step * CLOCK_STEP} for step in range(8)],
        shake="clock",
        reads="clock",
    ),
    Follows(
        "listing-order",
        "the order of folder listings",
        lambda lab: [{"listing": number} for number in range(6)],
        shake="listing",
    ),
    Follows(
        "device-dependent",
        "the device",
        lambda lab: [{"device": index} for index in range(lab.subject.schedule.devices)],
        steady_only=True,
    ),
    Follows(
        "thread-count",
        "the size of the thread pools",
        lambda lab: [{"threads": count} for count in THREADS],
        shake="threads",
        steady_only=True,
    ),
    Cures("unseeded-entropy", "OS entropy pinned", lambda lab: {"entropy": 0}, reads="entropy"),
    Cures("clock", "a simulated clock", lambda lab: {"clock_start": time.time()}, reads="clock"),
    Cures(None, "one thread in each native pool", lambda lab: {"threads": 1}),
    Cures(None, "Python threads one at a time", lambda lab: {"serial": True}, reads="threads"),
    Cures(  # threads take pinned entropy in the order in which they happen to ask
        "unseeded-entropy",
        "OS entropy the same at each draw",
        lambda lab: {"entropy": 0, "entropy_repeats": True},
        reads="entropy",
    ),
    Cures(None, "no contention", lambda lab: {"contention": False}),
    here.comes_with_contention,
    Screened(
        apart.hash_order,
        ReadOnce("unseeded-entropy", "OS entropy", reads="entropy"),
        ReadOnce("clock", "the time", reads="clock"),
        apart.small_blocks,
        CuredBy("cublas-workspace", {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}),
        CuredBy("race", {"CUDA_LAUNCH_BLOCKING": "1"}),
    ),
    apart.same_sequence,
    apart.process_dependent,
    order.only_here,
    apart.base_seed,
    here.by_size,
)
