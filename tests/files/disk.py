"""A user's folders, and programs that run on them under a guard, in this process."""

import hashlib
import os
import stat
import textwrap
from pathlib import Path

from pytest_gpudet._files.guard import Guard
from pytest_gpudet._files.journal import VARIABLE
from pytest_gpudet._files.store import SMALL

PRELUDE = """
import ctypes, gzip, logging, os, shutil, sqlite3, subprocess, sys, tempfile, threading
from pathlib import Path
import numpy as np
def native(name, mode, text=b"native"):
    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    file = ctypes.c_void_p(libc.fopen(name.encode(), mode.encode()))
    libc.fputs(text, file), libc.fclose(file)
"""


def picture(top):
    """Return the mode, time and content of everything below a folder."""
    found = {}
    for path in Path(top).rglob("*"):
        status, content = path.lstat(), None
        if stat.S_ISLNK(status.st_mode):
            content = os.readlink(path)
        elif stat.S_ISREG(status.st_mode):
            content = hashlib.sha1(path.read_bytes()).hexdigest()
        found[str(path.relative_to(top))] = oct(status.st_mode), status.st_mtime_ns, content
    return found


class Disk:
    def __init__(self, folder, monkeypatch):
        self.top, self.home, self._monkeypatch = folder / "disk", folder / "home", monkeypatch
        self.stores = self.home / ".local/state/gpudet"
        for name in ("work/old/deep", "elsewhere"):
            (self.top / name).mkdir(parents=True)
        monkeypatch.chdir(self.top / "work")
        monkeypatch.setenv("HOME", str(self.home))
        for name in ("XDG_STATE_HOME", "XDG_CACHE_HOME"):
            monkeypatch.delenv(name, raising=False)
        for name in ("log", "old/a", "old/deep/b", "twin", "../elsewhere/far"):
            Path(name).write_text(f"{name}\n")
        Path("big").write_bytes(b"b" * (SMALL + 1))
        os.chmod("log", 0o640)
        os.link("twin", "other twin")
        os.symlink("../elsewhere/far", "pointer")
        self.guard = None

    def begin(self, *arguments):
        self.guard = Guard.begin(arguments, [])
        self._monkeypatch.setenv(VARIABLE, self.guard.folder)

    def run(self, program, **names):
        """Return the disk as the run found it. `names` are among the program's globals."""
        with self.guard.run(here=True):
            found = picture(self.top)
            exec(compile(PRELUDE + textwrap.dedent(program), "program.py", "exec"), names)
        self.names = names
        return found

    def finish(self):
        guard, self.guard = self.guard, None
        return guard.finish()

    def audit(self, program, *arguments):
        """Check that three runs find the same disk, and that it ends as the first left it."""
        before = picture(self.top)
        self.begin(*arguments)
        self.run(program, run=1)
        after = picture(self.top)
        assert after != before
        for number in (2, 3):
            assert self.run(program, run=number) == before
        outcome = self.finish()
        assert picture(self.top) == after
        assert (outcome.unclaimed, outcome.unrestored, outcome.kept_in) == ([], {}, None)
        assert list(self.stores.iterdir()) == []
        return outcome
