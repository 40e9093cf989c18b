"""A use of each row of the table of ops, for the emulation on a CPU and for a real GPU alike."""

import warnings
from contextlib import contextmanager, nullcontext

import torch
import torch.nn.functional as F

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._runs.scope import trial_scope

VERSION = tuple(map(int, torch.__version__.split(".")[:2]))
N = 4000


def r(*shape, dtype=None):
    return torch.randn(shape, dtype=dtype).requires_grad_()


def i(end, *shape):
    return torch.randint(end, shape)


def z(*shape):
    return torch.zeros(shape)


def attention(keys, queries=None, heads=2, dtype=None, **options):
    key, value = (r(1, heads, keys, 16, dtype=dtype) for _ in range(2))
    query = r(1, 2, queries or keys, 16, dtype=dtype)
    return F.scaled_dot_product_attention(query, key, value, **options)


def never_fused():
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return attention(200)


def ctc(steps, flat=False):
    targets = i(4, 20) + 1 if flat else i(4, 2, 12) + 1
    return F.ctc_loss(r(steps, 2, 5).log_softmax(2), targets, [steps, steps - 3], [12, 8])


def resized(mode, *shape, by=2.5, **options):
    return F.interpolate(r(1, 2, *shape), scale_factor=by, mode=mode, **options)


def sampled(*shape, corners=False):
    grid = r(1, *(2 * size for size in shape), len(shape))
    return F.grid_sample(r(1, 2, *shape), grid, align_corners=corners)


def padded(mode, dims):
    return F.pad(r(2, 4, *[6] * dims), (4,) * 2 * dims, mode)


def ties():
    return r(20, 99).detach().round()


CURES, REFUSES, MISSES = "steady", "raises", "varies"
CURED_LATELY = CURES if VERSION >= (2, 16) else REFUSES
# Sums, by what the switch does to them.
SUMS = {
    "index_add": (CURES, lambda: z(5, 8).index_add(0, i(5, N), r(N, 8))),
    "index_add_, alpha": (CURES, lambda: z(8, 5).index_add_(-1, i(5, 17), r(8, 17), alpha=0.3)),
    "index_select": (CURES, lambda: r(5, 8).index_select(0, i(5, N))),
    "index_reduce": (REFUSES, lambda: z(5, 8).index_reduce(0, i(5, N), r(N, 8), "mean")),
    "take": (REFUSES, lambda: r(9).take(i(9, 2, N))),
    "scatter_add": (CURES, lambda: z(5, 8).scatter_add(0, i(5, N, 1).expand(N, 8), r(N, 8))),
    "scatter_add, larger source": (
        CURES,
        lambda: z(3, 9).scatter_add(1, i(9, 2, N), z(3, N + 5).normal_()),
    ),
    "gather": (CURES, lambda: r(9).gather(0, i(9, N))),
    "scatter_reduce sum": (CURES, lambda: z(9).scatter_reduce(0, i(9, N), r(N), "sum")),
    "scatter_reduce mean": (CURES, lambda: z(9).scatter_reduce(0, i(9, N), r(N), "mean")),
    "scatter_reduce prod": (
        REFUSES,
        lambda: r(9).scatter_reduce(0, i(9, N), 1 + r(N) / 99, "prod"),
    ),
    "bincount": (REFUSES, lambda: torch.bincount(i(9, N), r(N).detach())),
    "embedding_bag": (REFUSES, lambda: F.embedding_bag(i(9, 200, 3), r(9, 8), mode="max")),
    "cumsum": (CURES, lambda: r(60_000).cumsum(0)),
    "cumsum_": (CURES, lambda: z(1, 60_000).normal_().cumsum_(-1)),
    "cumprod": (MISSES, lambda: (1 + r(60_000).detach() / 999).cumprod(0)),
    "logcumsumexp": (MISSES, lambda: r(60_000).detach().logcumsumexp(0)),
    "adaptive_avg_pool2d": (REFUSES, lambda: F.adaptive_avg_pool2d(r(2, 2, 15, 15), 11)),
    "adaptive_avg_pool3d": (REFUSES, lambda: F.adaptive_avg_pool3d(r(1, 2, 7, 7, 7), 5)),
    "adaptive_max_pool2d": (REFUSES, lambda: F.adaptive_max_pool2d(r(2, 2, 15, 15), 11)),
    "adaptive_max_pool3d": (MISSES, lambda: F.adaptive_max_pool3d(r(1, 2, 7, 7, 7), 5)),
    "avg_pool3d": (REFUSES, lambda: F.avg_pool3d(r(20, 30, 5, 5, 5), 3, 2)),
    "max_pool3d": (REFUSES, lambda: F.max_pool3d(r(1, 2, 7, 7, 7), 3, 1)),
    "max_pool3d, with indices": (
        CURES if VERSION >= (2, 13) else REFUSES,
        lambda: F.max_pool3d(r(1, 2, 7, 7, 7), 3, 1, return_indices=True)[0],
    ),
    "fractional_max_pool2d": (REFUSES, lambda: F.fractional_max_pool2d(r(2, 2, 15, 15), 4, 11)),
    "fractional_max_pool3d": (REFUSES, lambda: F.fractional_max_pool3d(r(1, 2, 8, 8, 8), 3, 5)),
    "linear": (REFUSES, lambda: resized("linear", 50)),
    "bilinear": (CURES, lambda: resized("bilinear", 9, 9)),
    "trilinear": (CURES if VERSION >= (2, 9) else REFUSES, lambda: resized("trilinear", 4, 4, 4)),
    "bicubic": (REFUSES, lambda: resized("bicubic", 9, 9)),
    "bilinear, antialias": (REFUSES, lambda: resized("bilinear", 20, 20, by=0.4, antialias=True)),
    "bicubic, antialias": (REFUSES, lambda: resized("bicubic", 9, 9, antialias=True)),
    "grid_sample": (REFUSES, lambda: sampled(9, 9)),
    "grid_sample, cuDNN's": (MISSES, lambda: sampled(9, 9, corners=True)),
    "grid_sample 3d": (REFUSES, lambda: sampled(4, 4, 4)),
    "reflect 1d": (REFUSES, lambda: padded("reflect", 1)),
    "reflect 2d": (CURES if VERSION >= (2, 7) else REFUSES, lambda: padded("reflect", 2)),
    "reflect 3d": (REFUSES, lambda: padded("reflect", 3)),
    "replicate 1d": (CURES, lambda: padded("replicate", 1)),
    "replicate 2d": (CURES, lambda: padded("replicate", 2)),
    "replicate 3d": (CURES, lambda: padded("replicate", 3)),
    "cross_entropy": (REFUSES, lambda: F.cross_entropy(r(64, 3, 5, 5), i(3, 64, 5, 5))),
    "cross_entropy, weights": (
        REFUSES,
        lambda: F.cross_entropy(r(64, 3, 9), i(4, 64, 9), torch.rand(3), ignore_index=3),
    ),
    "ctc_loss": (CURED_LATELY, lambda: ctc(230)),
    "ctc_loss, flat targets": (CURED_LATELY, lambda: ctc(230, flat=True)),
    "attention": (CURES, lambda: attention(200)),
    "attention, dropout": (CURES, lambda: attention(200, dropout_p=0.1, is_causal=True)),
    "attention, causal": (CURES, lambda: attention(300, 200, is_causal=True)),
    "attention, mask": (CURES, lambda: attention(200, attn_mask=torch.arange(200)[None] < 190)),
    "attention, late keys": (
        CURES,
        lambda: attention(500, attn_mask=torch.arange(500)[None] > 140),
    ),
}
if VERSION >= (2, 11):
    SUMS["embedding"] = CURES, lambda: F.embedding(i(9, 2, N), r(9, 8), padding_idx=3)


