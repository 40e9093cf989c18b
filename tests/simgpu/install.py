"""What is done to each of CuPy's modules, just after it is imported."""

from collections.abc import Callable
from typing import Any

from . import arguments
from .api import curand, driver, runtime
from .bridge import redirect, refusal


class _Library:
    """Stands for a library whose kernels come as machine code."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, function: str) -> Any:
        if function.startswith("_"):
            raise AttributeError(function)
        return 0 if function.isupper() else refusal(f"{self._name} ({function})")  # 0: a constant


def _refuse_libraries(*names: str) -> Callable[[Any], None]:
    return lambda package: vars(package).update({name.lower(): _Library(name) for name in names})


def _refuse(library: str, *functions: str) -> Callable[[Any], None]:
    def patch(module: Any) -> None:
        for function in functions:
            setattr(module, function, refusal(f"{library} ({function})"))

    return patch


PATCHES: dict[str, Callable[[Any], None]] = {
    "cupy_backends.cuda.api.runtime": lambda module: redirect(module, runtime),
    "cupy_backends.cuda.api.driver": lambda module: redirect(module, driver),
    "cupy_backends.cuda.libs": _refuse_libraries("cuBLAS", "cuSOLVER", "cuSPARSE"),
    "cupy_backends.cuda.libs.curand": curand.use_host_generator,
    "cupy._core.raw": arguments.check_launches,
    "cupy.cuda": _refuse_libraries("cuFFT"),
    "cupy.cuda.thrust": _refuse("Thrust", "sort", "argsort", "lexsort"),
    "cupy.random._generator_api": _refuse("cupy.random.Generator", "init_curand"),
}
