"""Seed each test, module and shared fixture separately, except where the suite seeds itself."""

import os
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import pytest

from pytest_gpudet._harness import neighbours
from pytest_gpudet._harness.config.options import Options
from pytest_gpudet._harness.names import Names
from pytest_gpudet._harness.session.builds import Builds
from pytest_gpudet._harness.session.fixture_values import FixtureValues
from pytest_gpudet._libraries import registry
from pytest_gpudet._patching.attributes import Undo
from pytest_gpudet._patching.ownership import file_of, is_own
from pytest_gpudet._seeding.generators import Seeding, WatchedSeeding, checkpoints, positions
from pytest_gpudet._seeding.seeds import derive

_EVERYWHERE = None  # the scope of what a helper module seeds, as it is imported only once


class Pin(NamedTuple):
    """Where the suite has seeded a generator, which gpudet therefore leaves alone."""

    by: str
    scope: Any = None  # the node whose tests alone decide its numbers, if there is one


class Inheritance(NamedTuple):
    """The suite-seeded generators in one run, and which of them the run drew from."""

    pins: Mapping[str, Pin] = {}
    drawn: Container[str] = ()

    def described(self) -> list[tuple[str, str, bool]]:
        return [(name, pin.by, name in self.drawn) for name, pin in self.pins.items()]

    def scope(self, item: pytest.Item) -> Any:
        """Return what must run for the test to draw the same numbers, or None for everything."""
        scopes = [pin.scope for name, pin in self.pins.items() if name in self.drawn]
        return None if None in scopes else min([item, *scopes], key=lambda x: len(x.listchain()))


