"""Give each node of one run its twin in another, and find where more than rounding comes in.

Bits come first. Where they differ, the same op on twin inputs only passes a difference on, however
much that grows. So a change can come in only with a weight, an argument, a draw, another kernel or
other ops. Where the ops differ, nodes are paired by their contents, and the runs must meet again.
"""

import math

from pytest_gpudet._comparing.causes import DROP, Causes
from pytest_gpudet._comparing.changes import Change, Way
from pytest_gpudet._comparing.graph import NO_DIGEST
from pytest_gpudet._comparing.index import NONE
from pytest_gpudet._comparing.rounding import Rounding, allowed, unit
from pytest_gpudet._comparing.sketches import distance, distances
from pytest_gpudet._comparing.twins import FEW, RELATED
from pytest_gpudet._libraries.nodes import GENERATOR, Argument

_AHEAD = 128  # pairs that keep pace, whose distances are worked out together


class Matching(Causes):
    """Follows the nodes of `a` in their order, as it is made."""

    def __init__(self, a: Rounding, b: Rounding, *, skew: int = 0, trusts_ops: bool = True) -> None:
        """Without `trusts_ops`, the edges are too coarse to show that two ops are the same."""
        super().__init__(a, b, skew)
        self._trusts_ops = trusts_ops
        self._ahead: tuple[int, int, list[float]] = 0, 0, []  # a pair, and the distances from it on
        self._follow()

    def _follow(self) -> None:
        graph, index, source = self.a.graph, self.index, self.a.source
        starts, edges, is_constant = graph.starts, graph.edges, self.is_constant
        is_met = self.is_met
        draws = [_is_draw(each.arguments) for each in graph.details]
        for node, digest in enumerate(graph.digest):
            inputs = edges[starts[node] : starts[node + 1]]
            if not inputs:
                is_plain = graph.site_of(node).role == "op" or not self.a.unit[node]
                is_constant[node] = is_plain and not draws[graph.detail[node]]
            elif is_constant[inputs[0]] and not draws[graph.detail[node]]:
                is_constant[node] = all(map(is_constant.__getitem__, inputs))
            twin = index.by_digest.get(digest)
            if source[node] != node and (twin is None or self.twin[inputs[0]] == twin):
                self._copy(node, inputs[0], is_exact=twin is not None)
            elif twin is not None:
                self.twin[node], self.is_met[node], self.is_exact[node] = twin, True, True
                self.noise[node] = self.other_noise[twin] = self.a.unit[node]
                is_free = self.far_claims.pop(twin, None) is not None or not self.claimed[twin]
                if is_free and digest not in index.repeated:
                    self._cursor = twin
                self.claimed[twin] = True
            elif inputs and digest != NO_DIGEST and digest == graph.digest[inputs[0]]:
                self._copy(node, inputs[0], is_exact=False)
            elif not (inputs and self._keeps_pace(node, inputs)):
                self._visit(node, inputs)
            if self.changes and is_met[node] and not all(map(is_met.__getitem__, inputs)):
                self._close(node, inputs)
            if graph.size[node] == 1 and not self.is_exact[node] and self.cause[node] == NONE:
                self._note_number(node)

    def _keeps_pace(self, node: int, inputs: list[int]) -> bool:
        """Pairs a node with the other run's next, if that is plainly its twin, as most are."""
        a, b, twin, kin = self.a.graph, self.b.graph, self._cursor + 1, self.index.kin
        if twin >= len(kin) or self.a.traits[node].name != self.b.traits[twin].name:
            return False
        at, own_at = b.starts[twin], a.starts[node]
        if b.starts[twin + 1] - at != len(inputs):
            return False
        if a.details[a.detail[node]] != b.details[b.detail[twin]]:
            return False
        worst = own = self.a.unit[node]
        for mine in inputs:
            if not self.is_met[mine] or a.views[own_at] != b.views[at]:
                return False
            if (theirs := self.twin[mine]) != b.edges[at] and kin[theirs] != kin[b.edges[at]]:
                return False
            if self.noise[mine] > worst:
                worst = self.noise[mine]
            at, own_at = at + 1, own_at + 1
        if self.b.unit[twin] > own:
            own = self.b.unit[twin]
            worst = max(worst, own)
        first, other, ahead = self._ahead
        if twin - other != node - first or node - first >= len(ahead):
            count = min(_AHEAD, len(a) - node, len(b) - twin)
            ahead = distances(a.sketch[node : node + count], b.sketch[twin : twin + count])
            first, other, ahead = self._ahead = node, twin, ahead
        apart = ahead[node - first]
        if a.size[node] >= FEW and a.scale[node] <= 1e3 and apart <= 4 * worst:
            self._pair(node, twin, apart, apart if apart > own else own)
            self.is_met[node] = True
        else:
            self._visit_alike(node, inputs, a.row(node), twin)
        return True

    def _copy(self, node: int, source: int, *, is_exact: bool) -> None:
        self.twin[node], self.distance[node] = self.twin[source], self.distance[source]
        self.is_met[node], self.is_exact[node] = self.is_met[source] or is_exact, is_exact
        self.noise[node] = max(self.noise[source], self.a.unit[node])
        self.cause[node] = NONE if is_exact else self.cause[source]

    def _note_number(self, node: int) -> None:
        role = self.a.graph.site_of(node).role
        if role == "number" or (role == "line" and self.is_met[node]):
            self.escaped_noise = max(self.escaped_noise, min(self.noise[node], 0.1))
            if self.is_met[node]:
                self.shared_noise = max(self.shared_noise, min(self.noise[node], 0.1))

    def _visit(self, node: int, inputs: list[int]) -> None:
        a, graph, kin, twins = self.a, self.a.graph, self.index.kin, self.twin
        row, role = graph.row(node), graph.site_of(node).role
        if role in ("given", "weight") and row[0] == row[0]:
            self._visit_given(node, row)
            return
        theirs = [NONE if twins[each] == NONE else kin[twins[each]] for each in inputs]
        if not (alike := self.index.made_alike(a, node, theirs, self._around(node))):
            self._search(node, inputs, row, NONE)
            return
        twin = alike[0]
        if len(alike) > 1:
            twin = min(alike, key=lambda each: self._unlikeness(node, row, each))
        if self._is_another_call(node, twin):
            self._search(node, inputs, row, NONE)
        else:
            self._visit_alike(node, inputs, row, twin)

    def _unlikeness(self, node: int, row: list[float], twin: int) -> tuple[object, ...]:
        other = self.b.graph
        has_others = self.a.graph.detail_of(node).arguments != other.detail_of(twin).arguments
        apart = distance(row, other.row(twin))
        is_astray = has_others and not self.share_step(node, twin)
        return has_others, is_astray, apart if apart == apart else 0.0, abs(twin - self._cursor)

    def _visit_alike(self, node: int, inputs: list[int], row: list[float], twin: int) -> None:
        """Judges a node that the same op made of twin inputs."""
        a, b = self.a, self.b
        apart = distance(row, b.graph.row(twin))
        mine, theirs = a.graph.detail_of(node), b.graph.detail_of(twin)
        is_met = all(map(self.is_met.__getitem__, inputs))
        way = None
        if mine.arguments != theirs.arguments:
            way = self._by_arguments(node, twin, mine.arguments, theirs.arguments)
        if mine.dtype != theirs.dtype and not (a.unit[node] and b.unit[twin]) and apart == apart:
            way = way or Way.DISTANCE
        if way is None and is_met and self._trusts_ops:
            self._pass_on(node, inputs, twin, apart)
            return
        noise = self._noise_of_pair(node, twin)
        is_sure = way is Way.ARGUMENT and is_met and not any(map(self._is_extra, inputs))
        if way and (way is Way.DRAW or (is_sure and not apart > allowed(noise))):
            self._depart(node, inputs, Change(node, twin, way, apart, noise), is_alike=True)
        elif way is None and (again := self._met_again(node, inputs, row, twin, apart)):
            self._meet(node, *again)
        elif way is None and not is_met and self._keeps_change(node, inputs, apart, noise):
            self._depart(node, inputs, Change(node, twin, Way.DISTANCE, apart, noise), True)
        elif apart <= allowed(noise) and self._undoes(inputs, apart, noise if way is None else 0):
            self._meet(node, twin, apart, noise)
            if not is_met:  # what is left of a change must not pass for noise
                self.noise[node] = self.other_noise[twin] = min(self.noise[node], 4 * noise)
        else:
            self._search(node, inputs, row, twin, way if is_met else None)

    def _is_extra(self, node: int) -> bool:
        """Tells whether an op has changed an array, but too little for it to lose its twin."""
        graph = self.a.graph
        given = [x for x in graph.inputs(node) if graph.digest[x] != graph.digest[node]]
        return self.a.source[node] == node and any(self.twin[x] == self.twin[node] for x in given)

    def _by_arguments(
        self, node: int, twin: int, mine: tuple[Argument, ...], theirs: tuple[Argument, ...]
    ) -> Way | None:
        """Tells what other arguments mean: nothing, a sure change, or that only distance tells."""
        if [name for name, _ in mine] != [name for name, _ in theirs]:
            return Way.DISTANCE
        a, b = self.a, self.b
        precision = min(max(a.unit[node], b.unit[twin]), unit(24)) or unit(24)
        slack, way = 20 * max(precision, self.shared_noise / 2), None
        for (name, x), (_, y) in zip(mine, theirs, strict=True):
            if x == y or (x != x and y != y):
                continue
            if name == GENERATOR:
                return Way.DRAW
            if (
                isinstance(x, int | float)
                and isinstance(y, int | float)
                and float in map(type, (x, y))
            ):
                if math.isclose(x, y, rel_tol=slack):
                    continue
                is_sure = not a.traits[node].selects
            else:  # a mode, such as "tanh". Whole numbers and lists are axes, sizes and counts
                is_sure = all(isinstance(each, str) and each.isalpha() for each in (x, y))
            way = Way.ARGUMENT if is_sure else way or Way.DISTANCE
        is_elsewhere = a.traits[node].spot != b.traits[twin].spot
        if is_elsewhere and any(self.noise[each] > 0.05 for each in a.graph.inputs(node)):
            return way and Way.DISTANCE  # its input may have been given a twin by chance
        return way

    def _pass_on(self, node: int, inputs: list[int], twin: int, apart: float) -> None:
        """Accepts what the same op makes of twins, unless no rounding could have made it."""
        a, graph = self.a, self.a.graph
        is_first_turn = node in graph.first_turns
        noise, traits = self._noise_of_pair(node, twin), a.traits[node]
        role, limit = graph.site_of(node).role, math.inf
        if not inputs or all(self.is_exact[each] for each in inputs):
            limit = (100 if traits.is_sensitive and role == "op" else 4) * allowed(noise)
        elif a.unit[node] and (is_first_turn if role != "op" else not traits.is_sensitive):
            limit = 100 * allowed(noise)
        if (
            role == "op"
            and graph.detail_of(node).arguments != self.b.graph.detail_of(twin).arguments
        ):
            limit = max(limit, allowed(self.escaped_noise))
        has_angles = traits.takes_angles and is_first_turn and inputs
        given = self.distance[inputs[-1]] if has_angles else 0.0
        if given > 10 * allowed(unit(24)) and apart > max(30 * given, 0.05):
            change = Change(node, twin, Way.MAGNIFIED, apart, self.noise[inputs[-1]])
            self._depart(node, inputs, change, is_alike=True)
        elif apart > limit or apart == math.inf:
            self._depart(node, inputs, Change(node, twin, Way.KERNEL, apart, noise), is_alike=True)
        else:
            self._meet(node, twin, apart, noise)

    def _search(
        self, node: int, inputs: list[int], row: list[float], alike: int, way: Way | None = None
    ) -> None:
        """Looks for a twin by contents, and failing that for the node that stands in its place."""
        twin, apart, noise = self._by_contents(node, row)
        if twin != NONE and apart <= min(allowed(noise), RELATED):
            if way := self._small_change(node, inputs, twin, apart):
                self._depart(node, inputs, Change(node, twin, way, apart, noise), is_alike=False)
            elif self._undoes(inputs, apart, 0, is_other_op=twin != alike):
                self._meet(node, twin, apart, noise)
            else:
                self._depart(node, inputs, Change(node, twin, Way.DISTANCE, apart, noise), False)
            return
        own = self._own_input(node, inputs, row, min(4 * apart, RELATED)) if twin != NONE else NONE
        is_extra, twin = own != NONE, twin if own == NONE else own
        is_near = twin != NONE and apart < RELATED and self.share_step(node, twin)
        is_free = is_near and DROP * apart < self.far_claims.get(self.index.kin[twin], 0.0)
        is_free = is_near and (is_free or not self.claimed[self.index.kin[twin]])
        least = 2 if is_extra or (is_free and apart < RELATED / DROP) else 0
        other = alike if alike != NONE else self._stand_in(node, inputs, least)
        if other == NONE and is_extra:
            other = self._replaced(node, inputs)
        if other == NONE and (is_extra or is_free):
            other, way = twin, Way.EXTRA if is_extra else None
        if other == NONE:
            self._leave_open(node, inputs)
            return
        noise_of = self._noise_of_pair if other == alike else self._noise_of_match
        apart, noise = distance(row, self.b.graph.row(other)), noise_of(node, other)
        if apart <= allowed(noise) and self._undoes(inputs, apart, 0):
            self._meet(node, other, apart, noise)
        else:
            way = way or self._other_activation(node, inputs, other) or Way.DISTANCE
            change = Change(node, other, way, apart, noise)
            self._depart(node, inputs, change, other == alike or self._is_same_line(node, other))

    def _replaced(self, node: int, inputs: list[int]) -> int:
        """Finds what another op made of the same inputs, if both runs then use it in one way."""
        other = self._stand_in(node, inputs, 1)
        return other if other != NONE and self.a.uses(node) & self.b.uses(other) else NONE

    def _is_same_line(self, node: int, other: int) -> bool:
        """Tells whether both runs have a line, which reads the twins of its changed inputs."""
        a, b = self.a.graph, self.b.graph
        if not a.site_of(node).form or a.site_of(node).form != b.site_of(other).form:
            return False
        changed = (each for each in a.inputs(node) if self.cause[each] != NONE)
        return all(any(self.are_twins(x, y) for y in b.inputs(other)) for x in changed)

    def _small_change(self, node: int, inputs: list[int], twin: int, apart: float) -> Way | None:
        """Recognizes the changes that are sure, though they are no larger than rounding may be."""
        a, b = self.a, self.b
        for each in inputs:
            is_moved = apart > max(16 * a.unit[node], DROP * self.distance[each], 4 * b.unit[twin])
            if is_moved and self.is_met[each] and self.are_twins(each, twin):
                return Way.EXTRA
        return self._other_activation(node, inputs, twin)

    def _other_activation(self, node: int, inputs: list[int], twin: int) -> Way | None:
        mine, theirs = self.a.traits[node], self.b.traits[twin]
        if not (
            mine.is_activation and theirs.is_activation and mine.name != theirs.name and inputs
        ):
            return None
        given = self.b.graph.inputs(twin)
        is_alike = given and self.is_met[inputs[0]] and self.are_twins(inputs[0], given[0])
        return Way.ACTIVATION if is_alike else None

    def _visit_given(self, node: int, row: list[float]) -> None:
        a, b, site = self.a, self.b, self.a.graph.site_of(node)
        is_weight = site.role == "weight"
        self.noise[node] = a.unit[node] and max(
            a.unit[node], 0 if is_weight else self._noise_before(node)
        )
        twin, apart, _ = self._by_contents(node, row)
        named = [
            x for x in self.index.weights.get(site.on, ()) if b.graph.size[x] == a.graph.size[node]
        ]
        if is_weight and named and (twin == NONE or b.graph.site_of(twin).on != site.on):
            nearest = min((distance(row, b.graph.row(each)), each) for each in named)
            apart, twin = min(nearest, (2 * apart, twin)) if twin != NONE else nearest
            apart = distance(row, b.graph.row(twin))
        if twin == NONE:
            return
        noise = max(self.noise[node], self._other_noise(twin))
        limit = allowed(noise)
        if (
            is_weight and noise > unit(24) and not b.graph.inputs(twin)
        ):  # a cast has rounded it once
            limit = 3 * noise if a.unit[node] != b.unit[twin] else noise / 8
        if apart <= limit:
            self._meet(node, twin, apart, noise)
        else:
            way = Way.WEIGHT if is_weight and twin in named else Way.DISTANCE
            self._depart(node, [], Change(node, twin, way, apart, noise), is_alike=False)


def _is_draw(arguments: tuple[Argument, ...]) -> bool:
    return bool(arguments) and arguments[-1][0] == GENERATOR
