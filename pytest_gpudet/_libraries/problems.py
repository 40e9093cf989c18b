"""Errors in the plugin's own work. They become warnings, so that a test's own result stands."""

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
"""Is told of each problem. A pytest session puts its own here."""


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
    """Whether it tells of the device. That is the test's doing, whoever happens to raise it."""
    return isinstance(error, RuntimeError) and bool(
        re.search(r"(?i)(cuda|hip)[ _]?(runtime|driver)?error|AcceleratorError", headline(error))
    )


def is_shortage(error: BaseException) -> bool:
    """Whether memory ran out or the device was taken, either of which may pass."""
    if not isinstance(error, RuntimeError | OSError):
        return isinstance(error, MemoryError)
    return re.search(_SHORTAGE, headline(error)) is not None
