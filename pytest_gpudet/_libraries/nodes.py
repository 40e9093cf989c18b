"""What is recorded of each array, so that two different runs can be compared.

A run is a graph. Each array that an op or a line makes is a node, with edges to those that it read.
A library that can also compute the array in float64 gives that too, as the node's exact value.
"""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias

from pytest_gpudet._patching.callers import Place

if TYPE_CHECKING:
    from pytest_gpudet._libraries.sketches import Summary

Role: TypeAlias = Literal[
    "op",
    "copy",
    "kernel",
    "part",
    "line",
    "given",
    "weight",
    "view",
    "write",
    "number",
    "sent",
    "received",
    "shard",
    "unseen",
    "tie",
    "detach",
    "statement",
    "variable",
    "argument",
    "returned",
    "result",
]
"""How a node came to be. Beside a library's own ops and the user's lines:

- copy: an op has only copied or cast it.
- kernel: it comes from a custom op, which may depend on more than its arguments.
- part: a fused op computes it on its way, and does not return it.
- given, weight: it was read, and nothing that we saw had made it. A weight belongs to a model.
- view, write: it is a part of an array, or an array of which a part has been written.
- number: it left the library as a Python number.
- sent, received: a rank gives it to a collective, or gets it from one.
- shard: a rank's part of a DTensor, at its place in an array of the whole shape.
- unseen: its memory was written by code that shows no ops, such as a C extension.
- detach: the user has cut it off from backward. It has no value, and nothing reads it.
- tie: rounding decided a choice that the exact values could not follow. It has no value.
- statement, variable, argument, returned, result: only diagnosis has these. `variables.py` in
  `_recording/` describes them.
"""

Argument: TypeAlias = tuple[str, float | int | str | None]
Edge: TypeAlias = tuple[int, int]
"""A node, and a digest of the way in which it is viewed. That is 0 for its elements in order."""

GENERATOR = "generator"  # the argument that holds a digest of a random generator's state
EXCHANGE = "exchange"  # the argument whose value a received node shares with those sent to it
SHARDS = "shards"  # the argument that holds the number of ranks over which an array is split
OWN_GENERATOR = "a torch.Generator"  # the name of any but the global one
UNTOUCHED = ("untouched",)  # the `names` of an unseen array whose bytes are those of its allocation
EARLIER = ("earlier",)  # and of one that was written at some time before its line read it
UNAWAITED = ("unawaited",)  # those of a received array that was read before it had arrived
INEXACT = -1.0  # the noise of a node that has no exact value, so that its real one stands in
TIE = 2.0**-40
"""The unit to which exact values are rounded for an op that makes a choice, such as `round`.

Two formulas for 63.5 may lie on either side of it in float64, and must not choose differently.
"""


_FRAMEWORK = re.compile(r"(^|[/\\])(torch|jax)[/\\]")


def deepest_line(place: Place) -> str | None:
    """Returns the line that a person could edit: the deepest one outside the array library."""
    lines = (x for x in reversed(place.stack) if x == place.where or not _FRAMEWORK.search(x))
    return next(lines, None)


def rounded(array: Any, unit: float, library: Any) -> Any:
    """Rounds float64 to a shorter significand by Veltkamp's splitting, and keeps its range."""
    scaled = array * (unit * 2**53 + 1)
    return library.where(library.isfinite(scaled), scaled - (scaled - array), array)


class Site(NamedTuple):
    """All that stays the same each time that one op or line makes one of its outputs."""

    place: Place
    role: Role = "op"
    output: int = 0
    names: tuple[str, ...] = ()  # of its inputs; for a weight or a given array, its own
    on: str = ""  # the parameter that it reads or updates
    bits: int = 0  # of the significand, if it computes with fewer than its dtype has
    form: int = 0  # for a line, a digest of its syntax
    generator: str = ""  # the name of the one that it draws from
    # These two are not stored.
    rank: int | None = None  # in a graph that joins several
    views: tuple[tuple[int, Place], ...] = ()  # the user's lines that sliced or reshaped each input


class Update(NamedTuple):
    """One step of an optimizer, with nodes by name."""

    optimizer: int  # tells one optimizer of a run from another
    before: Mapping[str, int]  # the parameters
    state: Mapping[str, int]  # what the optimizer held for them before the step
    after: Mapping[str, int]
    rates: Sequence[float]  # the learning rate of each group
    end: int = 0  # the number of nodes when it ended
    gradients: Mapping[str, int] = {}  # that the optimizer was given, if this is its first step


