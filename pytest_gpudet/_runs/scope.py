"""Everything that applies during one trial: its seed, device, conditions and recorder."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._devices.device import Device, gpu_number
from pytest_gpudet._libraries import registry
from pytest_gpudet._patching.attributes import Undo
from pytest_gpudet._runs.trials import Trial
from pytest_gpudet._seeding.generators import Seeding
from pytest_gpudet._values import active, channel
from pytest_gpudet._values.run import Run

if TYPE_CHECKING:
    from pytest_gpudet._libraries.cuda.stalls import Side, Stalls

_NOTHING_MORE = Conditions(0)[3:]  # than a seed, a device and a fill for its memory


@contextmanager
def trial_scope(
    conditions: Conditions,
    devices: Sequence[Device] = (),
    reference: Trial | None = None,
    *,
    seed: Callable[[int], Undo] = lambda seed: Seeding(seed).close,
    copy: bool = True,
    everything: bool = False,
    memo: dict[object, Any] | None = None,
) -> Iterator[tuple[Trial, Run]]:
    """Run the block as one trial. Its values and time are filled in as the block ends.

    `seed` seeds the generators. Values that equal the reference's are not copied, and without
    `copy` none are. `everything` takes values as --gpudet-values=all does.
    `memo` keeps the outputs of frozen ops from one trial to the next.
    """
    trial, started = Trial(conditions), time.perf_counter()
    devices = (*devices[conditions.device :], *devices[: conditions.device])
    known = reference.values if reference else None
    run = Run(conditions.seed, devices, known, copy=copy, everything=everything)
    run.memo = run.memo if memo is None else memo
    run.steps.last, run.steps.alone = conditions.last_step, conditions.last_step is not None
    for _ in channel.receive():  # from some earlier test's children
        pass
    with active.As(run), ExitStack() as stack:
        stack.callback(seed(conditions.seed))
        gpu = gpu_number(stack.enter_context(devices[0])) if devices else None
        if conditions[3:] != _NOTHING_MORE:
            from pytest_gpudet._conditions.apply import apply

            stalls = _stalls(stack, conditions.stall, trial, run) if conditions.stall else None
            trial.observed = apply(stack, conditions, gpu, run, trial.sites, stalls)
        elif (byte := conditions.gpu_fill) is not None:  # all that most runs ask for
            fill = registry.overlay("fill the GPU memory of", lambda x: x.fill_gpu_memory(byte))
            stack.callback(fill.close)
        yield trial, run
    run.hear_children()
    for kind, place in run.sites:
        trial.sites.setdefault(kind, {}).setdefault(place.where or "", place)
    trial.values, trial.left_out = run.values(), run.left_out
    trial.clock_readings, trial.parting = run.count_clock_readings(), run.parting
    trial.skipped_values = 0 if run.has_recorded and not everything else run.asserted.skipped
    trial.seconds = time.perf_counter() - started


def _stalls(stack: ExitStack, side: "Side", trial: Trial, run: Run) -> "Stalls":
    from pytest_gpudet._libraries.cuda.stalls import Stalls

    def note() -> None:
        trial.stalls, trial.ops_were_seen = stalls.count, stalls.sees_ops

    stalls = Stalls(side, run.memo)
    stack.callback(note)
    return stalls
