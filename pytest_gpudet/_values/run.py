"""Gather one run's values from its own thread, other threads and child processes."""

import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from pytest_gpudet._devices.device import Device
from pytest_gpudet._libraries import problems, registry
from pytest_gpudet._patching.callers import Place
from pytest_gpudet._values import active, channel, secrets
from pytest_gpudet._values.recorder import Origin, Recorder, Values
from pytest_gpudet._values.training import loaders, steps
from pytest_gpudet._values.unasked.search import Search, may_hold_results


class Stray(NamedTuple):
    """The leaves from one call of `record` in another thread or process."""

    name: str
    leaves: Values
    rank: int | None = None  # In a distributed job, each rank's values keep their order.

    @property
    def order(self) -> tuple[Any, ...]:
        """A key that sorts by contents, since the order of arrival depends on timing."""
        contents = [(key.name, leaf.bits) for key, leaf in self.leaves.items()]
        return (self.name, 1, contents) if self.rank is None else (self.name, 0, self.rank)


class Run:
    def __init__(
        self,
        seed: int,
        devices: tuple[Device, ...] = (),
        reference: Values | None = None,
        *,
        copy: bool = True,
        everything: bool = False,
    ) -> None:
        self.seed = seed
        self.devices = devices  # the current one first
        self.recorder = Recorder(reference, copy=copy)  # what it records and returns
        self.asserted = self.recorder.sibling()  # what it gives to the libraries' assertions
        self.implicit = self.recorder.sibling() if everything else None  # its other values
        self.shared: list[Values] = []  # what its shared fixtures recorded
        self.sites: list[tuple[str, Place]] = []  # where its children read entropy and the like
        self.left_out: dict[str, str] = {}  # what could not be taken as a value, and why
        self.real_names: dict[str, str] = {}  # the full names of values whose names were redacted
        self.steps = steps.Steps(reference, self.left_out)  # a program's optimizer steps
        self.draws: list[loaders.Draws] = []  # what its DataLoader workers drew
        self.count_clock_readings: Callable[[], int] = int  # counts only the user's own lines
        self.memo: dict[object, Any] = {}  # state that a test's runs share, such as frozen outputs
        self.parting: Any = None  # the comparison from its `assert_equivalent`, if any
        self.imports_anew = False  # each run imports the user's modules again
        self.is_fixture = False  # This is a shared fixture's setup, and not a test.
        self.thread = threading.get_ident()
        self.asserting = False  # This is set inside an assertion, so that nested ones are ignored.
        self._pid = os.getpid()
        self._from_threads: list[Stray] = []
        self._from_children: list[Stray] = []

    @property
    def has_recorded(self) -> bool:
        return bool(self.recorder.values or self._from_threads)

    def is_paused(self) -> bool:
        """Return True during an import or a shared fixture, since only a first run has those."""
        return active.run is not self or (registry.import_depth > 0 and not self.imports_anew)

    def record(self, name: str, value: object, where: str) -> None:
        __tracebackhide__ = True
        if os.getpid() != self._pid:
            record_in_child(name, value, where)
        elif self.is_fixture:
            with problems.contained(f"collect {name} from a shared fixture"):
                self._record(name, value, where)
        else:
            self._record(name, value, where)

    def _record(self, name: str, value: object, where: str) -> None:
        __tracebackhide__ = True
        if threading.get_ident() == self.thread:
            self.recorder.add(name, value, registry.loaded(), where)
        else:
            (alone := self.recorder.sibling()).add(name, value, registry.loaded(), where)
            self._from_threads.append(Stray(name, alone.values))

    def take(self, name: str, value: object, where: str, origin: Origin, code: str) -> None:
        """Add the numerical results in something that the test checks or holds."""
        if self.implicit is None or not may_hold_results(value, code) or os.getpid() != self._pid:
            return
        try:
            with registry.unobserved():
                search = Search(self.left_out, is_over=origin is Origin.HELD)
                for path, found in search.results(name, value, code):
                    taken = self.implicit.offer(path, found, registry.loaded(), where, origin)
                    if not taken and self.implicit.unreadable:
                        self.left_out[path] = self.implicit.unreadable.partition(": ")[2]
        except Exception as error:
            problems.note(f"look into {name}", error)

    def add_stray(self, stray: Stray) -> None:
        """Add values that nobody recorded, and whose order of arrival depends on timing."""
        self._from_children.append(stray)

    def hear_children(self) -> None:
        for topic, message in channel.receive():
            if topic == "value":
                self.add_stray(message)
            elif topic == steps.TOPIC:
                self.steps.hear(*message)
            elif topic == loaders.TOPIC:
                self.draws.append(message)
            elif topic == "problem":
                problems.listener(message)
            elif topic == "site":
                self.sites.append(message)
            else:
                problems.listener(f"gpudet lost a value from a child process: {message}")

    def values(self) -> Values:
        """Return the values that the run has given so far, with no secret in their names."""
        values = self._gather()
        if not (hidden := secrets.hidden()):
            return values
        for name in list(self.left_out):
            self.left_out[secrets.redact(name, hidden)] = self.left_out.pop(name)
        renamed = self.recorder.sibling()
        for key, leaf in values.items():
            name = key.name if leaf.origin is Origin.STEPPED else secrets.redact(key.name, hidden)
            self.real_names |= {name: key.name} if name != key.name else {}
            renamed.adopt([(key._replace(name=name), leaf)])
        return renamed.values

    def _gather(self) -> Values:
        if self.steps.alone:
            return self.steps.values()
        own = self.recorder.values if self.has_recorded else self.asserted.values
        implicit = self.implicit.values if self.implicit else {}
        more = self._from_threads or self._from_children or self.shared
        if not (more or self.implicit):
            return own
        merged = self.recorder.sibling()
        if self.implicit and not self.has_recorded:
            own = {key: leaf._replace(unasked=True) for key, leaf in own.items()}
        merged.values.update(own)
        if self.implicit and (self.steps.count or self.steps.most):
            merged.adopt(self.steps.values().items())
        for strays in self._from_threads, self._from_children:
            for stray in sorted(strays, key=lambda each: each.order):
                merged.adopt((key, x._replace(unordered=True)) for key, x in stray.leaves.items())
        for values in self.shared:
            merged.adopt(values.items())
        if self.implicit and self.has_recorded:
            asserted = self.asserted.values.items()
            merged.adopt((key, leaf._replace(origin=Origin.CHECKED)) for key, leaf in asserted)
        merged.adopt(implicit.items())
        return merged.values


def record_in_child(name: str, value: object, where: str) -> None:
    """Send a value, or the reason that it is unusable, to the process that runs the test."""
    try:
        (recorder := Recorder()).add(name, value, registry.loaded(), where)
        ranks = (library.rank() for library in registry.loaded())
        rank = next((each for each in ranks if each is not None), None)
        channel.send("value", Stray(name, recorder.values, rank))
    except Exception as error:
        channel.send("lost", problems.headline(error))
