"""Find the two sides of a check that has failed, and where they part."""

import ast
import linecache
import textwrap
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from itertools import combinations
from types import FrameType
from typing import NamedTuple

from pytest_gpudet._comparing.comparison import parting_of
from pytest_gpudet._comparing.compiled import of_compiled
from pytest_gpudet._comparing.parting import Parting
from pytest_gpudet._comparing.results.pairs import output_at
from pytest_gpudet._libraries import problems, registry
from pytest_gpudet._libraries.nodes import Plan
from pytest_gpudet._libraries.ops import COMPILED
from pytest_gpudet._patching.callers import frame_owner, own_stack, site_of, source_line
from pytest_gpudet._patching.ownership import Owner
from pytest_gpudet._patching.statements import current_call, resolve, statements
from pytest_gpudet._recording.graph import Graph, Output
from pytest_gpudet._recording.recording import Recording
from pytest_gpudet._values import checks
from pytest_gpudet._values.recorder import Key, Origin, Recorder
from pytest_gpudet._values.run import Run

_Side = list[Output]
_MOST_NODES = 2_000_000  # that are held in memory for this
_MOST_OPERANDS = 24


class _Called(NamedTuple):
    """A call of a library's check, such as `allclose`."""

    where: str
    operands: list[object]
    checks_dtypes: bool


class Sides:
    """Records one call of a test. The operands are read from the frames of its failure."""

    def __init__(
        self, swallowed: Callable[[], BaseException | None] = lambda: None, *, opens: bool
    ) -> None:
        """`swallowed` returns a failure that the call has caught to report later, if it has.

        With `opens`, the values within fused ops are recorded too.
        """
        self._swallowed = swallowed
        plan = Plan(is_at_hand=True, opens=(lambda x: x.phase == "forward") if opens else None)
        self._recording = Recording(plan)
        self._operands: list[_Side] = []
        self._is_bare = False  # it is an `assert`, whose sides are among all that it evaluated
        self._compiled: list[_Side] = []  # the operands, if they differ only when compiled
        self._last = _Called("", [], False)
        self._depth = 0  # of the check, in the user's frames

    def watching(self, run: Run) -> AbstractContextManager[None]:
        """Records the block, which may be the set-up: a fixture often computes one of the sides."""
        return self._recording.watching(lambda: run.is_paused() or self._is_too_long)

    @contextmanager
    def recording(self, run: Run) -> Iterator[None]:
        __tracebackhide__ = True
        with ExitStack() as stack:
            checks.watch(stack, self._hear, everything=True)
            stack.enter_context(self.watching(run))
            try:
                yield
            except AssertionError as error:
                self._read(error)
                raise
            if isinstance(caught := self._swallowed(), AssertionError):
                self._read(caught)
            elif COMPILED in self._recording.hidden_by:
                self._read_compiled(run)

    def _hear(self, check: checks.Check) -> None:
        """Keeps the operands of a library's check, if the user's own line calls that."""
        if frame_owner(check.caller) is not Owner.USER or "unittest" in check.function:
            return
        if current_call(check.caller, check.function.rpartition(".")[2]):
            operands, checks_dtypes = (
                [*check.arguments.values()],
                check.arguments.get("check_dtype"),
            )
            self._last = _Called(site_of(check.caller), operands[:2], bool(checks_dtypes))

    @property
    def _is_too_long(self) -> bool:
        return self._recording.count > _MOST_NODES

    @problems.contained("read the sides of the failed check")
    def _read(self, error: AssertionError) -> None:
        entries = list(traceback.walk_tb(error.__traceback__))
        own = [n for n, (frame, _) in enumerate(entries) if frame_owner(frame) is Owner.USER]
        if not own:
            return
        frame, line = entries[own[-1]]
        self._depth = len(own_stack(frame))
        calls = (_arguments(each) for each, _ in entries[own[-1] + 1 :])
        values = next((each[:2] for each in calls if len(each) > 1), None)
        is_last = self._last.where == f"{frame.f_code.co_filename}:{line}"
        is_condition = values is None or values[0] is False  # of `assert`, or of `assertTrue`
        if is_last and is_condition and _compares_at(frame, line):
            values = self._last.operands
        if values is None:
            self._is_bare, values = True, _evaluated(frame, line)
        self._operands = [side for each in values[-_MOST_OPERANDS:] if (side := self._side(each))]
        dtypes = {tuple(each.dtype for each in side) for side in self._operands}
        if is_last and self._last.checks_dtypes and len(dtypes) > 1:
            self._operands = []  # it has failed whatever their values, and says so itself

    @problems.contained("read the sides of the failed check")
    def _read_compiled(self, run: Run) -> None:
        """A trace runs compiled code eagerly, and the check then passes.

        Its operands are the last that the failing run gave to an assertion.
        """
        eager, failing = run.asserted.values, run.asserted.reference
        calls = [
            key for key, leaf in failing.items() if leaf.origin is Origin.OPERAND and key in eager
        ]
        firsts = [x for x, leaf in failing.items() if leaf.origin < Origin.OPERAND and x in eager]
        if calls and firsts:
            for key in firsts[-1], calls[-1]:
                name = Key("the side", 1)
                self._operands.append(self._recording.outputs.of({name: eager[key]}))
                self._compiled.append(Recording(Plan()).outputs.of({name: failing[key]}))

    def _side(self, value: object) -> _Side:
        if type(value).__name__.startswith("Approx"):
            value = getattr(value, "expected", None)
        (recorder := Recorder()).offer("the side", value, registry.loaded(), "")
        return self._recording.outputs.of(recorder.values)

    def parting(self) -> Parting | None:
        """Returns None unless the check had two sides, both of which the test computed."""
        if self._is_too_long or not self._operands:
            return None
        graph = self._recording.graph()
        computed = [each for each in self._operands if _is_computed(graph, each)]
        if self._is_bare:
            sides = _independent(graph, computed) or self._subtracted(graph, computed)
        else:
            sides = self._operands if computed and len(self._operands) == 2 else None
        graphs = [graph.ancestry(each) for each in sides or ()]
        found = parting_of(*graphs) if graphs else None
        if found and self._compiled and found.verdict != "differs":
            found = of_compiled(found, *zip(self._compiled, graphs, strict=True))
        if not found or found.verdict == "same":
            return None
        if not self._is_bare and len(computed) < 2 and found.verdict != "rounding":
            return None  # a constant may have been written with few digits, and has no formula
        found = found.on_either_side("its second side")
        return replace(found, text=source_line(found.place.where or ""))

    def _subtracted(self, graph: Graph, operands: list[_Side]) -> list[_Side] | None:
        """Goes back from an error that the test has worked out, to the two arrays in it."""
        for node in (each[0].node for each in operands):
            while node is not None and len(inputs := graph.inputs(node)) == 1:
                node = inputs[0]
            if node is None or len(inputs) != 2 or len({graph.size[x] for x in inputs}) > 1:
                continue
            site = graph.site_of(node)
            depth = site.place.stack.index(site.place.where) + 1 if site.place.where else 0
            is_difference = site.place.op in ("aten.sub", "aten.eq", "aten.dist") or (
                site.role == "line" and _subtracts(source_line(site.place.where or ""))
            )
            sides = [[output_at(graph, "the side", each)] for each in inputs]
            if (
                is_difference
                and depth == self._depth
                and all(_is_computed(graph, x) for x in sides)
            ):
                return sides
        return None


