"""Follow a difference between two runs back along their data flow, to where it began."""

from collections import defaultdict
from functools import cached_property
from itertools import pairwise

from pytest_gpudet._recording.digests import NO_TURN, Trace
from pytest_gpudet._tracing.pairing import OF_LINES, Pairing


class Flow:
    def __init__(self, pairs: Pairing) -> None:
        self.pairs = pairs
        self._causes: dict[int, list[int]] = {}
        self._first_with: dict[tuple[int, int], int] = {}  # by the digests of a pair
        # The differing nodes of each statement that it reads, and those of its ops.
        self._read: dict[int, list[int]] = defaultdict(list)
        self._ops: dict[int, list[int]] = defaultdict(list)
        for node in pairs.differing:
            self._first_with.setdefault(self._digests(node), node)
            role, statement = pairs.site(node).role, pairs.a.statement[node]
            if role == "returned" or (role == "variable" and not self.has_changed(node)):
                self._read[statement].append(node)
            elif role not in ("statement", *OF_LINES):
                self._ops[statement].append(node)

    def _digests(self, node: int) -> tuple[int, int]:
        return self.pairs.a.graph.digest[node], self.pairs.b.graph.digest[self.pairs.in_b[node]]

    def origin(self, start: int) -> int:
        """Return the earliest node that explains the first array to differ."""
        pairs, statement = self.pairs, self.pairs.a.statement
        best, node, seen = start, start, {start}
        while True:
            causes = (x for x in self.causes(node) if x not in seen and self._explains(x, start))
            if (cause := min(causes, default=None)) is None:
                return best
            seen.add(node := cause)
            # A line that only hands a value on is no better to blame than the one that uses it.
            if statement[node] != statement[best] and "computes" in pairs.traits(node):
                best = node

    def _explains(self, cause: int, start: int) -> bool:
        if self.pairs.site(cause).role in ("statement", "write"):
            return True
        return self.pairs.is_value(cause) and (cause < start or not self.pairs.is_array(cause))

    def causes(self, node: int) -> list[int]:
        """Return the differing nodes, and the branches, from which a difference may have come."""
        if node not in self._causes:
            self._causes[node] = [each for each in self._find_causes(node) if each != node]
        return self._causes[node]

    def _find_causes(self, node: int) -> list[int]:
        pairs, statement = self.pairs, self.pairs.a.statement[node]
        if statement == node:
            return self.inputs(node)
        if pairs.is_source(node):
            return []
        unequal, is_line = pairs.unequal_inputs(node), pairs.site(node).role in OF_LINES
        found = [mine for mine, theirs in unequal if pairs.in_b.get(mine) == theirs]
        if is_line and not self._is_copy(node):
            if (first := self._earlier_with(node)) is not None:
                return [first]
            return [*found, *self.inputs(node), *(x for x in self._ops[statement] if x < node)]
        if len(found) == len(unequal) > 0 and (is_line or pairs.same_call(node)):
            return found
        # The runs gave it other numbers, or inputs that different lines or iterations had made.
        choosers = [self._forks.get(statement)]
        for mine, theirs in (each for each in unequal if each[0] not in found):
            choosers += self._chooser(pairs.a, mine), self._chooser(pairs.b, theirs)
        return [*found, *(each for each in choosers if each is not None), *self.inputs(node)]

    def _is_copy(self, node: int) -> bool:
        """Tell whether a line's node holds just what its input does, in both runs."""
        mine, theirs = self.pairs.a.graph.digest, self.pairs.b.graph.digest
        inputs = self.pairs.unequal_inputs(node)
        return any(self._digests(node) == (mine[x], theirs[y]) for x, y in inputs)

    def _earlier_with(self, node: int) -> int | None:
        """Return an earlier statement's node with the same two values, which came another way."""
        first, statement = self._first_with[self._digests(node)], self.pairs.a.statement
        return None if statement[first] == statement[node] else first

    def inputs(self, node: int) -> list[int]:
        """Return the differing values that a node's statement had read when it made that node."""
        inputs = self._read[self.pairs.a.statement[node]]
        return [x for x in inputs if x < node or self.pairs.site(x).role == "variable"]

    def has_changed(self, node: int) -> bool:
        """Tell whether a variable agreed until its statement changed it in place."""
        pairs = self.pairs
        has_past = pairs.a.graph.views_of(node) == [0]
        return has_past and not pairs.unequal_inputs(node) and self._earlier_with(node) is None

    def _chooser(self, trace: Trace, node: int) -> int | None:
        """Return the statement that decided whether, or with what, a node was made."""
        pairs = self.pairs

        def paired(node: int) -> int | None:
            return pairs.in_a.get(node if trace is pairs.b else pairs.in_b.get(node, NO_TURN))

        if trace.statement[node] == NO_TURN:
            return None
        if (statement := paired(trace.statement[node])) is None:
            earlier = reversed(range(trace.statement[node]))
            twins = (paired(x) for x in earlier if trace.statement[x] == x)
            return next((each for each in twins if each is not None), None)
        if (fork := self._forks.get(statement)) is not None:
            return fork
        may_vary = self.inputs(statement) or "set" in pairs.traits(statement)
        return statement if may_vary or paired(node) is None else None

    @cached_property
    def _forks(self) -> dict[int, int | None]:
        """For each statement, the branch that led to it, if the runs took that at other times."""
        pairs, found = self.pairs, dict[int, int | None]()
        before_a, before_b = (_previous_statements(each) for each in (pairs.a, pairs.b))
        for statement, mine in before_a.items():
            if (theirs := before_b.get(pairs.in_b.get(statement, NO_TURN))) is None:
                continue
            if pairs.in_b.get(mine) == theirs:
                found[statement] = found.get(mine)
            elif pairs.site(mine).place == pairs.b.graph.site_of(theirs).place:
                forks = (x for x in (mine, pairs.in_a.get(theirs, mine)) if x in pairs.differing)
                found[statement] = min(forks, default=None)
        return found


def _previous_statements(trace: Trace) -> dict[int, int]:
    statements = [node for node, own in enumerate(trace.statement) if own == node]
    return {later: earlier for earlier, later in pairwise(statements)}
