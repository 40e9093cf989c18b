"""Have glibc's malloc fill the blocks that it gives out."""

import ctypes
import os
import sys

from pytest_gpudet._patching.attributes import Undo

_M_PERTURB = -6
_mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
_settings: list[int] = []  # the last is in force


def fill(byte: int) -> Undo:
    """Fill each new block with this byte until undone. Without glibc, this does nothing."""
    # glibc fills with the complement of the low byte, and takes 0 to mean off.
    _settings.append(0x100 | byte ^ 0xFF)
    resume()

    def undo() -> None:
        _settings.pop()
        resume()

    return undo


def pause() -> None:
    """Stop filling until `resume` is called."""
    if _mallopt:
        _mallopt(_M_PERTURB, 0)


def resume() -> None:
    given = os.environ.get("MALLOC_PERTURB_", "")
    if _mallopt:
        _mallopt(_M_PERTURB, _settings[-1] if _settings else int(given) if given.isdecimal() else 0)
