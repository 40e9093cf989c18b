"""What the plugin needs from a numerical library. An adapter overrides what applies to it."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple, TypeAlias

Undo: TypeAlias = Callable[[], object]


class Raw(NamedTuple):
    """An array on the host as little-endian bytes in C order, without padding."""

    dtype: str
    shape: tuple[int, ...]
    data: Any  # bytes, or a flat uint8 array
    borrowed: bool = False  # `data` is the user's memory, and may yet change
    from_gpu: bool = False


class Parts(NamedTuple):
    """A value made of others, each with the suffix that names it, such as ".indices"."""

    parts: Iterable[tuple[str, object]]


class Source:
    """A global random generator."""

    name: str

    def seed(self, seed: int) -> None:
        raise NotImplementedError

    def get_state(self) -> Any:
        raise NotImplementedError

    def set_state(self, state: Any) -> None:
        raise NotImplementedError

    def position(self) -> object:
        """Something that compares equal until the next draw."""
        return self.get_state()

    def checkpoint(self) -> Undo:
        state = self.get_state()
        return lambda: self.set_state(state)

    def shield(self) -> Undo:
        """Until undone, draws do not count."""
        return self.checkpoint()

    def replace(self, seed: int) -> Undo:
        """Set the present stream aside, and start that of `seed`."""
        undo = self.checkpoint()
        self.seed(seed)
        return undo

    def watch(self, seed: int) -> Callable[[], bool]:
        """Follows `replace(seed)`. The result tells whether anyone has seeded it since.

        It looks at the state, because wrapping the seeding functions would break tools that know
        them by identity, as Numba and TorchDynamo do.
        """
        return lambda: False


class Library:
    """An adapter, made once its library has been imported by someone else."""

    source: Source | None = None

    def __init__(self, module: Any) -> None:
        self.module = module

    def unpack(self, value: object) -> Raw | Parts | None:
        """One of this library's arrays, once its device has finished. None for anything else."""
        return None

    def keep(self, value: object) -> Undo | None:
        """For one of this library's arrays or generators, what puts its present contents back."""
        return None

    def assertions(self) -> Iterable[Callable[..., object]]:
        """The testing functions whose first argument is the actual value."""
        return ()

    def entropy_readers(self) -> Iterable[tuple[object, str]]:
        """The functions, as (owner, name), that seed `source` from entropy we cannot see."""
        return ()

    def use_gpu(self, index: int) -> Undo | None:
        """Make a GPU current."""
        return None

    def synchronize(self, gpus: Collection[int]) -> None:
        """Wait for these GPUs, and any other that is known to be in use."""

    def fill_gpu_memory(self, byte: int) -> Undo | None:
        """Fill new allocations."""
        return None

    def fill_host_memory(self, byte: int) -> Undo | None:
        """Fill the new allocations that do not come straight from malloc."""
        return None

    def thread_counts(self) -> tuple[int, int] | None:
        """The size of its own pool when it was imported, and now."""
        return None

    def limit_threads(self, count: int) -> Undo | None:
        """Size the thread pools that threadpoolctl does not reach."""
        return None

    def busywork(self, gpu: int) -> Callable[[], object] | None:
        """A function that keeps the GPU busy for a moment, on a stream of its own."""
        return None

    def settings(self) -> dict[str, str]:
        """The switches that bear on determinism."""
        return {}
