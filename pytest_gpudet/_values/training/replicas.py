"""Check that the copies of a model on several ranks are equal after each step."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from pytest_gpudet._libraries.training import Parameters


class Drift(NamedTuple):
    """The first step after which two replicas differ."""

    step: int
    ranks: tuple[int, int]
    model: str
    names: tuple[str, ...]  # of the parameters that differ
    total: int


class Replicas:
    def __init__(self) -> None:
        self.drift: Drift | None = None
        self._turns: Counter[object] = Counter()
        self._waiting: dict[object, dict[int, list[bytes]]] = {}  # keyed by step and by rank

    def check(self, rank: int, step: int, parameters: Parameters, digests: Sequence[bytes]) -> None:
        """Compare one rank's step with those that other ranks have reported.

        Steps are matched by their count on the same parameters, since a rank may take others of its
        own.
        """
        for group in filter(None, dict.fromkeys(parameters.replicas)):
            places = [n for n, each in enumerate(parameters.replicas) if each == group]
            names, ours = tuple(parameters.names[n] for n in places), [digests[n] for n in places]
            self._turns[rank, group, names] += 1
            turn = group, hash(names), self._turns[rank, group, names]
            heard = self._waiting.setdefault(turn, {})
            for other, theirs in list(heard.items())[:1]:
                unlike = tuple(x for n, x in enumerate(names) if ours[n] != theirs[n])
                if unlike and (self.drift is None or step < self.drift.step):
                    ranks = min(rank, other), max(rank, other)
                    self.drift = Drift(step, ranks, parameters.model, unlike, len(names))
            heard[rank] = [] if heard else ours
            if len(heard) == len(group):
                del self._waiting[turn]
