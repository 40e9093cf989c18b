"""Follow the user's own code statement by statement, at any depth of calls."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from types import FrameType
from typing import Any, Generic, TypeVar

from pytest_gpudet._libraries import problems
from pytest_gpudet._libraries.ops import UNFOLLOWED
from pytest_gpudet._patching.callers import RESUMES, Place, own_stack
from pytest_gpudet._patching.statements import Statement, statements_of
from pytest_gpudet._recording.callees import library_call


class Turn:
    """One execution of a statement."""

    def __init__(self, frame: FrameType, statement: Statement, place: Place) -> None:
        self.frame, self.statement, self.place = frame, statement, place


T = TypeVar("T", bound=Turn)


class LineRecorder(ABC, Generic[T]):
    """Reports the statements and calls of one thread to a subclass, which adds their nodes."""

    def __init__(self, hidden_by: set[str]) -> None:
        self._hidden_by = hidden_by
        self._turns: list[T] = []  # those in progress, the innermost last
        self._calls: dict[object, tuple[str | None, int]] = {}
        self._has_stopped = False

    @abstractmethod
    def _begin(self, frame: FrameType, statement: Statement, callers: tuple[str, ...]) -> T | None:
        """Start a turn of a statement, or return None to skip it."""

    @abstractmethod
    def _end(self, turn: T, following: Statement | None) -> None:
        """Finish a turn. `following` is the statement that its frame runs next."""

    @abstractmethod
    def _note_call(self, frame: FrameType, caller: T | None) -> None:
        """Note the arguments that the calling statement has just computed."""

    @abstractmethod
    def _note_return(self, turn: T | None, result: object, caller: T | None) -> None:
        """Note the result of a finished `return`, which the calling statement then reads."""

    def enter(self, frame: FrameType) -> Any:
        """Return the trace function for a call of the user's code."""
        if self._has_stopped:
            return None
        table, callers = statements_of(frame.f_code), own_stack(frame.f_back)
        current: Statement | None = None
        turn: T | None = None
        returning: T | None = None  # the ends of `with` and `finally` blocks run after a `return`
        line = 0

        def on_event(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal current, turn, returning, line
            if self._has_stopped:
                frame.f_trace_lines = False
            if event == "exception" or self._has_stopped:
                return on_event
            following = None if event == "return" else table.get(frame.f_lineno)
            # The lines of one statement come in any order, and a loop's single line comes again.
            is_again = frame.f_lineno == line and not (current and current.loops_within)
            if following is not current or is_again or event == "return":
                try:
                    if turn is not None:
                        while self._turns and self._turns.pop() is not turn:
                            pass
                        self._end(turn, following)
                        returning = turn if turn.statement.returns else returning
                    if event == "return":
                        # This closure is a cycle, and must not keep the frame's variables alive.
                        last, returning = returning or turn, None
                        self._note_return(last, argument, self._innermost())
                    if turn := following and self._begin(frame, following, callers):
                        self._turns.append(turn)
                except Exception as error:
                    turn = None
                    self._note_failure(error)
            current, line = following, frame.f_lineno
            return on_event

        try:
            self._note_call(frame, self._innermost())
        except Exception as error:
            self._note_failure(error)
        if frame.f_code.co_flags & RESUMES:  # it may resume in the middle of a statement
            on_event(frame, "line", None)
        return on_event

    def _innermost(self) -> T | None:
        return self._turns[-1] if self._turns else None

    def _note_failure(self, error: Exception) -> None:
        if not isinstance(error, RecursionError):  # the test itself may stay within the limit
            self._has_stopped = True
            self._hidden_by.add(UNFOLLOWED)
            problems.note("trace the test's lines", error)

    def _place(self, frame: FrameType, statement: Statement, callers: tuple[str, ...]) -> Place:
        if (site := (frame.f_code, statement.first)) not in self._calls:
            self._calls[site] = library_call(statement, frame)
        op, line = self._calls[site]
        where = f"{frame.f_code.co_filename}:{line}"
        return Place(where, (*callers, where), op)


def arguments_of(frame: FrameType) -> Iterator[tuple[str, Any]]:
    """Yield the names and values of a call's arguments, except for `self`."""
    code, variables = frame.f_code, frame.f_locals
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return ((name, variables.get(name)) for name in names if name != "self")
