"""Follow data through collectives, and send the exact values through each of them too.

What a rank gives to a collective becomes a node with a key. The node that holds the result has the
keys of all that went into it, so the graphs of the ranks can be joined later.
"""

import re
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch.utils._pytree import tree_leaves, tree_map_only

from pytest_gpudet._libraries.nodes import EXCHANGE, NodeLog, Site
from pytest_gpudet._libraries.torch import ranks
from pytest_gpudet._libraries.torch.layouts import plain
from pytest_gpudet._libraries.torch.ops.calls import Call, Finish, tensors
from pytest_gpudet._libraries.torch.ops.graph.escapes import Unobserved
from pytest_gpudet._libraries.torch.ops.graph.flights import Flight, tidy
from pytest_gpudet._libraries.torch.ops.graph.memories import Arrival, Memories
from pytest_gpudet._libraries.torch.ops.graph.shadows import Shadow, is_float, spans_storage
from pytest_gpudet._libraries.torch.ops.graph.summaries import is_readable
from pytest_gpudet._patching.attributes import Undo, replace, together

_MOVES_NOTHING = re.compile(r"barrier|wait_tensor|wrap_tensor|check_for_nan|mesh_get")
_BETWEEN_TWO = re.compile(r"send|recv|p2p")
_GATHERS = ("c10d.allgather_", "c10d.gather_")  # they give a list, with a tensor from each rank
_SCATTERS = ("c10d.reduce_scatter_", "c10d.scatter_", "c10d.alltoall_")  # a tensor for each rank


