"""Coordinate the ranks that call `assert_equivalent` together, so that they reach one verdict.

Every rank joins the graphs of all ranks, and so asks for the same experiments. If the other ranks
do not arrive in time, a rank compares only its own calls.
"""

import math
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pytest_gpudet._comparing.calls import Call, outputs_of, traced
from pytest_gpudet._comparing.parting import Parting
from pytest_gpudet._comparing.ranks.aligning import rank_by_rank
from pytest_gpudet._comparing.ranks.joining import joined
from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.nodes import Plan
from pytest_gpudet._patching.callers import own_stack
from pytest_gpudet._recording.graph import Output


class Team:
    def __init__(self) -> None:
        self._group: Any = None  # None while this process is alone
        # These count the exchanges so far, and the ranks that took part in the first one.
        self._turn, self._size = 0, 1
        self._numbers: dict[int, Sequence[int]] = {}  # `Joined.numbers`, by the graph's id
        if any(library.rank() is not None for library in registry.loaded()):
            self._enter(sys.modules["torch.distributed"])

    def _enter(self, distributed: Any) -> None:
        if distributed.get_world_size() == 1 or distributed.get_backend() == "fake":
            return
        self._line = "gpudet/" + os.path.basename("".join(own_stack(sys._getframe())[-1:]))
        self._group = distributed.group.WORLD
        self._store = self._group.get_group_store()
        # The store keeps the count, since it may outlive the group and then still has our keys.
        calls = self._store.add(f"{self._line}/calls of {self._group.rank()}", 1)
        self._key = f"{self._line}/{calls}"
        self._store.add(f"{self._key}/entered", 1)

    def _gather(self, value: object) -> list[Any]:
        """Return every rank's value, or only this rank's if the others never arrived."""
        if self._group is None:
            return [value]
        from pytest_gpudet._libraries.torch import ranks

        count, was_alone = self._group.size(), f"{self._line}/{self._group.rank()} was alone"

        def patience() -> float:
            if self._store.add(f"{self._key}/entered", 0) == count:
                return ranks.AT_MOST
            return 0.0 if self._store.add(was_alone, 0) else ranks.BRIEFLY

        key, self._turn = f"{self._key}/{self._turn}", self._turn + 1
        if ranks.meet(self._store, key, count, patience):
            self._size = count
            return ranks.gather(self._store, key, self._group.rank(), count, value)
        self._group = None
        if self._size > 1:  # The earlier graphs cover all ranks, so one cannot go on alone.
            raise RuntimeError("assert_equivalent cannot go on: a call raised on another rank")
        self._store.add(was_alone, 1)
        return [value]

    def traced(self, function: Callable[[], object], plan: Plan) -> Call:
        """Record a call, and return it with the joined graph of all ranks."""
        __tracebackhide__ = True
        plan.expects_ranks = self._group is not None and self._turn > 0
        try:
            call = traced(function, plan)
        except BaseException:
            self._leave()
            raise
        own = call.graph, plan.values, plan.has_finer_inputs, plan.has_escapes, plan.changes_inputs
        graphs, by_rank, finer, escapes, changes = zip(*self._gather(own), strict=True)
        run = joined(graphs)
        plan.values = {
            numbers[node]: value
            for numbers, values in zip(run.numbers, by_rank, strict=True)
            for node, value in values.items()
        }
        plan.has_finer_inputs, plan.has_escapes = any(finer), any(escapes)
        plan.changes_inputs = any(changes)
        plan.has_collectives &= self._group is None
        graph = rank_by_rank(run)
        self._numbers[id(graph)] = run.numbers[self._group.rank() if self._group else 0]
        return call._replace(graph=graph)

    def _leave(self) -> None:
        if self._group is not None:
            from pytest_gpudet._libraries.torch import ranks

            ranks.call_off(self._store, f"{self._key}/{self._turn}")
            self._group = None

    def again(self, call: Call, plan: Plan) -> Call:
        """Repeat a call for an experiment. Raise unless all ranks are making the same one."""
        numbers = self._numbers[id(call.graph)]
        own = {new: old for old, new in enumerate(numbers)}
        experiment = len(call.graph), plan.steers, plan.nudges, [*plan.wanted], [*plan.given]
        if self._gather(experiment) != [experiment] * self._size:
            raise RuntimeError("the ranks do not agree on an experiment")
        wanted = {own[node] for node in plan.wanted if node in own}
        given = {own[node]: value for node, value in plan.given.items() if node in own}
        # Ranks exchange exact values to the end, and joining their graphs renumbers the nodes.
        is_alone = self._group is None and numbers == range(len(call.graph))
        last = plan.last if is_alone else math.inf
        return self.traced(call.function, replace(plan, wanted=wanted, given=given, last=last))

    def outputs_of(self, result: object) -> Sequence[Output]:
        """Return the results of a call that was not recorded."""
        if self._group is None:
            return outputs_of(result)
        return self.traced(lambda: result, Plan(is_at_hand=True)).graph.outputs

    def agreed(self, own: Parting) -> Parting:
        """Return rank 0's verdict, once no rank asks for another experiment."""
        found = self._gather(own)
        while not all(isinstance(each, Parting) for each in found):
            found = self._gather(own)
        first: Parting = found[0]
        return first
