"""CuPy's arrays and devices."""

from collections.abc import Callable, Collection
from typing import Any

from pytest_gpudet._libraries.adapter import Library, Parts, Raw, Undo
from pytest_gpudet._libraries.cupy.memory import Fill
from pytest_gpudet._libraries.cupy.random import CuPyRandom
from pytest_gpudet._libraries.numpy import unpack_array

_BUSY_BYTES = 16 * 2**20


class CuPy(Library):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.source = CuPyRandom(module.random)
        self._fill: Fill | None = None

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
                value.shape = copy.shape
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
        # Not for every GPU, since waiting for one creates a context on it.
        for index in sorted({*gpus, *(self._fill.gpus if self._fill else ())}):
            self.module.cuda.Device(index).synchronize()

    def fill_gpu_memory(self, byte: int) -> Undo:
        fill = self._fill = Fill(self.module.cuda, byte)
        return fill.stop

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