@dataclass
class Plan:
    """How one run is recorded. All but the first six fields are for experiments on a rerun."""

    is_exact: bool = True  # compute exact values
    is_at_hand: bool = False  # the other run is made in this process too, so more is kept
    other_inputs: Sequence[Any] = ()  # the `inputs` of the other run's plan
    expects_ranks: bool = False  # every other rank is known to be recording too
    on_host: bool = False  # copy a GPU's arrays to the host, to digest them as the other run did
    measure: "Callable[[Any], Summary | None] | None" = None
    """Set by diagnosis, which records only what this gives for each array, and never waits."""

    rounds: Collection[int] = ()  # digests of arrays that count as inputs, with no error
    casts: Mapping[str, str] = field(default_factory=dict)
    """By an input's key, the dtype to which its exact value is rounded."""
    restores: bool = False  # put back the inputs that the function writes to
    steers: bool = False  # the real run takes its choices and Python numbers from the exact values
    nudges: bool = False  # move each array that has no exact value by a unit in its last place
    widened: Callable[[Place], bool] | None = None  # round the exact values, except at these places
    narrowed: float = 0.0  # round the exact value of each op's inputs, with this unit
    opens: Callable[[Place], bool] | None = None  # record the parts of the fused ops there too
    skips: Mapping[Place, int] = field(default_factory=dict)
    """Ops that give an input back as their exact value: this one, of those of the output's size."""
    attaches: str = ""  # a line at which `detach` does nothing
    wanted: Collection[int] = ()  # nodes whose exact values are put in `values`
    inspects: bool = False  # the exact arrays that their ops read are put in `operands`
    given: Mapping[int, Any] = field(default_factory=dict)  # exact values to put in nodes' place
    wanted_weights: Collection[str] = ()  # a model's, whose exact values are put in `weights`
    given_weights: Mapping[str, Any] = field(default_factory=dict)  # to take as their exact values
    last: float = math.inf  # the function runs on after this node, but is no longer recorded

    # Filled in as the run goes:
    inputs: list[Any] = field(
        default_factory=list
    )  # arrays that were read and not made, if at hand
    values: dict[int, Any] = field(default_factory=dict)
    weights: dict[str, Any] = field(default_factory=dict)
    operands: dict[int, list[Any]] = field(default_factory=dict)
    """Those of fused attention end with what its mask and `is_causal` add to the scores."""
    has_finer_inputs: bool = False  # one of `other_inputs` is a rounding of one of this run's
    changes_inputs: bool = False  # as training does, so that another call would go on from there
    has_escapes: bool = False  # a rounded number or choice went to Python, so steering may matter
    has_collectives: bool = False  # so it cannot be run again unless all other ranks do the same


class NodeLog(Protocol):
    """Where a run's nodes are written down. An array that cannot be read is given as None."""

    plan: Plan
    count: int  # of nodes so far
    hidden_by: set[str]
    rounded_numbers: dict[float, int]  # the nodes of the latest that `note_number` was given
    lookups: list[Callable[[Any, Place], int | None]]
    """Each returns the node that one library's array holds, or None for any other value.

    If the array has changed unseen, that is recorded as a write at the given place.
    """

    def add(
        self,
        site: Site,
        summary: "Summary | None",
        edges: Sequence[Edge] = (),
        arguments: tuple[Argument, ...] = (),
        noise: float = 0.0,
    ) -> int:
        """Adds a node, and returns its number. `noise` is the relative error of its exact value."""

    def add_input(self, site: Site, summary: "Summary | None", edges: Sequence[Edge] = ()) -> int:
        """Adds an array that no op made, unless it is a recent node that has come another way."""

    def add_update(self, update: Update) -> None:
        """Notes that an optimizer has taken a step."""

    def add_model_output(self, name: str, node: int, dtype: str, shape: tuple[int, ...]) -> None:
        """Notes what the outermost call of a model returned, in case the test discards it."""

    def note_taken(self, node: int, summary: "Summary", exact: Callable[[], Any]) -> None:
        """Notes that a node has left its library, and so may be a result.

        `exact` returns a copy of its exact value as a NumPy array.
        """

    def note_whole(self, digest: int, node: int, summary: "Summary", elements: Any) -> None:
        """Notes that the array with a digest, which may be a result, is a shard of a node.

        `elements` has the node's `Raw` bytes and its exact value, or is None if they are not kept.
        """

    def note_number(self, number: float, node: int) -> None:
        """Notes that a Python number holds a node, so that an op that is given it can say so."""

    def number_behind(self, number: float, place: Place) -> int | None:
        """Returns the node of a rounded Python number that an argument seems to come from."""
