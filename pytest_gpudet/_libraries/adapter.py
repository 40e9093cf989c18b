"""What the plugin needs from a numerical library. An adapter overrides what applies to it."""

from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, ExitStack
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import xxhash

from pytest_gpudet._patching.attributes import Undo

if TYPE_CHECKING:
    from pytest_gpudet._libraries.cuda.stalls import Stalls
    from pytest_gpudet._libraries.ops import OpTask
    from pytest_gpudet._libraries.training import OptimizerStep, Saver, WorkerWatcher


Byte = int | Callable[[], int]
"""What to fill new memory with. A function is asked at each allocation."""

AroundDraw = Callable[[FrameType], AbstractContextManager[object]]


class Raw(NamedTuple):
    """An array on the host as little-endian bytes in C order, without padding."""

    dtype: str
    shape: tuple[int, ...]
    data: Any  # bytes, or a flat uint8 array
    borrowed: bool = False  # `data` is the user's memory, and may yet change
    from_gpu: bool = False
    spread: Callable[[Any], str] | None = None
    """If set, `data` is instead a NumPy view that repeats its memory, and this gives its digest."""

    def digest(self) -> str:
        return (self.spread or xxhash.xxh3_128_hexdigest)(self.data)

    def dense(self) -> "Raw":
        """Return the same array with its bytes at hand, whatever they cost."""
        if self.spread is None:
            return self
        data = self.data.copy().reshape(-1).view("uint8")
        return self._replace(data=data, borrowed=False, spread=None)


class Parts(NamedTuple):
    """A value made of others, each with the suffix that names it, such as ".indices"."""

    parts: Iterable[tuple[str, object]]


class Unreadable(Exception):
    """A value is of a known kind, and cannot be read just now. The message says why."""


class GlobalGenerator:
    """A global random generator."""

    name: str

    def seed(self, seed: int) -> None:
        raise NotImplementedError

    def get_state(self) -> Any:
        raise NotImplementedError

    def set_state(self, state: Any) -> None:
        raise NotImplementedError

    def position(self) -> object:
        """Return something that compares equal until the next draw."""
        return self.get_state()

    def checkpoint(self) -> Undo:
        state = self.get_state()
        return lambda: self.set_state(state)

    def guard_draws(self, around: AroundDraw) -> Undo | None:
        """Until undone, make each draw in any thread within `around(frame of the caller)`."""

    def shield(self, seed: int | None) -> tuple[Undo, Callable[[], bool]]:
        """Prepare for an import, which draws from `seed`, or else from the present state.

        Returns a function that undoes its draws, and one that tells whether it has seeded.
        """
        return self.checkpoint() if seed is None else self.replace(seed), lambda: False

    def has_left(self, seed: int) -> bool:
        """Whether someone has seeded it since `replace(seed)`."""
        return False

    def replace(self, seed: int) -> Undo:
        """Set the present stream aside, and start that of `seed`."""
        undo = self.checkpoint()
        self.seed(seed)
        return undo

    def replace_again(self, seed: int, undo: Undo) -> Undo:
        """Seed it again. That is the same as calling `undo`, and then `replace`."""
        self.seed(seed)
        return undo

    def watch(self, seed: int) -> Callable[[], bool]:
        """After `replace(seed)`, return a function that tells whether anyone has seeded it since.

        It looks at the state, because wrapping the seeding functions would break tools that know
        them by identity, as Numba and TorchDynamo do.
        """
        return lambda: False


