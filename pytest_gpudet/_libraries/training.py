"""What a library reports about a training job: its optimizer steps, saves and workers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol


class Parameters(NamedTuple):
    """Describes the parameters that one optimizer updates."""

    model: str  # the class that holds them, or "" if none does
    names: tuple[str, ...]
    replicas: tuple[tuple[int, ...], ...] = ()  # for each, the ranks on which it must be equal


class OptimizerStep(NamedTuple):
    """The parameters as an optimizer has just left them."""

    parameters: Parameters
    digests: Sequence[object]  # as `Library.digest` gives them; "" for one that cannot be read
    where: str  # file:line of the user's code that took the step
    from_gpu: bool = False
    is_deferred: bool = False  # reported from compiled code, so the program may be further on


class Saver(NamedTuple):
    """A Python function that writes arrays to a file, with the names of its arguments."""

    function: Callable[..., Any]
    file: str | None
    contents: tuple[str, ...]
    as_saved: Callable[[object], object] = lambda value: value  # what becomes of each argument


class Worker(NamedTuple):
    """A process that loads batches, as it is about to load its first."""

    dataset: int  # the same number in every worker that has a copy of one dataset
    number: int  # among the workers that started with it
    start: int  # the seed that they were given together, which is new for each epoch
    holds: Sequence[object]  # its dataset, and what else it calls to make a batch
    has_indices: bool  # it is told which items to load, and does not choose its own share


class WorkerWatcher(Protocol):
    """Is called in each worker, so it must be picklable."""

    def __call__(self, worker: Worker) -> Callable[[], object]:
        """Return a function to call after each batch."""
