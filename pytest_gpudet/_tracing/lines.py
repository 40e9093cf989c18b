"""Follow the user's own code statement by statement, at any depth of calls."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from types import FrameType
from typing import Any

from pytest_gpudet._libraries import problems
from pytest_gpudet._patching.attributes import Undo
from pytest_gpudet._patching.callers import COMPREHENSIONS, Place, is_pytests, own_stack, walk_stack
from pytest_gpudet._patching.ownership import Owner, owner
from pytest_gpudet._patching.statements import UNKNOWN, Statement, resolve, statements_of
from pytest_gpudet._tracing.builder import TraceBuilder, generator_state, scalars_in
from pytest_gpudet._tracing.callees import library_call
from pytest_gpudet._tracing.flows import by_address, flow, flows_of, has_set
from pytest_gpudet._tracing.trace import Flow, Reading, Step, Summary
from pytest_gpudet._values.recorder import Origin
from pytest_gpudet._values.run import Run

# A line is looked at each time it runs, up to these. After that, at each power of two.
_MOST_TURNS, _MOST_ELEMENTS = 1000, 2**26
_MOST_RETURNED = 256  # to one statement
_THOROUGH_TURNS = 2  # at which a line's large containers are read whole


def follow(
    enter: Callable[[FrameType], Any], is_paused: Callable[[], bool], *, new_threads: bool = False
) -> Undo:
    """Until undone, `enter(frame)` gives the trace function for each call of the user's code.

    That is in this thread, or else in new ones. A coverage tool or a debugger that was tracing
    goes on meanwhile, except in new threads.
    """
    hooks: Any = threading if new_threads else sys
    previous, user = hooks.gettrace(), Owner.USER

    def on_call(frame: FrameType, event: str, argument: object) -> Any:
        code = frame.f_code
        if owner(code.co_filename) is not user or code.co_name in COMPREHENSIONS:
            return None
        return None if is_paused() else enter(frame)

    def beside_previous(frame: FrameType, event: str, argument: object) -> Any:
        theirs = previous(frame, event, argument)
        sys.settrace(beside_previous)  # coverage.py's C tracer puts itself back when it is called
        return _both(theirs, on_call(frame, event, argument))

    hooks.settrace(on_call if previous is None or new_threads else beside_previous)
    return lambda: hooks.settrace(previous)


def _both(theirs: Any, ours: Any) -> Any:
    """Joins two trace functions for one frame, either of which may be None."""
    if theirs is None or ours is None:
        return theirs or ours

    def on_event(frame: FrameType, event: str, argument: object) -> Any:
        theirs(frame, event, argument)
        ours(frame, event, argument)
        frame.f_trace_lines = True
        return on_event

    return on_event


class LineTracer:
    """Adds a step to the trace as each statement ends."""

    def __init__(self, builder: TraceBuilder, run: Run) -> None:
        self._builder, self._run = builder, run
        self._turns: Counter[object] = Counter()
        self._elements: Counter[object] = Counter()
        self._calls: dict[object, tuple[str | None, int]] = {}
        self._values_seen: Counter[object] = Counter()
        # By the id of a frame: a digest of its arguments, and what its statement's calls returned.
        self._given: dict[int, int] = {}
        self._returned: dict[int, list[Reading]] = {}
        self._failed = False

    def enter(self, frame: FrameType) -> Any:
        if self._failed or self._builder.is_full:
            return None
        table, callers = statements_of(frame.f_code), own_stack(frame.f_back)
        self._guarded(self._note_arguments, frame, callers)
        current: Statement | None = table.get(frame.f_lineno) if frame.f_lasti > 2 else None
        returning: Statement | None = None
        line = 0

        def on_event(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal current, returning, line
            following = table.get(frame.f_lineno) if event == "line" else None
            # The lines of one statement come in any order, and a loop's single line comes again.
            ended = following is not current or frame.f_lineno == line
            if current is not None and ended:
                returning = current if current.returns else returning
                # After a `return` come the ends of the `with` and `finally` blocks around it.
                statement = returning or current if event == "return" else current
                result = argument if event == "return" else UNKNOWN
                self._guarded(self._note, frame, callers, statement, result)
            if following is not current:  # not at each turn of an inlined comprehension
                self._returned.pop(id(frame), None)
            current, line = following, frame.f_lineno
            frame.f_trace_lines = not (self._failed or self._builder.is_full)
            return on_event

        return on_event

    def _guarded(self, note: Callable[..., None], *arguments: object) -> None:
        try:
            note(*arguments)
        except RecursionError:  # the test is near the limit, and may well stay within it
            pass
        except Exception as error:
            self._failed = True
            problems.note("trace the test's lines", error)

    def _note_arguments(self, frame: FrameType, callers: tuple[str, ...]) -> None:
        """Adds a step for the caller's line, which has just worked out this call's arguments."""
        (caller, is_direct), code = _caller(frame), frame.f_code
        self._returned.pop(id(frame), None)
        self._given.pop(id(frame), None)
        if caller is None or not is_direct or not self._is_due((code, "call")):
            return
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        read, variables = self._builder.read, frame.f_locals
        if code.co_name != "__hash__":
            self._given[id(frame)] = scalars_in([variables.get(n) for n in names if n != "self"])
        statement = statements_of(caller.f_code).get(caller.f_lineno)
        if statement is None or (len(statement.calls) < 2 and not has_set(statement, caller)):
            return
        readings = [x for n in names for x in read(n, variables.get(n), objects=False)]
        if readings:
            readings += self._named(caller, statement, False)
            readings += self._returned.get(id(caller), ())
            thorough = self._turns[code, "call"] <= _THOROUGH_TURNS
            flows = [flow(n, variables.get(n), "assigned", thorough=thorough) for n in names]
            flows = [each for each in flows if each.name != "self"]
            given = flows_of(statement, caller, thorough=thorough)
            flows += (each for each in given if each.use != "assigned" and each.name not in names)
            self._add(caller, callers[:-1], statement, readings, flows, statement.hides)

    def _note(
        self, frame: FrameType, callers: tuple[str, ...], statement: Statement, result: object
    ) -> None:
        builder, site = self._builder, (frame.f_code, statement.first)
        returned, hides = self._returned.get(id(frame), []), statement.hides
        if not self._is_due(site):
            return
        before = builder.elements_read
        values = list(self._new_values())
        readings = [*self._named(frame, statement, True), *values]
        thorough = self._turns[site] <= _THOROUGH_TURNS
        flows = list(flows_of(statement, frame, thorough=thorough))
        if result is not UNKNOWN:
            flows.append(flow("return", result, "assigned", thorough=thorough))
            readings += (own := list(builder.read("return", result)))
            hides |= not self._hand_up(frame, own) and result is not None
        for name, value in frame.f_locals.items():  # the parts of a failed assert
            if name.startswith("@py_assert"):
                readings += builder.read(name, value, objects=False)
        readings += returned
        if statement.seeds:
            readings = [each._replace(is_array_or_seed=True) for each in readings]
        self._elements[site] += builder.elements_read - before
        self._add(frame, callers, statement, readings, flows, hides or bool(values))

    def _hand_up(self, frame: FrameType, result: list[Reading]) -> bool:
        """Let the calling statement see a result that no variable may hold. False if it cannot."""
        caller, given = _caller(frame)[0], self._given.get(id(frame))
        if caller is None or caller.f_trace is None:
            return False
        returned = self._returned.setdefault(id(caller), [])
        wanted = (x for x in result if x.is_array_or_seed or given is not None)
        kept = list(islice(wanted, _MOST_RETURNED - len(returned)))
        for each in kept:
            # By this name, a number is compared only with one from a call that was given the same.
            call = f"{frame.f_code.co_name}({'' if each.is_array_or_seed else given})"
            returned.append(each._replace(name=f"{call} {len(returned)}"))
        return 0 < len(kept) == len(result)

    def _is_due(self, site: object) -> bool:
        self._turns[site] = turn = self._turns[site] + 1
        is_early = turn <= _MOST_TURNS and self._elements[site] <= _MOST_ELEMENTS
        return is_early or turn.bit_count() == 1

    def _named(self, frame: FrameType, statement: Statement, ended: bool) -> Iterator[Reading]:
        values = [resolve(node, frame)[0] for _, node, _ in statement.names]
        for (text, _, assigned), value in zip(statement.names, values, strict=True):
            if value is UNKNOWN or (assigned and not ended):
                continue
            yield from self._builder.read(text, value, objects=ended)
            if assigned and hasattr(type(value), "named_parameters") and has_set(statement, frame):
                # Tell which layer a set has given. No op shows that, if the layer is overwritten.
                yield from self._builder.read(text, next(value.parameters(), None))
            is_new = assigned and statement.makes and sum(each is value for each in values) == 1
            if is_new and (state := generator_state(value)):  # it has just been seeded
                yield Reading(text, state, True)

    def _new_values(self) -> Iterator[Reading]:
        """Yields what the statement has recorded or asserted on, which no variable may hold."""
        run = self._run
        for recorder in filter(None, (run.recorder, run.asserted, run.implicit)):
            count = len(recorder.values) - self._values_seen[recorder]
            self._values_seen[recorder] += count
            for key, leaf in islice(reversed(recorder.values.items()), count):
                is_array = leaf.origin < Origin.CHECKED or bool(leaf.shape)
                yield Reading(f"value {key}", Summary(*leaf.bits), is_array)

    def _add(
        self,
        frame: FrameType,
        callers: tuple[str, ...],
        statement: Statement,
        readings: list[Reading],
        flows: list[Flow],
        hides: bool,
    ) -> None:
        site = frame.f_code, statement.first
        if site not in self._calls or (self._calls[site][0] is None and self._turns[site] < 3):
            self._calls[site] = library_call(statement, frame)
        op, line = self._calls[site]
        where = f"{frame.f_code.co_filename}:{line}"
        place, hides = Place(where, (*callers, where), op), hides or statement.seeds
        step = Step(place, tuple(readings), statement.computes, hides=hides, flows=tuple(flows))
        if has_set(statement, frame):
            step = step._replace(has_set=True, by_address=by_address(statement, frame))
        self._builder.add(step)


def _caller(frame: FrameType) -> tuple[FrameType | None, bool]:
    """Returns the user's nearest frame above, and whether no library's lies between."""
    is_direct = True
    for caller, kind in walk_stack(frame.f_back):
        if is_pytests(caller.f_code.co_filename):
            break
        if kind is Owner.USER and caller.f_code.co_name not in COMPREHENSIONS:
            return caller, is_direct
        is_direct &= kind is Owner.USER
    return None, False
