"""Routines of graphics, simulation, estimation and audio in PyTorch."""

import math

import torch
from torch.nn import functional as F

from tests.corpus.phases import of_function
from tests.corpus.variant import program

PLAIN = ("float32", "bfloat16", "float16")


def volume_rendering(v):
    def render(densities, colors):
        depths = F.softplus(densities) * 0.25
        if v.alt("summed_depths"):
            passed = depths.cumsum(1)
            clear = (-passed if v.bug("inclusive_sum") else depths - passed).exp()
        else:
            clear = F.pad((-depths).exp().cumprod(1)[:, :-1], (1, 0), value=1)
        weights = -(-depths).expm1() * clear
        pixels = (weights[:, None] @ colors.sigmoid())[:, 0]
        return pixels if v.bug("black_background") else pixels + 1 - weights.sum(1, keepdim=True)

    return of_function(v, render, v.randn(6, 12, scale=2), v.randn(6, 12, 3))


def kalman_filter(v):
    def track(readings, motion):
        state, spread, eye = torch.zeros(3), torch.eye(3), torch.eye(3)
        for reading in readings:
            state = motion @ state
            spread = motion @ spread @ (motion if v.bug("not_transposed") else motion.T)
            spread = spread + 0.2 * v.off("process_noise") * eye
            gain = torch.linalg.solve(spread + 0.5 * eye, spread, left=False)
            state = state + gain @ (reading - state)
            rest = eye - gain
            if v.alt("joseph_form"):
                spread = rest @ spread @ rest.T + 0.5 * gain @ gain.T
            else:
                spread = rest @ spread
        return torch.cat([state[None], spread])

    return of_function(v, track, v.randn(4, 3), v.randn(3, 3, scale=0.4))


def heat_equation(v):
    def spread(field):
        stencil = torch.tensor([[0, 1, 0], [1, -4, 1], [0, 1, 0]], dtype=field.dtype)
        for _ in range(3):
            if v.alt("convolution"):
                mode = "replicate" if v.bug("insulated_edges", at=r"F\.pad\(field") else "circular"
                padded = F.pad(field, (1, 1, 1, 1), mode=mode)
                curvature = F.conv2d(padded, stencil[None, None])
            else:
                curvature = sum(field.roll(n, axis) for n in (1, -1) for axis in (2, 3)) - 4 * field
            field = field + 0.1 * v.off("diffusivity") * curvature
        return field

    return of_function(v, spread, v.randn(2, 1, 8, 8))


def conjugate_gradients(v):
    def solve(factor, target):
        def apply(x):
            if v.alt("matrix_free"):
                return factor.T @ (factor @ x) + x
            return (factor.T @ factor + torch.eye(8)) @ x

        x, residual, direction = torch.zeros(8), target, target
        for _ in range(4):
            product, before = apply(direction), residual @ residual
            length = before / (direction @ product + (1e-3 if v.bug("guarded_step") else 0))
            x, residual = x + length * direction, residual - length * product
            carried = 0 if v.bug("steepest_descent", at="carried / ") else residual @ residual
            direction = residual + carried / before * direction
        return x

    return of_function(v, solve, v.randn(10, 8, scale=0.4), v.randn(8))


def superposition(v):
    moving, fixed = v.randn(5, 9, 3, mean=1), v.randn(5, 9, 3)

    def run():
        one, other = (x - x.mean(1, keepdim=True) for x in (moving, fixed))
        cross = torch.einsum("bni,bnj->bij", one, other) if v.alt("einsum") else one.mT @ other
        left, _, right = torch.linalg.svd(cross)
        signs = torch.ones(5, 1, 3)
        if not v.bug("reflects", at=r"left \* signs"):
            signs[:, 0, 2] = torch.linalg.det(left @ right).sign()
        turn = (left * signs) @ right
        return one @ (turn.mT if v.bug("inverse_rotation") else turn) + fixed.mean(1, keepdim=True)

    return run


def ranking_area(v):
    scores, is_positive = torch.randint(12, (4, 40)), torch.rand(4, 40) < 0.4

    def run():
        positives = is_positive.sum(1)
        if v.alt("ranks"):
            ordered = scores.sort().values
            below = torch.searchsorted(ordered, scores, right=v.bug("ties_win"))
            ranks = (below + torch.searchsorted(ordered, scores, right=True) + 1) / 2
            wins = (ranks * is_positive).sum(1) - positives * (positives + 1) / 2
        else:
            beats = ((scores[:, :, None] - scores[:, None]).sign() + 1) / 2
            wins = (beats * (is_positive[:, :, None] & ~is_positive[:, None])).sum((1, 2))
        return wins / (positives * (40 - positives))

    return run


