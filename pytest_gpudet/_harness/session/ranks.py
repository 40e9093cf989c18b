"""Let the ranks that torchrun starts store and compare their traces as one run, and repeat it."""

import os
import shutil
import signal
import sys
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from pytest_gpudet._values import secrets

_AFTER_A_FAILURE = 60.0  # seconds to wait for a rank that may be stuck in a collective
_GONE = "gone"


class Ranks:
    """This process and its peers. Only torchrun gives them a store through which they can meet."""

    def __init__(self, *, is_child: bool = False) -> None:
        """A pytest that a rank has started inherits its variables, and is no rank itself."""
        rank, count = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
        is_rank = rank.isdecimal() and count.isdecimal() and int(count) > 1
        self.rank = int(rank) if is_rank else None
        self.count = int(count) if is_rank else 1
        is_child |= "PYTEST_XDIST_WORKER" in os.environ
        has_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        self.can_meet = is_rank and has_store and not is_child
        self.is_silent = False  # rank 0 prints all that this rank could say
        self._turn = 0

    @cached_property
    def _store(self) -> Any:
        from pytest_gpudet._libraries.torch import ranks

        return ranks.launchers_store()

    def gather(self, value: object, *, to_all: bool = True, has_failed: bool = False) -> Any:
        """Returns a list with each rank's value, or None if not all of them have come."""
        from pytest_gpudet._libraries.torch import ranks

        def patience() -> float:
            if self._store.add(_GONE, 0):
                return 0.0
            return _AFTER_A_FAILURE if has_failed else ranks.AT_MOST

        key, self._turn = str(self._turn), self._turn + 1
        if not ranks.meet(self._store, key, self.count, patience):
            return None
        return ranks.gather(self._store, key, self.rank or 0, self.count, value, to_all=to_all)

    def stay_away(self) -> None:
        """Tells the others that this rank has nothing for their next exchange."""
        from pytest_gpudet._libraries.torch import ranks

        ranks.call_off(self._store, str(self._turn))
        self._turn += 1

    def leave(self) -> None:
        """Waits until all have printed, since torchrun ends the rest when one has failed."""
        from pytest_gpudet._libraries.torch import ranks

        with suppress(RuntimeError, KeyboardInterrupt):  # the launcher may be gone already
            before = signal.signal(signal.SIGTERM, signal.SIG_IGN)
            if not ranks.meet(self._store, _GONE, self.count, lambda: _AFTER_A_FAILURE):
                signal.signal(signal.SIGTERM, before)


def launcher(module: str) -> list[str]:
    """If this process is a rank, return its launcher's command up to our own arguments."""
    if not {"RANK", "WORLD_SIZE"} <= os.environ.keys() or not sys.argv[1:]:
        return []
    with suppress(OSError):
        words = os.fsdecode(Path(f"/proc/{os.getppid()}/cmdline").read_bytes()).split("\0")[:-1]
        head, tail = words[: 1 - len(sys.argv)], words[1 - len(sys.argv) :]
        if tail == sys.argv[1:] and head[1:]:
            name = os.path.basename(head[1])  # of a script that its interpreter was given
            return [name, *head[2:]] if shutil.which(name) == head[1] else head
    if count := os.environ.get("LOCAL_WORLD_SIZE"):
        return ["torchrun", f"--nproc-per-node={count}", "-m", module]
    return []


def hide_launcher(words: list[str]) -> list[str]:
    """The name of a module or of a subcommand, such as `launch`, is no value."""
    names = (before in ("", "-m", "--module", "--no-python") for before in ["", *words])
    return [
        a if is_name else b
        for a, b, is_name in zip(words, secrets.hide(words), names, strict=False)
    ]
