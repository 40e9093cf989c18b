"""The libraries that are loaded, and changes that reach the ones that load later too."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pytest_gpudet._core.importlib_bootstrap import around_imports
from pytest_gpudet._core.library import Library, Undo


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
        self.registry.remove(self)
        self._undo_all()

    def _undo_all(self) -> None:
        try:
            while self.undos:
                if undo := self.undos.popitem()[1]:
                    undo()
        except BaseException:
            self._undo_all()
            raise

    def __enter__(self) -> "Overlay":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Registry:
    """Finds adapters for the libraries that others have imported. It imports none itself."""

    def __init__(self, adapters: Mapping[str, Callable[[Any], Library]]) -> None:
        self._adapters = adapters
        self._libraries: dict[str, Library] = {}
        self._overlays: list[Overlay] = []
        self._unhook: Undo | None = None
        self._local = threading.local()
        self.extra: list[Library] = []  # users' own generators
        self.after_import: Callable[[str], None] | None = None

    @property
    def import_depth(self) -> int:
        """How many imports this thread is within."""
        depth: int = getattr(self._local, "depth", 0)
        return depth

    def loaded(self) -> list[Library]:
        found = []
        for name, adapter in self._adapters.items():
            if (module := sys.modules.get(name)) is None:
                continue
            library = self._libraries.get(name)
            if library is None or library.module is not module:
                spec = getattr(module, "__spec__", None)
                # A stand-in that a suite put in sys.modules has no file, or a mock for one.
                real = isinstance(getattr(spec, "origin", None), str)
                if not real or getattr(spec, "_initializing", False):
                    continue
                library = self._libraries[name] = adapter(module)
            found.append(library)
        return found + self.extra

    def overlay(
        self,
        change: Callable[[Library], Undo | None],
        shield: Callable[[Library], Undo | None] | None = None,
    ) -> Overlay:
        """Apply `change` to each library, now or as it loads, and `shield` around each import."""
        overlay = Overlay(self, change, shield)
        if self._unhook is None:
            self._unhook = around_imports(self._importing)
        self._overlays.append(overlay)
        try:
            for library in self.loaded():
                overlay.undos[library] = change(library)
        except BaseException:
            overlay.close()
            raise
        return overlay

    def remove(self, overlay: Overlay) -> None:
        self._overlays.remove(overlay)
        if not self._overlays and self._unhook is not None:
            self._unhook()
            self._unhook = None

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
                for library in self.loaded():
                    for overlay in list(self._overlays):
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
        mine = (each for each in reversed(self._overlays) if each.thread == thread)
        return next((each.shield for each in mine if each.shield), None)
