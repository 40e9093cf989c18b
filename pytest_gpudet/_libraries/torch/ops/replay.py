"""Run an op again on copies of its inputs, to see whether it gives the same bits."""

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.ops import Replayed, resolved
from pytest_gpudet._libraries.torch.digests import digest
from pytest_gpudet._libraries.torch.ops.calls import Call, Stage
from pytest_gpudet._libraries.torch.ops.copies import can_copy, on_copies
from pytest_gpudet._libraries.torch.ops.reproducers import reproducer
from pytest_gpudet._patching.attributes import Undo

_REPLAYS, _MOST_REPLAYS = 3, 16  # the second is for ops whose threads may collide
_MOST_CALLS = 12  # of one op, from one line, in one module


class Replay(Stage):
    """Reports the ops that vary. It leaves their inputs and the generators as they are."""

    needs_place = True

    def __init__(self, report: Callable[[Replayed], object], extract: Collection[object]) -> None:
        self._report, self._extract = report, extract
        self._calls: Counter[object] = Counter()
        self._found: set[object] = set()

    def enter(self, call: Call) -> None:
        site = call.place.key, call.place.module
        if call.kind.elementwise or call.may_be_unfinished or site in self._found:
            return
        is_wanted = call.place.key in self._extract
        if _may_communicate(call) or (self._extract and not is_wanted):
            return
        self._calls[site] += not is_wanted  # any of its calls may be the one that varies
        if self._calls[site] > _MOST_CALLS or registry.capturing():
            return
        with warnings.catch_warnings(action="ignore"):
            try:
                found = self._replay(call) if can_copy(call) else None
            except Exception:  # the op will raise that itself, or rejects copies
                return
        if found is not None:
            self._found.add(site)
            self._report(found._replace(reproducer=reproducer(call)) if is_wanted else found)

    def _replay(self, call: Call) -> Replayed | None:
        results: dict[object, list[Any]] = {}
        count, most = 0, _MOST_REPLAYS if call.kind.collides or call.emulated else _REPLAYS
        while count < _REPLAYS or (count < most and len(results) < 2):
            copy = on_copies(call)
            with _same_draws(call):
                outputs = copy.outputs(copy.run())
            kept = outputs if len(results) < 2 else []
            results.setdefault(tuple(resolved(digest(each)) for each in outputs), kept)
            count += 1
        if len(results) < 2:
            return None
        first, second, *_ = results.values()
        return Replayed(call.place, count, len(results), (first, second), call.emulated)


def _may_communicate(call: Call) -> bool:
    """Tell whether the call may reach other ranks, which do not replay it as often as we would.

    A custom op can hide a collective, and so can an op on a tensor subclass such as DTensor.
    """
    if call.kind.communicates:
        return True
    distributed = torch.distributed
    is_member = distributed.is_available() and distributed.is_initialized()
    if not is_member or distributed.get_world_size() == 1:
        return False
    is_local = call.kind.name.startswith(("aten.", "triton."))
    return not is_local or any(map(is_traceable_wrapper_subclass, call.tensors))


@contextmanager
def _same_draws(call: Call) -> Iterator[None]:
    undos: list[Undo] = [partial(each.set_state, each.get_state()) for each in call.generators]
    is_custom = not call.kind.is_aten  # and so may draw from any library
    for library in registry.loaded() if call.kind.draws or is_custom else ():
        if library.source and (is_custom or library.source.name == "torch"):
            undos.append(library.source.checkpoint())
    try:
        yield
    finally:
        for undo in undos:
            undo()
