"""The CUDA path of gpuops beside PyTorch and a device copy, timed with CUDA events."""

import importlib.util
from collections.abc import Iterator

import gpuops
from pytest_gpudet._devices.discovery import discover
from tests import simgpu
from tests.benchmarks.row import Row, interleaved

_UNMEASURED = "not measured on hardware"
_DROPOUT = Row("GPU dropout, 300M float32", "PyTorch", None, 1.0, _UNMEASURED)
_BANDWIDTH = Row("GPU dropout, bandwidth", "a device copy", None, 0.85, _UNMEASURED, at_least=True)
_LSTM = Row("GPU LSTM, forward and backward", "PyTorch, cuDNN, no TF32", None, 2, _UNMEASURED)
_CALLS = 5  # queued together, so that the first one's start on the host hardly counts


def rows() -> Iterator[Row]:
    if simgpu.simulated() or not discover().gpus or not importlib.util.find_spec("cupy"):
        yield from (_DROPOUT, _BANDWIDTH, _LSTM)
        return
    torch = _torch_with_cuda()
    yield from dropout_rows((10, 200, 300, 500), torch)
    yield lstm_row(100, 64, 512, torch)


def dropout_rows(shape, torch, device="cuda", rounds=10):
    """`device` is PyTorch's."""
    import cupy

    x, y = cupy.ones(shape, "float32"), cupy.empty(shape, "float32")
    functions = [lambda: gpuops.dropout(x, 0.5), lambda: y.data.copy_from_async(x.data, x.nbytes)]
    if torch:
        tensor = torch.ones(shape, device=device)
        functions.append(lambda: torch.nn.functional.dropout(tensor, 0.5))
    ours, copy, *theirs = _times(functions, rounds)
    yield _beside_torch(_DROPOUT, ours, *theirs)
    speeds = (2 * x.nbytes / seconds / 1e9 for seconds in (ours, copy))
    detail = "{:.0f} GB/s against {:.0f} GB/s".format(*speeds)
    yield _BANDWIDTH._replace(ratio=copy / ours, detail=detail)


def lstm_row(steps, batch, width, torch, device="cuda", rounds=10):
    import cupy

    net = gpuops.LSTM(width, width, num_layers=2, device=cupy.cuda.Device())
    x = gpuops.dropout(cupy.ones((steps, batch, width), "float32"))
    functions = [lambda: net.vjp(x)[1](x)]
    if torch:
        peer = torch.nn.LSTM(width, width, num_layers=2, device=device)
        tensor = torch.tensor(x.get(), device=device, requires_grad=True)
        inputs = [tensor, *peer.parameters()]
        functions.append(lambda: torch.autograd.grad(peer(tensor)[0], inputs, tensor.detach()))
    row = _beside_torch(_LSTM, *_times(functions, rounds))
    return row._replace(detail=f"{row.detail}; {steps} steps, batch {batch}, 2 layers of {width}")


def _torch_with_cuda():
    if not importlib.util.find_spec("torch"):
        return None
    import torch

    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    return torch if torch.cuda.is_available() else None


def _beside_torch(row, ours, theirs=None):
    if theirs is None:
        return row._replace(detail=f"{ours * 1e3:.2f} ms; PyTorch with CUDA is not installed")
    detail = f"{ours * 1e3:.2f} ms against {theirs * 1e3:.2f} ms"
    return row._replace(ratio=ours / theirs, detail=detail)


def _times(functions, rounds):
    """Seconds a call. CuPy and PyTorch share the default stream, so these events time both."""
    import cupy

    origin = cupy.cuda.Event()
    origin.record()

    def clock():
        now = cupy.cuda.Event()
        now.record()
        now.synchronize()
        return cupy.cuda.get_elapsed_time(origin, now) / 1e3

    def several(function):
        def call():
            for _ in range(_CALLS):
                function()

        return call

    times = interleaved(*map(several, functions), rounds=rounds, clock=clock)
    return [seconds / _CALLS for seconds in times]
