"""Compare two functions in this process, and read the line that is blamed."""

from pytest_gpudet._assertions.equivalence import compared
from pytest_gpudet._comparing.calls import traced
from pytest_gpudet._libraries.nodes import Plan
from pytest_gpudet._report.parting import describe

AGREES = {"same", "rounding"}  # whether two kernels round alike depends on the CPU


def parting(a, b):
    found = compared(a, b)[0]
    print(describe(found))  # shown if the test fails
    return found


def graph_of(function):
    """Records a function as a stored trace would."""
    return traced(function, Plan()).graph


def both_ways(a, b):
    return parting(a, b), parting(b, a)


def mark(found):
    """Returns the comment on the line that is blamed."""
    return found.text.partition("# ")[2] if found.place.where else None
