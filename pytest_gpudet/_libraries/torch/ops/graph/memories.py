"""Track which node each tensor holds, and its exact value, through views and partial writes."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from pytest_gpudet._libraries import problems
from pytest_gpudet._libraries.inputs import Input
from pytest_gpudet._libraries.nodes import (
    EARLIER,
    EXCHANGE,
    INEXACT,
    UNAWAITED,
    UNTOUCHED,
    Argument,
    Edge,
    NodeLog,
    Site,
)
from pytest_gpudet._libraries.sketches import Summary
from pytest_gpudet._libraries.torch.layouts import (
    Layout,
    layout_of,
    plain,
    storage_digest,
    view_digest,
)
from pytest_gpudet._libraries.torch.ops.graph import summaries
from pytest_gpudet._libraries.torch.ops.graph.given import Given
from pytest_gpudet._libraries.torch.ops.graph.shadows import (
    Shadow,
    is_float,
    spans_storage,
    whole_storage,
    widened,
)
from pytest_gpudet._patching.callers import Place

_UNWRITTEN, _UNREAD = -1, -2  # in place of a node
# A whole storage is hashed only if it is small, or if an op uses at least this share of it.
SMALL, SEALED_SHARE = 2**16, 8
_LARGEST_TABLE = 2**26  # bytes. Of a larger input, only the part that an op uses is read
_NOWHERE = Place(None)
_FROM_PYTHON = "torch.tensor"


class Arrival(NamedTuple):
    """A write to a storage by a collective that may not have finished."""

    place: Place
    keys: tuple[int, ...]  # of the nodes that the ranks have sent for it
    nodes: tuple[int, ...]  # those of this rank, and what the rest of the storage held
    is_exact: bool  # the shadows were exchanged too
    flight: Any = None  # see `Flight`, if that exchange may not have finished either


@dataclass(slots=True, eq=False)
class Memory:
    """What is known of one storage."""

    storage: weakref.ref[Any]
    node: int = _UNREAD
    layout: Layout = (0, (), ())  # of the node's elements within the storage
    dtype: Any = None  # of those elements
    seal: int | None = None  # a digest of the whole storage, to detect a write that no op made
    shadow: Shadow | None = None
    is_summarized: bool = True  # False after a partial write, until the whole storage is read
    place: Place = _NOWHERE  # of its allocation, or of the last write to a part
    made_after: int = -1  # the last node before its allocation
    name: str = ""  # as its module or its optimizer knows it
    owner: str = ""  # the path of the parameter that it is, or that it belongs to
    sharers: dict[int, tuple[str, str]] | None = None
    """Those two for each offset, if it holds several tensors, as cuDNN keeps an RNN's weights."""
    is_weight: bool = False
    named: weakref.ref[Any] | None = None  # the tensor that has that name
    as_input: Input | None = None
    arrival: Arrival | None = None

    def names_of(self, tensor: Any) -> tuple[str, str]:
        """Return the name and the owner of the tensor that a view lies in."""
        if self.sharers is None:
            return self.name, self.owner
        offset = plain(tensor).storage_offset()
        return self.sharers.get(max((x for x in self.sharers if x <= offset), default=-1), ("", ""))


