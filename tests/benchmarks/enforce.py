"""Each op that `gpuops.torch.enforce()` replaces beside PyTorch's own, forward and backward."""

import time
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from statistics import median

from tests.benchmarks.row import Row

_ROUNDS, _SECONDS = 7, 0.01  # at least, for each side of a round


def uses(torch, large):
    """Return each op as a function that makes the call to time."""
    F = torch.nn.functional
    n, c, side, count = (8, 32, 96, 1_000_000) if large else (4, 8, 32, 10_000)
    line, image, volume = (n, c, side * side), (n, c, side, side), (n, c // 2, *[side // 3] * 3)

    def r(*shape):
        return torch.randn(shape, requires_grad=True)

    def i(end, *shape):
        return torch.randint(end, shape)

    def resize(shape, mode, by=2, **options):
        return partial(F.interpolate, r(*shape), scale_factor=by, mode=mode, **options)

    def sample(shape, mode="bilinear", padding="zeros"):
        grid = (torch.rand(n, *shape[2:], len(shape) - 2) * 2.2 - 1.1).requires_grad_()
        return partial(F.grid_sample, r(*shape), grid, mode, padding, False)

    def pad(shape, mode):
        return partial(torch._C._nn.pad, r(*shape), [3] * 2 * (len(shape) - 2), mode)

    def unpool(shape, pool, op):
        pooled, indices = pool(torch.randn(shape), 2, return_indices=True)
        return partial(op, pooled.requires_grad_(), indices, 2)

    def reduced(how):
        rows = count // 16
        return partial(r(rows // 9, 16).index_reduce, 0, i(rows // 9, rows), r(rows, 16), how)

    def ctc():
        steps, letters = 4 * side, side // 2
        arguments = i(28, 2 * n, letters) + 1, [steps] * 2 * n, [letters] * 2 * n
        return partial(F.ctc_loss, r(steps, 2 * n, 29).log_softmax(2), *arguments)

    def sparse(layout):
        matrix = F.dropout(torch.randn(side * 10, side * 10), 0.95).to_sparse(layout=layout)
        return partial(torch.sparse.mm, matrix, r(side * 10, 2 * c))

    rows = count // 500, 500
    return {
        "adaptive_avg_pool2d": lambda: partial(F.adaptive_avg_pool2d, r(*image), 7),
        "adaptive_avg_pool3d": lambda: partial(F.adaptive_avg_pool3d, r(*volume), 7),
        "avg_pool3d": lambda: partial(F.avg_pool3d, r(*volume), 3, 2),
        "adaptive_max_pool2d": lambda: partial(F.adaptive_max_pool2d, r(*image), 7),
        "adaptive_max_pool3d": lambda: partial(F.adaptive_max_pool3d, r(*volume), 7),
        "max_pool3d": lambda: partial(F.max_pool3d, r(*volume), 3, 2),
        "fractional_max_pool2d": lambda: partial(F.fractional_max_pool2d, r(*image), 3, side // 2),
        "fractional_max_pool3d": lambda: partial(F.fractional_max_pool3d, r(*volume), 2, side // 6),
        "max_unpool2d": lambda: unpool(image, F.max_pool2d, F.max_unpool2d),
        "max_unpool3d": lambda: unpool(volume, F.max_pool3d, F.max_unpool3d),
        "interpolate, linear": lambda: resize(line, "linear"),
        "interpolate, bilinear": lambda: resize(image, "bilinear"),
        "interpolate, trilinear": lambda: resize(volume, "trilinear", 1.5),
        "interpolate, bicubic": lambda: resize(image, "bicubic", 1.5),
        "interpolate, bilinear, antialias": lambda: resize(image, "bilinear", 0.4, antialias=True),
        "interpolate, bicubic, antialias": lambda: resize(image, "bicubic", 0.4, antialias=True),
        "grid_sample": lambda: sample(image),
        "grid_sample, 3 channels": lambda: sample((n, 3, side, side)),
        "grid_sample, reflection": lambda: sample(image, padding="reflection"),
        "grid_sample, nearest": lambda: sample(image, "nearest"),
        "grid_sample, bicubic": lambda: sample(image, "bicubic", "border"),
        "grid_sample 3d": lambda: sample(volume),
        "pad, reflect 1d": lambda: pad(line, "reflect"),
        "pad, reflect 2d": lambda: pad(image, "reflect"),
        "pad, reflect 3d": lambda: pad(volume, "reflect"),
        "pad, replicate 2d": lambda: pad(image, "replicate"),
        "put": lambda: partial(r(count).put, i(count, count), r(count)),
        "put, accumulate": lambda: partial(r(99).put, i(99, count), r(count), True),
        "take": lambda: partial(r(count).take, i(count, count)),
        "index_reduce, mean": lambda: reduced("mean"),
        "index_reduce, amax": lambda: reduced("amax"),
        "index_reduce, prod": lambda: reduced("prod"),
        "scatter_reduce, prod": lambda: partial(
            r(count // 9).scatter_reduce, 0, i(count // 9, count), r(count), "prod"
        ),
        "embedding_bag, max": lambda: partial(
            F.embedding_bag, i(999, count // 100, 8), r(999, 32), mode="max"
        ),
        "bincount": lambda: partial(torch.bincount, i(99, count), torch.randn(count)),
        "histc": lambda: partial(torch.histc, torch.randn(count), 50),
        "cumprod": lambda: partial(torch.cumprod, 1 + r(count) / 9999, 0),
        "logcumsumexp": lambda: partial(torch.logcumsumexp, r(count // 4), 0),
        "median": lambda: partial(torch.median, r(*rows), 1),
        "nanmedian": lambda: partial(torch.nanmedian, r(*rows), 1),
        "nll_loss, images": lambda: partial(F.nll_loss, r(*image), i(c, n, side, side)),
        "ctc_loss": ctc,
        "sparse COO @ dense": lambda: sparse(torch.sparse_coo),
        "sparse CSR @ dense": lambda: sparse(torch.sparse_csr),
    }


def _with_backward(torch, call):
    out = call()
    if not (out[0] if isinstance(out, tuple) else out).requires_grad:
        return call
    given = (getattr(call.func, "__self__", None), *call.args)
    inputs = [x for x in given if isinstance(x, torch.Tensor) and x.requires_grad]
    gradient = torch.randn_like(out[0] if isinstance(out, tuple) else out)

    def step():
        out = call()
        return torch.autograd.grad(out[0] if isinstance(out, tuple) else out, inputs, gradient)

    return step


def _compared(step, ours, theirs, clock, rounds=_ROUNDS):
    """Return the ratio of the times of `step` within two contexts, and both times."""

    def seconds(context, count):
        with context():
            step()
            start = clock()
            for _ in range(count):
                step()
            return (clock() - start) / count

    count = 1 + int(_SECONDS / max(seconds(theirs, 1), 1e-6))
    pairs = [(seconds(ours, count), seconds(theirs, count)) for _ in range(rounds)]
    detail = ", ".join(f"{1000 * median(each):.3g} ms" for each in zip(*pairs, strict=True))
    return median(a / b for a, b in pairs), detail


def op_rows(device, clock, only="") -> Iterator[Row]:
    import torch

    from gpuops.torch import enforce

    for size in "small", "large":
        for name, make in uses(torch, size == "large").items():
            if only in name:
                with warnings.catch_warnings(action="ignore"):
                    with torch.device(device):
                        step = _with_backward(torch, make())
                    ratio, detail = _compared(step, enforce, nullcontext, clock)
                yield Row(f"{name}, {size}", f"PyTorch's, on {device}", ratio, 3, detail)


def rows(root) -> Iterator[Row]:
    other = "a step with no replaced op"
    if not find_spec("torch"):
        yield Row(other, "", None, 1.02, "needs PyTorch")
        return
    import torch

    from gpuops.torch import enforce
    from tests.atomics.uses import switch

    torch.set_num_threads(1)
    yield from op_rows("cpu", time.process_time)
    model, batch = torch.nn.TransformerEncoderLayer(32, 4, 64), torch.randn(16, 4, 32)

    def step():
        model(batch).square().mean().backward()

    ratio, detail = _compared(step, enforce, switch, time.process_time, rounds=101)
    yield Row(other, "deterministic mode alone", ratio, 1.02, detail)
