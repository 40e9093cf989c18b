"""Routines of signal processing, statistics, geometry and linear algebra in PyTorch."""

import torch
from torch.nn import functional as F

from tests.corpus.phases import of_function
from tests.corpus.variant import program

PLAIN = ("float32", "bfloat16", "float16")


def spectrogram(v):
    def power(signal):
        signal = signal.float()
        window = torch.hann_window(16, periodic=not v.bug("symmetric_window"))
        if v.alt("stft"):
            mode = "constant" if v.bug("zero_padded", at=r"torch\.stft") else "reflect"
            spectrum = torch.stft(signal, 16, 8, window=window, pad_mode=mode, return_complex=True)
            return spectrum.abs().square().mT
        frames = F.pad(signal, (8, 8), mode="reflect").unfold(-1, 16, 8)
        spectrum = torch.fft.rfft(frames * window)
        return spectrum.real.square() + spectrum.imag.square()

    return of_function(v, power, v.randn(3, 64))


def resampling(v):
    def sample(image, points):
        if v.alt("grid_sample"):
            mode = "nearest" if v.bug("nearest", at="grid_sample") else "bilinear"
            grid = points.float()[None, None]
            return F.grid_sample(image.float()[None], grid, mode, align_corners=True)[0, :, 0]
        at = (points.float() + 1) * 3 - 0.5 if v.bug("half_pixel") else (points.float() + 1) * 2.5
        (x, y), (right, down) = at.detach().floor().long().clamp(0, 4).T, (at % 1).T
        top = image[:, y, x].float().lerp(image[:, y, x + 1].float(), right)
        bottom = image[:, y + 1, x].float().lerp(image[:, y + 1, x + 1].float(), right)
        return top.lerp(bottom, down)

    return of_function(v, sample, v.randn(3, 6, 6), v.cast(torch.rand(12, 2) * 1.8 - 0.9))


def merged_statistics(v):
    x = v.randn(90, 6, scale=2, mean=1)

    def run():
        if not v.alt("streaming"):
            return torch.var_mean(x.float(), 0)
        count, mean, squares = 0, 0, 0
        for block in x.float().split(40):
            size, gap = len(block), block.mean(0) - mean
            squares = squares + block.var(0, correction=0) * size
            if not v.bug("no_cross_term", at=r"squares / |squares \+"):
                squares = squares + gap.square() * (count * size / (count + size))
            count += size
            mean = mean + gap * (size / count if count < 90 or not v.bug("equal_blocks") else 1 / 3)
        return squares / (count - 1), mean

    return run


def segment_softmax(v):
    groups = torch.randint(5, (30,))

    def normalize(scores):
        if v.alt("dense"):
            members = groups == torch.arange(5)[:, None]
            return (scores.float().masked_fill(~members, -1e4).softmax(-1) * members).sum(0)
        scores = scores.float()
        peaks = torch.zeros(5).scatter_reduce(0, groups, scores.detach(), "amax")
        weights = (scores - peaks[groups]).exp()
        totals = torch.full((5,), 1e-3 if v.bug("starts_above_zero", at="scatter_add") else 0.0)
        return weights / totals.scatter_add(0, groups, weights)[groups]

    return of_function(v, normalize, v.randn(30, scale=2))


def gaussian_process(v):
    def evidence(x, y):
        gaps = (x[:, None] - x).square().sum(-1)
        kernel = (-gaps / (1 if v.bug("no_half") else 2)).exp()
        kernel = kernel + 0.3 * v.off("noise") * torch.eye(8)
        if not v.alt("cholesky"):
            return (y * torch.linalg.solve(kernel, y)).sum(0) + kernel.slogdet()[1]
        lower = torch.linalg.cholesky(kernel)
        whitened = torch.linalg.solve_triangular(lower, y, upper=False)
        volume = lower.diagonal().log().sum() * (1 if v.bug("half_log_determinant") else 2)
        return whitened.square().sum(0) + volume

    return of_function(v, evidence, v.randn(8, 3), v.randn(8, 4))


def integration(v):
    def solve(y, matrix):
        def slope(y):
            return F.linear(y, matrix).sin() if v.alt("linear") else (y @ matrix.T).sin()

        for _ in range(3):
            first = slope(y)
            second = slope(y + 0.15 * first)
            third = slope(y + 0.15 * (first if v.bug("stale_stage") else second))
            fourth = slope(y + 0.3 * third)
            if v.bug("equal_weights"):
                y = y + 0.075 * (first + second + third + fourth)
            else:
                y = y + 0.05 * (first + 2 * (second + third) + fourth)
        return y

    return of_function(v, solve, v.randn(5, 6), v.randn(6, 6, scale=0.6))


