"""See each step of PyTorch's optimizers, and name its parameters after the model that has them."""

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import compress
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.optim import optimizer as optimizers
from torch.utils.weak import WeakIdKeyDictionary

from pytest_gpudet._libraries import problems, registry
from pytest_gpudet._libraries.torch.digests import digest
from pytest_gpudet._libraries.torch.layouts import plain
from pytest_gpudet._libraries.training import OptimizerStep, Parameters
from pytest_gpudet._patching.attributes import Undo, together
from pytest_gpudet._patching.callers import own_stack, walk_stack
from pytest_gpudet._patching.ownership import is_own

_STEP = optimizers.Optimizer.profile_hook_step(lambda: None).__code__  # of every optimizer's `step`
_FREE_SEARCHES = 8  # heap searches for models; later ones become rarer


class _Name(NamedTuple):
    model: str
    path: str
    replicas: tuple[int, ...]


def watch(after: Callable[[OptimizerStep], object], wants_names: Callable[[], bool]) -> Undo:
    """Until undone, calls `after` at the end of each step. Names take a search of the heap."""
    return around_steps(None, _Watcher(after, wants_names).on_step)


def around_steps(before: Callable[..., None] | None, after: Callable[..., None]) -> Undo:
    """Until undone, call these with the optimizer, the arguments and the keywords of each step."""

    def register(add: Callable[..., Any], hook: Callable[..., None]) -> Any:
        # Keep our hook out of the graph of a step that is being compiled.
        return add(torch._disable_dynamo(partial(hook))).remove

    return together(
        None if before is None else register(optimizers.register_optimizer_step_pre_hook, before),
        register(optimizers.register_optimizer_step_post_hook, after),
    )


class _Watcher:
    def __init__(self, after: Callable[[OptimizerStep], object], wants_names: Callable[[], bool]):
        self._after, self._wants_names = after, wants_names
        self._names = WeakIdKeyDictionary()
        self._searches = 0
        self._stepped: dict[int, Any] = {}  # the parameters of the step in progress, by id

    def on_step(self, optimizer: Any, args: object, kwargs: object) -> None:
        __tracebackhide__ = True
        frame = sys._getframe()
        with problems.contained("see a step of PyTorch"):
            for group in getattr(optimizer, "param_groups", ()):
                self._stepped |= {id(each): each for each in group["params"]}
            if steps_in_progress(frame) > 1:  # it is part of another optimizer's step
                return
            tensors, self._stepped = list(self._stepped.values()), {}
            if registry.capturing():  # nothing has run
                return
            with registry.unobserved():
                tensors = [each for each in tensors if not torch.nn.parameter.is_lazy(each)]
                parameters = self._describe(tensors)
                digests = [digest(x if (local := plain(x)) is None else local) for x in tensors]
                from_gpu = not all(each.is_cpu for each in tensors)
            where = "".join(own_stack(frame)[-1:])
            self._after(OptimizerStep(parameters, digests, where, from_gpu))

    def _describe(self, tensors: Sequence[Any]) -> Parameters:
        unknown = [x for x in tensors if isinstance(x, torch.nn.Parameter) and x not in self._names]
        if unknown and self._wants_names():
            self._searches += 1
            if self._searches <= _FREE_SEARCHES or self._searches.bit_count() == 1:
                self._names.update(dict.fromkeys(unknown))
                self._names.update(_names(unknown))
        names = [
            self._names.get(each) or _Name("", f"parameter {number}", ())
            for number, each in enumerate(tensors)
        ]
        models = list(dict.fromkeys(each.model for each in names if each.model))
        paths = (f"{x.model}.{x.path}" if x.model and len(models) > 1 else x.path for x in names)
        return Parameters(" and ".join(models), tuple(paths), tuple(x.replicas for x in names))


def steps_in_progress(frame: FrameType) -> int:
    """Count the optimizers whose `step` is on the stack, since one may call another's."""
    return sum(each.f_code is _STEP for each, _ in walk_stack(frame))


def _names(tensors: Sequence[Any]) -> Iterator[tuple[Any, _Name]]:
    """Name the tensors after the module that has most of them, and then the rest likewise."""
    wanted, modules = {id(each): each for each in tensors}, _live_modules()
    replicas = dict(pair for module in modules for pair in _replicas(module))
    holders = [(module, paths) for module in modules if (paths := _paths(module, wanted))]

    def rank(holder: tuple[Any, dict[int, str]]) -> tuple[object, ...]:
        """Prefer the user's own class to a wrapper of it, and to its only layer."""
        kind, paths = type(holder[0]), [x for key, x in holder[1].items() if key in wanted]
        return -len(paths), not is_own(kind.__module__), sum(map(len, paths)), kind.__name__

    while holders := [each for each in holders if not wanted.keys().isdisjoint(each[1])]:
        module, paths = min(holders, key=rank)
        for key in paths.keys() & wanted.keys():
            yield wanted.pop(key), _Name(type(module).__name__, paths[key], replicas.get(key, ()))


def _live_modules() -> list[Any]:
    """Ask the garbage collector, since parameters and modules do not know their parents."""
    kinds, found = set(), [torch.nn.Module]
    while found:
        kinds.add(kind := found.pop())
        found += [each for each in type.__subclasses__(kind) if each not in kinds]
    kind_ids, objects = set(map(id, kinds)), gc.get_objects()
    return list(compress(objects, map(kind_ids.__contains__, map(id, map(type, objects)))))


def _paths(module: Any, wanted: dict[int, Any]) -> dict[int, str]:
    try:
        named = torch.nn.Module.named_parameters(module)
        return {id(each): name for name, each in named if id(each) in wanted}
    except Exception:  # it is half made, or half destroyed
        return {}


def _replicas(module: Any) -> Iterator[tuple[int, tuple[int, ...]]]:
    """For a `DistributedDataParallel`, the id of each parameter, and the ranks that share it."""
    if not isinstance(module, torch.nn.parallel.DistributedDataParallel):
        return
    hooks = vars(module).get("_comm_hooks", ())
    if any("post_localSGD" in str(getattr(hook, "__module__", "")) for hook, _ in hooks):
        return  # its replicas are meant to drift
    try:
        ranks = tuple(torch.distributed.get_process_group_ranks(module.process_group))
    except (AttributeError, KeyError, ValueError):  # its group has been destroyed
        return
    for name, each in module.module.named_parameters():
        if name not in module.parameters_to_ignore:
            yield id(each), ranks
