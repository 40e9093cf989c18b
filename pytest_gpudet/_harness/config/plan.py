"""Combine the flags, the marker and the ini keys into a plan for one test."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import pytest

from pytest_gpudet._harness import neighbours
from pytest_gpudet._harness.config import marker
from pytest_gpudet._harness.config.options import Options


class Plan(NamedTuple):
    """What is asked of a test. Its `Case` turns this into a seed, devices and a schedule."""

    repeats: int = 1
    devices: int = 0  # leased
    across_devices: bool = True
    processes: int = 0
    second_interpreter: bool = False  # it also runs in the audit's second process
    seeds: int = 1
    pinned_seed: int | None = None
    repeated: bool = False  # it has the mark, or --gpudet-repeat applies
    overrides_suite: bool = False  # our seeds take precedence over any that the suite has set
    problem: str | None = None  # what is wrong with its marker


def plan_for(item: pytest.Item, options: Options) -> Plan | None:
    """Plan a test. Returns None if it only needs its seeds, and pytest can run it as usual."""
    try:
        mark = marker.arguments(item)
    except marker.MarkError as error:
        return Plan(problem=str(error))
    uses_fixture = "gpudet" in getattr(item, "fixturenames", ())
    locks = bool(options.lock) and _locks(item, options.lock)
    repeated = mark is not None or options.repeat is not None
    overrides_suite = repeated or uses_fixture or options.sweep is not None
    watched = any((options.rerun, options.diagnose, options.baseline, options.traces))
    watched |= bool(options.shake or options.pin_entropy)
    watched |= options.test_seed is not None and neighbours.is_hypothesis_test(item)
    if not (overrides_suite or locks or (watched and not neighbours.is_forked(item))):
        return None

    def choose(option: str, argument: str, default: Any) -> Any:
        """The flag wins over the mark, and the mark over the ini key."""
        from_options, from_mark = getattr(options, option), (mark or {}).get(argument)
        if option not in options.flagged and from_mark is not None:
            return from_mark
        return default if from_options is None else from_options

    pinned_seed = choose("test_seed", "seed", None)
    processes = choose("processes", "processes", None)
    return Plan(
        repeats=choose("repeat", "repeats", 3) if repeated else 1,
        devices=int(uses_fixture or locks) if mark is None else mark.get("devices", 1),
        across_devices=(mark or {}).get("across_devices", True),
        processes=(processes or 0) if repeated else 0,
        second_interpreter=options.audit and processes is None,
        seeds=(options.sweep or 1) if pinned_seed is None else 1,
        pinned_seed=pinned_seed,
        repeated=repeated,
        overrides_suite=overrides_suite or pinned_seed is not None,
    )


def _locks(item: pytest.Item, lock: tuple[str, ...]) -> bool:
    return lock == ("all",) or any(mark.name in lock for mark in item.iter_markers())


def unknown_locks(config: pytest.Config, items: list[Any], lock: tuple[str, ...]) -> Iterator[str]:
    """Yield a warning for each mark to lock by that is neither registered nor on any test."""
    import difflib

    known = {re.split(r"[:(]", line)[0].strip() for line in config.getini("markers")}
    known |= {"all", "none", *(mark.name for item in items for mark in item.iter_markers())}
    spelled = {name.lower(): name for name in known}
    for name in (each for each in lock if each not in known):
        near = difflib.get_close_matches(name.lower(), spelled, 1)
        yield (
            f"gpudet_lock (--gpudet-lock) names the mark {name!r}, which no test has, so it locks "
            f"nothing.{f' Did you mean {spelled[near[0]]!r}?' if near else ''}"
        )
