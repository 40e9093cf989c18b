"""What must happen before the first conftest is imported."""

import os
import sys
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

import pytest

from pytest_gpudet._harness import compat
from pytest_gpudet._harness.config.options import Options, read_options
from pytest_gpudet._libraries import problems
from pytest_gpudet._patching.attributes import replace
from pytest_gpudet._seeding.generators import WatchedSeeding
from pytest_gpudet._seeding.seeds import fresh_seed

if TYPE_CHECKING:
    from pytest_gpudet._conditions.thread_counts import ThreadCounts
    from pytest_gpudet._devices.preallocation import Preallocation
    from pytest_gpudet._harness.config.child import Child
    from pytest_gpudet._harness.config.launch import Launcher

_WORKER = "PYTEST_XDIST_WORKER"
_KEY = pytest.StashKey["Startup"]()


class Startup:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.problems: list[str] = []
        """Errors in our own work, which have yet to be shown as warnings."""
        config.add_cleanup(replace(problems, "listener", self._note))
        if "GPUDET_CHANNEL" in os.environ:  # a pytest that a test has started keeps its own values
            del os.environ["GPUDET_CHANNEL"]
        self.child: Child | None = None
        self.thread_counts: ThreadCounts | None = None
        self.preallocation: Preallocation | None = None
        self._home: str | None = None
        if (child := sys.modules.get(f"{__package__}.child")) and child.orders:
            self.child = child.Child(config, *child.orders.pop(), self.problems)
        options = Options()
        with suppress(pytest.UsageError):  # raised again once all the flags have been read
            self._prepare(options := read_options(config, config.known_args_namespace))
        # Fresh processes start from these, and not from what tests have made of them.
        self.environ = dict(os.environ)
        self.path = list(sys.path)
        self.fresh_seed = fresh_seed()
        """The base seed, if nothing gives one."""
        if options.diagnose and self.child is None:
            self._prepare_fresh_processes(options)
        if options.enforce:
            from pytest_gpudet._conditions import enforcing

            config.add_cleanup(enforcing.begin())
        self.flag_groups = compat.flag_groups(config)  # as yet without the conftests' flags
        self.seeding = WatchedSeeding(fresh_seed())
        """Until the first test, to learn which generators the conftests seed."""
        config.add_cleanup(self.seeding.close)

    @cached_property
    def launcher(self) -> "Launcher":
        from pytest_gpudet._harness.config.launch import Launcher

        return Launcher(self._config, self.environ, self.path)

    def _prepare_fresh_processes(self, options: Options) -> None:
        self.launcher.record_imports()
        given = vars(self._config.known_args_namespace)
        has_workers = given.get("numprocesses") or given.get("tx") or _WORKER in os.environ
        if has_workers or given.get("collectonly"):  # workers would leave no core spare
            return
        seed = options.seed if isinstance(options.seed, int) else self.fresh_seed
        launcher = self.launcher
        with problems.contained("start a process ahead of time"):
            if not options.audit:
                launcher.start_early(launcher.control_process(seed), for_one_module=True)
            elif options.processes is None:
                launcher.start_early(launcher.second_process(seed), for_one_module=False)

    def _note(self, problem: str) -> None:
        if problem not in self.problems:
            self.problems.append(problem)

    def _prepare(self, options: Options) -> None:
        in_worker = _WORKER in os.environ and self.child is None
        if in_worker:
            from pytest_gpudet._harness.config.home import move_home

            self._home = move_home(self._config, options)
        if options.values != "auto":
            from pytest_gpudet._values.unasked.operands import announce_operand, operands

            self._config.add_cleanup(compat.pass_on_operands(operands, announce_operand))
        if options.sweep:
            from pytest_gpudet._margins.instrument import instrument, instrument_imports

            self._config.add_cleanup(compat.around_rewriting(instrument))
            self._config.add_cleanup(instrument_imports())
        if options.diagnose or "threads" in options.shake:
            from pytest_gpudet._conditions.thread_counts import ThreadCounts

            self.thread_counts = ThreadCounts()
            self._config.add_cleanup(self.thread_counts.collected)
        starts_others = options.diagnose or options.processes or options.sanitize or options.audit
        if starts_others or self._shares_devices(options, in_worker):
            self.share_gpus()

    def _shares_devices(self, options: Options, in_worker: bool) -> bool:
        if in_worker:
            spread = os.environ.get("PYTEST_XDIST_WORKER_COUNT") != "1"
        else:
            given = vars(self._config.known_args_namespace)
            spread = given.get("numprocesses") not in (None, 0, 1) or bool(given.get("tx"))
        if not spread or options.devices.startswith("cpu"):
            return spread and options.devices != "cpu"
        from pytest_gpudet._devices.discovery import has_driver

        return has_driver()

    def share_gpus(self) -> "Preallocation":
        """Prepare for other processes of ours to use the same GPUs."""
        if self.preallocation is None:
            from pytest_gpudet._devices.preallocation import Preallocation

            self.preallocation = Preallocation()
            self._config.add_cleanup(self.preallocation.close)
        return self.preallocation

    def collected(self) -> None:
        """Finish starting up, now that every conftest and test module has been imported."""
        if self.thread_counts is not None:
            self.thread_counts.collected()
        if self._home is not None:
            from pytest_gpudet._harness.config.home import settle_home

            self.environ |= settle_home(self._home)


def startup(config: pytest.Config) -> Startup:
    if _KEY not in config.stash:
        config.stash[_KEY] = Startup(config)
    return config.stash[_KEY]
