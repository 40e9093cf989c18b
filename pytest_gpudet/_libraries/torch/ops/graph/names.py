"""Give tensors the names by which their model or their optimizer knows them."""

import sys
import weakref
from typing import Any

import torch

from pytest_gpudet._libraries.nodes import Plan
from pytest_gpudet._libraries.torch.layouts import plain
from pytest_gpudet._libraries.torch.ops.graph.escapes import Unobserved
from pytest_gpudet._libraries.torch.ops.graph.memories import Memories
from pytest_gpudet._libraries.torch.ops.graph.shadows import is_float, widened
from pytest_gpudet._libraries.torch.ops.places import module_of, outermost_forward
from pytest_gpudet._patching.callers import Place


class Names:
    def __init__(self, memories: Memories, plan: Plan) -> None:
        self._memories, self._plan = memories, plan
        self._modules: set[str | None] = {None}  # the paths of those that have run
        self._models: weakref.WeakSet[Any] = weakref.WeakSet()

    def give(self, given: Any, name: str, owner: str, *, is_weight: bool = False) -> None:
        if torch.nn.parameter.is_lazy(given) or (tensor := plain(given)) is None:
            return
        memory = self._memories.of(tensor)
        earlier, offset = memory.named() if memory.named else None, tensor.storage_offset()
        if earlier is not None and earlier.storage_offset() != offset:
            memory.sharers = {earlier.storage_offset(): (memory.name, memory.owner)}
        memory.is_weight = is_weight
        if memory.sharers is None:
            memory.name, memory.owner, memory.named = name, owner, weakref.ref(tensor)
        else:
            memory.sharers[offset] = name, owner
            memory.name, memory.owner, memory.named = "", "", None

    def note_module(self, module: str | None) -> None:
        if module not in self._modules:
            self._modules.add(module)
            self._name_running_model()

    def note_trained(self, tensor: Any) -> None:
        """Name the weights of a model whose modules have the same paths as an earlier one's."""
        base = tensor if tensor._base is None else tensor._base
        is_weight = type(base) is torch.nn.Parameter and base.layout == torch.strided
        if is_weight and not (memory := self._memories.of(base)).is_weight:
            self._name_running_model()
            memory.is_weight = True

    def _name_running_model(self) -> None:
        """Name the weights and buffers of the outermost module whose `forward` is running."""
        root = module_of(outermost) if (outermost := outermost_forward(sys._getframe())) else None
        if root is not None and root not in self._models:
            self._models.add(root)
            for path, tensor in (*root.named_parameters(), *root.named_buffers()):
                self.give(tensor, path.rpartition(".")[2], path, is_weight=True)
                if path in self._plan.wanted_weights or path in self._plan.given_weights:
                    with Unobserved():
                        self._exchange(path, tensor)

    def _exchange(self, path: str, weight: Any) -> None:
        """Hand over a weight's exact value, or take the other run's. Its real value stays."""
        if torch.nn.parameter.is_lazy(weight) or (tensor := plain(weight)) is None:
            return
        self._memories.read(tensor, Place(None))  # or its first read would replace the exact value
        if (given := self._plan.given_weights.get(path)) is None:
            exact = self._memories.exact(tensor)
            self._plan.weights[path] = (tensor if exact is None else exact).detach().clone()
        elif given.numel() == tensor.numel() and is_float(tensor.dtype):
            exact = given.to(tensor.device, widened(tensor.dtype), copy=True)
            self._memories.set_exact(tensor, exact.reshape(tensor.shape))
