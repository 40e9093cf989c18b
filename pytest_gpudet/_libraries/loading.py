"""The libraries that are loaded, and changes that reach the ones that load later too."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any, cast

from pytest_gpudet._libraries.adapter import Library, Undo
from pytest_gpudet._patching.importlib_bootstrap import ImportHook


def _nothing(library: Library) -> None:
    pass


class Overlay:
    """One change to every library, such as a seed or a current device, until it is closed."""

    __slots__ = ("change", "registry", "shield", "thread", "undos")

    def __init__(
        self,
        registry: "Registry",
        change: Callable[[Library], Undo | None],
        shield: Callable[[Library], Undo | None] | None,
    ) -> None:
        self.registry = registry
        self.change = change
        self.shield = shield
        self.thread = threading.get_ident()
        self.undos: dict[Library, Undo | None] = {}

    def reach(self, library: Library) -> None:
        if library not in self.undos:
            self.undos[library] = self.change(library)

    def close(self) -> None:
        overlays = self.registry.overlays
        if self in overlays:
            overlays.remove(self)
            if not overlays:
                self.registry.hook.remove()
        # Often methods of our owner: a cycle that each test would leave to the garbage collector.
        self.change = self.shield = _nothing
        try:
            while self.undos:
                if undo := self.undos.popitem()[1]:
                    undo()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "Overlay":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Registry:
    """Finds adapters for the libraries that others have imported. It imports none itself."""

    def __init__(self, adapters: Mapping[str, str]) -> None:
        """`adapters` names a class, as "module:Class", for each module that it serves."""
        self._adapters = adapters
        self._libraries: dict[str, Library] = {}
        self.overlays: list[Overlay] = []
        self.hook = ImportHook(self._importing)
        self._loaded: list[Library] = []
        self._modules_seen = 0
        self._local = threading.local()
        self.extra: list[Library] = []  # users' own generators
        self.after_import: Callable[[str], None] | None = None

    @property
    def import_depth(self) -> int:
        """How many imports this thread is within."""
        depth: int = getattr(self._local, "depth", 0)
        return depth

    def loaded(self) -> list[Library]:
        if self._modules_seen != len(sys.modules):
            self._look()
        return self._loaded + self.extra

    def _look(self) -> None:
        found, complete = [], True
        for name, adapter in self._adapters.items():
            module, library = sys.modules.get(name), self._libraries.get(name)
            if library is None or library.module is not module:
                spec = getattr(module, "__spec__", None)
                # A stand-in that a suite put in sys.modules has no file, or a mock for one.
                if not isinstance(getattr(spec, "origin", None), str):
                    continue
                if getattr(spec, "_initializing", False):
                    complete = False
                    continue
                library = self._libraries[name] = self._load(adapter)(module)
            found.append(library)
        self._loaded, self._modules_seen = found, len(sys.modules) if complete else 0

    def _load(self, adapter: str) -> Callable[[Any], Library]:
        """As a nested import, since shielding it would look for this very adapter."""
        module, _, name = adapter.partition(":")
        self._local.depth = (depth := self.import_depth) + 1
        try:
            return cast(Callable[[Any], Library], getattr(import_module(module), name))
        finally:
            self._local.depth = depth

    def overlay(
        self,
        change: Callable[[Library], Undo | None],
        shield: Callable[[Library], Undo | None] | None = None,
    ) -> Overlay:
        """Apply `change` to each library, now or as it loads, and `shield` around each import."""
        overlay = Overlay(self, change, shield)
        if not self.overlays:
            self.hook.install()
        self.overlays.append(overlay)
        try:
            for library in self.loaded():
                overlay.undos[library] = change(library)
        except BaseException:
            overlay.close()
            raise
        return overlay

    @contextmanager
    def _importing(self, name: str) -> Iterator[None]:
        __tracebackhide__ = True
        depth = self.import_depth
        self._local.depth = depth + 1
        shielded = None
        try:
            if depth == 0 and (shield := self._shield()):
                shielded = self.overlay(shield)
            yield
            if name in self._adapters:
                self._look()
                for library in self.loaded():
                    for overlay in list(self.overlays):
                        overlay.reach(library)
            if self.after_import is not None:
                self.after_import(name)
        finally:
            self._local.depth = depth
            if shielded is not None:
                shielded.close()

    def _shield(self) -> Callable[[Library], Undo | None] | None:
        # Another thread's import must not rewind what the test is drawing meanwhile.
        thread = threading.get_ident()
        mine = (each for each in reversed(self.overlays) if each.thread == thread)
        return next((each.shield for each in mine if each.shield), None)
