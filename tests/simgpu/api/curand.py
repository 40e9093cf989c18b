"""`cupy.random`, drawn by cuRAND's own host generator and then copied to the device."""

import ctypes
from collections.abc import Callable
from typing import Any

from ..bridge import exclusive
from ..machine import machine

_ITEM_SIZES = {
    **dict.fromkeys(["", "Uniform", "Normal", "LogNormal", "Poisson"], 4),
    **dict.fromkeys(["LongLong", "UniformDouble", "NormalDouble", "LogNormalDouble"], 8),
}


def use_host_generator(curand: Any) -> None:
    library = ctypes.CDLL("libcurand.so.10")  # loaded already, by the module

    def create(kind: int) -> int | None:
        machine.enter()
        generator = ctypes.c_void_p()
        curand.check_status(library.curandCreateGeneratorHost(ctypes.byref(generator), kind))
        return generator.value

    curand.createGenerator = exclusive(create)
    for suffix, size in _ITEM_SIZES.items():
        name = f"generate{suffix}"
        setattr(curand, name, exclusive(_on_stream(getattr(curand, name), size)))


def _on_stream(generate: Callable[..., None], item_size: int) -> Callable[..., None]:
    def draw(generator: int, target: int, count: int, *parameters: float) -> None:
        from cupy.cuda import get_current_stream

        numbers = ctypes.create_string_buffer(count * item_size)
        generate(generator, ctypes.addressof(numbers), count, *parameters)
        stream = get_current_stream().ptr
        machine.submit(stream, lambda: ctypes.memmove(target, numbers, len(numbers)))

    return draw
