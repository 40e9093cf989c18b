"""Judge the results of compiled code by the exact values of its trace, which ran eagerly."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from pytest_gpudet._comparing.calls import distances, exact_arrays, overall, real_arrays
from pytest_gpudet._comparing.parting import Parting
from pytest_gpudet._recording.graph import Graph, Output
from pytest_gpudet._values import limits

_BY_COMPILER = "the ops agree when they run eagerly, so the difference comes from torch.compile"
_BLIND = "compiled code has no exact value, and its rounding could hide a change of 10%"
_Run: TypeAlias = tuple[Sequence[Output], Graph]  # its compiled results, and its eager trace


def of_compiled(eager: Parting, here: _Run, there: _Run) -> Parting:
    """Each compiled result must be about as near its exact value as the eager result is."""
    apart = distances(real_arrays(here[0]), real_arrays(there[0]))
    agrees, resolution, errors = bool(apart), eager.resolution or 0.0, []
    for results, graph in here, there:
        compiled, real, exact = (
            real_arrays(results),
            real_arrays(graph.outputs),
            exact_arrays(graph.outputs),
        )
        found, own = distances(compiled, exact), distances(real, exact)
        errors.append(overall(compiled, exact))
        for name, (numbers, dtype) in real.items():
            limit = limits.tolerance(
                max(limits.unit(dtype), limits.FLOAT64), own[name], len(numbers)
            )
            agrees &= found.get(name, math.inf) <= limit
            resolution = max(resolution, limit)
    if not agrees:
        eager = Parting("differs", why=_BY_COMPILER, compared=eager.compared)
    elif resolution > limits.BLIND:
        eager = replace(eager, verdict="undecided", doubt=_BLIND)
    worst = max(apart, key=apart.__getitem__, default="")
    largest = apart[worst] if apart and apart[worst] < math.inf else None
    return replace(
        eager,
        verdict="rounding" if eager.verdict == "same" else eager.verdict,
        result=worst,
        result_distance=largest,
        largest_distance=largest,
        exact_distance=None,
        errors=(errors[0], errors[1]),
        resolution=resolution,
    )
