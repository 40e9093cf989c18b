"""Find the smallest round tolerance that passes, or explain why no reasonable one would."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_gpudet._margins.formulas import DIGITS
from pytest_gpudet._margins.readings import Form, Reading, Tolerance
from pytest_gpudet._margins.tails import Tail
from pytest_gpudet._values import limits

FEWEST_SEEDS = 20
_HEADROOM = 2  # at the least, over the largest error that was seen
_HEAVY = 0.42  # a tail's width, at 1,000 seeds; a normal one has 0.13, and an exponential 0.21
_JUMP = 50  # times the usual error
# A reasonable tolerance is well under 1% of the values, or else close to the old one.
_MODEST_SHARE, _MODEST_GROWTH = 0.005, 20
_NO_MODEST = "No reasonable tolerance would pass"


class Advice(NamedTuple):
    arguments: dict[str, float] | None
    note: str


class _Series(NamedTuple):
    """One number from each seed, such as the margin or the largest error."""

    values: list[float]
    rounding: float  # what one unit in the last place gives
    is_error: bool = True  # and so counts from zero. An accuracy counts from its usual level
    spread: float = 0.0  # the usual size of a value that falls on either side of zero

    @property
    def usual(self) -> float:
        return max(statistics.median(self.values), self.rounding, self.spread)

    @property
    def jumps(self) -> bool:
        return max(self.values) > _JUMP * self.usual

    @property
    def is_tame(self) -> bool:
        """Whether its tail is light enough to estimate an upper bound."""
        if max(self.values) <= limits.MARGIN * self.rounding:  # a few steps, which make no tail
            return True
        tail = Tail.of(self.values)
        # A light tail looks wider in a small sample, of which it is a larger share.
        return not self.jumps and tail.width <= _HEAVY * max(1, (tail.share / 0.05) ** 0.3)

    def ceiling(self, seeds: int | None = None) -> float:
        """Return the level to allow, estimated from the first seeds."""
        values = self.values[:seeds]
        worst, origin = max(values), 0.0 if self.is_error else statistics.median(values)
        least = origin + _HEADROOM * (worst - origin)
        return (
            least
            if worst <= limits.MARGIN * self.rounding
            else max(Tail.of(values).ceiling(), least)
        )


def advise(readings: Sequence[Reading]) -> Advice:
    """Suggest a tolerance for a check that is at risk, from its readings in seed order.

    The tolerance is fitted on the first three quarters, and must hold on the rest, which can then
    only widen it.
    """
    if len(readings) < FEWEST_SEEDS:
        return Advice(None, f"A suggestion needs at least {FEWEST_SEEDS} seeds.")
    closest = sorted(readings, key=lambda each: each.margin, reverse=True)[:5]
    tolerance, known = closest[0].tolerance, len(readings) * 3 // 4
    size = statistics.median(each.size for each in readings)
    errors = _Series([each.error for each in readings], closest[0].epsilon * size)
    allowed = tolerance.at(size) if tolerance else 0.0
    step = errors.rounding / allowed if allowed else 0.0
    margins = _Series(
        [each.margin for each in readings], step, tolerance is not None, _spread(readings)
    )
    explained = limits.tolerance(closest[0].epsilon / 2, 0, size=1) * size
    if statistics.median(margins.values) > 1 and errors.usual >= explained:
        return Advice(None, "It fails at most seeds, so look for a bug.")
    tried = f"held at {len(readings) - known:,} further seeds."
    factor = _level(margins, known)
    if tolerance is None or any(each.tolerance != tolerance for each in closest):
        if factor is not None and factor <= _MODEST_GROWTH:
            return _for_bound(readings, closest, factor, margins.usual, tried)
        return Advice(None, _why_none(margins))
    for new, reason in _proposals(readings, tolerance, factor, _level(errors, known)):
        if new.at(size) <= max(_MODEST_SHARE * size, _MODEST_GROWTH * allowed):
            return Advice(_arguments(new), f"{reason}That {tried}")
    return Advice(None, _why_none(errors))


def _spread(readings: Sequence[Reading]) -> float:
    """In `-0.1 < x < 0.1`, each half has a margin of 0 at half of the seeds, and is not exact."""
    far = (each.sides for each in readings if each.sides and not each.margin)
    shares = [min(-low / high, -high / low) for low, high in far if low < 0 < high]
    return statistics.median(shares) if shares else 0.0


def _level(series: _Series, known: int) -> float | None:
    """Return the level to allow, if the one fitted on the first seeds held on the others."""
    if not series.is_tame or max(series.values) > (proposed := series.ceiling(known)):
        return None
    return max(proposed, series.ceiling())


def _why_none(series: _Series) -> str:
    if series.jumps and series.usual:
        return (
            f"{_NO_MODEST}: at rare inputs the error is {max(series.values) / series.usual:,.0f} "
            "times its usual size. Look for a discontinuity, an ill-conditioned input or a bug."
        )
    if series.jumps:
        return f"{_NO_MODEST}: it is exact except at rare inputs. Look for a bug there."
    if not series.is_tame:
        return f"{_NO_MODEST}: the errors have a heavy tail. Avoid extreme inputs."
    return f"{_NO_MODEST}: a wide enough one would also let real bugs pass."


def _proposals(
    readings: Sequence[Reading], old: Tolerance, factor: float | None, error: float | None
) -> Iterator[tuple[Tolerance, str]]:
    """Yield tolerances that hold, the smallest change first, each with its reason.

    The old one would hold if it were `factor` times as large, and no element exceeds `error`.
    """
    own = [each for each in readings if each.tolerance == old]
    worst = max(each.margin for each in own)
    absolute = None
    if error is not None:
        # Far larger elements, which the relative part covers, need not set the absolute one.
        share = max(x.notable_error for x in own) / max(x.error for x in own)
        level = max(error * min(10 * share or 1, 1), old.absolute)
        absolute = old._replace(absolute=_round_tolerance(level, old.form.absolute))
        if old.form.absolute == "places" and absolute.absolute > _MODEST_SHARE * own[0].size:
            # Dropping a whole decimal place would be far more than it needs.
            absolute = Tolerance(Form(None, "delta"), 0.0, _round_tolerance(level))
            factor = None
    if factor is not None and (old.relative or old.absolute):
        if absolute and absolute.absolute <= 3 * factor * old.absolute:
            yield absolute, ""
        ratio = max(each.notable_ratio for each in own) * factor / worst
        if old.form.relative and old.relative < ratio <= 2 * factor * old.relative:
            if absolute is None or factor <= 5 * worst:
                yield old._replace(relative=_round_tolerance(ratio)), ""
        elif absolute is None or factor <= 5 * worst:
            both = _round_tolerance(factor * old.absolute, old.form.absolute)
            yield Tolerance(old.form, _round_tolerance(factor * old.relative), both), ""
    if absolute:
        reason = f"Values near zero need {'more' if old.absolute else 'an'} {old.form.absolute}. "
        yield absolute, reason if old.relative else ""


def _for_bound(
    readings: Sequence[Reading], closest: Sequence[Reading], factor: float, usual: float, tried: str
) -> Advice:
    """Suggest a bound for a bare comparison, on the side that is constant across seeds."""
    sides = [each.sides for each in closest if each.sides]
    side = min((1, 0), key=lambda n: len({each.sides[n] for each in readings if each.sides}))
    outwards = 1 if side else -1  # a lower bound is an upper one on the negated value
    bounds = {outwards * each[side] for each in sides}
    if len(sides) == len(closest) and len(bounds) == 1 and (bound := bounds.pop()):
        if bound > 0:
            new = _round_up(bound * factor, bound * (factor - usual) / 4)
        else:
            slack = min(1 / usual - 1 / factor if usual else math.inf, 0.5 / factor)
            new = _round_up(bound / factor, -bound * slack / 2)
        note = f"That replaces {outwards * bound:.12g}, and {tried}"
        return Advice({"bound": outwards * new}, note)
    times = _round_up(factor, (factor - usual) / 2)
    return Advice(None, f"Make its computed limit {times:g} times as wide. That {tried}")


def _round_tolerance(needed: float, name: str = "") -> float:
    if not needed:
        return 0.0
    if name in DIGITS:
        return DIGITS[name] * 10.0 ** math.ceil(math.log10(needed / DIGITS[name]))
    return _round_up(math.ceil(needed) if "ulp" in name else needed, needed / 2)


def _round_up(needed: float, slack: float) -> float:
    """Return the roundest number from `needed` to `needed + slack`."""
    power = math.floor(math.log10(abs(needed)))
    leading = (float(f"{digit}e{power}") for digit in (-10, -5, -2, -1, 1, 2, 5, 10))
    choices = [min((each for each in leading if each >= needed), default=needed)]
    choices += [float(f"{math.ceil(needed / 10.0**n)}e{n}") for n in range(power, power - 8, -1)]
    return next((each for each in choices if needed <= each <= needed + slack), needed)


def _arguments(tolerance: Tolerance) -> dict[str, float]:
    form = tolerance.form
    if form.absolute in DIGITS:
        return {form.absolute: round(math.log10(DIGITS[form.absolute] / tolerance.absolute))}
    if form.relative is None or (form.relative == "rel" and not tolerance.relative):
        return {form.absolute: tolerance.absolute}
    return {form.relative: tolerance.relative, form.absolute: tolerance.absolute}
