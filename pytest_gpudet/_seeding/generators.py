"""Give a block of code random streams of its own."""

from collections.abc import Callable, Container
from contextlib import ExitStack

from pytest_gpudet._libraries.adapter import Library, Source, Undo
from pytest_gpudet._libraries.loading import Registry


def sources(registry: Registry) -> list[Source]:
    return [library.source for library in registry.loaded() if library.source]


class Streams:
    """Seeds every generator but those named in `leave`, and puts them back when it is closed."""

    def __init__(self, registry: Registry, seed: int, leave: Container[str] = ()) -> None:
        self.seed = seed
        self.leave = leave
        self._overlay = registry.overlay(self._replace, self._shield)

    def _replace(self, library: Library) -> Undo | None:
        source = library.source
        return source.replace(self.seed) if source and source.name not in self.leave else None

    def _shield(self, library: Library) -> Undo | None:
        source = library.source
        return source.shield() if source and source.name not in self.leave else None

    def close(self) -> None:
        self._overlay.close()

    def suspend(self) -> Callable[[Container[str]], None]:
        """Step aside. The result resumes each stream where it was, given what to leave by then."""
        registry = self._overlay.registry
        places = {
            each.name: each.checkpoint()
            for each in sources(registry)
            if each.name not in self.leave
        }
        self.close()

        def resume(leave: Container[str]) -> None:
            self.leave = leave
            self._overlay = registry.overlay(self._replace, self._shield)
            for name, go_back in places.items():
                if name not in leave:
                    go_back()

        return resume


class WatchedStreams(Streams):
    """Streams for code that may seed a generator for good: a conftest, a module, a wide fixture."""

    def __init__(
        self,
        registry: Registry,
        seed: int,
        leave: Container[str] = (),
        *,
        importing: bool,
        count_draws: bool = False,
    ) -> None:
        self._starts: dict[Source, object] | None = {} if count_draws else None
        self._importing = importing  # if so, what imports do is the very thing to watch
        self._reseeded: dict[str, Callable[[], bool]] = {}
        self._kept: set[str] = set()
        super().__init__(registry, seed, leave)

    def _replace(self, library: Library) -> Undo | None:
        source, undo = library.source, super()._replace(library)
        if source is None or undo is None:
            return None
        self._reseeded[source.name] = source.watch(self.seed)
        if self._starts is not None:
            self._starts[source] = source.position()
        return lambda: source.name in self._kept or undo()

    def _shield(self, library: Library) -> Undo | None:
        return None if self._importing else super()._shield(library)

    def detach(self) -> Callable[[], None]:
        """Stop watching, and leave the streams running. The result puts back the earlier ones."""
        later = ExitStack()
        for undo in filter(None, self._overlay.undos.values()):
            later.callback(undo)
        self._overlay.undos.clear()
        self.close()
        return later.close

    def drew(self) -> bool:
        """Whether the code has drawn from a stream of ours. Needs `count_draws`."""
        own, starts = self.seeded_by_user(), (self._starts or {}).items()
        return any(each.name not in own and each.position() != start for each, start in starts)

    def seeded_by_user(self) -> set[str]:
        """The generators that the code has seeded. Closing will leave them as they are."""
        self._kept |= {
            name for name, check in self._reseeded.items() if name not in self._kept and check()
        }
        return set(self._kept)
