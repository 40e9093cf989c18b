"""Record each step of an optimizer: its parameters before and after, its state and its rates."""

import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import optimizer as optimizers

from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.nodes import NodeLog, Update
from pytest_gpudet._libraries.torch.layouts import plain
from pytest_gpudet._libraries.torch.ops.graph.escapes import Escapes, caller_place
from pytest_gpudet._libraries.torch.ops.graph.memories import Memories
from pytest_gpudet._libraries.torch.optimizers import steps_in_progress
from pytest_gpudet._patching.attributes import Undo, together

_TENSOR = torch._C.TensorBase


class Steps:
    def __init__(self, log: NodeLog, memories: Memories, escapes: Escapes) -> None:
        self._log, self._memories, self._escapes = log, memories, escapes
        self._optimizers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()
        self.stepping: Any = None  # the outermost optimizer whose step is in progress
        self._update: Update | None = None
        self._states_named = 0

    def watch(self) -> Undo:
        def hook(work: Callable[[Any], None]) -> Callable[..., None]:
            return lambda optimizer, *_: self._escapes.aside(work, optimizer)

        before = optimizers.register_optimizer_step_pre_hook(hook(self._before))
        after = optimizers.register_optimizer_step_post_hook(hook(self._after))
        return together(before.remove, after.remove)

    def _before(self, optimizer: Any) -> None:
        if self.stepping is not None and steps_in_progress(sys._getframe()) > 1:
            return
        self.stepping, self._states_named, self._update = optimizer, -1, None
        if registry.capturing():  # nothing runs, and nothing may be read
            return
        self.name_state()
        state = {
            f"{key} of {name}": value
            for name, parameter in self._parameters().items()
            for key, value in optimizer.state.get(parameter, {}).items()
            if isinstance(value, _TENSOR)
        }
        if optimizer not in self._optimizers:
            self._optimizers[optimizer] = next(self._numbers)
        rates = [float(group.get("lr") or 0) for group in optimizer.param_groups]
        before, held = self._nodes(self._parameters()), self._nodes(state)
        self._update = Update(self._optimizers[optimizer], before, held, {}, rates)

    def _after(self, optimizer: Any) -> None:
        if optimizer is self.stepping:
            if self._update is not None:
                self._log.add_update(self._update._replace(after=self._nodes(self._parameters())))
            self.stepping = self._update = None

    def _parameters(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        groups = self.stepping.param_groups
        for number, each in enumerate(x for group in groups for x in group["params"]):
            if not torch.nn.parameter.is_lazy(each) and (tensor := plain(each)) is not None:
                memory = self._memories.of(tensor)
                name = memory.owner
                if not name or name in found:
                    name = f"parameter {number}"
                    self._memories.name(each, memory.name or "param", memory.owner or name)
                memory.is_weight = True
                found[name] = each
        return found

    def name_state(self) -> None:
        """Names what the optimizer holds. It makes that within its first step."""
        state = self.stepping.state
        if len(state) == self._states_named:
            return
        self._states_named = len(state) if all(state.values()) else -1
        for name, parameter in self._parameters().items():
            for key, value in (("grad", parameter.grad), *state.get(parameter, {}).items()):
                if isinstance(value, _TENSOR):
                    self._memories.name(value, str(key), name)

    def _nodes(self, named: dict[str, Any]) -> dict[str, int]:
        place = caller_place()._replace(phase="optimizer")
        return {name: self._escapes.node_of(tensor, place) for name, tensor in named.items()}
