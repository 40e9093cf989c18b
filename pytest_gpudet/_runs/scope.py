"""Everything that is in force during one trial: its seed, device, conditions and recorder."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._devices.device import Device, gpu_number
from pytest_gpudet._libraries import registry
from pytest_gpudet._patching.attributes import Undo
from pytest_gpudet._runs.trials import Trial
from pytest_gpudet._seeding.generators import Seeding
from pytest_gpudet._values import active, channel
from pytest_gpudet._values.recorder import Recorder

_NOTHING_MORE = Conditions(0)[3:]  # than a seed, a device and a fill for its memory


@contextmanager
def trial_scope(
    conditions: Conditions,
    devices: Sequence[Device] = (),
    reference: Trial | None = None,
    *,
    seed: Callable[[int], Undo] = lambda seed: Seeding(seed).close,
    copy: bool = True,
    memo: dict[object, Any] | None = None,
) -> Iterator[tuple[Trial, active.Run]]:
    """Run the block as one trial. Its values and time are filled in as the block ends.

    `seed` seeds the generators. Values that equal the reference's are not copied, and without
    `copy` none are. `memo` keeps the outputs of held ops from one trial to the next.
    """
    trial, started = Trial(conditions), time.perf_counter()
    devices = (*devices[conditions.device :], *devices[: conditions.device])
    known = reference.values if reference else None
    run = active.Run(
        conditions.seed, devices, Recorder(known, copy=copy), Recorder(known, copy=copy)
    )
    run.memo = run.memo if memo is None else memo
    with active.As(run), ExitStack() as stack:
        stack.callback(seed(conditions.seed))
        gpu = gpu_number(stack.enter_context(devices[0])) if devices else None
        if conditions[3:] != _NOTHING_MORE:
            from pytest_gpudet._conditions.apply import apply

            trial.observed = apply(stack, conditions, gpu, run, trial.sites)
        elif (byte := conditions.gpu_fill) is not None:  # all that most runs ask for
            fill = registry.overlay("fill the GPU memory of", lambda x: x.fill_gpu_memory(byte))
            stack.callback(fill.close)
        yield trial, run
        for topic, message in channel.receive():
            if topic == "site":
                kind, place = message
                trial.sites.setdefault(kind, {}).setdefault(place.where, place)
    trial.values = run.values()
    trial.skipped_values = 0 if run.recorder.values else run.asserted.skipped
    trial.seconds = time.perf_counter() - started
