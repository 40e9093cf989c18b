"""Follow a test's variables line by line, to find where two runs part."""

import contextlib
import sys
from collections.abc import Iterator
from itertools import zip_longest
from types import CodeType, FrameType
from typing import Any

from pytest_gpudet._libraries import registry
from pytest_gpudet._values.recorder import Recorder, Values, fingerprint

_MOST_LINES = 2000
_LOOSE = "~"  # marks a lone float or string, which is as likely a timing or a temporary path


@contextlib.contextmanager
def tracing(code: CodeType, trace: Recorder) -> Iterator[None]:
    """Offer each variable of `code` to `trace` whenever a line has changed it."""
    seen: dict[str, str] = {}
    line, lines_left = code.co_firstlineno, _MOST_LINES

    def after_line(frame: FrameType, event: str, argument: object) -> Any:
        nonlocal line, lines_left
        libraries = registry.loaded()
        for name, value in list(frame.f_locals.items()):
            if name.startswith("@"):  # pytest's rewritten asserts
                continue
            probe, value = Recorder(copy=False), _contents(value)
            probe.offer(name, value, libraries, "")
            if probe.values and seen.get(name) != (digest := fingerprint(probe.values)):
                seen[name] = digest
                label = _LOOSE + name if type(value) in (float, str) else name
                trace.offer(label, value, libraries, f"{code.co_filename}:{line}")
        line, lines_left = frame.f_lineno, lines_left - 1
        frame.f_trace_lines = lines_left > 0
        return after_line

    previous = sys.gettrace()
    sys.settrace(lambda frame, event, argument: after_line if frame.f_code is code else None)
    try:
        yield
    finally:
        sys.settrace(previous)


def _contents(value: Any) -> object:
    """A model stands for its weights."""
    with contextlib.suppress(Exception):
        if hasattr(type(value), "state_dict"):
            return value.state_dict()
    return value


def firm(trace: Values) -> Values:
    return {key: leaf for key, leaf in trace.items() if not key.name.startswith(_LOOSE)}


def parting(a: Values, b: Values) -> str | None:
    """The first line after which two traces differ."""
    for x, y in (firm(a), firm(b)), (a, b):
        for one, other in zip_longest(x.items(), y.items()):
            if one is None or other is None or (one[0], one[1].bits) != (other[0], other[1].bits):
                return (one or other)[1].where
    return None
