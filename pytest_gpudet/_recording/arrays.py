"""Record the arrays that the user's lines make, for libraries that do not show their ops."""

import ast
import struct
import weakref
import zlib
from collections import Counter, deque
from collections.abc import Iterator
from types import FrameType
from typing import Any, Protocol

import numpy as np

from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.adapter import Raw
from pytest_gpudet._libraries.digests import digest_of
from pytest_gpudet._libraries.nodes import GENERATOR, INEXACT, Argument, Edge, NodeLog, Site
from pytest_gpudet._libraries.sketches import Summary, summarize
from pytest_gpudet._patching.callers import Place
from pytest_gpudet._patching.statements import UNKNOWN, Statement, resolve
from pytest_gpudet._recording.contents import contents, generator_state
from pytest_gpudet._recording.lines import LineRecorder, Turn, arguments_of
from pytest_gpudet._values.flatten import flatten
from pytest_gpudet._values.walk import is_array, package_of

_IDLE_TURNS = 8  # after which a line that has made nothing is looked at only at powers of two
_SMALL = 2**16  # bytes of an array that is read at every turn. A larger one is, at a few
_LARGEST = 2**28  # bytes of an array that is read at all
_LARGEST_INT = 10**7  # a larger one may be a time, an address or a secret
_MOST_CHECKED = 16  # tensors of one line, for writes that no op shows
_GLOBAL_DRAWS = ("numpy.random.", "random.", "cupy.random.")


class Log(NodeLog, Protocol):
    taken: deque[int]  # the latest nodes that left their libraries

    def is_rounded_number(self, node: int) -> bool:
        """Tells whether a node is a recent Python number that comes from a rounded array."""

    def find(self, digest: int) -> int | None:
        """Returns the latest node with a digest, if that was made recently."""

    def find_widened(self, array: Any, digest: int) -> int | None:
        """Returns the node in half precision of which a NumPy array is only a wider copy."""


class _Turn(Turn):
    def __init__(self, frame: FrameType, statement: Statement, place: Place, number: int) -> None:
        super().__init__(frame, statement, place)
        self.first_node = 0  # the number of nodes when it began
        self.generator = ""
        self.global_state = ""  # of the global generator that it may draw from, as it begins
        self.is_thorough = number <= _IDLE_TURNS or number.bit_count() == 1
        self.read: list[tuple[str, Any, int | None]] = []  # each array, with its node if known
        self.arguments: list[Argument] = []
        self._outputs = 0

    def next_output(self) -> int:
        self._outputs += 1
        return min(self._outputs - 1, 255)

    def updates_from(self, node: int) -> bool:
        """Tells whether it updates one variable from a node, whose bits `0 + x` would repeat."""
        targets = [_name(each) for _, each, assigned in self.statement.names if assigned]
        own = {each for name, _, each in self.read if [name] == targets}
        return bool(own) and node not in own and any(each == node for _, _, each in self.read)

    def recomputes(self, node: int) -> bool:
        """Tells whether it has made a node's bits of other arrays, and so has not copied them."""
        given = {each for _, value, each in self.read if type(value) is not float}
        return self.is_thorough and bool(given) and given.isdisjoint((node, None))


