"""PyTorch's default generators, on the CPU and on each GPU."""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from pytest_gpudet._libraries.adapter import AroundDraw, GlobalGenerator
from pytest_gpudet._libraries.problems import is_cuda_error
from pytest_gpudet._patching.attributes import Undo


class _Queued(NamedTuple):
    """The calls and then the seeds that PyTorch has queued for when CUDA starts."""

    calls: list[Any]
    seeds: dict[str, Any]


class TorchRandom(GlobalGenerator):
    """It uses the generators themselves: `torch.manual_seed` formats a stack trace on each call.

    After a sticky CUDA error, most calls on a GPU's generator raise. The test reports that error
    itself, and nothing can draw there any more, so those generators are then left alone.
    """

    name = "torch"

    def __init__(self, torch: Any) -> None:
        self._cpu = torch.default_generator
        self._cuda = torch.cuda
        self._has_cuda = torch.backends.cuda
        self._seed: int | None = None  # the last that we gave to all the generators

    def _gpus(self) -> Any:
        return self._cuda.default_generators if self._cuda.is_initialized() else ()

    def _will_start(self) -> bool:
        return not self._cuda.is_initialized() and self._has_cuda.is_built()

    def seed(self, seed: int) -> None:
        self._seed = seed
        self._cpu.manual_seed(seed)

        def seed_gpus() -> None:
            for generator in self._cuda.default_generators:
                _unless_broken(generator.manual_seed, seed)

        if self._will_start():
            # As a plain call, which runs before all that the user may queue from now on.
            self._queue(_Queued([(seed_gpus, [])], vars(type(self._cuda._lazy_seed_tracker)())))
        elif self._gpus():
            seed_gpus()

    def get_state(self) -> Any:
        return self._cpu.get_state(), self._queued() if self._will_start() else self._gpu_states()

    def set_state(self, state: Any) -> None:
        cpu, gpus = state
        self._cpu.set_state(cpu)
        if not isinstance(gpus, _Queued):
            for generator, now, then in zip(self._gpus(), self._gpu_states(), gpus, strict=False):
                if now != then:  # setting it reseeds the dropout of cuDNN's RNNs
                    generator.manual_seed(then[0]).set_offset(then[1])
        elif self._will_start():
            self._queue(gpus)
        elif self._gpu_states():  # CUDA has started meanwhile: begin as it would have
            for call, _ in filter(None, [*gpus.calls, *gpus.seeds["call_order"]]):
                call()

    def _gpu_states(self) -> list[tuple[int, int]]:
        """Plain numbers, since under FakeTensorMode tensors cannot be compared."""
        with suppress(RuntimeError):  # in a graph capture, or after a sticky error
            return [(each.initial_seed(), each.get_offset()) for each in self._gpus()]
        return []

    def _queued(self) -> _Queued:
        calls = list(filter(_sets_generators, self._cuda._queued_calls))
        return _Queued(calls, dict(vars(self._cuda._lazy_seed_tracker)))

    def _queue(self, queued: _Queued) -> None:
        others = [each for each in self._cuda._queued_calls if not _sets_generators(each)]
        self._cuda._queued_calls[:] = [*others, *queued.calls]
        vars(self._cuda._lazy_seed_tracker).update(queued.seeds)

    def position(self) -> object:
        # Starting CUDA is not a draw, so a GPU counts only once it has advanced from its seed.
        offsets = {index: at for index, (_, at) in enumerate(self._gpu_states()) if at}
        return state_bytes(self._cpu), offsets

    def guard_draws(self, around: AroundDraw) -> Undo:
        from pytest_gpudet._libraries.torch.draws import guard_draws

        return guard_draws(around)

    def shield(self, seed: int | None) -> tuple[Undo, Callable[[], bool]]:
        undo = self.checkpoint()
        if seed is not None:  # not the GPUs, since that would restart the dropout of cuDNN's RNNs
            self._cpu.manual_seed(seed)
        return undo, self.watch(self._cpu.initial_seed() if seed is None else seed)

    def has_left(self, seed: int) -> bool:
        return bool(self._cpu.initial_seed() != seed)

    def watch(self, seed: int) -> Callable[[], bool]:
        queued = self._queued() if self._will_start() else None
        seeds, ours = [each.initial_seed() for each in self._gpus()], self._seed

        def reseeded() -> bool:
            if self._cpu.initial_seed() != seed:
                return True
            if self._will_start():
                return self._queued() != queued
            now = [each.initial_seed() for each in self._gpus()]
            return now != seeds if seeds else not {seed, ours}.issuperset(now)

        return reseeded


def state_bytes(generator: Any) -> bytes:
    """Not through `numpy()`, which runs an op, and so raises under `FakeTensorMode`."""
    storage = generator.get_state().untyped_storage()
    return ctypes.string_at(storage.data_ptr(), storage.nbytes())


def _sets_generators(queued: Any) -> bool:
    return getattr(queued[0], "__module__", None) in (__name__, "torch.cuda.random")


def _unless_broken(call: Callable[[int], object], seed: int) -> None:
    try:
        call(seed)
    except RuntimeError as error:
        if not is_cuda_error(error):
            raise
