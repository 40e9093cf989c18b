"""The experiments, in the order in which they are made. A new cause is a new row.

Direct evidence comes first: two hash seeds that disagree, an op that varies on replay, or a stream
delay that changes the result. Earlier tests come next, because their side effects can look like any
other cause. Then come the cheap experiments in this process, those that need fresh processes, and
the rest.
"""

from collections.abc import Sequence

from pytest_gpudet._conditions.conditions import clock_step
from pytest_gpudet._diagnosis.causes import Cause
from pytest_gpudet._diagnosis.experiments import (
    atomics,
    fresh_process,
    hash_order,
    in_process,
    ops,
    order,
    shared,
    state,
    streams,
)
from pytest_gpudet._diagnosis.experiments.fresh_process import CuredBy, ReadOnce
from pytest_gpudet._diagnosis.experiments.in_process import Cures, Follows
from pytest_gpudet._diagnosis.experiments.screen import Screened, begin_imports
from pytest_gpudet._diagnosis.lab import Experiment
from pytest_gpudet._runs.schedule import FILLS, THREADS

IN_PROCESS: Sequence[Experiment] = (
    Cures(
        Cause.UNSEEDED_ENTROPY,
        "OS entropy held constant",
        lambda lab: {"entropy": 0, "children": True},
        reads="entropy",
        is_surveyed=True,
    ),
    Follows(
        Cause.UNINITIALIZED_MEMORY,
        "the contents of newly allocated memory",
        lambda lab: [{"gpu_fill": byte, "host_fill": byte, "fill_ops": True} for byte in FILLS[:6]],
        shake="memory",
        reads="memory",
    ),
    Follows(
        Cause.CLOCK,
        "the time on a simulated clock",
        lambda lab: [
            {"clock_start": lab.now + step * clock_step(lab.base()), "children": True}
            for step in range(8)
        ],
        shake="clock",
        reads="clock",
    ),
    Follows(
        Cause.LISTING_ORDER,
        "the order of directory listings",
        lambda lab: [{"listing": number} for number in range(6)],
        shake="listing",
        reads="listing",
    ),
    Follows(
        Cause.DEVICE_DEPENDENT,
        "the device",
        lambda lab: [{"device": index} for index in range(lab.subject.schedule.devices)],
        steady_only=True,
    ),
    Follows(
        Cause.THREAD_COUNT,
        "the number of threads",
        lambda lab: [{"threads": count} for count in THREADS],
        shake="threads",
        steady_only=True,
    ),
    Cures(
        Cause.CLOCK,
        "a simulated clock",
        lambda lab: {"clock_start": lab.now, "children": True},
        reads="clock",
        is_surveyed=True,
    ),
    Cures(  # where both matter, each hides the other from the experiments above
        Cause.UNSEEDED_ENTROPY,
        "OS entropy held constant and a simulated clock",
        lambda lab: {"entropy": 0, "clock_start": lab.now, "children": True},
        reads="entropy",
        is_surveyed=True,
    ),
    shared.shared_generator,
    Cures(None, "one BLAS and OpenMP thread", lambda lab: {"threads": 1, "force_threads": True}),
    Cures(None, "Python threads run one at a time", lambda lab: {"serial": True}, reads="threads"),
    Cures(  # threads and workers take pinned entropy in the order in which they happen to ask
        Cause.UNSEEDED_ENTROPY,
        "OS entropy the same at each draw",
        lambda lab: {"entropy": 0, "entropy_repeats": True, "children": True},
        reads="entropy",
    ),
    Cures(  # apart from the others, since `torch.compile` may trip over a profile function
        Cause.UNSEEDED_ENTROPY,
        "OS entropy held constant, also in Generator.seed()",
        lambda lab: {"entropy": 0, "seed_methods": True, "children": True},
        reads="entropy",
    ),
    Cures(
        Cause.PROCESS_DEPENDENT,
        "a constant process id",
        lambda lab: {"pins_process_id": True},
        reads="process",
    ),
    Cures(None, "no contention", lambda lab: {"contention": False}),
    in_process.comes_with_contention,
)
FOR_PLAIN_BUGS: Sequence[Experiment] = (order.order_dependent,)  # a test may change a setting
EXPERIMENTS: Sequence[Experiment] = (
    fresh_process.shared_listing,
    hash_order.if_likely,
    atomics.emulated_ops,
    ops.plain_ops,
    streams.if_likely,
    begin_imports,
    order.order_dependent,
    *IN_PROCESS,
    state.long_sequence,
    ops.OpsAndMore(IN_PROCESS),
    hash_order.by_search,
    Screened(
        ReadOnce(Cause.UNSEEDED_ENTROPY, "OS entropy", reads="entropy"),
        ReadOnce(Cause.CLOCK, "the time", reads="clock"),
        fresh_process.small_blocks,
        CuredBy(Cause.CUBLAS_WORKSPACE, fresh_process.WORKSPACE),
        CuredBy(Cause.RACE, fresh_process.BLOCKING),
        then=(state.same_sequence, fresh_process.process_dependent, order.only_here),
    ),
    fresh_process.base_seed,
    ops.any_ops,
    streams.held_back,
    shared.set_by_address,
    in_process.by_elimination,
)
