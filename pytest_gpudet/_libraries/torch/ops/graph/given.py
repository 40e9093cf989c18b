"""Keep the tensors that a function is given, and find out whether it changes them."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pytest_gpudet._libraries.inputs import PROBED, Input, Inputs
from pytest_gpudet._libraries.nodes import Plan
from pytest_gpudet._libraries.torch.layouts import layout_of, plain
from pytest_gpudet._libraries.torch.ops.graph.shadows import Shadow, whole_storage
from pytest_gpudet._libraries.torch.ops.graph.summaries import to_numpy
from pytest_gpudet._patching.attributes import Undo, replace, together


class Given:
    def __init__(self, plan: Plan) -> None:
        self._plan, self.inputs = plan, Inputs(plan)
        # The storage of each weight that was assigned to, and what gives that weight now:
        self._replaced: list[tuple[Any, Callable[[], Any]]] = []
        self._lasting: list[tuple[Input, weakref.ref[Any], weakref.ref[Any]]] = []

    def add(self, tensor: Any, *, is_lasting: bool) -> tuple[Input, Shadow | None]:
        """Note a tensor that spans its storage. Its shadow is the other run's more precise copy.

        `is_lasting`: the function has not made it, so it is the user's state.
        """
        start = torch._C.TensorBase.tolist(tensor.flatten()[:PROBED])  # `Tensor.tolist` is patched
        limits = torch.finfo(tensor.dtype)
        own = Input(tensor.detach(), tensor.numel(), limits, start, to_numpy, _cast)
        if is_lasting:
            self._lasting.append((own, weakref.ref(tensor), weakref.ref(tensor.untyped_storage())))
        if (finer := self.inputs.add(own)) is None:
            return own, None
        other = finer.array
        if not isinstance(other, torch.Tensor):
            other = torch.tensor(finer.elements())
        if (layout_of(other), other.device) != (layout_of(tensor), tensor.device):
            other = torch.empty_like(tensor, dtype=other.dtype).copy_(other.reshape(tensor.shape))
        return own, Shadow.borrowed(tensor, other)

    def watch(self, is_lasting: Callable[[Any], bool]) -> Undo:
        """Notice weights that are replaced, as by `weight.data = weight.data + update`."""
        data = torch._C.TensorBase.data

        def note(weight: Any, current: Callable[[], Any]) -> None:
            if weight is not None and is_lasting(weight):
                self._replaced.append((weight.untyped_storage(), current))

        def set_data(weight: Any, value: Any) -> None:
            note(weight, weakref.ref(weight))
            data.__set__(weight, value)

        def on_register(module: Any, name: str, weight: Any) -> None:
            note(module._parameters.get(name), partial(_parameter, weakref.ref(module), name))

        hook = torch.nn.modules.module.register_module_parameter_registration_hook(on_register)
        watched = property(data.__get__, set_data)
        return together(hook.remove, replace(torch.nn.Parameter, "data", watched))

    def note_changes(self) -> None:
        """Look at the user's state as the function ends. What a rerun has written is put back."""
        for old, current in self._replaced:
            if (weight := current()) is not None:
                is_kept = plain(weight) is weight and weight.untyped_storage() is old
                self._plan.changes_inputs |= not is_kept
        self._replaced.clear()
        for own, reference, storage_reference in self._lasting:
            tensor, storage = reference(), storage_reference()
            if tensor is not None and plain(tensor) is tensor:  # `Module.to` swaps its storage
                self._plan.changes_inputs |= tensor.untyped_storage() is not storage
            if storage is None or storage is own.array.untyped_storage():
                continue  # an input is copied before its first write
            before = whole_storage(own.array, torch.uint8)
            after = before.new_empty(0).set_(storage)
            if not torch.equal(before, after):
                self._plan.changes_inputs = True
                if self._plan.restores and before.shape == after.shape:
                    after.copy_(before)
        self._lasting.clear()


def _parameter(module: weakref.ref[Any], name: str) -> Any:
    return getattr(module(), "_parameters", {}).get(name)


def _cast(tensor: Any, dtype: str) -> Any:
    return tensor.to(getattr(torch, dtype))
