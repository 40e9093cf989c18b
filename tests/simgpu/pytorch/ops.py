"""Ops on "cuda": the CPU's kernels, queued on the current stream."""

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ..build import build_native
from ..errors import Status
from ..machine import Fault, machine
from ..memory import HOST
from . import bindings, memory, tensors
from .calls import cuda_call, device_guard
from .streams import current_stream

_current_device = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: machine.current.device)
_libraries: list[Any] = []  # a kernel is registered for as long as its library lives
_plain_empty, _plain_lstm = torch.empty, torch._VF.lstm


@contextmanager
def _unseen() -> Iterator[None]:
    """What the stand-in does for itself is no op of the user's."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


def _kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """It runs on the device of its tensors, whichever is current, as under a device guard."""

    def guarded(*args: Any, **kwargs: Any) -> Any:
        given = (x for x in tree_leaves(args) if isinstance(x, torch.Tensor))
        devices = [kwargs.get("device"), *(each.device for each in given)]
        device = next((x for x in devices if x is not None and x.type == "cuda"), None)
        with device_guard(_index(device)):
            return function(*args, **kwargs)

    return cuda_call(_unseen()(guarded))


@contextmanager
def _drawing_from(generator: torch.Generator) -> Iterator[None]:
    saved = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(saved)


def _queue(work: Callable[[], object]) -> None:
    device = machine.current.device

    def run() -> None:
        try:
            with _unseen():
                work()
        except IndexError as error:
            machine.faults.setdefault(device, Fault(Status.ASSERT, str(error)))

    machine.submit(current_stream(), run)


def _index(device: Any) -> int:
    return machine.current.device if device is None or device.index is None else device.index


def _empty_strided(size: Any, stride: Any, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    return tensors.new(size, stride, dtype or torch.get_default_dtype(), _index(device))


def _empty(size: Any, memory_format: Any = None, **options: Any) -> Any:
    model = _plain_empty(size, device="meta", memory_format=memory_format)
    return _empty_strided(size, model.stride(), **options)


def _resize(tensor: Any, size: Any, memory_format: Any = None) -> Any:
    if tuple(size) != tensor.shape:
        larger = _empty(size, dtype=tensor.dtype, device=tensor.device)
        tensors.as_metadata(torch.ops.aten.set_.source_Tensor, tensor, larger)
    return tensor


def _copy(target: Any, source: Any, non_blocking: bool = False) -> Any:
    pageable = not (target.is_cuda or tensors.is_pinned(target))
    into, out_of = target if pageable else tensors.on_host(target), tensors.on_host(source)
    _queue(lambda: into.copy_(out_of))
    if pageable or not (non_blocking or (target.is_cuda and source.is_cuda)):
        machine.wait("memcpy", current_stream())
    else:
        for pinned in filter(tensors.is_pinned, (target, source)):
            memory.block_at(pinned.data_ptr()).recorded.add(current_stream())
    return target


def _to_copy(x: Any, non_blocking: bool = False, **options: Any) -> Any:
    device, dtype = options.get("device") or x.device, options.get("dtype") or x.dtype
    strides = _plain_empty(x.shape, device="meta").stride()
    if device.type == "cuda" or non_blocking:
        place = _index(device) if device.type == "cuda" else HOST
        return _copy(tensors.new(x.shape, strides, dtype, place), x, non_blocking)
    return _copy(_plain_empty(x.shape, dtype=dtype), x)


def _item(tensor: Any) -> Any:
    return _to_copy(tensor, device=torch.device("cpu")).item()


def _record_stream(tensor: Any, stream: Any) -> None:
    memory.block_at(tensor.data_ptr()).recorded.add(stream.stream_id)


def _any_op(op: Any, *args: Any, **kwargs: Any) -> Any:
    if op.is_view or torch.Tag.inplace_view in op.tags:
        return tensors.as_metadata(op, *args, **kwargs)
    seeded = torch.Tag.nondeterministic_seeded in op.tags
    seed = torch.cuda.default_generators[machine.current.device].draw() if seeded else 0

    def bound() -> Callable[[], Any]:
        host_args, host_kwargs = tree_map_only(torch.Tensor, tensors.on_host, (args, kwargs))

        def run() -> Any:
            with _drawing_from(torch.Generator().manual_seed(seed)):
                return op(*host_args, **host_kwargs)

        return run

    try:
        shapes = _on_meta(op, args, kwargs)
    except (NotImplementedError, RuntimeError):  # the result's size depends on the data
        machine.wait(str(op), current_stream())
        return tree_map_only(torch.Tensor, lambda x: x.to("cuda"), bound()())
    if op._schema.is_mutable:
        written = [kwargs[each.name] for each in op._schema.arguments if each.is_out]
        for tensor, model in zip(written, tree_leaves(shapes), strict=False):
            _resize(tensor, model.shape)
        _queue(bound())
        return tuple(written) if len(written) > 1 else (written or args)[0]
    results = tree_map_only(torch.Tensor, lambda x: _empty(x.shape, dtype=x.dtype), shapes)
    targets, run = tree_leaves(tree_map_only(torch.Tensor, tensors.on_host, results)), bound()
    _queue(lambda: [a.copy_(b) for a, b in zip(targets, tree_leaves(run()), strict=True)])
    return results


def _on_meta(op: Any, args: Any, kwargs: Any) -> Any:
    def meta(x: Any) -> Any:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    args, kwargs = tree_map_only(torch.Tensor, meta, (args, kwargs))
    return op(*args, **kwargs)


def _lstm(x: Any, state: Any, weights: Any, *options: Any) -> Any:
    """Forward only."""
    if not x.is_cuda:
        return _plain_lstm(x, state, weights, *options)
    on_cpu = tree_map_only(torch.Tensor, lambda each: each.detach().cpu(), (x, state, weights))
    with _drawing_from(torch.cuda.default_generators[x.device.index].for_rnn()):
        return tuple(each.cuda() for each in _plain_lstm(*on_cpu, *options))


@functools.wraps(_plain_empty)
def _empty_or_pinned(*args: Any, pin_memory: bool = False, **kwargs: Any) -> Any:
    plain = _plain_empty(*args, **kwargs)
    return (
        _kernel(tensors.new)(plain.shape, plain.stride(), plain.dtype, HOST)
        if pin_memory
        else plain
    )


def _pin_memory(tensor: Any) -> Any:
    torch.cuda.init()
    return _empty_or_pinned(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)


def install(torch: Any) -> None:
    root = Path(torch.__file__).parent
    flags = ("-std=c++20", f"-I{root}/include", f"-L{root}/lib", "-lc10")
    ctypes.CDLL(str(build_native("torch_guard.cpp", "guard.so", *flags))).install(_current_device)
    torch._C._has_cuda = True
    torch.cuda._cudart = object()
    torch.cuda._queued_calls.clear()  # its checks of the build against the card
    torch.cuda._get_device_properties = bindings.properties
    torch.empty, torch._VF.lstm = _empty_or_pinned, _lstm
    torch.Tensor.pin_memory, torch.Tensor.is_pinned = _pin_memory, tensors.is_pinned

    _libraries.extend([torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")])
    kernels = {
        "empty.memory_format": _empty,
        "empty_strided": _empty_strided,
        "resize_": _resize,
        "copy_": _copy,
        "_to_copy": _to_copy,
        "_local_scalar_dense": _item,
        "record_stream": _record_stream,
    }
    for name, function in kernels.items():
        _libraries[0].impl(name, _kernel(function), "CUDA")
    _libraries[1].fallback(_kernel(_any_op), "CUDA")
