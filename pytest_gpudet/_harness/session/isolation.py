"""Streams for each test, module and wide fixture, except where the suite seeds itself."""

import os
import sys
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import pytest

from pytest_gpudet._harness import neighbours
from pytest_gpudet._harness.config.options import Options
from pytest_gpudet._harness.session.names import Names
from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.adapter import Undo
from pytest_gpudet._seeding.generators import Streams, WatchedStreams, sources
from pytest_gpudet._seeding.seeds import derive
from pytest_gpudet._values import active


class Pin(NamedTuple):
    """A generator that the user's code has seeded, and that is therefore left to it."""

    by: str
    scope: Any = None  # the node whose tests alone decide its stream, if there is one


class Isolation:
    def __init__(
        self, config: pytest.Config, names: Names, base_seed: int, options: Options
    ) -> None:
        self._names = names
        self._base_seed = base_seed
        self._all = options.isolate == "all"
        self._searching = bool(options.rerun or options.diagnose or options.sweep)
        self.wanted: Container[str] = ()  # fixtures to seed even within a test that is not seeded
        self._drawers: dict[tuple[object, str | None], str] = {}  # by scope and fixture
        self._unseeded: list[Undo] = []
        self._randomly = neighbours.Randomly.find(config)
        self._pins: dict[object, dict[str, Pin]] = {}
        self._streams: Streams | None = None
        self._test: tuple[pytest.Item, bool] | None = None
        self._inherited: dict[str, tuple[Pin, Callable[[], bool], Undo]] = {}

    def pin(self, node: object, generators: set[str], pin: Pin) -> None:
        # Under pytest-randomly, no such seed ever reached a test.
        if generators and self._randomly is None:
            self._pins.setdefault(node, {}).update(dict.fromkeys(generators, pin))

    def pinned(self) -> set[str]:
        return {name for pins in self._pins.values() for name in pins}

    def _pins_on(self, node: Any) -> dict[str, Pin]:
        found: dict[str, Pin] = {}
        for each in node.listchain():
            found |= self._pins.get(each, {})
        return found

    def begin(self, item: pytest.Item, seed: int, asks: bool) -> bool:
        """Seed a run. False if this test is not ours to seed."""
        ours, self._test = asks or self._all, (item, asks)
        if ours:
            left = self._pins_on(item) if self._pins and not asks else {}
            self._streams = Streams(registry, seed, left)
            if left or self._inherited:
                self._inherit(left)
        else:
            self._mark_unseeded()
        if self._randomly is not None:
            self._randomly.hand_over(seed if ours else None)
        return ours

    def end(self) -> None:
        streams, self._streams, self._test = self._streams, None, None
        self._unseeded = []
        if streams is not None:
            streams.close()

    def _mark_unseeded(self) -> None:
        if self._searching:
            self._unseeded = [source.checkpoint() for source in sources(registry)]

    def _inherit(self, left: dict[str, Pin]) -> None:
        """Note where the generators that are left to the suite stand, as the test proper starts."""
        self._inherited = {}
        for source in sources(registry):
            if source.name in left:

                def moved(source: Any = source, start: object = source.position()) -> bool:
                    return bool(source.position() != start)

                self._inherited[source.name] = left[source.name], moved, source.checkpoint()

    def inherited(self) -> list[Undo]:
        """What gives a rerun the numbers that this run had from its suite."""
        return self._unseeded or [go_back for _, _, go_back in self._inherited.values()]

    def drawers(self, item: pytest.Item) -> list[str]:
        """What drew numbers for the test beforehand, from the base seed and not from its own."""
        names = (None, *getattr(item, "fixturenames", ())) if self._drawers else ()
        keys = ((node, name) for node in item.listchain() for name in names)
        return [self._drawers[key] for key in keys if key in self._drawers]

    def left_alone(self) -> dict[str, tuple[Pin, bool]]:
        """The generators left to the suite in this run, and whether the test drew from each."""
        return {name: (pin, moved()) for name, (pin, moved, _) in self._inherited.items()}

    @contextmanager
    def collecting(self, collector: pytest.Collector) -> Iterator[None]:
        if not self._all or isinstance(collector, pytest.Session):
            yield
            return
        name = self._names.of(collector).stable
        seed = derive(self._base_seed, f"collection of {name}")
        streams = self._watch(seed, collector, importing=True)
        is_folder = isinstance(collector, pytest.Directory)
        claimed: set[str] = set()

        def claim(node: object, by: str) -> None:
            self.pin(node, (seeded := streams.seeded_by_user()) - claimed, Pin(by))
            claimed.update(seeded)

        def after_import(module: str) -> None:
            """A helper module runs once, for its first importer, but seeds for them all."""
            file = getattr(sys.modules.get(module), "__file__", None) or "site-packages"
            if "-packages" in file or not file.startswith(str(collector.config.rootpath)):
                return
            if file == str(collector.path) or os.path.basename(file) == "conftest.py":
                return
            claim(collector.session, f"the import of {module}")

        previous, registry.after_import = registry.after_import, after_import
        try:
            yield
        finally:
            registry.after_import = previous
            claim(collector, by := f"the {'conftest in' if is_folder else 'import of'} {name}")
            if self._searching and streams.drew():
                self._drawers[collector, None] = by
            streams.close()

    def _watch(self, seed: int, node: object, *, importing: bool) -> WatchedStreams:
        left = self._pins_on(node)
        return WatchedStreams(
            registry, seed, left, importing=importing, count_draws=self._searching
        )

    @contextmanager
    def wide_fixture(self, fixturedef: Any, request: Any) -> Iterator[None]:
        """Around a fixture's set-up. Its teardown, often within another test, is covered too."""
        scope, name = request.node, fixturedef.argname
        label = f"{self._names.of(scope).stable} {name} {request.param_index}"
        teardown = ExitStack()
        fixturedef.addfinalizer(teardown.close)  # finalizers run last to first
        pin = Pin(f"the fixture {name}", None if isinstance(scope, pytest.Session) else scope)
        seeded: set[str] = set()

        def keep(streams: WatchedStreams) -> None:
            seeded.update(streams.seeded_by_user())
            self.pin(scope, seeded, pin)
            if self._searching and streams.drew():
                self._drawers[scope, name] = pin.by

        def before_teardown() -> None:
            teardown.callback(self._unpin, scope, seeded)
            teardown.enter_context(
                self._apart(name, f"teardown of {label}", WatchedStreams.seeded_by_user)
            )

        try:
            with self._apart(name, f"fixture {label}", keep):
                yield
        finally:
            fixturedef.addfinalizer(before_teardown)

    def _unpin(self, node: object, generators: set[str]) -> None:
        for name in generators:
            self._pins.get(node, {}).pop(name, None)

    @contextmanager
    def _apart(
        self, fixture: str, label: str, after: Callable[[WatchedStreams], object]
    ) -> Iterator[None]:
        """Run code that is no part of the test in progress, on streams of its own."""
        run, active.run = active.run, None
        streams, self._streams = self._streams, None
        test, self._test = self._test, None
        try:
            if test is None or (streams is None and fixture not in self.wanted):
                yield
                return
            item, asks = test
            resume = streams and streams.suspend()
            own = self._watch(derive(self._base_seed, label), item, importing=False)
            try:
                yield
            finally:
                after(own)
                own.close()
                if resume:
                    resume(left := {} if asks else self._pins_on(item))
                    self._inherit(left)
        finally:
            active.run, self._streams, self._test = run, streams, test
            if test is not None and streams is None:
                self._mark_unseeded()
