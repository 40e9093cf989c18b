"""Sweep a test's seeds while its checks are measured."""

import time
from collections.abc import Callable
from contextlib import ExitStack

from pytest_gpudet._harness.runners.case import Case
from pytest_gpudet._libraries import problems
from pytest_gpudet._margins.listening import watch_checks
from pytest_gpudet._margins.margin import Margins
from pytest_gpudet._margins.meter import Meter
from pytest_gpudet._margins.search import Search, conclude
from pytest_gpudet._runs.findings import Findings
from pytest_gpudet._runs.noise import NoiseFilter
from pytest_gpudet._runs.repeats import sweep


def measured_sweep(case: Case, noise: NoiseFilter, seeds: int, *, last: bool) -> Findings:
    """Run the sweep, and store the checks' margins in `case`."""
    meter, cut_short = Meter(noise.run), False
    with ExitStack() as stack:
        watch_checks(stack, meter.hear)
        if case.session.options.margins:
            search = Search(meter, _clock(case, stack))
            findings = search(noise.fresh, case.schedule, case.seed, seeds)
            cut_short = search.cut_short
        else:
            findings = sweep(meter, noise.fresh, case.schedule, case.seed, seeds, last=last)
    with problems.contained("work out the margins"):
        case.margins = _shortened(case, conclude(meter, findings, cut_short=cut_short))
    return findings


def _clock(case: Case, stack: ExitStack) -> Callable[[], bool]:
    """Return a function that checks the time budget. Closing `stack` charges the total budget."""
    total, inquiries = case.session.options.total_budget, case.session.inquiries
    allowed, started = case.budget, time.monotonic()
    if total is not None:
        allowed = min(allowed, total - inquiries.seconds())
        stack.callback(lambda: inquiries.add(time.monotonic() - started, None))
    return lambda: time.monotonic() - started < allowed


def _shortened(case: Case, margins: Margins) -> Margins:
    shorten = case.session.names.shorten
    found = (
        x._replace(where=shorten(x.where), via=x.via and shorten(x.via)) for x in margins.checks
    )
    return margins._replace(checks=tuple(found), unread=tuple(map(shorten, margins.unread)))
