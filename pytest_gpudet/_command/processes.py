"""Start the parents of a program's runs, and answer the kernel for them while we wait."""

import functools
import json
import math
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Protocol

from pytest_gpudet._files import kernel
from pytest_gpudet._program import messages
from pytest_gpudet._program.messages import PACKET, Launch, Order, Outcome, Word

CAN_FORK = hasattr(os, "fork")
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop(1)); "
    "from pytest_gpudet._program.start import main; main()"
)
_ENDING = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
SIGNALS = [getattr(signal, name) for name in _ENDING if hasattr(signal, name)]
"""Those by which a user or a scheduler ends the audit."""
_TAIL = 2000  # characters of a process's last output


class Watcher(Protocol):
    def allows(self, change: kernel.Change) -> bool: ...

    def keep_up(self) -> None:
        """Is called many times a second during a run."""


@functools.cache
def _nowhere() -> int:
    """Return the output of later runs. It is a terminal if ours is, so that they act alike."""
    if not (CAN_FORK and sys.stdout.isatty()):
        return subprocess.DEVNULL
    import termios

    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, termios.tcgetwinsize(sys.stdout))

    def discard() -> None:
        while os.read(screen, 2**16):
            pass

    threading.Thread(target=discard, daemon=True).start()
    return terminal


class Parent:
    """Our end of one interpreter, which forks for each run. Without `fork`, each run starts one."""

    def __init__(
        self, folder: Path, launch: Launch, env: Mapping[str, str], *, is_first: bool
    ) -> None:
        """The first run's output is shown, and it gets the descriptors that the shell gave us."""
        self.folder, self._env, self._is_first = folder, env, is_first
        self.listener: int | None = None
        self.socket: socket.socket | None = None
        self.process: subprocess.Popen[bytes] | None = None
        self._is_left = False
        folder.mkdir()
        self.start(launch)

    def start(self, launch: Launch) -> None:
        self.launch = launch
        self.heard: dict[Word, int] = {} if CAN_FORK else {Word.HELLO: 0, Word.READY: 0}
        messages.write(self.folder / "launch", launch)
        if CAN_FORK:
            self.socket, theirs = socket.socketpair()
            with theirs:
                theirs.set_inheritable(True)
                self._spawn(theirs.fileno())

    def _spawn(self, *descriptors: int) -> None:
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        python = [*self.launch.process.under, sys.executable, *flags, "-c", _START]
        with (self.folder / "errors").open("ab") as errors:
            self.process = subprocess.Popen(
                [*python, json.dumps(sys.path), self.folder, *map(str, descriptors)],
                env=self._env,
                stdin=subprocess.DEVNULL,  # since only one run could read it
                stdout=None if self._is_first else _nowhere(),
                stderr=None if self._is_first else errors,
                close_fds=not self._is_first,
                pass_fds=() if self._is_first else descriptors,
                start_new_session=True,  # so that it gets each signal once, from us
            )

    def begin_run(self, order: Order) -> None:
        messages.write(self.folder / "order", order)
        (self.folder / "outcome").unlink(missing_ok=True)
        (self.folder / "errors").write_bytes(b"")
        if not CAN_FORK:
            self._spawn()
        if self.socket is not None or not CAN_FORK:
            self.heard = {word: self.heard[word] for word in (Word.HELLO, Word.READY)}
        self.say(Word.RUN)

    def outcome(self) -> Outcome | None:
        file = self.folder / "outcome"
        return messages.read(file) if file.exists() else None

    def last_words(self) -> str:
        return (self.folder / "errors").read_text("utf-8", "replace").strip()[-_TAIL:]

    def say(self, word: Word) -> None:
        if self.socket is not None:
            with suppress(OSError):
                self.socket.sendall(PACKET.pack(word, 0))
        elif word is Word.KILL and self.process and not CAN_FORK:
            self.process.kill()

    def send_signal(self, number: int) -> None:
        if self.process and CAN_FORK:
            with suppress(OSError):
                os.killpg(self.process.pid, number)

    def hear(self) -> None:
        """Take what it has said, or note that it has died."""
        assert self.socket is not None
        assert self.process is not None
        with suppress(ConnectionError):
            packet, descriptors, _, _ = socket.recv_fds(self.socket, PACKET.size, 1)
            if packet:
                word, number = PACKET.unpack(packet)
                self.heard[Word(word)], self.listener = number, [*descriptors, self.listener][0]
                return
        self.send_signal(signal.SIGKILL)
        self.close()

    def check(self) -> None:
        """With no socket, there is only the process's own end to hear of."""
        if self.socket is None and self.process and (status := self.process.poll()) is not None:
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
        """When its socket closes, it kills what is left of its run, and ends."""
        if self.socket is not None:
            self.socket.close()
        if self.listener is not None:
            os.close(self.listener)
        self.socket = self.listener = None
        if self.process and not self._is_left:
            if Word.READY not in self.heard:  # it is importing, and does not listen
                self.process.kill()
            self.process.wait()


class Supervisor:
    """Has all the parents that are alive."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self.parents: list[Parent] = []
        self.signals: list[int] = []  # that have come since they were held back

    def wait(self, is_done: Callable[[], object], seconds: float = math.inf) -> bool:
        """Return False if the time runs out first, or a further signal comes."""
        deadline, signals = time.monotonic() + seconds, len(self.signals)
        while not is_done():
            if time.monotonic() > deadline or len(self.signals) > signals:
                return False
            if CAN_FORK:
                self._serve()
            else:
                time.sleep(0.01)
            for parent in self.parents:
                parent.check()
        return True

    def _serve(self) -> None:
        sockets = {x.socket.fileno(): x for x in self.parents if x.socket is not None}
        listeners = [x.listener for x in self.parents if x.listener is not None]
        poll = select.poll()
        for descriptor in (*listeners, *sockets):
            poll.register(descriptor, select.POLLIN)
        for descriptor, events in poll.poll(5):
            if descriptor in sockets:
                sockets[descriptor].hear()
            elif events & select.POLLIN:
                kernel.answer(descriptor, self._watcher.allows)
        self._watcher.keep_up()

    def close(self, parent: Parent) -> None:
        parent.close()
        self.parents.remove(parent)


@contextmanager
def signals_held_back(heard: list[int]) -> Iterator[None]:
    """Put Ctrl-C and its kin in `heard`, and raise only as the block ends."""
    heard.clear()
    with ExitStack() as stack:
        for number in SIGNALS:
            if signal.getsignal(number) not in (None, signal.SIG_IGN):
                handler = signal.signal(number, lambda number, frame: heard.append(number))
                stack.callback(signal.signal, number, handler)
        try:
            yield
        finally:
            if heard:
                raise KeyboardInterrupt