def _arguments(frame: FrameType) -> list[object]:
    names = frame.f_code.co_varnames[: frame.f_code.co_argcount]
    return [frame.f_locals.get(name) for name in names if name != "self"]


def _evaluated(frame: FrameType, line: int) -> list[object]:
    """Returns what an `assert` names, and the parts of it that pytest has kept."""
    if (statement := statements(frame.f_code.co_filename).get(line)) is None:
        return []
    named = [resolve(node, frame)[0] for _, node, _ in statement.names]
    if not _compares_at(frame, line):
        return [[each] for each in named[:1]]  # at most an error that an earlier line worked out
    return named + [x for name, x in frame.f_locals.items() if name.startswith("@py_assert")]


def _compares_at(frame: FrameType, line: int) -> bool:
    statement = statements(file := frame.f_code.co_filename).get(line)
    lines = linecache.getlines(file)[statement.first - 1 : statement.last] if statement else []
    return _compares("".join(lines))


def _compares(source: str) -> bool:
    """Tells a check of how alike two things are from one such as `after < before`."""
    nodes = _syntax(source)
    is_order = any(isinstance(each, ast.Lt | ast.LtE | ast.Gt | ast.GtE) for each in nodes)
    is_negated = any(isinstance(each, ast.NotEq | ast.Not) for each in nodes)
    return not is_negated and (not is_order or any(isinstance(x, ast.Sub) for x in nodes))


def _subtracts(source: str) -> bool:
    """Tells a line that may work out an error from one that adds or multiplies two things."""
    operators = {type(each) for each in _syntax(source) if isinstance(each, ast.operator)}
    return _compares(source) and (not operators or ast.Sub in operators)


def _syntax(source: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(textwrap.dedent(source))))
    except SyntaxError:
        return []


def _nodes(side: _Side) -> list[int]:
    return [each.node for each in side if each.node is not None]


def _is_computed(graph: Graph, side: _Side) -> bool:
    """Tells a result from a constant, of which the test has at most made a copy or a cast."""
    for node in _nodes(side):
        # The check's own `abs` may have given the same bits again.
        while (inputs := graph.inputs(node)) and (
            graph.digest[inputs[0]] == graph.digest[node]
            or graph.site_of(node).role in ("copy", "view")
        ):
            node = inputs[0]
        if inputs:
            return True
    return False


def _independent(graph: Graph, operands: list[_Side]) -> list[_Side] | None:
    """Returns the last two operands of one shape, of which neither was made from the other."""
    distinct = {tuple(x.digest for x in side): side for side in operands}
    made_from = {key: set(graph.ancestry(side).digest) for key, side in distinct.items()}
    order = sorted(distinct, key=lambda key: max(_nodes(distinct[key])), reverse=True)
    for later, earlier in combinations(order, 2):
        shapes = [[(x.name, x.shape) for x in distinct[key]] for key in (later, earlier)]
        if shapes[0] == shapes[1] and not made_from[later].issuperset(earlier):
            return [distinct[earlier], distinct[later]]
    return None