class Collectives:
    def __init__(self, log: NodeLog, memories: Memories) -> None:
        self._log, self._memories = log, memories
        self._agreed: dict[str, bool] = {}  # by the name of a group
        self._turns: Counter[str] = Counter()  # by channel
        self._flights: deque[Flight] = deque()

    def watch(self) -> Undo:
        if not dist.is_available():
            return together()
        real, real_future = dist.Work.wait, dist.Work.get_future

        def wait(*args: Any, **kwargs: Any) -> Any:
            """Hides the ops with which a backend copies a result from a buffer of its own."""
            __tracebackhide__ = True
            with torch._C._DisableTorchDispatch():
                found = real(*args, **kwargs)
            for each in list(self._flights):
                each.is_early()  # which lets go of the user's tensors
            return found

        def get_future(work: Any) -> Any:
            """Completes it first, so that its callbacks run on this thread, as under NCCL."""
            __tracebackhide__ = True
            future = real_future(work)
            if any(self._agreed.values()):  # so the other ranks are being recorded too
                future.wait()
            return future

        return together(
            replace(dist.Work, "wait", wait), replace(dist.Work, "get_future", get_future)
        )

    def enter(self, call: Call) -> Finish | None:
        name, named = call.kind.name, call.named_arguments()
        self._log.plan.has_collectives = True
        if _MOVES_NOTHING.search(name) or not all(plain(x) is x for x in call.tensors):
            return None
        is_functional = not name.startswith("c10d.")  # it returns new tensors
        targets = (
            [] if "send" in name else call.written() if is_functional else tensors(call.args[0])
        )
        group = _group(named)
        channel, own = self._channel(name, named, group), group.rank() if group else 0
        sources = [x for x in _sources(name, named, own) if not self._memories.is_unwritten(x)]
        sent = dict(
            self._send(call, x, f"{channel} {own if name in _GATHERS else n}")
            for n, x in enumerate(sources)
        )
        for each in targets:
            self._memories.prepare_write(each, call.place)
        # The other ranks may need this one to go on, before they can join an asynchronous one.
        are_plain = all(x.is_cpu and is_float(x.dtype) and spans_storage(x) for x in targets)
        blocks = not (named.get("async_op") and are_plain)
        is_exchanged = self._can_exchange(call, group, blocks=blocks)
        exact = self._exchange(call, targets) if is_exchanged and blocks else []
        flight = self._launch(call, targets, own) if is_exchanged and not blocks else None

        def finish(result: Any) -> None:
            is_new = is_functional and not _BETWEEN_TWO.search(name)
            new = [x for x in tensors(result) if is_new and all(x is not y for y in targets)]
            with Unobserved():
                for tensor, value in zip(new, exact, strict=False):
                    self._memories.set_exact(tensor, value)
                if is_exchanged and not all(map(spans_storage, targets)):
                    _wait(call, result)  # the rest of that buffer may be read in the meantime
                for number, tensor in enumerate((*targets, *new)):
                    key = _key(f"{channel} {own if name in _SCATTERS else number}")
                    nodes = (sent[key],) if key in sent else ()
                    arrival = Arrival(call.place, (key,), nodes, is_exchanged, flight)
                    self._memories.expect(tensor, arrival)
                if flight is not None:
                    flight.follow(tree_leaves(result)[-1])

        return finish

    def _channel(self, name: str, named: dict[str, Any], group: Any) -> str:
        """Names this call in the same way on every rank that takes part in it."""
        if group is None:
            return f"unknown {name}"
        channel = f"{group.group_name} {dist.get_process_group_ranks(group)}"
        if _BETWEEN_TWO.search(name):
            ends = named.get("src", group.rank()), named.get("dst", group.rank())
            channel += f" {ends} {named.get('tag')}"
        self._turns[channel] += 1
        return f"{channel} {self._turns[channel]}"

    def _send(self, call: Call, tensor: Any, address: str) -> tuple[int, int]:
        """Adds a node for a tensor that this rank gives. Returns its key and its number."""
        edge, _ = self._memories.read(tensor, call.place)
        summary, key = self._memories.summary(tensor), _key(address)
        return key, self._log.add(Site(call.place, "sent"), summary, [edge], ((EXCHANGE, key),))

    def _can_exchange(self, call: Call, group: Any, *, blocks: bool) -> bool:
        """Every rank must answer alike, or a collective of ours would meet one of the user's."""
        plan = self._log.plan
        if not (plan.is_exact and any(is_float(each.dtype) for each in call.tensors)):
            return False
        if group is None or _BETWEEN_TWO.search(call.kind.name):  # the group cannot be asked
            return False
        if not all(x.is_cpu or is_readable(x) for x in call.tensors):
            return False
        if group.group_name not in self._agreed:
            store = group.get_group_store()
            count = store.add(f"gpudet/recordings of {group.rank()}", 1)
            patience = ranks.AT_MOST if plan.expects_ranks else ranks.BRIEFLY
            if blocks or not plan.expects_ranks:
                has_met = ranks.meet(store, f"gpudet/{count}", group.size(), lambda: patience)
            else:
                has_met = bool(store.add(f"gpudet/{count}", 1))  # for a rank that does wait
            self._agreed[group.group_name] = has_met
        return self._agreed[group.group_name]

    def _exchange(self, call: Call, targets: list[Any]) -> list[Any]:
        """Runs the collective on the shadows and waits for it. Returns its new tensors."""
        for each in targets:
            self._memories.writable_shadow(each)
        return _wait(call, _run_on(self._lifted, call))

    def _launch(self, call: Call, targets: list[Any], own_rank: int) -> Flight:
        """Starts the collective on copies of the exact values, since the run goes on meanwhile."""
        tidy(self._flights)
        copies = {id(each): self._lifted(each).clone() for each in call.tensors}
        work = tree_leaves(_run_on(lambda each: copies[id(each)], call))[-1]
        if "broadcast" in call.kind.name and call.named_arguments()["root_rank"] == own_rank:
            work, copies = None, {key: each.clone() for key, each in copies.items()}
        shadows = [(self._memories.of(x), Shadow.of(x, copies[id(x)])) for x in targets]
        self._flights.append(flight := Flight(work, shadows))
        return flight

    def _lifted(self, tensor: Any) -> Any:
        exact = self._memories.exact(tensor)
        wide = torch.promote_types(tensor.dtype, torch.float64)
        return tensor.to(wide, copy=True) if exact is None else exact


def _run_on(lifted: Callable[[Any], Any], call: Call) -> Any:
    args, kwargs = tree_map_only(torch.Tensor, lifted, (tuple(call.args), call.kwargs))
    return call.function(*args, **kwargs)


def _key(address: str) -> int:
    return xxhash.xxh3_64_intdigest(address.encode())


def _sources(name: str, named: dict[str, Any], own_rank: int) -> list[Any]:
    """Returns the tensors whose elements this rank gives to a collective."""
    root = named.get("root_rank", named.get("src"))
    if "recv" in name or ("broadcast" in name and root != own_rank):
        return []
    return tensors([value for key, value in named.items() if not key.startswith("out")])


def _wait(call: Call, result: Any) -> list[Any]:
    """Waits for a collective, and returns the tensors that a functional one has made."""
    if not call.kind.name.startswith("c10d."):
        return [torch.ops._c10d_functional.wait_tensor(each) for each in tensors(result)]
    if hasattr(work := tree_leaves(result)[-1], "wait"):
        work.wait()
    return []


def _group(named: dict[str, Any]) -> Any:
    if "process_group" in named:
        return dist.ProcessGroup.unbox(named["process_group"])
    group = named.get("group_name")
    return dist.distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group
