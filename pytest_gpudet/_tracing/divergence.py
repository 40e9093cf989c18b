"""Find the lines and ops at which two traced runs of the same code begin to differ."""

from collections.abc import Collection
from itertools import chain
from typing import Literal, NamedTuple

from pytest_gpudet._libraries.nodes import GENERATOR, OWN_GENERATOR
from pytest_gpudet._patching.callers import Place
from pytest_gpudet._recording.digests import Trace
from pytest_gpudet._tracing.idle_draws import idle_draws
from pytest_gpudet._tracing.orders import Orders
from pytest_gpudet._tracing.origins import Flow
from pytest_gpudet._tracing.pairing import OF_LINES, Pairing
from pytest_gpudet._values.difference import Difference, differences
from pytest_gpudet._values.recorder import Key


class Suspect(NamedTuple):
    place: Place
    library: str = ""  # of the array that first differs
    kind: Literal["op", "branch", "address", "order", "set", "hash", "line"] = "line"
    """What is known. Of a mere line, it is only that the difference first shows there."""


class Divergence(Pairing):
    def __init__(self, a: Trace, b: Trace, *, same_hash_seed: bool = False) -> None:
        super().__init__(a, b)
        self.same_hash_seed = same_hash_seed  # only addresses can then give a set another order

    def suspects(self) -> list[Suspect]:
        """Return where the runs first differ, and each later op with a generator of its own.

        If there is none, the runs agree only as far as `unpaired` is empty.
        """
        flow = Flow(self)
        idle = idle_draws(flow)
        differing = [node for node in self.differing if node not in idle and self.is_value(node)]
        made = (node for node in differing if self.site(node).role != "variable")
        if (start := next(chain(filter(self.is_array, differing), made), None)) is None:
            return []
        origin = flow.origin(start)
        found = [] if self.is_source(origin) else self._orders(Orders(flow), differing, start)
        library = self.site(start).on if self.site(start).role in OF_LINES else ""
        found = found or self._at(flow, origin, library)
        draws = (x for x in differing if x > origin and self.site(x).generator == OWN_GENERATOR)
        return found + [Suspect(self.site(x).place, kind="op") for x in draws if self.is_source(x)]

    def comes_first(self, ops: Collection[object]) -> bool:
        """Tell whether one of the ops with these keys runs before the runs diverge elsewhere."""
        diverges = [each.place.where for each in self.suspects()[:1]]
        for node in self.in_b:
            place = self.site(node).place
            if place.key in ops:
                return True
            if place.where in diverges and node in self.differing:
                return False
        return True

    def begins_at_draw(self) -> bool:
        """Tell whether the first op to differ drew from a generator that was in another state."""
        node = next(filter(self.is_array, self.differing), None)
        if node is None or not self.site(node).generator or self.unequal_inputs(node):
            return False
        twins = (self.a.graph, node), (self.b.graph, self.in_b[node])
        mine, theirs = (dict(graph.detail_of(x).arguments).get(GENERATOR) for graph, x in twins)
        return mine != theirs

    def _at(self, flow: Flow, node: int, library: str) -> list[Suspect]:
        place, role = self.site(node)[:2]
        if not place.where or (role in OF_LINES and "computes" not in self.traits(node)):
            return []
        if self.is_source(node):
            return [Suspect(place, library, "op")]
        if "hash" in self.traits(node) and not (self.same_hash_seed or flow.inputs(node)):
            return [Suspect(place._replace(op=None), library, "hash")]
        if role == "statement" and not flow.inputs(node):
            return [Suspect(place._replace(op=None), library, "branch")]
        is_line = role == "statement" or role in OF_LINES
        return [Suspect(place if is_line else place._replace(op=None), library)]

    def _orders(self, orders: Orders, differing: list[int], start: int) -> list[Suspect]:
        """Find the lines whose order reaches the test's first result, or else its first array."""
        result = next((x for x in differing if self.site(x).role == "result"), start)
        found: dict[object, Suspect] = {}  # one for each line, and not for each iteration
        for node in orders.behind(result) or orders.behind(start) or orders.within(start):
            line = node if self.site(node).role in OF_LINES else self.a.statement[node]
            place, traits = self.site(line).place, self.traits(node)
            if "address" in traits and self.same_hash_seed:
                suspect = Suspect(place._replace(op=None), kind="address")
            elif orders.is_reordered(node):
                suspect = Suspect(place._replace(op=None), kind="order")
            elif "set" in traits:
                suspect = Suspect(place._replace(op=None), kind="set")
            else:
                suspect = Suspect(place)
            found.setdefault(place.where, suspect)
        return list(found.values())

    def difference(self) -> Difference | None:
        """Return the difference of known size that is nearest to the test function."""
        lines = (x for x in self.differing if self.site(x).role in OF_LINES)
        for node in sorted(
            lines, key=lambda x: (not self.is_array(x), len(self.site(x).place.stack))
        ):
            one = self.a.kept.get(self.a.graph.digest[node])
            other = self.b.kept.get(self.b.graph.digest[self.in_b[node]])
            if one and other:
                key = Key(self.site(node).names[0], 1)
                if (found := next(differences({key: one}, {key: other}))).count is not None:
                    return found
        return None
