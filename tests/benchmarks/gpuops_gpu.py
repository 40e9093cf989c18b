"""The CUDA path of gpuops beside PyTorch, CuPy and a device copy, timed with CUDA events."""

import importlib.util
from collections.abc import Iterator

import gpuops
from pytest_gpudet._devices.discovery import discover
from tests import simgpu
from tests.benchmarks.row import Row, interleaved

_UNMEASURED = "not measured on hardware"
_CUDNN = "PyTorch, cuDNN, no TF32"
_DROPOUT = Row("GPU dropout, 300M float32", "PyTorch", None, 1.0, _UNMEASURED)
_BANDWIDTH = Row("GPU dropout, bandwidth", "a device copy", None, 0.85, _UNMEASURED, at_least=True)
_SMALL_DROPOUT = Row("GPU dropout, 1,000 float32", "PyTorch", None, 1.0, _UNMEASURED)
CHANNELS = {
    dtype: Row(f"GPU dropout of channels, 300M {dtype}", "dropout2d", None, 1.0, _UNMEASURED)
    for dtype in ("float32", "float16")
}
LSTMS = {  # by steps, batch and width
    (100, 64, 512): Row("GPU LSTM, forward and backward", _CUDNN, None, 2, _UNMEASURED),
    (35, 32, 128): Row("GPU LSTM, small", _CUDNN, None, 1.0, _UNMEASURED),
    (100, 256, 1024): Row("GPU LSTM, large", _CUDNN, None, 2, _UNMEASURED),
}
_INDEX_ADD = Row("GPU index_add, 1M x 64 float32", "cupy.add.at", None, 2.5, _UNMEASURED)
_CUMSUM = Row("GPU cumsum, 100M float32", "cupy.cumsum", None, 2, _UNMEASURED)
_IMAGES = (10, 200, 300, 500)
_CALLS = 5  # queued together, so that the first one's start on the host hardly counts


def rows() -> Iterator[Row]:
    if simgpu.simulated() or not discover().gpus or not importlib.util.find_spec("cupy"):
        yield from (_DROPOUT, _BANDWIDTH, *CHANNELS.values(), _SMALL_DROPOUT, *LSTMS.values())
        yield from (_INDEX_ADD, _CUMSUM)
        return
    torch = _torch_with_cuda()
    yield from dropout_rows(_IMAGES, torch)
    for dtype in CHANNELS:
        yield channels_row(_IMAGES, dtype, torch)
    yield small_dropout_row(torch)
    for sizes, row in LSTMS.items():
        yield lstm_row(row, *sizes, torch)
    yield index_add_row(1_000_000, 64, 10_000)
    yield cumsum_row(100_000_000)


def dropout_rows(shape, torch, device="cuda", rounds=10):
    """`device` is PyTorch's."""
    import cupy

    x, y = cupy.ones(shape, "float32"), cupy.empty(shape, "float32")
    functions = [lambda: gpuops.dropout(x, 0.5), lambda: y.data.copy_from_async(x.data, x.nbytes)]
    if torch:
        tensor = torch.ones(shape, device=device)
        functions.append(lambda: torch.nn.functional.dropout(tensor, 0.5))
    ours, copy, *theirs = _times(functions, rounds)
    yield _beside(_DROPOUT, ours, *theirs)
    speeds = (2 * x.nbytes / seconds / 1e9 for seconds in (ours, copy))
    detail = "{:.0f} GB/s against {:.0f} GB/s".format(*speeds)
    yield _BANDWIDTH._replace(ratio=copy / ours, detail=detail)


def channels_row(shape, dtype, torch, device="cuda", rounds=10):
    import cupy

    x = cupy.ones(shape, dtype)
    functions = [lambda: gpuops.dropout(x, 0.5, axes=(2, 3))]
    if torch:
        tensor = torch.ones(shape, dtype=getattr(torch, dtype), device=device)
        functions.append(lambda: torch.nn.functional.dropout2d(tensor, 0.5))
    return _beside(CHANNELS[dtype], *_times(functions, rounds))


def small_dropout_row(torch, device="cuda", rounds=10):
    """Nearly all of either side's time is spent on the host."""
    row, _ = dropout_rows((1000,), torch, device, 10 * rounds)
    return row._replace(work=_SMALL_DROPOUT.work)


def lstm_row(row, steps, batch, width, torch, device="cuda", rounds=10):
    import cupy

    net = gpuops.LSTM(width, width, num_layers=2, device=cupy.cuda.Device())
    x = gpuops.dropout(cupy.ones((steps, batch, width), "float32"))
    functions = [lambda: net.vjp(x)[1](x)]
    if torch:
        peer = torch.nn.LSTM(width, width, num_layers=2, device=device)
        tensor = torch.tensor(x.get(), device=device, requires_grad=True)
        inputs = [tensor, *peer.parameters()]
        functions.append(lambda: torch.autograd.grad(peer(tensor)[0], inputs, tensor.detach()))
    row = _beside(row, *_times(functions, rounds))
    return row._replace(detail=f"{row.detail}; {steps} steps, batch {batch}, 2 layers of {width}")


def index_add_row(pairs, width, rows, rounds=10):
    import cupy

    x, values = (
        cupy.zeros((rows, width), "float32"),
        cupy.random.rand(pairs, width, dtype="float32"),
    )
    index = cupy.random.randint(rows, size=pairs)
    functions = [
        lambda: gpuops.index_add(x, index, values),
        lambda: cupy.add.at(x.copy(), index, values),
    ]
    row = _beside(_INDEX_ADD, *_times(functions, rounds))
    return row._replace(detail=f"{row.detail}; into {rows:,} rows")


def cumsum_row(size, rounds=10):
    import cupy

    x = cupy.ones(size, "float32")
    return _beside(_CUMSUM, *_times([lambda: gpuops.cumsum(x), lambda: cupy.cumsum(x)], rounds))


def _torch_with_cuda():
    if not importlib.util.find_spec("torch"):
        return None
    import torch

    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    return torch if torch.cuda.is_available() else None


def _beside(row, ours, theirs=None):
    if theirs is None:
        return row._replace(detail=f"{ours * 1e3:.3g} ms; PyTorch with CUDA is not installed")
    detail = f"{ours * 1e3:.3g} ms against {theirs * 1e3:.3g} ms"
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