class Isolation:
    def __init__(
        self,
        config: pytest.Config,
        names: Names,
        base_seed: int,
        options: Options,
        builds: Builds,
        fixture_values: FixtureValues,
    ) -> None:
        self._names = names
        self._base_seed = base_seed
        self.builds = builds
        self._fixture_values = fixture_values
        self._all = options.isolate == "all"
        self._searching = bool(options.rerun or options.diagnose or options.sweep)
        self.wanted: Container[str] = ()  # fixtures to seed even within a test that is not seeded
        # By scope and fixture:
        self._base_seed_consumers: dict[tuple[object, str | None], str] = {}
        self._randomly = neighbours.Randomly.find(config)
        self._pins: dict[object, dict[str, Pin]] = {}
        self._seeding: Seeding | None = None
        self._test: tuple[pytest.Item, bool] | None = None
        # The initial states of the generators that we did not seed for the current test:
        self._left: dict[str, Pin] = {}
        self._positions: dict[str, object] = {}
        self._checkpoints: list[Undo] = []

    # What the suite has seeded

    def pin(self, node: object, generators: set[str], pin: Pin) -> None:
        # Under pytest-randomly, a suite's own seeds never reach a test.
        if generators and self._randomly is None:
            self._pins.setdefault(node, {}).update(dict.fromkeys(generators, pin))

    def pinned(self) -> set[str]:
        return {name for pins in self._pins.values() for name in pins}

    def _pins_on(self, node: Any) -> dict[str, Pin]:
        found: dict[str, Pin] = {}
        for each in (_EVERYWHERE, *node.listchain()):
            found |= self._pins.get(each, {})
        return found

    def _unpin(self, node: object, generators: set[str]) -> None:
        for name in generators:
            self._pins.get(node, {}).pop(name, None)

    def _helper_seeds(self, module: str, generator: str) -> bool:
        """Handle a module that seeded a generator at import. Only the user's modules may."""
        if own := is_own(module):
            self.pin(_EVERYWHERE, {generator}, Pin(f"the import of {module}"))
        return own

    # Tests

    def begin(self, item: pytest.Item, seed: int, overrides_suite: bool) -> bool:
        """Seed the generators for a run. Returns False if gpudet does not seed this test."""
        ours, self._test = overrides_suite or self._all, (item, overrides_suite)
        if self._seeding is not None:  # from the previous run, or the previous test
            self._seeding.restart(seed)
        elif ours:
            left = self._pins_on(item) if self._pins and not overrides_suite else {}
            self._seeding = Seeding(seed, left, None if overrides_suite else self._helper_seeds)
            if left or self._checkpoints:
                self._note_start(left)
        else:
            self._note_unseeded()
        if self._randomly is not None:
            self._randomly.hand_over(seed if ours else None)
        return ours

    def end(self) -> None:
        seeding, self._seeding, self._test = self._seeding, None, None
        if seeding is not None:
            seeding.close()

    def end_before(self, following: pytest.Item) -> None:
        """Like `end`, but skip restoring the generators that `following` will seed anyway."""
        seeding, is_pinned = self._seeding, self._pins and self._pins_on(following)
        if seeding is None or is_pinned or not seeding.covers_all:
            self.end()

    def _note_unseeded(self) -> None:
        self._left, self._checkpoints = {}, list(checkpoints().values()) if self._searching else []

    def _note_start(self, left: dict[str, Pin]) -> None:
        self._positions = positions() if left else {}
        self._left = {name: pin for name, pin in left.items() if name in self._positions}
        self._checkpoints = [x for name, x in checkpoints().items() if name in left] if left else []

    def rewinds(self) -> list[Undo]:
        """Return functions that restore the suite-seeded generators for a rerun."""
        return self._checkpoints

    def inheritance(self) -> Inheritance:
        now = positions() if self._left else {}
        drawn = {name for name in self._left if now.get(name) != self._positions[name]}
        return Inheritance(self._left, drawn)

    def base_seed_consumers(self, item: pytest.Item) -> list[str]:
        """Name the imports and shared fixtures that drew for this test, from the base seed."""
        if not self._base_seed_consumers:
            return []
        names = (None, *getattr(item, "fixturenames", ()))
        keys = ((node, name) for node in item.listchain() for name in names)
        return [self._base_seed_consumers[key] for key in keys if key in self._base_seed_consumers]

    # Modules

    @contextmanager
    def collecting(self, collector: pytest.Collector) -> Iterator[None]:
        if not self._all or isinstance(collector, pytest.Session):
            yield
            return
        name = self._names.of(collector).stable
        seed = derive(self._base_seed, f"collection of {name}")
        seeding = WatchedSeeding(seed, self._pins_on(collector), count_draws=self._searching)
        is_folder = isinstance(collector, pytest.Directory)
        claimed: set[str] = set()

        def claim(node: object, by: str) -> None:
            self.pin(node, (seeded := seeding.seeded_by_user()) - claimed, Pin(by))
            claimed.update(seeded)

        def after_import(module: str) -> None:
            file = file_of(module)
            is_helper = file != str(collector.path) and os.path.basename(file) != "conftest.py"
            if is_helper and is_own(module):
                claim(_EVERYWHERE, f"the import of {module}")

        previous, registry.after_import = registry.after_import, after_import
        try:
            yield
        finally:
            registry.after_import = previous
            claim(collector, by := f"the {'conftest in' if is_folder else 'import of'} {name}")
            if self._searching and seeding.drew():
                self._base_seed_consumers[collector, None] = by
            seeding.close()

    # Shared fixtures

    @contextmanager
    def wide_fixture(self, fixturedef: Any, request: Any) -> Iterator[None]:
        """Seed a shared fixture's setup, and its teardown, which often runs within another test."""
        scope, name = request.node, fixturedef.argname
        label = f"{self._names.of(scope).stable} {name} {request.param_index}"
        label, rebuilt = self.builds.name(label, fixturedef, request, self._test and self._test[0])
        teardown = ExitStack()
        fixturedef.addfinalizer(teardown.close)  # finalizers run last to first
        pin = Pin(f"the fixture {name}", None if isinstance(scope, pytest.Session) else scope)
        seeded: set[str] = set()
        count_draws = self._searching or rebuilt > 0 or self.builds.worker is not None

        def keep(seeding: WatchedSeeding) -> None:
            seeded.update(seeding.seeded_by_user())
            self.pin(scope, seeded, pin)
            if count_draws and seeding.drew():
                self._base_seed_consumers[scope, name] = pin.by
                self.builds.drew(name, rebuilt)
            elif seeded:  # it may have drawn before it seeded
                self.builds.drew(name, 0)

        def before_teardown() -> None:
            teardown.callback(self._unpin, scope, seeded)
            teardown.enter_context(self._fixture_values.recording(None))
            spare_seeded = WatchedSeeding.seeded_by_user
            teardown.enter_context(self._outside_test(name, f"teardown of {label}", spare_seeded))

        try:
            with (
                self._fixture_values.recording(fixturedef),
                self._outside_test(name, f"fixture {label}", keep, count_draws),
            ):
                yield
        finally:
            fixturedef.addfinalizer(before_teardown)

    @contextmanager
    def _outside_test(
        self,
        fixture: str,
        label: str,
        after: Callable[[WatchedSeeding], object],
        count_draws: bool = False,
    ) -> Iterator[None]:
        """Run code that does not belong to the current test, with its own seed."""
        seeding, self._seeding = self._seeding, None
        test, self._test = self._test, None

        def lets_seed(module: str, generator: str) -> bool:
            self._helper_seeds(module, generator)
            return True  # the fixture seeded it by importing that module

        try:
            if test is None or (seeding is None and fixture not in self.wanted):
                yield
                return
            item, overrides_suite = test
            resume = seeding and seeding.suspend()
            seed, left = derive(self._base_seed, label), self._pins_on(item)
            own = WatchedSeeding(seed, left, lets_seed, count_draws=count_draws)
            try:
                yield
            finally:
                after(own)
                own.close()
                if resume:
                    resume(left := {} if overrides_suite else self._pins_on(item))
                    self._note_start(left)
        finally:
            self._seeding, self._test = seeding, test
            if test is not None and seeding is None:
                self._note_unseeded()
