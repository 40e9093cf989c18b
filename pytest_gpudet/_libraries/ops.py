"""What can be asked of a library that shows us each op it runs, and what comes back."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from pytest_gpudet._libraries.adapter import Byte
from pytest_gpudet._libraries.nodes import NodeLog
from pytest_gpudet._patching.callers import Place

if TYPE_CHECKING:
    from pytest_gpudet._libraries.cuda.stalls import Stalls

COMPILED, UNFOLLOWED = "torch.compile", "an error of gpudet's"  # among what may hide a run's ops


def resolved(digest: object) -> object:
    """Returns a digest's value. One that was made on a device is a function, which fetches it."""
    return digest() if callable(digest) else digest


class Reproducer(NamedTuple):
    """A script that runs one call of an op again and again, and the bytes that it reads."""

    script: str = ""
    inputs: bytes = b""
    obstacle: str | None = None  # why there is no script


class Replayed(NamedTuple):
    """An op that gave other bits from equal inputs."""

    place: Place
    replays: int
    results: int  # how many different ones those gave
    outputs: tuple[Any, Any]  # two of them
    emulated: str | None = None  # if we gave it its order: how we know that CUDA leaves that open
    reproducer: Reproducer | None = None  # if the task asks to extract it


@dataclass
class Emulation:
    """One run in which ops on the CPU take an order that they could have on a GPU."""

    order: tuple[int, int, int]  # the seed, the run's number, and how often it was made before

    # Filled in as the run goes. A dictionary of Nones is an ordered set.
    reordered: dict[str, None] = field(default_factory=dict)  # the ops' names
    places: dict[Place, str] = field(default_factory=dict)  # theirs, if known; see `Replayed`
    left_to_libraries: dict[Place, None] = field(default_factory=dict)  # they cannot be emulated
    has_compiled: bool = False  # the process has compiled code, which is not reordered


class Advice(NamedTuple):
    """What may make an op deterministic. Each setting is the code that a user would write."""

    switches: tuple[str, ...] = ()  # the narrowest first
    one_thread: str = ""
    lenient_switch: str = ""  # it lets the ops run that a switch refuses
    lines: tuple[tuple[str, str], ...] = ()  # what to add for a switch, if more than itself
    replacement: str | None = None  # in gpuops
    needs_workspace: bool = False  # it may vary only for want of cuBLAS's, which is a cause apart


@dataclass
class OpTask:
    """One run's work on ops. Any of its parts may be asked for together."""

    is_paused: Callable[[], bool]  # the code that is running is no part of the test
    on_varying: Callable[[Replayed], object] | None = None  # given: run each op again on copies
    extract: Collection[object] = ()  # the keys of places that then get a `Reproducer`
    frozen: Collection[object] = ()  # the keys of places whose ops give what they gave before
    memo: dict[object, Any] = field(default_factory=dict)  # which is kept here between runs
    fill: Byte | None = None  # for what `empty` returns
    stalls: "Stalls | None" = None  # to ask before each op on a GPU
    switch: str | None = None  # one of the library's `switches`, to keep on throughout
    nodes: NodeLog | None = None  # given: record the run as a graph of arrays
    emulation: Emulation | None = None

    # Filled in as the run goes:
    refused: set[Place] = field(default_factory=set)  # they have no deterministic form
    lacking: set[str] = field(default_factory=set)  # "NAME=value", without which the switch raises
    hidden_by: set[str] = field(default_factory=set)  # what runs ops out of our sight
