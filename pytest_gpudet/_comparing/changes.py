"""The ways in which more than rounding comes in between two runs."""

import enum
from typing import NamedTuple

from pytest_gpudet._comparing.rounding import allowed


class Way(enum.Enum):
    """The way in which a change comes in."""

    WEIGHT = enum.auto()  # an array that no op made differs
    ARGUMENT = enum.auto()
    DRAW = enum.auto()
    KERNEL = enum.auto()  # the same op gives another result
    ACTIVATION = enum.auto()  # another function of the same input
    MAGNIFIED = enum.auto()  # a sine or cosine makes a large error of its angle's rounding
    EXTRA = enum.auto()  # only this run has the op
    DISTANCE = enum.auto()  # other ops led here, and the arrays are too far apart


SURE = (Way.WEIGHT, Way.ARGUMENT, Way.ACTIVATION, Way.DRAW)  # whatever the distance


class Change(NamedTuple):
    node: int
    twin: int
    way: Way
    distance: float
    noise: float

    @property
    def is_certain(self) -> bool:
        """Whether it counts even if it leaves the results as near as rounding would."""
        if self.way is Way.MAGNIFIED:
            return False
        is_measured = self.way in (Way.DISTANCE, Way.KERNEL)
        return not is_measured or self.distance > 10 * allowed(self.noise)
