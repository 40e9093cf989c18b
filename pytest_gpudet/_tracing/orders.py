"""Trace a difference back to the line that took its order from a set, or from addresses.

Such a line gives strings or objects, and the first array to differ may be made much later. So
each difference that begins at one is followed forward, from variable to variable.
"""

from collections.abc import Iterable
from itertools import zip_longest
from typing import NamedTuple, TypeAlias

from pytest_gpudet._tracing.alignment import Alignment
from pytest_gpudet._tracing.origins import line_of
from pytest_gpudet._tracing.trace import Flow

_Starts: TypeAlias = frozenset[int]  # the steps at which a difference began
_NONE: _Starts = frozenset()


class _Variable(NamedTuple):
    """A variable of a pair of steps, or a result that no variable holds."""

    flow: Flow | None
    places: tuple[object, ...]  # keys for the container and for the name, as far as it has those
    digests: tuple[object, ...]  # a key for each pair of unequal digests; none if the runs agree
    is_reordered: bool = False  # it has the same items in both runs

    @property
    def is_input(self) -> bool:
        return self.flow is None or self.flow.use != "assigned"

    @property
    def is_output(self) -> bool:
        return self.flow is not None and self.flow.use in ("assigned", "updated")

    @property
    def may_be_harmless(self) -> bool:
        """Whether it may differ only in a part that the line ignores, such as a dict's order."""
        if (flow := self.flow) is None:
            return False
        is_table = flow.kind == "dict" and (self.is_reordered or flow.members is None)
        return is_table or flow.use == "holder"


class Orders:
    def __init__(self, pairs: Alignment) -> None:
        self._pairs = pairs
        self._starts: dict[object, _Starts] = {}  # by a variable's key; empty where the runs agree
        self._at: dict[int, _Starts] = {}  # by step
        self.reorders: set[int] = set()
        """The steps that gave the same items in another order."""
        for number in pairs.in_b:
            if not pairs.a.steps[number].is_op:
                self._follow(number)

    def behind(self, number: int) -> list[int]:
        """Returns the steps whose order reaches this one, the earliest first."""
        pairs = self._pairs
        one, other = pairs.pair(number)
        if not one.is_op:
            return sorted(self._at[number])
        found = set(self._at.get(line_of(pairs.a, number) or -1, _NONE))
        # Its input was made at another turn of a loop, as a layer's weights may be.
        theirs = [pairs.in_a.get(each) for each in other.makers]
        unlike = (pair for pair in zip_longest(one.makers, theirs) if pair[0] != pair[1])
        for maker in {each for pair in unlike for each in pair if each is not None}:
            if (line := line_of(pairs.a, maker)) is not None and line in self._at:
                found |= self._at[line] or ({line} if pairs.a.steps[line].has_set else set())
        return sorted(found)

    def within(self, number: int) -> list[int]:
        """Return the earlier steps that took an order from a set, in calls from this step's line.

        A callback may change what a trace cannot see, such as a layer's flags.
        """
        steps = self._pairs.a.steps
        line = steps[number].place.where
        starts = (n for n, found in self._at.items() if n < number and n in found)
        return [n for n in starts if steps[n].has_set and line in steps[n].place.stack[:-1]]

    def _follow(self, number: int) -> None:
        variables = list(self._variables(number))
        differing = [each for each in variables if each.digests]
        inputs = [each for each in differing if each.is_input]
        starts = self._union(each for each in inputs if not each.may_be_harmless)
        if not starts and self._pairs.a.steps[number].has_set:
            starts = self._beginning(number, differing)
        starts = starts or self._union(differing) or self._beginning(number, differing)
        self._at[number] = starts
        for each in variables:
            own = self._union([each]) if each.is_input else _NONE
            keys = (*each.places, *each.digests)
            if not each.digests:
                self._starts |= dict.fromkeys(keys, _NONE)
            elif found := own | starts if self._is_changed(each) else own:
                self._starts |= dict.fromkeys(keys, found)
            else:  # it differs for no reason that we follow, as a temporary path does
                for key in keys:
                    self._starts.pop(key, None)

    def _beginning(self, number: int, differing: list[_Variable]) -> _Starts:
        """Returns the step itself, if it made a difference of order out of equal inputs."""
        new = [each for each in differing if each.flow and self._is_new(each)]
        given = [each for each in differing if each.flow and each not in new]
        if not new or not all(each.may_be_harmless for each in given):
            return _NONE
        is_handed_on = any(each.flow is None for each in differing)  # from a function that it calls
        if any(each.is_reordered for each in new) and not is_handed_on:
            self.reorders.add(number)
        elif not self._pairs.a.steps[number].has_set:
            is_native = any(each.flow and each.flow.kind == "native" for each in new)
            return frozenset([number]) if is_native else _NONE
        return frozenset([number])

    def _is_new(self, variable: _Variable) -> bool:
        """Whether the step assigned it, or the runs agreed on it when it was last seen."""
        last = next((self._starts[x] for x in variable.places if x in self._starts), None)
        return variable.is_output or last == _NONE

    def _is_changed(self, variable: _Variable) -> bool:
        is_unknown = not all(self._starts.get(each) for each in variable.digests)
        return is_unknown or self._is_new(variable)

    def _union(self, variables: Iterable[_Variable]) -> _Starts:
        found = _NONE
        for each in variables:
            keys = (*each.places, *each.digests) if each.is_input else each.digests
            found |= next(filter(None, map(self._starts.get, keys)), _NONE)
        return found

    def _variables(self, number: int) -> Iterable[_Variable]:
        one, other = self._pairs.pair(number)
        twins, unequal = {x.name: x for x in other.flows}, list(self._pairs.unequal(number))
        unnamed = set(unequal)
        for mine in one.flows:
            if (twin := twins.get(mine.name)) is None:
                continue
            prefixes = (f"{mine.name}[", f"{mine.name}.")
            own = [x for x in unequal if x[0].name == mine.name or x[0].name.startswith(prefixes)]
            unnamed.difference_update(own)
            digests: list[object] = [(x.summary, y.summary) for x, y in own]
            if mine.contents != twin.contents:
                digests.insert(0, (mine.contents, twin.contents))
            name = (one.place.stack[:-1], mine.name)
            places = (mine.identity, name) if mine.identity else (name,)
            same_items = mine.members is not None and mine.members == twin.members
            is_reordered = same_items and mine.contents != twin.contents
            yield _Variable(mine, places, tuple(digests), is_reordered)
        yield from (_Variable(None, (), ((x.summary, y.summary),)) for x, y in unnamed)