class ArrayRecorder(LineRecorder[_Turn]):
    """Adds a node for each array with new bits, so that different code can be paired by them."""

    def __init__(self, log: Log) -> None:
        super().__init__(log.hidden_by)
        self._log = log
        self._nodes: dict[int, tuple[weakref.ref[Any], int, int]] = {}  # by id: node and digest
        # The nodes of each line's first turns, whose bits it makes again when a loop starts over.
        self._early: set[tuple[object, int]] = set()
        self._idle: Counter[object] = Counter()
        self._counts: Counter[object] = Counter()
        self._shows_ops: dict[type, bool] = {}
        self._nudged: list[tuple[weakref.ref[Any], Any, Any]] = []  # each before and after

    def _begin(
        self, frame: FrameType, statement: Statement, callers: tuple[str, ...]
    ) -> _Turn | None:
        site = frame.f_code, statement.first
        self._idle[site] = idle = self._idle[site] + 1
        if idle > _IDLE_TURNS and idle.bit_count() > 1:
            return None
        self._counts[site] += 1
        turn = _Turn(frame, statement, self._place(frame, statement, callers), self._counts[site])
        turn.first_node = self._log.count
        turn.arguments += (("constant", x) for x in statement.constants if _is_harmless(x))
        for text, node, assigned in statement.names:
            holder = resolve(node.value, frame)[0] if isinstance(node, ast.Subscript) else None
            if is_array(holder):  # it reads a part of that, or leaves the rest of it
                self._read(turn, _name(node), holder)
            elif not assigned or text in statement.updates:
                self._read(turn, _name(node), resolve(node, frame)[0])
            for index in _inner_indices(node):
                self._read(turn, index.id, resolve(index, frame)[0])
        op = turn.place.op
        if op and op.startswith(_GLOBAL_DRAWS) and GENERATOR not in dict(turn.arguments):
            turn.global_state = _global_state(op)
        return turn

    def _read(self, turn: _Turn, name: str, value: Any) -> None:
        if type(value) in (int, bool):
            if _is_harmless(value):
                turn.arguments.append((name, value))
        elif "Random" in (kind := type(value).__name__) or kind == "Generator":
            if state := generator_state(value):
                turn.arguments.append((GENERATOR, state[:8]))
                turn.generator = name.rpartition(".")[0] if turn.place.op and "." in name else name
        elif value is not UNKNOWN:
            for each in _numbers_in(value):
                is_late = type(each) is float or self._has_ops(each)  # it cannot change meanwhile
                turn.read.append((name, each, None if is_late else self._node(turn, name, each)))

    def _has_ops(self, array: Any) -> bool:
        if (kind := type(array)) not in self._shows_ops:
            watched = {
                str(x.module.__name__) for x in registry.loaded() if x.shows_ops or x.records_graph
            }
            self._shows_ops[kind] = any(package_of(each) in watched for each in kind.__mro__)
        return self._shows_ops[kind]

    def _node(self, turn: _Turn, name: str, array: Any) -> int | None:
        """Returns the node that an array holds, which is added if nothing that we saw made it."""
        if self._has_ops(array):
            return self._look_up(array, turn.place)
        known = self._known(array)
        if known and not turn.is_thorough and _size(array) > _SMALL:
            return known[0]
        if (raw := _raw(array)) is None:
            return None
        if known and known[1] == digest_of(raw):
            return known[0]
        site, edges = Site(turn.place, "given", names=(name,)), list[Edge]()
        if known:  # it has been written where we did not look
            site, edges = Site(Place(None), "view"), [(known[0], 0)]
        elif base := self._known(getattr(array, "base", None)):  # as `rows[n]` is
            offset = array.ctypes.data - array.base.ctypes.data if hasattr(array, "ctypes") else 0
            view = zlib.crc32(repr((offset // array.itemsize, raw.shape)).encode()) | 1
            site, edges = site._replace(role="view"), [(base[0], view)]
        if edges and self._log.find(digest_of(raw)) is None:
            node = self._log.add(site, self._summary(raw), edges, noise=INEXACT if known else 0.0)
        else:
            node = self._log.add_input(site, self._summary(raw), edges)
        self._note_node(array, node, self._nudge(array) or digest_of(raw))
        return node

    def _look_up(self, array: Any, place: Place) -> int | None:
        nodes = (each(array, place) for each in self._log.lookups)
        return next((each for each in nodes if each is not None), None)

    def _summary(self, raw: Raw | None) -> Summary | None:
        return summarize(raw, is_wide=self._log.plan.is_exact)

    def _nudge(self, array: Any) -> int | None:
        """If the plan asks, moves each element by up to one rounding. Returns the new digest."""
        if not self._log.plan.nudges or type(array) is not np.ndarray or array.dtype.kind != "f":
            return None
        if not (array.flags.writeable and array.flags.owndata):
            return None
        before = array.copy()
        steps = np.random.default_rng(self._log.count).integers(-1, 2, array.shape)
        with np.errstate(all="ignore"):
            is_rounded = np.isfinite(array) & (array != np.rint(array))  # counts must stay whole
            np.add(array, steps * np.spacing(array), out=array, where=is_rounded, casting="unsafe")
        self._nudged = [each for each in self._nudged if each[0]() is not None]
        self._nudged.append((weakref.ref(array), before, array.copy()))
        return digest_of(raw) if (raw := _raw(array)) else None

    def undo_nudges(self) -> None:
        """Puts back the arrays that outlive the run, such as its inputs."""
        for reference, before, after in reversed(self._nudged):
            if (array := reference()) is not None and array.shape == after.shape:
                np.copyto(array, before, where=array == after)
        self._nudged.clear()

    def _known(self, array: Any) -> tuple[int, int] | None:
        known = self._nodes.get(id(array))
        return known[1:] if known and known[0]() is array and array is not None else None

    def _note_node(self, array: Any, node: int, digest: int) -> None:
        if type(array).__weakrefoffset__ and not self._has_ops(array):
            key, nodes = id(array), self._nodes
            nodes[key] = weakref.ref(array, lambda _: nodes.pop(key, None)), node, digest

    def _end(self, turn: _Turn, following: Statement | None) -> None:
        statement = turn.statement
        if statement.calls and turn.first_node == self._log.count:
            self._check_for_writes(turn)
        for _, node, assigned in statement.names:
            if assigned or statement.stores or (statement.hides and statement.calls):
                target = node.value if isinstance(node, ast.Subscript) else node
                self._add_new(turn, resolve(target, turn.frame)[0], floats=assigned)

    def _check_for_writes(self, turn: _Turn) -> None:
        """A line that ran no op may have given tensors to a kernel that writes to their memory."""
        if len(tensors := [x for _, x, _ in turn.read if self._has_ops(x)]) <= _MOST_CHECKED:
            for each in tensors:
                self._look_up(each, turn.place)

    def _note_call(self, frame: FrameType, caller: _Turn | None) -> None:
        if caller is not None:
            for _, value in arguments_of(frame):
                self._add_new(caller, value, floats=False)

    def note_operand(self, value: object) -> None:
        """Notes an array that the running statement has computed for a check."""
        if (turn := self._innermost()) is not None:
            self._add_new(turn, value, floats=False)

    def _note_return(self, turn: _Turn | None, result: object, caller: _Turn | None) -> None:
        if turn is not None:
            self._add_new(turn, result, floats=True)
        if caller is not None and len(caller.read) < 1024:
            self._read(caller, "a call's result", result)

    def _add_new(self, turn: _Turn, value: Any, *, floats: bool) -> None:
        """Adds a node for each array in a value whose bits no earlier step has made."""
        for array in _numbers_in(value) if value is not UNKNOWN else ():
            if (type(array) is float and not floats) or self._has_ops(array):
                continue
            site, known = (turn.frame.f_code, turn.statement.first), self._known(array)
            if known and not turn.is_thorough and _size(array) > _SMALL:
                # A loop that fills a large array must not read all of it at each turn.
                if floats and turn.statement.stores:
                    self._idle.pop(site, None)
                    self._note_node(array, self._add(turn, None), 0)
                if not (floats and turn.statement.updates and not turn.statement.stores):
                    continue
            if (raw := _raw(array)) is None:
                continue
            digest = digest_of(raw)
            if known and known[1] == digest:
                continue
            self._idle.pop(site, None)
            if (node := self._log.find_widened(array, digest)) is not None:
                self._note_node(array, node, digest)
                continue
            node = self._log.find(digest)
            is_new = not known and bool(type(array).__weakrefoffset__)  # a number has no identity
            if node is None or (
                is_new
                and (
                    (site, node) in self._early or turn.updates_from(node) or turn.recomputes(node)
                )
            ):
                node = self._add(turn, raw, array if type(array) is float else None)
                if node in self._log.plan.wanted and type(array) is np.ndarray:
                    self._log.plan.values[node] = _widened(array)
                digest = self._nudge(array) or digest
                if turn.is_thorough:
                    self._early.add((site, node))
            else:  # it takes its number all the same, or those of the rest would shift
                turn.next_output()
            self._note_node(array, node, digest)
            base = getattr(array, "base", None) if known else None  # written through this view
            if self._known(base):
                self._add_new(turn, base, floats=False)
            elif self._has_ops(base):
                self._look_up(base, turn.place)

    def _add(self, turn: _Turn, raw: Raw | None, number: float | None = None) -> int:
        """`number` is the value, if it is a Python float. Only `item` makes that of a tensor."""
        edges, names, arguments = [], [], list(turn.arguments)
        taken = [each for each in self._log.taken if each >= turn.first_node]
        # A steered line is given exact values, so the rounding of its tensors plays no part.
        reads_tensors = number is None and not (taken and self._log.plan.steers)
        for name, value, node in turn.read:
            if type(value) is float:
                node = self._log.find(digest_of(Raw("float64", (), struct.pack("<d", value))))
                if node is None and len(arguments) < 64 and _is_harmless(value):
                    arguments.append((name, value))
            elif self._has_ops(value):
                node = self._node(turn, name, value) if reads_tensors else None
            if node is not None:
                edges.append((node, 0))
                names.append(name)
        edges += [(x, 0) for x in dict.fromkeys(taken) if (x, 0) not in edges]  # `loss.item() / n`
        if turn.global_state and turn.global_state != _global_state(op := str(turn.place.op)):
            arguments.append((GENERATOR, turn.global_state))
            turn.generator = f"{op.rpartition('.')[0]}'s global generator"
        site = Site(turn.place, "line", turn.next_output(), tuple(names[:8]))
        site = site._replace(form=turn.statement.form, generator=turn.generator)
        node = self._log.add(site, self._summary(raw), edges, tuple(arguments), INEXACT)
        if number is not None and any(self._log.is_rounded_number(each) for each, _ in edges):
            self._log.note_number(number, node)
        return node


def _name(node: ast.expr) -> str:
    """Names a variable without its subscripts, which may hold the user's text."""
    while isinstance(node, ast.Subscript):
        node = node.value
    if isinstance(node, ast.Attribute):
        return f"{_name(node.value)}.{node.attr}"
    return getattr(node, "id", "")


def _inner_indices(node: ast.expr) -> Iterator[ast.Name]:
    """Yields the `i` of `x[i].shape`, which a statement's names lack."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        if isinstance(node := node.value, ast.Subscript) and isinstance(node.slice, ast.Name):
            yield node.slice


def _is_harmless(number: float) -> bool:
    return type(number) is float or abs(number) < _LARGEST_INT


def _numbers_in(value: Any) -> Iterator[Any]:
    """Yields the arrays and the floats that a variable holds."""
    for _, each in contents("", value):
        is_tracer = hasattr(type(each), "_trace")  # JAX would report one that we keep as a leak
        if type(each) not in (bool, int, complex, str, bytes) and not is_tracer:
            yield each


def _size(array: Any) -> int:
    try:
        return int(getattr(array, "nbytes", 0))
    except Exception:  # a tracer of JAX, or a sparse tensor
        return 0


def _widened(array: Any) -> Any:
    return array.astype(np.result_type(array, float) if array.dtype.kind in "fc" else array.dtype)


def _raw(array: Any) -> Raw | None:
    if type(array).__name__ == "memmap" or _size(array) > _LARGEST:
        return None
    try:
        with registry.unobserved():
            raws = [each.raw for each in flatten("", array, registry.loaded())]
    except Exception:  # a tracer of JAX, or an array that cannot be read just now
        return None
    largest = max(raws, key=lambda each: len(each.data), default=None)  # a sparse array's values
    return None if largest is None or largest.spread else largest


def _global_state(op: str) -> str:
    """Digests the state of the global generator that a library function draws from."""
    sources = (each.source for each in registry.loaded() if each.source)
    states = [each.position() for each in sources if op.startswith(each.name)]
    return f"{zlib.crc32(repr(states).encode()):08x}"
