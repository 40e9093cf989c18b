"""Observe the worker processes of PyTorch's `DataLoader`, with any start method."""

import itertools
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.utils.data import IterableDataset, _utils, dataloader, get_worker_info

from pytest_gpudet._libraries.training import Worker, WorkerWatcher
from pytest_gpudet._patching.attributes import Undo, replace
from pytest_gpudet._patching.functions import patch

_numbers = itertools.count()
_datasets: dict[int, int] = {}  # by id, for as long as each lives


def watch(watcher: WorkerWatcher) -> Undo:
    """Until undone, the workers that start call `watcher`."""
    loop = _utils.worker._worker_loop

    def start(frame: FrameType, real: Callable[..., None], iterator: Any, loader: Any) -> None:
        __tracebackhide__ = True
        undo = replace(_utils.worker, "_worker_loop", _Loop(loop, watcher, _number(loader.dataset)))
        try:
            real(iterator, loader)
        finally:
            undo()

    return patch(dataloader._MultiProcessingDataLoaderIter, "__init__", start)


def upcoming(generator: Any) -> Callable[[int], bytes] | None:
    """For a CPU generator, return a function that draws bytes from a copy, one per word."""
    if type(generator) is not torch.Generator or generator.device.type != "cpu":
        return None
    copy = torch.Generator().set_state(generator.get_state())

    def draw(size: int) -> bytes:
        drawn = torch.randint(256, (size,), generator=copy, dtype=torch.uint8, device="cpu")
        return bytes(drawn.numpy())

    return draw


def _number(dataset: object) -> int:
    if id(dataset) not in _datasets:
        try:
            weakref.finalize(dataset, _datasets.pop, id(dataset), None)
        except TypeError:  # a list
            return next(_numbers)
        _datasets[id(dataset)] = next(_numbers)
    return _datasets[id(dataset)]


class _Loop:
    """Wraps a worker's main function."""

    def __init__(self, real: Any, watcher: WorkerWatcher, dataset: int) -> None:
        self._real, self._watcher, self._dataset = real, watcher, dataset

    def __reduce__(self) -> Any:
        # Pickle would reject the real function, since its name now refers to our wrapper.
        return _Loop, (None, self._watcher, self._dataset)

    def __call__(self, *arguments: object) -> None:
        __tracebackhide__ = True
        kind = dataloader._DatasetKind
        self._undo = replace(kind, "create_fetcher", partial(self._create, kind.create_fetcher))
        (self._real or _utils.worker._worker_loop)(*arguments)

    def _create(self, real: Callable[..., Any], *arguments: object) -> Any:
        """This follows `worker_init_fn`, which may have given the worker generators of its own."""
        __tracebackhide__ = True
        self._undo()
        fetcher, info = real(*arguments), get_worker_info()
        with suppress(Exception):
            holds = fetcher.dataset, fetcher.collate_fn
            has_indices = not isinstance(fetcher.dataset, IterableDataset)
            worker = Worker(self._dataset, info.id, info.seed - info.id, holds, has_indices)
            fetcher.fetch = partial(_fetch, fetcher.fetch, self._watcher(worker))
        return fetcher


def _fetch(real: Callable[[object], object], after: Callable[[], object], index: object) -> object:
    __tracebackhide__ = True
    batch = real(index)
    with suppress(Exception):
        after()
    return batch
