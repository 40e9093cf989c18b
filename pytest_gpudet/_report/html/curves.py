"""Draw the distance between two runs against their steps or their ops, as SVG."""

import math

from pytest_gpudet._comparing.parting import Parting

_WIDTH, _HEIGHT = 640, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 14, 20, 26
_GAP = 22  # between the lowest power of ten and the row for equal bits


def distance_chart(parting: Parting) -> str:
    """Draw the distances on a logarithmic scale, with a separate row for equal bits.

    The chart contains no text from the user, so nothing needs escaping.
    """
    points = parting.curve
    sizes = [x for point in points for x in (point.distance, point.limit) if x > 0] or [1.0]
    low = max(math.floor(math.log10(min(sizes))), -17)
    high = max(math.ceil(math.log10(max(sizes))), low + 2)
    marked = [] if parting.position is None else [parting.position]
    first, last = min([points[0].position, *marked]), max([points[-1].position, *marked])
    floor, right = _HEIGHT - _BOTTOM, _WIDTH - _RIGHT

    def x(position: float) -> float:
        return _LEFT + (right - _LEFT) * (position - first) / max(last - first, 1)

    def y(size: float) -> float:
        if size <= 0:
            return floor
        share = (max(math.log10(size), low) - low) / (high - low)
        return floor - _GAP - share * (floor - _GAP - _TOP)

    def text(left: float, top: float, words: str, style: str) -> str:
        return f'<text class="{style}" x="{left:.0f}" y="{top:.0f}">{words}</text>'

    limits = "".join(f"L{x(each.position):.1f} {y(each.limit):.1f}" for each in points)
    line = "L".join(f"{x(each.position):.1f} {y(each.distance):.1f}" for each in points)
    start, end = x(points[0].position), x(points[-1].position)
    parts = [f'<path class="level" d="M{start:.1f} {floor}{limits}L{end:.1f} {floor}Z"/>']
    for power in range(high, low - 1, -math.ceil((high - low) / 5)):
        parts.append(f'<path class="grid" d="M{_LEFT} {y(10.0**power):.0f}H{right}"/>')
        parts.append(text(_LEFT - 6, y(10.0**power) + 4, f"1e{power}" if power else "1", "end"))
    parts.append(f'<path class="axis" d="M{_LEFT} {floor}H{right}"/>')
    parts.append(text(_LEFT - 6, floor + 4, "equal", "end"))
    parts.append(text(_LEFT, _HEIGHT - 6, f"{parting.axis} {first:,}", "start"))
    parts.append(text(right, _HEIGHT - 6, f"{parting.axis} {last:,}", "end"))
    parts.append(f'<path class="apart" d="M{line}"/>')
    for position in marked:
        is_late = x(position) > _WIDTH / 2
        words = "the runs diverge" if parting.verdict == "differs" else "first differing bit"
        parts.append(f'<path class="jump" d="M{x(position):.0f} 4V{floor}"/>')
        parts.append(
            text(x(position) + (-6 if is_late else 6), 13, words, "bad end" if is_late else "bad")
        )
    return (
        f'<svg class="chart" role="img" aria-label="The distance between the runs" '
        f'viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}">{"".join(parts)}</svg>'
    )
