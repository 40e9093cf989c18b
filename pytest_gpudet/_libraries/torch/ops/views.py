"""Remember the user's lines that slice, transpose or reshape a tensor, since a view has no node."""

import weakref
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from pytest_gpudet._libraries import problems
from pytest_gpudet._libraries.torch.digests import is_plain
from pytest_gpudet._libraries.torch.layouts import layout_of
from pytest_gpudet._libraries.torch.ops.calls import tensors
from pytest_gpudet._libraries.torch.ops.places import Places
from pytest_gpudet._patching.callers import Place, frame_owner
from pytest_gpudet._patching.ownership import Owner


class Views:
    def __init__(self, places: Places, known: dict[int, tuple[Place, ...]]) -> None:
        """`known` is given, by each live view's id, the places that led to it."""
        self._places, self.known = places, known
        self._references: dict[int, weakref.ref[Any]] = {}

    def run(
        self,
        name: str,
        frame: FrameType,
        function: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Run an op that gives views of its first argument. A library's own views add no line."""
        __tracebackhide__ = True
        result = function(*args, **kwargs)
        with problems.contained("follow a view"):
            for view in tensors(result) if is_plain(args[0]) else ():
                self._note(args[0], view, name, frame)
        return result

    def _note(self, given: Any, view: Any, name: str, frame: FrameType) -> None:
        places = self.known.get(id(given), ())
        is_own = frame_owner(frame) is Owner.USER and layout_of(view) != layout_of(given)
        if is_own and (place := self._places.of(name, frame, False)):
            places = *(each for each in places if each.where != place.where), place
        if places:
            self.known[key := id(view)] = places
            self._references[key] = weakref.ref(view, partial(self._forget, key))

    def _forget(self, key: int, reference: object) -> None:
        del self.known[key], self._references[key]
