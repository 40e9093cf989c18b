"""The page's small drawings, as SVG."""

import math
import re
from collections.abc import Sequence
from itertools import pairwise

from pytest_gpudet._margins.margin import DECADES
from pytest_gpudet._runs.rates import interval

_WIDTH = 384
_MOST_SAMPLES = 32  # More lines between samples would hide the tokens.


def _strokes(lines: Sequence[str], mark: str, style: str) -> str:
    """Draw the cells that contain `mark`. Adjacent cells share a stroke, to keep the page small."""
    strokes = "".join(
        f"M{run.start()} {row}.5h{len(run[0])}"
        for row, line in enumerate(lines)
        for run in re.finditer(f"{mark}+", line)
    )
    return f'<path class="{style}" d="{strokes}"/>' if strokes else ""


def token_strip(shape: Sequence[int], states: str) -> str:
    """Draw a module's rows from left to right. A cell of several rows differs if any of them do."""
    wide = min(len(states), _WIDTH)
    edges = (len(states) * n // wide for n in range(wide + 1))
    cells = "".join(max(states[start:end], key=".=x".index) for start, end in pairwise(edges))
    samples = shape[0] if len(shape) > 1 and shape[0] <= _MOST_SAMPLES else 1
    gaps = "".join(f"M{wide * n / samples:.1f} 0v1" for n in range(1, samples))
    return (
        f'<svg role="img" aria-label="The rows that differ" preserveAspectRatio="none" '
        f'viewBox="0 0 {wide} 1">{_strokes([cells], "=", "agrees")}'
        f'{_strokes([cells], "x", "differs")}<path class="gap" d="{gaps}"/></svg>'
    )


def heat_map(cells: Sequence[str]) -> str:
    """Draw where an array differs."""
    high, wide = len(cells), len(cells[0])
    side = min(_WIDTH // wide, 128 // high, 24)
    paths = (_strokes(cells, level, f"q{level}") for level in "1234")
    return (
        f'<svg class="map" role="img" aria-label="Where the runs differ" preserveAspectRatio="none"'
        f' viewBox="0 0 {wide} {high}" width="{wide * side}" height="{max(high * side, 16)}">'
        f"{''.join(paths)}</svg>"
    )


def rate_bar(failures: int, runs: int) -> str:
    """Draw a rate from 0 to 100%, within its 95% interval."""
    low, high = (_WIDTH * each for each in interval(failures, runs))
    return (
        f'<svg class="rate" role="img" aria-label="{failures} of {runs}" viewBox="-6 0 '
        f'{_WIDTH + 12} 14" width="{_WIDTH}" height="14"><path class="axis" d="M0 7h{_WIDTH}"/>'
        f'<path class="span" d="M{low:.0f} 7H{high:.0f}"/>'
        f'<circle cx="{_WIDTH * failures / runs:.0f}" cy="7" r="5"/></svg>'
    )


def margin_bars(histogram: Sequence[int]) -> str:
    """Draw the seeds' margins on a logarithmic axis, with a line at the limit."""
    (low, high), step, most = DECADES, _WIDTH / len(histogram), max(histogram)
    limit = _WIDTH * -low / (high - low)
    bars = []
    for number, count in enumerate(histogram):
        if count:  # The height is a square root, so that one seed is visible beside hundreds.
            x, height = (number + 0.5) * step, max(40 * math.sqrt(count / most), 3)
            style = "beyond" if x > limit else "within"
            bars.append(f'<path class="{style}" d="M{x:.1f} 44v-{height:.0f}"/>')
    labels = (
        f'<text x="{_WIDTH * (n - low) / (high - low):.0f}" y="58">{10.0**n:g}</text>'
        for n in range(low, high + 1)
    )
    return (
        f'<svg class="margins" role="img" aria-label="Margins against their limit" viewBox="-24 0 '
        f'{_WIDTH + 40} 62" width="{_WIDTH + 40}" height="62">{"".join(bars)}{"".join(labels)}'
        f'<path class="axis" d="M0 45h{_WIDTH}"/><path class="limit" d="M{limit:.0f} 0v48"/></svg>'
    )
