"""A user's folders, and programs that run on them under a guard, each in a fork of this process."""

import hashlib
import os
import select
import socket
import stat
import textwrap
import traceback
import warnings
from pathlib import Path

from pytest_gpudet._files import kernel
from pytest_gpudet._files.guard import Guard
from pytest_gpudet._program import caches

LARGE = 2**20 + 1
PRELUDE = """
import ctypes, gzip, logging, os, shutil, socket, sqlite3, subprocess, sys, tempfile, threading
from pathlib import Path
import numpy as np
def native(name, mode, text=b"native"):
    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    file = ctypes.c_void_p(libc.fopen(name.encode(), mode.encode()))
    libc.fputs(text, file), libc.fclose(file)
"""


def picture(top, *, times=True):
    """Return the mode, time and content of everything below a folder, and which names are twins."""
    found, names = {}, {}
    for path in sorted(Path(top).rglob("*")):
        status, content, name = path.lstat(), None, str(path.relative_to(top))
        if stat.S_ISLNK(status.st_mode):
            content = os.readlink(path)
        elif stat.S_ISREG(status.st_mode):
            twin = names.setdefault(status.st_ino, name)
            content = hashlib.sha1(path.read_bytes()).hexdigest(), twin
        found[name] = oct(status.st_mode), times and status.st_mtime_ns, content
    return found


class Disk:
    def __init__(self, folder, monkeypatch):
        self.top, self.home = folder / "disk", folder / "home"
        self.stores = self.home / ".local/state/gpudet"
        for name in ("work/old/deep", "elsewhere"):
            (self.top / name).mkdir(parents=True)
        monkeypatch.chdir(self.top / "work")
        monkeypatch.setenv("HOME", str(self.home))
        for name in ("XDG_STATE_HOME", "XDG_CACHE_HOME"):
            monkeypatch.delenv(name, raising=False)
        for name in ("log", "old/a", "old/deep/b", "twin", "../elsewhere/far"):
            Path(name).write_text(f"{name}\n")
        Path("big").write_bytes(b"b" * LARGE)
        os.chmod("log", 0o640)
        os.link("twin", "other twin")
        os.symlink("../elsewhere/far", "pointer")
        self.guard, self.runs = None, 0

    def begin(self, *, undo_all=False):
        self.guard, self.runs = Guard([], undo_all=undo_all), 0
        self.guard.caches = caches.prefixes(os.environ, ["numpy"], os.getcwd())

    def run(self, program, meanwhile=None, **names):
        """Return the disk as the run found it, or None if the guard allows no run.

        The program has `run`, its number, and `pause()`, during which we call `meanwhile`.
        """
        if self.runs:
            self.guard.begin_run()
        if self.guard.problems:
            return None
        found, (ours, theirs) = picture(self.top), socket.socketpair()
        self.runs += 1
        with warnings.catch_warnings(action="ignore"):  # of a fork beside threads
            if not (child := os.fork()):
                _execute(program, theirs, {"run": self.runs, **names})
        theirs.close()
        [listener] = socket.recv_fds(ours, 1, 1)[1]
        events = select.poll()
        events.register(ours, select.POLLIN), events.register(listener, select.POLLIN)
        while True:
            if dict(events.poll()).get(listener, 0) & select.POLLIN:
                kernel.answer(listener, self.guard.allows)
            elif ours.recv(1):
                self.guard.others.read()  # as the command does many times a second
                meanwhile(), ours.send(b".")
            else:
                break
        ours.close(), os.close(listener)
        assert os.waitpid(child, 0)[1] == 0
        self.guard.end_run()
        return found

    def finish(self):
        """Return the store, if it is kept."""
        guard, self.guard = self.guard, None
        self.problems = guard.problems
        return guard.finish()

    def audit(self, program):
        """Check that three runs find the same disk, and that it ends as the first left it.

        Then check that it can also end as it was found.
        """
        before = picture(self.top)
        self.begin(undo_all=True)
        self.run(program)
        assert (self.finish(), picture(self.top)) == (None, before)
        self.begin()
        self.run(program)
        after = picture(self.top)
        assert after != before
        for _ in range(2):
            assert self.run(program) == before, self.guard.problems
        assert (self.finish(), self.problems) == (None, {})
        assert picture(self.top) == after
        assert list(self.stores.iterdir()) == []


def _execute(program, channel, names):
    def pause():
        channel.send(b"."), channel.recv(1)

    try:
        socket.send_fds(channel, [b"."], [kernel.install()])
        exec(PRELUDE + textwrap.dedent(program), {"pause": pause, **names})
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
