"""Record each step of an optimizer: its parameters, their gradients, its state and its rates."""

import itertools
import sys
import weakref
from functools import partial
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.nodes import NodeLog, Update
from pytest_gpudet._libraries.torch.layouts import plain
from pytest_gpudet._libraries.torch.ops.graph.escapes import Escapes, caller_place
from pytest_gpudet._libraries.torch.ops.graph.memories import Memories
from pytest_gpudet._libraries.torch.ops.graph.names import Names
from pytest_gpudet._libraries.torch.optimizers import around_steps, steps_in_progress
from pytest_gpudet._patching.attributes import Undo, together
from pytest_gpudet._patching.callers import call_for_user
from pytest_gpudet._patching.functions import patch

_TENSOR = torch._C.TensorBase


class Steps:
    def __init__(self, log: NodeLog, memories: Memories, escapes: Escapes, names: Names) -> None:
        self._log, self._memories, self._escapes, self._names = log, memories, escapes, names
        self._optimizers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()
        self.stepping: Any = None  # the outermost optimizer whose step is in progress
        self._update: Update | None = None
        self._states_named = 0
        self._has_late_gradients = False
        # By parameter: the norm that its gradient was clipped to, and that gradient's node before.
        # None once it has taken a step.
        self._unclipped = WeakIdKeyDictionary()

    def watch(self) -> Undo:
        aside = self._escapes.aside
        hooks = around_steps(partial(aside, self._before), partial(aside, self._after))
        clipping = patch(torch.nn.utils.clip_grad, "_clip_grads_with_norm_", self._clip)
        return together(hooks, clipping)

    def _clip(self, frame: object, real: Any, parameters: Any, norm: Any, *rest: Any) -> Any:
        """Clipping hides a wrong scale, so the gradients that it is given count too."""
        __tracebackhide__ = True
        self._escapes.aside(self._note_unclipped, parameters, norm)
        return call_for_user(real, (parameters, norm, *rest))

    def _note_unclipped(self, parameters: list[Any], norm: Any) -> None:
        place = caller_place()
        for each in parameters:
            if each.grad is not None and self._unclipped.get(each, ()) is not None:
                self._unclipped[each] = float(norm), self._escapes.node_of(each.grad, place)

    def _before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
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
        if is_first := optimizer not in self._optimizers:
            self._optimizers[optimizer] = next(self._numbers)
        rates = [float(group.get("lr") or 0) for group in optimizer.param_groups]
        before, held = self._nodes(self._parameters()), self._nodes(state)
        self._update = Update(self._optimizers[optimizer], before, held, {}, rates)
        # A closure computes the gradients within the step, and a fused step unscales them.
        is_late = any(map(callable, (*args[1:], *kwargs.values())))
        is_late |= getattr(optimizer, "grad_scale", None) is not None
        self._has_late_gradients = is_first and is_late
        if is_first and not is_late:
            self._update = self._update._replace(gradients=self._gradients())

    def _gradients(self) -> dict[str, int]:
        parameters = self._parameters()
        found = self._nodes(
            {f"gradient of {name}": x.grad for name, x in parameters.items() if x.grad is not None}
        )
        for name, parameter in parameters.items():
            if unclipped := self._unclipped.get(parameter):
                found[f"gradient (before clipping to {unclipped[0]:g}) of {name}"] = unclipped[1]
            self._unclipped[parameter] = None
        return found

    def _after(self, optimizer: Any, *_: object) -> None:
        if optimizer is self.stepping:
            if self._update is not None and self._has_late_gradients:
                self._update = self._update._replace(gradients=self._gradients())
            if self._update is not None:
                self._log.add_update(self._update._replace(after=self._nodes(self._parameters())))
            self.stepping = self._update = None

    def _parameters(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        groups = self.stepping.param_groups
        for number, each in enumerate(x for group in groups for x in group["params"]):
            if not torch.nn.parameter.is_lazy(each) and (tensor := plain(each)) is not None:
                memory = self._memories.of(tensor)
                own_name, owner = memory.names_of(tensor)
                name = owner if owner and owner not in found else f"parameter {number}"
                if name != owner:
                    self._names.give(each, own_name or "param", owner or name)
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
                    self._names.give(value, str(key), name)

    def _nodes(self, named: dict[str, Any]) -> dict[str, int]:
        place = caller_place()._replace(phase="optimizer")
        return {name: self._escapes.node_of(tensor, place) for name, tensor in named.items()}
