"""Run each op a second time, in float64, on the exact values of its inputs.

Casts between floating-point types then do nothing. The real run is only read.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from pytest_gpudet._libraries import problems
from pytest_gpudet._libraries.nodes import INEXACT, TIE, NodeLog, rounded
from pytest_gpudet._libraries.torch.layouts import plain
from pytest_gpudet._libraries.torch.ops.calls import Call
from pytest_gpudet._libraries.torch.ops.graph.exact import equivalents, hazards
from pytest_gpudet._libraries.torch.ops.graph.exact.kernels import Kernels
from pytest_gpudet._libraries.torch.ops.graph.exact.parts import operands_of, parts_of
from pytest_gpudet._libraries.torch.ops.graph.memories import Memories
from pytest_gpudet._libraries.torch.ops.graph.shadows import (
    is_float,
    rounds,
    whole_storage,
    widened,
)
from pytest_gpudet._libraries.torch.ops.graph.summaries import is_readable

_TENSOR = torch._C.TensorBase


class Outcome(NamedTuple):
    """The exact values of a call's outputs. Where there are none, the real ones stand in."""

    values: list[Any] | None = None
    noise: float = 0.0
    is_tie: bool = False  # the exact choices give outputs of other shapes than the real ones do


class Ran(NamedTuple):
    """What the real op did."""

    result: Any
    outputs: list[Any]
    has_drawn: bool
    bits: int  # of the significand, if a setting has lowered its precision


_LOST = Outcome(noise=INEXACT)


