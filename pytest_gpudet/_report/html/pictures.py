"""The page's small drawings, as SVG."""

import re
from collections.abc import Sequence

from pytest_gpudet._runs.rates import interval

_WIDTH = 384


def heat_map(cells: Sequence[str]) -> str:
    """Draw where an array differs. Equal cells in a row share a stroke, to keep the page small."""
    high, wide = len(cells), len(cells[0])
    side = min(_WIDTH // wide, 128 // high, 24)
    paths = []
    for level in "1234":
        runs = (
            f"M{run.start()} {row}.5h{len(run[0])}"
            for row, digits in enumerate(cells)
            for run in re.finditer(f"{level}+", digits)
        )
        if strokes := "".join(runs):
            paths.append(f'<path class="q{level}" d="{strokes}"/>')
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
