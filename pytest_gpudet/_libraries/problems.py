"""Errors in the plugin itself. They become warnings, and do not change a test's result."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SHORTAGE = (
    r"(?i)out ?of ?memory|RESOURCE_EXHAUSTED|ALLOC_FAILED"
    r"|cudaErrorMemoryAllocation|can(no|')t allocate memory|devices?_?unavailable"
    r"|busy or unavailable|Unable to initialize backend|cudaErrorNoDevice|No CUDA GPUs are"
)

listener: Callable[[str], object] = warnings.warn
"""Receives each problem. A pytest session replaces it."""


def note(action: str, error: BaseException) -> None:
    """Report an error of our own. `action` completes "gpudet could not"."""
    listener(f"gpudet could not {action}: {headline(error)}")


@contextmanager
def contained(action: str) -> Iterator[None]:
    """If the block raises, note that and carry on after it."""
    try:
        yield
    except Exception as error:
        note(action, error)


def headline(error: BaseException) -> str:
    """Return the error's type, and the first line of its message."""
    try:
        text = str(error).strip().partition("\n")[0]
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def is_cuda_error(error: BaseException) -> bool:
    """Return True for a CUDA error. The test caused it, even if our code raised it."""
    return isinstance(error, RuntimeError) and bool(
        re.search(r"(?i)(cuda|hip)[ _]?(runtime|driver)?error|AcceleratorError", headline(error))
    )


def is_shortage(error: BaseException) -> bool:
    """Return True if memory ran out or the device was busy, either of which may be temporary."""
    if not isinstance(error, RuntimeError | OSError):
        return isinstance(error, MemoryError)
    return re.search(_SHORTAGE, headline(error)) is not None
