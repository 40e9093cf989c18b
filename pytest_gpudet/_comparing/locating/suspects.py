"""The nodes of one run that may be where a difference begins: those with no partner."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice

from pytest_gpudet._comparing.judging.index import NONE
from pytest_gpudet._comparing.judging.pairing import Pairing

LONGEST_STRETCH = 64  # ops without a partner, beyond which their place says nothing


class Suspects:
    """One run's nodes that lead to the results which differ, and have no partner."""

    def __init__(
        self, pairing: Pairing, partner: list[int], results: Sequence[int], step: int
    ) -> None:
        """`step` is the first that the other run has too. What came before it is taken as given."""
        self.step, self.first = step, pairing.a.graph.ends[step - 1] if step else 0
        self.pairing, self.partner, self.side, self.graph = (
            pairing,
            partner,
            pairing.a,
            pairing.a.graph,
        )
        self.cone = self.graph.ancestors(results, lambda x: partner[x] != NONE or x < self.first)
        self.is_harmless = self._harmless()
        self.assumed: set[int] = set()

    def assume(self, node: int, other: int) -> None:
        """Pairs a node that the other run makes in the same way, but in other pieces."""
        if self.partner[node] == NONE:
            self.partner[node] = other
            self.assumed.add(node)
            vars(self).pop("starts", None)

    def _harmless(self) -> list[bool]:
        """Tells which nodes went only into arrays that agree, as the parts of a fused op do.

        Backward reads such nodes too, and so may a later layer, which is not held against them.
        """
        side, graph, found = self.side, self.graph, [False] * len(self.graph)

        def has_agreed(node: int) -> bool:
            is_data = side.unit[node] and side.norm[node] and not side.is_constant[node]
            is_count = graph.size[node] == 1 and graph.site_of(node).output > 0
            return found[node] or bool(self.partner[node] != NONE and is_data and not is_count)

        def use(node: int) -> object:
            return side.op[node], graph.site_of(node).place.stack[-1:]

        for node in range(len(graph) - 1, -1, -1):
            if self.partner[node] == NONE:
                readers = [x for x in graph.readers[node] if self._stage(x) == self._stage(node)]
                good = {use(each) for each in readers if has_agreed(each)}
                bad = (x for x in readers if x in self.cone and not has_agreed(x))
                found[node] = bool(good) and all(use(each) in good for each in bad)
        for node in range(len(graph)):  # what an op saves for backward goes with its result
            if (output := graph.site_of(node).output) and graph.site_of(
                node
            ).place.phase == "forward":
                is_saved = all(self._stage(x) != self._stage(node) for x in graph.readers[node])
                is_sound = node >= output and has_agreed(node - output)
                found[node] |= is_saved and (is_sound or graph.size[node] == 1)
        return found

    def level(self, node: int) -> tuple[int, int]:
        """Orders the stages of a run: by step, and then forward, backward and what follows."""
        phase, graph = self.graph.site_of(node).place.phase, self.graph
        is_after = any(graph.site_of(each).place.phase == "backward" for each in graph.inputs(node))
        step = graph.step_of(node)
        is_after = is_after and all(graph.step_of(each) == step for each in graph.inputs(node))
        return step - self.step, 1 if phase == "backward" else 2 * (
            is_after or phase == "optimizer"
        )

    def _stage(self, node: int) -> object:
        place = self.graph.site_of(node).place
        return self.graph.step_of(node), place.phase == "backward", place.phase == "optimizer"

    def is_copy(self, node: int) -> bool:
        if self.graph.site_of(node).role in ("copy", "view", "write", "number"):
            return True
        twins = [self.side.twin[each] for each in self.graph.inputs(node)]
        return twins == [self.side.twin[node]] and len(self.call(node)) == 1

    def source(self, node: int) -> int:
        """Returns the node of which this is a copy, a cast or a view."""
        while self.is_copy(node) and len(inputs := self.graph.inputs(node)) == 1:
            node = inputs[0]
        return node

    def is_suspect(self, node: int) -> bool:
        is_computed = not (self.side.is_input[node] or self.side.is_constant[node])
        return (
            self.partner[node] == NONE
            and node >= self.first
            and is_computed
            and not self.is_harmless[node]
        )

    @cached_property
    def depth(self) -> list[int]:
        found: list[int] = []
        for node in range(len(self.graph)):
            found.append(1 + max([found[each] for each in self.graph.inputs(node)], default=0))
        return found

    @cached_property
    def starts(self) -> list[int]:
        """The suspects that no other suspect went into, by step and then deepest first."""
        follows: set[int] = set()
        found = []
        for node in sorted(self.cone):
            if not follows.isdisjoint(self.graph.inputs(node)):
                follows.add(node)
            elif self.is_suspect(node) and not self.is_copy(node):
                follows.add(node)
                found.append(node)
        return sorted(found, key=lambda each: (self.graph.step_of(each), -self.depth[each], each))

    @cached_property
    def twins(self) -> dict[int, list[int]]:
        found = defaultdict(list)
        for node, twin in enumerate(self.side.twin):
            found[twin].append(node)
        return found

    @cached_property
    def pieces(self) -> dict[int, list[int]]:
        """The nodes of each site."""
        found = defaultdict(list)
        for node, site in enumerate(self.graph.site):
            found[site].append(node)
        return found

    def users(self, node: int) -> Iterator[int]:
        """Yields the ops that read a node or a copy of it."""
        waiting = [node]
        while waiting:
            for each in self.graph.readers[waiting.pop(0)]:
                if self.is_copy(each):
                    waiting.append(each)
                else:
                    yield each

    def path(self, node: int) -> list[int]:
        """Returns a node and the ops that follow from it on the way to the results."""
        found = [node]
        while len(found) < LONGEST_STRETCH:
            following = min(
                (x for x in islice(self.users(found[-1]), LONGEST_STRETCH) if x in self.cone),
                default=NONE,
            )
            if following == NONE:
                break
            found.append(following)
        return found

    def call(self, node: int) -> tuple[object, ...]:
        numbers = (x for _, x in self.graph.detail_of(node).arguments if type(x) is float)
        return self.side.op[node], *numbers

    def stretch(self, node: int) -> tuple[int, ...]:
        """Returns the ops without a partner that made a node."""
        if self.partner[node] != NONE:
            return ()
        is_suspect = self.is_suspect(node)

        def is_end(each: int) -> bool:
            return not self.is_suspect(each) if is_suspect else self.partner[each] != NONE

        made = sorted(self.graph.ancestors([node], is_end))
        ops = [x for x in made if not self.is_copy(x) and not self.side.is_input[x]]
        return tuple(ops or made[-1:])
