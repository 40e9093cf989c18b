"""Load PTX on a device, and run its kernels."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import c_uint32, c_uint64, c_void_p

from . import ptx, schedule
from .build import build, build_native
from .errors import Status, cuda_error
from .machine import Fault, machine

MAX_THREADS = 1024
MAX_SHARED = 48 * 1024
_MAX_GRID, _MAX_BLOCK = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
_LINK = ("-fno-exceptions", "-nodefaultlibs", "-lm", "-lc", "-lgcc")  # twice as fast without C++'s


class _Launch(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("dynamic_shared", c_uint32),
        ("order", c_uint32),
        ("seed", c_uint64),
        ("parameters", ctypes.POINTER(ctypes.c_char_p)),
        ("globals", c_uint64),
        ("ranges", ctypes.POINTER(c_uint64)),
        ("range_count", c_uint64),
        ("fault_address", c_uint64),
    )


class _Compiled(ctypes.Structure):
    _fields_ = (("resume", c_void_p), ("frame_size", c_uint64), ("static_shared", c_uint64))


class Module:
    def __init__(self, text: str, device: int) -> None:
        self.text = text
        self.device = device
        self.code = _parse(text)
        self.offsets, image = self.code.globals()
        self.globals = machine.memory.allocate(len(image), device) if image else 0
        ctypes.memmove(self.globals, image, len(image))


class Kernel:
    def __init__(self, module: Module, name: str) -> None:
        if name not in module.code.functions:
            raise cuda_error(Status.NOT_FOUND, f"no kernel is named {name}")
        self.module = module
        self.name = name
        self.sizes = [each.size for each in module.code.functions[name].parameters]
        # Only a kernel that waits for time to pass has a reason to read the clock.
        self.slow = "%clock" in module.text.partition(f".entry {name}(")[2].partition(".entry ")[0]
        self._max_threads = module.code.functions[name].max_threads
        self._compiled = _compile(module.text, name)

    def check(self, grid: tuple[int, ...], block: tuple[int, ...], shared: int) -> None:
        sizes = zip(grid + block, _MAX_GRID + _MAX_BLOCK, strict=True)
        if (
            not all(0 < size <= limit for size, limit in sizes)
            or block[0] * block[1] * block[2] > self._max_threads
            or shared + self._compiled.static_shared > MAX_SHARED
        ):
            note = f"{self.name} on grid {grid}, block {block}, with {shared} shared bytes"
            raise cuda_error(Status.INVALID_VALUE, note)

    def run(
        self, grid: tuple[int, ...], block: tuple[int, ...], shared: int, arguments: Sequence[bytes]
    ) -> None:
        device = self.module.device
        if device in machine.faults:
            return
        ranges = machine.memory.reachable_from(device)
        bounds = [bound for each in ranges for bound in (each.start, each.end)]
        launch = _Launch(
            grid=grid,
            block=block,
            dynamic_shared=shared,
            order=schedule.ORDERS.index(schedule.order()),
            seed=schedule.entropy(),
            parameters=(ctypes.c_char_p * len(arguments))(*arguments),
            globals=self.module.globals,
            ranges=(c_uint64 * len(bounds))(*bounds),
            range_count=len(ranges),
        )
        if status := _scheduler().run(ctypes.byref(self._compiled), ctypes.byref(launch)):
            note = f"in {self.name} on device {device}, at address {launch.fault_address:#x}"
            machine.faults[device] = Fault(status, note)


_parse = functools.cache(ptx.parse)


@functools.cache
def _compile(text: str, name: str) -> _Compiled:
    library = build(ptx.translate(_parse(text), name), "kernel.so", *_LINK)
    return _Compiled.in_dll(ctypes.CDLL(str(library)), "kernel")


@functools.cache
def _scheduler() -> ctypes.CDLL:
    return ctypes.CDLL(str(build_native("scheduler.cpp", "scheduler.so", "-O2")))
