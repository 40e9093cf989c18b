"""Random uses of each op that `enforce` replaces, for the CPU and for a real GPU alike.

A case takes a `Draw`, and returns a function and the tensors to call it on.
"""

import random
from functools import partial

import torch
import torch.nn.functional as F

CASES = {}


class Draw(random.Random):
    """Seeded choices of sizes and options, and tensors in any layout."""

    def __init__(self, seed, dtype=torch.float64, device="cpu"):
        super().__init__(seed)
        self.dtype, self.device = dtype, device
        torch.manual_seed(seed)

    def flag(self):
        return self.random() < 0.5

    def sizes(self, count, low=1, high=6):
        return [self.randint(low, high) for _ in range(count)]

    def planes(self, unbatched=True):
        """The dimensions before the spatial ones. The batch may be empty."""
        batch = [] if unbatched and self.random() < 0.2 else [self.choice([0, *[1, 2, 3] * 4])]
        return [*batch, self.randint(1, 3)]

    def floats(self, *shape):
        x = torch.randn(shape, dtype=torch.complex128 if self.dtype.is_complex else torch.float64)
        x = (x if self.dtype.is_floating_point or self.dtype.is_complex else 2 * x).to(self.dtype)
        return self.laid_out(x.to(self.device))

    def indices(self, end, *shape):
        return self.laid_out(torch.randint(end, shape).to(self.device))

    def laid_out(self, x):
        kind = self.choice(["plain", "plain", "channels last", "permuted", "spaced"])
        if kind == "spaced":
            return torch.stack([x, x], -1)[..., 1]
        order = list(range(x.dim()))
        if kind == "permuted":
            self.shuffle(order)
        elif kind == "channels last" and x.dim() > 3:
            order.append(order.pop(1))
        return x.permute(order).contiguous().permute([order.index(n) for n in range(x.dim())])


def case(*variants):
    def register(make):
        for each in variants or [()]:
            each = each if isinstance(each, tuple) else (each,)
            CASES[" ".join([make.__name__, *map(str, each)])] = lambda d, each=each: make(d, *each)

    return register


@case(*((kind, dims) for kind in ("avg", "max") for dims in (1, 2, 3)))
def adaptive_pool(d, kind, dims):
    pool = getattr(F, f"adaptive_{kind}_pool{dims}d")
    return partial(pool, output_size=d.sizes(dims)), d.floats(*d.planes(), *d.sizes(dims))


