"""Track the loaded libraries, and apply changes to those that load later too."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import TypeAlias

from pytest_gpudet._libraries import problems
from pytest_gpudet._libraries.adapter import Library
from pytest_gpudet._patching.attributes import Undo, lock
from pytest_gpudet._patching.importlib_bootstrap import hook_imports

Change: TypeAlias = Callable[[Library], Undo | None]
Shield: TypeAlias = Callable[[Library, str], Undo | None]  # is also given the module's name


def _nothing(*arguments: object) -> None:
    pass


class Overlay:
    """One change to every library, such as a seed or a current device, until it is closed.

    If applying or undoing it raises for one library, that becomes a warning and the others
    continue.
    """

    __slots__ = ("action", "change", "registry", "shield", "thread", "undos")

    def __init__(self, registry: "Registry", action: str, change: Change, shield: Shield | None):
        self.registry, self.action, self.change, self.shield = registry, action, change, shield
        self.thread = threading.get_ident()
        self.undos: dict[Library, Undo | None] = {}

    def reach(self, library: Library) -> None:
        if library not in self.undos:
            self.undos[library] = None
            try:
                self.undos[library] = self.change(library)
            except Exception as error:
                problems.note(f"{self.action} {library}", error)

    def detach(self) -> None:
        """Stop applying the change to new libraries, and leave `undos` to the caller."""
        self.registry.forget(self)
        # Often methods of our owner: a cycle that each test would leave to the garbage collector.
        self.change = self.shield = _nothing

    def close(self) -> None:
        self.detach()
        while self.undos:
            library, undo = self.undos.popitem()
            try:
                if undo:
                    undo()
            except Exception as error:
                # The test broke the device, and will see that.
                if not problems.is_cuda_error(error):
                    problems.note(f"put {library} back", error)
            except BaseException:  # Ctrl-C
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
        self._known: dict[str, tuple[object, Library | None]] = {}  # each module, and its adapter
        self._overlays: list[Overlay] = []
        self._unhook: Undo = _nothing
        self._loaded: list[Library] = []
        self._modules_seen = 0
        self._local = threading.local()
        self.extra: list[Library] = []  # users' own generators
        self.after_import: Callable[[str], None] | None = None

    @property
    def import_depth(self) -> int:
        """The number of nested imports that this thread is in."""
        depth: int = getattr(self._local, "depth", 0)
        return depth

    def loaded(self) -> list[Library]:
        if self._modules_seen != len(sys.modules):
            self._look()
        return self._loaded + self.extra

    def capturing(self) -> bool:
        """Whether any library is capturing a CUDA graph."""
        return any(library.capturing() for library in self.loaded())

    def unobserved(self) -> ExitStack:
        """A context for reading arrays, which hides our ops from a test that watches ops."""
        stack = ExitStack()
        for library in self.loaded():
            if library.shows_ops:
                with problems.contained(f"keep its own ops from {library}"):
                    library.hide_ops(stack)
        return stack

    def each(self, action: str, call: Callable[[Library], object]) -> None:
        """Call a function on each library, and note its errors. `action` is as an overlay's."""
        for library in self.loaded():
            with problems.contained(f"{action} {library}"):
                call(library)

    def overlay(self, action: str, change: Change, shield: Shield | None = None) -> Overlay:
        """Apply `change` to each library, now or as it loads, and `shield` around each import.

        `action` is the words between "could not" and a library's name, in case it fails.
        """
        overlay, libraries = Overlay(self, action, change, shield), self.loaded()
        with lock:
            if not self._overlays:
                self._unhook = hook_imports(self._importing)
            self._overlays.append(overlay)
        try:
            for library in libraries:
                overlay.reach(library)
        except BaseException:  # Ctrl-C
            overlay.close()
            raise
        return overlay

    def forget(self, overlay: Overlay) -> None:
        with lock:
            if overlay in self._overlays:
                self._overlays.remove(overlay)
                if not self._overlays:
                    self._unhook()

    def _look(self) -> None:
        found, complete = [], True
        for name in self._adapters:
            module, known = sys.modules.get(name), self._known.get(name)
            if known is None or known[0] is not module:
                spec = getattr(module, "__spec__", None)
                # A mock that a suite put in sys.modules has no file, or a mock as its file.
                if not isinstance(getattr(spec, "origin", None), str):
                    continue
                if getattr(spec, "_initializing", False):
                    complete = False
                    continue
                known = self._known[name] = module, self._adapt(name, module)
            if known[1] is not None:
                found.append(known[1])
        self._loaded, self._modules_seen = found, len(sys.modules) if complete else 0

    def _adapt(self, name: str, module: object) -> Library | None:
        """This counts as a nested import, since shielding it would look for this very adapter."""
        file, _, class_name = self._adapters[name].partition(":")
        self._local.depth = (depth := self.import_depth) + 1
        try:
            adapter: type[Library] = getattr(import_module(file), class_name)
            return adapter(module) if all(each in vars(module) for each in adapter.needs) else None
        except Exception as error:
            problems.note(f"work with this {name}, and leaves it alone", error)
            return None
        finally:
            self._local.depth = depth

    @contextmanager
    def _importing(self, name: str) -> Iterator[None]:
        __tracebackhide__ = True
        depth = self.import_depth
        self._local.depth = depth + 1
        shielded = None
        try:
            if depth == 0 and (shield := self._shield()):
                shielded = self.overlay("keep an import's draws from", lambda x: shield(x, name))
            yield
            if name in self._adapters:
                self._look()
                for library in self.loaded():
                    for overlay in list(self._overlays):
                        overlay.reach(library)
            if self.after_import is not None:
                self.after_import(name)
        finally:
            self._local.depth = depth
            if shielded is not None:
                shielded.close()

    def _shield(self) -> Shield | None:
        # Another thread's import must not rewind what the test is drawing meanwhile.
        thread = threading.get_ident()
        mine = (each for each in self._overlays[::-1] if each.thread == thread)
        return next((each.shield for each in mine if each.shield), None)
