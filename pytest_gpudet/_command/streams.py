"""Standard streams for one run of a program, which may wrap, detach or close them."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

_NAMES = ("stdin", "stdout", "stderr")
_left: list[object] = []  # earlier runs' streams; collecting one would close what it shares


@contextmanager
def own_streams(*, quietly: bool) -> Iterator[None]:
    """No run gets any input, since only the first could. `quietly`: its output goes nowhere."""
    flush_streams()
    with ExitStack() as stack, open(os.devnull, "r+b") as nowhere:
        for descriptor, name in enumerate(_NAMES):
            stack.callback(os.close, saved := os.dup(descriptor))
            stack.callback(os.dup2, saved, descriptor)
            if quietly or name == "stdin":
                os.dup2(nowhere.fileno(), descriptor)
            stack.callback(setattr, sys, name, ours := getattr(sys, name))
            _left.append(stream := _like(ours, descriptor))
            setattr(sys, name, stream)
        stack.callback(lambda: _left.extend(getattr(sys, name) for name in _NAMES))
        stack.callback(flush_streams)
        yield


def _like(stream: Any, descriptor: int) -> Any:
    by_line = stream.line_buffering or stream.write_through
    mode, buffering = "w" if descriptor else "r", 1 if by_line else -1
    return open(descriptor, mode, buffering, stream.encoding, stream.errors, closefd=False)


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
