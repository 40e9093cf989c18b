"""Run a kernel that may lack float64 on copies of the exact values, in the widest dtype it takes.

That a kernel accepts a dtype does not show that it computes in it. So its precision is measured, by
the second difference of its outputs over slightly scaled inputs: a smooth function leaves almost
none, and each rounding inside the kernel leaves its own size.
"""

from typing import Any

import torch
from torch.utils._pytree import tree_map

from pytest_gpudet._libraries import problems
from pytest_gpudet._libraries.torch.ops.calls import Call
from pytest_gpudet._libraries.torch.ops.graph.memories import Memories
from pytest_gpudet._libraries.torch.ops.graph.shadows import (
    is_float,
    viewed_like,
    whole_storage,
    widened,
)

_DTYPES = (torch.float64, torch.float32, None)  # None stands for each tensor's own
_STEP = 2.0**-12  # its square is float32's precision, and it moves many a half-precision rounding
_NONSENSE = 0.25  # a kernel whose outputs are this far from its real ones has misread the dtype
_PRECISIONS = {"tf32": 11, "bf16": 8}


class Kernels:
    def __init__(self, memories: Memories) -> None:
        self._memories = memories
        self._learned: dict[object, tuple[Any, float] | None] = {}  # a dtype, and its noise

    def copies(self, call: Call) -> dict[int, Any]:
        """Returns the exact contents of each storage that a call is given, by the storage's id."""
        found = {}
        for tensor in call.tensors:
            shadow = self._memories.shadow_of(tensor)
            source = tensor if shadow is None else shadow.contents
            if id(storage := tensor.untyped_storage()) not in found:
                found[id(storage)] = whole_storage(source, source.dtype).clone()
        return found

    def run(
        self, call: Call, copies: dict[int, Any], outputs: list[Any], bits: int
    ) -> tuple[list[Any], float] | None:
        """Returns the outputs and their relative error, or None if the kernel cannot run again."""
        key = call.kind.name, bits, *(each.dtype for each in call.tensors)
        generators = [*call.generators, torch.default_generator]
        states = [each.get_state() for each in generators]
        try:
            if key not in self._learned:
                self._learned[key] = self._learn(call, copies, outputs)
            if (learned := self._learned[key]) is None:
                return None
            return _attempt(call, copies, learned[0]), learned[1]
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)

    def _learn(
        self, call: Call, copies: dict[int, Any], real: list[Any]
    ) -> tuple[Any, float] | None:
        floats = [x.dtype for x in (*call.tensors, *real) if is_float(x.dtype)]
        own = max(torch.finfo(each).eps for each in floats) / 2
        for dtype in _DTYPES:
            try:
                found = _attempt(call, copies, dtype)
                if not _distance(found, real) < _NONSENSE:
                    continue
                if dtype is None:
                    return None, own
                above, below = (_attempt(call, copies, dtype, 1 + x) for x in (_STEP, -_STEP))
                means = [
                    (x.double() + y) / 2 if is_float(x.dtype) else x
                    for x, y in zip(above, below, strict=True)
                ]
                return dtype, min(max(8 * _distance(means, found), _STEP**2), 2.0**-8)
            except Exception as error:
                if problems.is_shortage(error):
                    raise
        return None


def _attempt(call: Call, copies: dict[int, Any], dtype: Any, scale: float = 1.0) -> list[Any]:
    storages: dict[int, Any] = {}
    views: dict[int, Any] = {}

    def converted(value: Any) -> Any:
        if isinstance(value, torch.dtype) and dtype is not None:
            return widened(value, dtype)
        if not isinstance(value, torch.Tensor):
            if any(each is getattr(value, "base", None) for each in call.tensors):
                raise TypeError("a descriptor would lead the kernel to the real tensor")
            return value
        if (key := id(value.untyped_storage())) not in storages:
            copy = copies[key] * scale if is_float(value.dtype) else copies[key]
            storages[key] = copy.to(widened(copy.dtype, dtype or value.dtype.to_real()), copy=True)
        return views.setdefault(id(value), viewed_like(storages[key], value))

    args, kwargs = tree_map(converted, (tuple(call.args), call.kwargs))
    wide = Call(call.kind, call.function, args, kwargs)
    return wide.outputs(wide.run())


def _distance(found: list[Any], others: list[Any]) -> float:
    """Returns the largest relative distance between two calls' floating-point outputs."""
    distances = [0.0]
    for one, other in zip(found, others, strict=True):
        if one.shape != other.shape:
            return float("inf")
        if is_float(other.dtype):
            x, y = (each.to(widened(other.dtype)).nan_to_num(0, 0, 0) for each in (one, other))
            distances.append(
                float((x - y).norm() / torch.maximum(x.norm(), y.norm()).clamp(min=1e-300))
            )
    return max(distances)


def working_bits(call: Call) -> int:
    """Return the precision of a product of float32 tensors, if a setting has lowered it."""
    if not call.tensors or call.tensors[0].dtype != torch.float32:
        return 0
    backends, is_matmul = torch.backends, call.kind.name.endswith("mm")
    if not hasattr(backends, "fp32_precision"):  # before 2.9
        allows = (backends.cuda.matmul if is_matmul else backends.cudnn).allow_tf32
        if call.tensors[0].is_cuda:
            return 11 if allows else 0
        return 8 if is_matmul and torch.get_float32_matmul_precision() == "medium" else 0
    if call.tensors[0].is_cuda:
        setting = backends.cuda.matmul if is_matmul else backends.cudnn.conv
    else:
        setting = backends.mkldnn.matmul if is_matmul else backends.mkldnn.conv
    return _PRECISIONS.get(setting.fp32_precision, 0)