@case("avg", "max")
def pool3d(d, kind):
    kernel = d.sizes(3, 1, 3)
    options = {"stride": d.choice([None, d.randint(1, 3), d.sizes(3, 1, 4)]), "ceil_mode": d.flag()}
    options["padding"] = [d.randint(0, each // 2) for each in kernel]
    if kind == "avg":
        options |= {"count_include_pad": d.flag(), "divisor_override": d.choice([None, None, 5])}
    else:
        options |= {"dilation": d.randint(1, 2), "return_indices": d.flag()}
    pool = partial(getattr(F, f"{kind}_pool3d"), kernel_size=kernel, **options)
    return pool, d.floats(*d.planes(unbatched=kind == "avg"), *d.sizes(3, 5, 6))


@case(2, 3)
def fractional_max_pool(d, dims):
    planes = d.planes(unbatched=False)
    samples = torch.rand(*planes, dims).to(d.device, d.dtype)
    pool = getattr(F, f"fractional_max_pool{dims}d")
    options = {"kernel_size": d.sizes(dims, 1, 3), "output_size": d.sizes(dims, 1, 3)}
    return partial(pool, **options, _random_samples=samples), d.floats(*planes, *[6] * dims)


@case(1, 2, 3)
def max_unpool(d, dims):
    x = d.floats(*d.planes(), *(2 * each for each in d.sizes(dims, 1, 2)))
    pool, unpool = (getattr(F, f"max_{each}{dims}d") for each in ("pool", "unpool"))
    pooled, indices = pool(x.contiguous(), 2, return_indices=True)
    return partial(unpool, indices=indices, kernel_size=2), d.laid_out(pooled)


@case("linear", "bilinear", "trilinear", "bicubic", ("bilinear", "aa"), ("bicubic", "aa"))
def interpolate(d, mode, antialias=""):
    dims = {"linear": 1, "trilinear": 3}.get(mode, 2)
    shape = d.sizes(dims, 1, 21 // dims)
    options = {"mode": mode, "align_corners": d.flag(), "antialias": bool(antialias)}
    if d.flag():
        options["size"] = d.sizes(dims, 1, 21 // dims)
    else:
        scales = [max(d.choice([0.3, 0.5, 0.75, 1, 1.7, 2]), 1.01 / each) for each in shape]
        options["scale_factor"] = [
            1.0 if old == 1 else x for old, x in zip(shape, scales, strict=True)
        ]
    return partial(F.interpolate, **options), d.floats(*d.planes(unbatched=False), *shape)


@case(("bilinear", 2), ("nearest", 2), ("bicubic", 2), ("bilinear", 3), ("nearest", 3))
def grid_sample(d, mode, dims):
    planes, padding = d.planes(unbatched=False), d.choice(["zeros", "border", "reflection"])
    sample = partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=d.flag())
    grid = d.floats(planes[0], *d.sizes(dims, 1, 3), dims) * d.choice([0.5, 1, 4])
    return sample, d.floats(*planes, *d.sizes(dims, 1, 5)), grid


@case(*((mode, dims) for mode in ("reflect", "replicate") for dims in (1, 2, 3)))
def pad(d, mode, dims):
    shape = d.sizes(dims, 1, 5)
    widths = [d.randint(-(size > 2), size - 1) for size in shape[::-1] for _ in range(2)]
    # Not through torch.nn.functional, which has its own cure for "replicate" on CUDA.
    return (lambda x: torch._C._nn.pad(x, widths, mode)), d.floats(*d.planes(), *shape)


def _form(d, name, *args, **options):
    """Return a function that calls a method, or its in-place form on a copy."""
    if d.flag():
        return lambda x, source: getattr(x, name)(*args, source, **options)
    return lambda x, source: getattr(x.clone(), f"{name}_")(*args, source, **options)


@case("put", "accumulate")
def put(d, how):
    x, shape = d.floats(*d.sizes(d.randint(0, 3), 1, 3)), d.sizes(d.randint(0, 2), 0, 4)
    index = d.indices(2 * x.numel(), *shape) - x.numel()
    if how == "put":  # PyTorch's gradient is wrong for a value that is overwritten
        index = torch.randperm(x.numel())[: d.randint(0, 4)].to(d.device)
    return _form(d, "put", index, accumulate=how != "put"), x, d.floats(*index.shape)


@case()
def take(d):
    x = d.floats(*d.sizes(d.randint(0, 3), 1, 3))
    return partial(torch.take, index=d.indices(x.numel(), *d.sizes(2, 0, 4))), x


@case("prod", "mean", "amax", "amin")
def index_reduce(d, reduce):
    shape, count = d.sizes(d.randint(1, 3), 1, 4), d.randint(0, 9)
    x, dim = d.floats(*shape), d.randrange(-len(shape), len(shape))
    index = d.indices(shape[dim], count)
    shape[dim] = count
    form = _form(d, "index_reduce", dim, index, reduce=reduce, include_self=d.flag())
    return form, x, d.floats(*shape)


@case()
def scatter_prod(d):
    shape = d.sizes(d.randint(1, 3), 1, 4)
    x, dim = d.floats(*shape), d.randrange(-len(shape), len(shape))
    end, shape[dim] = shape[dim], d.randint(1, 9)
    row = [size if n == dim % len(shape) else 1 for n, size in enumerate(shape)]
    index = d.indices(end, *d.choice([shape, row])).expand(shape)
    form = _form(d, "scatter_reduce", dim, index, reduce="prod", include_self=d.flag())
    return form, x, d.floats(*shape)


@case()
def scatter_multiply(d):
    x, source, index = d.floats(4, 5), d.floats(9, 6), d.indices(4, *d.sizes(2, 1, 5))
    return (lambda: x.scatter(0, index, source, reduce="multiply"),)


@case()
def embedding_bag(d):
    count, kind = d.randint(1, 12), d.choice([torch.int32, torch.int64])
    offsets = torch.tensor([0, *sorted(d.sizes(3, 0, count)), count], dtype=kind, device=d.device)
    options = {"include_last_offset": d.flag(), "padding_idx": d.choice([None, 1])}
    ids = d.indices(5, count).to(kind)
    return lambda x: F.embedding_bag(ids, x, offsets, mode="max", **options), d.floats(5, 3)


@case()
def bincount(d):
    count, least = d.randint(0, 30), d.randint(0, 9)
    index = d.indices(6, count).to(d.choice([torch.uint8, torch.int32, torch.int64]))
    return (partial(torch.bincount, index, d.floats(count), least),)


@case()
def histc(d):
    x = d.floats(*d.sizes(d.randint(0, 2), 0, 30))
    if d.flag():  # on the edges of bins. CUDA would multiply by a plain number's reciprocal
        x = x.mul(10).round().div(x.new_tensor(10)).to(d.dtype)
    return (partial(torch.histc, x, d.randint(1, 20), *d.choice([(), (-1, 1), (0.1, 0.7)])),)


@case("cumprod", "logcumsumexp")
def scan(d, name):
    shape = [1] * d.randint(1, 3)
    shape[dim := d.randrange(-len(shape), len(shape))] = d.randint(0, 20)
    return partial(getattr(torch, name), dim=dim), d.floats(*shape)


@case("median", "nanmedian", "kthvalue")
def order_statistic(d, name):
    x = d.floats(*d.sizes(d.randint(0, 3)))
    dim = d.randrange(-max(x.dim(), 1), max(x.dim(), 1))
    k = [d.randint(1, (x.shape or [1])[dim])] if name == "kthvalue" else []
    keepdim = d.flag()
    if d.dtype == torch.float64 or not k:  # PyTorch's kthvalue breaks ties in no stated way
        return lambda x: tuple(getattr(x, name)(*k, dim, keepdim)), x
    return (lambda: x.kthvalue(*k, dim, keepdim).values,)


@case("median", "nanmedian")
def ties_and_nan(d, name):
    x = d.floats(5, d.randint(1, 12)).round()
    if x.is_floating_point():
        x[x == 1] = d.choice([torch.nan, torch.nan, torch.inf, -torch.inf])
        x[:, 0] = 0  # the index of a row that is all NaN is arbitrary
    return (lambda: tuple(getattr(x, name)(1)),)


@case()
def cross_entropy(d):
    batch, shape = d.randint(0, 3), d.sizes(d.randint(1, 3), 1, 3)
    target, ignored = d.indices(4, batch, *shape), d.choice([-100, 2, 255])
    target[target == 2] = ignored
    options = {
        "reduction": d.choice(["mean", "sum", "none"]),
        "label_smoothing": d.choice([0, 0.1]),
    }
    weight = d.choice([None, d.floats(4).abs()])
    loss = partial(F.cross_entropy, target=target, weight=weight, ignore_index=ignored, **options)
    return loss, d.floats(batch, 4, *shape)


@case()
def ctc_loss(d):
    steps, batch, blank = d.randint(1, 8), d.randint(1, 3), d.choice([0, 0, 3])
    frames, letters = d.sizes(batch, 1, steps), d.sizes(batch, 0, 4)
    targets = d.indices(3, *d.choice([[batch, 5], [sum(letters)]])) + (blank == 0)
    targets = targets.to(d.choice([torch.int32, torch.int64]))
    lengths = map(torch.tensor, (frames, letters)) if d.flag() else (frames, letters)
    options = *lengths, blank, d.choice(["mean", "sum", "none"]), True
    return lambda x: F.ctc_loss(x.log_softmax(2), targets, *options), d.floats(steps, batch, 4)


def _sparse(d, layout, *shape):
    dense = d.floats(*shape) * d.indices(2, *shape)
    if layout != "uncoalesced":
        return dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"))
    pairs = torch.stack([d.indices(each, 9) for each in shape])
    return torch.sparse_coo_tensor(pairs, d.floats(9), shape, check_invariants=True)


@case("coo", "uncoalesced", "csr", "csc")
def sparse_product(d, layout):
    rows, inner, columns = d.sizes(3)
    matrix, scales = _sparse(d, layout, rows, inner), {"beta": d.choice([0, 2]), "alpha": 3}
    x, added = d.floats(inner, columns), d.floats(rows, columns)
    return d.choice(
        [
            (lambda x: matrix @ x, x),
            (lambda x: torch.sparse.mm(matrix, x), x),
            (lambda x: x.t() @ matrix.t(), x),
            (lambda x: matrix @ x[:, 0], x),
            (lambda x, y: torch.addmm(y, matrix, x, **scales), x, added),
            (lambda x, y: torch.sparse.addmm(y, matrix, x, **scales), x, added),
        ]
    )


def evaluated(name, seed, dtype=torch.float64, device="cpu"):
    """Return a case's results, and the gradients of its inputs."""
    d = Draw(seed, dtype, device)
    function, *inputs = CASES[name](d)
    is_differentiable = dtype.is_floating_point or dtype.is_complex
    inputs = [each.detach().requires_grad_(is_differentiable) for each in inputs]
    results = function(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    if results[0].requires_grad:
        results += torch.autograd.grad(results[0], inputs, d.floats(*results[0].shape))
    return [each.detach() for each in results]
