"""Run an op again on copies of its inputs, to see whether it gives the same bits."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.ops import OpTask, Replayed, resolved
from pytest_gpudet._libraries.torch.calls import Call
from pytest_gpudet._libraries.torch.digests import digest, is_plain
from pytest_gpudet._patching.attributes import Undo

_REPLAYS = 3
# These collide by their nature, though maybe seldom, and so get more replays before they pass.
_SUSPECT = re.compile(r"index|scatter|put|embedding|bincount|histc|cumsum|sampler|^(?!aten\.)")
_MOST_REPLAYS = 16
_MOST_CALLS = 12  # of one op, from one line, in one module
_ALIGNMENT = 256  # bytes; kernels are chosen by it, so a copy keeps its offset from a multiple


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
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                found = self._replay(call)
            except Exception:  # the op is about to raise that for itself, or cannot take copies
                return
        if any("does not have a deterministic" in str(each.message) for each in caught):
            self._task.refused.add(call.place)
        if found is not None:
            self._found.add(site)
            self._report(found)

    def _replay(self, call: Call) -> Replayed | None:
        results: dict[object, list[Any]] = {}
        count, most = 0, _MOST_REPLAYS if _SUSPECT.search(call.kind.name) else _REPLAYS
        while count < _REPLAYS or (count < most and len(results) < 2):
            copy = _on_copies(call)
            with _same_draws(call):
                outputs = copy.outputs(copy.run())
            kept = outputs if len(results) < 2 else []
            results.setdefault(tuple(resolved(digest(each)) for each in outputs), kept)
            count += 1
        if len(results) < 2:
            return None
        first, second, *_ = results.values()
        return Replayed(call.place, count, len(results), (first, second))


def _on_copies(call: Call) -> Call:
    """Tensors that share memory go on sharing it."""
    spans: dict[object, tuple[int, int]] = {}
    for each in filter(is_plain, call.tensors):
        start, end = _span(each)
        low, high = spans.get(key := each.untyped_storage()._cdata, (start, end))
        spans[key] = min(low, start - start % _ALIGNMENT), max(high, end)
    copies: dict[object, Any] = {}

    def twin(tensor: Any) -> Any:
        if not is_plain(tensor) or tensor.is_conj() or tensor.is_neg() or not tensor.numel():
            return tensor.clone()
        low, high = spans[key := (storage := tensor.untyped_storage())._cdata]
        if key not in copies:
            whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            copies[key] = whole[low:high].clone().untyped_storage()
        offset = tensor.storage_offset() - low // tensor.element_size()
        return tensor.new_empty(0).set_(copies[key], offset, tensor.shape, tensor.stride())

    with torch.no_grad():
        args, kwargs = tree_map_only(torch.Tensor, twin, (call.args, call.kwargs))
    return Call(call.kind, call.function, args, kwargs)


def _span(tensor: Any) -> tuple[int, int]:
    """The bytes of its storage that a tensor reaches."""
    first, size = tensor.storage_offset(), tensor.element_size()
    last = first + sum(
        (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return first * size, (last + 1) * size


@contextmanager
def _same_draws(call: Call) -> Iterator[None]:
    undos: list[Undo] = [partial(each.set_state, each.get_state()) for each in call.generators]
    is_custom = not call.kind.name.startswith("aten.")  # and so may draw from any library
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

    def run(self, call: Call) -> Any:
        if call.place.key not in self._task.held or registry.capturing():
            return call.run()
        self._calls[call.place.key] += 1
        turn = call.place.key, self._calls[call.place.key]
        inputs = [resolved(digest(each)) for each in call.tensors]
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
