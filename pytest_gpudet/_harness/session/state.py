"""The state of a pytest invocation in one process."""

import os
import shutil
import sys
import warnings
from collections.abc import Container, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

from pytest_gpudet._harness import neighbours
from pytest_gpudet._harness.config.options import read_options
from pytest_gpudet._harness.config.plan import Plan, plan_for
from pytest_gpudet._harness.config.startup import startup
from pytest_gpudet._harness.names import Name, Names
from pytest_gpudet._harness.session.builds import Builds
from pytest_gpudet._harness.session.fixture_values import FixtureValues
from pytest_gpudet._harness.session.isolation import Isolation, Pin
from pytest_gpudet._harness.session.reproduce import Commands
from pytest_gpudet._harness.session.traces import TraceFolders, open_folders
from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.problems import contained
from pytest_gpudet._patching.attributes import replace
from pytest_gpudet._report.crash_note import NoteFile
from pytest_gpudet._report.progress import Progress
from pytest_gpudet._report.words import ON_HIDDEN, header, printable
from pytest_gpudet._seeding.seeds import MAX_SEED, derive
from pytest_gpudet._values import secrets

if TYPE_CHECKING:
    from pytest_gpudet._harness.session.devices import Devices
    from pytest_gpudet._harness.session.inquiries import Inquiries
    from pytest_gpudet._values.baselines.baseline import Baseline

_LAST_SEED = "gpudet/seed"
_Node = pytest.Module | pytest.Item


class Orders(NamedTuple):
    """What the xdist controller tells a worker, or a parent its fresh process."""

    base_seed: int
    run_id: str
    notes_folder: str | None


