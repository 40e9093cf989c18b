"""The run in progress, as `record`, the assertions and the fixture find it."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_gpudet._values.run import Run

run: "Run | None" = None
"""None outside our runs."""

parting: Any = None
"""The comparison that has failed in a test that pytest runs as usual, for that test's report."""


class As:
    """`with As(run):` makes `run`, which may be None, the current run."""

    __slots__ = ("_other",)

    def __init__(self, new: "Run | None") -> None:
        self._other = new

    def __enter__(self) -> None:
        global run
        run, self._other = self._other, run

    def __exit__(self, *exception: object) -> None:
        self.__enter__()
