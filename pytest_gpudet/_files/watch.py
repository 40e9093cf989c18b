"""See a process's changes to files before they are made: by audit events, and in native savers."""

import atexit
import functools
import glob
import os
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from time import monotonic  # bound now, since a run may simulate the clock
from types import FrameType
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from pytest_gpudet._files.activity import Meter
from pytest_gpudet._files.journal import VARIABLE, Journal
from pytest_gpudet._files.keeper import Change, Keeper, RefusedError
from pytest_gpudet._files.states import is_within, look
from pytest_gpudet._files.store import Store
from pytest_gpudet._patching.attributes import replace_variable
from pytest_gpudet._patching.callers import nearest
from pytest_gpudet._patching.functions import patch
from pytest_gpudet._patching.importlib_bootstrap import hook_imports
from pytest_gpudet._patching.ownership import Owner, owner

_SITE = os.path.join(os.path.dirname(__file__), "site")
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_MOST_WORDS = 100  # of a command, that are tried as paths
# For each event: the change, and the places of the path and of its folder's descriptor.
_EVENTS: dict[str, tuple[Change, int, int | None]] = {
    "os.remove": (Change.NAME, 0, 1),
    "os.rmdir": (Change.NAME, 0, 1),
    "os.mkdir": (Change.NAME, 0, 2),
    "os.link": (Change.NAME, 1, 3),
    "os.symlink": (Change.NAME, 1, 2),
    "os.truncate": (Change.EDIT, 0, None),
    "os.chmod": (Change.MODE, 0, 2),
    "os.chown": (Change.MODE, 0, 3),
    "os.utime": (Change.TIMES, 0, 3),
}
# Functions that hand a path to native code: the module, the name, and the place of the path.
_SAVERS = (
    ("torch.serialization", "_open_zipfile_writer", 0),
    ("safetensors", "serialize_file", 1),
    ("h5py._hl.files", "make_fid", 0),
)
_watches: list["Watch"] = []  # an audit hook cannot be removed, so one serves them all


