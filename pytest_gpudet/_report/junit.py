"""A result as the properties of a JUnit test case."""

from pytest_gpudet._report.result import Result
from pytest_gpudet._report.words import printable


def properties(result: Result) -> dict[str, object]:
    if result.reproduce is None:
        return {}
    return {"gpudet_seed": result.seed, "gpudet_reproduce": printable(result.reproduce)}
