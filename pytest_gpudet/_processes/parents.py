"""Start the parents that fresh processes are forked from, and answer the kernel while we wait."""

import copy
import functools
import json
import math
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from pytest_gpudet._files import kernel
from pytest_gpudet._processes import protocol
from pytest_gpudet._processes.imports import Import
from pytest_gpudet._processes.protocol import PACKET, Word

CAN_FORK = hasattr(os, "fork")
_START = (
    "import json, sys; usual = sys.path[not sys.flags.safe_path :]; "
    "sys.path[:] = json.loads(sys.argv.pop(1)); from {} import main; main(usual)"
)
_WATCHDOG = 'read nothing; kill -9 "-$1"'  # its input closes when we die, however that happens
_TAIL = 2000  # characters of a process's last output


class Interpreter(NamedTuple):
    """How a parent is started."""

    python: Sequence[str]  # the command, with its flags
    entry: str  # a module, whose `main` is given the path that Python would have had without ours
    path: Sequence[str]
    env: Mapping[str, str]
    cwd: Path | None = None
    stdout: int | None = None  # None sends it where the errors go
    is_shown: bool = False  # it gets our output, and the descriptors that the shell gave us
    forks: bool = CAN_FORK  # otherwise, each run starts an interpreter


class Watcher(Protocol):
    def allows(self, change: kernel.Change) -> bool: ...

    def keep_up(self) -> None:
        """Read pending file events. This is called many times a second during a run."""


class Parent:
    """Our end of one interpreter, which forks for each run."""

    def __init__(self, folder: Path, interpreter: Interpreter) -> None:
        self.folder, self._interpreter = folder, interpreter
        self._forks = interpreter.forks
        self.imports: list[Import] = []  # those that it makes before it forks
        self.listener: int | None = None
        self.socket: socket.socket | None = None
        self.process: subprocess.Popen[bytes] | None = None
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._is_left = False
        self.is_running = False  # it has a run, or what is left of one
        self._start()

    def _start(self) -> None:
        self.heard: dict[Word, int] = {} if self._forks else {Word.HELLO: 0, Word.READY: 0}
        self.paused: list[bytes] = []  # the kernel's notices of calls that wait for our answer
        if self._forks:
            self.socket, theirs = socket.socketpair()
            close_in_forks(self.socket)
            with theirs:
                theirs.set_inheritable(True)
                self._spawn(theirs.fileno())

    def _spawn(self, *descriptors: int) -> None:
        given = self._interpreter
        python = [*given.python, "-c", _START.format(given.entry), json.dumps(given.path)]
        with (self.folder / "errors").open("ab") as errors:
            self.process = subprocess.Popen(
                [*python, self.folder, *map(str, descriptors)],
                cwd=given.cwd,
                env=given.env,
                stdin=subprocess.DEVNULL,  # since only one run could read it
                stdout=None if given.is_shown else given.stdout or errors,
                stderr=None if given.is_shown else errors,
                close_fds=not given.is_shown,
                pass_fds=() if given.is_shown else descriptors,
                start_new_session=True,  # so that it gets each signal once, from us
            )

    def _watch(self, process: subprocess.Popen[bytes] | None) -> None:
        """Have a shell kill the process if we die, since it has no socket to notice that by."""
        if self._watchdog:
            self._watchdog.kill()
            self._watchdog.communicate()
            self._watchdog = None
        if process and CAN_FORK:
            command = ["/bin/sh", "-c", _WATCHDOG, "gpudet", str(process.pid)]
            self._watchdog = subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0)
            close_in_forks(self._watchdog.stdin)

    def lend(self) -> tuple["Parent", list[int]]:
        """Return a copy for another process of ours, and the descriptors for its `take_over`."""
        assert self.socket is not None
        loan, listeners = copy.copy(self), [] if self.listener is None else [self.listener]
        loan.socket = loan.process = None
        loan._interpreter = self._interpreter._replace(stdout=None)  # the descriptor is ours
        return loan, [self.socket.fileno(), *listeners]

    def take_over(self, descriptors: Iterator[int]) -> None:
        self.socket = socket.socket(fileno=next(descriptors))
        self.listener = None if self.listener is None else next(descriptors)

    def import_ahead(self, imports: Sequence[Import]) -> None:
        """Have it start importing. `imports` begins with those that it was given before."""
        for each in imports[len(self.imports) :] if sys.platform == "linux" else ():
            protocol.write(protocol.import_file(self.folder, len(self.imports)), each)
            self.imports.append(each)
            self.heard.pop(Word.READY, None)

    def restart(self, imports: int) -> None:
        """Start it again, with only the first `imports` of its imports."""
        self.close()
        for number in range(imports, len(self.imports)):
            protocol.import_file(self.folder, number).unlink()
        del self.imports[imports:]
        self._start()

    def begin_run(self, order: object, descriptors: Sequence[int] = ()) -> None:
        self.is_running = True
        protocol.write(self.folder / "order", order)
        (self.folder / "outcome").unlink(missing_ok=True)
        FileIO(self.folder / "errors", "w").close()  # which a fixture's mocks do not reach
        if not self._forks:
            self._spawn()
            self._watch(self.process)
        if self.socket is not None or not self._forks:
            self.heard = {word: self.heard[word] for word in (Word.HELLO, Word.READY)}
        self.say(Word.RUN, descriptors)

    def outcome(self) -> Any:
        """Return what the latest run has reported, or None."""
        file = self.folder / "outcome"
        return protocol.read(file) if file.exists() else None

    def last_words(self) -> str:
        return (self.folder / "errors").read_text("utf-8", "replace").strip()[-_TAIL:]

    def say(self, word: Word, descriptors: Sequence[int] = ()) -> None:
        if self.socket is not None:
            with suppress(OSError):
                socket.send_fds(self.socket, [PACKET.pack(word, 0)], descriptors)
        elif word is Word.KILL and self.process and not self._forks:
            if sys.platform == "win32":
                command = ["taskkill", "/F", "/T", "/PID", str(self.process.pid)]
                subprocess.run(command, capture_output=True)
            else:
                self.send_signal(signal.SIGKILL)

    def send_signal(self, number: int) -> None:
        if self.process and CAN_FORK:
            with suppress(OSError):
                os.killpg(self.process.pid, number)

    def hear(self) -> None:
        """Read one message from it, or close it if it has died."""
        assert self.socket is not None
        with suppress(ConnectionError):
            packet, descriptors, _, _ = socket.recv_fds(self.socket, PACKET.size, 1)
            if packet:
                word, number = PACKET.unpack(packet)
                self.heard[Word(word)], self.listener = number, [*descriptors, self.listener][0]
                return
        self.send_signal(signal.SIGKILL)
        self.close()

    def check(self) -> None:
        """If it has no socket and has exited, fill in the messages that it cannot send."""
        if self.socket is not None or not (self.process or self._forks):
            return
        if (status := self.process.poll() if self.process else -signal.SIGKILL) is not None:
            self.heard = {
                Word.HELLO: 0,
                Word.READY: 0,
                Word.EXITED: status,
                Word.IDLE: 0,
            } | self.heard

    def leave(self) -> None:
        """Let what is left of its run go on by itself."""
        self.say(Word.LEAVE)
        self._is_left = True
        self.close()

    def close(self) -> None:
        """End it, along with what is left of its run."""
        self.say(Word.END if self._forks else Word.KILL)
        if self.socket is not None:
            self.socket.close()
        if self.listener is not None:
            os.close(self.listener)
        self.socket = self.listener = None
        self._watch(None)
        if self.process and not self._is_left:
            if Word.READY not in self.heard:  # it is importing, and does not listen
                self.process.kill()
            self.process.wait()


