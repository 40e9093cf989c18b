"""Streams for each test, module and wide fixture, except where the suite seeds itself."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import pytest

from pytest_gpudet._core.library import Undo
from pytest_gpudet._core.seeds import derive
from pytest_gpudet._core.streams import Streams, WatchedStreams, sources
from pytest_gpudet._harness import active, neighbours
from pytest_gpudet._harness.names import Names
from pytest_gpudet._libraries import registry


class Pin(NamedTuple):
    """A generator that the user's code has seeded, and that is therefore left to it."""

    by: str
    scope: Any = None  # the node whose tests alone decide its stream, if there is one


class Isolation:
    def __init__(self, config: pytest.Config, names: Names, base_seed: int, mode: str) -> None:
        self._names = names
        self._base_seed = base_seed
        self._all = mode == "all"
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
        ours = asks or self._all
        if ours:
            left = self._pins_on(item) if self._pins and not asks else {}
            self._streams, self._test = Streams(registry, seed, left), (item, asks)
            if left or self._inherited:
                self._inherit(left)
        if self._randomly is not None:
            self._randomly.hand_over(seed if ours else None)
        return ours

    def end(self) -> None:
        if self._streams is not None:
            streams, self._streams, self._test = self._streams, None, None
            streams.close()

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
        return [go_back for _, _, go_back in self._inherited.values()]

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
        streams = WatchedStreams(registry, seed, self._pins_on(collector), importing=True)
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
            claim(collector, f"the conftest in {name}" if is_folder else f"the import of {name}")
            streams.close()

    @contextmanager
    def wide_fixture(self, fixturedef: Any, request: Any) -> Iterator[None]:
        """Around a fixture's set-up. Its teardown, often within another test, is covered too."""
        scope, name = request.node, fixturedef.argname
        label = f"{self._names.of(scope).stable} {name} {request.param_index}"
        teardown = ExitStack()
        fixturedef.addfinalizer(teardown.close)  # finalizers run last to first
        pin = Pin(f"the fixture {name}", None if isinstance(scope, pytest.Session) else scope)
        seeded: set[str] = set()

        def keep(generators: set[str]) -> None:
            seeded.update(generators)
            self.pin(scope, generators, pin)

        def before_teardown() -> None:
            teardown.callback(self._unpin, scope, seeded)
            teardown.enter_context(self._apart(f"teardown of {label}", lambda generators: None))

        try:
            with self._apart(f"fixture {label}", keep):
                yield
        finally:
            fixturedef.addfinalizer(before_teardown)

    def _unpin(self, node: object, generators: set[str]) -> None:
        for name in generators:
            self._pins.get(node, {}).pop(name, None)

    @contextmanager
    def _apart(self, label: str, keep: Callable[[set[str]], None]) -> Iterator[None]:
        """Run code that is no part of the test in progress, on streams of its own."""
        run, active.run = active.run, None
        streams, self._streams = self._streams, None
        try:
            if streams is None or self._test is None:
                yield
                return
            item, asks = self._test
            resume = streams.suspend()
            seed = derive(self._base_seed, label)
            own = WatchedStreams(registry, seed, self._pins_on(item), importing=False)
            try:
                yield
            finally:
                keep(own.seeded_by_user())
                own.close()
                resume(left := {} if asks else self._pins_on(item))
                self._inherit(left)
        finally:
            active.run, self._streams = run, streams
