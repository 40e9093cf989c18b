"""Put a run's conditions into effect. A new one is a module here, and a few lines below."""

from collections import Counter
from contextlib import ExitStack

from pytest_gpudet._conditions import (
    clock,
    contention,
    draws,
    entropy,
    listing,
    memory,
    process,
    threads,
    waits,
)
from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.cuda.stalls import Stalls
from pytest_gpudet._libraries.ops import Emulation, OpTask
from pytest_gpudet._libraries.problems import contained
from pytest_gpudet._patching.callers import Place
from pytest_gpudet._tracing.returns import note_returns
from pytest_gpudet._tracing.sites import Sites
from pytest_gpudet._tracing.temporaries import note_replaced
from pytest_gpudet._tracing.watch import Observed, watch
from pytest_gpudet._values.run import Run


def apply(
    stack: ExitStack,
    given: Conditions,
    gpu: int | None,
    run: Run,
    sites: dict[str, dict[str, Place]],
    stalls: Stalls | None = None,
) -> Observed | None:
    """Apply the conditions until `stack` closes. `sites` gets the lines that use what they set."""
    instruments = given.instruments

    def noting(kind: str) -> Sites:
        return Sites(kind, sites.setdefault(kind, {}), describe=instruments.describe_sites)

    is_by_site = instruments.perturbed_fill is not None
    by_site = memory.by_site(given, noting("memory")) if is_by_site else None
    if given.gpu_fill is not None:
        memory.fill_gpus(stack, by_site or given.gpu_fill)
    if given.host_fill is not None:
        with contained("fill host memory"):
            raw = given.host_fill if given.malloc_fill is None else given.malloc_fill
            memory.fill_host(stack, by_site or given.host_fill, raw)
    if given.threads is not None:
        with contained("size the thread pools"):
            threads.limit(stack, given.threads)
    if given.contention:
        with contained("make contention"):
            contention.contend(stack, gpu)
    if instruments.wait_from is not None or instruments.keep_from is not None:
        with contained("guard the test's lines"):
            waits.guard_lines(stack, given, gpu, run.is_paused, sites.setdefault("guard", {}))
    if given.serial:
        with contained("run threads one at a time"):
            threads.serialize(stack, noting("threads"))
    if given.thread_streams is not None:
        with contained("watch the threads' draws"):
            draws.by_thread(stack, given, noting)
    if given.listing is not None:
        with contained("reorder folder listings"):
            listing.reorder(stack, given, noting("listing"))
    if given.children:
        with contained("reach child processes"):
            from pytest_gpudet._conditions import children

            children.reach(stack, given)
    if given.entropy is not None:
        with contained("pin entropy"):
            entropy.control(stack, given, noting("entropy"))
    if given.pins_process_id:
        with contained("pin the process id"):
            process.pin_id(stack, given, noting("process"))
    if given.memory_use is not None:
        with contained("simulate the memory in use"):
            process.simulate_use(stack, given.memory_use, noting("memory use"))
    sets_clock = given.clock_shift is not None or given.clock_start is not None
    if sets_clock or given.clock_lags_for or given.longest_sleep:
        with contained("set the clock"):
            run.count_clock_readings = clock.control(stack, given, noting("clock"))
    if stalls is not None:
        stall = registry.overlay("stall the streams of", lambda each: each.stall_streams(stalls))
        stack.enter_context(stall)
    if instruments.cure is not None:
        from pytest_gpudet._conditions import enforcing

        stack.enter_context(enforcing.applied(instruments.cure))
    emulation = _emulation(given, run)
    looks = instruments.trace or instruments.replay or instruments.frozen_ops
    looks = looks or instruments.trace_threads or instruments.returns_to or instruments.replaced_at
    if not (looks or given.fill_ops or instruments.switch or stalls or emulation):
        return None
    task = OpTask(run.is_paused, frozen=instruments.frozen_ops, memo=run.memo, stalls=stalls)
    task.fill = (by_site or given.host_fill) if given.fill_ops else None
    task.switch, task.emulation, task.extract = instruments.switch, emulation, instruments.extract
    with contained("watch the test"):
        trace = None
        if instruments.trace:
            from pytest_gpudet._recording.digests import DigestRecording

            trace = DigestRecording()
        observed = watch(stack, run, task, trace, replay=instruments.replay)
        if instruments.trace_threads:
            from pytest_gpudet._tracing.workers import trace_threads

            trace_threads(stack, observed)
        if instruments.returns_to:
            stack.callback(note_returns(run, instruments.returns_to, observed.returned))
        if instruments.replaced_at:
            stack.callback(note_replaced(run, instruments.replaced_at, observed.replaced))
        return observed
    return None


def _emulation(given: Conditions, run: Run) -> Emulation | None:
    """Choose the order that ops on the CPU take, where a GPU would leave it open.

    As on a GPU, the same conditions give another order each time, so that the experiments see a
    test that varies. Unlike there, a new process goes through the same orders again.
    """
    if given.atomics is None:
        return None
    made = run.memo.setdefault(Emulation, Counter())
    made[given.seed, given.atomics] += 1
    return Emulation((given.seed, given.atomics, made[given.seed, given.atomics] - 1))
