"""The lines that use something that gpudet controls: entropy, a clock, threads or new memory."""

import os
from types import FrameType

from pytest_gpudet._patching.callers import Caller, Place, library_stack, own_stack
from pytest_gpudet._recording.callees import call_in_progress
from pytest_gpudet._values import channel

TOPIC = "site"


class Sites:
    """Collects the lines of one kind, in order. A child process sends its own to its parent."""

    def __init__(self, kind: str, places: dict[str, Place], *, describe: bool = True) -> None:
        """Without `describe`, a place is only its line, which is quick to find."""
        self._kind, self._places, self._describe = kind, places, describe
        self._pid = None if channel.in_child() else os.getpid()

    def note(self, caller: Caller, frame: FrameType) -> None:
        """Record the user's line on whose behalf `frame` made the call."""
        site = caller.site
        if caller.importing or (site in self._places and not self._may_improve(site)):
            return
        place = Place(site)
        if self._describe:
            self._places[site] = place  # describing it may come here again
            stack = (*own_stack(caller.frame), *library_stack(frame))
            place = Place(site, stack or (site,), call_in_progress(caller.frame))
        self.add(place)

    def add(self, place: Place) -> None:
        self._places[place.where or ""] = place
        if self._pid != os.getpid():
            channel.send(TOPIC, (self._kind, place))

    def _may_improve(self, site: str) -> bool:
        """A line may allocate several times, and `empty` is the allocation that matters."""
        op = self._places[site].op
        return self._kind == "memory" and op is not None and "empty" not in op
