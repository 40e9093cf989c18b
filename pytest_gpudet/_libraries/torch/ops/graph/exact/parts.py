"""List the values that a fused op computes on its way, as a formula written by hand would.

They show how far such a formula agrees with the op, and so on which of its lines it goes wrong.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from pytest_gpudet._libraries.torch.ops.calls import Call, tensors
from pytest_gpudet._libraries.torch.ops.graph.exact import equivalents


class _Collector(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.found: list[Any] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch imports Dynamo, which takes seconds

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if not op.is_view:
            self.found += (x.clone() for x in tensors(result) if x.dtype == torch.float64)
        return result


def _is_attention(call: Call) -> bool:
    return "scaled_dot_product" in call.kind.name and "backward" not in call.kind.name


def operands_of(wide: Call) -> list[Any]:
    """In place of attention's mask, returns the scores that a query of zeros would get."""
    if not _is_attention(wide):
        return wide.tensors
    named = wide.named_arguments()
    empty = {name: named[name][:1, :1, :, :0] for name in ("query", "key")}
    name = "" if named["query"].is_cpu else wide.kind.name
    bias = equivalents.attention_steps(named | empty | {"scale": 1.0}, name)[2]
    return [named["query"], named["key"], named["value"], bias]


def parts_of(wide: Call) -> Iterator[Any]:
    """`wide` is a call on exact values, which writes none of them."""
    if _is_attention(wide):
        yield from equivalents.attention_steps(wide.named_arguments(), "")
        return
    packet = getattr(torch.ops.aten, wide.kind.name.removeprefix("aten."))
    overloads = (getattr(packet, each) for each in packet.overloads())
    names = [name for name, _ in wide.kind.parameters]
    for op in overloads:
        if op in decomposition_table and [x.name for x in op._schema.arguments] == names:
            yield from _decomposed(decomposition_table[op], wide)
            return


def _decomposed(function: Any, wide: Call) -> list[Any]:
    # Our own work runs with the Python key excluded, which the collector needs.
    exclude, keys = torch._C._dispatch_tls_set_dispatch_key_excluded, torch._C.DispatchKey
    was_excluded = torch._C._dispatch_tls_is_dispatch_key_excluded(keys.Python)
    with _disable_current_modes(), _Collector() as collector:
        exclude(keys.Python, False)
        try:
            function(*wide.args, **wide.kwargs)
        finally:
            exclude(keys.Python, was_excluded)
    return list(collector.found)
