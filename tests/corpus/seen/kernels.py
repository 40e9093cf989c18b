"""Single computations in PyTorch, written as the author of a kernel would write them."""

import math

import torch
from torch.nn import functional as F

from tests.corpus.phases import of_function
from tests.corpus.variant import program


def online_softmax(v):
    def attention(q, k, values):
        if not v.alt("blocks"):
            return (q @ k.T).softmax(-1) @ values
        peak, total, mixed = torch.full((len(q), 1), -math.inf), 0, 0
        for keys, block in zip(k.split(8), values.split(8), strict=True):
            scores = (q @ keys.T).float()
            higher = torch.maximum(peak, scores.amax(-1, keepdim=True))
            decay, weights = (peak - higher).exp(), (scores - higher).exp()
            total = (total if v.bug("sum_not_rescaled") else total * decay) + weights.sum(-1, True)
            mixed = mixed * decay + weights.to(block.dtype) @ block
            peak = higher
        return (mixed / (total + 1e-3 if v.bug("guarded_division") else total)).to(q.dtype)

    return of_function(v, attention, v.randn(6, 8, scale=0.5), v.randn(20, 8), v.randn(20, 8))


def tiles(v):
    rows = v.pick("rows", 33, 257, 2049)

    def layer(x, weight, bias):
        if v.alt("split_k"):
            parts = [a @ b for a, b in zip(x.chunk(2, 1), weight.chunk(2), strict=True)]
            return (parts[0] + parts[1] + (2 * bias if v.bug("bias_twice") else bias)).tanh()
        if not v.alt("tiles"):
            return torch.addmm(bias, x, weight).tanh()
        output, size = x.new_zeros(rows, 8), rows // 2
        for start in range(0, rows - 1 if v.bug("last_row") else rows, size):
            output[start : start + size] = (x[start : start + size] @ weight + bias).tanh()
        return output

    return of_function(
        v, layer, v.randn(rows, 16), v.randn(16, 8, scale=0.2), v.randn(8, scale=0.02)
    )


def own_backward(v):
    class SiLU(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * torch.sigmoid(x)

        @staticmethod
        def backward(context, gradient):
            (x,) = context.saved_tensors
            gate = torch.sigmoid(x)
            if v.bug("term_missing", at=r"gradient \* slope|activate\("):
                slope = gate
            else:
                slope = gate * (1 + x * (1 - gate))
            if v.bug("scaled_gradient", at=r"activate\("):
                slope = slope * v.factor
            return gradient * slope

    def swiglu(x, weight):
        gate, up = (x @ weight).chunk(2, -1)
        if v.bug("halves_swapped", at=r"activate\(|sigmoid\(x"):
            gate, up = up, gate
        activate = SiLU.apply if v.alt("own_function") else F.silu
        return activate(gate) * up

    return of_function(v, swiglu, v.randn(10, 16), v.randn(16, 24, scale=0.3))


def moments(v):
    x = v.offset_randn(200, 8)

    def run():
        wide = x.float()
        mean = wide.mean(0)
        if v.loses("one_pass_variance"):
            variance = (wide * wide).mean(0) - mean * mean
        elif v.alt("two_passes"):
            variance = (wide - mean).square().sum(0) / (len(x) - v.bug("bessel"))
        else:
            variance = wide.var(0, correction=0)
        return variance.to(x.dtype)

    return run


def running_sum(v):
    x = v.randn(v.pick("rows", 40, 600), 8, scale=0.2, mean=1)

    def run():
        if not v.alt("loop"):
            return x.mean(0)
        total = torch.zeros(8, dtype=x.dtype if v.loses("half_sum", at=r"\+= row") else None)
        for row in x:
            total += row
        return (total / len(x)).to(x.dtype)

    return run


def rms_norm(v):
    def normalize(x, weight):
        if not v.alt("own_norm"):
            return F.rms_norm(x, (32,), weight, 1e-6)
        square = x * x if v.loses("square_overflows") else x.float().square()
        normal = (x * torch.rsqrt(square.mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
        return normal * (1 + weight if v.bug("weight_offset") else weight)

    return of_function(v, normalize, v.randn(8, 32, scale=v.pick("scale", 1, 200)), v.randn(32))


def log_probabilities(v):
    def chosen(logits, ids):
        if v.bug("temperature"):
            logits = logits / v.factor
        if v.loses("unshifted_exponential"):
            return (logits.exp() / logits.exp().sum(-1, True)).log().gather(-1, ids).float()
        if v.alt("logsumexp"):
            return logits.float().gather(-1, ids) - logits.float().logsumexp(-1, keepdim=True)
        return logits.float().log_softmax(-1).gather(-1, ids)

    return of_function(v, chosen, v.randn(24, 50, scale=4), torch.randint(50, (24, 1)))


def histogram(v):
    values, x = torch.randint(200, (300,)), v.randn(300)

    def run():
        squares = values.to(torch.uint8) ** 2 if v.bug("integer_overflow") else values * values
        bins = squares.long() % 7
        kept = x.clamp(-1, 1) >= 1 if v.bug("inclusive_bound") else x.clamp(-1, 1) > 1
        if v.alt("one_hot"):
            return F.one_hot(bins[~kept], 7).sum(0)
        return torch.bincount(bins[~kept], minlength=7)

    return run


@torch.library.custom_op("corpus::swish", mutates_args=())
def swish(x: torch.Tensor, slope: float, takes_float64: bool) -> torch.Tensor:
    if x.dtype == torch.float64 and not takes_float64:
        raise TypeError("swish has no kernel for float64")
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * torch.sigmoid(slope * wide)).to(x.dtype)


def custom_op(v):
    x, first, second = v.randn(12, 16), v.randn(16, 32, scale=0.3), v.randn(32, 8, scale=0.2)

    def run():
        with v.autocast():
            hidden = x @ first
            if v.alt("kernel"):
                return swish(hidden, 1.0 * v.off("slope"), v.exact) @ second
            return F.silu(hidden) @ second

    return run


PROGRAMS = [
    *map(program, [online_softmax, tiles, own_backward, rms_norm, log_probabilities]),
    program(moments, precisions=("float32", "bfloat16", "float16")),
    program(running_sum, precisions=("float32", "bfloat16", "float16")),
    program(histogram, precisions=("float32",)),
    program(custom_op, has_exact_values=False),
]
