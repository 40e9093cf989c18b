"""The messages between the audit and a program's processes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._devices.device import Device
from pytest_gpudet._processes.imports import Import
from pytest_gpudet._runs.trials import Process, Trial
from pytest_gpudet._values.run import Run
from pytest_gpudet._values.training.replicas import Drift


class Launch(NamedTuple):
    """What the parent of the runs is started with."""

    program: Sequence[str]  # the words that would follow `python`
    process: Process
    is_watched: bool  # the kernel is to report changes to files


class Order(NamedTuple):
    """One run to make."""

    conditions: Conditions
    devices: Sequence[Device]
    reference: Trial | None  # only the digests of its values
    everything: bool  # as with --values=all
    last_step: int | None
    seeds: Mapping[str, int]  # for the generators that do not get the run's seed
    around: Callable[[Run], AbstractContextManager[object]] | None
    measures_margins: bool
    shown: Sequence[str] | None  # the program's words with secrets hidden. None in the first run
    follower: Path | None = None  # the folder of a parent that is to be told of each import
    is_unwatched: bool = False  # the run itself must tell whether it wrote files
    is_discarded: bool = False  # its files will be restored, so they need not be complete


@dataclass
class Outcome:
    """What a run reports as it ends."""

    trial: Trial
    traceback: str = ""
    drift: Drift | None = None  # between the replicas of a model
    steps: int = 0
    was_cut: bool = False  # it ended at its last step, and not by itself
    variables: Mapping[str, str | None] = field(default_factory=dict)  # those that it changed
    generators: list[str] = field(default_factory=list)  # the global ones that were loaded
    unseeded: list[str] = field(default_factory=list)  # those that it drew from and never seeded
    written: dict[str, str] = field(default_factory=dict)  # its files' digests, added by the audit
    # The rest is filled in only by the first run.
    idle_states: set[str] = field(default_factory=set)  # digests of unused generators' states
    sources: list[str] = field(default_factory=list)  # the user's files that it ran
    adopted: list[str] = field(default_factory=list)  # installed packages that are its own
    saved: dict[str, str] = field(default_factory=dict)  # its files, by the names of their values
    imports: list[Import] = field(default_factory=list)
    caches: tuple[str, ...] = ()
    held_open: set[str] = field(default_factory=set)  # see `Guard`; added by the audit
    shown: Sequence[str] | None = None
    real_names: dict[str, str] = field(default_factory=dict)  # of values with a hidden part
    has_ops: bool = False
    registers_models: bool = False
    unwatched_change: str | None = None