def transport(v):
    def plan(costs):
        scores = -costs.float()
        if v.alt("logarithms"):
            for _ in range(3 if v.bug("one_round_short", at=r"scores\.exp\(\)$") else 4):
                scores = scores.log_softmax(1).log_softmax(0)
            return scores.exp()
        weights = scores.exp()
        for _ in range(4):
            weights = weights / weights.sum(1, keepdim=True)
            weights = weights / (weights.sum(0) + (1e-4 if v.bug("guarded_columns") else 0))
        return weights

    return of_function(v, plan, v.randn(6, 6, scale=2))


def rotations(v):
    def turn(quaternions, points):
        w, axis = F.normalize(quaternions).split([1, 3], -1)
        if v.bug("conjugated"):
            axis = -axis
        if v.alt("cross_products"):
            twice = 2 * torch.linalg.cross(axis, points)
            return points + w * twice + torch.linalg.cross(axis, twice)
        along = 2 * (axis * points).sum(-1, keepdim=True) * axis
        return along + (2 * w * w - 1) * points + 2 * w * torch.linalg.cross(axis, points)

    return of_function(v, turn, v.randn(10, 4), v.randn(10, 3))


def window_sums(v):
    x = v.randn(4, 2000, scale=0.3, mean=2)

    def run():
        if v.loses("difference_of_prefixes"):
            totals = F.pad(x.cumsum(-1), (1, 0))
            return (totals[:, 4:] - totals[:, :-4]) / 4
        if v.alt("pooling"):
            return F.avg_pool1d(x, 4, 1)
        return x.unfold(-1, 4, 1).mean(-1)

    return run


def oscillator(v):
    pitch = v.coarse_randn(3, 1, scale=0.2, mean=1)

    def run():
        steps = torch.arange(600)
        phase = (steps * pitch).float() if v.loses("phase_in_half") else steps * pitch.float()
        wave = 2 * (phase / 2).sin() * (phase / 2).cos() if v.alt("half_angle") else phase.sin()
        return wave.to(pitch.dtype)

    return run


def small_angles(v):
    def versine(angles):
        if v.loses("cosine_cancels"):
            return 1 - angles.cos()
        if v.alt("product"):
            return angles.sin() * (angles / 2).tan()
        return 2 * (angles / 2).sin().square()

    return of_function(v, versine, v.randn(40, scale=0.01, mean=0.05))


def counting(v):
    hits = v.cast((torch.rand(100, 8) < 0.9) * 33.0)

    def run():
        if not v.alt("loop"):
            return hits.sum(0)
        seen = torch.full((8,), 2.0**15, dtype=hits.dtype if v.loses("offset", at="seen") else None)
        for row in hits:
            seen = seen + row
        return (seen - 2**15).to(hits.dtype)

    return run


def ngram_hashes(v):
    ids = torch.randint(50_000, (4, 12))

    def run():
        wide = ids.int() if v.bug("product_overflows", at="1_000_003") else ids
        mixed = (wide[:, :-1] * 1_000_003).long() - ids[:, 1:] * 999_983
        if v.alt("floor_division"):
            return mixed - mixed.div(1021, rounding_mode="floor") * 1021
        return mixed.fmod(1021) if v.bug("signed_remainder") else mixed % 1021

    return run


@torch.library.custom_op("corpus::soft_cap", mutates_args=())
def soft_cap(x: torch.Tensor, cap: float, takes_float64: bool) -> torch.Tensor:
    if x.dtype == torch.float64 and not takes_float64:
        raise TypeError("soft_cap has no kernel for float64")
    return ((x.double() / cap).tanh() * cap).to(x.dtype)


def opaque_kernel(v):
    q, k, values = v.randn(10, 8), v.randn(12, 8), v.randn(12, 8)

    def run():
        with v.autocast():
            scores = q @ k.T * (0.5 if v.bug("scale_before_kernel") else 0.35)
            if v.alt("kernel"):
                scores = soft_cap(scores, 2 * v.off("cap"), v.exact)
            else:
                scores = (scores / 2).tanh() * 2
            return scores.softmax(-1) @ values

    return run


_PLAIN = spectrogram, resampling, merged_statistics, segment_softmax, transport, rotations
PROGRAMS = [
    *(program(each, precisions=PLAIN) for each in (*_PLAIN, window_sums, oscillator)),
    *(program(each, precisions=PLAIN) for each in (small_angles, counting)),
    *(program(each, precisions=("float32",)) for each in (gaussian_process, ngram_hashes)),
    program(integration),
    program(opaque_kernel, has_exact_values=False),
]
