"""The NumPy path of gpuops beside PyTorch on one thread, and beside NumPy's own sums."""

import importlib.util
import tracemalloc
from collections.abc import Iterator

import numpy as np

import gpuops
from tests.benchmarks.row import Row, interleaved

_BESIDE = "PyTorch CPU, one thread"
_DROPOUT = "NumPy dropout, 8M float32"
_LSTM = "NumPy LSTM, forward and backward"


def rows() -> Iterator[Row]:
    for work, target, measure in ((_DROPOUT, 0.6, _dropout), (_LSTM, 25, _lstm)):
        if importlib.util.find_spec("torch") is None:
            yield Row(work, _BESIDE, None, target, "not measured: PyTorch is not installed")
            continue
        import torch

        torch.set_num_threads(1)
        ours, theirs, remark = measure(torch)
        detail = f"{ours * 1e3:.0f} ms against {theirs * 1e3:.1f} ms{remark}"
        yield Row(work, _BESIDE, ours / theirs, target, detail)
    yield from _sum_rows()


def _sum_rows():
    rng = np.random.default_rng(0)
    x, values = np.zeros((1000, 64), "float32"), rng.standard_normal((100_000, 64), "float32")
    index = rng.integers(len(x), size=len(values))
    index_add = (
        lambda: gpuops.index_add(x, index, values),
        lambda: np.add.at(x.copy(), index, values),
    )
    cumsum = lambda: gpuops.cumsum(values), lambda: np.cumsum(values)
    for work, beside, functions, target in (
        ("NumPy index_add, 100,000 x 64 float32", "numpy.add.at", index_add, 3),
        ("NumPy cumsum, 6.4M float32", "numpy.cumsum", cumsum, 2),
    ):
        ours, theirs = interleaved(*functions, rounds=7)
        detail = f"{ours * 1e3:.0f} ms against {theirs * 1e3:.0f} ms"
        yield Row(work, beside, ours / theirs, target, detail)


def dropout_scratch(size):
    """The most bytes that dropout of `size` float32 holds besides its result."""
    x = np.ones(size, "float32")
    tracemalloc.start()
    try:
        gpuops.dropout(x)
        return tracemalloc.get_traced_memory()[1] - x.nbytes
    finally:
        tracemalloc.stop()


def _dropout(torch):
    x = np.random.default_rng(0).standard_normal(8_000_000, "float32")
    tensor = torch.from_numpy(x)
    ours, theirs = interleaved(
        lambda: gpuops.dropout(x, 0.5), lambda: torch.nn.functional.dropout(tensor, 0.5), rounds=7
    )
    small, large = (dropout_scratch(size) / 1e6 for size in (x.size // 10, x.size))
    return ours, theirs, f"; scratch {large:.1f} MB, and {small:.1f} MB at a tenth of the size"


def _lstm(torch):
    x, d_out = np.random.default_rng(0).standard_normal((2, 35, 32, 128), "float32")
    peer, net = torch.nn.LSTM(128, 128), gpuops.LSTM(128, 128)
    net.load_params(peer.state_dict())
    tensor, d_tensor = torch.tensor(x, requires_grad=True), torch.tensor(d_out)
    ours, theirs = interleaved(
        lambda: net.vjp(x)[1](d_out),
        lambda: torch.autograd.grad(peer(tensor)[0], [tensor, *peer.parameters()], d_tensor),
        rounds=7,
    )
    return ours, theirs, "; 35 steps, batch 32, 128 wide"