class Supervisor:
    """Keeps the live parents, reads their messages, and answers for their changes to files."""

    def __init__(self, watcher: Watcher | None = None) -> None:
        """`watcher` is told of the changes to files that the kernel reports."""
        self._watcher = watcher
        self._parents: list[Parent] = []
        self.signals: list[int] = []  # those received while signals were being held back

    def adopt(self, parent: Parent) -> Parent:
        """Take charge of a parent. Its folder is removed when it is closed."""
        self._parents.append(parent)
        return parent

    def wait(self, is_done: Callable[[], object], seconds: float = math.inf) -> bool:
        """Wait until `is_done()`. Return False if the time runs out, or a signal comes."""
        deadline, signals = time.monotonic() + seconds, len(self.signals)
        while not is_done():
            if time.monotonic() > deadline or len(self.signals) > signals:
                return False
            if CAN_FORK:
                self._serve()
            else:
                time.sleep(0.01)
            for parent in self._parents:
                parent.check()
        return True

    def make_ready(self, parent: Parent, seconds: float, known: list[Import] | None = None) -> bool:
        """Wait for a parent's imports. Return False, with the parent closed, if time runs out.

        If an import fails or makes a fork unsafe, the parent starts again with only the earlier
        ones. `known`, the imports for further parents, is then cut short in the same way.
        """
        while parent.heard.get(Word.READY) != len(parent.imports):
            if Word.READY in parent.heard:
                parent.restart(safe := parent.heard[Word.READY])
                del (known or [])[safe:]
            parent.say(Word.IMPORT)
            if not self.wait(lambda: Word.READY in parent.heard, seconds):
                parent.close()
                return False
        return True

    def end_run(self, parent: Parent) -> None:
        """Kill what is left of its run, and wait until that is gone."""
        if Word.IDLE not in parent.heard:
            parent.say(Word.KILL)
        while parent.socket and not self.wait(lambda: Word.IDLE in parent.heard):
            pass
        parent.is_running = False

    def _serve(self) -> None:
        sockets = {x.socket.fileno(): x for x in self._parents if x.socket is not None}
        listeners = {x.listener: x for x in self._parents if x.listener is not None}
        poll = select.poll()
        for descriptor in (*listeners, *sockets):
            poll.register(descriptor, select.POLLIN)
        for descriptor, events in poll.poll(5):
            if descriptor in sockets:
                sockets[descriptor].hear()
            elif events & select.POLLIN and (notice := kernel.receive(descriptor)):
                listeners[descriptor].paused.append(notice)
        if self._watcher:
            for parent in self._parents:
                self._answer(parent, self._watcher)
            self._watcher.keep_up()

    def _answer(self, parent: Parent, watcher: Watcher) -> None:
        """Answer its paused calls. An import waits to change a file until no run could see that."""
        must_wait = not parent.is_running and any(each.is_running for each in self._parents)
        while parent.paused and parent.listener is not None:
            change = kernel.change_of(parent.paused[0]) if must_wait else None
            if change and change.paths != (os.devnull,):
                return
            kernel.answer(parent.listener, watcher.allows, parent.paused.pop(0))

    def close(self, parent: Parent) -> None:
        parent.close()
        self._parents.remove(parent)
        shutil.rmtree(parent.folder, ignore_errors=True)

    def close_all(self) -> None:
        while self._parents:
            self.close(self._parents[-1])


def close_in_forks(pipe: Any) -> None:
    """Keep the processes that tests fork from holding our end of a pipe open."""
    _pipes().add(pipe)


@functools.cache
def _pipes() -> "weakref.WeakSet[Any]":
    pipes: weakref.WeakSet[Any] = weakref.WeakSet()
    os.register_at_fork(after_in_child=lambda: [each.close() for each in pipes])
    return pipes
