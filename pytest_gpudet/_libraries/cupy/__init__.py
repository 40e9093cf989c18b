"""CuPy's arrays and devices."""

from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any

from pytest_gpudet._libraries.adapter import Byte, Library, Parts, Raw
from pytest_gpudet._libraries.cuda.graphs import require_no_capture
from pytest_gpudet._libraries.cupy.memory import Fill
from pytest_gpudet._libraries.cupy.random import CuPyRandom
from pytest_gpudet._libraries.numpy import unpack_array, without_repeats
from pytest_gpudet._patching.attributes import Undo, together

if TYPE_CHECKING:
    from pytest_gpudet._libraries.cuda.stalls import Stalls


class CuPy(Library):
    needs = ("ndarray", "ElementwiseKernel", "_core")

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.source = CuPyRandom(module.random)
        self._fill: Fill | None = None
        self._fill_streams: dict[int, Any] = {}
        self._captured: list[Any] = []  # the streams on which a capture has begun

    def unpack(self, value: Any) -> Raw | Parts | None:
        if not isinstance(value, self.module.ndarray):
            return None
        require_no_capture()
        with value.device as device:
            device.synchronize()  # `get` waits for one stream only
            if 0 not in value.strides or not value.size:
                return unpack_array(value.get(), borrowed=False, from_gpu=True)
            import numpy as np

            distinct = value[without_repeats(value.strides)].get()
            view = np.broadcast_to(distinct, value.shape)
            return unpack_array(view, borrowed=True, from_gpu=True)

    def kernel_name(self, value: Any) -> str | None:
        cupy = self.module
        kinds = cupy.RawKernel, cupy.ElementwiseKernel, cupy.ReductionKernel
        return str(value.name) if isinstance(value, kinds) else None

    def keep(self, value: Any) -> Undo | None:
        if not isinstance(value, self.module.ndarray):
            return None
        shape, distinct = value.shape, value[without_repeats(value.strides)]
        with value.device:
            copy = distinct.copy()

        def restore() -> None:
            with value.device:
                if value.shape != shape:
                    value.shape = shape
                distinct[...] = copy

        return restore

    def checks(self) -> Iterable[Callable[..., object]]:
        return [self.module.allclose, self.module.isclose, self.module.array_equal]

    def timers(self) -> Iterable[tuple[object, str]]:
        return [(self.module.cuda, "get_elapsed_time")]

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

    def release_memory(self, gpus: Collection[int]) -> None:
        in_use = getattr(self.module.cuda.get_allocator(), "__self__", None)
        for pool in (self.module.get_default_memory_pool(), in_use):
            for index in gpus if hasattr(pool, "free_all_blocks") else ():
                with self.module.cuda.Device(index):
                    pool.free_all_blocks()  # type: ignore[union-attr]

    def watch_captures(self) -> Undo:
        from pytest_gpudet._patching.functions import patch

        def begin(frame: object, real: Any, stream: Any, *args: Any, **kwargs: Any) -> None:
            real(stream, *args, **kwargs)
            self._captured.append(stream)

        kinds = self.module.cuda.Stream, self.module.cuda.ExternalStream
        return together(self._captured.clear, *(patch(x, "begin_capture", begin) for x in kinds))

    def capturing(self) -> bool:
        self._captured[:] = [each for each in self._captured if each.is_capturing()]
        if self._captured:
            return True
        try:
            current = self.module.cuda.get_current_stream()
        except RuntimeError:  # CuPy is imported, and has no GPU to use
            return False
        # The null stream cannot be captured, and asking about it would create a context.
        return bool(current.ptr and current.is_capturing())

    def fill_gpu_memory(self, byte: Byte) -> Undo:
        fill = self._fill = Fill(self.module.cuda, byte, self._fill_streams)
        return fill.stop

    def stall_streams(self, stalls: "Stalls") -> Undo:
        from pytest_gpudet._libraries.cupy.streams import stall

        return stall(stalls, at_once=bool(self._fill_streams))  # else it may never use a GPU

    def expose_kernels(self, keep: Callable[[str], object]) -> Undo:
        from pytest_gpudet._patching.functions import patch

        def with_lines(
            frame: object, real: Any, source: str, options: Any = (), *args: Any, **kwargs: Any
        ) -> Any:
            keep(source)
            return real(source, (*options, "-lineinfo"), *args, **kwargs)

        self.module.cuda.set_allocator(None)
        return patch(self.module.cuda.compiler, "_compile_module_with_cache", with_lines)

    def busywork(self, gpu: int) -> Callable[[], object]:
        from pytest_gpudet._libraries.cupy.streams import busywork

        return busywork(gpu)
