"""Record every variable that the user's statements name, and the branches that they take.

Two runs of the same code then have the same nodes, whatever the values are. Each execution of a
statement has these, by their roles:

- variable: a value that it reads, or changes in place. Its edge leads to the node that last held
  that value, or else to the object of which it is a part.
- argument, returned: a value that it passes to one of the user's functions, or gets back.
- line: a value that it assigns or returns.
- write: an array to an item of which it assigns. It has no digest.
- result: a value that it records or asserts on.
- statement: its end. The digest stands for the statement that runs next.
"""

import ast
import math
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple

from pytest_gpudet._libraries.nodes import Argument, Edge, Role, Site
from pytest_gpudet._libraries.sketches import Summary
from pytest_gpudet._patching.callers import COMPREHENSIONS, walk_stack
from pytest_gpudet._patching.ownership import Owner
from pytest_gpudet._patching.statements import UNKNOWN, Statement, resolve
from pytest_gpudet._recording import contents
from pytest_gpudet._recording.digests import NO_TURN, DigestRecording, summary
from pytest_gpudet._recording.lines import LineRecorder, Turn, arguments_of
from pytest_gpudet._seeding.generators import positions
from pytest_gpudet._values.recorder import Origin, comparable
from pytest_gpudet._values.run import Run
from pytest_gpudet._values.walk import is_array, package_of

RETURN = "return"  # the name of a returned value
PART = 1  # the view of an edge that leads to the object of which a variable is a part

# A line is recorded each time that it runs, up to these limits, and then at each power of two.
_MOST_TURNS, _MOST_ELEMENTS = 1000, 2**26
_NODE_COST = 2**10  # in elements, however small the array is
_THOROUGH_TURNS = 2  # in which a line's large containers are read whole
_MOST_RETURNED = 256  # values that calls return to one statement


class _Item(NamedTuple):
    """An array in a variable, or the rest of that variable."""

    path: str
    value: Any
    summary: Summary | None
    arguments: tuple[Argument, ...] = ()

    @property
    def is_array(self) -> bool:
        return self.summary is None or self.summary.dtype not in contents.KINDS


class _Scope:
    """One call of a function."""

    def __init__(self) -> None:
        self.scalars: dict[str, int] = {}  # the nodes of its local variables that hold one
        self.given: int | None = (
            None  # a digest of its arguments, if the calling statement is recorded
        )


class _Turn(Turn):
    id: int
    scope: _Scope
    is_thorough: bool
    nodes: list[int]
    returned = 0  # how many values its calls have returned


