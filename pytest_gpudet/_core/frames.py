"""Let go of what a failure's frames hold."""

import inspect
import sys
import traceback
from contextlib import suppress

_SUSPENDABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def release_frames(error: BaseException) -> None:
    """They hold the test's arrays, in cycles that only a slow collection would free."""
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
                    frame.f_locals  # noqa: B018 (empties the dict that an earlier look left)
