"""Measure the checks that one run makes, in the process that makes them."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from itertools import islice
from types import FrameType
from typing import NamedTuple

from pytest_gpudet._margins import hooks
from pytest_gpudet._margins.formulas import FORMULAS
from pytest_gpudet._margins.readings import Reading
from pytest_gpudet._patching.callers import frame_owner, own_stack
from pytest_gpudet._patching.ownership import Owner
from pytest_gpudet._values import active, checks
from pytest_gpudet._values.checks import Check
from pytest_gpudet._values.run import Run


class Site(NamedTuple):
    stack: tuple[str, ...]  # the user's lines, since one helper may serve checks of both kinds
    function: str
    instruction: int = 0  # of a bare comparison, since `low < x < high` is two checks


class Readings:
    """The worst reading of each check in one run. It can be pickled."""

    def __init__(self) -> None:
        self.by_site: dict[Site, Reading] = {}  # the latest check comes last
        self.unread: set[str] = set()  # the lines whose operands could not be read
        self._run: Run | None = None  # the first that was heard; experiments may follow it

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_run": None}

    def hear(self, check: Check) -> None:
        formula, run = FORMULAS.get(check.function), active.run
        if formula is None or check.kind == "shape":
            return
        if run is None or run.is_fixture or run.is_paused():
            return
        self._run = self._run or run
        is_librarys = check.kind == "function" and frame_owner(check.caller) is not Owner.USER
        if self._run is not run or is_librarys or not (stack := own_stack(check.caller)):
            return
        instruction = check.caller.f_lasti if check.function == "assert" else 0
        site = Site(stack, _as_called(check.function, check.caller), instruction)
        try:
            a, b = islice(check.arguments.values(), 2)
            for reading in filter(None, formula(a, b, check.arguments)):
                earlier = self.by_site.pop(site, None)
                self.by_site[site] = earlier.joined(reading) if earlier else reading
        except Exception:  # the check itself will report bad operands
            self.unread.add(stack[-1])


def watch_checks(stack: ExitStack, hear: Callable[[Check], None]) -> None:
    """Call `hear` for every kind of check, until `stack` closes."""
    checks.watch(stack, hear, everything=True)
    if pytest := sys.modules.get("pytest"):
        approxes: list[type] = type(pytest.approx(0.0)).__mro__[1].__subclasses__()
        stack.callback(hooks.watch_approx([each for each in approxes if "__eq__" in vars(each)]))


def _as_called(function: str, caller: FrameType) -> str:
    """Return the name that the user called, if that function forwards to this one."""
    module, name = caller.f_globals.get("__name__", ""), caller.f_code.co_name
    if module.startswith(("cupy.testing.", "torch.testing.")) and name.startswith("assert_"):
        return f"{module.partition('.')[0]}.testing.{name}"
    return function
