"""The run in progress, as `record`, the assertions and the fixture find it."""

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_gpudet._harness.session.devices import Device
    from pytest_gpudet._values.recorder import Recorder


class Run:
    def __init__(
        self, seed: int, devices: "tuple[Device, ...]", recorder: "Recorder", asserted: "Recorder"
    ) -> None:
        self.seed = seed
        self.devices = devices  # the current one first
        self.recorder = recorder
        self.asserted = asserted  # its values count only if `recorder` has none
        self.thread = threading.get_ident()
        self.asserting = False  # within an assertion, whose inner ones are not the test's


run: Run | None = None
"""None outside our runs, and within wide fixtures, whose values only the first run would have."""
