"""Two stages that force ops to repeat: one fills new memory, and one reuses earlier outputs."""

import ctypes
import weakref
from collections import Counter
from functools import partial
from typing import Any

import torch

from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.adapter import Byte
from pytest_gpudet._libraries.ops import OpTask, resolved
from pytest_gpudet._libraries.torch.digests import digest, is_plain
from pytest_gpudet._libraries.torch.ops.calls import Call, Finish, Stage
from pytest_gpudet._libraries.torch.ops.table import Kind


class Fill(Stage):
    """Fills what `empty` and similar ops return with one byte."""

    def __init__(self, byte: Byte) -> None:
        self._byte = byte

    def sees(self, kind: Kind) -> bool:
        return kind.is_empty

    def enter(self, call: Call) -> Finish:
        return self._fill

    def _fill(self, tensor: Any) -> None:
        byte = self._byte() if callable(self._byte) else self._byte
        if not is_plain(tensor) or not tensor.numel():
            return
        storage = tensor.untyped_storage()
        if tensor.is_cpu:  # several times as fast as `fill_`
            ctypes.memset(storage.data_ptr(), byte, storage.nbytes())
        elif not registry.capturing():
            storage.fill_(byte)


class Freeze(Stage):
    """Make a frozen op give the outputs of an earlier run, if it has the inputs of that run."""

    needs_place = True

    def __init__(self, task: OpTask) -> None:
        self._task = task
        self._calls: Counter[object] = Counter()
        self._new: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()

    def sees(self, kind: Kind) -> bool:
        return kind.is_empty or not kind.idle

    def enter(self, call: Call) -> Finish | None:
        if call.kind.is_empty:
            return self._note_empty
        if call.place.key not in self._task.frozen or registry.capturing():
            return None
        self._calls[call.place.key] += 1
        turn = call.place.key, self._calls[call.place.key]
        return partial(self._repeat, call, turn, list(map(self._input, call.inputs())))

    def _note_empty(self, tensor: Any) -> None:
        """Record new memory's contents, which are not an input to a kernel that only writes it."""
        if is_plain(tensor):
            self._new[tensor.untyped_storage()] = _digest_of_storage(tensor)

    def _input(self, tensor: Any) -> object:
        when_new = self._new.get(tensor.untyped_storage()) if is_plain(tensor) else None
        if when_new is not None and resolved(when_new) == resolved(_digest_of_storage(tensor)):
            return "unwritten"
        return resolved(digest(tensor))

    def _repeat(self, call: Call, turn: object, inputs: list[object], result: Any) -> None:
        outputs = call.outputs(result)
        earlier_inputs, earlier = self._task.memo.get(turn, (None, ()))
        with torch.no_grad():
            if earlier_inputs != inputs or [x.shape for x in earlier] != [x.shape for x in outputs]:
                self._task.memo[turn] = inputs, [each.detach().clone() for each in outputs]
            else:
                for tensor, kept in zip(outputs, earlier, strict=True):
                    if resolved(digest(tensor)) != resolved(digest(kept)):
                        tensor.data.copy_(kept)


def _digest_of_storage(tensor: Any) -> object:
    whole = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return digest(whole.set_(tensor.untyped_storage()))
