"""Compatibility with other pytest plugins."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from itertools import takewhile
from typing import Any

import pytest

_RETRIERS = ("flaky", "pytest_rerunfailures", "pytest_retry")


def _package(plugin: object) -> str:
    name = plugin.__name__ if isinstance(plugin, type(sys)) else type(plugin).__module__
    return name.partition(".")[0]


def retriers(config: pytest.Config) -> list[object]:
    """Return the plugins that could turn one of our failed runs into a pass."""
    return [each for each in config.pluginmanager.get_plugins() if _package(each) in _RETRIERS]


class Randomly:
    """Stops pytest-randomly from reseeding each test, but keeps its shuffling."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._reseed = getattr(sys.modules.get("pytest_randomly"), "_reseed", None)

    @classmethod
    def find(cls, config: pytest.Config) -> "Randomly | None":
        return cls(config) if getattr(config.option, "randomly_reset_seed", False) else None

    def hand_over(self, seed: int | None) -> None:
        """Pass our seed on to its own seeders, such as Faker. With None, it seeds as usual."""
        option = self._config.option
        option.randomly_reset_seed = seed is None
        if seed is not None and self._reseed is not None:
            self._reseed(self._config, seed - option.randomly_seed)


class Timeouts:
    """Gives each run its own pytest-timeout allowance, and suspends it while waiting for a lock."""

    def __init__(self) -> None:
        self._settings: tuple[pytest.Item, Any] | None = None

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> None:
        if not settings.func_only:
            self._settings = item, settings

    def stop(self, item: pytest.Item) -> None:
        if self._settings and self._settings[0] is item:
            item.config.hook.pytest_timeout_cancel_timer(item=item)

    def start(self, stack: ExitStack, item: pytest.Item) -> None:
        if self._settings and self._settings[0] is item:
            item.config.hook.pytest_timeout_set_timer(item=item, settings=self._settings[1])
            stack.callback(self.stop, item)


class GapBetweenTests:
    """The time from the end of our `pytest_runtest_protocol` for one test to its next start."""

    def __init__(self, config: pytest.Config) -> None:
        self._hook = config.hook
        self._seen: object = None
        self._is_empty = False

    def is_empty(self) -> bool:
        """Return True if only pytest's own plugins and xdist's worker run between tests."""
        protocols = self._hook.pytest_runtest_protocol.get_hookimpls()
        listeners = self._hook.pytest_warning_recorded.get_hookimpls()
        if self._seen != (protocols, listeners):
            self._seen = protocols, listeners
            outer = takewhile(lambda x: _package(x.plugin) != "pytest_gpudet", protocols[::-1])
            loops = self._hook.pytest_runtestloop.get_hookimpls()
            loops = [each for each in loops if not (each.wrapper or each.hookwrapper)]
            self._is_empty = all(
                _package(each.plugin) == "_pytest"
                or type(each.plugin).__name__ == "WorkerInteractor"
                for each in (*outer, *listeners, *loops)
            )
        return self._is_empty


def is_hypothesis_test(item: pytest.Item) -> bool:
    return getattr(getattr(item, "obj", None), "is_hypothesis_test", False) is True


def seed_hypothesis(item: Any, seed: int) -> Callable[[], object]:
    """Until undone, a Hypothesis test draws its examples from our seed, unless it has its own."""
    import hypothesis

    test, patch = getattr(item.obj, "__func__", item.obj), pytest.MonkeyPatch()
    machine = getattr(test, "_hypothesis_state_machine_class", None)
    holder = item.cls if machine else test
    name = "settings" if machine else "_hypothesis_internal_use_settings"
    if (settings := getattr(holder, name, None)) is None:
        return patch.undo
    seeded = machine or test
    if getattr(seeded, "_hypothesis_internal_use_seed", None) is None and not settings.derandomize:
        patch.setattr(seeded, "_hypothesis_internal_use_seed", seed, raising=False)
    # With stored examples, one run's failure would become the next run's input. Each run of a
    # method also has a new instance, by design.
    checks = [*{*settings.suppress_health_check, hypothesis.HealthCheck.differing_executors}]
    ours = hypothesis.settings(settings, database=None, suppress_health_check=checks)
    patch.setattr(holder, name, ours)
    return patch.undo


def is_forked(item: pytest.Item) -> bool:
    """Whether pytest-forked would give the test a process of its own."""
    forked = getattr(item.config.option, "forked", None)  # None: it is not installed
    return forked is not None and bool(forked or item.get_closest_marker("forked"))
