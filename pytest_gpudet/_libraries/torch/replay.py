"""Run an op again on copies of its inputs, to see whether it gives the same bits."""

import re
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.ops import OpTask, Replayed, resolved
from pytest_gpudet._libraries.torch.calls import Call
from pytest_gpudet._libraries.torch.copies import can_copy, on_copies
from pytest_gpudet._libraries.torch.digests import digest, is_plain
from pytest_gpudet._patching.attributes import Undo

_REPLAYS = 3
# These collide by their nature, though maybe seldom, and so get more replays before they pass.
_SUSPECT = re.compile(r"index|scatter|put|embedding|bincount|histc|cumsum|sampler|^(?!aten\.)")
_MOST_REPLAYS = 16
_MOST_CALLS = 12  # of one op, from one line, in one module


class Replayer:
    def __init__(self, task: OpTask, report: Callable[[Replayed], object]) -> None:
        self._task, self._report = task, report
        self._calls: Counter[object] = Counter()
        self._found: set[object] = set()

    def check(self, call: Call) -> None:
        """Before the op itself runs. It leaves the inputs and the generators as they are."""
        site = call.place.key, call.place.module
        if call.kind.elementwise or call.may_be_unfinished or site in self._found:
            return
        self._calls[site] += 1
        if self._calls[site] > _MOST_CALLS or registry.capturing():
            return
        with warnings.catch_warnings(action="ignore"):
            try:
                found = self._replay(call) if can_copy(call) else None
            except Exception:  # the op is about to raise that for itself, or cannot take copies
                return
        if found is not None:
            self._found.add(site)
            self._report(found)

    def _replay(self, call: Call) -> Replayed | None:
        results: dict[object, list[Any]] = {}
        count, most = 0, _MOST_REPLAYS if _SUSPECT.search(call.kind.name) else _REPLAYS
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
        return Replayed(call.place, count, len(results), (first, second))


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


class Holder:
    """Makes ops steady by force: given the inputs of an earlier run, they give its outputs."""

    def __init__(self, task: OpTask) -> None:
        self._task = task
        self._calls: Counter[object] = Counter()
        self._new: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()

    def note_empty(self, tensor: Any) -> None:
        """A kernel is given its output buffer as an argument, and what that held is no input."""
        if is_plain(tensor):
            self._new[tensor.untyped_storage()] = _digest_of_storage(tensor)

    def _input(self, tensor: Any) -> object:
        when_new = self._new.get(tensor.untyped_storage()) if is_plain(tensor) else None
        if when_new is not None and resolved(when_new) == resolved(_digest_of_storage(tensor)):
            return "unwritten"
        return resolved(digest(tensor))

    def run(self, call: Call) -> Any:
        if call.place.key not in self._task.held or registry.capturing():
            return call.run()
        self._calls[call.place.key] += 1
        turn = call.place.key, self._calls[call.place.key]
        inputs = list(map(self._input, call.inputs()))
        outputs = call.outputs(result := call.run())
        earlier_inputs, earlier = self._task.memo.get(turn, (None, ()))
        with torch.no_grad():
            if earlier_inputs != inputs or [x.shape for x in earlier] != [x.shape for x in outputs]:
                self._task.memo[turn] = inputs, [each.detach().clone() for each in outputs]
            else:
                for tensor, kept in zip(outputs, earlier, strict=True):
                    if resolved(digest(tensor)) != resolved(digest(kept)):
                        tensor.data.copy_(kept)
        return result


def _digest_of_storage(tensor: Any) -> object:
    whole = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return digest(whole.set_(tensor.untyped_storage()))
