"""The hook that conftests and plugins can implement."""

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_gpudet._libraries.custom import RandomSource


@pytest.hookspec
def pytest_gpudet_random_sources() -> "list[RandomSource] | None":
    """Return extra `RandomSource`s, which are seeded for each test and restored afterwards."""
