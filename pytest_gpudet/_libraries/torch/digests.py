"""Digests of tensors. They depend on each element's position, and wait for no device."""

import ctypes
import functools
from typing import Any, NamedTuple

import torch
import xxhash

from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.ops import resolved
from pytest_gpudet._libraries.torch.values import has_memory

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_forms: dict[object, "_Form"] = {}
_CHUNK = 2**22  # words, to bound the scratch memory on a GPU
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    **dict.fromkeys([torch.sparse_csr, torch.sparse_bsr], ("col_indices", "values")),
    **dict.fromkeys([torch.sparse_csc, torch.sparse_bsc], ("row_indices", "values")),
}


class _Form(NamedTuple):
    plain: bool = False  # an ordinary strided tensor
    readable: bool = False  # also on the host, with no conjugation or negation pending


def _form(tensor: Any) -> _Form:
    if type(tensor) not in PLAIN_TYPES:
        return _Form()
    keys = torch._C._dispatch_keys(tensor).raw_repr()  # they decide the form, and are quick to get
    if (form := _forms.get(keys)) is None:
        plain = (
            tensor.layout == torch.strided
            and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
            and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
            and not (torch._is_functional_tensor(tensor) or tensor._is_zerotensor())
        )
        form = _forms[keys] = _Form(plain, plain and tensor.is_cpu and not _is_lazy(tensor))
    return form


def is_plain(tensor: Any) -> bool:
    return _form(tensor).plain


def is_on_host(tensor: Any) -> bool:
    """Whether it is plain and on the CPU, with no conjugation or negation pending."""
    return _form(tensor).readable


def digest(tensor: Any) -> object:
    """Return a digest, or on a GPU a function that fetches it later. "" if it is unreadable."""
    plain, readable = _form(tensor)
    if plain and not has_memory(tensor):
        return ""
    if readable and tensor.is_contiguous():
        return _on_host(tensor, tensor)
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        if not plain:
            parts = _SPARSE_PARTS.get(tensor.layout) if type(tensor) in PLAIN_TYPES else None
            return _joined([digest(getattr(tensor.detach(), each)()) for each in parts or ()])
        if tensor.is_cpu:
            return _on_host(tensor, _dense(tensor))
        if registry.capturing():  # no kernel runs, and ours must not enter the graph
            return ""
        kind, total = (tensor.dtype, *tensor.shape), _on_device(_dense(tensor))

    def read() -> str:
        if total.is_cuda:
            torch.cuda.synchronize(total.device)
        return f"{kind} {int(total)}"

    return read


def position_on_gpu(generator: Any) -> tuple[int, int] | None:
    """A GPU generator's seed and offset. None in a graph capture, where it cannot be asked."""
    try:
        return generator.initial_seed(), generator.get_offset()
    except RuntimeError:
        return None


def _joined(parts: list[object]) -> object:
    if any(map(callable, parts)):
        return lambda: " ".join(str(resolved(each)) for each in parts)
    return " ".join(map(str, parts))


def _dense(tensor: Any) -> Any:
    """Return the elements in their logical order, with no gaps."""
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def _is_lazy(tensor: Any) -> bool:
    return bool(tensor.is_conj() or tensor.is_neg())


def _on_host(tensor: Any, dense: Any) -> int:
    size, memory, salt = _layout(tensor.element_size(), tensor.shape)
    return xxhash.xxh3_64_intdigest(memory.from_address(dense.data_ptr()) if size else b"", salt)


@functools.lru_cache(maxsize=1024)
def _layout(element_size: int, shape: Any) -> tuple[int, Any, int]:
    size = element_size * shape.numel()
    return size, ctypes.c_char * size, hash((element_size, *shape)) % 2**64


def _on_device(tensor: Any) -> Any:
    """Mix each word with its position, and sum those integers, which is exact in any order."""
    flat = tensor.detach().as_strided((tensor.numel(),), (1,))
    words = flat.view({1: torch.uint8, 2: torch.int16}.get(flat.element_size(), torch.int32))
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for start in range(0, len(words), _CHUNK):
        chunk = words[start : start + _CHUNK]
        mixed = torch.arange(start + 1, start + 1 + len(chunk), device=tensor.device)
        mixed.mul_(0x5851F42D4C957F2D).add_(chunk).mul_(0x14057B7EF767814F)
        total += mixed.bitwise_xor_(mixed >> 31).mul_(0x2C1B3C6D0A9B7F35).sum()
    return total