class Memories:
    def __init__(self, log: NodeLog) -> None:
        self._log, self.given = log, Given(log.plan)
        self.known: dict[int, Memory] = {}  # by a storage's id. A weak dictionary is far slower
        self.views: dict[int, tuple[Place, ...]] = {}  # see `Views`
        self._others = WeakIdKeyDictionary()  # the nodes of tensors that have no plain memory
        self.is_exact = log.plan.is_exact  # until memory runs out
        self._measure = log.plan.measure  # diagnosis, which takes no seals, as they wait for a GPU

    def of(self, tensor: Any) -> Memory:
        storage = tensor.untyped_storage()
        return self.known.get(id(storage)) or self.of_new(storage)

    def of_new(self, storage: Any) -> Memory:
        known, key = self.known, id(storage)
        memory = known[key] = Memory(weakref.ref(storage, partial(known.pop, key)))
        return memory

    def close(self) -> None:
        self.known.clear()

    def drop_shadows(self, *, floats: bool) -> None:
        """Drop the exact values of integers and booleans. With `floats`, stop keeping any."""
        self.is_exact &= not floats
        for memory in list(self.known.values()):
            if memory.shadow and (floats or not is_float(memory.shadow.dtype)):
                memory.shadow = None
                if floats:
                    memory.seal = 0  # so that the next read finds it changed, and says so

    def viewed(self, inputs: Sequence[Any]) -> tuple[tuple[int, Place], ...]:
        """Return `Site.views` for an op that reads some tensors or numbers."""
        if self.views.keys().isdisjoint(map(id, inputs)):
            return ()
        return tuple((n, x) for n, each in enumerate(inputs) for x in self.views.get(id(each), ()))

    def shadow_of(self, tensor: Any) -> Shadow | None:
        shadow = self.of(tensor).shadow
        return shadow if shadow is not None and shadow.serves(tensor) else None

    def exact(self, tensor: Any) -> Any:
        """Return a tensor's exact value, or None where that is its real one."""
        shadow = self.shadow_of(tensor)
        return shadow and shadow.view(tensor)

    def writable_shadow(self, tensor: Any) -> Shadow:
        if (shadow := self.shadow_of(tensor)) is None:
            shadow = self.of(tensor).shadow = Shadow.of_real(tensor)
        shadow.make_writable()
        return shadow

    def set_exact(self, tensor: Any, exact: Any) -> None:
        """Give a tensor an exact value that nothing else holds. None stands for its real one."""
        memory = self.of(tensor)
        if exact is None and (memory.shadow is None or spans_storage(tensor)):
            memory.shadow = None
        elif exact is None:
            self.writable_shadow(tensor).view(tensor).copy_(tensor)
        elif memory.shadow and memory.shadow.contents.untyped_storage() is exact.untyped_storage():
            pass  # the op has worked in place
        elif spans_storage(tensor) and not tensor.is_conj() and not tensor.is_neg():
            dtype = widened(tensor.dtype)
            if layout_of(exact) != layout_of(tensor) or exact.dtype != dtype or exact.is_conj():
                exact = torch.empty_like(tensor, dtype=dtype).copy_(exact)
            memory.shadow = Shadow.of(tensor, exact)
        else:
            self.writable_shadow(tensor).view(tensor).copy_(exact)

    def summary(self, tensor: Any, *, on_host: bool = False) -> Summary | None:
        if self._measure is not None:
            return self._measure(tensor)
        try:
            exact, on_host = self.exact(tensor), on_host or self._log.plan.on_host
            return summaries.summary_of(tensor, exact, is_wide=self.is_exact, on_host=on_host)
        except Exception as error:
            if not (self.is_exact and problems.is_shortage(error)):
                raise
        self.drop_shadows(floats=True)
        return self.summary(tensor, on_host=on_host)

    def read(self, given: Any, place: Place) -> tuple[Edge, Memory | None]:
        """Return the edge to what a tensor holds."""
        if (tensor := plain(given)) is None:
            if given not in self._others:
                summary = self._measure and self._measure(given)
                self._others[given] = self._log.add(Site(place, "given"), summary)
            return (self._others[given], 0), None
        memory, layout = self.of(tensor), layout_of(tensor)
        if memory.arrival is not None:
            self._receive(memory, tensor, memory.arrival)
        elif memory.node == _UNREAD:
            return self._first_read(tensor, memory, place), memory
        elif memory.node == _UNWRITTEN:
            self._note_unseen(memory, tensor, memory.place, memory.made_after)
        elif self._is_worth_sealing(tensor):
            seal = self._seal(tensor, memory.dtype)
            if seal is not None and memory.seal not in (None, seal):
                self._note_unseen(memory, tensor, place, memory.node)
            elif not memory.is_summarized and spans_storage(tensor):
                self._hold_whole(memory, tensor, Site(memory.place, "view"), [(memory.node, 0)])
            memory.seal = memory.seal if seal is None else seal
        view = 0 if layout == memory.layout else view_digest(memory.layout, layout)
        if memory.shadow and not memory.shadow.serves(tensor):  # it is viewed as another dtype
            site, edges = Site(place, "view"), [(memory.node, view)]
            return (self._log.add(site, self.summary(tensor), edges, noise=INEXACT), 0), memory
        return (memory.node, view), memory

    def is_unwritten(self, given: Any) -> bool:
        if (tensor := plain(given)) is None:
            return False
        return (memory := self.of(tensor)).node == _UNWRITTEN and memory.arrival is None

    def is_lasting(self, tensor: Any) -> bool:
        """Whether a tensor's memory is older than the run."""
        if torch.nn.parameter.is_lazy(tensor) or plain(tensor) is not tensor:
            return False
        memory = self.of(tensor)
        return memory.place is _NOWHERE and (memory.node == _UNREAD or memory.as_input is not None)

    def _first_read(self, tensor: Any, memory: Memory, place: Place) -> Edge:
        base = _base(tensor, memory)
        is_weight = memory.is_weight or isinstance(base, torch.nn.Parameter)
        if not is_weight and base.nbytes > max(_LARGEST_TABLE, tensor.nbytes):
            base = tensor
        is_whole = spans_storage(base) and summaries.is_readable(base)
        if is_whole and self._log.plan.is_at_hand and base.is_floating_point() and base.numel():
            memory.as_input, memory.shadow = self.given.add(
                base, is_lasting=memory.place is _NOWHERE
            )
        place = place if is_weight or memory.place is _NOWHERE else memory.place
        site = Site(place, "weight" if is_weight else "given", 0, (memory.name,), memory.owner)
        if memory.as_input is not None:
            site = site._replace(bits=self.given.inputs.bits(memory.as_input))
        if place.op == _FROM_PYTHON and (numbers := self._rounded_numbers_in(base)):
            node = self._log.add(site, summary := self.summary(base), numbers, noise=INEXACT)
        else:
            node = self._log.add_input(site, summary := self.summary(base))
        if is_whole:
            self._hold(memory, base, node, summary)
        return node, view_digest(layout_of(base), layout_of(tensor))

    def _rounded_numbers_in(self, tensor: Any) -> list[Edge]:
        """Return the rounded Python numbers in a tensor. One like 1.5 may be there by chance."""
        numbers = {x: n for x, n in self._log.rounded_numbers.items() if float(f"{x:.3g}") != x}
        if not (numbers and tensor.is_cpu and tensor.dtype in (torch.float32, torch.float64)):
            return []
        is_in = torch.isin(torch.tensor([*numbers], dtype=tensor.dtype, device="cpu"), tensor)
        return [(node, 0) for node, each in zip(numbers.values(), is_in, strict=True) if each]

    def expect(self, tensor: Any, arrival: Arrival) -> None:
        """Note that a collective will write a tensor, which gets its node when it is next read."""
        memory = self.of(tensor)
        if not spans_storage(tensor):
            earlier = memory.arrival or Arrival(arrival.place, (), (memory.node,), True)
            keys, nodes = earlier.keys + arrival.keys, earlier.nodes + arrival.nodes
            arrival = Arrival(arrival.place, keys, nodes, earlier.is_exact and arrival.is_exact)
        memory.arrival = arrival

    def _receive(self, memory: Memory, tensor: Any, arrival: Arrival) -> None:
        site, edges = Site(arrival.place, "received"), [(each, 0) for each in arrival.nodes]
        is_exact = arrival.is_exact
        if arrival.flight and arrival.flight.is_early():
            site, is_exact = site._replace(names=UNAWAITED), False
        elif arrival.flight:
            arrival.flight.land()
        memory.arrival, memory.shadow = None, memory.shadow if is_exact else None
        keys = tuple((EXCHANGE, each) for each in arrival.keys)
        self._hold_whole(memory, tensor, site, edges, 0.0 if is_exact else INEXACT, keys)

    def _note_unseen(self, memory: Memory, tensor: Any, place: Place, source: int) -> None:
        memory.shadow = None
        site = Site(place._replace(op=None), "unseen", on=memory.owner)
        was_sealed = memory.node == _UNWRITTEN and memory.seal is not None
        if was_sealed and memory.seal == self._seal(tensor, memory.dtype):
            site = site._replace(names=UNTOUCHED)
        elif place.phase and memory.node != _UNWRITTEN:  # an op has noticed it, and not its line
            site = site._replace(names=EARLIER)
        self._hold_whole(memory, tensor, site, [(source, 0)], INEXACT)

    def _hold_whole(
        self,
        memory: Memory,
        tensor: Any,
        site: Site,
        edges: Sequence[Edge],
        noise: float = 0.0,
        arguments: tuple[Argument, ...] = (),
    ) -> None:
        whole = _base(tensor, memory)
        if memory.dtype == tensor.dtype and _fits(memory.layout, tensor):
            offset, shape, strides = memory.layout
            whole = tensor.as_strided(shape, strides, offset)
        summary = self.summary(whole)
        edges = [each for each in edges if each[0] >= 0]
        self._hold(memory, whole, self._log.add(site, summary, edges, arguments, noise), summary)

    def _hold(self, memory: Memory, tensor: Any, node: int, summary: Summary | None) -> None:
        memory.node, memory.layout, memory.dtype = node, layout_of(tensor), tensor.dtype
        memory.is_summarized, memory.arrival = True, None
        if self._measure is not None:
            return
        if summary is None:  # as in a graph capture, whose replay will write it unseen
            memory.seal = 0
        elif tensor.is_contiguous() and spans_storage(tensor) and not tensor.is_complex():
            memory.seal = summary.digest
        else:
            memory.seal = self._seal(tensor, tensor.dtype)

    def _seal(self, tensor: Any, dtype: Any) -> int | None:
        if (digest := storage_digest(tensor, dtype)) is not None:
            return digest
        is_plain = tensor.dtype is dtype and not tensor.is_complex() and tensor.is_contiguous()
        whole = tensor if is_plain and spans_storage(tensor) else whole_storage(tensor, dtype)
        return summaries.digest_of(whole, on_host=self._log.plan.on_host)

    def _is_worth_sealing(self, tensor: Any) -> bool:
        if self._measure is not None:
            return False
        return bool(tensor.untyped_storage().nbytes() <= max(SMALL, SEALED_SHARE * tensor.nbytes))

    def prepare_write(self, given: Any, place: Place) -> None:
        """Before a partial write, record what the storage holds, since the rest of it remains."""
        if (tensor := plain(given)) is None:
            return
        memory = self.of(tensor)
        if memory.node != _UNWRITTEN and not spans_storage(tensor):
            self.read(tensor, place)
        if memory.as_input is not None:
            memory.as_input.array = memory.as_input.array.clone()
            memory.as_input = None

    def note_lifted(self, given: Any, place: Place) -> None:
        """Note where a tensor was made from Python's or NumPy's numbers, which no op shows."""
        if (tensor := plain(given)) is not None:
            self.of(tensor).place = place._replace(op=_FROM_PYTHON)

    def note_unwritten(self, given: Any, place: Place) -> None:
        if (tensor := plain(given)) is not None:
            memory = self.of(tensor)
            memory.node, memory.layout, memory.dtype = _UNWRITTEN, layout_of(tensor), tensor.dtype
            memory.place, memory.shadow = place, None
            if self._measure is None:
                is_small = tensor.untyped_storage().nbytes() <= _LARGEST_TABLE
                memory.made_after = self._log.count - 1
                memory.seal = self._seal(tensor, tensor.dtype) if is_small else None

    def copies_bytes(self, target: Any, source: Any) -> bool:
        """Follow a copy of a whole storage as bytes, which is how `deepcopy` copies a tensor."""
        are_bytes = (
            plain(x) is x and x.dtype == torch.uint8 and x.dim() == 1 for x in (target, source)
        )
        if not all(are_bytes) or not (spans_storage(target) and spans_storage(source)):
            return False
        original, copy = self.of(source), self.of(target)
        if (
            original.dtype == torch.uint8
            or source.device != target.device
            or source.shape != target.shape
        ):
            return False
        copy.node, copy.layout, copy.dtype = original.node, original.layout, original.dtype
        copy.seal, copy.is_summarized = original.seal, original.is_summarized
        copy.shadow = original.shadow and original.shadow.copy()
        return True

    def note_scratch(self, given: Any, node: int) -> None:
        if (tensor := plain(given)) is not None:
            memory = self.of(tensor)
            memory.node, memory.layout, memory.dtype = node, layout_of(tensor), tensor.dtype

    def note_written(
        self, given: Any, node: int, summary: Summary | None, place: Place, *, is_new: bool
    ) -> None:
        """Note that a tensor now holds a node. `is_new`: the op has just allocated it."""
        if (tensor := plain(given)) is None:
            self._others[given] = node
            return
        memory = self.of(tensor)
        if is_new or (layout := layout_of(tensor)) == memory.layout or spans_storage(tensor):
            self._hold(memory, tensor, node, summary)
            return
        if memory.node == _UNREAD:
            memory.layout, memory.dtype = layout_of(_base(tensor, memory)), tensor.dtype
        edges = [(memory.node, 0)] if memory.node >= 0 else []
        edges.append((node, view_digest(memory.layout, layout)))
        memory.node = self._log.add(Site(place, "write", on=memory.owner), None, edges)
        memory.place, memory.is_summarized = place, False
        memory.seal = self._seal(tensor, memory.dtype) if self._is_worth_sealing(tensor) else None


def _fits(layout: Layout, tensor: Any) -> bool:
    offset, shape, strides = layout
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return bool(last * tensor.element_size() < tensor.untyped_storage().nbytes())


def _base(tensor: Any, memory: Memory) -> Any:
    """Return the tensor of which this is a view."""
    candidates: Any = tensor._base, None if memory.named is None else memory.named()
    for base in candidates:
        is_alike = base is not None and base.dtype == tensor.dtype and plain(base) is base
        if is_alike and base.untyped_storage() is tensor.untyped_storage():
            return base
    # A view has no `_base` under `inference_mode`, or once it is detached.
    if not spans_storage(tensor) or 0 in tensor.stride():
        return whole_storage(tensor, tensor.dtype) if summaries.is_readable(tensor) else tensor
    is_transposed = tensor.dim() == 2 and torch.is_inference_mode_enabled()
    return tensor.t() if is_transposed and not tensor.is_contiguous() else tensor
