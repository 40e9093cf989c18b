"""Tensors of every kind, and modules, as values."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from pytest_gpudet._libraries.adapter import Parts, Raw, Unreadable
from pytest_gpudet._libraries.cuda.graphs import require_no_capture
from pytest_gpudet._libraries.numpy import views

_SPARSE_PARTS = {
    torch.sparse_coo: ("indices", "values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


def unpack(value: Any) -> Raw | Parts | None:
    if isinstance(value, torch.nn.Module):
        return Parts(list(_state(value)) or [("", ())], is_new_kind=True)
    if value.is_meta:
        return None
    if hasattr(value, "__tensor_flatten__") and not value.is_nested:
        # DTensor and its kin. Only this process's shard: gathering would need the other ranks.
        names, _ = value.__tensor_flatten__()
        inner = [(name, getattr(value, name)) for name in names]
        parts = [(f".{name.lstrip('_')}", x) for name, x in inner if isinstance(x, torch.Tensor)]
        return Parts([(".shape", tuple(value.shape)), *parts], is_new_kind=True)
    if value.is_cuda:
        require_no_capture()
        torch.cuda.synchronize(value.device)
    tensor = value.detach()
    if tensor.is_nested:
        return Parts([("", list(tensor.unbind()))])
    if tensor.is_quantized:
        return Parts([(".int_repr", tensor.int_repr()), (".dequantize", tensor.dequantize())])
    if names := _SPARSE_PARTS.get(tensor.layout):
        tensor = tensor.cpu().coalesce() if tensor.is_sparse else tensor
        parts = [(f".{name}", getattr(tensor, name)()) for name in names]
        return Parts([(".shape", tuple(tensor.shape)), *parts])
    return _dense(tensor.to_dense())


def _dense(tensor: Any) -> Raw:
    dtype, shape, on_host = (
        str(tensor.dtype).removeprefix("torch."),
        tuple(tensor.shape),
        tensor.is_cpu,
    )
    if not tensor.numel():
        return Raw(dtype, shape, b"", False, not on_host)
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise Unreadable(f"a {type(tensor).__name__} does not show its elements")
    require_memory(tensor)
    size = tensor.element_size()
    strides = [step * size for step in tensor.stride()]
    is_lazy = tensor.is_conj() or tensor.is_neg()
    if not is_lazy and views.is_spread(tensor.numel() * size, shape, strides, size):
        memory = _bytes(tensor, views.reach(shape, tensor.stride(), 1)[1])
        view = np.ndarray(shape, f"u{size}" if size <= 8 else f"V{size}", memory, 0, strides)
        return Raw(dtype, shape, view, on_host, not on_host, spread=views.spread_digest)
    tensor = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    return Raw(dtype, shape, _bytes(tensor, tensor.numel()), on_host, not on_host)


def _bytes(tensor: Any, count: int) -> Any:
    """The memory of so many elements from its first on, as bytes, since NumPy has no bfloat16."""
    flat = tensor.as_strided((count,), (1,)).cpu().view(torch.uint8)
    return np.from_dlpack(flat)  # after `numpy()`, the user's tensor could never be resized


def require_memory(tensor: Any) -> None:
    """Raise `Unreadable` if reading a tensor that has elements could crash."""
    storage, size = tensor.untyped_storage(), tensor.element_size()
    extent = views.reach(tensor.shape, tensor.stride(), 1)[1] * size
    if tensor.storage_offset() * size + extent > storage.nbytes():  # as FSDP leaves its parameters
        raise Unreadable("its memory has been freed")
    if tensor.is_cpu and not storage.resizable():  # it is another's, as after `from_numpy`
        views.require_mapped(tensor.data_ptr(), tensor.data_ptr() + extent)


def _state(module: Any) -> Iterator[tuple[str, object]]:
    """Its weights, each followed by its gradient, and then its buffers."""
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if not (torch.nn.parameter.is_lazy(tensor) or tensor.is_meta):
            yield f".{name}", tensor
            if tensor.is_leaf and tensor.grad is not None:
                yield f".{name}.grad", tensor.grad