class Session:
    """The plugin's state, created when pytest is configured.

    `prepare` gives it the collected tests, and each test that has run is added to `history`.
    """

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.start = startup(config)
        self.options = options = read_options(config, config.option)
        child, sent = self.start.child, getattr(config, "workerinput", {}).get("gpudet")
        self.orders: Orders | None = Orders(*sent) if sent else None
        """None unless this is an xdist worker or a fresh process."""
        if child is not None and child.has_runs:
            self.orders = Orders(child.request.base_seed, "", None)
        self.baseline = self._read_baseline()
        seed = self.orders.base_seed if self.orders else self._given_seed()
        has_runs = child is not None and child.has_runs
        self.traces = (
            TraceFolders()
            if has_runs
            else open_folders(config, options, seed, is_child=child is not None)
        )
        seed = self.traces.base_seed if seed is None else seed
        self.base_seed = self.start.fresh_seed if seed is None else seed
        self.run_id = self.orders.run_id if self.orders else os.urandom(6).hex()
        self.names = Names(config)
        # A baseline must not depend on earlier tests, or on how often a fixture was built.
        builds = Builds(
            getattr(config, "workerinput", {}).get("workerid"),
            by_parameters=self.baseline is None or self.baseline.distinct_fixtures,
            by_count=options.baseline is None and not options.traces,
        )
        if child is not None:
            child.restrain(options)
        self.known = self._read_known()
        self.fixture_values = FixtureValues()
        self.isolation = Isolation(
            config, self.names, self.base_seed, options, builds, self.fixture_values
        )
        self.commands = Commands(config, options, self.names, self.start, self.base_seed, builds)
        # Decided once and early, since every process must give a value the same name.
        config.add_cleanup(replace(secrets, "hidden", self.commands.hidden_values().copy))
        self.program_settings: dict[str, str] = {}  # as the command's program had them
        self.timeouts = neighbours.Timeouts()
        self.progress = Progress(wanted=self.orders is None)
        self.note = NoteFile(None, "", 0)
        self.has_summary = True
        self._interruptible = False
        self.plans: dict[pytest.Item, Plan] = {}
        self.modules: list[pytest.Module] = []  # what it has imported
        self.history: list[pytest.Item] = []  # what this process has run
        if self.start.preallocation is not None:
            self.start.preallocation.turn_off()
        if options.devices == "cuda" and not self.orders and not self.devices.pool:
            problem = self.devices.discovery.problem
            raise pytest.UsageError(f"--gpudet-devices=cuda found no usable GPU: {problem}")
        if options.sanitize and not self.orders:
            self._require_sanitizer()

    def _require_sanitizer(self) -> None:
        from pytest_gpudet._devices import sanitizer
        from pytest_gpudet._devices.device import gpu_numbers

        if not gpu_numbers(self.devices.pool):
            asked = self.options.devices.startswith("cpu")
            why = "--gpudet-devices names the CPU" if asked else self.devices.discovery.problem
            raise pytest.UsageError(f"--gpudet-sanitize needs a GPU: {why}")
        if sanitizer.find() is None:
            raise pytest.UsageError(
                "--gpudet-sanitize needs compute-sanitizer. It comes with the CUDA toolkit, and "
                "with `pip install nvidia-cuda-sanitizer-api`"
            )

    @cached_property
    def devices(self) -> "Devices":
        from pytest_gpudet._harness.session.devices import Devices

        devices = Devices(self.options)
        self.config.add_cleanup(devices.close)
        return devices

    @cached_property
    def retriers(self) -> list[object]:
        return neighbours.retriers(self.config)

    @cached_property
    def notes_folder(self) -> Path | None:
        """Where each process keeps its crash note."""
        if self.orders:
            return Path(self.orders.notes_folder) if self.orders.notes_folder else None
        try:
            return self.config.cache.mkdir("gpudet")
        except (AttributeError, OSError):  # no cache plugin, or a read-only checkout
            if not getattr(self.config.option, "tx", None):
                return None
        import tempfile

        folder = tempfile.TemporaryDirectory(prefix="gpudet-", ignore_cleanup_errors=True)
        self.config.add_cleanup(folder.cleanup)
        return Path(folder.name)

    @cached_property
    def inquiries(self) -> "Inquiries":
        from pytest_gpudet._harness.session.inquiries import Inquiries

        return Inquiries(self._inquiries_folder() if self.orders else None)

    def forget_inquiries(self) -> None:
        """Delete the diagnoses that xdist's workers shared, once the workers have ended."""
        if folder := self._inquiries_folder():
            shutil.rmtree(folder, ignore_errors=True)

    def _inquiries_folder(self) -> Path | None:
        return self.notes_folder and self.notes_folder / f"inquiries-{self.run_id}"

    def seed_for(self, name: Name) -> int:
        if self.options.test_seed is not None:
            return self.options.test_seed
        return derive(self.base_seed, name.stable)

    def earlier(self) -> dict[str, _Node]:
        """Return the modules imported and then the tests run, by their stable names."""
        nodes: list[_Node] = [*self.modules, *self.history]
        return {self.names.of(each).stable: each for each in nodes}

    def as_imported(self, nodes: Sequence[_Node]) -> list[_Node]:
        """Sort nodes by the order in which their files were imported."""
        places = {each.path: place for place, each in enumerate(self.modules)}
        return sorted(nodes, key=lambda node: places.get(node.path, len(places)))

    def save_seed(self) -> None:
        """Save the base seed before any test runs, so that `last` works after a crash."""
        if hasattr(self.config, "cache") and not self.config.option.collectonly:
            self.config.cache.set(_LAST_SEED, self.base_seed)

    def leave_to_conftests(self, root: pytest.Session) -> None:
        """Stop seeding the generators that conftests have seeded, in a hook or at import."""
        seeded = self.start.seeding.seeded_by_user() - self.isolation.pinned()
        self.isolation.pin(root, seeded, Pin("a conftest"))

    def load_random_sources(self) -> None:
        results = self.config.hook.pytest_gpudet_random_sources()
        if not results:
            return
        from pytest_gpudet._libraries.custom import Custom, RandomSource
        from pytest_gpudet._values.recorder import comparable

        extra = {}
        for result in results:
            for source in result if isinstance(result, list | tuple) else [None]:
                if not isinstance(source, RandomSource) or not all(map(callable, source[1:])):
                    raise pytest.UsageError(
                        "pytest_gpudet_random_sources must return a list of "
                        f"RandomSource(name, seed, get_state, set_state), got {result!r}"
                    )
                extra[source.name] = custom = Custom(source, comparable)
                try:
                    custom.replace(MAX_SEED)()
                except Exception as error:
                    problem = f"cannot be seeded with {MAX_SEED} and restored: {error!r}"
                    raise pytest.UsageError(f"RandomSource {source.name!r} {problem}") from None
        previous, registry.extra = registry.extra, list(extra.values())
        self.config.add_cleanup(lambda: setattr(registry, "extra", previous))

    def prepare(self, items: list[pytest.Item]) -> None:
        """Plan the tests, once they are collected."""
        self.start.collected()
        self.plans = {item: plan for item in items if (plan := plan_for(item, self.options))}
        if self.options.isolate == "marked":
            asking = (item for item, plan in self.plans.items() if plan.overrides_suite)
            self.isolation.wanted = {n for x in asking for n in getattr(x, "fixturenames", ())}
        if (child := self.start.child) and child.has_runs and items:
            # The earlier tests run only for their side effects. The last is the requested one.
            for item, plan in self.plans.items():
                self.plans[item] = plan._replace(processes=0, second_interpreter=False)
            has_seed = self.options.test_seed is not None
            self.plans.setdefault(items[-1], Plan(overrides_suite=has_seed))
        if items and not self.config.option.collectonly:
            worker = getattr(self.config, "workerinput", {}).get("workerid", "main")
            self.note.close()
            self.note = NoteFile(self.notes_folder, f"{self.run_id}-{worker}", self.base_seed)
            self.config.add_cleanup(self.note.close)
        if any(plan.processes or plan.second_interpreter for plan in self.plans.values()):
            self.start.share_gpus().turn_off()
        if self.plans and not self.config.option.collectonly:
            from pytest_gpudet._values import channel

            self.fixture_values.wanted = True
            with contained("listen to child processes"):
                self.config.add_cleanup(channel.listen(child.folder if child else None))
            self.catch_sigterm()

    def catch_sigterm(self) -> None:
        """Treat SIGTERM as Ctrl-C. Only a process that has something to clean up asks for this."""
        if not self._interruptible:
            from pytest_gpudet._harness.session.sigterm import interrupt_on_sigterm

            self._interruptible = True
            self.config.add_cleanup(interrupt_on_sigterm())

    def reveal_on_a_terminal(self) -> None:
        """On a terminal, show reproduce commands unredacted, since the user typed their values."""
        if not (secrets.hidden() and sys.stdout.isatty()):
            return
        if terminal := self.config.pluginmanager.get_plugin("terminalreporter"):
            writer = terminal.config.get_terminal_writer()

            def write(text: str, real: Any = writer.write, **options: bool) -> None:
                real(self.commands.revealed(text).replace(f"\n  {ON_HIDDEN}", ""), **options)

            writer.write = write

    def header(self) -> list[str]:
        lines = [header(self.base_seed)]
        if self.start.preallocation and self.start.preallocation.turned_off:
            lines.append(
                "gpudet: XLA_PYTHON_CLIENT_PREALLOCATE=false, so that JAX leaves GPU memory for "
                "other processes"
            )
        return lines

    def show_problems(self, nodeid: str = "") -> None:
        """Show gpudet's errors as warnings, bypassing filters that could raise them."""
        while self.start.problems:
            text = printable(self.start.problems.pop(0))
            kind = pytest.PytestWarning
            warning = warnings.WarningMessage(kind(text), kind, "pytest-gpudet", 0)
            given = {"warning_message": warning, "nodeid": nodeid, "location": None}
            when = "runtest" if nodeid else "collect"
            self.config.hook.pytest_warning_recorded.call_historic(kwargs={**given, "when": when})

    def _read_known(self) -> Container[str]:
        if (path := self._existing("known")) is None:
            return ()
        from pytest_gpudet._harness.config import known

        try:
            text = known.read(path)
            if self.options.known_update:
                known.check_is_list(path, text)
            return known.Known(text)
        except known.KnownError as error:
            raise pytest.UsageError(f"--gpudet-known: {error}") from None

    def _read_baseline(self) -> "Baseline | None":
        if (path := self._existing("baseline")) is None:
            return None
        from pytest_gpudet._values.baselines.baseline import Baseline, BaselineError

        try:
            return Baseline.read(path)
        except BaselineError as error:
            raise pytest.UsageError(f"--gpudet-baseline: {error}") from None

    def _existing(self, option: str) -> Path | None:
        """Return the file that an option names, unless this session is to create it."""
        path: Path | None = getattr(self.options, option)
        if path is None or path.exists():
            return path
        if getattr(self.options, f"{option}_update"):
            return None
        flag = f"--gpudet-{option}"
        raise pytest.UsageError(f"{flag}: {path} does not exist; {flag}-update creates it")

    def _given_seed(self) -> int | None:
        seed = self.options.seed
        if isinstance(seed, str):
            cache = getattr(self.config, "cache", None)
            seed = cache.get(_LAST_SEED, None) if cache else None
            if type(seed) is not int or not 0 <= seed <= MAX_SEED:
                why = "no earlier run has stored one" if cache else "pytest's cache is turned off"
                raise pytest.UsageError(f"--gpudet-seed=last has no seed to reuse: {why}")
        if self.baseline is None:
            return seed
        if seed not in (None, self.baseline.seed):
            raise pytest.UsageError(
                f"--gpudet-seed={seed} is not the seed of {self.options.baseline}, which is "
                f"{self.baseline.seed}; leave it out, or start another baseline"
            )
        return self.baseline.seed


SESSION = pytest.StashKey[Session]()