# Ops that choose a winner. Each gives it, and a test of whether it is one of the candidates.
def _written(write, shape=(N,), slots=9):
    index = i(slots, *shape)
    out = write(index, index + torch.rand(shape) / 2)
    return out, lambda: torch.equal(
        out.flatten().floor(), torch.arange(9.0).repeat(out.numel() // 9)
    )


def _assigned(index, values):
    x = z(2, 9, 3)
    x[torch.arange(2)[:, None], index, 1] = values
    return x[..., 1]


def _assigned_between(index, values):
    x = z(2, 9)
    x[:, index] = values
    return x


def _tied(choose):
    x = ties()
    values, indices = choose(x)
    return indices, lambda: torch.equal(
        x.gather(1, indices.view(-1, 1)).flatten(), values.flatten()
    )


def _drawn():
    weights, generator = torch.rand(200_000) * i(2, 200_000), torch.Generator(z().device)
    out = torch.multinomial(weights, 2000, True, generator=generator.manual_seed(0))
    shares = weights.double().cumsum(0)[out] / weights.sum()
    return out, lambda: weights[out].all() and abs(shares.mean() - 0.5) < 0.03


WINNERS = {
    "index_copy": (CURES, lambda: _written(lambda n, x: z(9).index_copy(0, n, x))),
    "x[i] = v": (CURES, lambda: _written(lambda n, x: z(9).index_put((n,), x), (2, N))),
    "x[:, i] = v": (CURES, lambda: _written(_assigned_between)),
    "x[i, j, 1] = v": (CURES, lambda: _written(_assigned)),
    "put": (REFUSES, lambda: _written(lambda n, x: z(9).put(n, x))),
    "scatter": (CURES, lambda: _written(lambda n, x: z(2, 9).scatter(1, n, x), (2, N))),
    "max_unpool2d": (
        REFUSES,
        lambda: _written(lambda n, x: torch._C._nn.max_unpool2d(x, n, [3, 3]), (1, 2, 40, 40)),
    ),
    "max_unpool3d": (
        REFUSES,
        lambda: _written(
            lambda n, x: torch._C._nn.max_unpool3d(x, n, [1, 3, 3], [1] * 3, [0] * 3),
            (1, 2, 9, 9, 9),
        ),
    ),
    "multinomial": (CURES, _drawn),
    "median": (CURED_LATELY, lambda: _tied(lambda x: x.median(1))),
    "nanmedian": (CURED_LATELY, lambda: _tied(lambda x: x.nanmedian(-1, keepdim=True))),
}
if VERSION < (2, 10):
    WINNERS["kthvalue"] = REFUSES, lambda: _tied(lambda x: x.kthvalue(50, 1))

# Uses that come near to a row, and keep their bits.
STEADY = {
    "unique indices": (CURES, lambda: r(N, 2).index_add(0, torch.randperm(N), r(N, 2), alpha=0.3)),
    "unique writes": (CURES, lambda: r(N).index_put((torch.randperm(N),), r(N))),
    "two terms": (CURES, lambda: z(N).scatter_add(0, torch.arange(2 * N) // 2, r(2 * N))),
    "16 indices": (CURES, lambda: z(2, 99).index_add(0, i(2, 16), r(16, 99))),
    "integers": (CURES, lambda: z(9).long().scatter_add(0, i(9, N), i(99, N))),
    "counts in floats": (CURES, lambda: z(9).index_add(0, i(9, N), torch.ones(N))),
    "one value written": (CURES, lambda: z(9).scatter(0, i(9, N), 0.3)),
    "a mask": (CURES, lambda: z(9).index_put((z(9) == 0,), r(9))),
    "accumulate": (CURES, lambda: z(9).index_put((i(9, 99),), r(99), accumulate=True)),
    "amax": (CURES, lambda: z(9).scatter_reduce(0, i(9, N), r(N), "amax")),
    "few ids": (CURES, lambda: F.embedding(i(9, 3072), r(9, 8))),
    "many rows": (CURES, lambda: F.embedding(i(9, N), r(2000, 8))),
    "bag of sums": (CURES, lambda: F.embedding_bag(i(9, 200, 3), r(9, 8), mode="sum")),
    "short scan": (CURES, lambda: r(2000).cumsum(0)),
    "scan of rows": (CURES, lambda: r(2, 20_000).cumsum(1)),
    "scan of integers": (CURES, lambda: i(9, 60_000).cumsum(0)),
    "histc": (REFUSES, lambda: torch.histc(r(N).detach(), 9)),
    "median with no ties": (CURED_LATELY, lambda: r(5, 99).median(1)),
    "even pooling": (REFUSES, lambda: F.adaptive_avg_pool2d(r(2, 2, 12, 12), 4)),
    "narrow reflection": (REFUSES, lambda: F.pad(r(2, 4, 30), (3, 3), "reflect")),
    "shrinking": (CURES, lambda: resized("bilinear", 20, 20, by=0.4)),
    "loss of two images": (REFUSES, lambda: F.cross_entropy(r(2, 3, 5, 5), i(3, 2, 5, 5))),
    "loss of rows": (CURES, lambda: F.cross_entropy(r(64, 3), i(3, 64))),
    "short ctc_loss": (CURED_LATELY, lambda: ctc(40)),
    "attention, never fused": (CURES, never_fused),
    "short attention with dropout": (CURES, lambda: attention(128, dropout_p=0.1)),
    "short attention": (CURES, lambda: attention(64)),
    "attention in float64": (CURES, lambda: attention(300, dtype=torch.float64)),
}
_grouped = CURES, lambda: attention(200, heads=1, enable_gqa=True)
(SUMS if VERSION >= (2, 14) else STEADY)["attention, grouped"] = _grouped


def outputs(use):
    """Run a use forward and backward, and return its results and the gradients of its inputs."""
    torch.manual_seed(0)
    result = use()
    results = list(result) if isinstance(result, tuple) else [result]
    if callable(results[-1]):
        assert results.pop()(), "the winner was no candidate"
    gradients = []
    if results[0].requires_grad:
        leaves = _leaves(results[0].grad_fn)
        gradients = torch.autograd.grad(results[0], leaves, torch.randn_like(results[0]))
    return [each.detach() for each in (*results, *gradients)]


def _leaves(node):
    nodes = [node]
    for each in nodes:
        nodes += [x for x, _ in dict.fromkeys(each.next_functions) if x and x not in nodes]
    return [each.variable for each in nodes if hasattr(each, "variable")]


def emulated(number):
    return trial_scope(Conditions(0, atomics=number))


def runs(use, context=lambda number: nullcontext(), count=6):
    found = []
    for number in range(count):
        with context(number), warnings.catch_warnings(action="ignore"):
            found.append(outputs(use))
    return found


def same(one, other):
    return all(map(torch.equal, one, other))


def varies(results):
    return not all(same(results[0], each) for each in results[1:])


@contextmanager
def switch(**options):
    """Through the C function, since the public one imports Inductor."""
    torch._C._set_deterministic_algorithms(True, **options)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


def under_switch(use, context, count=6):
    """Return what `torch.use_deterministic_algorithms(True)` does to a use."""
    try:
        with switch():
            return MISSES if varies(runs(use, context, count)) else CURES
    except RuntimeError as error:
        if "does not have a deterministic implementation" not in str(error):
            raise
        return REFUSES
