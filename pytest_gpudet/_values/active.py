"""The current run, which `record`, the assertions and the fixture look up here."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_gpudet._values.run import Run

run: "Run | None" = None
"""This is None unless gpudet is running a test."""

parting: Any = None
"""A failed `assert_equivalent` in a test that gpudet only seeds, kept for that test's report."""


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
