"""Send the exact values through each collective too, if every rank of its group computes them."""

import time
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from pytest_gpudet._libraries.nodes import NodeLog
from pytest_gpudet._libraries.torch.layouts import plain
from pytest_gpudet._libraries.torch.ops.calls import Call, Finish, tensors
from pytest_gpudet._libraries.torch.ops.graph.escapes import unobserved
from pytest_gpudet._libraries.torch.ops.graph.memories import Memories
from pytest_gpudet._libraries.torch.ops.graph.shadows import is_float
from pytest_gpudet._libraries.torch.ops.graph.summaries import is_readable
from pytest_gpudet._patching.attributes import Undo, replace, together

_PATIENCE = 10.0  # seconds that a rank waits, once, to hear that the others are recording too
_RECEIVE_NOTHING = ("barrier", "wait_tensor", "wrap_tensor", "send")
_recordings: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # by group


class Collectives:
    def __init__(self, log: NodeLog, memories: Memories) -> None:
        self._log, self._memories = log, memories
        self._agreed: dict[str, bool] = {}  # by the name of a group

    def watch(self) -> Undo:
        """Hides the ops with which a backend copies a result from a buffer of its own."""
        if not dist.is_available():
            return together()
        real = dist.Work.wait

        def wait(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            with torch._C._DisableTorchDispatch():
                return real(*args, **kwargs)

        return replace(dist.Work, "wait", wait)

    def enter(self, call: Call) -> Finish | None:
        name = call.kind.name
        self._log.plan.has_collectives = True
        if any(each in name for each in _RECEIVE_NOTHING) or not all(
            plain(x) is x for x in call.tensors
        ):
            return None
        is_functional = not name.startswith("c10d.")  # it returns new tensors
        targets = call.written() if is_functional else tensors(call.args[0])
        sources = [x for x in call.tensors if not self._memories.is_unwritten(x)]
        last = max((self._memories.read(x, call.place)[0][0] for x in sources), default=-1)
        for each in targets:
            self._memories.prepare_write(each, call.place)
        is_exchanged = self._can_exchange(call)
        exact = self._exchange(call, targets) if is_exchanged else []

        def finish(result: Any) -> None:
            new = [x for x in tensors(result) if is_functional and all(x is not y for y in targets)]
            with unobserved():
                for tensor, value in zip(new, exact, strict=False):
                    self._memories.set_exact(tensor, value)
            for tensor in (*targets, *new):
                memory = self._memories.of(tensor)
                memory.sender, memory.is_exchanged = call.place, is_exchanged
                memory.made_after = last

        return finish

    def _can_exchange(self, call: Call) -> bool:
        """Every rank must answer alike, or a collective of ours would meet one of the user's."""
        has_floats = any(is_float(each.dtype) for each in call.tensors)
        if not (self._log.plan.is_exact and has_floats):
            return False
        if "recv" in call.kind.name:  # the rest of the group takes no part, and cannot be asked
            return False
        if (
            not all(x.is_cpu or is_readable(x) for x in call.tensors)
            or (group := _group(call)) is None
        ):
            return False
        if group.group_name not in self._agreed:
            self._agreed[group.group_name] = _all_are_recording(group)
        return self._agreed[group.group_name]

    def _exchange(self, call: Call, targets: list[Any]) -> list[Any]:
        """Runs the collective on the shadows and waits for it. Returns its new tensors."""
        for each in targets:
            self._memories.writable_shadow(each)

        def lifted(tensor: Any) -> Any:
            exact = self._memories.exact(tensor)
            return tensor.to(torch.float64, copy=True) if exact is None else exact

        args, kwargs = tree_map_only(torch.Tensor, lifted, (tuple(call.args), call.kwargs))
        result = call.function(*args, **kwargs)
        if call.kind.name.startswith("c10d."):
            work = tree_leaves(result)[-1]
            if work is not None and hasattr(work, "wait"):
                work.wait()
            return []
        return [torch.ops._c10d_functional.wait_tensor(each) for each in tensors(result)]


def _group(call: Call) -> Any:
    named = call.named_arguments()
    if "process_group" in named:
        return dist.ProcessGroup.unbox(named["process_group"])
    group = named.get("group_name")
    return dist.distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group


def _all_are_recording(group: Any) -> bool:
    """Asks through the group's store. The first rank to know the answer gives it for all."""
    count = _recordings[group] = _recordings.get(group, 0) + 1
    store, key = group.get_group_store(), f"gpudet/{count}"
    deadline, arrived = time.monotonic() + _PATIENCE, store.add(key, 1)
    while arrived < group.size() and time.monotonic() < deadline:
        time.sleep(0.005)
        arrived = store.add(key, 0)
    return bool(store.compare_set(f"{key}/answer", "", str(arrived == group.size())) == b"True")
