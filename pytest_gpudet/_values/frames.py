"""Read the variables in a failure's frames, and free them."""

import inspect
import linecache
import re
import sys
import traceback
from contextlib import suppress
from itertools import islice

from pytest_gpudet._libraries import registry
from pytest_gpudet._patching.callers import frame_owner
from pytest_gpudet._patching.ownership import Owner
from pytest_gpudet._patching.statements import statements
from pytest_gpudet._values.recorder import Recorder, fingerprint

_SUSPENDABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_MISUSES = (AttributeError, IndexError, KeyError, NameError, RuntimeError, TypeError, ValueError)


def digest_of_operands(error: BaseException) -> str:
    """Digest the operands of the statement that raised, to distinguish failing runs."""
    recorder, only_sizes = Recorder(copy=False), _is_about_form(error)

    def counts(value: object) -> bool:  # Strings are skipped, as they may be temporary paths.
        is_number = isinstance(value, float) or hasattr(type(value), "dtype")
        return isinstance(value, int) or (is_number and not only_sizes)

    for name, value in _operands(error).items():
        is_data = only_sizes and isinstance(value, list)  # A tuple is kept, as it may be a shape.
        parts = value if isinstance(value, list | tuple) else [value]
        if not is_data and all(map(counts, parts)):
            recorder.offer(name, value, registry.loaded(), "")
    return fingerprint(recorder.values) if recorder.values else ""


def _is_about_form(error: BaseException) -> bool:
    """Return True if the error concerns a shape, a type or a name, and not the data."""
    entries = list(traceback.walk_tb(error.__traceback__))
    own = [(frame, line) for frame, line in entries if frame_owner(frame) is Owner.USER]
    statement = statements(own[-1][0].f_code.co_filename).get(own[-1][1]) if own else None
    if statement is None or statement.raises:
        return False
    return statement.checks_form or type(error) in _MISUSES


def _operands(error: BaseException) -> dict[str, object]:
    """Find the variables in the test's statement that raised, and an assert's operands."""
    found: dict[str, object] = {}
    entry = error.__traceback__
    while entry is not None:
        frame, code = entry.tb_frame, entry.tb_frame.f_code
        if "@pytest_ar" in frame.f_globals:
            first, last, *_ = next(islice(code.co_positions(), entry.tb_lasti // 2, None))
            lines = linecache.getlines(code.co_filename)[(first or 1) - 1 : last or 0]
            words = set(re.findall(r"\w+", "".join(lines)))
            variables = frame.f_locals.items()
            found = {name: x for name, x in variables if name in words or name.startswith("@py_")}
        entry = entry.tb_next
    return found


def release_frames(error: BaseException) -> None:
    """Clear an error's frames, whose reference cycles would keep arrays alive until a full GC."""
    errors: list[object] = [error]
    seen = set()
    while errors:
        if not isinstance(each := errors.pop(), BaseException) or id(each) in seen:
            continue
        seen.add(id(each))
        errors += [each.__cause__, each.__context__]
        errors += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        for frame, _ in traceback.walk_tb(each.__traceback__):
            if frame.f_code.co_flags & _SUSPENDABLE:  # clearing would close a live generator
                continue
            with suppress(RuntimeError):  # it is still running
                frame.clear()
                if sys.version_info < (3, 13):
                    frame.f_locals  # noqa: B018 (this clears the cached copy of the variables)
