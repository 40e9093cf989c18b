"""Let the ranks that torchrun starts store and compare their traces as one run."""

import os
import signal
from contextlib import suppress
from functools import cached_property
from typing import Any

_AFTER_A_FAILURE = 60.0  # seconds to wait for a rank that may be stuck in a collective
_GONE = "gpudet/gone"


class Ranks:
    """This process and its peers. Only torchrun gives them a store through which they can meet."""

    def __init__(self) -> None:
        rank, count = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
        is_rank = rank.isdecimal() and count.isdecimal() and int(count) > 1
        self.rank = int(rank) if is_rank else None
        self.count = int(count) if is_rank else 1
        is_worker = "PYTEST_XDIST_WORKER" in os.environ
        has_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        self.can_meet = is_rank and has_store and not is_worker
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

        key, self._turn = f"gpudet/{self._turn}", self._turn + 1
        if not ranks.meet(self._store, key, self.count, patience):
            return None
        return ranks.gather(self._store, key, self.rank or 0, self.count, value, to_all=to_all)

    def stay_away(self) -> None:
        """Tells the others that this rank has nothing for their next exchange."""
        from pytest_gpudet._libraries.torch import ranks

        ranks.call_off(self._store, f"gpudet/{self._turn}")
        self._turn += 1

    def leave(self) -> None:
        """Waits until all have printed, since torchrun ends the rest when one has failed."""
        from pytest_gpudet._libraries.torch import ranks

        with suppress(RuntimeError, KeyboardInterrupt):  # the launcher may be gone already
            before = signal.signal(signal.SIGTERM, signal.SIG_IGN)
            if not ranks.meet(self._store, _GONE, self.count, lambda: _AFTER_A_FAILURE):
                signal.signal(signal.SIGTERM, before)