class Exact:
    def __init__(self, log: NodeLog, memories: Memories) -> None:
        self._plan, self._memories, self._kernels = log.plan, memories, Kernels(memories)
        self._lack_float64: set[object] = set()
        self._nudges = torch.Generator()
        self._has_steered = False  # so any integer of the real run may be one of ours

    def prepare(self, call: Call, written: list[Any]) -> Callable[[Ran], Outcome]:
        """Keeps what the op will overwrite, and returns what computes its exact outputs."""
        usable = (plain(x) is x and (x.is_cpu or is_readable(x)) for x in call.tensors)
        if not self._memories.is_exact or call.kind.idle or not all(usable):
            return lambda _: _LOST
        try:
            if hazard := self._hazard(call):
                call.function = partial(_raise, hazard) if self._has_steered else call.function
                return lambda _: _LOST
            if any(not each.is_cpu for each in call.tensors):
                call.function = partial(self._making_room, call.function)
            if self._plan.narrowed:
                self._narrow(call)
            has_rounded = any(rounds(x.dtype) or self._memories.of(x).shadow for x in call.tensors)
            if not call.kind.is_aten:
                has_floats = any(is_float(each.dtype) for each in call.tensors)
                copies = self._kernels.copies(call) if has_floats else None
                return partial(self._guarded, self._of_kernel, call, copies)
            is_drawn = call.kind.overwrites and call.kind.draws  # so the real value will be exact
            for each in written if has_rounded and not is_drawn else ():
                self._memories.writable_shadow(each)
            if self._plan.skips and call.place in self._plan.skips:
                given = [self._lifted(x, "", {}).clone() for x in call.tensors if is_float(x.dtype)]
                return partial(self._guarded, self._skipped, call, given)
        except Exception as error:
            self._note_failure(error)
            return lambda _: _LOST
        return partial(self._guarded, self._of_op, call, has_rounded)

    def _hazard(self, call: Call) -> Exception | None:
        """Returns why it is not safe to run a GPU's op on integers that we have changed."""
        integers = hazards.integers_on_gpu(call)
        is_flipped = any(self._memories.shadow_of(each) for each in integers)
        if not (is_flipped or (integers and self._has_steered)):
            return None
        if not call.kind.is_aten:  # it cannot be tried. Steering alone gives it consistent indices
            is_safe = not (is_flipped or self._plan.given)
            return None if is_safe else RuntimeError("the kernel's indices may be out of range")
        if equivalents.equivalent(call.kind.name, call.named_arguments()):
            return None
        return hazards.error_on_host(call, self._memories)

    def _narrow(self, call: Call) -> None:
        for each in (x for x in call.tensors if is_float(x.dtype)):
            contents = self._memories.writable_shadow(each).contents
            numbers = whole_storage(contents, torch.float64)
            numbers.copy_(rounded(numbers, self._plan.narrowed, torch))

    def _making_room(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The run must not fail for want of the memory that its exact values take."""
        __tracebackhide__ = True
        try:
            return function(*args, **kwargs)
        except torch.OutOfMemoryError as error:
            self._note_failure(error)
        return function(*args, **kwargs)

    def _note_failure(self, error: Exception) -> None:
        if problems.is_shortage(error):
            self._memories.drop_shadows(floats=True)

    def _guarded(
        self, compute: Callable[..., Outcome], call: Call, given: Any, ran: Ran
    ) -> Outcome:
        try:
            found = compute(call, given, ran) if self._memories.is_exact else _LOST
        except Exception as error:
            self._note_failure(error)
            return _LOST
        if found.values is None:
            return found
        if any(each.is_nested for each in ran.outputs):  # which has no shape, and keeps no shadow
            return _LOST
        if [x.shape for x in found.values] != [x.shape for x in ran.outputs]:
            return _LOST._replace(is_tie=True)
        return found

    def _skipped(self, call: Call, given: list[Any], ran: Ran) -> Outcome:
        """Gives an input in place of the first output. The others only serve the op's backward."""
        first, *others = ran.outputs
        if not (alike := [each for each in given if each.numel() == first.numel()]):
            return self._of_op(call, True, ran)
        value = alike[self._plan.skips[call.place]].reshape(first.shape)
        return Outcome([value, *(each.to(widened(each.dtype), copy=True) for each in others)])

    def _of_kernel(self, call: Call, copies: dict[int, Any] | None, ran: Ran) -> Outcome:
        if not any(is_float(x.dtype) for x in (*call.tensors, *ran.outputs)):
            return Outcome()
        if copies is None or ran.has_drawn or call.kind.communicates:
            return _LOST
        found = self._kernels.run(call, copies, ran.outputs, ran.bits)
        return _LOST if found is None else Outcome(*found)

    def _of_op(self, call: Call, has_rounded: bool, ran: Ran) -> Outcome:
        kind = call.kind
        if ran.has_drawn and kind.name not in equivalents.REUSES_DRAWS:
            is_input = kind.overwrites or "_like" in kind.name or not has_rounded
            return Outcome() if is_input or not is_float(ran.outputs[0].dtype) else _LOST
        if not (ran.outputs and (has_rounded or any(rounds(x.dtype) for x in ran.outputs))):
            return Outcome()
        is_lookup = kind.name in equivalents.LOOKUPS and not kind.writes
        if is_lookup and not any(map(self._memories.shadow_of, call.tensors)):
            return Outcome()
        named = call.named_arguments()
        if function := equivalents.equivalent(kind.name, named):
            exact = {name: self._lifted(x, name, {}) for name, x in named.items()}
            result = function(exact, equivalents.Real(kind.name, named, ran.result))
            return Outcome(Call(kind, function, tuple(exact.values()), {}).outputs(result))
        if any(x.dtype == torch.uint8 for x in call.scratch()):
            return _LOST  # a workspace of the real forward op, which is too small for float64
        if (key := (kind.name, *(x.dtype for x in call.tensors))) not in self._lack_float64:
            try:
                wide = self._in_float64(call, named, ran)
                if _is_choice(call, ran.outputs):
                    _settle_ties(wide)
                result = wide.run()
                if kind.scratch:
                    self._keep_scratch(call, ran.result, result)
                return Outcome(
                    wide.outputs(equivalents.signed_alike(kind.name, result, ran.result))
                )
            except RuntimeError as error:
                if problems.is_shortage(error):
                    raise
                self._lack_float64.add(key)
        return self._of_kernel(call, self._kernels.copies(call), ran)

    def _keep_scratch(self, call: Call, real: Any, exact: Any) -> None:
        """Backward may read what its forward op left in scratch memory, as `ctc_loss` does."""
        for number in call.kind.scratch if isinstance(real, tuple) else ():
            given, wide = real[number], exact[number]
            if given is not None and is_float(given.dtype) and given.shape == wide.shape:
                self._memories.set_exact(given, wide)

    def parts(self, call: Call, ran: Ran) -> list[Any]:
        """Returns the exact values within an op, as far as those can be had."""
        if not self._memories.is_exact or not call.kind.is_aten or call.written() or ran.has_drawn:
            return []
        try:
            found = list(parts_of(self._widened(call, call.named_arguments(), ran, {})))
            return found if len(found) > 1 else []
        except Exception:  # they would only have sharpened the place
            return []

    def operands(self, call: Call, ran: Ran) -> list[Any]:
        """Returns the exact values of the tensors that an op has read, as it viewed them."""
        return operands_of(self._widened(call, call.named_arguments(), ran, {}))

    def _in_float64(self, call: Call, named: dict[str, Any], ran: Ran) -> Call:
        large = equivalents.large_factor(call)
        if large is None or self._memories.shadow_of(large) is not None:
            return self._widened(call, named, ran, {})
        wide = self._widened(call, named, ran, {id(large): large})
        wide.function = partial(equivalents.product_in_tiles, wide.function)
        return wide

    def _widened(self, call: Call, named: dict[str, Any], ran: Ran, views: dict[int, Any]) -> Call:
        """`views` has what stands for some of the tensors, by their ids."""
        args = [self._lifted(x, name, views) for name, x in zip(named, call.args, strict=False)]
        kwargs = {name: self._lifted(x, name, views) for name, x in call.kwargs.items()}
        if is_float(dtype := ran.outputs[0].dtype) and not any(
            is_float(x.dtype) for x in call.tensors
        ):
            # Its dtype is the default one, which is not ours to set: other threads share it.
            if "dtype" in named and list(named).index("dtype") >= len(args):
                kwargs["dtype"] = widened(dtype)
            elif "dtype" not in named:
                first = next(n for n, x in enumerate(args) if _is_number_tensor(x, call))
                args[first] = args[first].double()
        return Call(call.kind, call.function, args, kwargs)

    def _lifted(self, value: Any, name: str, views: dict[int, Any]) -> Any:
        if isinstance(value, _TENSOR):
            if name in equivalents.FLOAT32_ARGUMENTS:
                return value.clone()
            if id(value) not in views:
                exact = self._memories.exact(value)
                views[id(value)] = value.to(widened(value.dtype)) if exact is None else exact
            return views[id(value)]
        if type(value) in (list, tuple) and not (value and type(value[0]) is int):
            return [self._lifted(each, name, views) for each in value]
        return widened(value) if type(value) is torch.dtype else value

    def store(self, call: Call, tensor: Any, exact: Any, noise: float) -> None:
        """Gives an output its exact value, altered as an experiment asks."""
        plan, is_cured = self._plan, False
        if not is_float(tensor.dtype):
            is_flipped = exact is not None and not torch.equal(tensor, exact)
            if is_flipped and plan.steers:
                tensor.copy_(exact)
                self._has_steered, is_flipped = True, False
            plan.has_escapes |= is_flipped
            self._memories.set_exact(tensor, exact if is_flipped else None)
            return
        if plan.nudges and noise and self._memories.is_exact:
            size = torch.finfo(tensor.dtype).eps / 2 if noise == INEXACT else noise
            steps = torch.rand(tensor.shape, generator=self._nudges, dtype=torch.float64) * 2 - 1
            exact = (tensor if exact is None else exact) * (1 + size * steps.to(tensor.device))
        if plan.widened is not None and exact is not None:
            is_cured = plan.widened(call.place) or self._inherits_cure(call, tensor)
            exact = exact.copy_(exact.to(_next_wider(tensor.dtype) if is_cured else tensor.dtype))
        self._memories.set_exact(tensor, exact)
        if shadow := self._memories.of(tensor).shadow:
            shadow.is_cured = is_cured

    def _inherits_cure(self, call: Call, output: Any) -> bool:
        """An op whose inputs all have a wider dtype gives that dtype too, unless it is a cast."""
        floats = [each for each in call.tensors if is_float(each.dtype)]
        shadows = (self._memories.of(each).shadow for each in floats)
        is_wide = bool(floats) and all(each and each.is_cured for each in shadows)
        return is_wide and floats[0].dtype == output.dtype


def _is_choice(call: Call, outputs: list[Any]) -> bool:
    """Tells whether an op chooses by floats that are less precise than their exact values."""
    chooses = call.kind.name in equivalents.STEPS or not any(is_float(x.dtype) for x in outputs)
    return chooses and all(rounds(each.dtype) for each in call.tensors if is_float(each.dtype))


def _settle_ties(wide: Call) -> None:
    """Rounds the exact arguments of a choice to `TIE`."""
    for n, value in enumerate(wide.args):
        if type(value) is float:
            wide.args[n] = float(rounded(value, TIE, np))
        elif isinstance(value, _TENSOR) and value.dtype == torch.float64:
            is_written = any(n == position for position, _ in wide.kind.writes or ())
            settled = rounded(value, TIE, torch)
            wide.args[n] = value.copy_(settled) if is_written else settled


def _raise(error: Exception, /, *args: object, **kwargs: object) -> NoReturn:
    raise error


def _is_number_tensor(value: Any, call: Call) -> bool:
    """The condition of `where` is a boolean tensor that must stay one."""
    return isinstance(value, _TENSOR) and (value.dtype != torch.bool or len(call.tensors) == 1)


def _next_wider(dtype: Any) -> Any:
    return widened(dtype, torch.float32 if torch.finfo(dtype).bits < 32 else torch.float64)
