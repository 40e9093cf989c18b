"""The process from which a program's runs are forked. It does the slow imports once.

It also adopts the processes that a run leaves behind, and so knows when the last of them has ended.
If the audit dies, it kills them all.
"""

import ctypes
import gc
import os
import select
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

from pytest_gpudet._files import kernel
from pytest_gpudet._program.messages import PACKET, Word

_PR_SET_CHILD_SUBREAPER = 36
_POLL = 0.005  # seconds


class Parent:
    def __init__(self, descriptor: int, *, is_watched: bool) -> None:
        self._audit, self._listener, error = socket.socket(fileno=descriptor), None, 0
        self._audit.set_inheritable(False)
        # Signals to the process group are meant for the program.
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            self._listener = kernel.install() if is_watched else None
        except OSError as refusal:
            error = refusal.errno or 0
        descriptors = [] if self._listener is None else [self._listener]
        socket.send_fds(self._audit, [PACKET.pack(Word.HELLO, error)], descriptors)

    def serve(self, imported: int) -> None:
        """Fork for each run that the audit asks for. This returns only in the child."""
        if imported:
            gc.freeze()  # or each run would go through the libraries' objects, and copy their pages
        self._say(Word.READY, imported)
        while word := self._hear(None):
            if word is not Word.RUN:  # it was meant for a run that has ended since
                continue
            sys.stdout.flush()
            if (program := os.fork()) == 0:
                self._audit.close()
                if self._listener is not None:
                    os.close(self._listener)
                signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
                return
            self._outlast(program)
            self._say(Word.IDLE)
        self._outlast(0, Word.KILL)  # an import may have started a process
        os._exit(0)

    def _outlast(self, program: int, order: Word | None = Word.RUN) -> None:
        """Wait until the program and all of its descendants have ended."""
        with suppress(ChildProcessError):
            while True:
                while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                    if ended[0] == program:
                        self._say(Word.EXITED, os.waitstatus_to_exitcode(ended[1]))
                        program = 0
                if order is Word.LEAVE:
                    self._let_calls_through()
                if order is not Word.RUN:
                    for child in {*children(os.getpid()), program} - {0}:
                        with suppress(OSError):
                            os.kill(child, signal.SIGKILL)
                order = self._hear(_POLL, order)

    def _let_calls_through(self) -> None:
        """The filter cannot be removed, and with nobody to answer, its calls would fail."""
        listeners = [] if self._listener is None else [self._listener]
        for descriptor in {*range(10)} - {*listeners, self._audit.fileno()}:  # the user's pipes
            os.dup2(os.open(os.devnull, os.O_RDONLY), descriptor)  # writing would wait for us
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG):
                for listener in select.select(listeners, [], [], 0.1)[0]:
                    kernel.answer(listener, lambda change: True)
        os._exit(0)

    def _hear(self, timeout: float | None, default: Word | None = None) -> Word | None:
        """Return the audit's next word, or None if it has ended."""
        if not select.select([self._audit], [], [], timeout)[0]:
            return default
        with suppress(OSError):
            if packet := self._audit.recv(PACKET.size):
                return Word(PACKET.unpack(packet)[0])
        return None

    def _say(self, word: Word, number: int = 0) -> None:
        with suppress(OSError):
            self._audit.sendall(PACKET.pack(word, number))


def children(parent: int) -> list[int]:
    """Return the ids of a process's children, where /proc has them."""
    found = []
    for file in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            if file.read_bytes().rpartition(b")")[2].split()[1] == b"%d" % parent:
                found.append(int(file.parent.name))
    return found