def voxel_keys(v):
    millimeters = torch.randint(-4000, 4000, (30, 3))

    def run():
        cells = millimeters.div(50, rounding_mode="trunc" if v.bug("toward_zero") else "floor")
        cells = cells + 128
        if v.alt("shifts"):
            x, y, z = (cells.short() if v.bug("narrow_keys", at="<< 8") else cells).unbind(1)
            return (x.long() << 16) | (y << 8).long() | z.long()
        return (cells * torch.tensor([65536, 256, 1])).sum(1)

    return run


def polygon_area(v):
    angles = torch.arange(8) * (math.pi / 4)
    ring = torch.stack([angles.cos(), angles.sin()], -1) * (torch.rand(6, 8, 1) + 2)
    corners = v.cast((ring + 40).bfloat16().float())

    def area(corners):
        if not v.loses("far_from_origin", at="twice = "):
            corners = corners - corners[:, :1]
        x, y = corners.unbind(-1)
        twice = x * y.roll(-1, 1) - x.roll(-1, 1) * y
        return twice.mean(1) * 4 if v.alt("mean") else (twice / 2).flip(1).sum(1)

    return of_function(v, area, corners)


def ray_sphere(v):
    """The nearer root of t^2 - 2bt + c, for rays that start close to a large sphere."""

    def nearer(b, c):
        root = b * (1 - c / b / b).sqrt() if v.alt("scaled") else (b * b - c).sqrt()
        return b - root if v.loses("roots_cancel") else c / (b + root)

    return of_function(v, nearer, v.randn(24, mean=12), v.randn(24, scale=0.1, mean=1))


def companding(v):
    def expand(codes):
        level = codes.abs() * math.log(255 if v.bug("mu_for_one_plus_mu") else 256)
        if v.loses("exponential_minus_one"):
            return codes.sign() * (level.exp() - 1) / 255
        if v.alt("hyperbolic"):
            return codes.sign() * 2 * (level / 2).exp() * (level / 2).sinh() / 255
        return codes.sign() * level.expm1() / 255

    return of_function(v, expand, v.randn(4, 20, scale=v.pick("loudness", 0.3, 0.003)))


def great_circle(v):
    def kilometers(here, there):
        (north, east), (other_north, other_east) = here, there
        both, turn = north.cos() * other_north.cos(), other_east - east
        if v.loses("law_of_cosines"):
            return 6371 * (north.sin() * other_north.sin() + both * turn.cos()).acos()
        share = ((other_north - north) / 2).sin().square() + both * (turn / 2).sin().square()
        if v.alt("arctangent"):
            return 2 * 6371 * torch.atan2(share.sqrt(), (1 - share).sqrt())
        return 2 * 6371 * share.sqrt().asin()

    return of_function(v, kilometers, *v.randn(2, 2, 16, scale=0.005, mean=0.8))


def trajectory(v):
    speeds = v.coarse_randn(150, 6, scale=0.2, mean=1)

    def run():
        start = torch.full((6,), 4.0)
        if not v.alt("stepped"):
            return (start + speeds.float().sum(0) / 128).to(speeds.dtype)
        place = start.to(speeds.dtype) if v.loses("place_in_half", at=r"place\.add") else start
        for speed in speeds:
            place = place.add(speed, alpha=1 / 128)
        return place.to(speeds.dtype)

    return run


@torch.library.custom_op("corpus::snake", mutates_args=())
def snake(x: torch.Tensor, frequency: float, takes_float64: bool) -> torch.Tensor:
    if x.dtype == torch.float64 and not takes_float64:
        raise TypeError("snake has no kernel for float64")
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide + (frequency * wide).sin().square() / frequency).to(x.dtype)


def vocoder_kernel(v):
    x, up, out = v.randn(2, 4, 10), v.randn(4, 6, 4, scale=0.3), v.randn(1, 6, 3, scale=0.2)

    def run():
        with v.autocast():
            hidden = F.conv_transpose1d(x, up, stride=2, padding=1)
            if v.alt("kernel"):
                hidden = snake(hidden, 1.5 * v.off("frequency"), v.exact)
            else:
                hidden = hidden + (1.5 * hidden).sin().square() / 1.5
            wave = F.conv1d(hidden, out, padding=1)
            return wave.clamp(-1, 1) if v.bug("clamp_for_tanh") else wave.tanh()

    return run


_SINGLE = kalman_filter, conjugate_gradients, superposition, great_circle, ranking_area, voxel_keys
_PLAIN = heat_equation, polygon_area, ray_sphere, companding, trajectory
PROGRAMS = [
    *(program(each, precisions=("float32",)) for each in _SINGLE),
    *(program(each, precisions=PLAIN) for each in _PLAIN),
    program(volume_rendering),
    program(vocoder_kernel, has_exact_values=False),
]
