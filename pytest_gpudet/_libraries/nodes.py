"""What is written down of each array, so that two different runs can be compared.

A run is a graph. Each array that an op or a line makes is a node, with edges to those that it read.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Protocol, TypeAlias

from pytest_gpudet._libraries.adapter import Raw
from pytest_gpudet._patching.callers import Place

Role: TypeAlias = Literal["op", "line", "given", "weight", "view", "write", "number", "received"]
"""How a node came to be. Beside ops and lines:

- given, weight: it was read, and nothing that we saw had made it. A weight belongs to a model.
- view, write: it is a part of an array, or an array of which a part has been written.
- number: it left the library as a Python number.
- received: other processes have added to it.
"""

Argument: TypeAlias = tuple[str, float | int | str | None]
Edge: TypeAlias = tuple[int, int]
"""A node, and a digest of the way in which it is viewed. That is 0 for its elements in order."""

GENERATOR = "generator"  # the argument that holds a digest of a random generator's state


class Site(NamedTuple):
    """All that stays the same each time that one op or line makes one of its outputs."""

    place: Place
    role: Role = "op"
    output: int = 0
    names: tuple[str, ...] = ()  # of its inputs; for a weight or a given array, its own
    on: str = ""  # the parameter that it reads or updates
    bits: int = 0  # of the significand, if it computes with fewer than its dtype has
    form: int = 0  # for a line, a digest of its syntax


class Update(NamedTuple):
    """One step of an optimizer, with nodes by name."""

    optimizer: int  # tells one optimizer of a run from another
    before: Mapping[str, int]  # the parameters
    state: Mapping[str, int]  # what the optimizer held for them before the step
    after: Mapping[str, int]
    rates: Sequence[float]  # the learning rate of each group
    end: int = 0  # the number of nodes when it ended


class NodeLog(Protocol):
    """Where a run's nodes are written down. An array that cannot be read is given as None."""

    def add(
        self, site: Site, raw: Raw | None, edges: Sequence[Edge], arguments: tuple[Argument, ...]
    ) -> int:
        """Adds a node, and returns its number."""

    def find_or_add(self, site: Site, raw: Raw | None, edges: Sequence[Edge] = ()) -> int:
        """Returns a recent node with the same bits, or else adds one."""

    def add_update(self, update: Update) -> None:
        """Notes that an optimizer has taken a step."""
