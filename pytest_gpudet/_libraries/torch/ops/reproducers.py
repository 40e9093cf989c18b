"""Turn one call of an op into a script that needs only PyTorch, and a file of raw bytes."""

import ctypes
import math
import os
import sys
from operator import attrgetter
from typing import Any

import torch

from pytest_gpudet._libraries.ops import Reproducer
from pytest_gpudet._libraries.torch.digests import is_plain
from pytest_gpudet._libraries.torch.ops.calls import Call
from pytest_gpudet._libraries.torch.ops.copies import on_copies

_MOST_BYTES = 2**30
_SCRIPT = '''\
"""Run {op} again and again on equal inputs. The exit status is 1 if its bits vary.

Extracted under PyTorch {version}. inputs.bin holds the raw bytes of the arguments.
"""

import {imports}
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

DEVICE = {device}
{settings}


def memory(start, end, device=DEVICE):
    data = bytearray(Path(__file__).with_name("inputs.bin").read_bytes()[start:end] or b"\\0")
    return torch.frombuffer(data, dtype=torch.uint8).to(device, copy=True).untyped_storage()


def tensor(storage, dtype, shape, strides, offset):
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def outputs():
{body}


def bits():
    torch.manual_seed(0)
    found = (x.to_dense().cpu() for x in tree_leaves(outputs()) if isinstance(x, torch.Tensor))
    return [x.new_empty(x.numel()).copy_(x.flatten()).view(torch.uint8) for x in found]


try:
    first, deadline = bits(), time.monotonic() + 10
    for run in range(2, 201):
        if not all(map(torch.equal, first, bits())):
            print(f"It varies on {{DEVICE}}: run {{run}} differs from run 1.")
            sys.exit(1)
        if time.monotonic() > deadline:
            break
    print(f"{{run}} runs agree on {{DEVICE}}.")
except Exception:
    traceback.print_exc()
    sys.exit(2)
'''
# CUDA has no such op, but its own kernels behind the same function.
_CPU_ATTENTION = "aten._scaled_dot_product_flash_attention_for_cpu_backward"
_ATTENTION = [
    "inputs = [x.requires_grad_() for x in (query, key, value)]",
    "out = torch.nn.functional.scaled_dot_product_attention(",
    "    *inputs, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=True",
    ")",
    "return torch.autograd.grad(out, inputs, grad_out)",
]
_FLAGS = (
    *("cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "mkldnn.enabled"),
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
)
_OLD_PRECISION = "cudnn.allow_tf32", "cuda.matmul.allow_tf32"
_NEW_PRECISION = tuple(
    f"{each}.fp32_precision" for each in ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul")
)
_PARTS = {
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


class _Obstacle(Exception):
    """The call cannot be written as a script. The message says why."""


def reproducer(call: Call) -> Reproducer:
    """Return the script for a call that has yet to run."""
    try:
        with torch._C._DisableTorchDispatch(), torch.no_grad():
            return _reproducer(call)
    except _Obstacle as obstacle:
        return Reproducer(obstacle=str(obstacle))


def _reproducer(call: Call) -> Reproducer:
    kind, namespace = call.kind, call.kind.name.partition(".")[0]
    if namespace == "triton" or not (kind.is_aten or namespace in sys.modules):
        raise _Obstacle("the op is not one of PyTorch's, nor of a package that can be imported")
    if call.emulated and kind.name == "aten.bmm":
        raise _Obstacle("on CUDA this product is a part of fused attention, and no op of its own")
    device = next((str(each.device) for each in call.tensors if not each.is_cpu), "cpu")
    inputs, copy = _Inputs(device), on_copies(call)
    names = [name for name, _ in kind.parameters]
    given = dict(zip(names, copy.args, strict=False)) | copy.kwargs
    if kind.name == _CPU_ATTENTION:
        given, run = dict(kind.parameters) | given, _ATTENTION
        del given["out"], given["logsumexp"]
    else:
        run = _invocation(call, names[: len(copy.args)], list(copy.kwargs))
    lines = [f"{_variable(name)} = {inputs.expression(value)}" for name, value in given.items()]
    script = _SCRIPT.format(
        op=kind.name,
        version=torch.__version__,
        imports=", ".join(["os", "sys", "time", "traceback", *[namespace] * (not kind.is_aten)]),
        device='"cuda" if torch.cuda.is_available() else "cpu"' if call.emulated else repr(device),
        settings="\n".join(_settings()),
        body="\n".join(f"    {line}" for line in (*inputs.lines(), *lines, *run)),
    )
    return Reproducer(script, inputs.data())


def _invocation(call: Call, positional: list[str], keywords: list[str]) -> list[str]:
    """Return the lines that call the op, and return what it has computed."""
    kind = call.kind
    arguments = [*map(_variable, positional), *(f"{x}={_variable(x)}" for x in keywords)]
    lines = [f"result = torch.ops.{kind.name}({', '.join(arguments)})"]
    if kind.scratch:
        lines.append(f"result = [x for n, x in enumerate(result) if n not in {set(kind.scratch)}]")
    written = (_variable(name) for _, name in kind.writes or () if name in positional + keywords)
    return [*lines, f"return {', '.join(['result', *written])}"]


def _variable(name: str) -> str:
    return f"{name}_" if name in ("from", "tensor", "memory", "result", "lambda") else name


def _settings() -> list[str]:
    def assignments(names: tuple[str, ...]) -> list[str]:
        return [f"torch.backends.{x} = {attrgetter(x)(torch.backends)!r}" for x in names]

    try:
        precision = assignments(_OLD_PRECISION)
    except RuntimeError:  # they cannot be read once the newer flags are set
        precision = assignments(_NEW_PRECISION)
    lines = [f"torch.set_num_threads({torch.get_num_threads()})", *assignments(_FLAGS), *precision]
    if torch.are_deterministic_algorithms_enabled():
        warns = torch.is_deterministic_algorithms_warn_only_enabled()
        lines.append(f"torch.use_deterministic_algorithms(True, warn_only={warns})")
    if workspace := os.environ.get("CUBLAS_WORKSPACE_CONFIG"):
        lines.append(f'os.environ["CUBLAS_WORKSPACE_CONFIG"] = {workspace!r}')
    return lines


class _Inputs:
    """Writes arguments as expressions, and collects the memory of their tensors."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._memories: dict[Any, Any] = {}  # by storage: a copy of what the op can read, as bytes

    def expression(self, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            return self._dense(value) if value.layout == torch.strided else self._sparse(value)
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self.expression, value))}]"
        if isinstance(value, torch.Generator):
            return "None"
        if isinstance(value, torch.device):
            return "DEVICE" if str(value) == self._device else repr(str(value))
        if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
            return f"{type(value).__name__}({str(value)!r})"
        if value is None or isinstance(value, int | float | str):
            return repr(value)
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return str(value)
        raise _Obstacle(f"an argument is a {type(value).__name__}")

    def _sparse(self, tensor: Any) -> str:
        if tensor.layout == torch.sparse_coo:
            parts = self.expression([tensor._indices(), tensor._values()])
            options = f"is_coalesced={tensor.is_coalesced()}"
            return f"torch.sparse_coo_tensor(*{parts}, {list(tensor.shape)}, {options})"
        if tensor.layout not in _PARTS:
            raise _Obstacle(f"a tensor has the layout {tensor.layout}")
        parts = self.expression([getattr(tensor, name)() for name in _PARTS[tensor.layout]])
        options = f"layout={tensor.layout}"
        return f"torch.sparse_compressed_tensor(*{parts}, {list(tensor.shape)}, {options})"

    def _dense(self, tensor: Any) -> str:
        if not is_plain(tensor):
            raise _Obstacle(f"an argument is a {type(tensor).__name__} with no memory of its own")
        if (storage := tensor.untyped_storage()) not in self._memories:
            if sum(each.nbytes() for each in (*self._memories, storage)) > _MOST_BYTES:
                raise _Obstacle("its inputs take more than 1 GiB")
            self._memories[storage] = torch.zeros(storage.nbytes(), dtype=torch.uint8, device="cpu")
        # Only its own elements are copied. The gaps between them may hold any of the user's data.
        strides, offset = tensor.stride(), tensor.storage_offset()
        core = [size if strides[n] else min(size, 1) for n, size in enumerate(tensor.shape)]
        twin = torch.empty(0, dtype=tensor.dtype, device="cpu")
        twin.set_(self._memories[storage].untyped_storage(), offset, core, strides)
        twin.copy_(tensor.as_strided(core, strides))
        name = f"memory{list(self._memories).index(storage)}"
        return f"tensor({name}, {tensor.dtype}, {list(tensor.shape)}, {list(strides)}, {offset})"

    def lines(self) -> list[str]:
        lines, start = [], 0
        for number, (storage, memory) in enumerate(self._memories.items()):
            device = "" if str(storage.device) == self._device else f", {str(storage.device)!r}"
            lines.append(f"memory{number} = memory({start}, {start + len(memory)}{device})")
            start += len(memory)
        return lines

    def data(self) -> bytes:
        return b"".join(ctypes.string_at(x.data_ptr(), len(x)) for x in self._memories.values())
