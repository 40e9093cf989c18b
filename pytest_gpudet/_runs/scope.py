"""Everything that is in force during one trial: its seed, device, conditions and recorder."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from pytest_gpudet._conditions.apply import apply
from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._devices.device import Device, gpu_number
from pytest_gpudet._patching.attributes import Undo
from pytest_gpudet._runs.trials import Trial
from pytest_gpudet._seeding.generators import Seeding
from pytest_gpudet._values import active
from pytest_gpudet._values.recorder import Recorder


@contextmanager
def trial_scope(
    conditions: Conditions,
    devices: Sequence[Device] = (),
    reference: Trial | None = None,
    *,
    seed: Callable[[int], Undo] = lambda seed: Seeding(seed).close,
    copy: bool = True,
) -> Iterator[tuple[Trial, active.Run]]:
    """Run the block as one trial. Its values and time are filled in as the block ends.

    `seed` seeds the generators. Values that equal the reference's are not copied, and without
    `copy` none are.
    """
    trial, started = Trial(conditions), time.perf_counter()
    devices = (*devices[conditions.device :], *devices[: conditions.device])
    known = reference.values if reference else None
    run = active.Run(
        conditions.seed, devices, Recorder(known, copy=copy), Recorder(known, copy=copy)
    )
    with active.As(run), ExitStack() as stack:
        stack.callback(seed(conditions.seed))
        gpu = gpu_number(stack.enter_context(devices[0])) if devices else None
        apply(stack, conditions, gpu, trial.sites)
        yield trial, run
    trial.values = run.values()
    trial.skipped_values = 0 if run.recorder.values else run.asserted.skipped
    trial.seconds = time.perf_counter() - started
