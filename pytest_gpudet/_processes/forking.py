"""The parent's own side. It does the slow imports once, and forks for each run.

It also adopts the processes that a run leaves behind, and so knows when the last of them has ended.
If the process that started it dies, it kills them all.
"""

import ctypes
import gc
import os
import select
import shutil
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pytest_gpudet._files import kernel
from pytest_gpudet._processes import imports, protocol
from pytest_gpudet._processes.protocol import PACKET, Word

_PR_SET_CHILD_SUBREAPER = 36
_MOST_FDS = 64  # in one message
_POLL, _IDLE_POLL, _SLOWEST_POLL = 0.002, 0.02, 0.1  # seconds


class Forker:
    def __init__(self, folder: Path, descriptor: int, *, is_watched: bool = False) -> None:
        """With `is_watched`, the kernel reports the runs' changes to files."""
        self._folder, self._socket = folder, socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._listener, error = None, 0
        self._descriptors: list[int] = []  # those that came with the latest message
        self._imported, self._is_spoiled = 0, False
        self._has_ended = self._is_orphaned = False
        # Signals to the process group are meant for the run.
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            self._listener = kernel.install() if is_watched else None
        except OSError as refusal:
            error = refusal.errno or 0
        descriptors = [] if self._listener is None else [self._listener]
        with suppress(OSError):  # `serve` will find that nobody listens, and clean up
            socket.send_fds(self._socket, [PACKET.pack(Word.HELLO, error)], descriptors)

    def serve(self, warm_up: Callable[[], object] = lambda: None) -> list[int]:
        """Fork for each run. This returns only in the child, with the descriptors sent for it."""
        gc.disable()  # looking for garbage takes a quarter of the time to import PyTorch
        while not self._has_ended:
            word = self._hear(_IDLE_POLL)
            if word is Word.RUN:
                sys.stdout.flush()
                if (run := os.fork()) == 0:
                    return self._become_run()
                for descriptor in self._descriptors:
                    os.close(descriptor)
                self._outlast(run)
                self._say(Word.IDLE)
            elif not self._has_ended:
                self._import_more()
            if word is Word.IMPORT:
                if self._imported and not self._is_spoiled:
                    warm_up()
                    imports.spare_forks()
                    gc.freeze()  # or each run would go through these objects, and copy their pages
                self._say(Word.READY, self._imported)
        self._outlast(0, Word.KILL)  # an import may have started a process
        # Under the seccomp filter, removing files would wait for an answer that never comes.
        if self._is_orphaned and self._listener is None:
            shutil.rmtree(self._folder, ignore_errors=True)
        if os.getpgrp() == os.getpid():  # only Linux lets us adopt a run's descendants
            os.killpg(0, signal.SIGKILL)
        os._exit(0)

    def _import_more(self) -> None:
        while not self._is_spoiled:
            if not (file := protocol.import_file(self._folder, self._imported)).exists():
                return
            self._is_spoiled = not imports.replay(protocol.read(file))
            self._imported += not self._is_spoiled

    def _become_run(self) -> list[int]:
        self._socket.close()
        if self._listener is not None:
            os.close(self._listener)
        gc.enable()
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        return self._descriptors

    def _outlast(self, run: int, order: Word | None = None) -> None:
        """Wait until the run and all of its descendants have ended."""
        began = time.monotonic()
        with suppress(ChildProcessError):
            while True:
                while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                    if ended[0] == run:
                        self._say(Word.EXITED, os.waitstatus_to_exitcode(ended[1]))
                        run = 0
                if order is Word.LEAVE:
                    self._let_calls_through()
                if order is not None:
                    for child in {*_children(), run} - {0}:
                        with suppress(OSError):
                            os.kill(child, signal.SIGKILL)
                pause = 0 if order else min((time.monotonic() - began) / 100, _SLOWEST_POLL)
                order = self._hear(_POLL + pause) or order

    def _let_calls_through(self) -> None:
        """Allow every file change until the run ends. Its seccomp filter needs an answer."""
        listeners = [] if self._listener is None else [self._listener]
        for descriptor in {*range(10)} - {*listeners, self._socket.fileno()}:  # the user's pipes
            os.dup2(os.open(os.devnull, os.O_RDONLY), descriptor)  # writing would wait for us
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG):
                for listener in select.select(listeners, [], [], 0.1)[0]:
                    kernel.answer(listener, lambda change: True)
        os._exit(0)

    def _hear(self, timeout: float) -> Word | None:
        """Return the next message, or None if none comes within `timeout` seconds."""
        if not select.select([self._socket], [], [], timeout)[0]:
            return None
        packet = b""
        with suppress(OSError):
            packet, self._descriptors, _, _ = socket.recv_fds(self._socket, PACKET.size, _MOST_FDS)
        self._is_orphaned |= not (packet or self._has_ended)
        word = Word(PACKET.unpack(packet)[0]) if packet else Word.END
        self._has_ended |= word is Word.END
        return word

    def _say(self, word: Word, number: int = 0) -> None:
        with suppress(OSError):
            self._socket.sendall(PACKET.pack(word, number))


def _children() -> list[int]:
    """Return the ids of this process's children, where /proc has them."""
    found = []
    for file in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            if file.read_bytes().rpartition(b")")[2].split()[1] == b"%d" % os.getpid():
                found.append(int(file.parent.name))
    return found
