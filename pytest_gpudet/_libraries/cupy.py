"""CuPy's arrays, devices, allocator and global generators."""

from collections.abc import Callable, Collection
from typing import Any

from pytest_gpudet._core.library import Library, Parts, Raw, Source, Undo
from pytest_gpudet._libraries.numpy import unpack_array

_BUSY_BYTES = 16 * 2**20


class CuPy(Library):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.source = _CuPyRandom(module.random)
        self._used: set[int] = set()  # GPUs with allocations; waiting for others would start them

    def unpack(self, value: Any) -> Raw | Parts | None:
        if not isinstance(value, self.module.ndarray):
            return None
        with value.device as device:
            device.synchronize()  # `get` waits for one stream only
            return unpack_array(value.get(), borrowed=False, from_gpu=True)

    def keep(self, value: Any) -> Undo | None:
        if not isinstance(value, self.module.ndarray) or 0 in value.strides:
            return None
        with value.device:
            copy = value.copy()

        def restore() -> None:
            with value.device:
                value[...] = copy

        return restore

    def use_gpu(self, index: int) -> Undo:
        runtime = self.module.cuda.runtime

        def use(gpu: int) -> None:
            if runtime.getDevice() != gpu:  # setting it creates a context
                runtime.setDevice(gpu)

        previous = runtime.getDevice()
        use(index)
        return lambda: use(previous)

    def synchronize(self, gpus: Collection[int]) -> None:
        for index in sorted(self._used.union(gpus)):
            self.module.cuda.Device(index).synchronize()

    def fill_gpu_memory(self, byte: int) -> Undo:
        cuda = self.module.cuda
        previous = cuda.get_allocator()
        self._used.clear()
        filling = True

        def allocate(size: int) -> Any:
            memory = previous(size)
            if size and filling and not (stream := cuda.get_current_stream()).is_capturing():
                self._used.add(memory.device_id)
                # On an idle stream, the user may rightly write the memory from another one, so
                # the fill must end first. On a busy stream, a wait could hide a race.
                idle = stream.done
                memory.memset_async(byte, size, stream)
                if idle:
                    stream.synchronize()
            return memory

        def undo() -> None:
            nonlocal filling
            filling = False
            if cuda.get_allocator() is allocate:  # else the user has set one since, which stands
                cuda.set_allocator(previous)

        try:
            cuda.set_allocator(allocate)
        except ValueError:  # within the user's `using_allocator`, which only another can override
            scope = cuda.using_allocator(allocate)
            scope.__enter__()
            return lambda: scope.__exit__(None, None, None)
        return undo

    def busywork(self, gpu: int) -> Callable[[], object]:
        cuda = self.module.cuda
        with cuda.Device(gpu):
            stream = cuda.Stream(non_blocking=True)
            memory = cuda.MemoryPointer(cuda.Memory(_BUSY_BYTES), 0)  # not from the user's pool

        def work() -> None:
            with cuda.Device(gpu):
                memory.memset_async(0, _BUSY_BYTES, stream)
                stream.synchronize()

        return work


class _CuPyRandom(Source):
    """CuPy keeps a dict of one RandomState for each device. They can be swapped but not copied."""

    name = "cupy.random"

    def __init__(self, random: Any) -> None:
        self._module = random._generator
        self._plain = random.RandomState
        counting = self._counting = _counting(random.RandomState)

        class Seeded(dict[int, Any]):
            """Makes a device's state when it is first asked for, so seeding calls no CUDA."""

            seed = 0

            def get(self, device: int, default: Any = None) -> Any:
                if device not in self:
                    state = counting(self.seed)
                    state.seedings = state.reads = 0
                    self.setdefault(device, state)
                return self[device]

        self._seeded = Seeded

    def seed(self, seed: int) -> None:
        states = self._seeded()
        states.seed = seed
        self.set_state(states)

    def get_state(self) -> Any:
        return self._module._random_states

    def set_state(self, state: Any) -> None:
        self._module._random_states = state

    def shield(self) -> Undo:
        return self.replace(getattr(self.get_state(), "seed", 0))

    def position(self) -> object:
        for state in self.get_state().values():
            if type(state) is self._plain:
                state.__class__ = self._counting
                state.reads = 1  # it may have drawn already
        reads = ((device, getattr(state, "reads", 0)) for device, state in self.get_state().items())
        return {device: count for device, count in reads if count}

    def watch(self, seed: int) -> Callable[[], bool]:
        states = self.get_state()
        return lambda: (
            self.get_state() is not states
            or any(getattr(state, "seedings", 1) for state in states.values())
        )


def _counting(base: Any) -> Any:
    class RandomState(base):  # type: ignore[misc]
        """Counts its uses, since cuRAND will not show its state."""

        seedings = reads = 0

        def seed(self, seed: object = None) -> None:
            super().seed(seed)
            self.seedings += 1

        def __getattribute__(self, name: str) -> Any:
            if name in ("_generator", "_rk_seed"):  # every draw needs one of the two
                self.reads += 1
            return super().__getattribute__(name)

    return RandomState
