"""Copy a call's arguments, so that it can run again and leave the test's tensors as they are."""

import copy
import enum
import inspect
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from pytest_gpudet._libraries.adapter import Unreadable
from pytest_gpudet._libraries.numpy.views import reach, require_mapped
from pytest_gpudet._libraries.torch.digests import is_plain
from pytest_gpudet._libraries.torch.ops.calls import Call, described_tensor
from pytest_gpudet._libraries.torch.values import require_memory

_ALIGNMENT = 256  # bytes; kernels are chosen by it, so a copy keeps its offset from a multiple
_ADDRESSES = 2**32, 2**57  # where a GPU's memory lies, and most of the host's
_WORDS = (torch.int64, torch.uint64)
_HARMLESS = (
    *(type(None), int, float, complex, str, enum.Enum, type, torch.Size),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Generator),
)


def can_copy(call: Call) -> bool:
    """Tell whether all the memory that the call may write is in tensors that we can see."""
    if call.kind.is_aten:
        return True
    on_host = all(each.is_cpu for each in call.tensors)
    return all(_is_understood(each, on_host) for each in tree_leaves((call.args, call.kwargs)))


def _is_understood(argument: Any, on_host: bool) -> bool:
    if (tensor := described_tensor(argument)) is not None:
        argument = tensor
    if isinstance(argument, torch.Tensor):
        is_table = is_plain(argument) and argument.dtype in _WORDS and argument.numel()
        return not (is_table and _has_address(argument))
    if type(argument) is int:
        return not _is_address(argument, on_host=on_host)
    is_tritons = type(argument).__module__.startswith("triton.")  # a dtype, or another kernel
    is_code = is_tritons or inspect.isroutine(argument)
    return isinstance(argument, _HARMLESS) or (is_code and not hasattr(argument, "data_ptr"))


def _has_address(table: Any) -> bool:
    require_memory(table)
    words = table.detach().view(torch.int64).abs()  # a distance between two tensors counts too
    return _is_address(int(words.where(words < _ADDRESSES[1], 0).max()), on_host=table.is_cpu)


def _is_address(number: int, *, on_host: bool) -> bool:
    low, high = _ADDRESSES
    if abs(number) >= low or not on_host:
        return low <= abs(number) < high
    try:
        require_mapped(number, number + 1)  # some builds of Python have their heap this low
    except Unreadable:
        return False
    return number > 0


def on_copies(call: Call) -> Call:
    """Return the same call on new tensors. Those that share memory go on sharing it."""
    spans: dict[object, tuple[int, int]] = {}
    for each in filter(is_plain, call.tensors):
        require_memory(each)
        storage = each.untyped_storage()
        # A kernel is given a pointer, from which it may reach any part of the storage.
        start, end = _span(each) if call.kind.is_aten else (0, storage.nbytes())
        low, high = spans.get(storage._cdata, (start, end))
        spans[storage._cdata] = min(low, start - start % _ALIGNMENT), max(high, end)
    copies: dict[object, Any] = {}

    def twin(argument: Any) -> Any:
        if isinstance(argument, torch.Tensor):
            return twin_tensor(argument)
        if described_tensor(argument) is not None:
            argument = copy.copy(argument)  # it may hold its tensor under a second name too
            parts = vars(argument)
            parts |= {k: twin_tensor(x) for k, x in parts.items() if isinstance(x, torch.Tensor)}
        return argument

    def twin_tensor(tensor: Any) -> Any:
        is_unread = call.kind.is_aten and not tensor.numel()
        if not is_plain(tensor) or tensor.is_conj() or tensor.is_neg() or is_unread:
            return tensor.clone()
        low, high = spans[key := (storage := tensor.untyped_storage())._cdata]
        if key not in copies:
            whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            copies[key] = whole[low:high].clone().untyped_storage()
        offset = tensor.storage_offset() - low // tensor.element_size()
        return tensor.new_empty(0).set_(copies[key], offset, tensor.shape, tensor.stride())

    with torch.no_grad():
        args, kwargs = tree_map(twin, (call.args, call.kwargs))
    return Call(call.kind, call.function, args, kwargs)


def _span(tensor: Any) -> tuple[int, int]:
    """Return the range of bytes in its storage that a tensor reaches."""
    first, size = tensor.storage_offset(), tensor.element_size()
    return first * size, (first + reach(tensor.shape, tensor.stride(), 1)[1]) * size
