"""Call two functions from the same generator states, and compare all that they compute."""

from collections.abc import Callable
from dataclasses import replace

from pytest_gpudet._comparing.calls import positions, rewound
from pytest_gpudet._comparing.experiments import Experiments
from pytest_gpudet._comparing.parting import Parting
from pytest_gpudet._comparing.ranks.team import Team
from pytest_gpudet._libraries.digests import is_from_device
from pytest_gpudet._libraries.nodes import Plan
from pytest_gpudet._libraries.ops import COMPILED
from pytest_gpudet._patching.callers import source_line


def compared(
    a: Callable[[], object],
    b: Callable[[], object],
    fails: Callable[[Parting], bool] = lambda found: found.fails(exact=False),
) -> tuple[Parting, object, object]:
    """Returns how `b` compares with `a`, and the results of each. Only a failure is explained."""
    __tracebackhide__ = True
    rewind, team = positions(), Team()
    with rewound():
        there = team.traced(a, Plan(is_at_hand=True))
    on_host = not any(map(is_from_device, there.graph.digest))
    here = team.traced(b, Plan(is_at_hand=True, other_inputs=there.plan.inputs, on_host=on_host))
    first, second = there.result, here.result
    with rewound():  # so that the generators end as the first call of `b` left them
        experiments = Experiments(here, there, rewind, team)
        found = team.agreed(experiments.settled(fails))
        if COMPILED in here.graph.hidden_by | there.graph.hidden_by and found.verdict != "differs":
            found, first, second = experiments.compiled(found)
    found = found.on_either_side("the first function")
    return replace(found, text=source_line(found.place.where or "")), first, second