class Library:
    """An adapter, made once its library has been imported by someone else."""

    source: GlobalGenerator | None = None
    needs: tuple[str, ...] = ()
    """Names that the module must have. One without them is a suite's stub, and is left alone."""
    shows_ops = False
    """It has `watch_ops`."""
    records_graph = False
    """Its `watch_ops` adds the nodes of its arrays to a run's graph, so the lines need not."""
    preallocates = False
    """It takes most of a GPU's memory as it starts."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def __str__(self) -> str:
        return self.source.name if self.source else str(self.module.__name__)

    # Arrays

    def unpack(self, value: object) -> Raw | Parts | None:
        """Read one of this library's arrays, once its device has finished. Others give None."""

    def digest(self, value: object) -> object:
        """Digest one of this library's arrays, if that can be done without waiting for a device.

        The result may be a function that gives the digest once the run is over. It is "" for an
        array that cannot be read, and None for any other value.
        """

    def gradient(self, value: object) -> object:
        """Return the gradient that one of this library's arrays holds, if any."""

    def keep(self, value: object) -> Undo | None:
        """Return a function that restores one of this library's arrays or generators."""

    def hide_ops(self, stack: ExitStack) -> None:
        """Until `stack` closes, keep ops from whatever the test has set to watch them."""

    # Random generators

    def generator_state(self, value: object) -> object:
        """Return the state of one of this library's generators, as a value. Others give None."""

    def upcoming(self, value: object) -> Callable[[int], bytes] | None:
        """Return a function that draws bytes from a copy of a generator, or of `source`."""

    def entropy_readers(self) -> Iterable[tuple[object, str]]:
        """Return the functions, as (owner, name), that seed `source` from entropy we cannot see."""
        return ()

    def self_seeding(self) -> tuple[type, Callable[[Any, int], object]] | None:
        """Return a generator class whose `seed()` reads entropy in C, and its seeding function."""

    # Checks

    def assertions(self) -> Iterable[Callable[..., object]]:
        """Return the testing functions whose first two arguments are compared."""
        return ()

    def checks(self) -> Iterable[Callable[..., object]]:
        """Return the Python functions that say whether their first two arguments agree."""
        return ()

    def watch_checks(self, handler: Callable[..., object]) -> Undo | None:
        """Call `handler` with the name, the arguments and the caller of each built-in check."""

    def allow_identity(self, function: Callable[[Any, str], Any]) -> None:
        """Let the code that it compiles call `function`, which returns its first argument."""

    # Training

    def watch_steps(self, after: "Callable[[OptimizerStep], object]", named: bool) -> Undo | None:
        """Call `after` for each step of its optimizers. Unless `named`, names may be numbers."""

    def savers(self) -> "Iterable[Saver]":
        """Return the functions that write arrays to a file."""
        return ()

    def watch_workers(self, watcher: "WorkerWatcher") -> Undo | None:
        """Call `watcher` within each process that it starts to load batches."""

    def rank(self) -> int | None:
        """Return this process's rank, if the library has made it part of a distributed job."""

    # Ops and kernels

    def watch_ops(self, task: "OpTask") -> Undo | None:
        """See each op that the library runs, and do with it what `task` asks."""

    def kernel_name(self, value: object) -> str | None:
        """Return the name of one of this library's kernels or compiled functions."""

    def expose_kernels(self, keep: Callable[[str], object]) -> Undo | None:
        """For a sanitizer: pool no memory, number the kernels' lines, and `keep` their sources."""

    def settings(self) -> dict[str, str]:
        """Return the switches that bear on determinism."""
        return {}

    # Devices and streams

    def use_gpu(self, index: int) -> Undo | None:
        """Make a GPU current."""

    def synchronize(self, gpus: Collection[int]) -> None:
        """Wait for these GPUs, and any other that is known to be in use."""

    def watch_captures(self) -> Undo | None:
        """Let `capturing` know of graph captures on any stream, and not only the current one."""

    def capturing(self) -> bool:
        """Whether a CUDA graph is being captured. Any wait for the device would break it."""
        return False

    def stall_streams(self, stalls: "Stalls") -> Undo | None:
        """Ask `stalls` before work is queued on a stream, unless `watch_ops` does that."""

    def busywork(self, gpu: int) -> Callable[[], object] | None:
        """Return a function that keeps the GPU busy for a moment, on a stream of its own."""

    def timers(self) -> Iterable[tuple[object, str]]:
        """Return the functions, as (owner, name), that time two events on a device."""
        return ()

    # Memory

    def release_memory(self, gpus: Collection[int]) -> None:
        """Give the driver back what the library's pools hold unused."""

    def fill_gpu_memory(self, byte: Byte) -> Undo | None:
        """Fill new allocations, of pinned host memory too."""

    def fill_host_memory(self, byte: Byte) -> Undo | None:
        """Fill the new allocations that do not come straight from malloc."""

    def pause_host_fill(self) -> Undo | None:
        """Stop that in this thread, for code that is known to read no uninitialized memory."""

    # Threads and workers

    def thread_count(self) -> int | None:
        """Return the size of its own thread pool, if it has one."""

    def thread_setters(self) -> Iterable[tuple[object, str]]:
        """Return the functions, as (owner, name), with which a suite sizes that pool."""
        return ()

    def limit_threads(self, count: int) -> Undo | None:
        """Size the thread pools that threadpoolctl does not reach."""

    def restart_workers(self) -> None:
        """End the worker processes that it keeps between calls, so that the next are new."""
