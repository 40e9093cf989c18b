"""Pair the nodes of two runs of the same code by their places, and tell which of them differ."""

import os
from collections import Counter
from functools import cached_property

from pytest_gpudet._libraries.nodes import GENERATOR, OWN_GENERATOR, Site
from pytest_gpudet._recording.contents import KINDS
from pytest_gpudet._recording.digests import NO_TURN, Trace
from pytest_gpudet._recording.graph import NO_DIGEST

OPS = ("op", "copy", "kernel")
OF_LINES = ("variable", "argument", "returned", "line", "result")


class Pairing:
    """The nth execution of a statement is paired with its nth in the other run.

    Other nodes are paired within their statements, so one that only one run has shifts no others.
    A pair is known by its node in `a`.
    """

    def __init__(self, a: Trace, b: Trace) -> None:
        self.a, self.b = a, b
        numbers: dict[object, int] = {}
        theirs = {key: node for node, key in enumerate(_keys(b, numbers))}
        self.in_b = {n: theirs[key] for n, key in enumerate(_keys(a, numbers)) if key in theirs}
        self.in_a = {twin: node for node, twin in self.in_b.items()}

    def unpaired(self) -> list[Site]:
        """Return the statements and ops that only one run has. A difference there goes unseen."""
        sides = (self.a.graph, self.in_b), (self.b.graph, self.in_a)
        sites = (x.site_of(n) for x, twins in sides for n in range(len(x)) if n not in twins)
        return [each for each in sites if each.role in ("statement", *OPS)]

    def same(self, mine: int, theirs: int) -> bool:
        """Tell whether two nodes that have digests hold the same value."""
        return self.a.graph.digest[mine] == self.b.graph.digest[theirs]

    def same_call(self, node: int) -> bool:
        """Tell whether an op has the same arguments, views and type of output in both runs."""
        calls = []
        for graph, own in (self.a.graph, node), (self.b.graph, self.in_b[node]):
            dtype, shape, arguments = graph.detail_of(own)
            if (
                graph.site_of(own).generator == OWN_GENERATOR
            ):  # its state is what we are looking for
                arguments = tuple(each for each in arguments if each[0] != GENERATOR)
            calls.append((dtype, shape, repr(arguments), graph.views_of(own)))
        return calls[0] == calls[1]

    @cached_property
    def differing(self) -> dict[int, None]:
        """The pairs that differ, in order. One with no digest differs if its inputs do."""
        found = self.__dict__["differing"] = dict[int, None]()
        for node, twin in self.in_b.items():
            if self.are_read(node, twin):
                is_same = self.same(node, twin)
            else:
                is_same = self.site(node).role not in ("write", *OPS) or self._has_same_inputs(node)
            if not is_same:
                found[node] = None
        return found

    def are_read(self, mine: int, theirs: int) -> bool:
        return NO_DIGEST not in (self.a.graph.digest[mine], self.b.graph.digest[theirs])

    def unequal_inputs(self, node: int) -> list[tuple[int, int]]:
        """Return the pairs of inputs that may differ. They need not be twins."""
        pairs = zip(self.a.graph.inputs(node), self.b.graph.inputs(self.in_b[node]), strict=False)
        return [each for each in pairs if not self._agree(*each)]

    def _agree(self, mine: int, theirs: int) -> bool:
        if self.in_b.get(mine) == theirs:
            return mine not in self.differing
        return self.are_read(mine, theirs) and self.same(mine, theirs)

    def _has_same_inputs(self, node: int) -> bool:
        return self.same_call(node) and not self.unequal_inputs(node)

    def is_source(self, node: int) -> bool:
        """Tell whether a node comes from an op that was given the same in both runs."""
        return self.site(node).role in OPS and self._has_same_inputs(node)

    def site(self, node: int) -> Site:
        return self.a.graph.site_of(node)

    def dtype(self, node: int) -> str:
        return self.a.graph.detail_of(node).dtype

    def traits(self, node: int) -> tuple[str, ...]:
        """Return what is known of the statement that made a node, such as that it has a "set"."""
        statement = self.a.statement[node]
        return () if statement == NO_TURN else self.site(statement).names

    def is_value(self, node: int) -> bool:
        """Tell whether a node is data. Objects' attributes are as likely to be times or paths."""
        is_read = self.are_read(node, self.in_b[node])
        return is_read and self.dtype(node) not in ("attributes", "native", "branch")

    def is_array(self, node: int) -> bool:
        """Tell whether a node is an array or a seed. Other values may be counters or names."""
        is_plain = self.dtype(node) in KINDS and "seeds" not in self.traits(node)
        return self.is_value(node) and not is_plain


def _keys(trace: Trace, numbers: dict[object, int]) -> list[object]:
    """Return a key for each node, which its twin has too. `numbers` is shared by the two runs."""
    graph, counts = trace.graph, Counter[object]()
    sites = [numbers.setdefault(_place_key(each), len(numbers)) for each in graph.sites]

    def counted(key: object) -> object:
        counts[key] += 1
        return key, counts[key]

    ends = (node for node, statement in enumerate(trace.statement) if statement == node)
    turns = {node: counted(sites[graph.site[node]]) for node in ends}
    return [
        turns.get(node) or counted((turns.get(statement), sites[graph.site[node]]))
        for node, statement in enumerate(trace.statement)
    ]


def _place_key(site: Site) -> object:
    if site.role in OF_LINES:
        return site.role, site.names
    stack = tuple(map(os.path.basename, site.place.stack))  # a temporary folder may differ
    op = None if site.role == "statement" else site.place.op
    return site.role, stack, op, site.place.phase, site.output
