"""The run in progress, as `record`, the assertions and the fixture find it."""

import threading
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_gpudet._devices.device import Device
    from pytest_gpudet._values.recorder import Recorder, Values


class Run:
    def __init__(
        self, seed: int, devices: "tuple[Device, ...]", recorder: "Recorder", asserted: "Recorder"
    ) -> None:
        self.seed = seed
        self.devices = devices  # the current one first
        self.recorder = recorder
        self.asserted = asserted  # its values count only if `recorder` has none
        self.memo: dict[object, Any] = {}  # the outputs of held ops, shared by a test's runs
        self.imports_anew = False  # each run imports the user's modules again
        self.thread = threading.get_ident()
        self.asserting = False  # within an assertion, whose inner ones are not the test's

    def values(self) -> "Values":
        return self.recorder.values or self.asserted.values


run: Run | None = None
"""None outside our runs, and within wider fixtures, whose values only the first run would have."""


class As:
    """`with As(run):` makes a run, or none, the one in progress."""

    __slots__ = ("_other",)

    def __init__(self, new: Run | None) -> None:
        self._other = new

    def __enter__(self) -> None:
        global run
        run, self._other = self._other, run

    def __exit__(self, *exception: object) -> None:
        self.__enter__()
