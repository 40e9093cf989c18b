"""Tensors of every kind, and modules, as values."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from pytest_gpudet._libraries.adapter import Parts, Raw, Unreadable
from pytest_gpudet._libraries.cuda.graphs import require_no_capture
from pytest_gpudet._libraries.numpy import views, without_repeats
from pytest_gpudet._patching.attributes import Undo

_SPARSE_PARTS = {
    torch.sparse_coo: ("indices", "values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}
NUMBERS = (bool, int, float)

on_read: Callable[[Any], None] | None = None
"""Is told of each tensor that is taken as a value, while a run's graph is being recorded."""


def as_tensor(value: Any) -> Any:
    """TorchScript has tensors that stand for numbers, which PyTorch hands us as numbers."""
    return torch.tensor(value, dtype=type(value)) if type(value) in NUMBERS else value


def unpack(value: Any) -> Raw | Parts | None:
    if isinstance(value, torch.nn.Module):
        return Parts(list(_state(value)) or [("", ())])
    if value.is_meta:
        return None
    value = _arrived(value)
    if hasattr(value, "__tensor_flatten__") and not value.is_nested:
        # DTensor and its kin. Only this process's shard: gathering would need the other ranks.
        names, _ = value.__tensor_flatten__()
        inner = [(name, _arrived(getattr(value, name))) for name in names]
        if on_read is not None:
            on_read(value)
        parts = [(f".{name.lstrip('_')}", x) for name, x in inner if isinstance(x, torch.Tensor)]
        return Parts([(".shape", tuple(value.shape)), *parts])
    if value.is_cuda:
        require_no_capture()
        torch.cuda.synchronize(value.device)
    if on_read is not None:
        on_read(value)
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


def _arrived(value: Any) -> Any:
    """Wait for the result of a functional collective, as any op on it would."""
    return value.trigger_wait() if type(value).__name__ == "AsyncCollectiveTensor" else value


def _dense(tensor: Any) -> Raw:
    dtype, shape = str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)
    on_host = tensor.is_cpu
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
    """Raise `Unreadable` if reading a dense tensor could crash."""
    if not (extent := tensor.nbytes):
        return
    storage, size = tensor.untyped_storage(), tensor.element_size()
    if not tensor.is_contiguous():
        extent = views.reach(tensor.shape, tensor.stride(), 1)[1] * size
    if tensor.storage_offset() * size + extent > storage.nbytes():  # as FSDP leaves its parameters
        raise Unreadable("its memory has been freed")
    if tensor.is_cpu and not storage.resizable():  # it is another's, as after `from_numpy`
        views.require_mapped(tensor.data_ptr(), tensor.data_ptr() + extent)


def has_memory(tensor: Any) -> bool:
    try:
        require_memory(tensor)
    except Unreadable:
        return False
    return True


def keep(tensor: Any) -> Undo | None:
    """Return what gives a dense leaf its present elements, shape and gradient back."""
    if not _can_copy(tensor):
        return None
    data, requires_grad = tensor.data, tensor.requires_grad  # as they are before `unsqueeze_`
    distinct = data[without_repeats(tensor.stride())]
    copy, size = distinct.clone(), 0 if data.is_meta else data.untyped_storage().nbytes()
    grad = tensor.grad.clone() if tensor.grad is not None and _can_copy(tensor.grad) else None

    def restore() -> None:
        if size and (storage := data.untyped_storage()).nbytes() < size:  # the test has freed it
            storage.resize_(size)
        if tensor.is_leaf and _can_copy(distinct):
            distinct.copy_(copy)
            tensor.data = data
            tensor.requires_grad_(requires_grad)
            tensor.grad = None if grad is None else grad.clone()

    return restore


def _can_copy(tensor: Any) -> bool:
    return bool(tensor.layout != torch.strided or tensor.is_meta or has_memory(tensor))


def _state(module: Any) -> Iterator[tuple[str, object]]:
    """Its weights, each followed by its gradient, and then its buffers."""
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if not (torch.nn.parameter.is_lazy(tensor) or tensor.is_meta):
            yield f".{name}", tensor
            if tensor.is_leaf and tensor.grad is not None:
                yield f".{name}.grad", tensor.grad
    for path, each in module.named_modules():
        if type(each).__module__.startswith("torch.ao.nn."):
            yield from _quantized_state(each, f"{path}." if path else "")


def _quantized_state(module: Any, prefix: str) -> Iterator[tuple[str, object]]:
    """A quantized layer keeps its weights packed, and not as parameters or buffers."""
    state: dict[str, Any] = {}
    module._save_to_state_dict(state, prefix, False)  # `state_dict` would run the user's hooks
    for name, value in state.items():
        is_seen = name.removeprefix(prefix) in (*module._parameters, *module._buffers)
        if not is_seen and isinstance(value, torch.Tensor | tuple | torch.ScriptObject):
            yield f".{name}", _opened(value)


def _opened(value: Any) -> object:
    """The recurrent layers' weights are in nested TorchScript objects."""
    if isinstance(value, torch.ScriptObject):
        return _opened(value.__getstate__()[0])  # the second item is its class's name
    return [*map(_opened, value)] if isinstance(value, list | tuple) else value
