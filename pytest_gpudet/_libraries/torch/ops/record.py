"""Write each op down as a step of a trace, with the steps that made its inputs."""

import weakref
from functools import partial
from typing import Any, TypeAlias

import torch

from pytest_gpudet._libraries.ops import OpLog
from pytest_gpudet._libraries.torch.digests import PLAIN_TYPES, is_plain
from pytest_gpudet._libraries.torch.ops.calls import Call, Finish, Stage, tensors

Inputs: TypeAlias = tuple[list[int], list[object]]


class Record(Stage):
    needs_place = True

    def __init__(self, log: OpLog) -> None:
        self._log = log
        # By the id of a storage, which a later one may take over. A weak dictionary is far slower.
        self._makers: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._read: weakref.WeakKeyDictionary[Any, dict[Any, object]] = weakref.WeakKeyDictionary()

    def enter(self, call: Call) -> Finish:
        return partial(self.add, call, self.inputs(call))

    def forget(self) -> None:
        self._makers.clear()
        self._read.clear()

    def inputs(self, call: Call) -> Inputs:
        """The steps that made its tensors, and a measure of all that came from elsewhere."""
        makers, others = list[int](), list[object]()
        for each in call.tensors:
            made = self._makers.get(id(storage := _storage(each)))
            if made is not None and made[0]() is storage:
                makers.append(made[1])
            elif call.kind.overwrites and each is call.args[0]:
                others.append(is_plain(each) and repr((each.dtype, each.shape, each.stride())))
            else:
                others.append(self._measure_once(each, storage))
            if storage is not None and not each.is_contiguous() and is_plain(each):
                others.append(each.stride())  # a view is no step, and may yet differ
        if call.kind.draws and not call.generators:  # it only passes on the global one's state
            others.append(call.generator_state())
        others.append(repr(call.numbers))
        return makers, others

    def _measure_once(self, tensor: Any, storage: Any) -> object:
        """Many ops read one weight."""
        if not is_plain(tensor):
            return self._log.measure(tensor)
        if tensor.dim() == 2 and tensor.stride(0) == 1 < tensor.stride(1):
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                tensor = tensor.detach().t()  # a transposed weight is then not copied
        known = self._read.setdefault(storage, {})
        part = tensor.data_ptr(), tensor.shape, tensor.stride()
        if part not in known:
            known[part] = self._log.measure(tensor)
        return known[part]

    def add(self, call: Call, inputs: Inputs, result: Any) -> None:
        kind, log, outputs = call.kind, self._log, call.outputs(result)
        measures = [] if call.may_be_unfinished else list(map(log.measure, outputs))
        step = log.add((call.place, *inputs, measures, bool(call.generators)))
        for each in tensors([result, outputs]) if kind.scratch else outputs:
            if (storage := _storage(each)) is not None:
                self._makers[id(storage)] = weakref.ref(storage), step


def _storage(tensor: Any) -> Any:
    try:
        return tensor.untyped_storage() if type(tensor) in PLAIN_TYPES else None
    except RuntimeError:  # such as a sparse tensor, which has none
        return None
