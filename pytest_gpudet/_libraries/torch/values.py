"""Tensors of every kind, and modules, as values."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from pytest_gpudet._libraries.adapter import Parts, Raw, Unreadable
from pytest_gpudet._libraries.cuda.graphs import require_no_capture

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
    if not tensor.untyped_storage().nbytes():  # as FSDP leaves its parameters
        raise Unreadable("its memory has been freed")
    tensor = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    # As bytes, since NumPy has no bfloat16. A lone element may have any stride.
    flat = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    # Not `numpy()`, after which the user's tensor could never be resized.
    return Raw(dtype, shape, np.from_dlpack(flat), on_host, not on_host)


def _state(module: Any) -> Iterator[tuple[str, object]]:
    """Its weights, each followed by its gradient, and then its buffers."""
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if not (torch.nn.parameter.is_lazy(tensor) or tensor.is_meta):
            yield f".{name}", tensor
            if tensor.is_leaf and tensor.grad is not None:
                yield f".{name}.grad", tensor.grad
