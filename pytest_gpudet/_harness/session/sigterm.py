"""Treat SIGTERM, with which CI cancels a job, as Ctrl-C."""

import functools
import os
import signal
import threading

from pytest_gpudet._patching.attributes import Undo

_forking = threading.local()


def interrupt_on_sigterm() -> Undo:
    """Treat SIGTERM as Ctrl-C until undone, unless the suite has a handler. A second one kills."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        return lambda: None
    _spare_forks()
    signal.signal(signal.SIGTERM, _interrupt)
    return _reset


def _interrupt(number: int, frame: object) -> None:
    __tracebackhide__ = True
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    raise KeyboardInterrupt


def _reset() -> None:
    if signal.getsignal(signal.SIGTERM) is _interrupt:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@functools.cache
def _spare_forks() -> None:
    """Make `terminate()` kill a forked child as usual, even right after the fork."""

    def block() -> None:
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)

    def in_child() -> None:
        _reset()
        unblock()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=in_child)
