"""Summarize all that an object holds, to tell whether a test has changed it."""

from collections.abc import Iterator
from itertools import islice

from pytest_gpudet._libraries.ops import resolved
from pytest_gpudet._recording.contents import generator_state
from pytest_gpudet._recording.digests import DigestRecording
from pytest_gpudet._values.walk import CONTAINERS, SCALARS, is_array, package_of, walk

_MOST_PARTS = 100_000


def state_of(value: object) -> list[object]:
    return list(islice(_summaries(value), _MOST_PARTS))


def _summaries(root: object) -> Iterator[object]:
    def enters(value: object) -> bool:
        return package_of(type(value)) != "pathlib" and generator_state(value) is None

    measure = DigestRecording().measure
    for _, value, _ in walk("", root, enters, depth=_MOST_PARTS, most=_MOST_PARTS):
        if issubclass(type(value), SCALARS):
            yield value if value == value else "NaN"
        elif is_array(value):
            gradient = value.grad if getattr(value, "is_leaf", False) else None
            yield [each and resolved(each.digest) for each in map(measure, (value, gradient))]
        else:
            yield len(value) if issubclass(type(value), CONTAINERS) else generator_state(value)
