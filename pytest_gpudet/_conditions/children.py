"""Carry a run's entropy and clock into the Python processes that it spawns.

A forked child inherits them. A spawned one starts afresh, and its global generators seed
themselves from entropy, so there a draw from one of them counts as reading entropy.
"""

import importlib
import itertools
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

from pytest_gpudet._conditions import clock, entropy
from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._libraries import problems, registry
from pytest_gpudet._patching import ownership
from pytest_gpudet._patching.attributes import replace_variable
from pytest_gpudet._patching.callers import Place, find_caller, own_stack, site_of
from pytest_gpudet._patching.following import follow
from pytest_gpudet._patching.functions import patch
from pytest_gpudet._patching.statements import statements
from pytest_gpudet._recording.callees import library_call
from pytest_gpudet._seeding.generators import WatchedSeeding, positions
from pytest_gpudet._seeding.seeds import derive
from pytest_gpudet._tracing.sites import Sites

_LOKY = "joblib.externals.loky.backend.spawn"
_VARIABLE = "GPUDET_CONDITIONS"  # for the ranks of a program, which a launcher starts
_MOST_LINES = 2000  # after which a child is no longer watched for draws
_in_force = ExitStack()  # in a child, for as long as it lives


def reach(stack: ExitStack, conditions: Conditions) -> None:
    """Until `stack` closes, the children that multiprocessing and joblib spawn get `conditions`."""
    numbers = itertools.count()

    def prepare(frame: FrameType, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        number = 0 if conditions.entropy_repeats else next(numbers)
        return {**real(*args, **kwargs), "gpudet": _Orders(conditions, number)}

    def restart() -> None:
        registry.each("restart the workers of", lambda library: library.restart_workers())

    restart()
    stack.callback(restart)
    spawners = importlib.import_module("multiprocessing.spawn"), sys.modules.get(_LOKY)
    for module in filter(None, spawners):
        stack.callback(patch(module, "get_preparation_data", prepare))
    orders = pickle.dumps((conditions, ownership.adopted()))
    stack.callback(replace_variable(_VARIABLE, orders.hex()))


def begin_in_rank() -> None:
    """Puts the run's conditions into effect in a rank, as its interpreter starts."""
    conditions, own_packages = pickle.loads(bytes.fromhex(os.environ.pop(_VARIABLE)))
    _begin(conditions, int(os.environ["RANK"]), own_packages)


class _Orders:
    """Takes effect as the child unpickles it."""

    def __init__(self, conditions: Conditions, number: int) -> None:
        self._arguments = conditions, number, ownership.adopted()

    def __reduce__(self) -> Any:
        return _begin, self._arguments


def _begin(conditions: Conditions, number: int, own_packages: list[str]) -> None:
    problems.listener = lambda problem: None
    with problems.contained("reach a child process"):
        for each in own_packages:
            ownership.adopt(each)
        if conditions.entropy is not None:
            conditions = conditions._replace(entropy=derive(conditions.entropy, f"child {number}"))
            sites = Sites("entropy", {})
            restart_draws = entropy.control(_in_force, conditions, sites)
            follow(_Draws(conditions, sites, restart_draws).enter, lambda: False)
        if conditions.clock_start is not None or conditions.clock_shift is not None:
            clock.control(_in_force, conditions, Sites("clock", {}))


class _Draws:
    """Seeds a child's global generators from the pinned entropy, and notes the lines that draw."""

    def __init__(self, conditions: Conditions, sites: Sites, restart: Callable[[], None]) -> None:
        self._conditions, self._sites, self._restart = conditions, sites, restart
        self._own: set[str] = set()  # the generators that the child has seeded itself
        self._seeding = WatchedSeeding(conditions.entropy or 0, count_draws=True)
        self._positions = positions()
        self._lines = itertools.count()

    def enter(self, frame: FrameType) -> Any:
        caller = find_caller(frame.f_back)
        if own_stack(frame.f_back) and caller is not None:
            self._check(caller.frame, caller.frame.f_lineno)
        elif self._conditions.entropy_repeats:  # a task begins, on whichever worker was free
            self._restart()
            self._reseed(0)
        line = frame.f_lineno

        def on_event(frame: FrameType, event: str, argument: object) -> Any:
            nonlocal line
            self._check(frame, line)
            line = frame.f_lineno
            if event == "line" and site_of(frame) in self._conditions.instruments.perturbed_lines:
                self._reseed(1)
            return on_event

        return on_event

    def _reseed(self, step: int) -> None:
        self._own |= self._seeding.seeded_by_user()
        self._seeding.close()
        seed = (self._conditions.entropy or 0) ^ step
        self._seeding = WatchedSeeding(seed, self._own, count_draws=True)
        self._positions = positions()

    def _check(self, frame: FrameType, line: int) -> None:
        if next(self._lines) > _MOST_LINES:
            return
        before = (self._seeding.starts or {}) | self._positions  # a library may have loaded since
        self._positions = positions()
        moved = {name for name, now in self._positions.items() if before.get(name, now) != now}
        if moved and moved - self._own - self._seeding.seeded_by_user():
            file = frame.f_code.co_filename
            statement, where = statements(file).get(line), f"{file}:{line}"
            op = library_call(statement, frame)[0] if statement else None
            self._sites.add(Place(where, (*own_stack(frame.f_back), where), op))