class Watch:
    """Tells a keeper of this process's changes, and of those of the children that it forks."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._keeper = journal, Keeper(journal)
        self._local = threading.local()
        self.handlers: dict[str, Callable[..., None]] = {
            **{event: functools.partial(self._change, *row) for event, row in _EVENTS.items()},
            **dict.fromkeys(("tempfile.mkstemp", "tempfile.mkdtemp"), self._temporary),
            "open": self._open,
            "os.rename": self._rename,
            "os.fork": lambda: self._record("forked"),
            "sqlite3.connect": self._connect,
        }

    @contextmanager
    def in_force(self) -> Iterator[None]:
        _listen()
        with ExitStack() as stack:
            stack.callback(Meter(functools.partial(self.safely, self._record)).close)
            stack.callback(patch(os, "open", self._os_open))
            stack.callback(patch(os, "system", self._system))
            stack.callback(patch(os, "posix_spawn", self._spawn))
            stack.callback(patch(os, "posix_spawnp", self._spawn))
            stack.callback(patch(subprocess.Popen, "_execute_child", self._popen))
            stack.callback(patch(subprocess.Popen, "_handle_exitstatus", self._reap))
            self._reach_savers(stack)
            _watches.append(self)
            stack.callback(_watches.remove, self)
            yield

    def safely(self, handler: Callable[..., None], *arguments: object) -> None:
        """Call a handler, unless the event is our own. Its errors do not reach the program."""
        if getattr(self._local, "is_busy", False):
            return
        self._local.is_busy = True
        try:
            handler(*arguments)
        except RefusedError:
            raise
        except (TypeError, ValueError):  # a wrong argument, which the real function will refuse
            pass
        except OSError:
            self._journal.break_seal()
        finally:
            self._local.is_busy = False

    def _record(self, *record: object) -> None:
        with self._journal.locked():
            self._journal.add(*record)

    def _change(self, change: Change, place: int, folder: int | None, *arguments: Any) -> None:
        path = resolve(arguments[place], None if folder is None else arguments[folder])
        if change is Change.NAME or (change is not Change.EDIT and look(path).kind == "link"):
            self._keeper.before(path, Change.NAME)
        if change is not Change.NAME:
            self._keeper.before(os.path.realpath(path), change)

    def _open(self, path: Any, mode: str | None, flags: int, folder: int | None = None) -> None:
        if not flags & _WRITING or isinstance(path, int):
            return
        if mode is None and getattr(self._local, "knows_folder", False):
            return
        empties = flags & os.O_TRUNC and not flags & os.O_EXCL
        change = Change.OVERWRITE if empties else Change.EDIT
        self._keeper.before(os.path.realpath(resolve(path, folder)), change)

    def _os_open(self, frame: FrameType, real: Any, *args: Any, **kwargs: Any) -> Any:
        """The event of `os.open` leaves out the folder's descriptor."""
        __tracebackhide__ = True
        if kwargs.get("dir_fd") is None or len(args) < 2:
            return real(*args, **kwargs)
        self.safely(self._open, args[0], "", args[1], kwargs["dir_fd"])
        self._local.knows_folder = True
        try:
            return real(*args, **kwargs)
        finally:
            self._local.knows_folder = False

    def _rename(self, source: Any, target: Any, source_folder: int, target_folder: int) -> None:
        self._keeper.before_rename(resolve(source, source_folder), resolve(target, target_folder))

    def _connect(self, database: Any) -> None:
        name = os.fsdecode(database)
        if name.startswith("file:"):
            parts = urlsplit(name)
            if parse_qs(parts.query).get("mode") in (["ro"], ["memory"]):
                return
            name = unquote(parts.path)
        if name not in ("", ":memory:"):
            for suffix in ("", "-journal", "-wal", "-shm"):
                self._keeper.before(os.path.realpath(resolve(name)) + suffix, Change.EDIT)

    def _temporary(self, name: Any) -> None:
        """A library may go on using its temporary folder in the next run of this process."""
        frame = nearest(sys._getframe(), Owner.USER, Owner.LIBRARY)
        path, roots = resolve(name), self._journal.roots
        is_users = frame is not None and owner(frame.f_code.co_filename) is Owner.USER
        in_scratch = os.path.dirname(path) == self._keeper.exempt.temporary != roots[0]
        if in_scratch and not is_users:
            self._record("ignored", path)

    def _reach_savers(self, stack: ExitStack) -> None:
        def reach(imported: str) -> None:
            for module, name, place in _SAVERS:
                if module == imported and module in sys.modules:
                    handler = functools.partial(self._save, name, place)
                    stack.callback(patch(sys.modules[module], name, handler))

        @contextmanager
        def importing(name: str) -> Iterator[None]:
            __tracebackhide__ = True
            yield
            reach(name)

        for module, _, _ in _SAVERS:
            reach(module)
        stack.callback(hook_imports(importing))

    def _save(
        self, name: str, place: int, frame: FrameType, real: Any, *args: Any, **kwargs: Any
    ) -> Any:
        __tracebackhide__ = True
        mode = args[1] if name == "make_fid" and len(args) > 1 else "w"
        if len(args) > place and mode != "r":
            flags = os.O_TRUNC if mode == "w" else os.O_RDWR
            self.safely(self._open, args[place], "", flags)
        return real(*args, **kwargs)

    def _system(self, frame: FrameType, real: Any, command: Any) -> Any:
        __tracebackhide__ = True
        self.safely(self._command, [command], None)
        key = f"{os.getpid()} {threading.get_ident()}"
        self.safely(self._record, "started", key, monotonic())
        try:
            return real(command)
        finally:
            self.safely(self._record, "ended", key, monotonic())

    def _spawn(self, frame: FrameType, real: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if frame.f_globals is vars(subprocess) or len(args) < 2:
            return real(*args, **kwargs)
        self.safely(self._command, args[1], None)
        began, pid = monotonic(), real(*args, **kwargs)
        self.safely(self._record, "started", pid, began)
        return pid

    def _popen(self, frame: FrameType, real: Any, child: Any, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        command = args[0]
        if isinstance(command, str | bytes | os.PathLike):
            self.safely(self._command, [command], args[5])
        elif isinstance(command, list | tuple):
            self.safely(self._command, command[1:], args[5])
        began = monotonic()
        real(child, *args, **kwargs)
        self.safely(self._record, "started", child.pid, began)

    def _reap(self, frame: FrameType, real: Any, child: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        self.safely(self._record, "ended", child.pid, monotonic())
        return real(child, *args, **kwargs)

    def _command(self, words: Any, folder: Any) -> None:
        folder = os.path.realpath(resolve(folder or "."))
        paths = paths_among([os.fsdecode(each) for each in words], folder)
        self._keeper.before_command(each for each in paths if not is_within(folder, each))


def resolve(path: Any, folder: int | None = None) -> str:
    """Return the full name of a path or descriptor. A symbolic link at its end is not followed."""
    if isinstance(path, int):
        return _path_of(path)
    name = os.fsdecode(path)
    if not os.path.isabs(name):
        with suppress(FileNotFoundError):  # the working folder is gone
            name = os.path.join(os.getcwd() if folder in (None, -1) else _path_of(folder), name)
    above, last = os.path.split(name.rstrip(os.sep))
    if last in ("", ".", "..") or not os.path.isabs(name):
        return os.path.realpath(os.path.join(os.sep, name))
    return os.path.join(os.path.realpath(above), last)


def _path_of(descriptor: Any) -> str:
    name = look(f"/proc/self/fd/{descriptor}").content
    if sys.platform == "darwin":
        import fcntl

        with suppress(OSError):
            name = os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).strip(b"\0"))
    if not os.path.isabs(name):
        raise ValueError("the descriptor is not that of a file")
    return name


def paths_among(words: list[str], folder: str) -> list[str]:
    """Return the paths that a command's words name, or could create in a folder that exists."""
    pieces = (piece for word in words for piece in re.split(r"[\s=,;&|<>()'\"]+", word))
    found: dict[str, None] = {}
    for word in list(dict.fromkeys(filter(None, [*words, *pieces])))[:_MOST_WORDS]:
        with suppress(OSError, ValueError):
            path = os.path.join(folder, os.path.expanduser(word))
            if "*" in os.path.basename(path) and os.path.isdir(os.path.dirname(path)):
                found |= dict.fromkeys(map(os.path.realpath, glob.glob(path)[:_MOST_WORDS]))
            elif os.path.exists(os.path.dirname(path.rstrip(os.sep)) if os.sep in word else path):
                found[os.path.realpath(path)] = None
    return [each for each in found if each != os.sep and not is_within(each, "/dev")]


@functools.cache
def _listen() -> None:
    def hear(event: str, arguments: tuple[object, ...]) -> None:
        if _watches and (handler := _watches[-1].handlers.get(event)):
            _watches[-1].safely(handler, *arguments)

    sys.addaudithook(hear)


def reach_children(stack: ExitStack) -> None:
    """Have the Python processes that start before `stack` closes call `join`."""
    paths = filter(None, [_SITE, os.environ.get("PYTHONPATH")])
    stack.callback(replace_variable("PYTHONPATH", os.pathsep.join(paths)))


def join() -> None:
    """Watch this child of the program for as long as it lives."""
    journal, stack = Journal(Store(os.environ[VARIABLE])), ExitStack()
    with journal.locked():
        journal.add("watched", os.getpid())
    stack.enter_context(Watch(journal).in_force())
    atexit.register(stack.close)
