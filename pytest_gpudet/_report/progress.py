"""Show progress: as one erasable line on a terminal, and as occasional new lines in a log."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from pytest_gpudet._report import crash_note

_QUIET, _PERIOD = 1.0, 0.1  # seconds before the first drawing, and between drawings
_LOG_QUIET, _LOG_PERIOD = 10.0, 30.0
# Save the cursor, stop wrapping, dim the text; then erase the rest of the line and undo all three.
_FRAME = "\x1b7\x1b[?7l\x1b[2m{}\x1b[0m\x1b[K\x1b[?7h\x1b8"


class Progress:
    def __init__(self, wanted: bool) -> None:
        self._wanted = wanted
        self._drawn_at = self._logged_at = 0.0
        self._lock = threading.Lock()

    def show(self, text: str, started: float) -> None:
        if not self._wanted:
            return
        now = time.time()
        if now - started < _QUIET or now - self._drawn_at < _PERIOD:
            return
        text = "".join(filter(str.isprintable, text))
        self._draw(f" {text}", now)
        is_ours = not text.endswith(": run 1 of 1")  # A single slow run is not gpudet's doing.
        if is_ours and now - started >= _LOG_QUIET and now - self._logged_at >= _LOG_PERIOD:
            self._logged_at = now
            with contextlib.suppress(OSError, ValueError):
                if not _is_terminal():
                    print(f"\ngpudet: {text} ({now - started:.0f} s so far)", flush=True)

    def say(self, text: str) -> None:
        """Print a line that stays, without waiting for the test's report."""
        if self._wanted:
            self.erase()
            with contextlib.suppress(OSError, ValueError):
                print(f"\ngpudet: {''.join(filter(str.isprintable, text))}", flush=True)

    def erase(self) -> None:
        if self._drawn_at:
            self._draw("", 0.0)

    def _draw(self, text: str, now: float) -> None:
        with self._lock, contextlib.suppress(OSError, ValueError):
            self._drawn_at = now
            if _is_terminal():
                sys.stdout.write(_FRAME.format(text))
                sys.stdout.flush()

    def follow(self, folder: Path, pattern: str) -> Callable[[], None]:
        """Show the xdist worker whose test has run longest. Return a function that stops this."""
        stop = threading.Event()

        def watch() -> None:
            while not stop.wait(2 * _PERIOD):
                notes = [each for each in map(crash_note.read, folder.glob(pattern)) if each]
                if busy := [each for each in notes if each.status]:
                    oldest = min(busy, key=lambda each: int(each.started))
                    name = oldest.nodeid.partition("::")[2]
                    self.show(f"{name}: {oldest.status}", int(oldest.started) / 1000)

        if not self._wanted:
            return lambda: None
        thread = threading.Thread(target=watch, name="gpudet progress", daemon=True)
        thread.start()

        def finish() -> None:
            stop.set()
            thread.join()
            self.erase()

        return finish


def _is_terminal() -> bool:
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
