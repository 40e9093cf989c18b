"""Know which node of a run's graph each tensor holds, through views and writes to a part."""

import sys
import weakref
from types import FrameType
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from pytest_gpudet._libraries.nodes import Edge, NodeLog, Site
from pytest_gpudet._libraries.torch.layouts import Layout, layout_of, plain, raw_of, view_digest
from pytest_gpudet._libraries.torch.ops.places import module_of
from pytest_gpudet._patching.callers import Place, walk_stack

_UNWRITTEN, _UNREAD = -1, -2  # in place of a node
# After a write to a part, the whole is read again if it is this small, or at the first few writes.
_SMALL, _FIRST_WRITES = 2**16, 8


class Memory:
    """What is known of one storage."""

    __slots__ = ("is_weight", "layout", "name", "node", "owner", "sender", "storage", "writes")

    def __init__(self, storage: Any) -> None:
        self.storage = weakref.ref(storage)
        self.node = _UNREAD
        self.layout: Layout = (0, (), ())  # in which the node's elements lie in it
        self.name = ""  # as its module or its optimizer knows it
        self.owner = ""  # the path of the parameter that it is, or that it belongs to
        self.is_weight = False
        self.writes = 0
        self.sender: Place | None = None  # a collective, which may yet be writing to it


class Memories:
    def __init__(self, log: NodeLog) -> None:
        self._log = log
        # By the id of a storage, which a later one may take over. A weak dictionary is far slower.
        self._known: dict[int, Memory] = {}
        self._limit = 4096
        self._others = WeakIdKeyDictionary()  # the nodes of tensors that have no plain memory
        self._named: weakref.WeakSet[Any] = weakref.WeakSet()

    def forget(self) -> None:
        """Takes note that any tensor may have been written out of our sight."""
        for memory in self._known.values():
            memory.node = _UNREAD

    def of(self, tensor: Any) -> Memory:
        storage = tensor.untyped_storage()
        memory = self._known.get(id(storage))
        if memory is None or memory.storage() is not storage:
            if len(self._known) > self._limit:
                self._known = {key: x for key, x in self._known.items() if x.storage() is not None}
                self._limit = 2 * len(self._known) + 4096
            memory = self._known[id(storage)] = Memory(storage)
        return memory

    def read(self, given: Any, place: Place) -> tuple[Edge | None, Memory | None]:
        """Returns the edge to what a tensor holds. There is none for unwritten memory."""
        if (tensor := plain(given)) is None:
            if given not in self._others:
                self._others[given] = self._log.add(Site(place, "given"), None, (), ())
            return (self._others[given], 0), None
        memory, layout = self.of(tensor), layout_of(tensor)
        if memory.sender is not None:
            site, memory.sender = Site(memory.sender, "received"), None
            edges = [(memory.node, 0)] if memory.node >= 0 else []
            self._hold_whole(memory, tensor, site, edges)
        # NumPy, or a file, may write to memory that PyTorch does not own.
        if memory.node == _UNREAD or not tensor.untyped_storage().resizable():
            return self._first_read(tensor, memory, place), memory
        if memory.node == _UNWRITTEN:
            return None, memory
        view = 0 if layout == memory.layout else view_digest(memory.layout, layout)
        return (memory.node, view), memory

    def _first_read(self, tensor: Any, memory: Memory, place: Place) -> Edge:
        """Reads a weight whole, and of a large table of data only the part that is used."""
        base = _base(tensor)
        is_weight = memory.is_weight or isinstance(base, torch.nn.Parameter)
        if not is_weight and base.numel() > tensor.numel():
            base = tensor
        site = Site(place, "weight" if is_weight else "given", 0, (memory.name,), memory.owner)
        node, layout = self._log.find_or_add(site, raw_of(base)), layout_of(base)
        if base.nbytes == base.untyped_storage().nbytes():
            memory.node, memory.layout = node, layout
        return node, view_digest(layout, layout_of(tensor))

    def prepare_write(self, given: Any, place: Place) -> None:
        """Reads what a write to a part of some memory will leave of it, if that is not known."""
        if (tensor := plain(given)) is not None and self.of(tensor).node == _UNREAD:
            base = _base(tensor)
            if tensor.nbytes < base.nbytes == base.untyped_storage().nbytes():
                self.read(base, place)

    def note_unwritten(self, given: Any) -> None:
        if (tensor := plain(given)) is not None:
            memory = self.of(tensor)
            memory.node, memory.layout = _UNWRITTEN, layout_of(tensor)

    def note_new(self, tensor: Any, node: int) -> None:
        """Takes note of the node that a plain tensor holds, which an op has just allocated."""
        memory = self.of(tensor)
        memory.node, memory.layout = node, layout_of(tensor)

    def note_written(self, given: Any, node: int, place: Place, *, is_new: bool) -> None:
        """Takes note that a tensor now holds a node. `is_new`: the op has just allocated it."""
        if (tensor := plain(given)) is None:
            self._others[given] = node
            return
        memory, layout = self.of(tensor), layout_of(tensor)
        if is_new or layout == memory.layout or tensor.nbytes == tensor.untyped_storage().nbytes():
            memory.node, memory.layout = node, layout
        elif memory.node != _UNREAD:
            edges = [(node, view_digest(memory.layout, layout))]
            if memory.node != _UNWRITTEN:
                edges.insert(0, (memory.node, 0))
            memory.writes += 1
            site = Site(place, "write", on=memory.owner)
            is_small = torch.Size(memory.layout[1]).numel() < _SMALL
            is_cheap = is_small or memory.writes <= _FIRST_WRITES
            # What began as `empty` may still hold garbage.
            if is_cheap and memory.writes > 0 and memory.node != _UNWRITTEN:
                self._hold_whole(memory, tensor, site, edges)
            else:
                if memory.node == _UNWRITTEN:
                    memory.writes = -sys.maxsize
                memory.node = self._log.add(site, None, edges, ())

    def _hold_whole(self, memory: Memory, tensor: Any, site: Site, edges: list[Edge]) -> None:
        if memory.node < 0:
            memory.layout = layout_of(_base(tensor))
        offset, shape, strides = memory.layout
        try:
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                raw = raw_of(tensor.detach().as_strided(shape, strides, offset))
        except RuntimeError:  # it is viewed in a wider dtype than it was made in
            raw = None
        memory.node = self._log.add(site, raw, edges, ())

    def name(self, given: Any, name: str, owner: str, *, is_weight: bool = False) -> None:
        if not torch.nn.parameter.is_lazy(given) and (tensor := plain(given)) is not None:
            memory = self.of(tensor)
            memory.name, memory.owner, memory.is_weight = name, owner, is_weight

    def name_running_model(self, frame: FrameType | None) -> None:
        """Names the weights and buffers of the outermost module whose `forward` is running."""
        running = (module_of(x) for x, _ in walk_stack(frame) if x.f_code.co_name == "forward")
        root = [None, *(each for each in running if each is not None)][-1]
        if root is not None and root not in self._named:
            self._named.add(root)
            for path, tensor in (*root.named_parameters(), *root.named_buffers()):
                self.name(tensor, path.rpartition(".")[2], path, is_weight=True)


def _base(tensor: Any) -> Any:
    base = tensor._base
    is_alike = base is not None and base.dtype == tensor.dtype and plain(base) is base
    return base if is_alike and base.untyped_storage() is tensor.untyped_storage() else tensor
