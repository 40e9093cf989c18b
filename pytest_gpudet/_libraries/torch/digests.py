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
_ROW = 1021  # words. An odd prime, so that no regular change cancels in every row and column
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
            return _on_host(tensor, dense(tensor))
        if registry.capturing():  # no kernel runs, and ours must not enter the graph
            return ""
        kind, total = (tensor.dtype, *tensor.shape), _on_device(dense(tensor))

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


def dense(tensor: Any) -> Any:
    """Return the elements in their logical order, with no gaps."""
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def _is_lazy(tensor: Any) -> bool:
    return bool(tensor.is_conj() or tensor.is_neg())


def _on_host(tensor: Any, contiguous: Any) -> int:
    size, memory, salt = _layout(tensor.element_size(), tensor.shape)
    data = memory.from_address(contiguous.data_ptr()) if size else b""
    return xxhash.xxh3_64_intdigest(data, salt)


@functools.lru_cache(maxsize=1024)
def _layout(element_size: int, shape: Any) -> tuple[int, Any, int]:
    size = element_size * shape.numel()
    return size, ctypes.c_char * size, hash((element_size, *shape)) % 2**64


def _on_device(tensor: Any) -> Any:
    """Mix each word with its position, and sum those integers, which is exact in any order."""
    words = folded(tensor)
    mixed = torch.arange(1, 1 + len(words), device=tensor.device)
    mixed.mul_(0x5851F42D4C957F2D).add_(words).mul_(0x14057B7EF767814F)
    return mixed.bitwise_xor_(mixed >> 31).sum()


def folded(contiguous: Any) -> Any:
    """Lay a tensor's bytes out in rows of 64-bit words, and sum each row and each column.

    That reads them twice and writes almost nothing. What is left over follows the sums.
    """
    data = contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)
    if (lacking := -data.numel() % 8) or data.storage_offset() % 8:
        data = torch.cat([data, data.new_zeros(lacking)])
    words = data.view(torch.int64)
    if (count := words.numel() // _ROW) < 8:
        return words
    rows = words[: count * _ROW].view(count, _ROW)
    return torch.cat([rows.sum(0), rows.sum(1), words[count * _ROW :]])