class VariableRecorder(LineRecorder[_Turn]):
    def __init__(self, log: DigestRecording, run: Run) -> None:
        super().__init__(log.hidden_by)
        self._log, self._run = log, run
        self._counts: Counter[object] = Counter()
        self._elements: Counter[object] = Counter()
        self._values_seen: Counter[object] = Counter()
        self._scopes: dict[int, _Scope] = {}  # by the id of a frame
        # By an object's id: a weak reference if it takes one, and its last node of each kind.
        self._objects: dict[int, tuple[weakref.ref[Any] | None, dict[str, int]]] = {}

    def _is_due(self, site: object) -> bool:
        self._counts[site] = count = self._counts[site] + 1
        is_early = count <= _MOST_TURNS and self._elements[site] <= _MOST_ELEMENTS
        return is_early or count.bit_count() == 1

    def _begin(
        self, frame: FrameType, statement: Statement, callers: tuple[str, ...]
    ) -> _Turn | None:
        self._has_stopped |= self._log.is_full
        if not self._is_due(site := (frame.f_code, statement.first)):
            return None
        turn = _Turn(frame, statement, self._place(frame, statement, callers))
        turn.id = self._log.turn = self._log.new_turn()
        turn.scope, turn.nodes = self._scopes[id(frame)], []
        turn.is_thorough = self._counts[site] <= _THOROUGH_TURNS
        for text, node, _ in statement.names:
            if text in statement.updates:  # its present value will be gone by the end
                self._read(turn, text, node)
        return turn

    def _end(self, turn: _Turn, following: Statement | None) -> None:
        statement, frame = turn.statement, turn.frame
        self._log.turn = self._turns[-1].id if self._turns else NO_TURN
        values = [resolve(node, frame)[0] for _, node, _ in statement.names]
        has_set = statement.displays_set or contents.names_a_set(values)
        for text, node, assigned in statement.names:
            if not assigned and text not in statement.updates:
                self._read(turn, text, node)
        for (text, node, assigned), value in zip(statement.names, values, strict=True):
            if assigned or text in statement.updates:
                is_new = statement.makes and sum(each is value for each in values) == 1
                self._assign(turn, text, value, is_new=is_new, has_set=has_set)
                if isinstance(node, ast.Subscript) and resolve(node, frame)[1]:
                    self._store(turn, node.value)
        for name, value in list(frame.f_locals.items()) if statement.asserts else ():
            if name.startswith("@py_assert") and value is not None:  # a part of a failed assert
                self._assign(turn, name, value)
        if (calls_hash := any(each is hash for each in values)) and statement.seeds:
            # No variable may hold the seed, and the next draw is not to blame.
            seeded = summary("generator", (), contents.digest(comparable(positions())))
            self._add(turn, "line", _Item("seed", None, seeded))
        for item in self._new_results():
            self._add(turn, "result", item)
        traits = {
            "computes": statement.computes,
            "hides": statement.hides,
            "seeds": statement.seeds,
            "set": has_set,
            "hash": calls_hash,
            "address": has_set and contents.is_ordered_by_address(values),
        }
        site = Site(turn.place, "statement", names=tuple(filter(traits.get, traits)))
        next_line = following.first if following else 0
        self._log.add(site, summary("branch", (), next_line + 1), turn=turn.id)

    def _read(self, turn: _Turn, text: str, node: ast.expr) -> None:
        value, is_whole = resolve(node, turn.frame)
        holder = None
        if is_whole and isinstance(node, ast.Attribute | ast.Subscript):
            nodes = self._nodes_of(resolve(node.value, turn.frame)[0])
            holder = nodes.get("attributes", min(nodes.values(), default=None))
        for item in self._items(turn, text, value):
            edges = [] if holder is None else [(holder, PART)]
            if (previous := self._previous(turn.scope, item)) is not None:
                edges = [(previous, 0)]
            self._remember(turn.scope, item, self._add(turn, "variable", item, edges))

    def _assign(
        self, turn: _Turn, text: str, value: Any, *, is_new: bool = False, has_set: bool = False
    ) -> None:
        if has_set and hasattr(type(value), "named_parameters"):
            # This tells which layer a set has given. No op shows that if the layer is overwritten.
            value = next(value.parameters(), None)
        if is_new and (state := contents.generator_state(value)):  # it has just been seeded
            seeded = _Item(text, value, summary("generator", (), contents.digest(state)))
            self._add(turn, "line", seeded)
        for item in self._items(turn, text, value):
            self._remember(turn.scope, item, self._add(turn, "line", item))

    def _store(self, turn: _Turn, node: ast.expr) -> None:
        """Note a store to an item. A loop that fills an array must not read all of it."""
        if not is_array(holder := resolve(node, turn.frame)[0]):
            self._read(turn, ast.unparse(node), node)
            return
        edges = [(each, 0) for each in (*self._nodes_of(holder).values(), *turn.nodes)]
        written = self._log.add(Site(turn.place, "write"), None, edges, turn=turn.id)
        self._remember(turn.scope, _Item("", holder, None), written)

    def _note_call(self, frame: FrameType, caller: _Turn | None) -> None:
        scope = self._scopes[id(frame)] = _Scope()
        above = (each for each, kind in walk_stack(frame.f_back) if kind is Owner.USER)
        calling = next((x for x in above if x.f_code.co_name not in COMPREHENSIONS), None)
        if caller is None or caller.frame is not calling or frame.f_code.co_name == "__hash__":
            return
        if not self._is_due((frame.f_code, "call")):
            return
        given = []
        for name, value in arguments_of(frame):
            if type(value).__weakrefoffset__ and self._nodes_of(value):  # its node is known
                continue
            for item in self._items(caller, name, value, is_thorough=False):
                self._remember(scope, item, self._add(caller, "argument", item))
                given += [item.summary.digest] if item.summary and not item.is_array else []
        scope.given = contents.digest(given)

    def _note_return(self, turn: _Turn | None, result: object, caller: _Turn | None) -> None:
        if turn is None or result is None:
            return
        for item in self._items(turn, RETURN, result):
            self._remember(turn.scope, item, node := self._add(turn, "line", item))
            given = "" if item.is_array else turn.scope.given
            if caller is not None and given is not None and caller.returned < _MOST_RETURNED:
                # By this name, a number is paired only with one from a call with equal arguments.
                path = f"{turn.frame.f_code.co_name}({given}){item.path.removeprefix(RETURN)}"
                self._add(caller, "returned", item._replace(path=path), [(node, 0)])
                caller.returned += 1

    def _new_results(self) -> Iterator[_Item]:
        """Yield what the statement has recorded or asserted on, which no variable may hold."""
        run = self._run
        for recorder in filter(None, (run.recorder, run.asserted, run.implicit)):
            count = len(recorder.values) - self._values_seen[recorder]
            self._values_seen[recorder] += count
            for key, leaf in islice(reversed(recorder.values.items()), count):
                dtype = "result" if leaf.origin < Origin.CHECKED or leaf.shape else "scalar"
                yield _Item(str(key), None, summary(dtype, leaf.shape, contents.digest(leaf.bits)))

    def _items(
        self, turn: _Turn, name: str, value: Any, *, is_thorough: bool = True
    ) -> Iterator[_Item]:
        if type(value) is float:  # as from `item()`. It is kept, so that a difference has a size
            found = self._log.measure(value)
            yield _Item(name, value, found and found._replace(dtype="scalar"))
        elif value is not UNKNOWN:
            arrays, rest = contents.split(value, is_thorough=is_thorough and turn.is_thorough)
            for path, array, _ in arrays:
                found = self._log.measure(array)
                cost = max(math.prod(found.shape) if found else 0, _NODE_COST)
                self._elements[turn.frame.f_code, turn.statement.first] += cost
                yield _Item(name + path, array, found)
            for kind, digest, members in rest:
                path = f"{name}.*" if kind == "attributes" else name
                yield _Item(path, value, summary(kind, (), digest), (("members", members),))

    def _add(self, turn: _Turn, role: Role, item: _Item, edges: Sequence[Edge] = ()) -> int:
        library = package_of(type(item.value)) if item.is_array and role != "result" else ""
        site = Site(turn.place, role, 0, (item.path,), library)
        turn.nodes.append(self._log.add(site, item.summary, edges, item.arguments, turn=turn.id))
        return turn.nodes[-1]

    def _nodes_of(self, value: Any) -> dict[str, int]:
        """A list or a dict takes no weak reference, so it may get the nodes of a dead one."""
        reference, nodes = self._objects.get(id(value), (None, {}))
        is_known = reference() is value if reference else not type(value).__weakrefoffset__
        return nodes if is_known else {}

    def _previous(self, scope: _Scope, item: _Item) -> int | None:
        if (kind := _kind(item)) == "scalar":
            return scope.scalars.get(item.path)
        return self._nodes_of(item.value).get(kind)

    def _remember(self, scope: _Scope, item: _Item, node: int) -> None:
        if (kind := _kind(item)) != "scalar":
            nodes = self._nodes_of(item.value) | {kind: node}
            reference = weakref.ref(item.value) if type(item.value).__weakrefoffset__ else None
            self._objects[id(item.value)] = reference, nodes
        elif item.path.isidentifier():
            scope.scalars[item.path] = node


def _kind(item: _Item) -> str:
    """A NumPy scalar counts as an array, but has no identity of its own."""
    if not item.is_array:
        return item.summary.dtype if item.summary else ""
    return "array" if type(item.value).__weakrefoffset__ else "scalar"
