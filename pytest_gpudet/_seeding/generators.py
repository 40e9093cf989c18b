"""Seed every global generator for a block of code, and restore the states afterwards."""

from collections.abc import Callable, Container, Mapping
from typing import TypeVar

from pytest_gpudet._libraries import problems, registry
from pytest_gpudet._libraries.adapter import GlobalGenerator, Library
from pytest_gpudet._libraries.loading import Overlay
from pytest_gpudet._patching.attributes import Undo, lock, together
from pytest_gpudet._seeding.seeds import derive

_Result = TypeVar("_Result")
_open: list["Seeding"] = []


def of_each(read: Callable[[GlobalGenerator], _Result]) -> dict[str, _Result]:
    """Read something from each loaded generator, by name. One that raises is left out."""
    found = {}
    for library in registry.loaded():
        try:
            if library.source:
                found[library.source.name] = read(library.source)
        except Exception as error:
            problems.note(f"read the state of {library}", error)
    return found


def checkpoints() -> dict[str, Undo]:
    """Return, for each generator, a function that restores its current state."""

    def checkpoint(source: GlobalGenerator) -> Undo:
        return problems.contained(f"put {source.name} back")(source.checkpoint())

    return of_each(checkpoint)


def positions() -> dict[str, object]:
    """Return, for each generator, something that compares equal until its next draw."""
    return of_each(lambda source: source.position())


class Seeding:
    """Seeds every generator except those in `leave`, and restores them when it is closed.

    Each import gets its own random stream. Its draws are undone, since only the first importer
    would make them. So is its seeding, unless `lets_seed(module, generator)` returns True.
    """

    def __init__(
        self,
        seed: int,
        leave: Container[str] = (),
        lets_seed: Callable[[str, str], bool] | None = None,
        *,
        seeds: Mapping[str, int] = {},
    ) -> None:
        """`seeds` gives single generators a seed of their own."""
        self.seed, self._seeds = seed, seeds
        self.leave = leave
        self._lets_seed = lets_seed
        self._kept: set[str] = set()  # seeded by the user's code, and so not to be restored
        self._older: list[Overlay] = []
        self._spent: dict[str, object] = {}  # the position from which an import last drew
        self._open()

    def _open(self) -> None:
        registry.loaded()  # which may import, and so is best done outside the lock
        with lock:
            self._overlay = registry.overlay("seed", self._replace, self._shield)
            _open.append(self)

    def _replace(self, library: Library) -> Undo | None:
        if (source := library.source) is None or source.name in self.leave:
            return None
        return source.replace(self._seed_of(source))

    def _seed_of(self, source: GlobalGenerator) -> int:
        return self._seeds.get(source.name, self.seed)

    def _shield(self, library: Library, module: str) -> Undo | None:
        source, lets_seed = library.source, self._lets_seed
        if source is None or source.name in self.leave:
            return None
        # If the code has seeded the generator, the first import that draws gets that state.
        start = source.position()
        goes_on = self._is_seeded_by_user(source) and self._spent.get(source.name) != start
        seed = None if goes_on else derive(self._seed_of(source), f"import of {module}")
        undo, seeded = source.shield(seed)

        def finish() -> None:
            if goes_on and source.position() != start:
                self._spent[source.name] = start
            if lets_seed is not None and seeded() and lets_seed(module, source.name):
                self._kept.add(source.name)
            else:
                undo()

        return finish

    def _is_seeded_by_user(self, source: GlobalGenerator) -> bool:
        return source.has_left(self._seed_of(source))

    def close(self) -> None:
        with lock:
            if self not in _open:
                return
            overlay, newer = self._overlay, _open[_open.index(self) + 1 :]
            _open.remove(self)
            for library in list(overlay.undos) if self._kept else ():
                if library.source and library.source.name in self._kept:
                    del overlay.undos[library]
            closing, self._older = [overlay, *self._older], []
            if newer and newer[0]._overlay.thread != overlay.thread:
                # Another thread has saved our state since. It will restore that, and then ours.
                overlay.detach()
                newer[0]._older += closing
                return
            for each in closing:
                each.close()

    @property
    def covers_all(self) -> bool:
        """Return True if this object is still responsible for every generator."""
        return not (self.leave or self._kept or self._older) and _open[-1:] == [self]

    def restart(self, seed: int) -> None:
        """The same as closing this object and creating a new one, but faster."""
        self.seed, undos = seed, self._overlay.undos
        self._spent.clear()
        for library in reversed(registry.extra):  # first, since its state may hold another's
            try:
                if undo := undos.pop(library, None):
                    undo()
            except Exception as error:
                problems.note(f"put {library} back", error)
        for library in registry.loaded():
            if (source := library.source) is None:
                continue
            try:
                if undo := undos.get(library):
                    undos[library] = source.replace_again(seed, undo)
                else:  # it is new, or could not be seeded the last time
                    undos[library] = self._replace(library)
            except Exception as error:
                problems.note(f"seed {library}", error)

    def suspend(self) -> Callable[[Container[str]], None]:
        """Close temporarily.

        The result resumes, and takes the generators to leave alone by then.
        """
        places = {name: undo for name, undo in checkpoints().items() if name not in self.leave}
        self.close()

        def resume(leave: Container[str]) -> None:
            self.leave = leave
            self._open()
            for name, go_back in places.items():
                if name not in leave:
                    go_back()

        return resume


class WatchedSeeding(Seeding):
    """Seeding for a conftest, module or shared fixture, which may seed a generator permanently.

    Without `lets_seed`, the imports themselves are being watched, and nothing that they do is
    undone.
    """

    def __init__(
        self,
        seed: int,
        leave: Container[str] = (),
        lets_seed: Callable[[str, str], bool] | None = None,
        *,
        count_draws: bool = False,
        seeds: Mapping[str, int] = {},
    ) -> None:
        self.starts: dict[str, object] | None = {} if count_draws else None
        """Each generator's position as it was seeded."""
        self._reseeded: dict[str, Callable[[], bool]] = {}
        super().__init__(seed, leave, lets_seed, seeds=seeds)

    def _replace(self, library: Library) -> Undo | None:
        source, undo = library.source, super()._replace(library)
        if source is not None and undo is not None:
            with problems.contained(f"watch {source.name}"):
                self._reseeded[source.name] = source.watch(self._seed_of(source))
                if self.starts is not None:
                    self.starts[source.name] = source.position()
        return undo

    def _shield(self, library: Library, module: str) -> Undo | None:
        return super()._shield(library, module) if self._lets_seed else None

    def _is_seeded_by_user(self, source: GlobalGenerator) -> bool:
        return source.name in self._reseeded and self._reseeded[source.name]()

    def detach(self) -> Undo:
        """Stop watching, and leave the generators as they are. Calling the result restores them."""
        undos, self._overlay.undos = self._overlay.undos, {}
        self.close()
        ours = ((x, undo) for x, undo in undos.items() if undo and str(x) not in self._kept)
        return together(*(problems.contained(f"put {x} back")(undo) for x, undo in ours))

    def drew(self) -> list[str]:
        """Return the generators that we seeded and the code drew from. Needs `count_draws`."""
        own, now = self.seeded_by_user(), positions()
        starts = (self.starts or {}).items()
        return [name for name, start in starts if name not in own and now.get(name, start) != start]

    def seeded_by_user(self) -> set[str]:
        """Return the generators that the code has seeded. Closing will leave them as they are."""
        for name, reseeded in self._reseeded.items():
            try:
                if name not in self._kept and reseeded():
                    self._kept.add(name)
            except Exception as error:
                problems.note(f"watch {name}", error)
        return set(self._kept)
